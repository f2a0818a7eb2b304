"""Decoding in a process of its own, so that a file which hangs or kills it costs only its row."""

import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter, deque
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from bicrcl.archive.sources import File
from bicrcl.data.series import role_of
from bicrcl.errors import BicrclError
from bicrcl.images import (
    Decoding,
    ImageError,
    decode,
    dicom_tag,
    frame_count,
    looks_like_an_image,
    memory,
)
from bicrcl.utils.blame import blaming
from bicrcl.utils.hardware import reuse_freed_memory

TRIES = 2  # a decoder may also die, or be held up, through no fault of its file
MOST_FAULTS = 3  # frames of one file, after which its others are not tried
ONE_PIXEL = b"P5 1 1 255 x"
AHEAD = 4 * 2**20  # bytes of pixels that may wait in the socket, where the system allows that many


@dataclass(frozen=True)
class Reading:
    """What a decoder is to do with every file."""

    size: int
    decoding: Decoding
    frame: int | Literal["all"] | None
    keyword: str | None  # the one DICOM attribute to read
    base: str  # the folder that relative paths start from
    timeout: float  # seconds for one image
    grouped: bool = False  # then each file's role in a series is read too


class Decoded(NamedTuple):
    file: File
    # Its pixels, or its error, or the number of its frames. None if it is no image at all.
    content: np.ndarray | ImageError | int | None
    tag: str | None = None
    doubts: Sequence[str] = ()
    role: int = 0


class Decoder:
    """One process, for one thread. It starts on first use, and again whenever it has died."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self._closed, self._lock = reading, False, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._faults = Counter[str]()  # by file, whose frames may come in many calls

    def close(self) -> None:
        """From any thread. The one that is reading gets a `CancelledError`."""
        with self._lock:
            self._closed = True
            if self._process:
                _stop(self._process)

    def each(self, files: Sequence[File]) -> Generator[Decoded, None, None]:
        """In order. A caller that leaves it early closes it."""
        waiting, tries, faults = deque(files), Counter[File](), self._faults
        while waiting:
            if faults[waiting[0].path] >= MOST_FAULTS:
                cause = f"not tried, as {MOST_FAULTS} of its frames hung or killed the decoder"
                yield Decoded(waiting.popleft(), ImageError(cause))
                continue
            if not self._process:
                self._start()
            try:
                self._socket.sendall(pickle.dumps(list(waiting)))
                while waiting:
                    found = pickle.load(self._replies)
                    yield Decoded(waiting.popleft(), *found)
            except GeneratorExit:
                if waiting:  # their replies would be taken for those of the next call
                    self._end(hung=False)
                raise
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                cause = self._end(hung=isinstance(error, TimeoutError))
                tries[file := waiting[0]] += 1
                if tries[file] == TRIES:
                    faults[file.path] += 1
                    yield Decoded(waiting.popleft(), ImageError(cause))

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, AHEAD)
        self._replies = self._socket.makefile("rb")
        # It finds its modules where this process does, and leaves the cores to the model.
        settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        settings |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with blaming("a decoder's process cannot start"), theirs, self._lock:
            if self._closed:
                raise CancelledError
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | settings,
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        with suppress(OSError, EOFError):
            self._socket.sendall(pickle.dumps(self.reading))
            pickle.load(self._replies)
            self._socket.settimeout(self.reading.timeout)
            return
        self._end(hung=False)
        raise BicrclError("a decoder's process ended before it was given any file")

    def _end(self, hung: bool) -> str:
        """What its file's row would say."""
        with self._lock:
            process, self._process = self._process, None
        assert process
        self._replies.close()
        self._socket.close()
        _stop(process)  # one that has closed its socket has its exit status already
        if self._closed:
            raise CancelledError
        if hung:
            return f"it hung the decoder for over {self.reading.timeout:g} s"
        status = process.returncode or 0
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"it killed the decoder ({how})"


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # it may be stuck in the kernel
        process.wait(1)


def serve() -> None:
    """The process itself: one reply for each file, until the socket closes."""
    reuse_freed_memory()
    memory.PIXELS.lock_file = Path(__file__)  # the machine's decoders take turns at huge images
    link = socket.socket(fileno=0)
    with suppress(OSError, EOFError, pickle.UnpicklingError), link.makefile("rb") as requests:
        reading = pickle.load(requests)
        decode(ONE_PIXEL, reading.size, reading.decoding)  # its imports are no file's fault
        link.sendall(pickle.dumps("ready"))
        while True:
            for file in pickle.load(requests):
                # If the job is killed while this hangs, no one else is left to end it.
                signal.alarm(math.ceil(2 * reading.timeout))
                found = *_decode(file, reading), _role(reading, file.path)
                signal.alarm(0)
                link.sendall(pickle.dumps(found, pickle.HIGHEST_PROTOCOL))


_tag = lru_cache(1)(dicom_tag)  # the frames of a file come one after another


@lru_cache(1)
def _role(reading: Reading, path: str) -> int:
    return role_of(os.path.join(reading.base, path)) if reading.grouped else 0  # noqa: PTH118


def _decode(file: File, reading: Reading) -> tuple[Any, str | None, list[str]]:
    path, doubts = os.path.join(reading.base, file.path), list[str]()  # noqa: PTH118
    if file.found and not looks_like_an_image(path) and os.path.exists(path):  # noqa: PTH110
        return None, None, doubts
    tag = _tag(path, reading.keyword) if reading.keyword else None
    try:
        if reading.frame == "all" and file.frame is None and (frames := frame_count(path)) > 1:
            return frames, tag, doubts
        frame = file.frame if reading.frame == "all" else reading.frame
        return decode(path, reading.size, reading.decoding, doubts.append, frame), tag, doubts
    except ImageError as error:
        return error, tag, doubts
