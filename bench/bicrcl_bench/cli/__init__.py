"""bicrcl-bench"""

from bicrcl.cli import common
from bicrcl_bench.cli import accuracy as studies
from bicrcl_bench.cli import archive, gate, review, slides, speed

app = common.new_app()
for commands in (speed, slides, archive, review, gate, studies):
    app.add_typer(commands.app)


@app.callback(epilog="Example: bicrcl-bench latency bundle --images blood/test")
def main(version: common.VersionOption = False) -> None:
    """Measure speed and accuracy."""
