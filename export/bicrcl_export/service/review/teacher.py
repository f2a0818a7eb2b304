"""Teach: bring the live version into line with the labels, by an update that stays staged.

A lesson always starts from the live version, and asks that run's ledger what it holds. So a lesson
that failed, was cut short or was rolled back leaves nothing to repair: its labels are due again.
"""

import contextlib
import threading
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet, known_images
from bicrcl.data.options import at_scale
from bicrcl.data.receipts import ANY_LABEL
from bicrcl.data.scanning import read_whole
from bicrcl.errors import BicrclError
from bicrcl.evaluation.scoring import under_current_names
from bicrcl.history.holdings import StoredRun
from bicrcl.run.scenario import is_unlike
from bicrcl.utils.formatting import now
from bicrcl.utils.progress import log
from bicrcl_export.service.review.inbox import Inbox
from bicrcl_export.service.review.ledger import Ledger
from bicrcl_export.service.review.outcome import outcome_of
from bicrcl_export.service.review.settings import Settings
from bicrcl_export.service.review.store import Case, Conflict, Lesson, Store
from bicrcl_export.service.review.versions import Versions
from bicrcl_export.service.updating.update import STEPS, Refused, update

OTHER_CAMERA = (
    "these images have another size than the earlier ones, so the model may learn the camera in "
    "place of the disease"
)
INTERRUPTED = "The page was stopped while it was teaching."


class Plan(defaultdict[str, list[Case]]):
    """The cases that have a decision, by their state."""

    @property
    def learn(self) -> list[Case]:
        return self["to teach"] + self["to correct"]

    @property
    def size(self) -> int:
        return len(self.learn) + len(self["to forget"])

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(str(case.label) for case in self.learn).most_common())


class Teacher:
    def __init__(self, settings: Settings, store: Store, inbox: Inbox, versions: Versions) -> None:
        self.settings, self.store, self.inbox, self.versions = settings, store, inbox, versions
        self.step: int | None = None  # in `STEPS`, while it teaches
        self.reference_classes: list[str] = []
        self._thread: threading.Thread | None = None

    def prepare(self) -> None:
        """Refuse now what would stop every lesson, and clear up after one that was cut short."""
        settings, versions = self.settings, self.versions
        versions.space.live_run()
        ledger, reference = self.ledger(), self.reference_images()
        known_images(reference, self.inbox.view.model.classes, settings.reference)
        if lacking := self._lacking(reference, ledger):
            raise BicrclError(
                f"{settings.reference}: has no image of {', '.join(lacking)}, so no new version "
                "could pass the gate; add some, or pass --allow-missing"
            )
        with versions.changing():
            for lesson in self.store.lessons():
                if lesson.state == "working":
                    self.store.save(lesson, state="stopped", error=INTERRUPTED)
            with contextlib.suppress(BicrclError), versions.space.claimed():
                pass  # a claim deletes what is half done
            versions.tidy()

    def ledger(self) -> Ledger:
        """Commands may have made the live version, and what they did is taken over first."""
        ledger = Ledger(self.versions.space, self.store)
        ledger.catch_up([*self.store.cases.values()])
        return ledger

    def reference_images(self) -> ImageSet:
        model, settings = self.inbox.view.model, self.settings
        dataset = read_dataset(settings.reference, **at_scale(settings.reading, model.tile_microns))
        images = under_current_names(dataset.part("test"), model)
        self.reference_classes = images.classes
        return images

    def scan_reference(self) -> ImageSet:
        images = read_whole(self.reference_images())
        cases = (Case.of(sample, None) for sample in images.samples)
        self.inbox.reference = {case.id: case for case in cases}
        return images

    def state(self, case: Case, ledger: Ledger) -> str:
        if (state := ledger.state(case)) not in ("to teach", "to correct"):
            return state
        if case.id in self.inbox.reference:
            return "reference"
        return state if self.inbox.present(case.id) else "missing"

    def plan(self, ledger: Ledger, only_withdrawals: bool = False) -> Plan:
        plan = Plan(list)
        for case in filter(None, map(self.inbox.case, self.store.cases)):
            if case.is_withdrawn or not only_withdrawals:
                plan[self.state(case, ledger)].append(case)
        return plan

    def start(self, refer: list[str], only_withdrawals: bool = False) -> None:
        """`refer` has the new classes that count as positive, where the bundle has a threshold."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.versions.changing())
            if not self.plan(self.ledger(), only_withdrawals).size:
                raise Conflict("There is nothing new to teach.")
            number = max((lesson.number for lesson in self.store.lessons()), default=0) + 1
            lesson = self.store.save(Lesson(number, self.versions.live.number, now()))
            self.step = 0
            # The thread takes the lock over.
            arguments = stack.pop_all(), lesson, refer, only_withdrawals
            self._thread = threading.Thread(target=self._work, args=arguments, daemon=True)
            self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _work(self, lock: contextlib.ExitStack, lesson: Lesson, *asked: Any) -> None:
        with lock:
            try:
                try:
                    self._teach(lesson, *asked)
                except Exception as error:  # whatever it is, the page must say that it has ended
                    expected = isinstance(error, BicrclError)
                    log.warning("teaching stopped: %s", error, exc_info=not expected)
                    cause = str(error) if expected else repr(error)
                    self.store.save(self.store.lessons()[-1], state="stopped", error=cause)
                self.versions.tidy()
            finally:
                self.step = None

    def _teach(self, lesson: Lesson, refer: list[str], only_withdrawals: bool) -> None:
        settings, live = self.settings, self.versions.live
        self.inbox.settled.wait()
        reference, action, ledger = self.scan_reference(), self.store.latest(), self.ledger()
        self._check_files(plan := self.plan(ledger, only_withdrawals))
        corrected, withdrawn = plan["to correct"], plan["to forget"]
        lesson = self.store.save(lesson, corrected=len(corrected), withdrawn=len(withdrawn))
        options = settings.for_update()
        options |= {"allow_missing": not self._lacking(reference, ledger), "stage": True}
        if going := [case.sample() for case in corrected + withdrawn]:
            options["forget"] = ImageSet(going, [ANY_LABEL] * len(going))
        if (old := live.manifest.screening) and (new := plan.counts.keys() - live.manifest.classes):
            options["positive"] = [*old.positive, *(x for x in refer if x in new)]
        try:
            result = update(settings.bundle, self._images(plan), progress=self._at, **options)
        except Refused as refusal:
            result = refusal.result
        finally:  # an update lists whatever it takes out, but these were only being corrected
            staying = (c.key for c in corrected if not self.store.cases[c.id].is_withdrawn)
            self.versions.space.keep_out(staying, False)
        version, run = live.sibling(result["version"]), StoredRun(Path(result["run"]))
        self.store.note_tasks(run.tasks, action=action)
        *earlier, size = (task.image_size for task in run.tasks)
        ids = {case.path: case.id for case in self.inbox.reference.values()}
        self.store.save(
            lesson,
            state="passed" if result["gate"]["against"]["passed"] else "failed",
            version=version.number,
            checksum=version.manifest.digest,
            outcome=outcome_of(result["gate"], ids) | {"refer": refer, "learnt": len(plan.learn)},
            notes=[OTHER_CAMERA] if plan.learn and is_unlike(size, earlier) else [],
        )

    def _at(self, step: str) -> None:
        self.step = STEPS.index(step)

    def _check_files(self, plan: Plan) -> None:
        if not plan.size:
            raise BicrclError("Nothing could be taught: reference images are kept for the check.")
        if changed := [case.path for case in plan.learn if not self.inbox.is_unchanged(case.id)]:
            raise BicrclError(f"{changed[0]} has just been changed or removed. Teach again.")

    def _images(self, plan: Plan) -> ImageSet | None:
        if not plan.learn:
            return None
        samples = [case.sample() for case in plan.learn]
        groups = [case.patient or case.path for case in plan.learn]
        several = len({case.patient for case in plan.learn} - {None}) > 1
        labels = [str(case.label) for case in plan.learn]
        return ImageSet(samples, labels, groups=groups if several else None)

    def _lacking(self, reference: ImageSet, ledger: Ledger) -> list[str]:
        """The classes that must have reference images, and have none.

        A class that came after the page's first label may have none yet. The user accepts that
        before each version goes live, which stands for --allow-missing.
        """
        early = (task for task in ledger.tasks if not ledger.came_after(task.tag, 1))
        lacking = [x for task in early for x in task.new_classes if x not in reference.classes]
        return [] if self.settings.teaching.allow_missing else lacking
