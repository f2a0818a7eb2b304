"""A run's accuracy in percent, or its findings' AUROC, from task to task, on one test set."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from bicrcl.data.imageset import ImageSet
from bicrcl.history.labels import follow, label_changes
from bicrcl.history.records import TaskRecord, image_counts
from bicrcl.metrics.classification import accuracy, balanced_accuracy, mean_of
from bicrcl.utils.progress import log

FULL_ROWS = 100  # of the accuracy matrix, beside the last; more would grow as the square


def record_scores(tasks: Sequence[TaskRecord], confusion: np.ndarray) -> None:
    """Give the last task its scores. Classes are indexed in the order they were learnt."""
    ends = np.cumsum([len(task.new_classes) for task in tasks])
    last = tasks[-1]
    last.test_images = int(confusion.sum())
    last.accuracy, last.balanced_accuracy = accuracy(confusion), balanced_accuracy(confusion)
    last.accuracy_by_task = [
        accuracy(confusion, slice(end - len(task.new_classes), end))
        for task, end in zip(tasks, ends, strict=True)
    ]
    for dropped in tasks[FULL_ROWS:-1]:
        for task, score in zip(tasks, dropped.accuracy_by_task, strict=False):
            task.best_accuracy = _best([task.best_accuracy, score])
        dropped.accuracy_by_task = []


def clear_scores(tasks: Sequence[TaskRecord], keep_last: bool) -> None:
    for task in tasks:
        task.best_accuracy = None
    for task in tasks[:-1] if keep_last else tasks:
        task.test_images, task.test_fingerprint, task.accuracy_by_task = 0, "", []
        task.accuracy, task.balanced_accuracy, task.aurocs = None, None, {}


def summarise(tasks: Sequence[TaskRecord]) -> dict[str, Any]:
    """The content of `metrics.json`.

    Row t of the matrix holds, after task t, the accuracy on each task's classes so far.
    Forgetting is the mean fall from a task's best earlier accuracy to its last.
    """
    if any(task.aurocs for task in tasks):
        return _summarise_findings(tasks)
    matrix = [
        task.accuracy_by_task or [None] * (t if t <= FULL_ROWS or t == len(tasks) else 0)
        for t, task in enumerate(tasks, 1)
    ]
    falls = []
    for column, last in enumerate(matrix[-1][:-1]):
        earlier = [row[column] for row in matrix[column:-1] if row]
        best = _best([tasks[column].best_accuracy, *earlier])
        if best is not None and last is not None:
            falls.append(best - last)
    scores = [task.accuracy for task in tasks]
    return {
        "acc_last": scores[-1],
        "acc_avg": None if None in scores else mean_of(scores),
        "accuracy_matrix": matrix,
        "forgetting": mean_of(falls),
        "tasks": [asdict(task) for task in tasks],
    }


def _summarise_findings(tasks: Sequence[TaskRecord]) -> dict[str, Any]:
    """The matrix has each finding's AUROC after each task, under the name that it has now."""
    matrix: dict[str, list[float | None]] = {name: [] for name in image_counts(tasks)}
    for at, task in enumerate(tasks):
        steps = label_changes(tasks[at:])
        names = [follow(name, steps) for name in task.aurocs]
        areas = dict(zip(names, task.aurocs.values(), strict=True))
        for name, row in matrix.items():  # the parts of a combined finding say nothing of it
            row.append(areas[name] if names.count(name) == 1 else None)
    ends = [(_best(row[:-1]), row[-1]) for row in matrix.values()]
    means = [mean_of(task.aurocs.values()) for task in tasks]
    return {
        "auroc_last": means[-1],
        "auroc_avg": None if None in means else mean_of(means),
        "auroc_by_task": means,
        "auroc_matrix": matrix,
        "forgetting": mean_of(a - b for a, b in ends if a is not None and b is not None),
        "tasks": [asdict(task) for task in tasks],
    }


def _best(values: Sequence[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


Scorer = Callable[[ImageSet], dict[str, Any]]  # gives a model's `assess`


def score_last_task(tasks: list[TaskRecord], test: ImageSet, score: Scorer) -> dict[str, Any]:
    """Returns the full evaluation. `test` must hold an image of a class that is known."""
    evaluation = score(test.of(image_counts(tasks)))
    if test.multi_label:
        tasks[-1].test_images = evaluation["images"]
        tasks[-1].aurocs = {name: row["auroc"] for name, row in evaluation["per_class"].items()}
    else:
        record_scores(tasks, np.array(evaluation["confusion"]))
    tasks[-1].test_fingerprint = _fingerprint(tasks, test)
    return evaluation


def score_earlier_tasks(tasks: list[TaskRecord], test: ImageSet, score: Scorer) -> None:
    """Before a new task is scored on `test`, with the model as it is before that task.

    The models of still earlier tasks are gone, so their scores on other images can only be dropped.
    """
    scored = max((n for n, task in enumerate(tasks, 1) if task.test_images), default=0)
    same = not scored or tasks[scored - 1].test_fingerprint == _fingerprint(tasks[:scored], test)
    last, known = tasks[-1], test.of(image_counts(tasks))
    if known and not (same and last.test_images):
        unmarked, before = not last.test_fingerprint, (last.test_images, last.accuracy_by_task)
        score_last_task(tasks, test, score)
        # With no fingerprint on record, equal scores stand for the same images.
        same |= unmarked and before == (last.test_images, last.accuracy_by_task)
    if not same:
        clear_scores(tasks, keep_last=bool(known))
        log.info("The earlier tasks' scores are from other test images, and are left out")


def _fingerprint(tasks: list[TaskRecord], test: ImageSet) -> str:
    """Of the known classes' images, each with its class's index, which a renaming keeps."""
    images = test.of(classes := list(image_counts(tasks)))
    frames = [str(sample.frame if sample.is_file else None) for sample in images.samples]
    hashes = [sample.file_hash for sample in images.samples]
    rows = sorted(zip(images.targets(classes).tolist(), hashes, frames, strict=True))
    return hashlib.sha256(repr([len(classes), rows]).encode()).hexdigest()[:32]
