"""MedMNIST `.npz` files, read one image at a time."""

import math
import os
import shutil
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from bicrcl.errors import BicrclError


class ImageArray:
    """One part's images. The first read unpacks them to a temporary file, not into memory."""

    def __init__(self, path: Path, part: str) -> None:
        self.path, self.key = path, f"{part}_images"
        with _member(path, self.key) as stream:
            self.shape = _image_shape(stream, f"{path}: {self.key}")
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def read(self, index: int) -> np.ndarray:
        with self._lock:
            self._file = self._file or self._unpack()
        size = math.prod(self.shape[1:])
        data = os.pread(self._file.fileno(), size, index * size)
        return np.frombuffer(data, np.uint8).reshape(self.shape[1:])

    def _unpack(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as this object)
        weakref.finalize(self, file.close)
        with _member(self.path, self.key) as stream:
            _image_shape(stream, f"{self.path}: {self.key}")
            shutil.copyfileobj(stream, file)
            file.flush()
        if file.tell() != math.prod(self.shape):
            raise BicrclError(f"{self.path}: {self.key} does not hold the images its header states")
        return file


class ArrayRow(NamedTuple):
    """One image of an `.npz` file."""

    array: ImageArray
    row: int

    def __str__(self) -> str:
        return f"{self.array.path}:{self.array.key}[{self.row}]"


def read_npz(path: Path) -> dict[str, tuple[list[ArrayRow], list[str]]]:
    """Images and labels of each part. A class's name is its number."""
    with _archive(path) as archive:
        names = archive.namelist()
    parts = {}
    for part in ("train", "val", "test"):
        if f"{part}_images.npy" not in names:
            continue
        array = ImageArray(path, part)
        count = array.shape[0]
        with _member(path, f"{part}_labels") as stream:
            labels = np.lib.format.read_array(stream, allow_pickle=False)
        if labels.ndim == 2 and labels.shape[1] > 1:
            raise BicrclError(f"{path}: is multi-label, but each image must have one class")
        if labels.size != count or labels.dtype.kind not in "iu":
            raise BicrclError(
                f"{path}: expected {count} whole numbers in {part}_labels, "
                f"found {labels.size} of {labels.dtype}"
            )
        name_of = {label: str(label) for label in np.unique(labels).tolist()}
        rows = [ArrayRow(array, row) for row in range(count)]
        if rows:
            parts[part] = rows, [name_of[label] for label in labels.ravel().tolist()]
    if not parts:
        raise BicrclError(
            f"{path}: not a MedMNIST file: no train_images, val_images or test_images"
        )
    return parts


def _image_shape(stream: IO[bytes], name: str) -> tuple[int, ...]:
    """Read the `.npy` header, leaving the stream at the first pixel."""
    npy = np.lib.format
    old = npy.read_magic(stream) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
        stream
    )
    if len(shape) < 3 or shape[3:] not in ((), (1,), (3,)):
        raise BicrclError(
            f"{name} has shape {list(shape)}, not [N, H, W] or [N, H, W, 3]; "
            "3-D volumes are not supported"
        )
    if dtype != np.uint8 or fortran:
        raise BicrclError(f"{name} must be uint8 in C order; found {dtype}, {'CF'[fortran]} order")
    return shape


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise BicrclError(f"{path}: cannot be read as a MedMNIST file: {error}") from error


@contextmanager
def _member(path: Path, key: str) -> Iterator[IO[bytes]]:
    with _archive(path) as archive, archive.open(f"{key}.npy") as stream:
        yield stream
