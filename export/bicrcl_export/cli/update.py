"""bicrcl-update"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from bicrcl.cli import common
from bicrcl.cli.evaluate import describe_comparison
from bicrcl.utils.progress import log
from bicrcl_export.cli.export import describe_news, describe_threshold
from bicrcl_export.service.updating.options import Places, UpdateOptions

app = common.new_app()


@app.command(
    epilog="Example: bicrcl-update bundle new_cells/ --run run --reference reference/ --work work"
)
@common.reporting
def main(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="The bundle to update.")],
    data: Annotated[Path | None, Argument(metavar="DATA", help=common.DATA)] = None,
    *,
    places: Places,
    asked: UpdateOptions,
    as_json: common.JsonOption = False,
) -> None:
    """Teach the live version DATA, check the result, and make it live.

    It exits with 1 if the new version is refused. The live one then stays.
    """
    from bicrcl_export.service.updating.update import Refused, update

    show = json.dumps if as_json else _describe
    try:
        result = update(bundle, data, **places.given(), **asked.given())
    except Refused as refusal:
        print(show(refusal.result))
        raise
    except KeyboardInterrupt:
        log.info("Interrupted. A whole version is live; run the same command again to finish")
        raise
    print(show(result))
    if not as_json and result["gate"]:
        state = "live" if result["live"] else f"staged; `bicrcl-release {bundle} promote` is next"
        print(f"Version {result['version']} is {state}")


def _describe(result: dict[str, Any]) -> str:
    if (gate := result["gate"]) is None:
        return f"Nothing is new: version {result['version']} has learnt it all, and stays live"
    first = f"Version {result['version']} {describe_news(result)}. Its run is {result['run']}"
    return "\n".join([first, *describe_threshold(result), *describe_comparison(gate)])
