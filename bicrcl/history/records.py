"""What a run remembers of each task, and how that is stored."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from bicrcl.utils.formatting import tally
from bicrcl.utils.validation import validated

LARGEST_DENSE = 100  # classes. A larger confusion matrix is stored without its zeros


@dataclass(frozen=True)
class Contradiction:
    """A task's images under one label, which the model from before it took for other classes."""

    label: str
    images: int
    taken_for: dict[str, int]

    def __str__(self) -> str:
        return (
            f"the {self.images} images labelled {self.label} contradict the model that they were "
            f"taught to, which took them for {tally(self.taken_for) or 'another class'}"
        )


@dataclass
class TaskRecord:
    """What a run remembers of one task. Scores are None where there was no test image."""

    new_classes: list[str]
    images: dict[str, int]  # training images per class, known classes included
    image_size: list[int] = field(default_factory=list)  # the median width and height on disk
    # Of each class's files together. Only a task with no rows in the ledger has them.
    fingerprints: dict[str, str] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)  # one per epoch
    ridge: list[float] = field(default_factory=list)  # β of each head that was solved
    test_images: int = 0
    test_fingerprint: str = ""  # of those images together
    accuracy: float | None = None  # over the test images of all classes seen so far
    balanced_accuracy: float | None = None
    accuracy_by_task: list[float | None] = field(default_factory=list)
    best_accuracy: float | None = None  # on its classes, in the rows that a long run has dropped
    # With several findings, in place of the accuracies: each one's, under its name at the time.
    aurocs: dict[str, float | None] = field(default_factory=dict)
    evaluation: dict[str, Any] | None = None  # in full, for the newest task only
    # Each change of labels that followed the task: old names to new ones, or to None if retired.
    relabelled: list[dict[str, str | None]] = field(default_factory=list)
    grouped_images: int = 0  # with --group-by: those beyond the first of each group
    id: str = ""  # the same in every run that has this task; it sorts after its forerunners'
    tag: str = ""  # tells it from other tasks in a bundle, which must not hold the id
    # For each of its classes: [images of it, the recall on unseen ones] as more are learnt.
    curve: dict[str, list[list[float]]] = field(default_factory=dict)
    contradicted: list[Contradiction] = field(default_factory=list)
    forgotten: int = 0  # its images that have been taken out again, and that `images` leaves out
    forgotten_places: list[int] = field(default_factory=list)  # theirs, in the order of learning
    merged_runs: int = 0  # how many were joined after it
    amended: bool = False  # whether images were forgotten after it, and so after its scores
    # With several findings, `images` counts each one's positives, and this the images that came.
    added_images: int | None = None
    negatives: dict[str, int] = field(default_factory=dict)  # the images without each finding

    @property
    def size(self) -> int:
        """The images that it added, and that the run still holds."""
        return sum(self.images.values()) if self.added_images is None else self.added_images


def total_images(tasks: Sequence[TaskRecord]) -> int:
    return sum(task.size for task in tasks)


def prevalences(tasks: Sequence[TaskRecord]) -> dict[str, float]:
    """Each class's % of the images, or each finding's of those that are labelled for it."""
    counts, total = image_counts(tasks), total_images(tasks)
    if not tasks or tasks[0].added_images is None:
        return {name: 100 * count / total for name, count in counts.items()}
    negatives = sum((Counter(task.negatives) for task in tasks), Counter[str]())
    return {name: 100 * count / (count + negatives[name]) for name, count in counts.items()}


def image_counts(tasks: Sequence[TaskRecord]) -> dict[str, int]:
    """Every class in order, with its training images over all tasks."""
    counts = sum((Counter(task.images) for task in tasks), Counter[str]())
    return {name: counts[name] for task in tasks for name in task.new_classes}


def for_bundle(tasks: Sequence[TaskRecord]) -> list[TaskRecord]:
    """A run's history, without what could tie a bundle to a set of files."""
    return [replace(t, id="", fingerprints={}, test_fingerprint="", evaluation=None) for t in tasks]


def record_as_json(task: TaskRecord) -> dict[str, Any]:
    evaluation = dict(task.evaluation or {})
    if len(evaluation.get("confusion", ())) <= LARGEST_DENSE:
        return asdict(task)
    matrix = np.array(evaluation.pop("confusion"))
    cells = np.column_stack([np.argwhere(matrix), matrix[matrix != 0]])
    return asdict(replace(task, evaluation=evaluation | {"confusion_cells": cells.tolist()}))


def record_from_json(content: dict[str, Any]) -> TaskRecord:
    task = validated(TaskRecord, content)
    if (evaluation := task.evaluation) and "confusion_cells" in evaluation:
        matrix = np.zeros([len(evaluation["classes"])] * 2, int)
        for truth, label, count in evaluation.pop("confusion_cells"):
            matrix[truth, label] = count
        evaluation["confusion"] = matrix.tolist()
    return task
