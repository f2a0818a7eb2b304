"""bicrcl-bench archive"""

import typer

app = typer.Typer()
