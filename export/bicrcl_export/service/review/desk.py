"""All that the page works with, open for as long as it is served."""

import contextlib
import csv
import io
import json
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import filelock

from bicrcl.data.receipts import COLUMNS
from bicrcl.errors import BicrclError
from bicrcl.history.records import image_counts
from bicrcl.runtime.versions import live_version, stamp
from bicrcl.utils.checksums import BUNDLE_MANIFEST
from bicrcl.utils.formatting import for_csv
from bicrcl.utils.progress import log
from bicrcl_export.service.review.inbox import Inbox
from bicrcl_export.service.review.ledger import Ledger
from bicrcl_export.service.review.outcome import blamed_labels
from bicrcl_export.service.review.settings import Settings
from bicrcl_export.service.review.store import Action, Case, Conflict, Naming, Store
from bicrcl_export.service.review.teacher import Teacher
from bicrcl_export.service.review.versions import Versions
from bicrcl_export.service.updating.workspace import DATABASE, Workspace

DOUBTED, LIKELY = 0.05, 0.25  # probabilities: of a label at the most, and of a class at the least


class Desk:
    def __init__(self, settings: Settings, space: Workspace, store: Store) -> None:
        self.settings, self.store = settings, store
        self.versions, self.inbox = Versions(space, store), Inbox(settings, store)
        self.teacher = Teacher(settings, store, self.inbox, self.versions)
        self.inbox.paused = lambda: self.teacher.step is not None
        self.inbox.on_arrival = lambda cases: Ledger(space, store).catch_up(cases)
        self.inbox.on_round, self._tidied = self._follow_commands, stamp(self._index)
        self.notices: dict[int, tuple[str, str]] = {}  # for each tab's next page: a kind, a text
        self.passed: dict[int, set[str]] = {}  # what each tab's search for similar images has shown

    def classes(self) -> dict[str, Naming]:
        """The live version's, the reference images' and those named here, in their keys' order."""
        labels = {case.label for case in self.store.cases.values() if case.label}
        known = sorted(self.inbox.view.model.classes)
        return self.store.classes([*known, *self.teacher.reference_classes, *sorted(labels)])

    def decide(self, shown: list[Case], label: str | None, tab: int | None = None) -> int:
        ledger = self.teacher.ledger()
        cases = [case._replace(overrules=ledger.task_of(case)) for case in shown]
        return self.store.decide(cases, label, tab)

    def undo(self, tab: int, number: int | None) -> Action:
        if (action := self.store.last_action(tab)) is None or action.id != number:
            raise Conflict("That has been undone already.")
        ledger = self.teacher.ledger()
        if any(ledger.came_after(ledger.task_of(case), action.id) for case in action.before):
            raise Conflict(
                "The live version has learnt that label, so it is too late to undo it. "
                "Change the label, or withdraw the image."
            )
        self.store.undo(action)
        self.classes()  # which drops a class that only this had
        return action

    def learnt_here(self, name: str) -> list[Case] | None:
        """The labelled cases that the live version holds as this class. None if it has others."""
        ledger = self.teacher.ledger()
        own = [c for c in self.store.cases.values() if ledger.label(c) == name and not c.is_open]
        return own if len(own) == image_counts(self.inbox.view.model.tasks).get(name, 0) else None

    def rename(self, old: str, new: str) -> None:
        """The model learns the new name with the next lesson, as it does any corrected label."""
        if (learnt := self.learnt_here(old)) is None:
            raise Conflict(f"The model learnt {old} elsewhere, so ask your engineer to rename it.")
        self.decide([case for case in learnt if case.label == old], new)
        self.store.rename(old, new)
        if old in self.classes():  # until the model has been taught
            self.store.entitle(old, f"The old name of {new}")

    def withdraw(self, case: Case | None, patient: str | None) -> None:
        if patient:
            self.inbox.withdraw_patient(patient)
        elif case:
            self.store.withdraw([case])
        self._tidy()

    def doubted(self, ledger: Ledger) -> list[Case]:
        """The cases of the last lesson whose labels may be wrong, the most doubtful first."""
        lesson = next(reversed(self.store.lessons()), None)
        if not (lesson and lesson.outcome and (run := self.versions.run_from(lesson))):
            return []
        blamed = blamed_labels(lesson.outcome) if lesson.state == "failed" else set()
        found = {}
        for case in filter(None, map(self.inbox.case, self.store.cases)):
            label = run.holdings.label(case.sample())
            if label and label != ledger.label(case):
                own = self.inbox.answer(case.id)[0].get(label)
                if label in blamed or (own is not None and own < DOUBTED):
                    found[case] = own or 0
        return sorted(found, key=lambda case: (found[case], case.first))

    def likely(self, name: str) -> list[Case]:
        """The waiting cases that may well be of this class, the likeliest first."""
        shares = {x: self.inbox.answer(x)[0].get(name, 0) for x in self.inbox.waiting()}
        names = sorted((x for x in shares if shares[x] >= LIKELY), key=lambda x: -shares[x])
        return [*filter(None, map(self.inbox.case, names))]

    def table(self) -> tuple[str, str]:
        """The labels as DATA, and its suffix. It is CSV, unless that would alter a name."""
        self.inbox.settled.wait()
        plan, whole = self.teacher.plan(self.teacher.ledger()), self.settings.reading.get("frame")
        rows = [
            {"image": case.path, "label": case.label, "patient": case.patient or ""}
            for case in plan["taught"] + plan["unknown"] + plan.learn
            if case.label and self.inbox.present(case.id) and case.id not in self.inbox.reference
            if whole != "all" or case.frame is None  # a table cannot name a frame
        ]
        if any(for_csv(cell) != cell for row in rows for cell in row.values()):
            return "".join(json.dumps(row) + "\n" for row in rows), ".jsonl"
        writer = csv.DictWriter(text := io.StringIO(), ["image", "label", "patient"])
        writer.writeheader()
        writer.writerows(rows)
        return "\N{BYTE ORDER MARK}" + text.getvalue(), ".csv"  # else Excel guesses the encoding

    def to_forget(self) -> str:
        """Receipts for `--forget`: of the withdrawn images, and those whose labels have changed."""
        self.inbox.settled.wait()
        plan = self.teacher.plan(self.teacher.ledger())
        rows = [f",,,bicrcl-{case.key.hex()}" for case in plan["to correct"] + plan["to forget"]]
        return "\n".join([",".join(COLUMNS), *rows, ""])

    @property
    def _index(self) -> Path:
        return self.settings.bundle / BUNDLE_MANIFEST

    def _follow_commands(self) -> None:
        """A promotion or a pruning may have left a run that holds a withdrawn image."""
        if (changed := stamp(self._index)) != self._tidied and not self.versions.busy.locked():
            self.teacher.ledger()
            self._tidied = changed if self._tidy() else None

    def _tidy(self) -> bool:
        self.classes()  # which drops a class that only withdrawn images had
        with contextlib.suppress(Conflict), self.versions.changing():  # a lesson tidies at its end
            return self.versions.tidy()
        return False


@contextlib.contextmanager
def open_desk(settings: Settings) -> Iterator[Desk]:
    sources = [source.absolute() for source in settings.sources]
    settings = replace(settings, sources=sources)
    if lacking := [source for source in sources if not source.exists()]:
        raise BicrclError(f"{lacking[0]}: no such file or folder")
    if live_version(settings.bundle).manifest.thresholds:
        raise BicrclError(
            f"{settings.bundle}: answers several findings an image, but this page gives each one "
            "label; label them in a table, and teach that with bicrcl-update"
        )
    space = Workspace(settings.bundle, settings.run, settings.work, settings.reference, *sources)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(settings.work / ".lock", timeout=0))
        except filelock.Timeout as error:
            raise BicrclError(f"{settings.work}: another bicrcl-review is using it") from error
        except OSError as error:
            raise BicrclError(f"{settings.work}: cannot be written: {error.strerror}") from error
        stack.callback((store := Store(settings.work / DATABASE, space.keep_out)).close)
        desk = Desk(settings, space, store)
        desk.teacher.prepare()
        stack.callback(desk.inbox.close)
        stack.callback(desk.teacher.wait)
        desk.inbox.start()
        (scanning := threading.Thread(target=_scan_reference, args=[desk], daemon=True)).start()
        stack.callback(scanning.join)
        yield desk


def _scan_reference(desk: Desk) -> None:
    try:
        desk.teacher.scan_reference()
    except BicrclError as error:  # a lesson scans them again, and then the page shows this
        log.warning("%s: %s", desk.settings.reference, error)
