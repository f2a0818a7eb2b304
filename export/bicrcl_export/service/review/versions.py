"""The bundle's versions with their runs: which may go live, and which must be deleted."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from bicrcl.errors import BicrclError
from bicrcl.history.holdings import Holdings, StoredRun
from bicrcl.history.lineage import lost_classes, news
from bicrcl.history.records import image_counts
from bicrcl.runtime.versions import Version, read_index
from bicrcl.utils.progress import log
from bicrcl_export.bundle import releases
from bicrcl_export.bundle.admission import refusals_of
from bicrcl_export.service.review.store import Case, Conflict, Lesson, Store
from bicrcl_export.service.updating.workspace import Workspace

KEPT = 2  # of the page's versions that were once live. Each has a run, which may be large
PATIENCE = 1  # seconds that a change waits for another, such as a tidying up


class Rollback(NamedTuple):
    live: int
    target: int
    lost: list[str]  # the classes that the service would no longer know
    undone: dict[str, int]  # the images of each class that it would no longer have learnt
    obstacle: str | None
    between: list[int]  # the versions since the target from which the live one was taught here


class Versions:
    def __init__(self, space: Workspace, store: Store) -> None:
        self.space, self.bundle, self.store = space, space.bundle, store
        self.busy = threading.Lock()  # held by whatever changes the bundle

    @property
    def live(self) -> Version:
        return self.space.live

    def held_by(self, version: Version) -> Holdings | None:
        """None for a version whose run is not at hand."""
        return run.holdings if (run := self.space.run_of(version)) else None

    def version_of(self, lesson: Lesson) -> Version | None:
        """None once it has been deleted."""
        version = self.live.sibling(lesson.version or 0)
        found = version.sound_manifest
        return version if found and found.digest == lesson.checksum else None

    def run_from(self, lesson: Lesson) -> StoredRun | None:
        return self.space.run_of(version) if (version := self.version_of(lesson)) else None

    def withdrawn_in(self, run: Holdings | None) -> list[Case]:
        """A run that is not at hand may hold any of them."""
        cases = (case for case in self.store.cases.values() if case.is_withdrawn)
        return [case for case in cases if run is None or run.label(case.sample())]

    def standing(self, lesson: Lesson) -> str:
        """What has become of a lesson that ended: live, old, ready, failed, stopped or outdated."""
        if lesson.state in ("working", "stopped"):
            return "stopped"
        live, version = self.live, self.version_of(lesson)
        if version is None or (run := self.held_by(version)) is None:
            return "outdated"
        if (state := releases.states(self.bundle)[version.number]) != "staged":
            return state
        if lesson.base != live.number or (base := self.held_by(live)) is None:
            return "outdated"
        if lesson.state != "passed":
            return "failed"
        for case in self.store.cases.values():
            learnt, wanted = run.label(case.sample()), None if case.skipped else case.label
            if case.is_withdrawn:
                if learnt:
                    return "outdated"
            elif learnt != base.label(case.sample()) and not (learnt and learnt == wanted):
                return "outdated"
        return "ready"

    def promote(self, lesson: Lesson) -> None:
        with self.changing():
            if (standing := self.standing(lesson)) == "live":  # another tab was first
                return
            if standing != "ready" or lesson.version is None:
                cause = "the labels or the live version have changed since it was taught"
                cause = "it failed the check" if standing == "failed" else cause
                raise Conflict(f"This version cannot go live, because {cause}.")
            releases.promote(self.bundle, lesson.version, gated=True)
            self.store.note_switch(lesson.version, "promote")
            self.tidy()

    def rollback_on_offer(self) -> Rollback | None:
        live, history = self.live, read_index(self.bundle).history
        if not history:
            return None
        target = live.sibling(history[-1])
        if target.sound_manifest is None:
            return Rollback(live.number, target.number, [], {}, "it is damaged", [])
        rules, obstacle = {refusal.rule for refusal in refusals_of(target)}, None
        if self.withdrawn_in(run := self.held_by(target)):
            cannot_tell = "its run is not at hand, so the page cannot tell whether it holds"
            obstacle = f"{'it holds' if run else cannot_tell} images that have been withdrawn"
        elif "withdrawn" in rules:
            obstacle = "it holds images that have since been removed, or labels since corrected"
        elif "gate" in rules:
            obstacle = "it failed the check on the reference images"
        lost = lost_classes(live.manifest, target.manifest)
        undone = news(target.manifest.tasks, live.manifest.tasks).learnt
        line = [live.number]
        for lesson in reversed(self.store.lessons()):
            if lesson.version == line[0] and lesson.base > target.number:
                line.insert(0, lesson.base)
        return Rollback(live.number, target.number, lost, undone, obstacle, line[:-1])

    def roll_back(self, live: int, target: int, lose_classes: bool) -> None:
        with self.changing():
            if (offer := self.rollback_on_offer()) is None or offer[:2] != (live, target):
                raise Conflict("The versions have changed meanwhile, so nothing was rolled back.")
            if offer.obstacle:
                raise Conflict(f"Version {target} cannot go live again, because {offer.obstacle}.")
            if offer.lost and not lose_classes:
                raise Conflict(f"Confirm that the model will lose {', '.join(offer.lost)}.")
            releases.rollback(self.bundle)
            self.store.note_switch(target, "rollback")
            self.tidy()

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        if not self.busy.acquire(timeout=PATIENCE):
            raise Conflict("The model is being taught or changed. Try again when that has ended.")
        try:
            yield
        finally:
            self.busy.release()

    def tidy(self) -> bool:
        """Delete the versions made in `--work` that must not or cannot go live, and their runs.

        The caller holds `busy`. False means that a later call has work left.
        """
        try:
            lessons, going = self.store.lessons(), dict(self._unwanted())
            needed = filter(None, map(self.space.run_of, self.live.siblings()))
            spare = {*self.space.runs.resolve().glob("*")} - {x.folder.resolve() for x in needed}
            if going or spare:  # only then, since the claim turns a command away
                with self.space.claimed():
                    if going:
                        releases.discard(self.bundle, going)
            for lesson in lessons:
                is_last = lesson is lessons[-1]
                if going.get(lesson.version or 0):
                    lesson = self.store.save(lesson, erased=True)
                if lesson.outcome and not (is_last and self.version_of(lesson)):
                    self.store.save(lesson, outcome={})
        except (BicrclError, OSError) as error:
            log.warning("unwanted versions are not deleted yet: %s", error)
            return False
        return True

    def _unwanted(self) -> Iterator[tuple[int, bool]]:
        """Each with whether it holds withdrawn images."""
        lessons, states = self.store.lessons(), releases.states(self.bundle)
        earlier = [x for x in lessons if states.get(x.version or 0) == "old"][:-KEPT]
        going = [x for x in lessons[:-1] if states.get(x.version or 0) == "staged"]
        way_back = read_index(self.bundle).history[-1:]
        superseded = {(x.version, x.checksum) for x in going + earlier if x.version not in way_back}
        own = {lesson.checksum for lesson in lessons}
        forgotten = not self.withdrawn_in(self.held_by(self.live))
        for version in self.live.siblings():
            made, run = version.sound_manifest, self.space.run_of(version)
            if (
                made
                and run
                and (made.digest in own or getattr(made.provenance, "by_update", False))
            ):
                withdrawn = bool(self.withdrawn_in(run.holdings))
                staged = states[version.number] == "staged"
                is_spare = (version.number, made.digest) in superseded
                if is_spare or (withdrawn and (staged or forgotten)):
                    yield version.number, withdrawn

    def leftovers(self) -> list[str]:
        """What may still hold withdrawn images, once the live version does not."""
        if self.withdrawn_in(self.held_by(live := self.live)):
            return []
        runs = (run for run in self.space.runs_at_hand() if self.withdrawn_in(run.holdings))
        versions = (v for v in live.siblings() if self.withdrawn_in(self.held_by(v)))
        return [*map(str, versions), *(str(run.folder) for run in runs)]

    def history(self) -> list[dict[str, Any]]:
        """Each version that the bundle has or the page made, the newest first."""
        rows = {row["version"]: row for row in releases.list_versions(self.bundle)}
        for number, row in rows.items():
            if manifest := (version := self.live.sibling(number)).sound_manifest:
                row["holds"] = image_counts(manifest.tasks)
                row["has_run"] = self.space.run_of(version) is not None
        for lesson in self.store.lessons():
            if lesson.version and (lesson.version not in rows or self.version_of(lesson)):
                row = rows.setdefault(lesson.version, {"version": lesson.version, "state": "gone"})
                row |= {"lesson": lesson, "time": lesson.started}
        return [rows[n] | {"switches": self.store.switches(n)} for n in sorted(rows, reverse=True)]
