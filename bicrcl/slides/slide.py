"""A slide by reference. Its pixels are counted as QuPath does: at level 0, from its bounds."""

import math
import stat
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

from bicrcl.errors import BicrclError
from bicrcl.images import ImageError
from bicrcl.images.files import as_image_errors, check_size, quietly
from bicrcl.images.formats import HEAD, is_dicom, is_tiff
from bicrcl.slides.files import TIFFS
from bicrcl.slides.pyramid import Box, Pyramid
from bicrcl.utils.blame import blaming

OPEN_SLIDES = 32
ENLARGEMENT = 1.1  # a level that is this much too coarse still serves, for a quarter of the work
PIECE = 512  # px: the side of the most that a view reads at once


@dataclass(frozen=True)
class Slide:
    """It opens its file when that is needed. What cannot be read raises `ImageError`."""

    path: Path
    stamp: tuple[int, int]  # the file's length and time, so that a changed file is opened again

    @classmethod
    def at(cls, path: Path) -> "Slide":
        check_extra()
        with as_image_errors("slide"):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ImageError("not a regular file")
        return cls(path, (status.st_size, status.st_mtime_ns))

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def pyramid(self) -> Pyramid:
        return _opened(self)

    @property
    def size(self) -> tuple[int, int]:
        return self.pyramid.bounds[2:]

    def tile(self, box: Box, side: int) -> np.ndarray:
        """uint8 RGB, not resized, from the coarsest level that gives it about `side` pixels."""
        level = self._level(min(box[2:]) / side)
        x, y, width, height = map(round, self._on_level(box, level))
        return self._read(level, (x, y, max(width, 1), max(height, 1)))

    def view(self, box: tuple[float, float, float, float], width: int, height: int) -> np.ndarray:
        """uint8 [height, width, 3]. It reads in pieces, so that no box is too large."""
        level = self._level(min(box[2] / width, box[3] / height))
        x, y, wide, high = self._on_level(box, level)
        across, down = wide / width, high / height  # of the level's pixels, for each of ours
        columns, rows = max(int(PIECE / across), 1), max(int(PIECE / down), 1)
        if self.pyramid.in_strips:
            columns, rows = width, max(int(PIECE**2 / wide / down), 1)
        pixels = np.empty((height, width, 3), np.uint8)
        for row in range(0, height, rows):
            for column in range(0, width, columns):
                part = pixels[row : row + rows, column : column + columns]
                left, top = x + column * across, y + row * down
                right, bottom = left + part.shape[1] * across, top + part.shape[0] * down
                x0, y0 = math.floor(left), math.floor(top)
                whole = x0, y0, math.ceil(right) - x0, math.ceil(bottom) - y0
                exact = left - x0, top - y0, right - x0, bottom - y0
                piece = Image.fromarray(self._read(level, whole))
                part[:] = np.asarray(piece.resize(part.shape[1::-1], Image.Resampling.BOX, exact))
        return pixels

    def _level(self, downsample: float) -> int:
        fine = sum(level.downsample <= downsample * ENLARGEMENT for level in self.pyramid.levels)
        return max(fine - 1, 0)

    def _on_level(self, box: tuple[float, ...], level: int) -> list[float]:
        (left, top, *_), (x, y, width, height) = self.pyramid.bounds, box
        downsample = self.pyramid.levels[level].downsample
        return [value / downsample for value in (left + x, top + y, width, height)]

    def _read(self, level: int, box: Box) -> np.ndarray:
        check_size(*box[2:])
        with as_image_errors("slide"):
            return self.pyramid.read(level, box)


def check_extra() -> None:
    if not all(map(find_spec, ("openslide", "shapely"))):
        raise BicrclError("whole slides need an extra: pip install 'bicrcl[slides]'")


def naming(path: object) -> AbstractContextManager[None]:
    """For the faults of a whole slide, which no single tile can report."""
    return blaming(path, ImageError)


@lru_cache(OPEN_SLIDES)
def _opened(slide: Slide) -> Pyramid:
    import openslide

    from bicrcl.slides.tiff import TiffPyramid, check_whole
    from bicrcl.slides.vendors import VendorPyramid

    with as_image_errors("slide"):
        with slide.path.open("rb") as file:
            head = file.read(HEAD)
        vendor = openslide.OpenSlide.detect_format(slide.path)
        # Hamamatsu's offsets and DICOM's preamble only look like TIFF's.
        if (tiff := is_tiff(head) and not is_dicom(head)) and vendor != "hamamatsu":
            check_whole(slide.path)
        if vendor not in (None, "generic-tiff"):
            pyramid = VendorPyramid(slide.path)
            return _direct(slide.path, pyramid) if vendor == "aperio" else pyramid
        # To OpenSlide, an OME-TIFF is a generic TIFF with one level and no scale.
        if tiff and (slide.path.suffix.lower() in TIFFS or _is_more_than_a_preview(slide.path)):
            return TiffPyramid(slide.path)
    raise ImageError("not a slide that OpenSlide or tifffile reads; convert it to OME-TIFF")


def _is_more_than_a_preview(path: Path) -> bool:
    """Formats such as Olympus's start as a TIFF of previews, and keep the scan elsewhere."""
    import tifffile

    with quietly(), tifffile.TiffFile(path) as file:
        in_levels = file.pages.first.is_tiled and len(file.series[0].levels) > 1
        return in_levels or file.is_ome or file.is_qpi or file.is_svs


def _direct(path: Path, opened: Pyramid) -> Pyramid:
    """tifffile reads JPEG tiles five times as fast. It must first give what OpenSlide does."""
    from bicrcl.slides.tiff import TiffPyramid

    try:
        with as_image_errors("slide"):
            direct = TiffPyramid(path)
            if not direct.is_jpeg or [s[:2] for s in direct.levels] != [
                s[:2] for s in opened.levels
            ]:
                return opened
            for level in range(len(direct.levels)):
                ours, theirs = (pyramid.read(level, (0, 0, 8, 8)) for pyramid in (direct, opened))
                if not np.allclose(ours, theirs, 0, 2):
                    return opened
    except ImageError:
        return opened
    direct.mpp = opened.mpp
    return direct
