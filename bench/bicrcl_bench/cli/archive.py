"""bicrcl-bench archive"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bicrcl.cli import common
from bicrcl.errors import CheckFailed

app = common.new_app()


@app.command(epilog="Example: bicrcl-bench archive bundle --images blood/ --sizes 10000 --kills 20")
@common.reporting
def archive(
    bundle: Annotated[
        str | None, Argument(metavar="[BUNDLE]", help="Else a tiny one, on tiny images.")
    ] = None,
    images: Annotated[
        Path | None, Option(help="A folder of images, which the lists repeat; else generated.")
    ] = None,
    sizes: Annotated[str, Option(metavar="N,...", help="The lists' lengths.")] = "10000",
    kills: Annotated[int, Option(min=0, help="Also kill a job at this many random moments.")] = 0,
    full_disk: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Also fill this small file system up under that job."),
    ] = None,
    nodes: Annotated[
        int, Option(min=0, help="Also use a Ray cluster of this many nodes here, and kill one.")
    ] = 0,
    batch_size: common.BatchSizeOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Time `bicrcl-predict --out`, and check that no mishap changes its rows.

    The mishaps and Ray get the first of the lists.
    """
    from bicrcl_bench.speed.archive import as_text, measure_archive

    lengths = common.split_numbers(sizes, "--sizes") or []
    report = measure_archive(bundle, images, lengths, batch_size, kills, full_disk, nodes)
    print(json.dumps(report) if as_json else as_text(report))
    if wrong := [job["job"] for job in report["jobs"] if not job["same_rows"]]:
        raise CheckFailed(f"the rows are wrong after: {'; '.join(wrong)}")
