"""Reading a file: the limits that come before any decoding, and what a message may say of it."""

import io
import logging
import os
import stat
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, TypeVar

from PIL.Image import DecompressionBombError

from . import memory
from .formats import (
    HEAD,
    SLIDES,
    SUFFIXES,
    VOLUMES,
    is_dicom_index,
    is_flat,
    is_volume,
    lacking_format,
)

MAX_BYTES = 256 * 2**20  # of a file
MAX_DECODED_BYTES = 320_000_000
PIXEL_BYTES = 4  # what Pillow takes for a pixel of RGB, which every image may become
MAX_PIXELS = MAX_DECODED_BYTES // PIXEL_BYTES
MAX_FRAMES = 100_000  # of a file, so that a damaged header cannot ask for endless work
REMEMBERED_FILES = 64
WHOLE_SLIDE = "a whole-slide image; cut it into tiles, or give it to bicrcl-map"
DISC_INDEX = "the index of a DICOM disc, with no image in it; give the folder that holds it"

T = TypeVar("T")
_quiet = ContextVar("quiet", default=False)


class ImageError(ValueError):
    """An image cannot be read. The message is the cause; the caller knows the name."""


class NoPicture(ImageError):
    """A sound DICOM object that was never an image, such as a report or a presentation state."""


def unsupported(what: str) -> ImageError:
    """For a file that may well be sound."""
    return ImageError(f"{what} is not supported; convert it to PNG")


@contextmanager
def as_image_errors(kind: str) -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except DecompressionBombError:
        raise ImageError(f"the image is far over {MAX_PIXELS:,} pixels") from None
    except MemoryError:
        raise ImageError("there is not enough memory to decode it") from None
    except Exception as error:  # the codecs raise many types for a damaged file
        raise ImageError(getattr(error, "strerror", None) or f"damaged {kind}: {error}") from error


def read_file(image: str | os.PathLike[str] | bytes) -> bytes:
    """Its content, if that can be a flat image of a size that we take."""
    with opened(image) as file:
        if (length := file.seek(0, os.SEEK_END)) > MAX_BYTES:
            raise ImageError(
                f"{length:,} bytes is over the limit of {MAX_BYTES:,}; give a whole-slide image "
                "to bicrcl-map, and read a DICOM or TIFF stack with --frame"
            )
        if isinstance(image, bytes):
            return image
        memory.FILE_BYTES.reserve(length)
        file.seek(0)
        return file.read()


class _File(io.BufferedReader):
    """A file of many frames may have any length, but no one part of it may."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_BYTES:
            raise ImageError(f"damaged, or a part of it is over the limit of {MAX_BYTES:,} bytes")
        return super().read(size)


@contextmanager
def opened(image: str | os.PathLike[str] | bytes) -> Iterator[BinaryIO]:
    """At its start, if it can hold flat images."""
    if isinstance(image, bytes):
        _check_kind(image[:HEAD], len(image), "")
        yield io.BytesIO(image)
        return
    try:
        status = os.stat(image)  # noqa: PTH116 (several times as fast)
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
            raise ImageError("not a regular file")
        with _File(io.FileIO(os.fspath(image))) as file:
            suffix = os.path.splitext(image)[1].lower()  # noqa: PTH122
            _check_kind(file.read(HEAD), status.st_size, suffix)
            file.seek(0)
            yield file
    except OSError as error:
        raise ImageError(error.strerror or str(error)) from error


def remembered(find: Callable[[BinaryIO], T]) -> Callable[[BinaryIO], T]:
    """Where a file's frames lie is found once for all of them, and again if the file changes."""

    @lru_cache(REMEMBERED_FILES)
    def slot(*stamp: object) -> list[T]:
        return []

    def recall(file: BinaryIO) -> T:
        if not isinstance(file, _File):
            return find(file)
        status = os.fstat(file.fileno())
        stamp = file.name, status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size
        if not (known := slot(*stamp)):
            known.append(find(file))
        return known[0]

    return recall


def _check_kind(head: bytes, length: int, suffix: str) -> None:
    if not length:
        raise ImageError("empty file")
    if is_volume(head) or (suffix in VOLUMES and not is_flat(head)):
        raise ImageError("a 3-D volume; save the slices that you want as images")
    if suffix in SLIDES and (length > MAX_BYTES or not is_flat(head)):
        raise ImageError(WHOLE_SLIDE)
    if not is_flat(head) and (name := lacking_format(head, suffix)):
        raise unsupported(name)


def head_of(path: Path, length: int = HEAD) -> bytes:
    """The first bytes of any file. It has none if it cannot be read, or is no regular file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(length)
    return b""


def looks_like_an_image(path: str) -> bool:
    """By its name or its content. A file that only claims to be one counts, to be refused."""
    suffix = os.path.splitext(path)[1].lower()  # noqa: PTH122 (several times as fast)
    if (claimed := suffix in SUFFIXES) and suffix not in (".dcm", ".dicom"):
        return True
    try:
        if not Path(path).is_file():
            return claimed
        with Path(path).open("rb") as file:
            head = file.read(HEAD)
    except OSError:
        return True  # so that the decoder names the cause
    if is_dicom_index(head):
        return False
    return claimed or is_flat(head) or is_volume(head) or bool(lacking_format(head))


def check_size(width: int, height: int, depth: int = PIXEL_BYTES) -> None:
    """Before a decode, which waits here until there is memory for it. `depth` is bytes a pixel."""
    depth = max(depth, PIXEL_BYTES)
    if (size := width * height * depth) > MAX_DECODED_BYTES:
        raise ImageError(
            f"{width} x {height} is over {MAX_DECODED_BYTES // depth:,} pixels, which at {depth} "
            f"bytes each is the limit of {MAX_DECODED_BYTES:,} decoded bytes; scale it down"
        )
    memory.PIXELS.reserve(size // PIXEL_BYTES)


def pick_frame(kind: str, frames: int, frame: int | None) -> int:
    if frame is None:
        raise ImageError(
            f"{kind} with {frames} frames; pick one with --frame N, or take each with --frame all"
        )
    if not 0 <= frame < frames:
        raise ImageError(f"{kind} with frames 0 to {frames - 1} has no frame {frame}")
    return frame


class _WhileQuiet(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _quiet.get()


class _AnyWarningWhileQuiet(Warning, metaclass=_WhileQuiet):
    """`warnings.catch_warnings` would act on every thread."""


def silence(library: str) -> None:
    """Let `quietly` drop the messages of a library, once that has been imported."""
    warnings.filterwarnings("ignore", category=_AnyWarningWhileQuiet, module=library)
    for name in {library, *logging.root.manager.loggerDict}:  # a filter does not reach children
        if name.partition(".")[0] == library:
            logging.getLogger(name).addFilter(lambda _: not _quiet.get())


@contextmanager
def quietly() -> Iterator[None]:
    """pydicom's and tifffile's messages quote the file, which may name a patient.

    They are dropped in this thread only. The program's own use of them logs and warns as ever.
    """
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)
