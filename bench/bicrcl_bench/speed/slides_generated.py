"""Slides made of ordinary images: a mosaic with outlines, and a pattern of any size."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import pixel_batches
from bicrcl.slides.scale import needed_side
from bicrcl.utils.storage import atomic_folder
from bicrcl_bench.speed.options import MosaicOptions

STORED = 256  # px: the side of a file's own tiles
DOWNSAMPLES = (1, 4, 16)  # as Aperio's scanners write
PERIOD = STORED * DOWNSAMPLES[-1]
GLASS = 243
QUALITY = 90


def write_mosaics(data: Path, asked: MosaicOptions) -> tuple[int, float]:
    """Returns the number of slides, and their microns a pixel."""
    parts, written = read_dataset(data, **asked.reading()).parts, 0
    mpp = needed_side(asked.tile_microns) / asked.pixels
    with atomic_folder(asked.out) as draft:
        for name, images in parts.items():
            (folder := draft if name == "all" else draft / name).mkdir(exist_ok=True)
            count = math.ceil(len(images) / asked.per_slide)
            ordered, written = np.argsort(images.labels, kind="stable"), written + count
            for number in range(count):
                own, path = images.take(ordered[number::count]), folder / f"{name}{number + 1}.svs"
                _write_mosaic(own, path, asked.pixels, mpp, bool(asked.jpeg))
    return written, mpp


def _write_mosaic(images: ImageSet, path: Path, side: int, mpp: float, jpeg: bool) -> None:
    """Each stretch of one class in a row gets an outline."""
    (pixels,), columns = pixel_batches([images.samples], side), math.isqrt(len(images) - 1) + 1
    margin = (side, side), (side, side), (0, 0)
    _write(path, np.pad(_mosaic(pixels, columns), margin, constant_values=GLASS), mpp, jpeg)
    features, runs = [], defaultdict(list)
    for index, label in enumerate(images.labels):
        runs[index // columns, label].append(index % columns)
    for (row, label), run in runs.items():
        left, top = (1 + run[0]) * side, (1 + row) * side
        right, bottom = left + len(run) * side, top + side
        ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
        geometry = {"type": "Polygon", "coordinates": [ring]}
        properties = {"objectType": "annotation", "classification": {"name": label}}
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    path.with_suffix(".geojson").write_text(json.dumps(features))


def write_pattern(path: Path, images: Sequence[Any], tile: int, side: int, mpp: float) -> Path:
    """A lattice of tissue around squares of glass. It repeats, so the file stays small."""
    across = -(-PERIOD // tile)
    (pixels,) = pixel_batches([images[: across**2]], tile)
    pattern = _mosaic(pixels[np.arange(across**2) % len(pixels)], across)[:PERIOD, :PERIOD].copy()
    pattern[PERIOD * 3 // 8 :, PERIOD * 3 // 8 :] = GLASS
    _write(path, pattern, mpp, jpeg=True)
    with tifffile.TiffFile(path, mode="r+") as file:
        for page, downsample in zip(list(file.pages), DOWNSAMPLES, strict=True):
            tags, stored = page.aspage().tags, PERIOD // downsample // STORED
            repeated = np.arange(-(-(side // downsample) // STORED)) % stored
            order = (repeated[:, None] * stored + repeated).ravel()
            for name in ("TileOffsets", "TileByteCounts"):
                tags[name].overwrite(np.array(tags[name].value)[order].tolist(), dtype="I")
            for name in ("ImageWidth", "ImageLength"):
                tags[name].overwrite(side // downsample, dtype="I")
    return path


def stained_tiles(count: int) -> list[np.ndarray]:
    """Pink, with purple spots for nuclei, so that they are found as tissue and compress like it."""
    random, tiles = np.random.default_rng(0), []
    for _ in range(count):
        spots = Image.fromarray(random.random((40, 40), np.float32))
        nuclei = np.asarray(spots.resize((224, 224), Image.Resampling.BICUBIC))[..., None] > 0.75
        pixels = np.where(nuclei, (95, 55, 140), (220, 150, 190))
        pixels = pixels + random.normal(0, 8, nuclei.shape)
        tiles.append(pixels.clip(0, 255).astype(np.uint8))
    return tiles


def _mosaic(pixels: np.ndarray, columns: int) -> np.ndarray:
    spare = (0, -len(pixels) % columns), (0, 0), (0, 0), (0, 0)
    rows = np.pad(pixels, spare, constant_values=GLASS).reshape(-1, columns, *pixels.shape[1:])
    return rows.swapaxes(1, 2).reshape(-1, columns * pixels.shape[2], 3)


def _write(path: Path, pixels: np.ndarray, mpp: float, jpeg: bool) -> None:
    """As an SVS file: with no loss, or in JPEG with no subsampling of its colours."""
    options: dict[str, Any] = {"tile": (STORED, STORED), "metadata": None, "photometric": "rgb"}
    options["compression"] = "jpeg" if jpeg else "zlib"
    if jpeg:
        options["compressionargs"] = {"level": QUALITY, "outcolorspace": "rgb"}
    with tifffile.TiffWriter(path) as file:
        for downsample in DOWNSAMPLES:
            level = np.asarray(Image.fromarray(pixels).reduce(downsample))
            file.write(level, description=f"Aperio format, by bicrcl-bench|MPP = {mpp}", **options)
