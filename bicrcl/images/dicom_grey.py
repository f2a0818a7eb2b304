"""From a grey DICOM's stored values to what a viewer shows (PS3.3 C.11, and C.7.5.1.1.2)."""

from typing import Any

import numpy as np
from pydicom import uid

from .decoding import Decoding, Window
from .dicom_luts import Range, first_lut, stored_range
from .intensity import between, to_eight_bits

PADDING = {
    "PixelData": ("PixelPaddingValue", "PixelPaddingRangeLimit"),
    "FloatPixelData": ("FloatPixelPaddingValue", "FloatPixelPaddingRangeLimit"),
    "DoubleFloatPixelData": ("DoubleFloatPixelPaddingValue", "DoubleFloatPixelPaddingRangeLimit"),
}
# In angiography and fluoroscopy the stored values are the ones to show. A modality LUT leads back
# from them to the beam's intensity, for measuring (PS3.3 C.8.7.1.1.2). The last is for two planes.
SHOWN_AS_STORED = (
    uid.XRayAngiographicImageStorage,
    uid.XRayRadiofluoroscopicImageStorage,
    "1.2.840.10008.5.1.4.1.1.12.3",
)
AIR_TO_BONE = 0.0, 2000.0


def shown_grey(stored: np.ndarray, file: Any, decoding: Decoding) -> np.ndarray:
    if decoding.measuring_luts or file.get("SOPClassUID") not in SHOWN_AS_STORED:
        values, possible, bits = _modality(stored, file)
    else:
        values, possible, bits = stored, stored_range(file), unsigned_bits(file)
    padding, graded = _padding(stored, file)
    if decoding.window and ct_window(file):  # nothing else that the file asks for has a say
        return np.where(padding, np.uint8(0), _through(decoding.window, values))
    grey = _voi(values, possible, file)
    windowed = grey is not None
    if not windowed and padding.any() and not padding.all():
        # What lies outside a scanner's field would otherwise take up half of the range.
        values = values.copy()
        values[padding] = np.quantile(values[~padding], 0.5, method="lower")
    if grey is None:
        grey = to_eight_bits(values, bits, stretch=graded)
    inverse = file.get("PresentationLUTShape") == "INVERSE"
    if inverse or file.PhotometricInterpretation == "MONOCHROME1":
        grey = 255 - grey
    # A window's author has seen to the padding, unless it falls off the bright end.
    return np.where(padding & (grey == 255) if windowed else padding, np.uint8(0), grey)


def ct_window(file: Any) -> Window | None:
    """The one that it asks for, or else a wide one. None unless it is CT in Hounsfield units.

    A scout, a screen capture and a map of iodine are not (PS3.3 C.8.2.1). Converters call the units
    US, for unspecified, where the scanner left them unsaid.
    """
    is_slice = file.get("Modality") == "CT" and "LOCALIZER" not in (file.get("ImageType") or ())
    if not is_slice or (file.get("BitsStored") or file.BitsAllocated) <= 8:
        return None
    units = str(file.get("RescaleType") or "HU").upper()
    in_hounsfields = units.startswith(("HU", "HOUNSFIELD", "US"))
    if not in_hounsfields or _number(file, "RescaleIntercept") is None:
        return None
    return _window(file) or AIR_TO_BONE


def may_be_reduced(file: Any, decoding: Decoding) -> bool:
    """Whether it is deep and grey, and its tones do not depend on its values.

    Any other picture could as well be a PNG or a TIFF file, and must give the same pixels as that.
    """
    deep = file.BitsAllocated == 16 and (file.get("BitsStored") or 0) > 8
    toned = _window(file) or file.get("VOILUTSequence") or (decoding.window and ct_window(file))
    return bool(deep and toned and file.PhotometricInterpretation.startswith("MONOCHROME"))


def unsigned_bits(file: Any) -> int | None:
    return None if file.get("PixelRepresentation", 1) else file.get("BitsStored")


def _modality(stored: np.ndarray, file: Any) -> tuple[np.ndarray, Range, int | None]:
    """The values in the modality's units, their possible range, and their depth if any."""
    possible, bits = stored_range(file), unsigned_bits(file)
    if lut := first_lut(file, "ModalityLUTSequence", possible):
        return lut(stored), (0, 2**lut.bits - 1), lut.bits
    slope, intercept = (_number(file, f"Rescale{part}") for part in ("Slope", "Intercept"))
    if not slope or intercept is None or (slope, intercept) == (1, 0):
        return stored, possible, bits
    if bits and bits <= 8 and not (_window(file) or file.get("VOILUTSequence")):
        # All of the possible range is shown, and a rescale moves that range with the values.
        return stored if slope > 0 else 2**bits - 1 - stored, possible, bits
    values = stored.astype(np.float64)
    values *= slope
    values += intercept
    low, high = sorted(end * slope + intercept for end in possible)
    return values, (low, high), None


def _voi(values: np.ndarray, possible: Range, file: Any) -> np.ndarray | None:
    """By the first LUT or else the first window, if there is one."""
    if lut := first_lut(file, "VOILUTSequence", possible):
        return lut.in_eight_bits()(values)
    window = _window(file)
    return _through(window, values, file.get("VOILUTFunction")) if window else None


def _through(window: Window, values: np.ndarray, shape: str | None = None) -> np.ndarray:
    centre, width = window
    if shape == "SIGMOID":
        return between(np.tanh(2 * (values - centre) / width), -1, 1)
    black = centre - width / 2
    if shape != "LINEAR_EXACT" and width == 1 and values.dtype.kind != "f":
        return between(values > black, 0, 1)
    return between(values, black, black + width - (shape != "LINEAR_EXACT" and width > 1))


def _window(file: Any) -> Window | None:
    centre, width = _number(file, "WindowCenter"), _number(file, "WindowWidth")
    return (centre, width) if centre is not None and width is not None and width > 0 else None


def _number(file: Any, field: str) -> float | None:
    """The first of its values. Some devices write a decimal comma, which pydicom refuses."""
    value: Any = getattr(file.get_item(field), "value", None)
    if isinstance(value, bytes):
        value = value.partition(b"\\")[0].strip(b" \0").replace(b",", b".").decode()
    first = np.ravel(value)[0]
    return None if first in (None, "") else float(first)


def _padding(stored: np.ndarray, file: Any) -> tuple[np.ndarray, bool]:
    """Which pixels are no part of the image, and whether they take a range of values."""
    fields = next(fields for kind, fields in PADDING.items() if kind in file)
    value, limit = (file.get(field) for field in fields)
    if not isinstance(value, int | float):
        return np.zeros(stored.shape, bool), False
    ends = np.array([value, limit if isinstance(limit, int | float) else value])
    if stored.dtype.kind != "f":  # the pixels say whether these are signed
        ends = ends.astype(f"{stored.dtype.kind}2")
    elif np.isnan(ends).any():
        return np.isnan(stored), False
    padding = (stored >= ends.min()) & (stored <= ends.max())
    return padding, bool((stored[padding] != ends[0]).any())
