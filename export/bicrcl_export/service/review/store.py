"""What the reviewer decided, in SQLite. A method has written it to disk by the time it returns."""

import hashlib
import json
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bicrcl.data.sample import Sample
from bicrcl.errors import BicrclError
from bicrcl.history.records import TaskRecord
from bicrcl.utils.formatting import now

LAYOUT = 2
SCHEMA = """
CREATE TABLE IF NOT EXISTS cases (
    id TEXT PRIMARY KEY, key BLOB, file_hash BLOB, path TEXT, patient TEXT, label TEXT,
    skipped INTEGER, withdrawn TEXT, revision INTEGER, time TEXT, frame INTEGER, overrules TEXT,
    first INTEGER);
CREATE TABLE IF NOT EXISTS actions (id INTEGER PRIMARY KEY AUTOINCREMENT, tab INTEGER, label TEXT);
CREATE TABLE IF NOT EXISTS replaced (
    action INTEGER, id TEXT, label TEXT, skipped INTEGER, revision INTEGER, time TEXT);
CREATE INDEX IF NOT EXISTS replaced_by_action ON replaced (action);
CREATE TABLE IF NOT EXISTS withdrawn_patients (patient TEXT PRIMARY KEY, time TEXT);
CREATE TABLE IF NOT EXISTS groupings (rule TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS classes (name TEXT PRIMARY KEY, title TEXT, digit TEXT);
CREATE TABLE IF NOT EXISTS tasks (name TEXT PRIMARY KEY, action INTEGER);
CREATE TABLE IF NOT EXISTS lessons (number INTEGER PRIMARY KEY, content TEXT);
CREATE TABLE IF NOT EXISTS switches (time TEXT, version INTEGER, kind TEXT);
"""
FROM_LAYOUT_1 = """
ALTER TABLE cases ADD frame INTEGER;
ALTER TABLE cases ADD overrules TEXT DEFAULT '';
ALTER TABLE cases ADD first INTEGER;
ALTER TABLE actions RENAME previous TO tab;
UPDATE cases SET first = revision, path = CASE WHEN withdrawn IS NULL THEN path ELSE '' END;
UPDATE lessons
    SET content = json_remove(content, '$.learnt', '$.new_classes', '$.task', '$.outcome.gone');
INSERT INTO tasks SELECT task, max(revision) FROM taught JOIN cases USING (id, label) GROUP BY task;
DROP TABLE taught;
DROP TABLE given_runs;
"""
ALONE = ""  # `Case.withdrawn` of an image that was withdrawn by itself, not with its patient
OWN = ""  # in place of a label: each image's own, once more
DIGITS = "123456789"


class Conflict(BicrclError):
    """The page that asked was out of date, and nothing was changed."""


class Case(NamedTuple):
    """An image, known by its pixels: copies are one case, and a file that is replaced another."""

    id: str
    key: bytes
    file_hash: bytes
    path: str  # where it was last seen. A withdrawal erases it, since it may hold the diagnosis
    patient: str | None
    label: str | None = None
    skipped: bool = False  # with a label, it is set aside
    withdrawn: str | None = None  # ALONE, or the patient with whom it was
    revision: int = 0  # the action that made it so
    time: str = ""
    frame: int | None = None
    overrules: str = ""  # the tag of the task whose label the reviewer saw, and answered
    first: int = 0  # the first action on it, which gives it a lasting place in lists

    @classmethod
    def of(cls, sample: Sample, patient: str | None) -> "Case":
        """The id goes into addresses, so it must not give away the key."""
        name = hashlib.sha256(b"bicrcl case " + sample.key).hexdigest()[:20]
        return cls(name, sample.key, sample.file_hash, str(sample), patient, frame=sample.frame)

    @property
    def is_withdrawn(self) -> bool:
        return self.withdrawn is not None

    @property
    def is_open(self) -> bool:
        return self.label is None and not self.skipped and not self.is_withdrawn

    def at_place_of(self, found: "Case") -> "Case":
        patient = found.patient or self.patient
        return self._replace(path=found.path, frame=found.frame, patient=patient)

    def sample(self) -> Sample:
        return Sample(self.path or self.id, self.frame, key=self.key, file_hash=self.file_hash)


class Action(NamedTuple):
    """One press of a key."""

    id: int
    label: str | None  # None for a skip
    before: list[Case]


class Naming(NamedTuple):
    """Of a class."""

    title: str = ""  # its full name
    digit: str = ""  # its key, if one was free


@dataclass
class Lesson:
    """One press of Teach. Only the last keeps its `outcome` and `error`, which may name a class."""

    number: int
    base: int  # the version that was live
    started: str
    state: Literal["working", "passed", "failed", "stopped"] = "working"
    corrected: int = 0  # images that had been learnt under another label
    withdrawn: int = 0
    version: int | None = None
    checksum: str | None = None  # of that version
    outcome: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    erased: bool = False  # whether its version was deleted for holding withdrawn images


class Store:
    """For one process. `cases` is replaced and never changed, so any thread may read it."""

    def __init__(self, file: Path, keep_out: Callable[[list[bytes], bool], None]) -> None:
        """`keep_out` tells `bicrcl-update` which images it must not learn, or may again."""
        self.file, self._keep_out, self._lock = file, keep_out, threading.RLock()
        try:
            file.touch(0o600)
            self._db = sqlite3.connect(file, check_same_thread=False)
            if (layout := self._all("PRAGMA user_version")[0][0]) > LAYOUT:
                raise BicrclError(f"{file}: was written by a later release; upgrade bicrcl")
            self._db.executescript(
                f"PRAGMA synchronous = EXTRA; PRAGMA secure_delete = 1; BEGIN; {SCHEMA}"
                f"{FROM_LAYOUT_1 * (layout == 1)} PRAGMA user_version = {LAYOUT}; COMMIT;"
            )
            rows = self._db.execute("SELECT * FROM cases ORDER BY revision, rowid")
            self.cases = {row[0]: Case(*row) for row in rows}  # the latest decision last
            self.tasks: dict[str, int] = dict(self._all("SELECT * FROM tasks"))  # see `note_tasks`
            keep_out([case.key for case in self.cases.values() if case.is_withdrawn], True)
        except (OSError, sqlite3.Error) as error:
            raise BicrclError(f"{file}: cannot be opened: {error}") from error

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def decide(self, shown: list[Case], label: str | None, tab: int | None = None) -> int:
        """Label these, or with None skip them. Each must still be at the revision that it has."""
        with self._writing() as changed:
            action = self._new_action(tab, label)
            for case in {case.id: case for case in shown}.values():
                was = self.cases.get(case.id, case._replace(revision=0))
                new = {"label": label or was.label, "skipped": label is None}
                if was.is_withdrawn:
                    raise Conflict("An image has been withdrawn, so your choice was not saved.")
                if was.revision != case.revision and (was.label, was.skipped) != (label, not label):
                    did = f"labelled as {was.label}" if was.label else "changed"
                    raise Conflict(
                        f"{Path(was.path).name} was {did} meanwhile, perhaps in another tab, so "
                        "your choice was not saved."
                    )
                old = action, was.id, was.label, was.skipped, was.revision, was.time
                self._db.execute("INSERT INTO replaced VALUES (?, ?, ?, ?, ?, ?)", old)
                changed.append(_at(action, case._replace(first=was.first), **new))
            self._keep_out([case.key for case in changed if not case.skipped], False)
            return action

    def last_action(self, tab: int) -> Action | None:
        """The last in this tab that has not been undone."""
        last = "SELECT max(action) FROM replaced JOIN actions ON action = actions.id WHERE tab = ?"
        with self._lock:
            head = self._all(f"SELECT id, label FROM actions WHERE id = ({last})", tab)
            rows = self._all("SELECT * FROM replaced WHERE action = ?", head[0][0]) if head else []
            before = [
                self.cases[name]._replace(label=label, skipped=skipped, revision=revision, time=at)
                for _, name, label, skipped, revision, at in rows
            ]
        return Action(head[0][0], head[0][1], before) if head else None

    def end_undo(self, tab: int) -> None:
        with self._writing():
            self._db.execute("UPDATE actions SET tab = NULL WHERE tab = ?", (tab,))

    def latest(self) -> int:
        """The number of the last action."""
        return self._all("SELECT max(id) FROM actions")[0][0] or 0

    def undo(self, action: Action) -> None:
        with self._writing() as changed:
            if any(self.cases[case.id].revision != action.id for case in action.before):
                raise Conflict("That cannot be undone, because the image has been changed since.")
            self._db.execute("DELETE FROM replaced WHERE action = ?", (action.id,))
            changed += action.before

    def unskip(self) -> None:
        with self._writing() as changed:
            action, skipped = self._new_action(), (c for c in self.cases.values() if c.skipped)
            changed += [_at(action, case, skipped=False) for case in skipped if not case.label]

    def move(self, found: Iterable[Case]) -> None:
        """Note where those that have a decision now lie, and whose they are."""
        with self._writing() as changed:
            for case in found:
                if (was := self.cases.get(case.id)) and not was.is_withdrawn:
                    changed += {was.at_place_of(case)} - {was}

    def withdraw(self, cases: Iterable[Case], patient: str = ALONE) -> None:
        """Their labels are erased. What stays is needed to forget them, and to keep them out."""
        with self._writing() as changed:
            if patient != ALONE:
                row = patient, now()
                self._db.execute("INSERT OR IGNORE INTO withdrawn_patients VALUES (?, ?)", row)
            action, erased = self._new_action(), {"label": None, "skipped": False, "path": ""}
            for case in cases:
                if not (was := self.cases.get(case.id, case)).is_withdrawn:
                    changed.append(_at(action, was.at_place_of(case), withdrawn=patient, **erased))
                    self._db.execute("DELETE FROM replaced WHERE id = ?", (case.id,))
            self._keep_out([case.key for case in changed], True)
            self._db.execute(
                "UPDATE actions SET label = NULL WHERE id NOT IN (SELECT action FROM replaced)"
            )
            self._db.execute("UPDATE lessons SET content = json_remove(content, '$.error')")

    def restore(self, name: str | None, patient: str | None) -> None:
        """Cancel the withdrawal of one image or one patient. The images come back unlabelled."""
        with self._writing() as changed:
            self._db.execute("DELETE FROM withdrawn_patients WHERE patient = ?", (patient,))
            action, others = self._new_action(), self.withdrawn_patients()
            for case in self.cases.values():
                if case.withdrawn == (patient or ALONE) and (patient or case.id == name):
                    still = case.patient if case.patient in others else None
                    changed.append(_at(action, case, withdrawn=still))
            self._keep_out([case.key for case in changed if not case.is_withdrawn], False)

    def withdrawn_patients(self) -> dict[str, str]:
        """With the time of each withdrawal."""
        return dict(self._all("SELECT * FROM withdrawn_patients ORDER BY time DESC"))

    def groupings(self, latest: str | None) -> list[str]:
        """Every `--group-by` that the page has been given, in order, with this one added."""
        with self._writing():
            self._db.executemany("REPLACE INTO groupings VALUES (?)", [[latest]] * bool(latest))
        return [rule for (rule,) in self._all("SELECT rule FROM groupings ORDER BY rowid")]

    def classes(self, names: Sequence[str]) -> dict[str, Naming]:
        """A class keeps its digit for as long as it exists, and leaves no trace once it is gone."""
        with self._writing():
            stored = {name: Naming(*rest) for name, *rest in self._all("SELECT * FROM classes")}
            found = {name: stored.get(name, Naming()) for name in names}
            # A class that is called 2 gets that key.
            for name in sorted(found, key=lambda name: name not in [*DIGITS]):
                free = sorted({*DIGITS} - {each.digit for each in found.values()})
                if free and not found[name].digit:
                    found[name] = found[name]._replace(digit=name if name in free else free[0])
            if found != stored:
                self._db.execute("DELETE FROM classes")
                rows = [(name, *each) for name, each in found.items()]
                self._db.executemany("INSERT INTO classes VALUES (?, ?, ?)", rows)
        return dict(sorted(found.items(), key=lambda pair: (not pair[1].digit, pair[1].digit)))

    def entitle(self, name: str, title: str) -> None:
        with self._writing():
            self._db.execute("UPDATE classes SET title = ? WHERE name = ?", (title, name))

    def rename(self, old: str, new: str) -> None:
        with self._writing() as changed:
            self._db.execute("UPDATE OR IGNORE classes SET name = ? WHERE name = ?", (new, old))
            for table in ("actions", "replaced"):
                self._db.execute(f"UPDATE {table} SET label = ? WHERE label = ?", (new, old))
            changed += [c._replace(label=new) for c in self.cases.values() if c.label == old]

    def lessons(self) -> list[Lesson]:
        rows = self._all("SELECT content FROM lessons ORDER BY number")
        return [Lesson(**json.loads(content)) for (content,) in rows]

    def save(self, lesson: Lesson, **changes: Any) -> Lesson:
        lesson = replace(lesson, **changes)
        with self._writing():
            row = lesson.number, json.dumps(asdict(lesson))
            self._db.execute("REPLACE INTO lessons VALUES (?, ?)", row)
        return lesson

    def note_tasks(
        self, tasks: Sequence[TaskRecord], tags: Iterable[str] = (), action: int | None = None
    ) -> None:
        """Keep, for each new task and tag, the last action that may have come before it."""
        with self._writing():
            action = self.latest() if action is None else action
            new = {tag: action for tag in tags if tag not in self.tasks}
            for task in reversed(tasks):
                action = min(action, self.tasks.get(task.id, action))
                if not self.tasks.keys() >= {task.id, task.tag}:  # two tasks may share a tag
                    new[task.id] = new[task.tag] = action
            self._db.executemany("REPLACE INTO tasks VALUES (?, ?)", new.items())
            self.tasks = self.tasks | new

    def note_switch(self, version: int, kind: Literal["promote", "rollback"]) -> None:
        with self._writing():
            self._db.execute("INSERT INTO switches VALUES (?, ?, ?)", (now(), version, kind))

    def switches(self, version: int) -> list[tuple[str, str]]:
        """When and how the page made it live."""
        return self._all("SELECT time, kind FROM switches WHERE version = ?", version)

    def _new_action(self, tab: int | None = None, label: str | None = None) -> int:
        row = self._db.execute("INSERT INTO actions VALUES (NULL, ?, ?)", (tab, label))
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
    return case._replace(revision=action, time=now(), first=case.first or action, **changes)
