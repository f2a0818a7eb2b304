"""JPEG, PNG and the other everyday formats, through Pillow."""

import io
import re
import threading
from contextlib import suppress
from typing import BinaryIO

from PIL import Image, UnidentifiedImageError

from .decoding import Decoding
from .files import ImageError, check_size, pick_frame, unsupported
from .formats import FORMATS, HEAD, is_flat, kind_of_document, lacking_encoding
from .intensity import from_array

ORIENTATION = 0x0112


class _Animation(threading.local):
    """The one that this thread is reading. Each frame is drawn over the last, so it goes on."""

    data = b""
    picture: Image.Image | None = None


_animation = _Animation()


def count_frames(file: BinaryIO) -> int:
    file.seek(0)
    if file.read(4).startswith((b"GIF", b"\x89PNG", b"RIFF")):
        with suppress(OSError, ValueError):  # the decoder will name the cause
            return getattr(Image.open(file, formats=FORMATS), "n_frames", 1)
    return 1


def read(data: bytes, frame: int | None, decoding: Decoding) -> Image.Image:
    try:
        return _read(data, frame, decoding.least_side)
    except ImageError as error:
        if str(error).startswith("damaged") and (encoding := lacking_encoding(data)):
            raise unsupported(encoding) from None
        raise
    except (OSError, ValueError) as error:
        if encoding := lacking_encoding(data):
            raise unsupported(encoding) from None
        if isinstance(error, UnidentifiedImageError):
            raise ImageError(_why_unknown(data[:HEAD])) from None
        if re.search("unsupported|too large|too much", str(error), re.I):  # Pillow's own limits
            raise unsupported(f"this kind of file ({error})") from None
        raise


def _why_unknown(head: bytes) -> str:
    formats = f"{', '.join(FORMATS)}, DICOM"
    if kind := kind_of_document(head):
        return f"{kind}, not an image in a supported format ({formats})"
    if is_flat(head):
        return "not an image that we can read: its header is damaged, or of a rare kind"
    return f"not an image in a supported format ({formats})"


def _read(data: bytes, frame: int | None, least_side: int | None) -> Image.Image:
    picture, _animation.picture = _animation.picture, None
    if not (picture and frame and picture.tell() < frame and _animation.data == data):
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
    _animation.data = b""
    # A camera's MPO file is a JPEG with previews attached, not a stack.
    frames = 1 if picture.format == "MPO" else getattr(picture, "n_frames", 1)
    if frames > 1:
        check_size(*picture.size)  # seeking decodes the frames on the way
        picture.seek(pick_frame(f"a {picture.format}", frames, frame))
    deep = picture.format == "PNG" and data[24] == 16 and picture.mode.startswith("RGB")
    if deep:
        check_size(*picture.size, 2 * len(picture.mode))
    if least_side and picture.format in ("JPEG", "MPO"):
        check_size(*picture.size)
        picture.info["whole_size"] = picture.size
        picture.draft(None, (least_side, least_side))  # a half, a quarter or an eighth
    load(picture)
    if deep and frames == 1:
        import imagecodecs  # Pillow keeps only the top 8 bits, which turns 12-bit colour black

        orientation = picture.getexif().get(ORIENTATION, 1)
        picture.close()
        picture = from_array(imagecodecs.png_decode(data))
        picture.getexif()[ORIENTATION] = orientation
    elif frames > 1 and picture.tell() < frames - 1:
        _animation.data, _animation.picture = data, picture
        return picture.copy()
    return picture


def load(picture: Image.Image) -> Image.Image:
    check_size(*picture.size)
    try:
        picture.load()
    except OSError as error:
        cause = "truncated" if "truncated" in str(error).lower() else "damaged"
        raise ImageError(f"{cause} {picture.format}") from error
    return picture
