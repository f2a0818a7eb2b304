"""An engine in a process of its own, which works only when asked."""

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.utils.hardware import reuse_freed_memory


class Worker:
    """It must answer before the `deadline`, a time of `time.monotonic`, if there is one."""

    def __init__(self, opener: Callable[[], object], deadline: float | None = None) -> None:
        self.deadline, self._born = deadline, time.perf_counter()
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(opener, theirs))
        self._process.start()
        theirs.close()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    @property
    def age(self) -> float:
        """In seconds."""
        return time.perf_counter() - self._born

    def ask(self, job: Callable[..., Any], *arguments: object) -> Any:
        """`job(engine, *arguments)`, computed in the worker."""
        try:
            self._pipe.send((job, arguments))
            if self.deadline and not self._pipe.poll(max(self.deadline - time.monotonic(), 0)):
                self._process.kill()
                raise CheckFailed("it was not ready when the time was up")
            result, failure = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise CheckFailed("its process died; it may have run out of memory") from error
        if failure:
            raise failure
        return result


def peak_memory(_: object) -> int | None:
    """In bytes. getrusage would not do: a new process inherits its parent's figure."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return 1024 * int(line.split()[1])
    return None


def _work(opener: Callable[[], object], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops it
    os.dup2(sys.stderr.fileno(), 1)  # stdout is for the report
    reuse_freed_memory()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which the parent's kill would leak
    logging.getLogger("bicrcl").setLevel(logging.ERROR)
    engine = None
    with contextlib.suppress(EOFError):
        while True:
            job, arguments = pipe.recv()
            try:
                engine = engine or opener()
                pipe.send((job(engine, *arguments), None))
            except Exception as error:  # whatever stops one engine, the others are still timed
                kind = BicrclError if isinstance(error, BicrclError) else CheckFailed
                pipe.send((None, kind(cause_of(error))))


def cause_of(error: Exception) -> str:
    """In one line."""
    if isinstance(error, BicrclError):
        return " ".join(str(error).split())
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
