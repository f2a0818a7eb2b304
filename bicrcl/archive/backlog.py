"""The files that still need a row: each once, however often and in whatever order it is named."""

import hashlib
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from bicrcl.archive.sources import File, as_text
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
        database.execute("CREATE TABLE files (key BLOB UNIQUE, path BLOB, found INTEGER)")
        keys = ((self._key(path),) for path in done)
        added = database.executemany("INSERT OR IGNORE INTO files (key) VALUES (?)", keys)
        self.done = self.length = self._taken = added.rowcount
        self.complete = self._closed = False
        self._error: Exception | None = None
        self._changed = threading.Condition()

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

    def chunks(self, largest: int, workers: int) -> Iterator[list[File]]:
        """Small at first, so that answers come soon. Empty while a slow list keeps them waiting."""
        while True:
            size = min(SMALLEST_CHUNK + (self._taken - self.done) // (4 * workers), largest)
            with self._changed:
                self._changed.wait_for(lambda: self.complete or self.length > self._taken, PATIENCE)
                if self._closed or (self.complete and self.length == self._taken):
                    return
                rows = self._database.execute(
                    "SELECT path, found FROM files WHERE rowid > ? ORDER BY rowid LIMIT ?",
                    (self._taken, size),
                ).fetchall()
                self._taken += len(rows)
            yield [File(os.fsdecode(path), bool(found)) for path, found in rows]

    def _fill(self, files: Iterable[File]) -> None:
        try:
            for file in files:
                row = self._key(file.path), os.fsencode(file.path), file.found
                with self._changed:
                    if self._closed:
                        return
                    insert = "INSERT OR IGNORE INTO files VALUES (?, ?, ?)"
                    self.length += self._database.execute(insert, row).rowcount
                    self._changed.notify()
        except Exception as error:
            self._error = error
        with self._changed:
            self.complete = True
            self._changed.notify()

    def _key(self, path: str) -> bytes:
        whole = os.path.normpath(os.path.join(self._base, path))  # noqa: PTH118 (for speed)
        return hashlib.blake2b(as_text(whole).encode(), digest_size=16).digest()
