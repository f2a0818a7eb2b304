"""What a file is, judged by its first bytes, and the limits that come before any decoding."""

import os
import stat
import zlib
from pathlib import Path

FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM")
VOLUMES = {".nii", ".nrrd", ".mha", ".mhd"}
SLIDES = {".svs", ".ndpi", ".mrxs", ".scn", ".vsi", ".bif", ".czi"}
# Volumes and slides are listed so that they are refused by name, not passed over.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".jp2", ".ppm", ".pgm"}
    | {".dcm", ".dicom", *VOLUMES, *SLIDES}
)
MAX_PIXELS = 80_000_000
MAX_BYTES = 256 * 2**20
HEAD = 4096  # bytes that tell the format
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")


class ImageError(ValueError):
    """An image cannot be read. The message is the cause; the caller knows the name."""


class Frame(str):
    """A file's path, with the frame to take if the file holds several."""

    frame: int

    def __new__(cls, path: str, frame: int) -> "Frame":
        made = super().__new__(cls, path)
        made.frame = frame
        return made


def read_file(image: str | os.PathLike[str] | bytes) -> bytes:
    """Its content, if that can be a flat image of a size that we take."""
    if isinstance(image, bytes):
        _check_kind(image[:HEAD], len(image), "")
        return image
    try:
        status = Path(image).stat()
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
            raise ImageError("not a regular file")
        with Path(image).open("rb") as file:
            _check_kind(file.read(HEAD), status.st_size, Path(image).suffix.lower())
            file.seek(0)
            return file.read()
    except OSError as error:
        raise ImageError(error.strerror or str(error)) from error


def _check_kind(head: bytes, length: int, suffix: str) -> None:
    if not length:
        raise ImageError("empty file")
    if _is_volume(head) or (suffix in VOLUMES and not _is_flat(head)):
        raise ImageError("a 3-D volume; save the slices that you want as images")
    if suffix in SLIDES and (length > MAX_BYTES or not _is_flat(head)):
        raise ImageError("a whole-slide image; cut it into tiles")
    if length > MAX_BYTES:
        raise ImageError(
            f"{length:,} bytes is over the limit of {MAX_BYTES:,}; "
            "cut a whole-slide image into tiles, and a volume into slices"
        )


def looks_like_an_image(path: str) -> bool:
    """For a file whose name does not say."""
    try:
        if not Path(path).is_file():
            return False
        with Path(path).open("rb") as file:
            head = file.read(HEAD)
    except OSError:
        return True  # so that the decoder names the cause
    return _is_flat(head) or _is_volume(head)


def is_dicom(head: bytes) -> bool:
    """Old files have no preamble, and start with a low tag of group 2 or 8."""
    bare = (
        head[:2] in (b"\2\0", b"\x08\0") and head[3:4] == b"\0" and b"1.2.840.10008" in head[:HEAD]
    )
    return head[128:132] == b"DICM" or bare


def is_tiff(head: bytes) -> bool:
    return head[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def _is_flat(head: bytes) -> bool:
    others = head[8:12] == b"WEBP" or (head[:2] == b"BM" and head[6:10] == bytes(4))
    netpbm = head[:2] in (b"P5", b"P6") and head[2:3].isspace()
    return head.startswith(_MAGIC) or is_tiff(head) or is_dicom(head) or others or netpbm


def _is_volume(head: bytes) -> bool:
    if head.startswith(b"\x1f\x8b"):  # NIfTI is usually gzipped
        try:
            head = zlib.decompressobj(31).decompress(head, HEAD)
        except zlib.error:
            return False
    nifti = head[344:348] in (b"n+1\0", b"ni1\0") or head[4:8] == b"n+2\0"
    return (nifti and not _is_flat(head)) or head.startswith((b"NRRD0", b"ObjectType"))


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ImageError(f"{width} x {height} is over {MAX_PIXELS:,} pixels")


def pick_frame(kind: str, frames: int, frame: int | None) -> int:
    if frame is None:
        raise ImageError(
            f"{kind} with {frames} frame{'s' * (frames != 1)}; pick one with --frame N"
        )
    if not 0 <= frame < frames:
        raise ImageError(f"{kind} with frames 0 to {frames - 1} has no frame {frame}")
    return frame
