"""What one call is to learn: its tasks, its images read once, and its risks named."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.data.checks.class_folders import check_lone_class
from bicrcl.data.checks.labels import check_meaning
from bicrcl.data.checks.repeats import warn_of_copies, without_clashes
from bicrcl.data.datasets import read_dataset
from bicrcl.data.frames import without_blank_frames
from bicrcl.data.holdout import by_patient, hold_out
from bicrcl.data.imageset import ImageSet, known_images
from bicrcl.data.options import Data
from bicrcl.data.scanning import scan_images
from bicrcl.errors import BicrclError, listing, suggestion
from bicrcl.history.labels import Changes, follow, label_changes
from bicrcl.history.records import TaskRecord, image_counts
from bicrcl.run.options import DataOptions, absolute
from bicrcl.utils.names import check_names, composed
from bicrcl.utils.progress import log
from bicrcl.utils.storage import check_output_file

HOLDOUT = 0.2
FEW_IMAGES = 10
UNLIKE = 1.5  # times the earlier width or height


@dataclass(frozen=True)
class Scenario:
    tasks: list[list[str]]
    train: ImageSet
    test: ImageSet  # may be empty
    offered: ImageSet  # the training images, with those that count no second time
    receipts: Path | None
    test_trunks: dict[Any, Any] = field(default_factory=dict)  # kept from task to task


class ScenarioBuilder:
    """It lists the images when it is made, so that mistakes show early. `build` reads them."""

    def __init__(
        self, data: Data, options: DataOptions, seed: int, findings: list[str] | None = None
    ) -> None:
        """`findings` are those that the model knows already, or None for single labels."""
        reading: dict[str, Any] = options.reading() | {"group_by": options.group_by}
        reading |= {"multi_label": findings is not None, "known_findings": findings or ()}
        reading["skip_unreadable"] = bool(options.skip_unreadable)
        dataset = read_dataset(data, **reading)
        test = options.test
        reading |= {"argument": "test", "for_scoring": True}
        other = dataset if test is None else read_dataset(test, **reading)
        self.name, self.test_name, self.options, self.seed = dataset.path, other.path, options, seed
        self.in_folders = absolute(data) is not None and dataset.path.is_dir()
        self.comes_grouped = isinstance(data, ImageSet) and data.groups is not None
        self.dataset, self.train = dataset, dataset.part("train")
        log.info("%s", dataset.describe())
        if test is not None:
            log.info("%s", other.describe())
        elif not (options.holdout or (options.group_by and options.holdout is None)):
            dataset.check_undivided()
        self.test = dataset.parts.get("test") if options.test is None else other.part("test")
        self.holdout = holdout = options.holdout
        if holdout and self.test is not None:
            raise BicrclError(f"{other.path}: already gives test images, so leave out --holdout")
        if options.group_by is not None and self.test is None:
            self.holdout = HOLDOUT if holdout is None else holdout
        if options.receipts is not None:
            check_output_file(Path(options.receipts), ".csv")
        division = options.tasks, options.task_sizes, options.class_order
        self.tasks = plan_tasks(self.train.classes, seed, *division)

    def build(
        self, earlier: list[TaskRecord], unlearnt: Callable[[ImageSet], ImageSet]
    ) -> Scenario:
        """`earlier` is what the model had learnt before this call. `unlearnt` drops its images."""
        known = list(image_counts(earlier))
        classes = list(dict.fromkeys([*known, *self.train.classes]))
        self._check_labels(known)
        if self.train.multi_label:
            self._check_former_names(known, label_changes(earlier))
        scored = ImageSet([], [])
        if self.test is not None:
            scored = known_images(self.test, classes, self.test_name)
        train, test = scan_images([self.train, scored], bool(self.options.skip_unreadable))
        if self.options.frame == "all":
            train, test = without_blank_frames(train), without_blank_frames(test)
        if lost := sorted({*self.train.classes} - {*train.classes}):
            raise BicrclError(f"{self.name}: no image of {', '.join(lost)} can be read")
        train, test = without_clashes(train, self.name), without_clashes(test, self.test_name)
        warn_of_copies(train, test)
        if self.options.group_by is None and not self.comes_grouped:
            train, test = by_patient([train, test])
        offered, test = self._settle_test(train, test)
        train = _with_a_part_to_calibrate(unlearnt(offered))
        left = set(train.classes)
        tasks = [names for task in self.tasks if (names := [c for c in task if c in left])]
        if test and (lacking := ", ".join(sorted(set(classes) - set(test.counts)))):
            log.warning("%s: no test image, and so no score, for %s", self.test_name, lacking)
        if not test and self.holdout is None:
            log.info("There are no test images. To score on some of these, pass --holdout 0.2")
        warn_of_oddities(train, tasks, earlier)
        log.info("Known classes: %s", ", ".join(known) or "none")
        for number, names in enumerate(tasks, len(earlier) + 1):
            new = ", ".join(name for name in names if name not in known) or "none"
            again = ", ".join(name for name in names if name in known)
            more = f" Known: {again}." if again else ""
            log.info("Task %d, %d images. New: %s.%s", number, len(train.of(names)), new, more)
        receipts = None if self.options.receipts is None else Path(self.options.receipts)
        return Scenario(tasks, train, test, offered, receipts)

    def _check_labels(self, known: list[str]) -> None:
        labels, where = self.train.classes, f"{self.name}, with the classes already learnt"
        self.dataset.check_numbering(known)
        stated = self.dataset.reading.class_level is not None
        if self.train.multi_label:
            check_names(labels, where, known)
            return
        if self.in_folders and not (stated or self.train.samples[0].slide):
            check_lone_class(self.train, known)
        if self.dataset.reading.literal_labels:
            check_names(labels, where, [*known, *labels])
            return
        if known:
            check_names(labels, where, known)
            check_meaning(labels, where, [*known, *self.dataset.reading.kept_classes])
        if len({*known, *labels}) == 1:
            log.warning("%s: %r is the only class, so no answer can be wrong", self.name, *labels)

    def _check_former_names(self, known: list[str], changes: list[Changes]) -> None:
        """A table keeps its columns from week to week, so an old name would come back unnoticed."""
        new = {*self.train.classes} - {*known, *self.dataset.reading.kept_classes}
        former = {name: follow(name, changes) for name in sorted(new)}
        lines = [
            f"{name} is now called {now}" if now else f"{name} was retired"
            for name, now in former.items()
            if now != name
        ]
        if lines:
            raise BicrclError(
                f"{self.name}: has findings by names that the model has given up. Rename them in "
                "the table, leave one out with --unlabelled NAME, or learn it as a new finding "
                f"with --keep-class NAME:{listing(lines)}"
            )

    def _settle_test(self, train: ImageSet, test: ImageSet) -> tuple[ImageSet, ImageSet]:
        ours, theirs = train.groups or [], test.groups or []
        if self.holdout:
            train, test = hold_out(train, self.holdout, self.seed, train.keys, ours)
            log.info("Holding out %d images to score on", len(test))
        elif shared := len(set(ours) & set(theirs)):
            log.warning(
                "%d groups have both training and test images, which flatters the scores", shared
            )
        return train, test


def _with_a_part_to_calibrate(train: ImageSet) -> ImageSet:
    """If each class lies on one slide, no slide can be spared, and nothing would get flagged."""
    pairs = set(zip(train.labels, train.groups or [], strict=False))
    if not (train and train.samples[0].slide) or len(pairs) > len(train.classes):
        return train
    log.warning(
        "each class lies on a single slide or patient, so the model is calibrated on tiles of "
        "those; expect it to find many tiles of other slides unfamiliar"
    )
    return replace(train, groups=None)


def warn_of_oddities(train: ImageSet, plan: list[list[str]], earlier: list[TaskRecord]) -> None:
    """Rare classes, and tasks that look unlike the earlier ones."""
    counts = Counter(image_counts(earlier)) + train.counts
    if few := [f"{name} ({counts[name]})" for name in train.classes if counts[name] < FEW_IMAGES]:
        log.warning(
            "under %d training images, so expect a low recall: %s", FEW_IMAGES, ", ".join(few)
        )
        if earlier:
            log.warning("someone with this run and the one before can nearly recover so few images")
    sizes = [task.image_size for task in earlier]
    for classes in plan:
        size = train.of(classes).typical_size
        if is_unlike(size, sizes):
            log.warning(
                "the images of %s are typically %d x %d, unlike the earlier tasks' %d x %d; "
                "the model may learn the camera in place of the disease",
                ", ".join(classes),
                *size,
                *sizes[-1],
            )
        sizes.append(size)


def is_unlike(size: list[int], earlier: list[list[int]]) -> bool:
    """Whether a task's images have another size than those of every earlier task."""
    ratios = (np.abs(np.log(np.divide(size, other))).max() for other in earlier)
    return bool(min(ratios, default=0) > np.log(UNLIKE))


def plan_tasks(
    classes: Sequence[str],
    seed: int,
    tasks: int | None = None,
    task_sizes: Sequence[int] | None = None,
    class_order: Sequence[str | int] | None = None,
) -> list[list[str]]:
    """Each task's classes. Tasks are as equal as possible, the larger first.

    With no `class_order` they are dealt to the tasks at random, and keep their order within each.
    """
    if class_order is None:
        order = [classes[i] for i in np.random.RandomState(seed).permutation(len(classes))]
    else:
        order = [composed(str(name)) for name in class_order]
        _check_order(order, classes)
    if task_sizes is None:
        tasks = 1 if tasks is None else tasks
        if not 1 <= tasks <= len(order):
            raise BicrclError(f"--tasks must be from 1 to the {len(order)} classes, not {tasks}")
        task_sizes = [len(part) for part in np.array_split(order, tasks)]
    elif tasks not in (None, len(task_sizes)):
        raise BicrclError(f"--tasks is {tasks}, but --task-sizes names {len(task_sizes)} tasks")
    elif sum(task_sizes) != len(order) or min(task_sizes) < 1:
        raise BicrclError(
            f"--task-sizes must be positive and add up to the {len(order)} classes; "
            f"found {list(task_sizes)}"
        )
    ends = np.cumsum(task_sizes)
    plan = [order[end - size : end] for size, end in zip(task_sizes, ends, strict=True)]
    return plan if class_order is not None else [[c for c in classes if c in own] for own in plan]


def _check_order(order: Sequence[str], classes: Sequence[str]) -> None:
    for name, count in Counter(order).items():
        if name not in classes:
            raise BicrclError(f"--class-order: no class {name!r}; {suggestion(name, classes)}")
        if count > 1:
            raise BicrclError(f"--class-order names {name!r} more than once")
    if missing := [name for name in classes if name not in order]:
        raise BicrclError(f"--class-order leaves out {', '.join(missing)}")
