"""bicrcl-map"""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import bicrcl
from bicrcl.cli import common
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.maps.options import MapOptions
from bicrcl.runtime.options import LoadOptions
from bicrcl.utils.formatting import for_terminal, table
from bicrcl.utils.progress import log

app = common.new_app()


@app.command(epilog="Example: bicrcl-map bundle slides/ --out maps/")
@common.reporting
def main(
    model: common.ModelArgument,
    slides: Annotated[list[Path], Argument(metavar="SLIDE...", help="Whole slides, or folders.")],
    out: Annotated[Path, Option(metavar="FOLDER", help="For NAME.csv, .geojson and .png.")],
    options: MapOptions,
    loading: LoadOptions,
    as_json: common.JsonOption = False,
) -> None:
    """Label the tissue of whole slides, tile by tile, and print each class's area."""
    from bicrcl.maps.mapping import Mapper, named_slides

    named, predictor = named_slides(slides), bicrcl.load(model, **loading.given())
    unmapped = tiles = 0
    for summary in Mapper(predictor, options).map_all(named, out):
        if "error" in summary:
            if len(named) == 1:
                raise BicrclError(summary["error"])
            log.warning("%s", summary["error"])
        if as_json or "error" not in summary:
            print(json.dumps(summary) if as_json else _describe(summary))
            sys.stdout.flush()
        unmapped, tiles = unmapped + ("error" in summary), tiles + summary.get("failed", 0)
    problems = [f"{unmapped} of {len(named)} slides have no map"] * bool(unmapped)
    problems += [f"{tiles:,} tiles could not be read; their rows give the cause"] * bool(tiles)
    if problems:
        raise (BicrclError if unmapped == len(named) else CheckFailed)("; ".join(problems))


def _describe(summary: dict[str, Any]) -> str:
    areas, slide = summary["classes"], for_terminal(summary["slide"])
    if not (total := sum(area["mm2"] for area in areas.values())):
        return f"{slide}: no tissue was {'read' if summary['failed'] else 'found'}"
    rows = [["  class", "tiles", "mm²", "%", "unfamiliar mm²"]]
    for name, area in areas.items():
        figures = f"{area['mm2']:.3f}", f"{100 * area['mm2'] / total:.1f}"
        rows.append([f"  {name}", area["tiles"], *figures, f"{area['unfamiliar_mm2']:.3f}"])
    return f"{slide}: {total:.3f} mm² of tissue\n{table(rows)}"
