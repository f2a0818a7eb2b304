"""All that the page works with, open for as long as it is served."""

import contextlib
import csv
import io
import json
import re
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import filelock

from bicrcl.data.columns import is_dicom_keyword
from bicrcl.data.datasets import groups_in_paths
from bicrcl.errors import BicrclError
from bicrcl.run.holdings import RETIRED, Holdings
from bicrcl.runtime.versions import Version
from bicrcl.utils.formatting import for_csv
from bicrcl.utils.progress import log
from bicrcl.utils.storage import remove_abandoned
from bicrcl_export.bundle.locking import recover_if_possible
from bicrcl_export.review.inbox import Inbox
from bicrcl_export.review.settings import Settings
from bicrcl_export.review.store import Case, Conflict, Store
from bicrcl_export.review.teacher import Teacher
from bicrcl_export.review.versions import Versions

DATABASE = "review.sqlite"


class Desk:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings, self.store = settings, store
        self.versions, self.inbox = Versions(settings, store), Inbox(settings, store)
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
        run, given = self.versions.run_of(self.versions.live), self.versions.given
        for case in action.before:
            sample = case.sample()
            if case.label is None and run and run.label(sample) and not given.label(sample):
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
    settings = replace(settings, sources=[source.absolute() for source in settings.sources])
    _check(settings)
    with contextlib.ExitStack() as stack:
        try:
            settings.work.mkdir(0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(settings.work / ".lock", timeout=0))
        except filelock.Timeout as error:
            raise BicrclError(f"{settings.work}: another bicrcl-review is using it") from error
        except OSError as error:
            raise BicrclError(f"{settings.work}: cannot be written: {error.strerror}") from error
        store = stack.enter_context(contextlib.closing(Store(settings.work / DATABASE)))
        recover_if_possible(settings.bundle)
        desk = Desk(settings, store)
        remove_abandoned(".*.partial", desk.versions.runs)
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


def _check(settings: Settings) -> None:
    if (live := Version.find(settings.bundle)).bundle != settings.bundle:
        raise BicrclError(
            f"{settings.bundle}: the page follows the live version; name {live.bundle}"
        )
    for source in settings.sources:
        if not source.exists():
            raise BicrclError(f"{source}: no such file or folder")
    work = settings.work.resolve()
    for other in (settings.bundle, settings.run, settings.reference, *settings.sources):
        if work.is_relative_to(Path(other).resolve()):
            raise BicrclError(f"--work {settings.work}: lies inside {other}; keep it apart")
    if work.is_dir() and not (work / DATABASE).exists() and any(work.glob("[!.]*")):
        raise BicrclError(f"--work {settings.work}: holds other files; name a new or empty folder")
    if (rule := settings.group_by) is not None and not is_dicom_keyword(rule):
        groups_in_paths([], rule)
        if re.fullmatch(r"[\w -]*", rule):
            raise BicrclError(
                f"--group-by {rule!r}: would make one patient of all images; give a DICOM keyword, "
                "or a regular expression that finds the patient in a path, such as 'patient\\d+'"
            )
