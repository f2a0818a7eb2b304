"""TIFF. Pillow reads the plain 8-bit kinds; it cannot open the rest, or opens them wrongly."""

import contextlib
import io
import json
import math
import mmap
import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tifffile
from PIL import Image, UnidentifiedImageError
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from .decoding import Decoding
from .files import (
    MAX_FRAMES,
    WHOLE_SLIDE,
    ImageError,
    check_size,
    pick_frame,
    quietly,
    remembered,
    silence,
    unsupported,
)
from .formats import CAMERA_RAW, FORMATS, lacking_format
from .intensity import between, from_array, to_alpha, to_eight_bits
from .pillow import ORIENTATION, load

GREY = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
COLOURS = {PHOTOMETRIC.RGB: 3, PHOTOMETRIC.PALETTE: 1, PHOTOMETRIC.SEPARATED: 4}
ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
# None, CCITT, LZW, JPEG, Deflate, PackBits and ThunderScan: those that every build of it has.
PILLOWS_COMPRESSIONS = {*range(1, 9), 32771, 32773, 32809, 32946}
LOSSLESS = (1, 5, 8, 32773, 32946)  # none, LZW, Deflate and PackBits
JPEG = (COMPRESSION.OJPEG, COMPRESSION.JPEG)
SENSOR_DATA = (32803, 34892)  # photometric interpretations: a colour filter array, linear raw
MAX_SUB_PAGES = 16

silence("tifffile")


class Place(NamedTuple):
    """Of a frame."""

    offset: int  # of its page
    listed: bool = True  # whether it is all of a page of the main list, which Pillow can read
    skipped: int = 0  # bytes of the slices before it, where one page holds a whole stack


def count_frames(stream: BinaryIO) -> int:
    places, slide = _known_places(stream)
    if slide:
        raise ImageError(WHOLE_SLIDE)
    return len(places)


def read_frame(stream: BinaryIO, frame: int, decoding: Decoding) -> Image.Image | None:
    """None if the file has no others."""
    places, slide = _known_places(stream)
    if len(places) == 1:
        return None
    with _tiff_file(stream) as file:
        return _read(file, stream, _pick(places, slide, frame))


def read(data: bytes, frame: int | None, decoding: Decoding) -> Image.Image:
    with _tiff_file(stream := io.BytesIO(data)) as file:
        return _read(file, stream, _pick(*_places(file), frame))


@contextlib.contextmanager
def _tiff_file(stream: BinaryIO) -> Iterator[Any]:
    stream.seek(0)
    if name := lacking_format(stream.read(16)):
        raise unsupported(name)
    stream.seek(0)
    # Told of a microscope's own kind of TIFF, tifffile would skip the later pages' tags.
    plain: dict[str, Any] = {"is_lsm": False, "is_scanimage": False}
    with quietly(), tifffile.TiffFile(stream, name="", **plain) as file:
        yield file


def _pick(places: Sequence[Place], slide: bool, frame: int | None) -> Place:
    if slide and frame is None:
        raise ImageError(WHOLE_SLIDE)
    if slide or len(places) > 1:
        return places[
            pick_frame("a whole-slide image" if slide else "a TIFF stack", len(places), frame)
        ]
    return places[0]


def _read(file: Any, stream: BinaryIO, place: Place) -> Image.Image:
    if place.offset != (page := file.pages.first).offset:
        file.filehandle.seek(place.offset)
        page = tifffile.TiffPage(file, index=0)
    page.dataoffsets = tuple(at + place.skipped for at in page.dataoffsets)
    if page.imagedepth > 1 or (page.photometric in GREY and _channels(page) not in (1, 3)):
        raise ImageError("a TIFF volume, or one of several channels; save one as an image")
    depth = page.samplesperpixel * (1 if page.dtype is None else page.dtype.itemsize)
    check_size(page.imagewidth, page.imagelength, depth)
    check_size(page.tilewidth, page.tilelength * max(page.tiledepth, 1), depth)
    # Pillow needs the whole file mapped, so it gets only the later pages that it reads differently.
    in_reach = page is file.pages.first or not _is_plain(page)
    wanted = place.listed and in_reach and _suits_pillow(page)
    if wanted and (picture := _opened(stream, file, page)):
        return load(picture)
    picture = _picture(_samples(page, file.filehandle), page)
    picture.getexif()[ORIENTATION] = int(page.tags.valueof("Orientation", 1))
    return picture


@remembered
def _known_places(stream: BinaryIO) -> tuple[list[Place], bool]:
    with _tiff_file(stream) as file:
        return _places(file)


def _places(file: Any) -> tuple[list[Place], bool]:
    """Of every frame, and whether those are a slide's levels.

    A page may be a thumbnail or a mask, or hold a whole stack.
    """
    if not (pages := list(file.pages)):
        raise ImageError("truncated TIFF")
    first, listed = pages[0], {page.offset for page in pages}
    below = list(first.pages[:MAX_SUB_PAGES]) if first.subifds else []
    everything = [*pages, *below]
    if first.is_dng or any(page.photometric in SENSOR_DATA for page in everything):
        raise unsupported(CAMERA_RAW)
    levels = first.is_tiled and any(p.is_tiled or _is_picture(p) for p in everything[1:])
    if first.is_svs or first.is_ndpi or levels:
        return [Place(page.offset) for page in pages], True
    pictures = [*filter(_is_picture, pages)] or [*filter(_is_picture, below)] or pages
    if len(pictures) == 1 and (slices := _slices(page := pictures[0], file)) > 1:
        if slices > MAX_FRAMES:
            raise ImageError(f"a TIFF stack that claims over {MAX_FRAMES:,} frames")
        return [Place(page.offset, False, index * page.nbytes) for index in range(slices)], False
    return [Place(page.offset, page.offset in listed) for page in pictures], False


def _is_picture(page: Any) -> bool:
    return not (page.is_reduced or page.is_mask)


def _slices(page: Any, file: Any) -> int:
    """ImageJ, MetaMorph and tifffile may write a stack's slices in a row, under one page."""
    if not page.is_contiguous or page.dataoffsets[0] + 2 * page.nbytes > file.filehandle.size:
        return 1  # a slice that was cut from a stack often keeps the stack's description
    if page.is_imagej:
        return int(file.imagej_metadata.get("images", 1))
    if page.is_stk:
        return int(page.tags["UIC2tag"].count)
    if page.is_shaped and '"truncated": true' in page.shaped_description:
        return math.prod(json.loads(page.shaped_description)["shape"]) // page.size
    return 1


def _channels(page: Any) -> int:
    return int(page.samplesperpixel - sum(kind in ALPHA for kind in page.extrasamples))


def _suits_pillow(page: Any) -> bool:
    if np.max(page.bitspersample) > 8 or page.sampleformat != 1:
        return False
    planes = page.planarconfig == PLANARCONFIG.SEPARATE
    if planes and (page.compression == COMPRESSION.NONE or page.extrasamples):
        return False
    if page.photometric in GREY and _channels(page) > 1:
        return False
    if page.photometric == PHOTOMETRIC.PALETTE and np.max(page.colormap) <= 255:
        return False
    if page.photometric not in (*GREY, *COLOURS):  # only Pillow converts these
        return page.compression in (*PILLOWS_COMPRESSIONS, COMPRESSION.LZMA, COMPRESSION.ZSTD)
    return page.compression in PILLOWS_COMPRESSIONS


def _is_plain(page: Any) -> bool:
    """Bytes of grey or RGB that have lost nothing, which every reader reads alike."""
    kind = page.photometric, page.samplesperpixel, page.bitspersample
    usual = kind in ((PHOTOMETRIC.MINISBLACK, 1, 8), (PHOTOMETRIC.RGB, 3, 8))
    return usual and page.compression in LOSSLESS


class _Mapped(mmap.mmap):
    def getvalue(self) -> "_Mapped":
        """Pillow then has libtiff read this, and not the file."""
        return self


def _opened(stream: Any, file: Any, page: Any) -> Image.Image | None:
    """Pillow and libtiff reach a page by way of all before it, so a private copy starts with it."""
    if page is not file.pages.first:
        if isinstance(stream, io.BytesIO):
            stream = io.BytesIO(stream.getvalue())
        else:  # only what is written to is copied
            stream = _Mapped(stream.fileno(), 0, access=mmap.ACCESS_COPY)
        stream.seek(file.tiff.offsetsize)
        stream.write(struct.pack(file.tiff.offsetformat, page.offset))
    try:
        return Image.open(stream, formats=["TIFF"])
    except (OSError, SyntaxError, ValueError, KeyError, EOFError):  # a layout that it lacks
        return None


def _samples(page: Any, handle: Any) -> np.ndarray:
    """[H, W, samples], as they are stored."""
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise unsupported(f"TIFF with compression {_named(page.compression)}")
    as_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression in JPEG
    if not (as_rgb or page.photometric in (*GREY, *COLOURS)):
        raise unsupported(f"{page.bitspersample}-bit TIFF in colours {_named(page.photometric)}")
    if page.dtype is None or page.dtype.kind == "c":
        raise unsupported(f"TIFF of {page.bitspersample}-bit {_named(page.sampleformat)} samples")
    for at, length in zip(page.dataoffsets, page.databytecounts, strict=False):
        if at + length > handle.size:
            raise ImageError("truncated TIFF")
        if page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS:
            with contextlib.suppress(UnidentifiedImageError):  # the codec trusts its own header
                handle.seek(at)
                inner = Image.open(io.BytesIO(handle.read(length)), formats=FORMATS)
                check_size(*inner.size, page.dtype.itemsize * len(inner.getbands()))
    try:
        values = page.asarray(maxworkers=1, squeeze=False)  # [planes, 1, H, W, samples]
    except NotImplementedError as error:
        raise unsupported(f"this kind of TIFF ({error})") from None
    return np.moveaxis(values[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, -1)


def _named(code: Any) -> str:
    return str(getattr(code, "name", code))


def _picture(samples: np.ndarray, page: Any) -> Image.Image:
    count = _channels(page) if page.photometric in GREY else COLOURS.get(page.photometric, 3)
    extras = list(page.extrasamples) or [EXTRASAMPLE.UNASSALPHA] * (samples.shape[2] - count)
    kinds = [None] * (samples.shape[2] - len(extras)) + extras
    alpha = next((at for at, kind in enumerate(kinds) if kind in ALPHA), None)
    colours = samples[..., [at for at in range(len(kinds)) if at != alpha][:count]]
    bits = int(np.max(page.bitspersample))
    if page.photometric == PHOTOMETRIC.PALETTE:
        # Its entries should run to 65535, but some programs write them as they are.
        table = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        colours = table.astype(np.uint8)[colours[..., 0].astype(np.uint16)]
    elif page.photometric == PHOTOMETRIC.SEPARATED:
        inks = between(colours, 0, 1 if colours.dtype.kind == "f" else 2**bits - 1)
        picture = Image.frombytes("CMYK", (page.imagewidth, page.imagelength), inks.tobytes())
        picture.info["icc_profile"] = page.tags.valueof("InterColorProfile")
        return picture
    else:
        colours = to_eight_bits(colours, bits if bits < 8 else None)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colours = 255 - colours
    if alpha is None:
        return from_array(colours)
    picture = from_array(np.dstack([colours, to_alpha(samples[..., alpha])]))
    if kinds[alpha] == EXTRASAMPLE.ASSOCALPHA:  # the colours have been multiplied by it
        return Image.merge(picture.mode[:-1] + "a", picture.split()).convert(picture.mode)
    return picture
