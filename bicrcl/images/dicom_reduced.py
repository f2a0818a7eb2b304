"""A large grey frame of DICOM as its wavelet's low band, by the shortest way that gives that."""

import struct
from itertools import takewhile
from typing import Any

import numpy as np
from pydicom import uid

from .dicom_codecs import (
    CODESTREAM,
    CODING_STYLE,
    STREAMS,
    frame_stream,
    has_other_bits,
    stored_frame,
)
from .dicom_luts import stored_range
from .files import check_size
from .formats import HEAD, jpeg_segments
from .wavelet import centred, halvings, low_band

Shape = tuple[int, ...]
UNCOMPRESSED = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
START_OF_DATA, COMPONENT_STYLE, ORDER_CHANGE = 0x93, 0x53, 0x5F  # markers of JPEG 2000
BY_LAYER, BY_RESOLUTION = 0, (1, 2)  # its progression orders
SIGNED_20_BITS = 128 + 19


def reduced_frame(file: Any, index: int, least_side: int) -> tuple[np.ndarray, Shape]:
    """Of a file of 16-bit words. The second is the shape of the whole."""
    word = np.dtype("<i2" if file.PixelRepresentation else "<u2")
    if found := _stored_band(file, index, least_side):
        band, shape = found
    else:
        values, low, high = _values(file, index, word)
        shape = values.shape
        if values.ndim > 2 or values.itemsize > 2 or not halvings(shape, least_side):
            return values, shape
        band = low_band(values, halvings(shape, least_side), high - low)
    band, limits = centred(band, shape, halvings(shape, least_side)), np.iinfo(word)
    return band.round(out=band).clip(limits.min, limits.max, out=band).astype(word), shape


def _values(file: Any, index: int, word: np.dtype) -> tuple[np.ndarray, int, int]:
    """With the ends of their range, which holds 0. pydicom would copy plain ones three times."""
    unread, count = file.get_item("PixelData", keep_deferred=True), file.Rows * file.Columns
    plain = file.file_meta.TransferSyntaxUID in UNCOMPRESSED and not has_other_bits(file)
    if (
        plain
        and unread.value is None
        and file.SamplesPerPixel == 1
        and unread.length >= 2 * count * (index + 1)
    ):
        check_size(file.Columns, file.Rows)
        start = unread.value_tell + 2 * count * index
        values = np.frombuffer(file.buffer.getvalue(), word, count, start)
        (low, high), (least, most) = _ends(values), stored_range(file)
        if least <= low and high <= most:
            return values.reshape(file.Rows, file.Columns), low, high
    values = stored_frame(file, index)
    return values, *_ends(values)


def _ends(values: np.ndarray) -> tuple[int, int]:
    return int(values.min(initial=0)) if values.dtype.kind == "i" else 0, int(values.max(initial=0))


def _stored_band(file: Any, index: int, least_side: int) -> tuple[np.ndarray, Shape] | None:
    """If the frame is JPEG 2000 in one tile, whose coarse resolutions come first.

    Its header is rewritten as that of the smaller picture (T.800, A.5.1 and A.6.1), so the codec
    stops after those. Pillow can be asked for them, but it holds up all other threads meanwhile,
    and it clips the overshoot.
    """
    import imagecodecs

    if file.file_meta.TransferSyntaxUID not in STREAMS or has_other_bits(file):
        return None
    stream = frame_stream(file.PixelData, file, index)
    if stream.startswith(b"\xff\xd8") or (start := stream.find(CODESTREAM, 0, HEAD)) < 0:
        return None
    stream = stream[start:]
    width, height, left, top, *tile, _, _, count, depth = struct.unpack_from(">8IHB", stream, 8)
    heads = takewhile(lambda head: head[1] != START_OF_DATA, jpeg_segments(stream))
    style, *changes = (h for h in heads if h[1] in (CODING_STYLE, COMPONENT_STYLE, ORDER_CHANGE))
    length, precincts, order, layers, levels, lossless = struct.unpack_from(">2xHBBHxB3xB", style)
    bits, signed, skipped = depth % 128 + 1, depth >= 128, halvings((height, width), least_side)
    one_tile = not (left or top) and tile[0] >= width and tile[1] >= height
    plain = count == 1 and bits <= 16 and signed == bool(file.PixelRepresentation)
    in_order = not changes and (order in BY_RESOLUTION or (order == BY_LAYER and layers == 1))
    if not (one_tile and plain and in_order and 0 < skipped <= levels):
        return None
    check_size(width, height)
    small, at = bytearray(stream), stream.index(style)
    struct.pack_into(">2I", small, 8, -(-width >> skipped), -(-height >> skipped))
    small[at + 9] = levels - skipped
    if precincts % 2:  # their sizes end the segment, one for each resolution
        del small[at + 2 + length - skipped : at + 2 + length]
        struct.pack_into(">H", small, at + 2, length - skipped)
    if lossless:  # then the codec does not clip it, nor add the middle of an unsigned range
        small[42] = SIGNED_20_BITS
    middle = 2 ** (bits - 1) if lossless and not signed else 0
    return imagecodecs.jpeg2k_decode(small) + middle, (height, width)
