"""One frame of a DICOM file's stored values, in any encoding (PS3.5 section 8).

A compressed stream states its own size, depth and often colours, and where the header disagrees
the stream is right. imagecodecs decodes them all: pydicom's own plugins
need NumPy 2, which Triton's Python backend cannot use; or are GPL; or abort on a damaged file.
"""

import struct
from itertools import takewhile
from typing import Any, BinaryIO

import numpy as np
from pydicom import pixels, uid
from pydicom.encaps import get_frame

from .dicom_luts import stored_range
from .files import check_size, unsupported
from .formats import JPEG_PROCESSES, jpeg_segments, lacking_encoding, lacking_format
from .memory import strips

# Every JPEG, JPEG-LS and JPEG 2000 syntax, then JPEG XL and High-Throughput JPEG 2000.
STREAMS = {f"1.2.840.10008.1.2.4.{n}" for n in (*range(50, 94), 110, 111, 112, 201, 202, 203)}
RARE_COLOURS = ("HSV", "ARGB", "CMYK", "YBR_PARTIAL_422", "YBR_PARTIAL_420", "XYB")
YBR = ("YBR_FULL", "YBR_FULL_422")
YBR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)
OVERLAY_BITS = range(0x60000102, 0x60200102, 0x20000)  # each overlay's place in a pixel's word
OFFSET_TABLES = ("ExtendedOffsetTable", "ExtendedOffsetTableLengths")
ADOBE, JFIF, JPEG_LS, START_OF_SCAN = 0xEE, 0xE0, 0xF7, 0xDA
CODESTREAM, CODING_STYLE, START_OF_TILE = b"\xff\x4f\xff\x51", 0x52, 0x90  # of JPEG 2000


def check_syntax(syntax: uid.UID) -> None:
    """Before its frames are looked for, since another encoding need not keep them apart."""
    if syntax not in (*STREAMS, *uid.UncompressedTransferSyntaxes, uid.RLELossless):
        known = syntax.name if syntax in uid.AllTransferSyntaxes else "an unknown encoding"
        raise unsupported(f"DICOM{' video' * (syntax in uid.MPEGTransferSyntaxes)} in {known}")


def stored_frame(file: Any, index: int) -> np.ndarray:
    """[H, W], or [H, W, 3] in RGB."""
    syntax, colours = file.file_meta.TransferSyntaxUID, file.PhotometricInterpretation
    check_size(file.Columns, file.Rows, file.SamplesPerPixel * file.BitsAllocated // 8)
    if colours in RARE_COLOURS and syntax not in STREAMS:
        raise unsupported(f"DICOM in {colours} colour")
    if syntax in STREAMS:
        values, is_ybr = _decompressed(file, index)
    else:
        values, is_ybr = _unpacked(file, index), colours in YBR
    if (shift := _used_bits(file) - (file.get("BitsStored") or file.BitsAllocated)) > 0:
        # In old files the bits need not be the lowest of each word, but some only say so.
        least, most = stored_range(file)
        misstated = least <= values.min() and values.max() <= most and (values % 2**shift).any()
        values = values if misstated else values >> shift
    if is_ybr and values.ndim == 3:
        top = 2 ** min(file.BitsStored, 8 * values.itemsize) - 1
        for rows in strips(*values.shape[:2]):
            values[rows] = _as_rgb(values[rows], top).round().clip(0, top)
    return values


def has_other_bits(file: Any) -> bool:
    """Whether a word's value is moved up in it, or shares it with an overlay."""
    return _used_bits(file) != file.BitsStored or _has_overlay(file)


def _has_overlay(file: Any) -> bool:
    return any(tag in file and file[tag].value for tag in OVERLAY_BITS)


def frame_stream(pixel_data: bytes | BinaryIO, file: Any, index: int) -> bytes:
    """One frame as it was compressed."""
    offsets = file.get(OFFSET_TABLES[0]), file.get(OFFSET_TABLES[1])
    return get_frame(
        pixel_data,
        index,
        number_of_frames=int(file.get("NumberOfFrames") or 1),
        extended_offsets=offsets if all(offsets) else None,
    )


def _used_bits(file: Any) -> int:
    """How many of a word's lowest bits reach up to the top of its value."""
    bits, high = file.get("BitsStored") or file.BitsAllocated, file.get("HighBit") or 0
    return int(high + 1 if bits <= high < file.BitsAllocated else bits)


def _as_rgb(ybr: np.ndarray, top: int) -> np.ndarray:
    return (ybr - np.array([0, 1, 1], np.float32) * ((top + 1) // 2)) @ YBR_TO_RGB


def _unpacked(file: Any, index: int) -> np.ndarray:
    packed = file.file_meta.TransferSyntaxUID == uid.RLELossless
    if file.BitsAllocated in (12, 24):
        raise unsupported(f"DICOM in words of {file.BitsAllocated} bits")
    if packed and file.BitsAllocated == 1:
        raise unsupported("DICOM in 1-bit RLE")
    options: dict[str, Any] = {"bits_stored": _used_bits(file)} if "BitsStored" in file else {}
    plugin = "pydicom" if packed else ""  # whatever else is installed
    return pixels.pixel_array(file, index=index, raw=True, decoding_plugin=plugin, **options)


def _decompressed(file: Any, index: int) -> tuple[np.ndarray, bool]:
    """The values, and whether they are YCbCr. The stream's first bytes choose the codec."""
    stream = frame_stream(file.PixelData, file, index)
    if stream.startswith(b"\xff\xd8"):
        return _jpeg(stream, file)
    if lacking_format(stream[:16]) == "JPEG XL":
        return _jpeg_xl(stream, file), False
    return _jpeg_2000(stream, file)


def _jpeg(stream: bytes, file: Any) -> tuple[np.ndarray, bool]:
    import imagecodecs

    if b"\xff\xd9" not in stream[-16:] and not stream.rstrip(b"\0\xff").endswith(b"\xff\xd9"):
        raise ValueError("no end marker")  # the codec would fill the rest with grey
    segments = list(takewhile(lambda head: head[1] != START_OF_SCAN, jpeg_segments(stream)))
    (frame,) = (head for head in segments if head[1] in JPEG_PROCESSES)
    bits, height, width, count = struct.unpack_from(">BHHB", frame, 4)
    out = _room(width or file.Columns, height or file.Rows, count, bits)
    is_ybr = file.PhotometricInterpretation in YBR
    if frame[1] == JPEG_LS and width and height:  # it may come in planes, so `out` may not fit
        return _as_stated(imagecodecs.jpegls_decode(stream), file), is_ybr
    unchanged: dict[str, Any] = {"colorspace": "RGB", "outcolorspace": "RGB"} if count > 1 else {}
    try:
        values = imagecodecs.jpeg8_decode(stream, out=out, **unchanged)
    except imagecodecs.Jpeg8Error:
        if "hierarchical" in (encoding := lacking_encoding(stream) or ""):
            raise unsupported(f"DICOM in {encoding}") from None
        raise
    if JPEG_PROCESSES[frame[1]] == "lossless JPEG":
        return _as_stated(values, file), is_ybr
    if not file.PixelRepresentation:  # a lossy value may overshoot, and must not wrap round
        values.clip(0, 2 ** min(_used_bits(file), bits) - 1, out=values)
    return _as_stated(values, file), count > 1 and jpeg_is_ybr(frame, segments, is_ybr)


def jpeg_is_ybr(frame: bytes, segments: list[bytes], stated: bool) -> bool:
    names, sampling = frame[10:19:3], frame[11:19:3]
    if names.upper() == b"RGB":
        return False
    if len(set(sampling)) > 1:  # only chroma is ever kept at a lower resolution
        return True
    for head in segments:
        if head[1] == ADOBE and head[2:9] == b"\0\x0eAdobe":
            return head[15] != 0
    return stated or any(head[1] == JFIF and head[4:8] == b"JFIF" for head in segments)


def _jpeg_2000(stream: bytes, file: Any) -> tuple[np.ndarray, bool]:
    import imagecodecs

    start = stream.index(CODESTREAM)  # DICOM forbids a JP2 header before it, but some have one
    said_ybr = b"colr\1\0\0\0\0\0\x12" in stream[:start]
    stream = stream[start:]
    right, bottom, left, top, *tile = struct.unpack_from(">6I", stream, 8)
    count, depth = struct.unpack_from(">HB", stream, 40)
    bits, signed = depth % 128 + 1, depth >= 128
    out = _room(right - left, bottom - top, count, bits, signed)
    if -(-right // tile[0]) * -(-bottom // tile[1]) > len(stream):  # each one costs memory
        raise ValueError("more tiles than bytes")
    try:
        values = imagecodecs.jpeg2k_decode(stream, out=out)
    except NotImplementedError:
        raise unsupported("DICOM in JPEG 2000 with unlike components") from None
    if _has_overlay(file):
        values = _as_stated(values, file)
    elif signed != bool(file.PixelRepresentation):  # the header says how to read the bits
        values = _lowest_bits(values, min(bits, _used_bits(file)) if signed else bits, not signed)
    segments = takewhile(lambda head: head[1] != START_OF_TILE, jpeg_segments(stream))
    transformed = any(head[1] == CODING_STYLE and head[8] for head in segments)
    if count == 1 or transformed or stream[46] != 1:  # the codec converts subsampled colour too
        return values, False
    if file.PhotometricInterpretation == "YBR_ICT" and not said_ybr:
        # That names a transform which the stream lacks. Slide scanners mean YCbCr by it, and
        # others RGB, which taken as YCbCr gives colours that cannot exist.
        step, white = max(len(values) // 64, 1), 2**bits - 1
        beyond = np.abs(_as_rgb(values[::step, ::step], white) / white - 0.5).max(2) > 0.56
        return values, bool(beyond.mean() < 0.01)
    return values, said_ybr or file.PhotometricInterpretation in YBR


def _jpeg_xl(stream: bytes, file: Any) -> np.ndarray:
    """The codec checks the stream's own size against `out`, before it decodes."""
    import imagecodecs

    out = _room(file.Columns, file.Rows, file.SamplesPerPixel, file.BitsStored)
    return _as_stated(imagecodecs.jpegxl_decode(stream, index=0, out=out), file)


def _room(width: int, height: int, count: int, bits: int, signed: bool = False) -> np.ndarray:
    if count not in (1, 3):
        raise unsupported(f"DICOM with {count} samples to a pixel")
    size = 1 if bits <= 8 else 2 if bits <= 16 else 4
    check_size(width, height, count * size)
    return np.zeros((height, width, 3)[: 2 + (count > 1)], f"{'ui'[signed]}{size}")


def _as_stated(values: np.ndarray, file: Any) -> np.ndarray:
    """With the header's sign, and without the bits above its depth, which may hold an overlay."""
    bits = _used_bits(file)
    if bits > 8 * values.itemsize:
        return values
    return _lowest_bits(values, bits, bool(file.PixelRepresentation))


def _lowest_bits(values: np.ndarray, bits: int, signed: bool) -> np.ndarray:
    values = values.view(f"{'ui'[signed]}{values.itemsize}")
    values <<= 8 * values.itemsize - bits
    values >>= 8 * values.itemsize - bits
    return values
