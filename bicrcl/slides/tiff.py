"""Slides in TIFF, through tifffile: OME-TIFF, QPTIFF, plain pyramids, and the JPEG of Aperio's."""

import threading
from collections import OrderedDict
from itertools import product
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC, RESUNIT

from bicrcl.images import ImageError
from bicrcl.images.files import check_size, quietly, silence
from bicrcl.slides.pyramid import GLASS, Box, Level, Spacing, over_glass

CACHE_BYTES = 32 * 2**20  # of decoded segments, for all open slides together
KEPT_SEGMENTS = 4  # however large they are: a file may be one strip for each colour
LARGEST_LABEL = 4096  # px; a larger picture beside the slide is a scan of its own
MICRONS = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "micron": 1, "\\u00B5m": 1, "mm": 1e3, "cm": 1e4}
TAG_UNITS = {RESUNIT.INCH: 25400, RESUNIT.CENTIMETER: 1e4}
TAG_UNITS |= {RESUNIT.MILLIMETER: 1e3, RESUNIT.MICROMETER: 1}

silence("tifffile")


class TiffPyramid:
    def __init__(self, path: Path) -> None:
        with quietly(), tifffile.TiffFile(path) as file:
            found = _levels(file)
            self._planes = [[*_planes(path, series)] for series in found]
            full = found[0].keyframe
            self.mpp, self.in_strips = _spacing(file, found[0]), not full.is_tiled
            self.is_jpeg = full.compression == COMPRESSION.JPEG
        self.bounds = 0, 0, full.imagewidth, full.imagelength
        self.levels = [Level(*_size(series), _downsample(found[0], series)) for series in found]

    def read(self, level: int, box: Box) -> np.ndarray:
        planes = [plane.read(box) for plane in self._planes[level]]
        pixels = planes[0] if len(planes) == 1 else np.dstack(planes)
        if pixels.shape[2] == 1:
            return pixels.repeat(3, 2)
        return pixels if pixels.shape[2] == 3 else over_glass(pixels)


class _Plane:
    """A page's tiles or strips, which TIFF calls segments: of all its colours, or of one."""

    def __init__(self, path: Path, page: Any, number: int) -> None:
        like = page.keyframe
        self.path, self.decode, self.tables = path, like.decode, page.jpegtables
        self.offsets, self.lengths = page.dataoffsets, page.databytecounts
        _, _, self.height, self.width, self.samples = like.shaped
        self.side = (like.tilewidth, like.tilelength)
        if not like.is_tiled:
            self.side = self.width, min(like.rowsperstrip, self.height)
        try:
            check_size(*self.side)
        except ImageError:
            raise ImageError("it is stored in one piece; save it as a tiled pyramid") from None
        self.across = -(-self.width // self.side[0])
        self.first = number * self.across * -(-self.height // self.side[1])

    def read(self, box: Box) -> np.ndarray:
        (x, y, width, height), (wide, high) = box, self.side
        pixels = np.full((height, width, self.samples), GLASS, np.uint8)
        right, bottom = min(x + width, self.width), min(y + height, self.height)
        if right <= 0 or bottom <= 0 or x >= right or y >= bottom:
            return pixels
        for top, left in product(
            range(max(y, 0) // high * high, bottom, high),
            range(max(x, 0) // wide * wide, right, wide),
        ):
            index = self.first + top // high * self.across + left // wide
            if self.lengths[index]:  # a scanner leaves out what it did not scan
                x0, x1 = max(x, left), min(right, left + wide)
                y0, y1 = max(y, top), min(bottom, top + high)
                part = _SEGMENTS.get(self, index)[y0 - top : y1 - top, x0 - left : x1 - left]
                pixels[y0 - y : y1 - y, x0 - x : x1 - x] = part
        return pixels

    def segment(self, index: int) -> np.ndarray:
        with self.path.open("rb") as file:
            file.seek(self.offsets[index])
            data = file.read(self.lengths[index])
        if len(data) < self.lengths[index]:  # a JPEG codec would fill the rest with grey
            raise ImageError("truncated TIFF")
        return self.decode(data, index, jpegtables=self.tables)[0][0]


class _Segments:
    """The latest that were decoded. Neighbouring tiles share them, often at the same moment."""

    def __init__(self) -> None:
        self._kept = OrderedDict[tuple[_Plane, int], np.ndarray]()
        self._bytes, self._lock = 0, threading.Lock()
        self._turns = [threading.Lock() for _ in range(61)]

    def get(self, plane: _Plane, index: int) -> np.ndarray:
        key = plane, index
        with self._turns[hash(key) % len(self._turns)]:
            with self._lock:
                if key in self._kept:
                    self._kept.move_to_end(key)
                    return self._kept[key]
            pixels = plane.segment(index)
            with self._lock:
                self._kept[key], self._bytes = pixels, self._bytes + pixels.nbytes
                while self._bytes > CACHE_BYTES and len(self._kept) > KEPT_SEGMENTS:
                    self._bytes -= self._kept.popitem(last=False)[1].nbytes
            return pixels


_SEGMENTS = _Segments()


def _levels(file: Any) -> list[Any]:
    """The largest picture and its smaller copies, which not every program marks as such."""
    if not file.pages:
        raise ImageError("truncated TIFF")
    main, *others = sorted(file.series, key=lambda series: -np.prod(_size(series), dtype=float))
    levels = list(main.levels)
    for other in others:
        if not file.is_ome and _is_smaller_copy(main, other):
            levels += other.levels
        elif max(_size(other)) > LARGEST_LABEL or _size(other) == _size(main):
            raise ImageError("it holds several scans; export each as a file of its own")
    return sorted(levels, key=_size, reverse=True)


def _size(series: Any) -> tuple[int, int]:
    return series.keyframe.imagewidth, series.keyframe.imagelength


def _is_smaller_copy(main: Any, other: Any) -> bool:
    (width, height), (narrow, low) = _size(main), _size(other)
    alike = other.axes == main.axes and other.keyframe.is_tiled
    slack = 1 + height / width  # for rounding, on both sides
    return alike and narrow < width and abs(height * narrow / width - low) <= slack


def _downsample(main: Any, level: Any) -> float:
    """A whole number, if the level's size is only rounded from that."""
    full, reduced = np.array(_size(main)), np.array(_size(level))
    ratio = float(full.sum() / reduced.sum())
    nearest = (2 ** round(np.log2(ratio)), round(ratio))
    return next((n for n in nearest if np.abs(full / n - reduced).max() <= 1), ratio)


def _planes(path: Path, series: Any) -> list[_Plane]:
    page, shape = series.keyframe, dict(zip(series.axes, series.shape, strict=True))
    colours = len(series.pages) * page.samplesperpixel
    known = (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK)
    if page.photometric not in known and page.compression != COMPRESSION.JPEG:
        raise ImageError("its colours are neither RGB nor grey; save it in RGB")
    if shape.keys() - set("YXSC") or colours not in (1, 3 + len(page.extrasamples[:1])):
        raise ImageError("it has several channels, depths or times; save one picture in RGB")
    if page.dtype != np.uint8 or page.bitspersample != 8:
        raise ImageError(f"its values are {page.dtype}; save it with 8 bits a colour")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise ImageError(f"its compression, {int(page.compression)}, is not supported")
    return [_Plane(path, own, plane) for own in series.pages for plane in range(page.shaped[0])]


def _spacing(file: Any, series: Any) -> Spacing | None:
    if file.is_ome:
        sized = {"SizeX": str(_size(series)[0]), "SizeY": str(_size(series)[1])}.items()
        for pixels in ElementTree.fromstring(file.ome_metadata).iterfind(".//{*}Pixels"):
            if sized <= pixels.attrib.items() and "PhysicalSizeX" in pixels.attrib:
                across, down = (
                    float(pixels.get(f"PhysicalSize{axis}", "nan"))
                    * MICRONS.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), np.nan)
                    for axis in "XY"
                )
                return across, down
    page = series.keyframe
    unit = TAG_UNITS.get(page.resolutionunit)
    if file.is_imagej:
        unit = MICRONS.get(file.imagej_metadata.get("unit"), unit)
    if not (unit and "XResolution" in page.tags and all(page.resolution)):
        return None
    return unit / page.resolution[0], unit / page.resolution[1]
