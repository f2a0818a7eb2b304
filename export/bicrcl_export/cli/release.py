"""bicrcl-release"""

import json
from typing import Annotated, Any, Literal

from typer import Argument, Option

from bicrcl.cli import common
from bicrcl.errors import BicrclError
from bicrcl.runtime.backends import EngineBackend, backend_for, builders
from bicrcl.utils.formatting import for_terminal, table
from bicrcl_export.cli.export import describe_engines, describe_news
from bicrcl_export.options import ForceOption, KeepOption, RestoreOption

app = common.new_app()


@app.command(epilog="Example: bicrcl-release bundle promote")
@common.reporting
def main(
    path: Annotated[str, Argument(metavar="BUNDLE", help="A bundle, or BUNDLE@VERSION.")],
    action: Annotated[
        Literal["list", "build", "promote", "rollback", "prune", "mend"],
        Argument(metavar="list|build|promote|rollback|prune|mend"),
    ],
    number: Annotated[
        int | None,
        Argument(metavar="VERSION", help="To build or promote; else the newest staged one."),
    ] = None,
    gated: Annotated[
        bool,
        Option("--gated", help="promote: only if it passed bicrcl-eval --against the live one."),
    ] = False,
    force: ForceOption = None,
    restore_withdrawn: RestoreOption = None,
    keep: KeepOption = 1,
    builder: Annotated[
        str | None, Option(metavar="|".join(builders()), help="build: else the first installed.")
    ] = None,
    sm: Annotated[
        int | None, Option(help="build: the compute capability; else this GPU's, or 80 (A100).")
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """List a bundle's versions, build TensorRT engines, change which is live, or mend old ones."""
    from bicrcl.runtime.versions import split_version
    from bicrcl_export.bundle import releases

    bundle, named = split_version(path)
    if (given := named if number is None else number) is not None and action not in (
        "build",
        "promote",
    ):
        raise BicrclError(f"{action} takes no version; `promote {given}` makes that one live")
    if gated and action != "promote":
        raise BicrclError(f"--gated is for promote, not {action}")
    if (force or restore_withdrawn) and action not in ("promote", "rollback"):
        flag = "--force" if force else "--restore-withdrawn"
        raise BicrclError(f"{flag} is for promote and rollback, not {action}")
    if action == "build":
        built = releases.build(path, number, builder, sm)
        done = f"Version {built['bundle_version']}: {describe_engines(built)}"
    elif action == "promote":
        done = f"Version {releases.promote(path, number, gated, force, restore_withdrawn)} is live"
    elif action == "rollback":
        done = f"Version {releases.rollback(bundle, force, restore_withdrawn)} is live again"
    elif action == "prune":
        done = f"Removed versions: {', '.join(map(str, releases.prune(bundle, keep))) or 'none'}"
    elif action == "mend":
        done = "\n".join(f"Mended {path}" for path in releases.mend(bundle)) or "Nothing to mend"
    rows = releases.list_versions(bundle)
    print(json.dumps(rows) if as_json else _table(rows) if action == "list" else done)


def _table(rows: list[dict[str, Any]]) -> str:
    from bicrcl.runtime.manifest import Verdict

    lines: list[list[object]] = [
        ["version", "state", "made (UTC)", "classes", "encoder", "learners", "for", "MB", "gate"]
    ]
    for row in rows:
        if "error" in row:
            lines.append([row["version"], row["state"], "-", "-", "damaged", "-", "-", "-", "-"])
            continue
        runtime = row["device"]
        if isinstance(backend_for(row["target"]), EngineBackend):
            runtime = f"{row['target']}, unbuilt"
            if row["engines"]:
                runtime = "{builder} {version}, SM{sm}".format(**row["engines"])
        kind = [row["precision"], row["learners"], runtime, f"{row['bytes'] / 1e6:.1f}"]
        notes = [str(Verdict(**row["gate"]))] if row["gate"] else []
        gate = "; ".join(notes + ["forced live"] * bool(row["forced"])) or "-"
        made = row["time"][:16].replace("T", " ")
        lines.append([row["version"], row["state"], made, len(row["classes"]), *kind, gate])
    return "\n".join([table(lines), "", *(_origin(row) for row in rows if "error" not in row)])


def _origin(row: dict[str, Any]) -> str:
    run = row["run"] or "a run that is not on record"
    return for_terminal(f"{row['version']}: from {run}; {describe_news(row)}")
