"""The scanners' own formats, through OpenSlide."""

from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import openslide
from PIL import Image

from bicrcl.images import ImageError
from bicrcl.images.files import quietly
from bicrcl.slides.files import series_of
from bicrcl.slides.pyramid import SEVERAL_SCANS, Box, Level, Picture, downsample, over_glass

CACHE_BYTES = 32 * 2**20  # of decoded tiles, for all open slides together


class VendorPyramid:
    in_strips = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self._handle = slide = _open(path)
        stated, sizes = slide.properties, slide.level_dimensions
        self._factors = factors = slide.level_downsamples  # it places a region by these
        tiles = [
            (int(stated.get(f"{level}-width", 1)), int(stated.get(f"{level}-height", 1)))
            for level in (f"openslide.level[{at}].tile" for at in range(len(sizes)))
        ]
        pictures = [Picture(*own, None, True) for own in zip(sizes, tiles, strict=True)]
        self._is_ycbcr = [False] * len(sizes)
        if (vendor := stated["openslide.vendor"]) == "dicom":
            pictures, self._is_ycbcr = _dicom_levels(path, pictures)
        if vendor in ("aperio", "dicom"):  # for these, OpenSlide goes by a level's size alone
            ours = [1, *(downsample(pictures[0], other) for other in pictures[1:])]
            factors = [
                theirs if n and abs(sizes[0][0] / n - sizes[0][0] / theirs) < 2 else n  # px apart
                for n, theirs in zip(ours, factors, strict=True)
            ]
        if not all(n or own.is_reduced for n, own in zip(factors, pictures, strict=True)):
            raise ImageError(SEVERAL_SCANS)
        known = sorted((factor, at) for at, factor in enumerate(factors) if factor)
        self.levels = [Level(*pictures[at].size, factor) for factor, at in known]
        self._numbers = [at for _, at in known]  # OpenSlide's
        whole = zip(("x", "y", "width", "height"), (0, 0, *slide.dimensions), strict=True)
        x, y, width, height = (int(stated.get(f"openslide.bounds-{k}", v)) for k, v in whole)
        self.bounds = x, y, width, height
        across, down = (stated.get(f"openslide.mpp-{axis}") for axis in "xy")
        self.mpp = (float(across), float(down)) if across and down else None

    def read(self, level: int, box: Box) -> np.ndarray:
        (x, y, width, height), ours = box, self.levels[level].downsample
        factor = self._factors[level := self._numbers[level]]
        left, top = (x, y) if factor == ours else (_aligned(x, factor), _aligned(y, factor))
        size = width + x - left, height + y - top
        request = (round(left * factor), round(top * factor)), level, size
        try:
            picture = self._handle.read_region(*request)
        except openslide.OpenSlideError:
            # One error kills a handle for all threads, so it may have been another tile's.
            self._handle = _open(self._path)
            picture = _open(self._path).read_region(*request)
        if self._is_ycbcr[level]:
            *colours, alpha = picture.split()
            picture = Image.merge("YCbCr", colours).convert("RGB")
            picture.putalpha(alpha)
        return over_glass(np.asarray(picture)[y - top :, x - left :])


def _aligned(start: int, factor: float) -> int:
    """The nearby pixel that level 0 addresses best. OpenSlide blurs what starts between two."""
    near = range(start, max(start - 64, min(start, 0) - 1), -1)
    return min(near, key=lambda at: abs(at * factor - round(at * factor)))


def _open(path: Path) -> Any:
    try:
        slide = openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:  # it may be sound, and of a kind that is not read
        raise ImageError(f"OpenSlide cannot open it: {error}") from error
    slide.set_cache(_shared_cache())
    return slide


@cache
def _shared_cache() -> Any:
    return openslide.OpenSlideCache(CACHE_BYTES)


def _dicom_levels(path: Path, levels: list[Picture]) -> tuple[list[Picture], list[bool]]:
    """Each by its own file, with whether OpenSlide leaves its colours in YCbCr."""
    import pydicom

    series, headers = series_of(path), {}
    for other in (file for file in path.parent.iterdir() if series_of(file) == series):
        with quietly(), other.open("rb") as file:
            header = pydicom.dcmread(file, stop_before_pixels=True)
            if "VOLUME" in header.ImageType:
                size = header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows
                headers[size] = header, _holds_unstated_ycbcr(header, file)
    pictures, first = [], headers[levels[0].size][0]
    for level in levels:
        header, mpp = headers[level.size][0], None
        with suppress(AttributeError, LookupError, TypeError):
            measures = header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
            down, across = (1000 * step for step in measures.PixelSpacing)
            mpp = (across, down) if across > 0 else None
        is_reduced = "RESAMPLED" in header.ImageType or header.ImageType != first.ImageType
        pictures.append(level._replace(mpp=mpp, is_reduced=is_reduced))
    return pictures, [headers[level.size][1] for level in levels]


def _holds_unstated_ycbcr(header: Any, file: BinaryIO) -> bool:
    """Some converters write RGB in the header of such frames, and OpenSlide believes them."""
    from pydicom import encaps, uid

    from bicrcl.images.dicom_codecs import START_OF_SCAN, jpeg_is_ybr
    from bicrcl.images.formats import JPEG_PROCESSES, jpeg_segments

    if header.file_meta.TransferSyntaxUID != uid.JPEGBaseline8Bit:
        return False
    file.seek(12, 1)  # past the pixels' tag, kind and length
    encaps.parse_basic_offsets(file)
    stream, stated = (
        next(encaps.generate_fragments(file)),
        header.PhotometricInterpretation != "RGB",
    )
    segments = list(takewhile(lambda head: head[1] != START_OF_SCAN, jpeg_segments(stream)))
    held = jpeg_is_ybr(next(h for h in segments if h[1] in JPEG_PROCESSES), segments, stated)
    if stated and not held:  # OpenSlide would convert them, which cannot be undone
        raise ImageError("a level's header says YCbCr, but its JPEG holds RGB; correct the header")
    return held and not stated
