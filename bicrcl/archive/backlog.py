"""The files that still need a row: each once, however often and in whatever order it is named."""

import hashlib
import os
import sqlite3
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice

from bicrcl.archive.sources import File, Frames, as_text
from bicrcl.utils.blame import blaming

SMALLEST_CHUNK = 8
PATIENCE = 0.5  # seconds to wait for a slow list


@contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    """It spills to a file with no name, so memory stays flat and a kill leaves nothing behind."""
    cause = "the job's index cannot be written to the temporary folder"
    advice = "make room or set TMPDIR, and the same command goes on where it stopped"
    with (
        closing(sqlite3.connect("", check_same_thread=False)) as database,
        blaming(cause, sqlite3.OperationalError, advice=advice),
    ):
        database.execute("PRAGMA journal_mode = OFF")
        yield database


class Backlog:
    """A thread fills it ahead of the work, which starts at once and soon knows its own length."""

    def __init__(self, database: sqlite3.Connection, base: str, done: Iterable[str]) -> None:
        """Relative paths start from `base`."""
        self._database, self._base = database, base
        database.execute("CREATE TABLE files (key BLOB UNIQUE, path BLOB, found, stamp)")
        keys = ((self._key(path),) for path in done)
        added = database.executemany("INSERT OR IGNORE INTO files (key) VALUES (?)", keys)
        self.done = self._length = self._taken = added.rowcount
        self._again: deque[Iterator[File]] = deque()
        self._given = self._more = 0
        self.complete = self._closed = False
        self._error: Exception | None = None
        self._changed = threading.Condition()

    @property
    def length(self) -> int:
        """The images that this call has to do, as far as it knows them."""
        return self._length - self.done + self._more

    @contextmanager
    def filling(self, files: Iterable[File]) -> Iterator[None]:
        threading.Thread(target=self._fill, args=[files], daemon=True).start()
        try:
            yield
        finally:
            with self._changed:
                self._closed = True
        if self._error:  # only now, so that the files before the fault have their rows
            raise self._error

    def add(self, rest: Iterable[Frames]) -> None:
        """These come before the files that are not begun."""
        with self._changed:
            for file, frames in rest:
                self._again.append(map(file.at_frame, frames))
                self._more += len(frames)

    def returned(self, rest: list[Frames]) -> None:
        """A chunk is back, with the `rest` of the files that it did not finish."""
        with self._changed:
            self.add(rest)
            self._more -= len(rest)

    def _chunks(self, largest: int, workers: int) -> Iterator[list[File]]:
        """Small at first, so that answers come soon. An empty one says that the list is slow.

        They end while some are still under way, since only then does Ray redo those of a dead
        node. What those hand back needs another round.
        """
        while True:
            size = min(SMALLEST_CHUNK + self._given // (4 * workers), largest)
            with self._changed:
                self._changed.wait_for(lambda: self.complete or self._has_more(), PATIENCE)
                if self._closed or (self.complete and not self._has_more()):
                    return
                files = self._take(size)
                self._given += len(files)
            yield files

    def rounds(self, largest: int, workers: int) -> Iterator[Iterator[list[File]]]:
        """Each round's chunks must have `returned` before the next is asked for."""
        while not self.complete or self._has_more():
            yield self._chunks(largest, workers)

    def _has_more(self) -> bool:
        return bool(self._again) or self._length > self._taken

    def _take(self, size: int) -> list[File]:
        files: list[File] = []
        while self._again and len(files) < size:
            files += islice(self._again[0], size - len(files))
            if len(files) < size:
                self._again.popleft()
        rows = self._database.execute(
            "SELECT path, found, stamp FROM files WHERE rowid > ? ORDER BY rowid LIMIT ?",
            (self._taken, size - len(files)),
        ).fetchall()
        self._taken += len(rows)
        return files + [File(os.fsdecode(p), bool(found), stamp=s) for p, found, s in rows]

    def _fill(self, files: Iterable[File]) -> None:
        try:
            for file in files:
                row = self._key(file.path), os.fsencode(file.path), file.found, file.stamp
                with self._changed:
                    if self._closed:
                        return
                    insert = "INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?)"
                    self._length += self._database.execute(insert, row).rowcount
                    self._changed.notify()
        except Exception as error:
            self._error = error
        with self._changed:
            self.complete = True
            self._changed.notify()

    def _key(self, path: str) -> bytes:
        whole = os.path.normpath(os.path.join(self._base, path))  # noqa: PTH118 (for speed)
        return hashlib.blake2b(as_text(whole).encode(), digest_size=16).digest()
