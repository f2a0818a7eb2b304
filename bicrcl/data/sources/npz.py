"""MedMNIST `.npz` files, read one image at a time."""

import math
import shutil
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from bicrcl.data.checks.labels import ONE_CLASS
from bicrcl.data.imageset import ImageSet
from bicrcl.data.sample import Sample
from bicrcl.data.sources.sheets import as_text
from bicrcl.data.sources.unpacking import MAX_IMAGES, MAX_UNPACKED_BYTES, Scratch
from bicrcl.errors import BicrclError
from bicrcl.images.files import MAX_PIXELS
from bicrcl.utils.blame import blaming
from bicrcl.utils.names import MAX_CLASSES


class ImageArray:
    """One part's images. The first read unpacks them to a temporary file, not into memory."""

    def __init__(self, path: Path, part: str) -> None:
        self.path, self.name = path, f"{part}_images"
        with _member(path, self.name) as stream:
            self.shape = _image_shape(stream, f"{path}: {self.name}")
        self._scratch: Scratch | None = None
        self._lock = threading.Lock()

    def read(self, index: int) -> np.ndarray:
        with self._lock:
            self._scratch = self._scratch or self._unpack()
        size = math.prod(self.shape[1:])
        data = self._scratch.read(size, index * size)
        return np.frombuffer(data, np.uint8).reshape(self.shape[1:])

    def _unpack(self) -> Scratch:
        scratch, size, folder = Scratch(), math.prod(self.shape), tempfile.gettempdir()
        if size > shutil.disk_usage(folder).free:
            raise BicrclError(
                f"{self.path}: needs {size:,} bytes in {folder} to unpack; set TMPDIR"
            )
        with _member(self.path, self.name) as stream:
            _header(stream)
            while scratch.length <= size and (data := stream.read(2**20)):
                scratch.add(data)
        if scratch.length != size:
            raise BicrclError(
                f"{self.path}: {self.name} does not hold the images its header states"
            )
        return scratch


def read_npz(path: Path, multi_label: bool = False) -> dict[str, ImageSet]:
    """Images and labels of each part. A class's name is its number."""
    with _as_damage(path), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    parts = {}
    for part in ("train", "val", "test"):
        if f"{part}_images.npy" not in names:
            continue
        array = ImageArray(path, part)
        count = array.shape[0]
        with _member(path, f"{part}_labels") as stream:
            shape, _, dtype = _header(stream)
            if (several := len(shape) == 2 and 1 < shape[1] <= MAX_CLASSES) and not multi_label:
                raise BicrclError(f"{path}: is multi-label, but {ONE_CLASS}")
            if (shape[0] if several else math.prod(shape)) != count or dtype.kind not in "iu":
                raise BicrclError(
                    f"{path}: expected {count} whole numbers in {part}_labels, "
                    f"found {math.prod(shape)} of {dtype}"
                )
            stream.seek(0)
            labels = np.lib.format.read_array(stream, allow_pickle=False)
        if rows := [Sample(array, row) for row in range(count)]:
            parts[part] = ImageSet(rows, [*map(as_text, labels.reshape(count, -1).tolist())])
    if not parts:
        raise BicrclError(
            f"{path}: not a MedMNIST file: no train_images, val_images or test_images"
        )
    return parts


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An `.npy` file's shape, order and type, leaving the stream at its first value."""
    npy = np.lib.format
    old = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)


def _image_shape(stream: IO[bytes], name: str) -> tuple[int, ...]:
    shape, fortran, dtype = _header(stream)
    if len(shape) < 3 or shape[3:] not in ((), (1,), (3,)):
        raise BicrclError(
            f"{name} has shape {list(shape)}, not [N, H, W] or [N, H, W, 3]; "
            "3-D volumes are not supported"
        )
    if dtype != np.uint8 or fortran:
        raise BicrclError(f"{name} must be uint8 in C order; found {dtype}, {'CF'[fortran]} order")
    if min(shape) < 0 or not 0 < shape[1] * shape[2] <= MAX_PIXELS:
        raise BicrclError(
            f"{name} has images of {shape[2]} x {shape[1]}; 1 to {MAX_PIXELS:,} pixels fit"
        )
    if shape[0] > MAX_IMAGES or math.prod(shape) > MAX_UNPACKED_BYTES:
        raise BicrclError(
            f"{name} has shape {list(shape)}, over the limit of {MAX_IMAGES:,} images "
            f"or {MAX_UNPACKED_BYTES:,} bytes"
        )
    return shape


def _as_damage(path: Path) -> AbstractContextManager[None]:
    """zipfile and NumPy raise many types for a damaged file."""
    return blaming(f"{path}: cannot be read as a MedMNIST file", Exception)


@contextmanager
def _member(path: Path, key: str) -> Iterator[IO[bytes]]:
    with _as_damage(path), zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as stream:
        yield stream
