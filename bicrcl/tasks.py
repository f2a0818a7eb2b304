"""What one call of `learn` is to do: its images, and how their classes divide into tasks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bicrcl.datasets import ImageSet, read_dataset
from bicrcl.errors import BicrclError, suggestion
from bicrcl.storage import PathLike


@dataclass(frozen=True)
class Lesson:
    tasks: list[list[str]]
    train: ImageSet
    test: ImageSet | None
    test_name: str


def read_lesson(
    data: PathLike,
    seed: int,
    tasks: int | None = None,
    task_sizes: Sequence[int] | None = None,
    class_order: Sequence[str] | None = None,
    images: PathLike | None = None,
    test: PathLike | None = None,
) -> Lesson:
    dataset = read_dataset(data, images)
    train = dataset.part("train")
    scored = dataset.parts.get("test") if test is None else read_dataset(test, images).part("test")
    plan = plan_tasks(train.classes, seed, tasks, task_sizes, class_order)
    return Lesson(plan, train, scored, str(test or data))


def plan_tasks(
    classes: Sequence[str],
    seed: int,
    tasks: int | None = None,
    task_sizes: Sequence[int] | None = None,
    class_order: Sequence[str] | None = None,
) -> list[list[str]]:
    """Each task's classes. Tasks are as equal as possible, the larger first."""
    if class_order is None:
        order = [classes[i] for i in np.random.RandomState(seed).permutation(len(classes))]
    else:
        order = [str(name) for name in class_order]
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
    return [order[end - size : end] for size, end in zip(task_sizes, ends, strict=True)]


def _check_order(order: Sequence[str], classes: Sequence[str]) -> None:
    for name, count in Counter(order).items():
        if name not in classes:
            raise BicrclError(f"--class-order: no class {name!r}; {suggestion(name, classes)}")
        if count > 1:
            raise BicrclError(f"--class-order names {name!r} more than once")
    if missing := [name for name in classes if name not in order]:
        raise BicrclError(f"--class-order leaves out {', '.join(missing)}")
