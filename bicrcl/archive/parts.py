"""A job's folder. Its Parquet parts are the only record of what is done: nothing can disagree."""

import base64
import json
import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bicrcl.archive.rows import HIDDEN, Rows, Settings
from bicrcl.archive.sources import MISSING, File, Frames, from_text, has_changed
from bicrcl.data.folders import entries
from bicrcl.data.grouping import Grouping
from bicrcl.decisions.drift import Sums
from bicrcl.errors import BicrclError
from bicrcl.migrations import upgraded_part
from bicrcl.utils.blame import blaming
from bicrcl.utils.checksums import manifest, write_manifest
from bicrcl.utils.storage import LOCK, replace_file, writable_folder
from bicrcl.utils.validation import validated

JOB = "_job.json"  # readers of Parquet pass over names that start with "_" or "."
PART, DRAFT = re.compile(r"part-([0-9]+)\.parquet"), ".????????.partial"
NOTES = b"bicrcl"  # a part's metadata
# A part is written after this many seconds: soon at first, and then twice as late each time.
# With the longest chunk, that stays under a minute.
FIRST_WAIT, LONGEST_WAIT = 0.5, 30
MOST_ROWS, MOST_BYTES = 20_000, 32 * 2**20
GO_ON = "once it can, the same command goes on where it stopped"


def begun_with(folder: Path) -> tuple[Settings, str] | None:
    """The settings of the job in this folder, and where its relative paths start from."""
    if not os.path.isfile(folder / JOB):  # noqa: PTH113 (False for any odd name)
        return None
    with manifest(folder / JOB) as content:
        return validated(Settings, content["settings"]), content["base"]


@contextmanager
def open_parts(folder: Path, settings: Settings) -> Iterator["Parts"]:
    """As the only writer. However the block ends, the rows that it added are written."""
    with ExitStack() as stack:
        with blaming(f"{writable_folder(folder)}: cannot be written", advice=GO_ON):
            if (names := {entry.name for entry in entries(folder)}) and JOB not in names:
                raise BicrclError(f"{folder}: holds other files; choose another output folder")
            try:
                stack.enter_context(filelock.FileLock(folder / LOCK, timeout=0))
            except filelock.Timeout:
                raise BicrclError(f"{folder}: another job is writing to it") from None
            base = _settle(folder, settings)
            for draft in folder.glob(DRAFT):
                draft.unlink()
        stack.callback((parts := Parts(folder, settings, base)).flush)
        yield parts


def _settle(folder: Path, settings: Settings) -> str:
    """Begin the job, or check that it is the same one. Returns where relative paths start."""
    if begun := begun_with(folder):
        stored = begun[0]
        if stored.model != settings.model:
            raise BicrclError(
                f"{folder}: was begun by another model ({stored.model[:12]}, not "
                f"{settings.model[:12]}); go on with that one, or choose another output folder"
            )
        for name, value in asdict(stored.with_pattern_of(settings)).items():
            if value != getattr(settings, name):
                flag = f"--{name.replace('_', '-')}"
                shown = ",".join(value) if isinstance(value, list) else value
                was = f"no {flag}" if value is None else f"{flag} {shown}"
                raise BicrclError(
                    f"{folder}: was begun with {was}; go on so, or choose another output folder"
                )
    # A base that is gone has moved, with the images in it.
    base = begun[1] if begun and Path(begun[1]).is_dir() else str(Path.cwd())
    if begun != (settings, base):
        write_manifest(folder / JOB, {"settings": asdict(settings), "base": base})
    return base


class Parts:
    def __init__(self, folder: Path, settings: Settings, base: str) -> None:
        self.folder, self.settings, self.base = folder, settings, base
        self._last = max(self._numbered(), default=0)
        self._waiting: list[Rows] = []
        self._rows = self._bytes = 0
        self._wait, self._since = FIRST_WAIT, time.monotonic()

    def paths(self) -> list[Path]:
        return [path for _, path in sorted(self._numbered().items())]

    def read(self, path: Path, columns: list[str] | None = None) -> Rows:
        try:
            with path.open("rb") as file:
                part = pq.ParquetFile(file, page_checksum_verification=True)
                notes = json.loads(part.schema_arrow.metadata[NOTES])
                table = part.read(columns, use_threads=False).replace_schema_metadata()
            total = np.frombuffer(base64.b64decode(notes["sums"].pop("total")), "<f8")
            named = "path" in table.column_names
            notes = upgraded_part(notes, table["path"] if named else [])
            if named:
                hidden = np.frombuffer(zlib.decompress(base64.b64decode(notes["hidden"])), "<i8")
                for name, column in zip(HIDDEN, hidden.reshape(len(HIDDEN), -1), strict=True):
                    table = table.append_column(name, pa.array(column))
            rows = Rows(table, Sums(**notes["sums"], total=total), notes["passed_over"])
            stored = Settings(**notes["settings"])
            if stored.with_pattern_of(self.settings) == self.settings:
                return replace(rows, group_by=stored.group_by)
            cause = "belongs to another job"
        except (OSError, pa.ArrowException, ValueError, KeyError, TypeError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or "is damaged or edited"
        raise BicrclError(f"{path}: {cause}; without it, the job labels its images again")

    def files(self) -> Iterator[str]:
        """Those that are done, but for their `lacking_frames`."""
        for path in self.paths():
            rows = self.read(path, ["path"])
            yield from rows.table["path"].to_pylist()
            yield from rows.passed_over

    def lacking_frames(self) -> list[Frames]:
        """Of the files that have rows for only some of their frames."""
        lacking: dict[File, set[int]] = {}
        for path in self.paths() if self.settings.frame == "all" else ():
            for row in self.read(path, ["path", "frame"]).table.to_pylist():
                if row["frame"] is not None:
                    file = File(from_text(row["path"]), frames=row["frames"], stamp=row["stamp"])
                    if file not in lacking:
                        lacking[file] = set(range(file.frames))
                    lacking[file].discard(row["frame"])
                    if not lacking[file]:
                        del lacking[file]
        return [(file, sorted(frames)) for file, frames in lacking.items()]

    def take_back(self, failures: bool) -> list[str]:
        """Remove the rows of files that have changed, and perhaps `failures`. Returns the files.

        They go before any new row comes, so that no image ever has two.
        """
        files: list[str] = []
        for path in self.paths():
            rows = self.read(path, ["path", "error"])
            columns = rows.table.to_pydict()
            stamps = dict(zip(columns["path"], columns["stamp"], strict=True)) | rows.passed_over
            changed = {
                file
                for file, stamp in stamps.items()
                if has_changed(os.path.join(self.base, from_text(file)), stamp)  # noqa: PTH118
            }
            if again := changed.union(row["path"] for row in rows.failures() if failures):
                self.write(path, self.read(path).without(changed, failures))
                # One that never was there may be misspelt, so it is left to the list to name it.
                files += (from_text(f) for f in again if f in changed or stamps[f] != MISSING)
        return files

    def regroup(self, column: Grouping | None = None) -> None:
        """Bring the parts that another pattern or table grouped up to date, each in one step."""
        for path in self.paths() if (grouping := column or self.settings.pattern) else ():
            if not (same := self.read(path, []).group_by == self.settings.group_by) or column:
                new = (old := self.read(path)).grouped(grouping, self.base, keep=same)
                if not (same and new.table["group"].equals(old.table["group"])):
                    self.write(path, new)

    def add(self, rows: Rows) -> None:
        if len(rows.table) or rows.passed_over:
            self._waiting.append(rows)
            self._rows += len(rows.table) + len(rows.passed_over)
            self._bytes += rows.table.nbytes + rows.sums.total.nbytes
        late = time.monotonic() - self._since > self._wait
        if self._waiting and (late or self._rows >= MOST_ROWS or self._bytes >= MOST_BYTES):
            self.flush()
            self._wait, self._since = min(2 * self._wait, LONGEST_WAIT), time.monotonic()

    def flush(self) -> None:
        # Taken first: after Ctrl-C, rows that are lost are made again, but none may come twice.
        waiting, self._waiting, self._rows, self._bytes = self._waiting, [], 0, 0
        if waiting:
            self._last += 1
            self.write(self.folder / f"part-{self._last:06}.parquet", Rows.join(waiting))

    def write(self, path: Path, rows: Rows) -> None:
        total = base64.b64encode(rows.sums.total.astype("<f8").tobytes()).decode()
        notes: dict[str, Any] = {"settings": asdict(self.settings), "passed_over": rows.passed_over}
        notes["sums"] = vars(rows.sums) | {"total": total}
        hidden = np.array([rows.table[name].to_numpy() for name in HIDDEN], "<i8")
        notes["hidden"] = base64.b64encode(zlib.compress(hidden.tobytes())).decode()
        table = rows.table.drop_columns(HIDDEN).replace_schema_metadata({NOTES: json.dumps(notes)})
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
        with blaming(f"{self.folder}: cannot be written", advice=GO_ON):
            replace_file(path, sink.getvalue().to_pybytes(), self.folder)

    def _numbered(self) -> dict[int, Path]:
        found = ((PART.fullmatch(path.name), path) for path in self.folder.iterdir())
        return {int(name[1]): path for name, path in found if name}
