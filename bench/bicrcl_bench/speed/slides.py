"""Time the mapping of a slide, beside the same tiles as files and beside WSInfer."""

import contextlib
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import bicrcl
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.maps.mapping import MapOptions, Mapper
from bicrcl.runtime.predictor import Predictor
from bicrcl.slides.grid import Grid
from bicrcl.slides.scale import tile_side
from bicrcl.slides.slide import Slide, check_extra, naming
from bicrcl.utils.formatting import number, table
from bicrcl.utils.hardware import cores, cpu_name
from bicrcl.utils.progress import log
from bicrcl_bench.speed.samples import bench_folder
from bicrcl_bench.speed.slides_generated import QUALITY, write_pattern
from bicrcl_bench.speed.slides_peer import WSInfer
from bicrcl_bench.speed.workers import Worker, peak_memory

OURS, FILES = "bicrcl-map", "the same tiles as JPEG files"
PEERS = {"WSInfer, ResNet-34 with random weights": False, "the same with --speedup": True}
MICRONS, MPP = 112, 0.5  # for a model and a generated slide that have none


def measure_slide(
    model: str,
    slide: Path | None,
    images: Sequence[Any],
    side: int,
    options: MapOptions,
    rounds: int,
    device: str,
    skip: Collection[str],
) -> dict[str, Any]:
    """With no `slide`, one of `side` pixels is made of `images`. The rivals take turns."""
    check_extra()
    with bench_folder() as folder, contextlib.ExitStack() as stack:

        def start(opener: Callable[[], object]) -> Worker:
            stack.callback((worker := Worker(opener)).close)
            return worker

        ours = start(partial(bicrcl.load, model, device=device))
        try:
            learnt, runs_on = ours.ask(_warm_up)
        except CheckFailed as error:
            raise BicrclError(str(error)) from None
        microns = tile_side(learnt, options.tile_microns) or MICRONS
        options, generated = MapOptions(tile_microns=microns, mpp=options.mpp), slide is None
        if slide is None:
            mpp = options.mpp or MPP
            slide = write_pattern(folder / "pattern.svs", images, round(microns / mpp), side, mpp)
        with naming(slide):
            grid = Grid.of(Slide.at(slide), microns, options.mpp)
        clocks = {OURS: partial(ours.ask, _map, slide, options, folder)}
        seconds = {OURS: [clocks[OURS]()]}
        peak, boxes = ours.ask(peak_memory), _boxes(folder / "0" / "map.csv", slide)
        skipped = {}
        if "files" not in skip:
            clocks[FILES] = partial(ours.ask, _predict, _cut(grid, boxes, folder))
        if "wsinfer" not in skip and not find_spec("wsinfer"):
            skipped["WSInfer"] = "it is not installed; pip install wsinfer 'zarr<3'"
        elif "wsinfer" not in skip:
            boxes[:, :2] += grid.slide.pyramid.bounds[:2]
            os.environ["WSINFER_FORCE_CPU"] = str(int(runs_on == "cpu"))
            for at, (name, speedup) in enumerate(PEERS.items()):
                peer = start(partial(WSInfer, slide, boxes, folder / f"peer{at}", speedup))
                clocks[name] = partial(peer.ask, WSInfer.seconds)
        for turn in range(rounds):
            log.info("Round %d of %d, on %d tiles", turn + 1, rounds, len(boxes))
            for name, clock in clocks.items():
                if len(seconds.get(name, [])) == turn and name not in skipped:
                    try:
                        seconds[name] = [*seconds.get(name, []), clock()]
                    except CheckFailed as error:
                        skipped[name] = str(error)
    rates = {name: len(boxes) / statistics.median(taken) for name, taken in seconds.items()}
    return {
        "hardware": f"{cpu_name()}, {cores()} cores; the model on {runs_on}",
        "slide": "generated" if generated else str(slide),
        "pixels": grid.slide.pyramid.bounds[2:] if not generated else (side, side),
        "tiles": len(boxes),
        "mm2": len(boxes) * grid.tile_area,
        "peak_bytes": peak,
        "results": [
            {"engine": name, "seconds": seconds[name], "tiles_per_second": rate}
            | {"mm2_per_second": rate * grid.tile_area, "our_speed": rates[OURS] / rate}
            for name, rate in rates.items()
        ],
        "skipped": skipped,
    }


def as_text(report: dict[str, Any]) -> str:
    rows = [["", "tiles/s", "mm²/s", "our speed, × this"]]
    for row in report["results"]:
        rates = number(row["tiles_per_second"], 1), number(row["mm2_per_second"])
        rows.append([row["engine"], *rates, number(row["our_speed"])])
    (width, height), peak = report["pixels"], report["peak_bytes"]
    slide = f"{report['slide']}: {width:,} x {height:,} px, with {report['tiles']:,} tiles"
    lines = [report["hardware"], f"{slide} in {report['mm2']:.1f} mm² of tissue", table(rows)]
    lines.append(f"Peak memory of mapping: {number(peak and peak / 1e6, 0)} MB")
    return "\n".join(lines + [f"Skipped {k}: {v}" for k, v in report["skipped"].items()])


def _warm_up(model: Any) -> tuple[float | None, str]:
    """Neither side's imports are timed."""
    from bicrcl.maps import regions  # noqa: F401
    from bicrcl.slides import tiff, vendors  # noqa: F401

    model.predict([np.zeros((32, 32, 3), np.uint8)] * model.batch_size)
    device = model.compute.device.type if hasattr(model, "compute") else None
    return model.tile_microns, device or getattr(model, "device", "a server")


def _map(model: Predictor, slide: Path, options: MapOptions, folder: Path) -> float:
    """All of it: opening the slide, finding its tissue, labelling, and writing the three files."""
    out = folder / str(len(list(folder.glob("[0-9]*"))))
    out.mkdir()
    (link := out / slide.name).symlink_to(slide.absolute())  # under a new name, nothing is cached
    is_one_file = slide.suffix.lower() not in (".mrxs", ".vms", ".vmu", ".dcm")
    start = time.perf_counter()
    (summary,) = Mapper(model, options).map_all({link if is_one_file else slide: "map"}, out)
    if "error" in summary:
        raise BicrclError(summary["error"].replace(str(link), str(slide)))
    return time.perf_counter() - start


def _predict(model: Predictor, files: list[Path]) -> float:
    start = time.perf_counter()
    deque(model.stream(files), 0)
    return time.perf_counter() - start


def _boxes(file: Path, slide: Path) -> np.ndarray:
    with file.open(encoding="utf-8") as table:
        rows = [line.split(",", 4)[:4] for line in table][1:]
    if not rows:
        raise BicrclError(f"{slide}: has no tissue, so there is nothing to time")
    return np.array(rows, np.int64)


def _cut(grid: Grid, boxes: np.ndarray, folder: Path) -> list[Path]:
    files = [folder / f"tile{index}.jpg" for index in range(len(boxes))]
    for file, box in zip(files, boxes.tolist(), strict=True):
        Image.fromarray(grid.slide.tile(box, 224)).save(file, quality=QUALITY)
    return files
