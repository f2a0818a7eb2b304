"""Images that lie packed in one file are copied once to a temporary one, which can seek."""

import os
import tempfile
import threading
import weakref
from functools import cached_property
from typing import IO

from bicrcl.utils.blame import blaming

MAX_IMAGES = 20_000_000
MAX_UNPACKED_BYTES = 2**36  # a part; MedMNIST's largest, at 224 px, is 14 GB


class Scratch:
    """One temporary file for the images of all the shards, of which there may be thousands."""

    def __init__(self) -> None:
        self.lock, self.length = threading.Lock(), 0

    @cached_property
    def file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as this object)
        weakref.finalize(self, file.close)
        return file

    def add(self, data: bytes) -> tuple[int, int]:
        """Its length and place, as `read` takes them."""
        with blaming(tempfile.gettempdir(), advice="set TMPDIR to unpack elsewhere"):
            self.file.write(data)
            self.file.flush()
        self.length += len(data)
        return len(data), self.length - len(data)

    def read(self, length: int, place: int) -> bytes:
        return os.pread(self.file.fileno(), length, place)
