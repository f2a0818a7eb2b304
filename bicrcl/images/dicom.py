"""DICOM, through pydicom. Only the fields that describe the pixels are ever read."""

import io
import logging
import warnings
import zlib
from typing import Any

import numpy as np
import pydicom
from PIL import Image
from pydicom import pixels, uid

from . import dicom_codecs
from .files import HEAD, MAX_BYTES, ImageError, check_size, pick_frame
from .intensity import between, from_array, to_eight_bits

PIXEL_DATA = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
FIELDS: list[Any] = [
    *range(0x00280002, 0x00280122),  # the layout of the pixels
    *range(0x00281050, 0x00281224),  # window, rescale and palette
    *("ModalityLUTSequence", "VOILUTSequence", "PresentationLUTShape", "SOPClassUID"),
    *("ExtendedOffsetTable", "ExtendedOffsetTableLengths", *GROUPS, *PIXEL_DATA),
]

# pydicom's messages quote values from the file, and in a damaged file those may be anything.
warnings.filterwarnings("ignore", module="pydicom")
logging.getLogger("pydicom").disabled = True


def read_dicom(data: bytes, frame: int | None) -> Image.Image:
    try:
        return _read(data, frame)
    except ImageError:
        raise
    except Exception as error:  # its text is dropped for the same reason
        raise ImageError(f"truncated or damaged DICOM ({type(error).__name__})") from None


def _read(data: bytes, frame: int | None) -> Image.Image:
    _check_deflated(data)
    file = pydicom.dcmread(io.BytesIO(data), force=True, specific_tags=FIELDS)
    if not any(field in file for field in PIXEL_DATA):
        raise ImageError("a DICOM file with no image in it, or truncated before its image")
    frames, index = int(file.get("NumberOfFrames") or 1), 0
    slide = file.get("SOPClassUID") == uid.VLWholeSlideMicroscopyImageStorage
    if slide or frames > 1:
        index = pick_frame(
            "a whole-slide DICOM" if slide else "a DICOM volume or clip", frames, frame
        )
    check_size(file.Columns, file.Rows)
    if not file.file_meta.get("TransferSyntaxUID"):
        implicit = file.original_encoding[0]
        plain = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        file.file_meta.TransferSyntaxUID = plain
    values = pixels.pixel_array(file, index=index, decoding_plugin=dicom_codecs.plugin_for(file))
    if file.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(values, file)[..., :3]
        return from_array(colours if colours.dtype == np.uint8 else to_eight_bits(colours))
    if values.ndim == 3:
        return from_array(values)
    _adopt_groups(file, index)
    grey = _grey(values, file)
    inverse = file.PhotometricInterpretation == "MONOCHROME1"
    return from_array(
        255 - grey if inverse or file.get("PresentationLUTShape") == "INVERSE" else grey
    )


def _grey(stored: np.ndarray, file: Any) -> np.ndarray:
    """The modality's rescale, then the first LUT or window (DICOM PS3.3, C.11)."""
    for field in ("RescaleSlope", "RescaleIntercept"):
        if field in file and file[field].is_empty:
            del file[field]
    values = pixels.apply_modality_lut(stored, file)
    if file.get("VOILUTSequence"):
        entries = pixels.apply_voi(np.rint(values).astype(np.int64), file)
        return between(entries, 0, 2 ** file.VOILUTSequence[0].LUTDescriptor[2] - 1)
    centre, width = (np.ravel(file.get(f"Window{part}"))[0] for part in ("Center", "Width"))
    if centre not in (None, "") and width not in (None, "") and float(width) > 0:
        centre, width, shape = float(centre), float(width), file.get("VOILUTFunction")
        if shape == "SIGMOID":
            return between(np.tanh(2 * (values - centre) / width), -1, 1)
        black = centre - width / 2
        return between(values, black, black + width - (shape != "LINEAR_EXACT" and width > 1))
    if isinstance(padding := file.get("PixelPaddingValue"), int) and (stored != padding).any():
        # What lies outside a scanner's field would otherwise take up half of the range.
        values = np.where(stored == padding, values[stored != padding].min(), values)
    return to_eight_bits(values)


def _adopt_groups(file: Any, index: int) -> None:
    """An enhanced file keeps its rescale and window in groups: shared, or one for each frame."""
    for name, at in zip(GROUPS, (0, index), strict=True):
        for group in list(file.get(name) or [])[at : at + 1]:
            for macro in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in list(group.get(macro) or [])[:1]:
                    file.update(item)


def _check_deflated(data: bytes) -> None:
    """pydicom would unpack such a file whole, however large that makes it."""
    if uid.DeflatedExplicitVRLittleEndian.encode() in data[:HEAD]:
        packed, length = data[144 + int.from_bytes(data[140:144], "little") :], 0
        stream = zlib.decompressobj(-zlib.MAX_WBITS)
        while chunk := stream.decompress(packed, 2**20):
            packed, length = stream.unconsumed_tail, length + len(chunk)
            if length > MAX_BYTES:
                raise ImageError(f"a deflated DICOM that unpacks to over {MAX_BYTES:,} bytes")
