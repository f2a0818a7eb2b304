"""All that the page works with, open for as long as it is served."""

import contextlib
import csv
import io
import json
import threading
from collections.abc import Iterator
from dataclasses import replace

import filelock

from bicrcl.errors import BicrclError
from bicrcl.history.holdings import RETIRED, Holdings
from bicrcl.utils.formatting import for_csv
from bicrcl.utils.progress import log
from bicrcl_export.service.review.inbox import Inbox
from bicrcl_export.service.review.settings import Settings
from bicrcl_export.service.review.store import Case, Conflict, Store
from bicrcl_export.service.review.teacher import Teacher
from bicrcl_export.service.review.versions import Versions
from bicrcl_export.service.updating.workspace import DATABASE, Workspace


class Desk:
    def __init__(self, settings: Settings, space: Workspace, store: Store) -> None:
        self.settings, self.store = settings, store
        self.versions, self.inbox = Versions(space, store), Inbox(settings, store)
        self.teacher = Teacher(settings, store, self.inbox, self.versions)
        self.inbox.paused = lambda: self.teacher.step is not None

    def new_classes(self) -> list[str]:
        """Those that have been named, and that the live version does not know."""
        labels = {case.label for case in self.store.cases.values() if case.label}
        return sorted(labels - {*self.inbox.view.model.classes})

    def classes(self) -> list[str]:
        return [*self.inbox.view.model.classes, *self.new_classes()]

    def undo(self, number: int) -> tuple[Case, int | None]:
        """Returns its first case, and the action before it."""
        if (action := self.store.action(number)) is None:
            raise Conflict("That has been undone already.")
        taught = self.versions.taught_by(self.store.lessons(), self.versions.live)
        for case in action.before:
            if case.label is None and taught(case):
                raise Conflict(
                    "The live version has learnt that label, so it is too late to undo it. "
                    "Change the label, or withdraw the image."
                )
        self.store.undo(action)
        return action.before[0], action.previous

    def withdraw(self, case: Case | None, patient: str | None) -> None:
        if patient:
            self.inbox.withdraw_patient(patient)
        elif case:
            self.store.withdraw([case])
        with contextlib.suppress(Conflict), self.versions.changing():  # a lesson tidies at its end
            self.versions.tidy()

    def status(self, case: Case, run: Holdings | None) -> str:
        """Where its decision stands, in the live version's `run`."""
        held = run.label(case.sample()) if run else None
        if case.is_withdrawn:
            if run is None:
                return "unknown"
            return "retired" if held == RETIRED else "to forget" if held else "forgotten"
        if case.label is None:
            return "skipped" if case.skipped else "open"
        if held == case.label:
            return "taught"
        if case.id in self.inbox.reference:
            return "reference"
        return (
            "missing" if not self.inbox.present(case.id) else "to correct" if held else "to teach"
        )

    def table(self) -> tuple[str, str]:
        """The labels as DATA, and its suffix. It is CSV, unless that would alter a name."""
        self.inbox.settled.wait()
        labelled = (case for case in self.store.cases.values() if case.label)
        cases = filter(None, (self.inbox.present(case.id) for case in labelled))
        rows = [
            {"image": case.path, "label": str(case.label), "patient": case.patient or ""}
            for case in cases
            if case.id not in self.inbox.reference
        ]
        if any(for_csv(cell) != cell for row in rows for cell in row.values()):
            return "".join(json.dumps(row) + "\n" for row in rows), ".jsonl"
        writer = csv.DictWriter(text := io.StringIO(), ["image", "label", "patient"])
        writer.writeheader()
        writer.writerows(rows)
        return "\N{BYTE ORDER MARK}" + text.getvalue(), ".csv"  # else Excel guesses the encoding


@contextlib.contextmanager
def open_desk(settings: Settings) -> Iterator[Desk]:
    sources = [source.absolute() for source in settings.sources]
    settings = replace(settings, sources=sources)
    if lacking := [source for source in sources if not source.exists()]:
        raise BicrclError(f"{lacking[0]}: no such file or folder")
    space = Workspace(settings.bundle, settings.run, settings.work, settings.reference, *sources)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(settings.work / ".lock", timeout=0))
        except filelock.Timeout as error:
            raise BicrclError(f"{settings.work}: another bicrcl-review is using it") from error
        except OSError as error:
            raise BicrclError(f"{settings.work}: cannot be written: {error.strerror}") from error
        store = stack.enter_context(contextlib.closing(Store(settings.work / DATABASE)))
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
