"""The incoming images. A thread watches their folders, and scores each with the live version.

Nothing of this is written to disk: the features of single images reveal as much as the images.
"""

import contextlib
import random
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bicrcl.data.folders import files_under
from bicrcl.data.frames import pictures_in
from bicrcl.data.grouping import Grouping
from bicrcl.data.loading import decode_ahead
from bicrcl.data.sample import Sample
from bicrcl.data.scanning import scanned
from bicrcl.decisions.ranking import Pool, Seen, sought
from bicrcl.errors import BicrclError
from bicrcl.images import ImageError, dicom_tag, looks_like_an_image
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.versions import Version, stamp
from bicrcl.utils.formatting import for_terminal
from bicrcl.utils.iterators import chunks
from bicrcl.utils.progress import log
from bicrcl_export.service.following import successor
from bicrcl_export.service.review.settings import Settings
from bicrcl_export.service.review.store import Case, Store

BATCH = 16
POLL = 1.0  # seconds between two looks at the folders, at the least
LISTING_SHARE = 0.05  # of the time, at the most
TRIED = 10_000  # files of each folder, on which a pattern is tried before the page starts
RESERVED = 300  # seconds for which a case that one person was given goes to nobody else


class File(NamedTuple):
    stamp: object
    cases: tuple[Case, ...] = ()  # one for each frame that is taken
    error: str | None = None


class View(NamedTuple):
    """The live version, and the images that it has scored."""

    model: Bundle
    pool: Pool


class Inbox:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings, self.store = settings, store
        self.view = self._open(Version.find(settings.bundle))
        if (rule := settings.teaching.group_by) is not None and not Grouping(rule).keyword:
            self._try_pattern(Grouping(rule))
        # The last finds the patients. A withdrawal under any earlier one still holds.
        self.groupings = [*map(Grouping, store.groupings(rule))]
        self.unread = 0  # files that the live version has yet to score
        self.problem: str | None = None
        self.settled = threading.Event()  # every file that has a decision has been looked at
        self.reference: dict[str, Case] = {}  # the gate's cases, never to be learnt
        self.paused: Callable[[], bool] = lambda: False
        self.on_round: Callable[[], None] = lambda: None
        self.on_arrival: Callable[[list[Case]], None] = lambda cases: None
        self._given: dict[int, tuple[str, float]] = {}  # each tab's case, and until when
        self._files: dict[str, File] = {}
        self._present: dict[str, Case] = {}
        self._lock, self._following = threading.RLock(), threading.Lock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="inbox", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()
        self.settled.set()

    def follow(self) -> None:
        """Change to the bundle's live version, if that is another."""
        with self._following:
            model = self.view.model
            if live := successor(self.settings.bundle, model.number, model.checksum):
                self.view, self.unread = self._open(live), len(self._files)

    def case(self, name: str) -> Case | None:
        """With its decision, if it has one, and at its present place, if it has one."""
        found, decided = self._present.get(name), self.store.cases.get(name)
        return decided.at_place_of(found) if found and decided else found or decided

    def cases(self) -> list[Case]:
        """All that have a decision or a file."""
        with self._lock:
            return [*filter(None, map(self.case, [*(self.store.cases | self._present)]))]

    def present(self, name: str) -> Case | None:
        """As `case`, but only if the last look at the folders found its file."""
        return self.case(name) if name in self._present else None

    def is_unchanged(self, name: str) -> bool:
        """Whether a file that the page was given still has these pixels."""
        case = self._present.get(name)
        file = self._files.get(case.path) if case else None
        return bool(case and file and file.stamp == stamp(Path(case.path)))

    def waiting(self) -> list[str]:
        """The cases that need a decision."""
        done = {*self.reference, *(c.id for c in self.store.cases.values() if not c.is_open)}
        with self._lock:
            return [name for name in self._present if name not in done]

    def next(self, tab: int) -> str | None:
        """A tab keeps its case until it decides, and meanwhile no other tab gets that one."""
        with self._lock:
            waiting, seen, now = self.waiting(), self._seen(), time.monotonic()
            own = self._given.pop(tab, (None, 0))[0]
            taken = {name for name, until in self._given.values() if until > now}
            free = [name for name in waiting if name not in taken]
            name = own if own in free else self.view.pool.next(free, seen)
            if not (name and self.is_unchanged(name)):  # since the last look at the folders
                there = [*filter(self.is_unchanged, waiting)]
                free = [name for name in there if name not in taken]
                name = self.view.pool.next(free, seen) or self.view.pool.next(there, seen)
            if name:
                self.give(tab, name)
        return name

    def give(self, tab: int, name: str) -> None:
        with self._lock:
            self._given[tab] = name, time.monotonic() + RESERVED

    def sought(self) -> str | None:
        return sought(self._seen(), self.view.model.classes)

    def similar(self, name: str, count: int, passed: Collection[str] = ()) -> list[str]:
        if not (view := self.scoring(name)):
            return []
        with self._lock:
            waiting = (other for other in self.waiting() if other not in passed)
            return view.pool.similar(name, waiting, self._seen(), count)

    def answer(self, name: str) -> tuple[dict[str, float], float]:
        """The live version's probabilities, the likeliest first, and the case's unfamiliarity."""
        pool = self.view.pool
        return pool.answer(name) if name in pool.rows else ({}, 0)

    def scoring(self, name: str) -> View | None:
        """A view that has scored it, without waiting for its turn. None if its file has gone."""
        if name not in (view := self.view).pool.rows and (case := self._present.get(name)):
            self._read([case.path], view)
        return view if name in view.pool.rows else None

    def of_patient(self, patient: str) -> list[Case]:
        """Copies of another patient's images too. They may lack their decisions: ask `case`."""
        with self._lock:
            cases = [*self.cases(), *(case for f in self._files.values() for case in f.cases)]
        return [*{case.id: case for case in cases if case.patient == patient}.values()]

    def withdraw_patient(self, patient: str) -> None:
        with self._lock:  # so that no image of theirs slips in between
            self.store.withdraw(self.of_patient(patient), patient)

    def unreadable(self) -> dict[str, str]:
        with self._lock:
            return {path: file.error for path, file in self._files.items() if file.error}

    def _seen(self) -> Seen:
        return [(c.id, c.label) for c in self.store.cases.values() if c.label or c.skipped]

    def _open(self, version: Version) -> View:
        model = Bundle(version, self.settings.teaching.device)
        return View(model, Pool(model.classes, model.profile))

    def _try_pattern(self, pattern: Grouping) -> None:
        files = (file for at in self.settings.sources for file in islice(_files_of(at), TRIED))
        pattern.check(images := [*filter(looks_like_an_image, files)])
        pattern.find(images)
        pattern.check_spread(images, self.view.model.classes)

    def _watch(self) -> None:
        while not self._stop.is_set():
            try:
                self._round()
            except Exception as error:  # the queue must outlive a folder that is gone for a while
                if str(error) != self.problem:
                    log.warning("%s", error, exc_info=not isinstance(error, BicrclError))
                self.problem = str(error)
                self.settled.set()
                self._stop.wait(POLL)

    def _round(self) -> None:
        """List the folders, then score until it is time to list them again."""
        start = time.monotonic()
        self.follow()
        self.on_round()
        view, (urgent, others) = self.view, self._unread()
        until = start + max(POLL, (time.monotonic() - start) / LISTING_SHARE)
        self.unread = len(urgent) + len(others)
        # A few cases to show come first; then those with labels, which the ranking learns from.
        for paths in chunks(others[:BATCH] + urgent, BATCH):
            if not self._stop.is_set():
                self._read(paths, view)
                self.unread -= len(paths)
        self.settled.set()
        for paths in chunks(others[BATCH:], BATCH):
            if time.monotonic() > until or self._stop.is_set() or view is not self.view:
                return
            if self.paused():
                break
            self._read(paths, view)
            self.unread -= len(paths)
        while view is self.view and time.monotonic() < until and not self._stop.wait(0.1):
            pass

    def _unread(self) -> tuple[list[str], list[str]]:
        """Those with a decision; and the others, shuffled so that the first are a fair sample."""
        stamps, problems = dict[str, object](), list[str]()
        for source in self.settings.sources:
            try:
                stamps |= {
                    path: found for path in _files_of(source) if (found := stamp(Path(path)))
                }
                problems += [f"{source}: no such file or folder"] * (not source.exists())
            except BicrclError as error:
                problems.append(str(error))
        self.problem = "; ".join(problems) or None
        with self._lock:
            kept = {p: file for p, file in self._files.items() if stamps.get(p) == file.stamp}
            if len(kept) < len(self._files):
                self._present = {case.id: case for file in kept.values() for case in file.cases}
                self.store.move(self._present.values())
            self._files, scored = kept, self.view.pool.rows
            unread = [
                path
                for path in stamps
                if path not in kept or any(case.id not in scored for case in kept[path].cases)
            ]
        random.Random(0).shuffle(unread)
        decided = {case.path for case in self.store.cases.values() if case.label}
        return [p for p in unread if p in decided], [p for p in unread if p not in decided]

    def _read(self, paths: list[str], view: View) -> None:
        model, pool = view
        # The stamp comes first, so that a file that is still being written is read again.
        files = {path: File(stamp(Path(path))) for path in paths}
        samples, patients = list[Sample](), dict[str, list[str | None]]()
        for path in paths:
            try:
                own, patients[path] = self._pictures(path), self._patients(path)
                samples += own
            except BicrclError as error:
                files[path] = files[path]._replace(error=str(error))
        pixels = {}
        decoded = decode_ahead(samples, model.image_size, BATCH, model.decoding)
        for sample, found in zip(samples, decoded, strict=True):
            if isinstance(found, ImageError):
                files[str(sample)] = files[str(sample)]._replace(error=str(found))
            else:
                pixels[sample] = found
        keyed = [sample for sample in scanned([*pixels]) if sample.key and not sample.blank]
        cases = {s: Case.of(s, [s.patient or None, *patients[str(s)]][-1]) for s in keyed}
        parts = [*chunks(keyed, BATCH)]
        scores = [model.scores(np.stack([pixels[sample] for sample in part])) for part in parts]
        with self._lock:
            withdrawn = self.store.withdrawn_patients().keys()
            for sample, case in cases.items():
                files[case.path] = files[case.path]._replace(cases=(*files[case.path].cases, case))
                for patient in withdrawn & {sample.patient, *patients[case.path]}:
                    if not self.store.cases.get(case.id, case).is_withdrawn:
                        self.store.withdraw([case], patient)
            self.on_arrival([c for c in cases.values() if c.id not in self.store.cases])
            new = {case.id: case for case in cases.values() if not self.is_unchanged(case.id)}
            self._files |= files
            self._present |= new
            self.store.move(new.values())
            for part, scored in zip(parts, scores, strict=True):
                pool.add([cases[sample].id for sample in part], scored)

    def _pictures(self, path: str) -> list[Sample]:
        frame = self.settings.reading.get("frame")
        if path != for_terminal(path).strip():  # no table of labels could name it
            raise BicrclError("its name is not plain text; rename it")
        sample = Sample(path, None if frame == "all" else frame)
        if not (found := looks_like_an_image(path) and pictures_in(sample, frame == "all")):
            raise BicrclError("it holds no picture")
        return found

    def _patients(self, path: str) -> list[str | None]:
        """By each grouping. Under a wrong patient, it could not be withdrawn with theirs."""
        if not self.groupings:  # an earlier release did not keep its --group-by
            parts = {*Path(path).parts, *re.split(r"[\W_]+", path)}
            if parts & self.store.withdrawn_patients().keys() and not dicom_tag(path, "PatientID"):
                raise BicrclError("it may be a withdrawn patient's; start the page with --group-by")
        found = list[str | None]()
        for earlier in self.groupings[:-1]:
            with contextlib.suppress(BicrclError):
                found += earlier.find([path])
        return found + (self.groupings[-1].find([path]) if self.groupings else [])


def _files_of(source: Path) -> Iterable[str]:
    return files_under(source) if source.is_dir() else [str(source)]
