"""A pydicom plugin for the kinds of JPEG that Pillow lacks, from imagecodecs.

pydicom's own plugins need NumPy 2, which Triton's Python backend cannot use; or are GPL; or
abort the process on a damaged file.
"""

from typing import Any

import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder

from .files import ImageError

NAME = "bicrcl"
JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
OURS = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1, *JPEG_LS)
BY_PILLOW = (uid.JPEGBaseline8Bit, uid.JPEG2000Lossless, uid.JPEG2000)
DECODER_DEPENDENCIES = dict.fromkeys(OURS, ("imagecodecs",))


def plugin_for(file: Any) -> str:
    """Always the same one, whatever else is installed, so that the pixels are the same too."""
    syntax = file.file_meta.TransferSyntaxUID
    if syntax in BY_PILLOW or (syntax == uid.JPEGExtended12Bit and file.BitsStored == 8):
        return "pillow"
    if syntax in OURS:
        return NAME
    if syntax == uid.RLELossless:
        return "pydicom"
    if syntax in uid.UncompressedTransferSyntaxes:
        return ""
    known = syntax.name if syntax in uid.AllTransferSyntaxes else "an unknown encoding"
    raise ImageError(f"DICOM in {known} is not supported; convert it")


def is_available(syntax: str) -> bool:
    return syntax in OURS


def decode_frame(source: bytes, runner: Any) -> bytearray:
    import imagecodecs

    if b"\xff\xd9" not in source[-16:]:  # the codec would fill the rest with grey
        raise ValueError("no end marker")
    colour = runner.samples_per_pixel > 1
    shape = (runner.rows, runner.columns, 3)[: 2 + colour]
    # pydicom converts the colours, by what the DICOM fields say.
    space = {"colorspace": "RGB", "outcolorspace": "RGB"} if colour else {}
    for dtype in (np.uint16, np.uint8):
        try:  # the codec checks the stream's own size against `out`, before it allocates
            out = np.empty(shape, dtype)
            if runner.transfer_syntax in JPEG_LS:
                values = imagecodecs.jpegls_decode(source, out=out)
            else:
                values = imagecodecs.jpeg8_decode(source, out=out, **space)  # type: ignore[arg-type]
        except ValueError:
            continue
        runner.set_option("bits_allocated", 8 * values.itemsize)
        runner.set_option("planar_configuration", 0)
        return bytearray(values.tobytes())
    raise ValueError("the stream's size is not the one stated")


for _syntax in OURS:
    get_decoder(_syntax).add_plugin(NAME, (__name__, decode_frame.__name__))
