"""`bicrcl-predict --out` as a process of its own, to be watched, killed and compared."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from bicrcl.archive.ray_runtime import OWN_CLUSTER, node_options, privately
from bicrcl.errors import CheckFailed

COMMAND = [sys.executable, "-P", "-c", "from bicrcl.cli.predict import app; app()"]
TOLERANCE = 1e-5  # a matrix product rounds in another order for another number of rows or cores
MODEL_BYTES = 2**29  # room for a bundle in a node's object store


class Job:
    """It has started once it is made."""

    def __init__(self, arguments: Sequence[object], out: Path) -> None:
        self.out, self._log = out, tempfile.TemporaryFile()  # noqa: SIM115
        self._start, self._parts = time.perf_counter(), self.parts()
        self.seconds, self.peak_bytes = 0.0, 0
        self.first_rows: float | None = None  # seconds until then
        words = [*COMMAND, *map(str, arguments), "--out", str(out)]
        self.process = psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=self._log)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()
        self._log.close()

    def parts(self) -> int:
        return len([*self.out.glob("*.parquet")])

    def watch(self, until: Callable[[], object] = bool, seconds: float = np.inf) -> bool:
        """Until that is true, or the job is so old or has ended. Returns whether it still runs."""
        while self.process.poll() is None and not until() and self.seconds < seconds:
            with contextlib.suppress(psutil.Error):
                family = [self.process, *self.process.children()]
                self.peak_bytes = max(self.peak_bytes, sum(p.memory_info().rss for p in family))
            if self.first_rows is None and self.parts() > self._parts:
                self.first_rows = time.perf_counter() - self._start
            with contextlib.suppress(psutil.TimeoutExpired):
                self.process.wait(0.05 if self.first_rows is None else 0.25)
            self.seconds = time.perf_counter() - self._start
        return self.process.poll() is None

    def finish(self, expected: str | None = None) -> "Job":
        """It must succeed, or else fail with the `expected` words."""
        self.watch()
        self._log.seek(0)
        log = self._log.read().decode(errors="replace").strip()
        if expected not in log if expected else self.process.returncode:
            raise CheckFailed(f"the job ended with: {log.splitlines()[-1] if log else 'no error'}")
        return self


def rows_in(folder: Path) -> int:
    return sum(pq.read_metadata(part).num_rows for part in folder.glob("*.parquet"))


def difference(one: Path, other: Path) -> float:
    """The largest between any two of their numbers. Infinite if anything else differs."""
    first, second = (pq.read_table(folder).flatten() for folder in (one, other))
    if first.schema != second.schema or len(first) != len(second):
        return np.inf
    order = [(name, "ascending") for name in ("path", "frame") if name in first.column_names]
    largest = 0.0
    for a, b in zip(first.sort_by(order).columns, second.sort_by(order).columns, strict=True):
        if pa.types.is_floating(a.type) and a.is_null() == b.is_null():
            gaps = np.abs(a.fill_null(0).to_numpy() - b.fill_null(0).to_numpy())
            largest = max(largest, float(gaps.max(initial=0)))
        elif a != b:
            return np.inf
    return largest


@contextlib.contextmanager
def filled(folder: Path) -> Iterator[None]:
    """Its file system is full for as long as this lasts."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as filler:
        with contextlib.suppress(OSError):
            while filler.write(bytes(2**16)):
                pass
        yield


@contextlib.contextmanager
def cluster_here(nodes: int, cores: int) -> Iterator[Any]:
    """A real Ray cluster on the loopback address, whose nodes have that many `cores` each."""
    with patch.dict(os.environ, OWN_CLUSTER), privately(), node_options(cores, MODEL_BYTES) as made:
        from ray.cluster_utils import Cluster

        options, folder = made
        # It notes its address there, which must not replace that of a cluster of the user's.
        os.environ["RAY_TMPDIR"] = folder
        Path(folder, "ray").mkdir()
        cluster = Cluster()
        try:
            for _ in range(nodes):
                cluster.add_node(**options, temp_dir=folder)
            yield cluster
        finally:
            cluster.shutdown()
