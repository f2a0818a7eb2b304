"""Teach: bring the live version into line with the labels, by an update that stays staged.

A lesson always starts from the live version, and asks that run's ledger what it holds. So a lesson
that failed, was cut short or was rolled back leaves nothing to repair: its labels are due again.
"""

import contextlib
import threading
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet, known_images
from bicrcl.data.options import at_scale
from bicrcl.data.receipts import ANY_LABEL
from bicrcl.data.scanning import read_whole
from bicrcl.errors import BicrclError
from bicrcl.evaluation.scoring import under_current_names
from bicrcl.history.holdings import RETIRED, Holdings, StoredRun
from bicrcl.history.labels import follow, label_changes
from bicrcl.history.records import image_counts
from bicrcl.run.scenario import is_unlike
from bicrcl.utils.formatting import now
from bicrcl.utils.progress import log
from bicrcl_export.service.review.inbox import Inbox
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


class Plan(NamedTuple):
    """How the labels differ from what a run holds."""

    learn: list[Case]
    corrected: list[Case]  # those of them that it holds under another label
    withdrawn: list[Case]
    missing: list[Case]  # labelled, but their files have gone or changed
    reference: list[Case]  # labelled, but kept for the gate

    @property
    def size(self) -> int:
        return len(self.learn) + len(self.withdrawn)

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(str(case.label) for case in self.learn).most_common())


class Teacher:
    def __init__(self, settings: Settings, store: Store, inbox: Inbox, versions: Versions) -> None:
        self.settings, self.store, self.inbox, self.versions = settings, store, inbox, versions
        self.step: int | None = None  # in `STEPS`, while it teaches
        self._thread: threading.Thread | None = None

    def prepare(self) -> None:
        """Refuse now what would stop every lesson, and clear up after one that was cut short."""
        settings, versions = self.settings, self.versions
        self.live_run()
        reference = self._reference_images()
        known_images(reference, self.inbox.view.model.classes, settings.reference)
        if lacking := self._lacking(reference):
            raise BicrclError(
                f"{settings.reference}: has no image of {', '.join(lacking)}, so no new version "
                "could pass the gate; add some, or pass --allow-missing"
            )
        with versions.changing():
            for lesson in self.store.lessons():
                if lesson.state == "working":
                    self.store.save(lesson, state="stopped", error=INTERRUPTED)
            versions.tidy()

    def live_run(self) -> Holdings:
        """Commands may have made it, and what they corrected is taken over first."""
        self._adopt_corrections(run := self.versions.space.live_run())
        return run.holdings

    def scan_reference(self) -> ImageSet:
        images = read_whole(self._reference_images())
        self.inbox.reference = frozenset(Case.of(sample, None).id for sample in images.samples)
        return images

    def plan(self, run: Holdings, only_withdrawals: bool = False) -> Plan:
        plan = Plan([], [], self.versions.withdrawn_in(run), [], [])
        for case in () if only_withdrawals else self.store.cases.values():
            if case.label is None or (held := run.label(case.sample())) == case.label:
                continue
            if case.id in self.inbox.reference:
                plan.reference.append(case)
            elif found := self.inbox.present(case.id):
                plan.learn.append(found)
                plan.corrected.extend([found] * bool(held))
            else:
                plan.missing.append(case)
        return plan

    def start(self, refer: list[str], only_withdrawals: bool = False) -> None:
        """`refer` has the new classes that count as positive, where the bundle has a threshold."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.versions.changing())
            if not self.plan(self.live_run(), only_withdrawals).size:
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
        lacking = self._lacking(self.scan_reference())
        plan = self.plan(self.live_run(), only_withdrawals)
        self._check_files(plan)
        lesson = self.store.save(
            lesson,
            learnt=plan.counts,
            new_classes=[name for name in plan.counts if name not in live.manifest.classes],
            corrected=len(plan.corrected),
            withdrawn=len(plan.withdrawn),
        )
        options = settings.for_update()
        options |= {"allow_missing": not lacking, "stage": True}
        options["restore_withdrawn"] = True  # the page keeps those out itself, until it is asked
        if going := [case.sample(settings.frame) for case in plan.corrected + plan.withdrawn]:
            options["forget"] = ImageSet(going, [ANY_LABEL] * len(going))
        if (old := live.manifest.screening) and lesson.new_classes:
            options["positive"] = [*old.positive, *(x for x in refer if x in lesson.new_classes)]
        try:
            result = update(settings.bundle, self._images(plan), progress=self._at, **options)
        except Refused as refusal:
            result = refusal.result
        new, run = live.sibling(result["version"]), StoredRun(Path(result["run"]))
        if plan.learn:
            lesson.task = run.tasks[-1].id
            self.store.note_taught(lesson.task, plan.learn)
            *earlier, size = (task.image_size for task in run.tasks)
            lesson.notes = [OTHER_CAMERA] * is_unlike(size, earlier)
        self.store.save(
            lesson,
            state="passed" if result["gate"]["against"]["passed"] else "failed",
            version=new.number,
            checksum=new.manifest.digest,
            outcome=outcome_of(result["gate"]),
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
        samples = [case.sample(self.settings.frame) for case in plan.learn]
        groups = [case.patient or case.id for case in plan.learn]
        several = len({case.patient for case in plan.learn} - {None}) > 1
        labels = [str(case.label) for case in plan.learn]
        return ImageSet(samples, labels, groups=groups if several else None)

    def _reference_images(self) -> ImageSet:
        model, settings = self.inbox.view.model, self.settings
        dataset = read_dataset(settings.reference, **at_scale(settings.reading, model.tile_microns))
        return under_current_names(dataset.part("test"), model)

    def _lacking(self, reference: ImageSet) -> list[str]:
        """The classes that must have reference images, and have none.

        A class that was named on the page may have none yet. The user accepts that before it goes
        live, which stands for --allow-missing.
        """
        named = {name for lesson in self.store.lessons() for name in lesson.new_classes}
        live = self.versions.live.manifest
        renamed = (follow(name, label_changes(live.tasks)) for name in named)
        excused = {*named, *renamed, *reference.classes}
        return [] if self.settings.allow_missing else [x for x in live.classes if x not in excused]

    def _adopt_corrections(self, run: StoredRun) -> None:
        """Commands may have changed what the page taught. It must not teach that back."""
        if self.store.was_given(run.checksum):
            return
        cases, labels, forgotten = self.store.cases, dict[str, str | None](), []
        classes, steps = image_counts(run.tasks), label_changes(run.tasks)
        for case in cases.values():
            if case.label and case.label not in classes:
                labels[case.id] = follow(case.label, steps) or case.label
        taught = dict(pair for task in run.tasks for pair in self.store.taught(task.id).items())
        for case in cases.values():
            if case.label and case.label == taught.get(case.id):
                if (held := run.holdings.label(case.sample())) is None:
                    forgotten.append(case)
                else:
                    labels[case.id] = None if held == RETIRED else held
        self.store.reset({name: new for name, new in labels.items() if new != cases[name].label})
        self.store.withdraw(forgotten)
        self.store.note_given(run.checksum)
