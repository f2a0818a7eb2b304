"""bicrcl-bench slides"""

import typer

app = typer.Typer()
