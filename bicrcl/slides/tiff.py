"""Slides in TIFF, through tifffile: OME-TIFF, QPTIFF, plain pyramids, and the JPEG of Aperio's."""

import re
import struct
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
from bicrcl.slides.pyramid import (
    GLASS,
    SEVERAL_SCANS,
    Box,
    Level,
    Picture,
    Spacing,
    downsample,
    is_plausible,
    over_glass,
)

CACHE_BYTES = 32 * 2**20  # of decoded segments, for all open slides together
KEPT_SEGMENTS = 4  # however large they are: a file may be one strip for each colour
LARGEST_LABEL = 4096  # px; a larger picture beside the slide is a scan of its own
NO_SCAN = re.compile(r"(?i)\b(label|macro|overview|preview|thumbnail)( image)?$")  # by its name
MICRONS = {"pm": 1e-6, "å": 1e-4, "nm": 1e-3, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25400}
SCALE_TAGS = 270, 282, 283  # ImageDescription, XResolution and YResolution
TAG_UNITS = {RESUNIT.INCH: 25400, RESUNIT.CENTIMETER: 1e4}
TAG_UNITS |= {RESUNIT.MILLIMETER: 1e3, RESUNIT.MICROMETER: 1}

silence("tifffile")


class TiffPyramid:
    def __init__(self, path: Path) -> None:
        with quietly(), tifffile.TiffFile(path) as file:
            found = sorted(_levels(file).items())
            self._planes = [[*_planes(path, series)] for _, series in found]
            full = found[0][1].keyframe
            self.mpp, self.in_strips = _spacing(file, found[0][1]), not full.is_tiled
            self.is_jpeg = full.compression == COMPRESSION.JPEG
        self.bounds = 0, 0, full.imagewidth, full.imagelength
        self.levels = [Level(*_size(series), factor) for factor, series in found]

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


def check_whole(path: Path) -> None:
    """Both libraries pass over the pages and tags that lie beyond the end of a file."""
    try:
        with quietly(), tifffile.TiffFile(path) as file:
            if not file.pages or not all(_is_whole(file, page) for page in file.pages):
                raise ImageError("truncated TIFF; copy the file again")
    except (tifffile.TiffFileError, struct.error) as error:
        raise ImageError("truncated or damaged TIFF; copy the file again") from error


def _is_whole(file: Any, page: Any) -> bool:
    """Whether the file holds its pixels, the tags that give its scale, and the pages it names."""
    handle, form = file.filehandle, file.tiff
    handle.seek(page.offset)
    (count,) = struct.unpack(form.tagnoformat, handle.read(form.tagnosize))
    tags = struct.iter_unpack(form.tagheaderformat, handle.read(count * form.tagsize))
    (following,) = struct.unpack(form.offsetformat, handle.read(form.offsetsize))
    ends = [*map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))]
    return (
        bool(ends)
        and max(following + 1, *ends, *(page.subifds or ())) <= handle.size
        and all(code in page.tags for code, *_ in tags if code in SCALE_TAGS)
        and all(_is_whole(file, inner) for inner in page.pages or ())
    )


def _levels(file: Any) -> dict[float, Any]:
    """The scan and its smaller copies, which not every program marks as such, by downsample."""
    scans = [s for s in file.series if not NO_SCAN.search(s.name or s.keyframe.description)]
    if file.is_svs:  # tifffile calls its second page a thumbnail, even if that is a level
        scans = [series for series in file.series if series.keyframe.is_tiled]
    main, *others = sorted(scans or file.series, key=lambda s: -np.prod(_size(s), dtype=float))
    base, levels = _picture(file, main), {1.0: main}
    base = base if is_plausible(base.mpp) else base._replace(mpp=None)
    for series in [*main.levels[1:], *(level for other in others for level in other.levels)]:
        own, is_listed = _picture(file, series), series in main.levels
        if is_listed and len(main.levels) > 2:  # scans do not halve in size twice by chance
            own = own._replace(is_reduced=True)
        if factor := downsample(base, own) if is_listed or own.mpp or not file.is_ome else None:
            if is_listed or (own.tile and series.axes == main.axes):  # and else a thumbnail
                levels.setdefault(factor, series)
        elif not own.is_reduced and _may_be_scan(own, base):
            raise ImageError(SEVERAL_SCANS)
    return levels


def _may_be_scan(other: Picture, base: Picture) -> bool:
    """A label with no name is small and has no scale. If the scan has none either, only the way
    in which they are stored tells them apart."""
    if is_plausible(other.mpp) or max(other.size) > LARGEST_LABEL or other.size == base.size:
        return True
    return not base.mpp and other.tile == base.tile


def _picture(file: Any, series: Any) -> Picture:
    page = series.keyframe
    tile = (page.tilewidth, page.tilelength) if page.is_tiled else None
    return Picture(_size(series), tile, _spacing(file, series), page.is_reduced or page.is_subifd)


def _size(series: Any) -> tuple[int, int]:
    return series.keyframe.imagewidth, series.keyframe.imagelength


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
    if file.is_ome and not series.keyframe.is_subifd:
        sized = {"SizeX": str(_size(series)[0]), "SizeY": str(_size(series)[1])}.items()
        for image in ElementTree.fromstring(file.ome_metadata).iterfind("{*}Image"):
            said = next(image.iterfind("{*}Pixels")).attrib
            if sized <= said.items() and image.get("Name", "") == series.name:
                across, down = (
                    float(said.get(f"PhysicalSize{axis}", 0))
                    * _microns(said.get(f"PhysicalSize{axis}Unit", "um"))
                    for axis in "XY"
                )
                if across and down:
                    return across, down
    page = series.keyframe
    unit = TAG_UNITS.get(page.resolutionunit)
    if file.is_imagej:
        unit = _microns(str(file.imagej_metadata.get("unit"))) or unit
    if not (unit and "XResolution" in page.tags and all(page.resolution)):
        return None
    return unit / page.resolution[0], unit / page.resolution[1]


def _microns(unit: str) -> float:
    """Of a unit's symbol or name, however it is spelt. It is 0 for what is no length."""
    name = re.sub(r"\\u00b5|\\u03bc|μ|micro", "u", unit.strip().casefold())
    name = re.sub(r"(?<=^[pnmc])(ico|ano|illi|enti)|(?<=^in)ch(es)?$", "", name)
    return MICRONS.get(re.sub(r"met(er|re)s?$|(?<=^u)ns?$", "m", name), 0)
