"""What the reviewer decided, in SQLite. A method has written it to disk by the time it returns."""

import hashlib
import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bicrcl.data.sample import Sample
from bicrcl.errors import BicrclError
from bicrcl.utils.formatting import now

LAYOUT = 1
SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS cases (
    id TEXT PRIMARY KEY, key BLOB, file_hash BLOB, path TEXT, patient TEXT,
    label TEXT, skipped INTEGER, withdrawn TEXT, revision INTEGER, time TEXT);
CREATE TABLE IF NOT EXISTS actions (
    id INTEGER PRIMARY KEY AUTOINCREMENT, previous INTEGER, label TEXT);
CREATE TABLE IF NOT EXISTS replaced (
    action INTEGER, id TEXT, label TEXT, skipped INTEGER, revision INTEGER, time TEXT);
CREATE INDEX IF NOT EXISTS replaced_by_action ON replaced (action);
CREATE TABLE IF NOT EXISTS withdrawn_patients (patient TEXT PRIMARY KEY, time TEXT);
CREATE TABLE IF NOT EXISTS taught (task TEXT, id TEXT, label TEXT);
CREATE TABLE IF NOT EXISTS lessons (number INTEGER PRIMARY KEY, content TEXT);
CREATE TABLE IF NOT EXISTS switches (time TEXT, version INTEGER, kind TEXT);
CREATE TABLE IF NOT EXISTS given_runs (checksum TEXT PRIMARY KEY);
PRAGMA user_version = {LAYOUT};
COMMIT;
"""
ALONE = ""  # `Case.withdrawn` of an image that was withdrawn by itself, not with its patient


class Conflict(BicrclError):
    """The page that asked was out of date, and nothing was changed."""


class Case(NamedTuple):
    """An image, known by its pixels: copies are one case, and a file that is replaced another."""

    id: str
    key: bytes
    file_hash: bytes
    path: str  # where it was last seen
    patient: str | None
    label: str | None = None
    skipped: bool = False
    withdrawn: str | None = None  # ALONE, or the patient with whom it was
    revision: int = 0  # the action that made it so
    time: str = ""

    @classmethod
    def of(cls, sample: Sample, patient: str | None) -> "Case":
        """The id goes into addresses, so it must not give away the key."""
        name = hashlib.sha256(b"bicrcl case " + sample.key).hexdigest()[:20]
        return cls(name, sample.key, sample.file_hash, str(sample), patient)

    @property
    def is_withdrawn(self) -> bool:
        return self.withdrawn is not None

    @property
    def is_open(self) -> bool:
        return self.label is None and not self.skipped and not self.is_withdrawn

    def sample(self, frame: int | None = None) -> Sample:
        return Sample(self.path, frame, key=self.key, file_hash=self.file_hash)


class Action(NamedTuple):
    """One press of a key. `previous` is the one before it in the same tab."""

    id: int
    previous: int | None
    label: str | None  # None for a skip
    before: list[Case]


@dataclass
class Lesson:
    """One press of Teach. It names no image."""

    number: int
    base: int  # the version that was live
    started: str
    state: Literal["working", "passed", "failed", "stopped"] = "working"
    learnt: dict[str, int] = field(default_factory=dict)  # images of each class
    new_classes: list[str] = field(default_factory=list)
    corrected: int = 0  # those of them that had been learnt under another label
    withdrawn: int = 0
    task: str = ""  # the id of the one that learnt its images
    version: int | None = None
    checksum: str | None = None  # of that version
    outcome: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    error: str | None = None


class Store:
    """For one process. `cases` is replaced and never changed, so any thread may read it."""

    def __init__(self, file: Path) -> None:
        self.file, self._lock = file, threading.RLock()
        try:
            file.touch(0o600)
            self._db = sqlite3.connect(file, check_same_thread=False)
            if self._db.execute("PRAGMA user_version").fetchone()[0] > LAYOUT:
                raise BicrclError(f"{file}: was written by a later release; upgrade bicrcl")
            self._db.executescript(f"PRAGMA synchronous = EXTRA; PRAGMA secure_delete = 1;{SCHEMA}")
            rows = self._db.execute("SELECT * FROM cases ORDER BY revision, rowid")
            self.cases = {row[0]: Case(*row) for row in rows}  # the latest decision last
        except (OSError, sqlite3.Error) as error:
            raise BicrclError(f"{file}: cannot be opened: {error}") from error

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def decide(self, shown: list[Case], label: str | None, previous: int | None = None) -> int:
        """Label these, or with None skip them. Each must still be at the revision that it has."""
        with self._writing() as changed:
            before = [self.cases.get(case.id, case._replace(revision=0)) for case in shown]
            for case, was in zip(shown, before, strict=True):
                if was.is_withdrawn:
                    raise Conflict("This image has been withdrawn, so it cannot be labelled.")
                if was.revision != case.revision and (was.label, was.skipped) != (label, not label):
                    did = f"labelled as {was.label}" if was.label else "changed"
                    raise Conflict(
                        f"{Path(was.path).name} was {did} in another tab or before you went back, "
                        "so your choice was not saved."
                    )
                if label is None and was.label is not None:
                    raise Conflict("This image has a label, so it cannot be skipped.")
            action = self._new_action(previous, label)
            for case, was in zip(shown, before, strict=True):
                old = action, was.id, was.label, was.skipped, was.revision, was.time
                self._db.execute("INSERT INTO replaced VALUES (?, ?, ?, ?, ?, ?)", old)
                changed.append(_at(action, case, label=label, skipped=label is None))
            return action

    def action(self, number: int | None) -> Action | None:
        """None once it has been undone."""
        with self._lock:
            head = self._all("SELECT previous, label FROM actions WHERE id = ?", number)
            rows = self._all("SELECT * FROM replaced WHERE action = ?", number)
            before = [
                self.cases[name]._replace(label=label, skipped=skipped, revision=revision, time=at)
                for _, name, label, skipped, revision, at in rows
            ]
        return Action(number, head[0][0], head[0][1], before) if number and before else None

    def undo(self, action: Action) -> None:
        with self._writing() as changed:
            if any(self.cases[case.id].revision != action.id for case in action.before):
                raise Conflict("That cannot be undone, because the image has been changed since.")
            self._db.execute("DELETE FROM replaced WHERE action = ?", (action.id,))
            changed += action.before

    def reset(self, labels: Mapping[str, str | None]) -> None:
        """Give these cases these labels, or put them back in the queue, with no way to undo it."""
        with self._writing() as changed:
            action = self._new_action()
            for name, label in labels.items():
                if not self.cases[name].is_withdrawn:
                    changed.append(_at(action, self.cases[name], label=label, skipped=False))

    def unskip(self) -> None:
        with self._lock:
            self.reset({case.id: None for case in self.cases.values() if case.skipped})

    def withdraw(self, cases: Iterable[Case], patient: str = ALONE) -> None:
        """Their labels are erased. What stays is needed to forget them, and to keep them out."""
        with self._writing() as changed:
            if patient != ALONE:
                row = patient, now()
                self._db.execute("INSERT OR IGNORE INTO withdrawn_patients VALUES (?, ?)", row)
            action = self._new_action()
            for case in cases:
                if not self.cases.get(case.id, case).is_withdrawn:
                    changed.append(_at(action, case, label=None, skipped=False, withdrawn=patient))
                    self._db.execute("DELETE FROM replaced WHERE id = ?", (case.id,))
                    self._db.execute("DELETE FROM taught WHERE id = ?", (case.id,))
            if changed:
                self._db.execute(
                    "UPDATE actions SET label = NULL WHERE id NOT IN (SELECT action FROM replaced)"
                )

    def keep_out(self, arrived: Iterable[Case]) -> None:
        """Withdraw those of them whose patients have been withdrawn."""
        with self._lock:
            patients = self.withdrawn_patients()
            for case in arrived:
                if case.patient in patients and not self.cases.get(case.id, case).is_withdrawn:
                    self.withdraw([case], case.patient)

    def restore(self, name: str | None, patient: str | None) -> None:
        """Cancel the withdrawal of one image or one patient. The images come back unlabelled."""
        with self._writing() as changed:
            self._db.execute("DELETE FROM withdrawn_patients WHERE patient = ?", (patient,))
            action, others = self._new_action(), self.withdrawn_patients()
            for case in self.cases.values():
                if case.withdrawn == (patient or ALONE) and (patient or case.id == name):
                    still = case.patient if case.patient in others else None
                    changed.append(_at(action, case, withdrawn=still))

    def withdrawn_patients(self) -> dict[str, str]:
        """With the time of each withdrawal."""
        return dict(self._all("SELECT * FROM withdrawn_patients ORDER BY time DESC"))

    def lessons(self) -> list[Lesson]:
        rows = self._all("SELECT content FROM lessons ORDER BY number")
        return [Lesson(**json.loads(content)) for (content,) in rows]

    def save(self, lesson: Lesson, **changes: Any) -> Lesson:
        lesson = replace(lesson, **changes)
        with self._writing():
            row = lesson.number, json.dumps(asdict(lesson))
            self._db.execute("REPLACE INTO lessons VALUES (?, ?)", row)
        return lesson

    def note_taught(self, task: str, cases: Iterable[Case]) -> None:
        with self._writing():
            rows = [(task, c.id, c.label) for c in cases if not self.cases[c.id].is_withdrawn]
            self._db.executemany("INSERT INTO taught VALUES (?, ?, ?)", rows)

    def taught(self, task: str) -> dict[str, str]:
        """The labels that this page gave to a task. The ledger tells which a run still holds, and
        so which of them a command has taken out."""
        return dict(self._all("SELECT id, label FROM taught WHERE task = ?", task))

    def note_switch(self, version: int, kind: Literal["promote", "rollback"]) -> None:
        with self._writing():
            self._db.execute("INSERT INTO switches VALUES (?, ?, ?)", (now(), version, kind))

    def switches(self, version: int) -> list[tuple[str, str]]:
        """When and how the page made it live."""
        return self._all("SELECT time, kind FROM switches WHERE version = ?", version)

    def was_given(self, checksum: str) -> bool:
        return bool(self._all("SELECT 1 FROM given_runs WHERE checksum = ?", checksum))

    def note_given(self, checksum: str) -> None:
        with self._writing():
            self._db.execute("REPLACE INTO given_runs VALUES (?)", (checksum,))

    def _new_action(self, previous: int | None = None, label: str | None = None) -> int:
        row = self._db.execute("INSERT INTO actions VALUES (NULL, ?, ?)", (previous, label))
        return row.lastrowid or 0

    def _all(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(query, values).fetchall()

    @contextmanager
    def _writing(self) -> Iterator[list[Case]]:
        """One transaction. The block adds the cases that it changes to the list."""
        changed: list[Case] = []
        with self._lock:
            try:
                with self._db:
                    yield changed
                    marks = ", ".join("?" * len(Case._fields))
                    self._db.executemany(f"REPLACE INTO cases VALUES ({marks})", changed)
            except sqlite3.Error as error:
                raise BicrclError(f"{self.file}: nothing was saved: {error}") from error
            if changed:
                cases = self.cases | {case.id: case for case in changed}
                self.cases = dict(sorted(cases.items(), key=lambda pair: pair[1].revision))


def _at(action: int, case: Case, **changes: Any) -> Case:
    return case._replace(revision=action, time=now(), **changes)
