"""DICOM, through pydicom. The decoder reads only the fields that describe the pixels."""

import io
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import pydicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate, generate_fragments, parse_basic_offsets, parse_fragments
from pydicom.filereader import read_partial
from pydicom.pixels.utils import get_expected_length
from pydicom.tag import Tag

from . import memory
from .decoding import Decoding
from .dicom_codecs import OFFSET_TABLES, OVERLAY_BITS, check_syntax, frame_stream, stored_frame
from .dicom_grey import PADDING, ct_window, may_be_reduced, shown_grey, unsigned_bits
from .dicom_luts import through_palette
from .dicom_reduced import reduced_frame
from .files import (
    DISC_INDEX,
    MAX_BYTES,
    MAX_FRAMES,
    WHOLE_SLIDE,
    ImageError,
    NoPicture,
    check_size,
    pick_frame,
    quietly,
    remembered,
    silence,
)
from .formats import HEAD
from .intensity import from_array, to_eight_bits

PIXEL_DATA = tuple(PADDING)
DEFLATED = uid.DeflatedExplicitVRLittleEndian.encode()
GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
FIELDS: list[Any] = [
    *range(0x00280002, 0x00280126),  # the layout of the pixels, and padding
    *range(0x00281050, 0x00281224),  # window, rescale and palette
    *("ModalityLUTSequence", "VOILUTSequence", "PresentationLUTShape", "SOPClassUID"),
    *("Modality", "ImageType", "SOPInstanceUID", *OFFSET_TABLES, *GROUPS, *PIXEL_DATA),
    *OVERLAY_BITS,
]
TAGS: list[Any] = [*map(Tag, FIELDS)]
PIXEL_TAGS = {*map(Tag, PIXEL_DATA)}
UNDEFINED = 0xFFFFFFFF  # the length of compressed pixels
NOT_IN_PARTS = (uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRBigEndian)
# The names of the SOP classes that always have pixels.
PICTURES = re.compile(r"(Image|Map|Volume|Volume Analysis|(?<!Surface )Segmentation) Storage")

silence("pydicom")


class Layout(NamedTuple):
    """What every frame of a file needs, with none of their pixels."""

    header: Any
    frames: int
    overrides: list[list[Any]]  # for each frame, the items with its own rescale and window
    pixels: int | None = None  # the tag that holds them; None if no frame can be read by itself
    start: int = 0
    length: int = 0
    fragments: Sequence[int] = ()  # where each frame starts, if it is compressed in one piece


def read(data: bytes, frame: int | None, decoding: Decoding) -> Image.Image:
    with _without_quotes():
        _check_deflated(data)
        # Large pixels stay where they are until they are asked for.
        file = read_partial(io.BytesIO(data), None, memory.SMALL, force=True, specific_tags=TAGS)
        if not any(field in file for field in PIXEL_DATA):
            raise _why_no_pixels(file)
        _settle_syntax(file)
        index = _pick(file, _frames(file), frame)
        return _shown(file, index, _overrides(file, index), decoding)


def read_frame(stream: BinaryIO, frame: int, decoding: Decoding) -> Image.Image | None:
    """Only that frame's bytes are read. None if it has no others, or they cannot be parted."""
    with _without_quotes():
        layout = _layout(stream)
        if layout.frames == 1 or layout.pixels is None:
            return None
        index, file = _pick(layout.header, layout.frames, frame), layout.header[:]
        file.file_meta = layout.header.file_meta
        check_size(file.Columns, file.Rows, file.SamplesPerPixel * file.BitsAllocated // 8)
        # It becomes a file of this one frame.
        file.add_new(layout.pixels, "OB", _frame_bytes(stream, layout, index))
        file.add_new("NumberOfFrames", "IS", 1)
        for table in OFFSET_TABLES:
            file.pop(table, None)
        return _shown(file, 0, layout.overrides[min(index, len(layout.overrides) - 1)], decoding)


def count_frames(stream: BinaryIO) -> int:
    with _without_quotes():
        layout = _layout(stream)
        if _is_slide(layout.header):
            raise ImageError(WHOLE_SLIDE)
        return layout.frames


def read_tags(file: BinaryIO, keywords: Sequence[str]) -> dict[str, str]:
    with quietly():
        found = pydicom.dcmread(
            _checked(file), force=True, stop_before_pixels=True, specific_tags=list(keywords)
        )
        values = {name: value for name in keywords if (value := found.get(name)) is not None}
        return {name: text for name, value in values.items() if (text := str(value).strip(" \0"))}


@contextmanager
def _without_quotes() -> Iterator[None]:
    try:
        with quietly():
            yield
    except (ImageError, MemoryError):
        raise
    except Exception as error:  # its text may quote any value in the file
        raise ImageError(f"truncated or damaged DICOM ({type(error).__name__})") from None


@remembered
def _layout(stream: BinaryIO) -> Layout:
    met: list[tuple[int, str | None, int]] = []

    def at_pixels(tag: int, kind: str | None, length: int) -> bool:
        if tag in PIXEL_TAGS:
            met.append((tag, kind, length))
        return bool(met)

    header = read_partial(_checked(stream), at_pixels, force=True, specific_tags=TAGS)
    if not met:
        raise _why_no_pixels(header)
    _settle_syntax(header)
    (tag, kind, length), frames = met[-1], _frames(header)
    # The frames that have no group of their own share the last entry.
    own = min(frames, len(header.get(GROUPS[1]) or ()))
    overrides = [_overrides(header, index) for index in range(own + 1)]
    for name in GROUPS:
        header.pop(name, None)
    header.buffer = None  # it may hold the whole file
    if frames == 1 or not _is_in_parts(header, length):
        return Layout(header, frames, overrides)
    start, fragments = stream.seek(12 if kind else 8, os.SEEK_CUR), []  # past the tag and length
    if length == UNDEFINED and not parse_basic_offsets(stream) and OFFSET_TABLES[0] not in header:
        fragments = parse_fragments(stream)[1]
    whole = fragments if len(fragments) == frames else []
    return Layout(header, frames, overrides, tag, start, length, whole)


def _is_in_parts(header: Any, length: int) -> bool:
    """Whether each frame is a run of bytes, whose place the header gives."""
    if header.file_meta.TransferSyntaxUID in NOT_IN_PARTS or header.BitsAllocated % 8:
        return False
    # Some files only say that their colour is subsampled, which pydicom tells by their length.
    halved = header.PhotometricInterpretation == "YBR_FULL_422" and length != UNDEFINED
    return not (halved and length > get_expected_length(header) + 1)


def _frame_bytes(stream: BinaryIO, layout: Layout, index: int) -> bytes:
    header = layout.header
    if layout.length != UNDEFINED:
        size = get_expected_length(header) // layout.frames
        stream.seek(layout.start + index * size)
        if (index + 1) * size > layout.length or len(data := stream.read(size)) < size:
            raise EOFError
        return data
    if layout.fragments:
        stream.seek(layout.fragments[index])
        return encapsulate([next(generate_fragments(stream))])
    stream.seek(layout.start)
    return encapsulate([frame_stream(stream, header, index)])


def _why_no_pixels(file: Any) -> ImageError:
    """An image that was cut short is no more to be passed over than any other damaged one."""
    meta = file.file_meta
    # A class counts only if what follows it is there too, or it might be cut short itself.
    kind = file.get("SOPClassUID") if "SOPInstanceUID" in file else None
    kind = kind or ("TransferSyntaxUID" in meta and meta.get("MediaStorageSOPClassUID"))
    if not kind or "BitsAllocated" in file or PICTURES.search(kind.name):
        return ImageError("a DICOM file with no image in it, or truncated before its image")
    if kind == uid.MediaStorageDirectoryStorage:
        return NoPicture(DISC_INDEX)
    name = "a private kind" if kind.name == kind else kind.name.replace(" Storage", "")
    return NoPicture(f"a DICOM object with no image in it ({name})")


def _settle_syntax(file: Any) -> None:
    if not file.file_meta.get("TransferSyntaxUID"):
        implicit, little = file.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    check_syntax(file.file_meta.TransferSyntaxUID)


def _frames(file: Any) -> int:
    if (frames := int(file.get("NumberOfFrames") or 1)) > MAX_FRAMES and not _is_slide(file):
        raise ImageError(f"a DICOM file that claims over {MAX_FRAMES:,} frames")
    return max(frames, 1)


def _is_slide(file: Any) -> bool:
    return bool(file.get("SOPClassUID") == uid.VLWholeSlideMicroscopyImageStorage)


def _pick(file: Any, frames: int, frame: int | None) -> int:
    if _is_slide(file):
        if frame is None:
            raise ImageError(WHOLE_SLIDE)
        return pick_frame("a whole-slide DICOM", frames, frame)
    return pick_frame("a DICOM volume or clip", frames, frame) if frames > 1 else 0


def _shown(file: Any, index: int, overrides: list[Any], decoding: Decoding) -> Image.Image:
    for item in overrides:
        file.update(item)
    if decoding.least_side and may_be_reduced(file, decoding):
        stored, shape = reduced_frame(file, index, decoding.least_side)
    else:
        shape = (stored := stored_frame(file, index)).shape
    if file.PhotometricInterpretation == "PALETTE COLOR":
        return from_array(through_palette(stored, file))
    if stored.ndim == 3:
        return from_array(to_eight_bits(stored, unsigned_bits(file)))
    picture = from_array(shown_grey(stored, file, decoding))
    picture.info.update(ct_window=ct_window(file), whole_size=shape[::-1])
    return picture


def _overrides(file: Any, index: int) -> list[Any]:
    """An enhanced file keeps its rescale and window in groups: shared, or one for each frame."""
    return [
        item
        for name, at in zip(GROUPS, (0, index), strict=True)
        for group in (file.get(name) or [])[at : at + 1]
        for macro in ("PixelValueTransformationSequence", "FrameVOILUTSequence")
        for item in (group.get(macro) or [])[:1]
    ]


def _checked(stream: BinaryIO) -> BinaryIO:
    """At its start, and safe for pydicom to unpack."""
    stream.seek(0)
    if DEFLATED in (head := stream.read(HEAD)):
        _check_deflated(head + stream.read(MAX_BYTES))
        if stream.read(1):
            raise ImageError(f"a deflated DICOM of over {MAX_BYTES:,} bytes")
    stream.seek(0)
    return stream


def _check_deflated(data: bytes) -> None:
    """pydicom would unpack such a file whole, however large that makes it."""
    if DEFLATED in data[:HEAD]:
        packed, length = data[144 + int.from_bytes(data[140:144], "little") :], 0
        stream = zlib.decompressobj(-zlib.MAX_WBITS)
        while chunk := stream.decompress(packed, 2**20):
            packed, length = stream.unconsumed_tail, length + len(chunk)
            if length > MAX_BYTES:
                raise ImageError(f"a deflated DICOM that unpacks to over {MAX_BYTES:,} bytes")
        memory.PIXELS.reserve(length)
