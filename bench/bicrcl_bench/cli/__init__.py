"""bicrcl-bench"""

from bicrcl.cli import common
from bicrcl_bench.cli import accuracy as studies
from bicrcl_bench.cli import speed

app = common.new_app()
app.add_typer(speed.app)
app.add_typer(studies.app)


@app.callback(epilog="Example: bicrcl-bench latency bundle --images blood/test")
def main(version: common.VersionOption = False) -> None:
    """Measure speed and accuracy."""
