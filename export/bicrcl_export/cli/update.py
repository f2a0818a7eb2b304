"""bicrcl-update"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bicrcl.cli import common
from bicrcl.cli.evaluate import describe_comparison
from bicrcl.utils.formatting import for_terminal, tally
from bicrcl_export.cli.export import describe_threshold

app = common.new_app()
RunOption = Annotated[
    Path, Option("--run", metavar="RUN", help="The run that the bundle was first exported from.")
]
ReferenceOption = Annotated[
    Path, Option(metavar="DATA", help="Labelled images on which each new version is gated.")
]
WorkOption = Annotated[Path, Option(metavar="FOLDER", help="Keeps the new runs, and any labels.")]


@app.command(
    epilog="Example: bicrcl-update bundle new_cells/ --run run --reference reference/ --work work"
)
@common.reporting
@common.reads_data
def main(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="The bundle to update.")],
    data: Annotated[Path | None, Argument(metavar="DATA", help=common.DATA)] = None,
    *,
    run: RunOption,
    reference: ReferenceOption,
    work: WorkOption,
    forget: Annotated[
        Path | None, Option(metavar="ROWS", help="Take out these receipts, or images, first.")
    ] = None,
    receipts: common.ReceiptsOption = None,
    group_by: Annotated[
        str | None, Option(metavar="COLUMN", help="Each image's patient. Or a pattern in its path.")
    ] = None,
    skip_unreadable: common.SkipUnreadableOption = False,
    positive: common.PositiveOption = None,
    sensitivity: common.SensitivityOption = None,
    margin: common.MarginOption = None,
    allow_missing: common.AllowMissingOption = False,
    new_recall: common.NewRecallOption = None,
    report: common.ReportOption = None,
    stage: Annotated[
        bool, Option("--stage", help="Stop after the gate, and wait for bicrcl-release promote.")
    ] = False,
    force: common.ForceOption = False,
    keep: Annotated[int, Option(min=0, help="Versions to keep for rolling back.")] = 1,
    reading: common.Reading,
    as_json: common.JsonOption = False,
    device: common.DeviceOption = "auto",
    backbone: common.BackboneOption = None,
    version: common.VersionOption = False,
) -> None:
    """Teach the live version DATA, check the result, and make it live.

    It exits with 1 if the new version is refused. The live one then stays.
    """
    options = dict(locals()) | reading  # they have the names of `update`'s own
    del options["reading"], options["version"], options["as_json"]

    from bicrcl_export.service.updating.update import Refused, update

    show = json.dumps if as_json else _describe
    try:
        result = update(**options)
    except Refused as refusal:
        print(show(refusal.result))
        raise
    print(show(result))
    if not as_json and result["gate"]:
        state = "live" if result["live"] else f"staged; `bicrcl-release {bundle} promote` is next"
        print(f"Version {result['version']} is {state}")


def _describe(result: dict[str, Any]) -> str:
    if (gate := result["gate"]) is None:
        return f"Nothing is new: version {result['version']} has learnt it all, and stays live"
    did = [f"learnt {for_terminal(tally(result['learnt']))}"] * bool(result["learnt"])
    did += [f"forgot {result['forgot']} images"] * bool(result["forgot"])
    lines = [f"Version {result['version']} {', and '.join(did)}. Its run is {result['run']}"]
    return "\n".join([*lines, *describe_threshold(result), *describe_comparison(gate)])
