"""The bundle's versions with their runs: which may go live, and which must be deleted."""

import contextlib
import shutil
import threading
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from bicrcl.errors import BicrclError
from bicrcl.history.lineage import lost_classes
from bicrcl.history.records import image_counts
from bicrcl.run.holdings import Holdings
from bicrcl.runtime.versions import Version, read_index, version_numbers
from bicrcl.utils.checksums import RUN_MANIFEST
from bicrcl.utils.progress import log
from bicrcl_export.bundle import releases
from bicrcl_export.bundle.admission import refusals_of
from bicrcl_export.review.settings import Settings
from bicrcl_export.review.store import Case, Conflict, Lesson, Store


class Rollback(NamedTuple):
    live: int
    target: int
    lost: list[str]  # the classes that the service would no longer know
    obstacle: str | None


class Versions:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.bundle, self.store, self.runs = settings.bundle, store, settings.work / "runs"
        self.given = Holdings(settings.run)
        self.busy = threading.Lock()  # held by whatever changes the bundle
        self._holdings = lru_cache(8)(Holdings)

    @property
    def live(self) -> Version:
        return Version.find(self.bundle)

    def folder(self, lesson: Lesson) -> Path:
        return self.runs / str(lesson.number)

    def run_of(self, version: Version) -> Holdings | None:
        """None for a version that was made elsewhere, from a run that the page was not given."""
        if (manifest := version.sound_manifest) is None:
            return None
        lessons = self.store.lessons()[::-1]
        own = [x for x in lessons if (x.version, x.checksum) == (version.number, manifest.digest)]
        if not own and self.given.is_source_of(manifest):
            return self.given
        runs = filter(None, map(self.run_from, own or lessons))
        return next((run for run in runs if run.is_source_of(manifest)), None)

    def run_from(self, lesson: Lesson) -> Holdings | None:
        folder = self.folder(lesson)
        return self._holdings(folder) if (folder / RUN_MANIFEST).is_file() else None

    def live_run(self) -> Holdings:
        if (run := self.run_of(live := self.live)) is None:
            raise BicrclError(
                f"{self.given.run}: is not the run of the live version, {live}; start "
                "bicrcl-review with --run set to the run that it was exported from"
            )
        return run

    def version_of(self, lesson: Lesson, sibling: Version) -> Version | None:
        """None once it has been deleted."""
        version = sibling.sibling(lesson.version or 0)
        found = version.sound_manifest if version.manifest_path.exists() else None
        return version if found and found.digest == lesson.checksum else None

    def withdrawn_in(self, run: Holdings) -> list[Case]:
        cases = self.store.cases.values()
        return [case for case in cases if case.is_withdrawn and run.label(case.sample())]

    def standing(self, lesson: Lesson) -> str:
        """What has become of a lesson that ended: live, old, ready, failed, stopped or outdated."""
        if lesson.state in ("working", "stopped"):
            return "stopped"
        live, run = self.live, self.run_from(lesson)
        if (version := self.version_of(lesson, live)) is None or run is None:
            return "outdated"
        if (state := releases.states(self.bundle)[version.number]) != "staged":
            return state
        if lesson.state != "passed":
            return "failed"
        if lesson.base != live.number or self.withdrawn_in(run):
            return "outdated"
        base = self.run_of(live)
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
        """Of the refusals, the page overrides only that of a lost class, which the user accepts."""
        live, history = self.live, read_index(self.bundle).history
        if not history:
            return None
        target = live.sibling(history[-1])
        if target.sound_manifest is None:
            return Rollback(live.number, target.number, [], "it is damaged")
        rules, obstacle = {refusal.rule for refusal in refusals_of(target)}, None
        # A version with no known run came before the given one, and may hold what that holds.
        if self.withdrawn_in(self.run_of(target) or self.given):
            obstacle = "it holds images that have been withdrawn"
        elif "forgotten" in rules:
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
            releases.rollback(self.bundle, force=bool(offer.lost))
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
        """Delete the page's own versions and runs that must not or cannot go live any more.

        The caller holds `busy`. What cannot be deleted now is deleted by a later call.
        """
        lessons, live, states = self.store.lessons(), self.live, releases.states(self.bundle)
        live_run = self.run_of(live)
        forgotten = live_run is not None and not self.withdrawn_in(live_run)
        for lesson in lessons:
            run, version = self.run_from(lesson), self.version_of(lesson, live)
            if run is None or (live_run and run.run == live_run.run):
                continue
            withdrawn, stopped = bool(self.withdrawn_in(run)), lesson.state == "stopped"
            if version and states[version.number] == "staged":
                going = withdrawn or stopped or lesson is not lessons[-1]
            else:
                going = (withdrawn and forgotten) or (stopped and not version)
            try:
                if going and version:
                    releases.discard(self.bundle, [version.number])
                if going and not self._is_needed(run):
                    shutil.rmtree(run.run)
            except (BicrclError, OSError) as error:
                log.warning("%s is not deleted yet: %s", version or run.run, error)

    def _is_needed(self, run: Holdings) -> bool:
        """It may be the given run, or a command may have exported it again."""
        sources = filter(None, [self.given, *map(self.run_of, self.live.siblings())])
        return run.run.resolve() in {source.run.resolve() for source in sources}

    def leftovers(self) -> list[str]:
        """What may still hold withdrawn images, once the live version does not."""
        run = self.run_of(live := self.live)
        if run is None or self.withdrawn_in(run):
            return []
        if not any(case.is_withdrawn for case in self.store.cases.values()):
            return []
        holding = [v for v in live.siblings() if self.withdrawn_in(self.run_of(v) or self.given)]
        given = self.given.run.exists() and bool(self.withdrawn_in(self.given))
        return [*map(str, holding), *[str(self.given.run)] * given]

    def history(self) -> list[dict[str, Any]]:
        """Each version that the bundle has or the page made, the newest first."""
        live, lessons = self.live, self.store.lessons()
        rows = {row["version"]: row for row in releases.list_versions(self.bundle)}
        earlier = Counter[str]()
        for number in version_numbers(self.bundle):
            version = live.sibling(number)
            if number in rows and (manifest := version.sound_manifest):
                counts = Counter(image_counts(manifest.tasks))
                made = datetime.fromtimestamp(version.manifest_path.stat().st_mtime, UTC)
                rows[number] |= {"learnt": counts - earlier, "time": made.isoformat()}
                rows[number] |= {"new_classes": [name for name in counts if name not in earlier]}
                earlier = counts if rows[number]["state"] != "staged" else earlier
        for lesson in lessons:
            if lesson.version and (lesson.version not in rows or self.version_of(lesson, live)):
                row = rows.setdefault(lesson.version, {"version": lesson.version, "state": "gone"})
                row |= {"lesson": lesson, "learnt": lesson.learnt, "time": lesson.started}
                row |= {"new_classes": lesson.new_classes}
        return [rows[n] | {"switches": self.store.switches(n)} for n in sorted(rows, reverse=True)]
