"""bicrcl-bench review"""

import typer

app = typer.Typer()
