"""bicrcl-bench slides and mosaic"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bicrcl.cli import common
from bicrcl.errors import BicrclError, suggestion
from bicrcl.utils.storage import atomic_folder

app = common.new_app()
RIVALS = ("files", "wsinfer")


@app.command(epilog="Example: bicrcl-bench slides bundle biopsy.svs")
@common.reporting
def slides(
    model: common.ModelArgument,
    slide: Annotated[
        Path | None, Argument(metavar="SLIDE", help="With none, a slide is generated.")
    ] = None,
    images: Annotated[
        Path | None, Option(metavar="FOLDER", help="The tiles to generate it from.")
    ] = None,
    side: Annotated[int, Option(min=1024, max=400_000, metavar="PX", help="Its side.")] = 12288,
    mpp: common.MppOption = None,
    tile_microns: common.TileMicronsOption = None,
    rounds: Annotated[int, Option(min=1, help="How often each is timed.")] = 3,
    skip: Annotated[str | None, Option(metavar="NAME,...", help="files or wsinfer.")] = None,
    device: common.DeviceOption = "auto",
    as_json: common.JsonOption = False,
) -> None:
    """Time the mapping of a slide, beside its tiles as files, and WSInfer if that is installed."""
    from bicrcl.maps.mapping import MapOptions
    from bicrcl_bench.speed.samples import sample_files
    from bicrcl_bench.speed.slides import as_text, measure_slide
    from bicrcl_bench.speed.slides_generated import stained_tiles

    for name in (skipped := common.split_names(skip) or []):
        if name not in RIVALS:
            raise BicrclError(f"--skip: no {name!r}; {suggestion(name, RIVALS)}")
    if slide and images:
        raise BicrclError("--images is for generating a slide, so leave out SLIDE")
    options = MapOptions(mpp=mpp, tile_microns=tile_microns)
    tiles = sample_files(images, 2048) if images else stained_tiles(16)
    report = measure_slide(model, slide, tiles, side, options, rounds, device, skipped)
    print(json.dumps(report) if as_json else as_text(report))


@app.command(epilog="Example: bicrcl-bench mosaic pcam/ --out slides --tile-microns 93 --pixels 96")
@common.reporting
@common.reads_data
def mosaic(
    data: common.DataArgument,
    out: Annotated[Path, Option(metavar="FOLDER", help="For the slides and their outlines.")],
    pixels: Annotated[int, Option(min=16, max=1024, help="An image's side on a slide.")] = 224,
    per_slide: Annotated[int, Option(min=1, max=4096, help="The most images on one.")] = 400,
    jpeg: Annotated[
        bool, Option("--jpeg", help="Compress them with loss, as scanners do.")
    ] = False,
    *,
    reading: common.Reading,
) -> None:
    """Lay labelled images out as slides with outlines, to compare learning from both."""
    from bicrcl.data.datasets import read_dataset
    from bicrcl.slides.scale import needed_side
    from bicrcl_bench.speed.slides_generated import write_mosaics

    parts, count = read_dataset(data, **reading).parts, 0
    mpp = needed_side(reading.get("tile_microns")) / pixels
    with atomic_folder(out) as draft:
        for name, images in parts.items():
            folder = draft if name == "all" else draft / name
            count += write_mosaics(images, folder, name, pixels, mpp, per_slide, jpeg)
    print(f"Saved {out}: {count} slides at {mpp:.4g} µm a pixel")
