"""Time the mapping of a slide, beside the same tiles as files and beside WSInfer."""

import contextlib
import os
import statistics
import tempfile
from collections import deque
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import bicrcl
from bicrcl.errors import BicrclError
from bicrcl.maps.mapping import MapOptions, Mapper
from bicrcl.runtime.predictor import Predictor
from bicrcl.slides.grid import Grid
from bicrcl.slides.scale import tile_side
from bicrcl.slides.slide import Slide, check_extra, naming
from bicrcl_bench.speed.options import SlideOptions
from bicrcl_bench.speed.samples import bench_folder, sample_files
from bicrcl_bench.speed.slides_generated import QUALITY, stained_tiles, write_pattern
from bicrcl_bench.speed.slides_peer import WSInfer
from bicrcl_bench.speed.timing import describe_cpu, take_turns, timed
from bicrcl_bench.speed.workers import Worker, peak_memory

OURS, FILES = "bicrcl-map", "the same tiles as JPEG files"
PEERS = {"WSInfer, ResNet-34 with random weights": False, "the same with --speedup": True}
MICRONS, MPP = 112, 0.5  # for a model and a generated slide that have none


def measure_slide(model: str, given: Path | None, asked: SlideOptions) -> dict[str, Any]:
    """Or a generated one. A first map warms up, and says where the tiles are."""
    check_extra()
    if given and asked.images:
        raise BicrclError("--images is for generating a slide, so leave out SLIDE")
    with bench_folder() as folder, contextlib.ExitStack() as stack:
        ours = stack.enter_context(Worker(partial(bicrcl.load, model, device=asked.device)))
        learnt, runs_on = ours.ask(_describe)
        microns = tile_side(learnt, asked.tile_microns) or MICRONS
        slide = given or _generated(folder / "pattern.svs", microns, asked)
        with naming(slide):
            grid = Grid.of(Slide.at(slide), microns, asked.mpp)
        mapping = _map, slide, MapOptions(tile_microns=microns, mpp=asked.mpp), folder
        ours.ask(*mapping)
        peak, boxes = ours.ask(peak_memory), _boxes(next(folder.glob("*/map.csv")), slide)
        jobs: dict[str, Any] = {OURS: partial(ours.ask, *mapping)}
        skipped = {}
        if "files" not in asked.skip:
            jobs[FILES] = partial(ours.ask, _predict, _cut(grid, boxes, folder))
        if "wsinfer" not in asked.skip and not find_spec("wsinfer"):
            skipped["WSInfer"] = "it is not installed; pip install wsinfer 'zarr<3'"
        elif "wsinfer" not in asked.skip:
            boxes[:, :2] += grid.slide.pyramid.bounds[:2]
            os.environ["WSINFER_FORCE_CPU"] = str(int(runs_on == "cpu"))
            for at, (name, speedup) in enumerate(PEERS.items()):
                peer = Worker(partial(WSInfer, slide, boxes, folder / f"peer{at}", speedup))
                jobs[name] = partial(stack.enter_context(peer).ask, WSInfer.seconds)
        seconds = take_turns(jobs, [()] * asked.rounds, skipped)
    if OURS in skipped:
        raise BicrclError(skipped[OURS])
    rates = {name: len(boxes) / statistics.median(taken) for name, taken in seconds.items()}
    return {
        "hardware": f"{describe_cpu()}; the model on {runs_on}",
        "slide": str(given or "generated"),
        "pixels": grid.slide.pyramid.bounds[2:],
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


def _generated(path: Path, microns: float, asked: SlideOptions) -> Path:
    tiles = sample_files(asked.images, 2048) if asked.images else stained_tiles(16)
    mpp = asked.mpp or MPP
    return write_pattern(path, tiles, round(microns / mpp), asked.side, mpp)


def _describe(model: Any) -> tuple[float | None, str]:
    device = model.compute.device.type if hasattr(model, "compute") else None
    return model.tile_microns, device or getattr(model, "device", "a server")


def _map(model: Predictor, slide: Path, options: MapOptions, folder: Path) -> float:
    """All of it: opening the slide, finding its tissue, labelling, and writing the three files."""
    out = Path(tempfile.mkdtemp(dir=folder))
    (link := out / slide.name).symlink_to(slide.absolute())  # under a new name, nothing is cached
    named = {slide if slide.suffix.lower() in (".mrxs", ".vms", ".vmu", ".dcm") else link: "map"}
    seconds, (summary,) = timed(lambda: list(Mapper(model, options).map_all(named, out)))
    if "error" in summary:
        raise BicrclError(summary["error"].replace(str(link), str(slide)))
    return seconds


def _predict(model: Predictor, files: list[Path]) -> float:
    return timed(deque, model.stream(files), 0)[0]


def _boxes(file: Path, slide: Path) -> np.ndarray:
    rows = [line.split(",", 4)[:4] for line in file.read_text("utf-8").splitlines()[1:]]
    if not rows:
        raise BicrclError(f"{slide}: has no tissue, so there is nothing to time")
    return np.array(rows, np.int64)


def _cut(grid: Grid, boxes: np.ndarray, folder: Path) -> list[Path]:
    files = [folder / f"tile{index}.jpg" for index in range(len(boxes))]
    for file, box in zip(files, boxes.tolist(), strict=True):
        Image.fromarray(grid.slide.tile(box, 224)).save(file, quality=QUALITY)
    return files
