"""The bundle's versions with their runs: which may go live, and which must be deleted."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bicrcl.errors import BicrclError
from bicrcl.history.holdings import Holdings, StoredRun
from bicrcl.history.lineage import lost_classes
from bicrcl.history.records import image_counts
from bicrcl.runtime.provenance import stored_run
from bicrcl.runtime.versions import Version, read_index
from bicrcl.utils.progress import log
from bicrcl_export.bundle import releases
from bicrcl_export.bundle.admission import refusals_of
from bicrcl_export.service.review.store import Case, Conflict, Lesson, Store
from bicrcl_export.service.updating.workspace import Workspace


class Rollback(NamedTuple):
    live: int
    target: int
    lost: list[str]  # the classes that the service would no longer know
    obstacle: str | None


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

    def taught_by(self, lessons: list[Lesson], version: Version) -> Callable[[Case], bool]:
        """Whether the version's ledger holds a case from one of these lessons."""
        run, ids = self.held_by(version), {lesson.task for lesson in lessons}
        return lambda case: (
            run is not None and any(run.tasks[at].id in ids for at, _ in run.places(case.sample()))
        )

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
        if lesson.state != "passed":
            return "failed"
        if lesson.base != live.number or self.withdrawn_in(run):
            return "outdated"
        base = self.held_by(live)
        for case in self.store.cases.values():
            learnt = run.label(case.sample())
            if (
                learnt
                and learnt != case.label
                and not (base and learnt == base.label(case.sample()))
            ):
                return "outdated"
        return "ready"

    def promote(self, lesson: Lesson) -> None:
        with self.changing():
            if self.standing(lesson) != "ready" or lesson.version is None:
                raise Conflict(
                    "This version cannot go live: it has not passed the check, or the labels or "
                    "the live version have changed since. Teach again."
                )
            releases.promote(self.bundle, lesson.version, gated=True)
            self.store.note_switch(lesson.version, "promote")
            self.tidy()

    def rollback_on_offer(self) -> Rollback | None:
        live, history = self.live, read_index(self.bundle).history
        if not history:
            return None
        target = live.sibling(history[-1])
        if target.sound_manifest is None:
            return Rollback(live.number, target.number, [], "it is damaged")
        rules, obstacle = {refusal.rule for refusal in refusals_of(target)}, None
        if self.withdrawn_in(run := self.held_by(target)):
            obstacle = f"it {'holds' if run else 'may hold'} images that have been withdrawn"
        elif "withdrawn" in rules:
            obstacle = "it holds images that have since been removed, or labels since corrected"
        elif "gate" in rules:
            obstacle = "it failed the check on the reference images"
        lost = lost_classes(live.manifest, target.manifest)
        return Rollback(live.number, target.number, lost, obstacle)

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
        if not self.busy.acquire(blocking=False):
            raise Conflict("The model is being taught or changed. Try again when that has ended.")
        try:
            yield
        finally:
            self.busy.release()

    def tidy(self) -> None:
        """Delete the page's own versions that must not or cannot go live any more, and their runs.

        The caller holds `busy`. What cannot be deleted now is deleted by a later call.
        """
        try:
            with self.space.claimed():
                if going := [*self._unwanted()]:
                    releases.discard(self.bundle, going)
        except (BicrclError, OSError) as error:
            log.warning("unwanted versions are not deleted yet: %s", error)

    def _unwanted(self) -> Iterator[int]:
        lessons, states = self.store.lessons(), releases.states(self.bundle)
        forgotten = not self.withdrawn_in(self.held_by(self.live))
        for lesson in lessons:
            if (version := self.version_of(lesson)) and (run := self.held_by(version)):
                withdrawn, staged = self.withdrawn_in(run), states[version.number] == "staged"
                outdated = lesson.state == "stopped" or lesson is not lessons[-1]
                if (withdrawn or outdated) if staged else (withdrawn and forgotten):
                    yield version.number

    def leftovers(self) -> list[str]:
        """What may still hold withdrawn images, once the live version does not."""
        if self.withdrawn_in(self.held_by(live := self.live)):
            return []
        holding = [str(v) for v in live.siblings() if self.withdrawn_in(self.held_by(v))]
        given = stored_run(self.space.given)
        return holding + [str(self.space.given)] * bool(given and self.withdrawn_in(given.holdings))

    def history(self) -> list[dict[str, Any]]:
        """Each version that the bundle has or the page made, the newest first."""
        rows = {row["version"]: row for row in releases.list_versions(self.bundle)}
        for number, row in rows.items():
            if manifest := self.live.sibling(number).sound_manifest:
                counts = image_counts(manifest.tasks)
                row["new_classes"] = [x for x, n in row["learnt"].items() if n == counts.get(x)]
        for lesson in self.store.lessons():
            if lesson.version and (lesson.version not in rows or self.version_of(lesson)):
                row = rows.setdefault(lesson.version, {"version": lesson.version, "state": "gone"})
                row |= {"lesson": lesson, "learnt": lesson.learnt, "time": lesson.started}
                row |= {"new_classes": lesson.new_classes}
        return [rows[n] | {"switches": self.store.switches(n)} for n in sorted(rows, reverse=True)]
