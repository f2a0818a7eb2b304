"""The scanners' own formats, through OpenSlide."""

from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import openslide
from PIL import Image

from bicrcl.images.files import quietly
from bicrcl.slides.pyramid import Box, Level, over_glass

CACHE_BYTES = 32 * 2**20  # of decoded tiles, for all open slides together


class VendorPyramid:
    in_strips = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self._handle = slide = _open(path)
        sizes, stated = (
            zip(slide.level_dimensions, slide.level_downsamples, strict=True),
            slide.properties,
        )
        self.levels = [Level(width, height, downsample) for (width, height), downsample in sizes]
        whole = zip(("x", "y", "width", "height"), (0, 0, *slide.dimensions), strict=True)
        x, y, width, height = (int(stated.get(f"openslide.bounds-{k}", v)) for k, v in whole)
        self.bounds = x, y, width, height
        across, down = (stated.get(f"openslide.mpp-{axis}") for axis in "xy")
        self.mpp = (float(across), float(down)) if across and down else None
        says_rgb = stated.get("dicom.PhotometricInterpretation") == "RGB"
        self._is_ycbcr = says_rgb and _holds_ycbcr_jpeg(path)

    def read(self, level: int, box: Box) -> np.ndarray:
        downsample = self.levels[level].downsample
        request = (round(box[0] * downsample), round(box[1] * downsample)), level, box[2:]
        try:
            picture = self._handle.read_region(*request)
        except openslide.OpenSlideError:
            # One error kills a handle for all threads, so it may have been another tile's.
            self._handle = _open(self._path)
            picture = _open(self._path).read_region(*request)
        if self._is_ycbcr:
            *colours, alpha = picture.split()
            picture = Image.merge("YCbCr", colours).convert("RGB")
            picture.putalpha(alpha)
        return over_glass(np.asarray(picture))


def _open(path: Path) -> Any:
    slide = openslide.OpenSlide(path)
    slide.set_cache(_shared_cache())
    return slide


@cache
def _shared_cache() -> Any:
    return openslide.OpenSlideCache(CACHE_BYTES)


def _holds_ycbcr_jpeg(path: Path) -> bool:
    """Some converters write RGB in the header of such frames, and OpenSlide believes them."""
    import pydicom
    from pydicom.encaps import generate_fragments, parse_basic_offsets

    from bicrcl.images.dicom_codecs import START_OF_SCAN, jpeg_is_ybr
    from bicrcl.images.formats import JPEG_PROCESSES, jpeg_segments

    with quietly(), path.open("rb") as file:
        header = pydicom.dcmread(file, stop_before_pixels=True, specific_tags=["Rows"])
        if header.file_meta.TransferSyntaxUID != pydicom.uid.JPEGBaseline8Bit:
            return False
        file.seek(12, 1)  # past the pixels' tag, kind and length
        parse_basic_offsets(file)
        stream = next(generate_fragments(file))
    segments = list(takewhile(lambda head: head[1] != START_OF_SCAN, jpeg_segments(stream)))
    return jpeg_is_ybr(next(h for h in segments if h[1] in JPEG_PROCESSES), segments, False)
