"""What one call of `learn` is to do: its images, and how their classes divide into tasks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.datasets import ImageSet, Source, read_dataset
from bicrcl.errors import BicrclError, suggestion
from bicrcl.names import composed
from bicrcl.storage import PathLike

HOLDOUT = 0.2


@dataclass(frozen=True)
class Lesson:
    name: str
    tasks: list[list[str]]
    train: ImageSet
    test: ImageSet | None
    test_name: str
    groups: dict[Source, str]
    holdout: float | None
    seed: int
    options: "LessonOptions"


@dataclass(frozen=True)
class LessonOptions:
    """The options of `bicrcl-train` that are about one call's data, not about the model."""

    tasks: int | None = None
    task_sizes: Sequence[int] | None = None
    class_order: Sequence[str] | None = None
    images: PathLike | None = None
    test: PathLike | None = None
    image_column: str | None = None
    label_column: str | None = None
    frame: int | None = None
    holdout: float | None = None
    group_by: str | None = None
    skip_unreadable: bool = False

    def read(self, data: PathLike, seed: int) -> Lesson:
        """No pixel is read yet."""
        read = partial(
            read_dataset,
            images=self.images,
            image_column=self.image_column,
            label_column=self.label_column,
            group_by=self.group_by,
            frame=self.frame,
        )
        dataset = read(data)
        other = dataset if self.test is None else read(self.test)
        train = dataset.part("train")
        test = dataset.parts.get("test") if self.test is None else other.part("test")
        holdout = self.holdout
        if holdout is not None and not 0 < holdout < 1:
            raise BicrclError(f"--holdout is a share between 0 and 1, such as 0.2, not {holdout}")
        if holdout and test is not None:
            raise BicrclError(f"{other.path}: already gives test images, so leave out --holdout")
        if self.group_by is not None and test is None:
            holdout = holdout or HOLDOUT
        plan = plan_tasks(train.classes, seed, self.tasks, self.task_sizes, self.class_order)
        return Lesson(
            name=str(data),
            tasks=plan,
            train=train,
            test=test,
            test_name=str(other.path),
            groups=dataset.groups | other.groups,
            holdout=holdout,
            seed=seed,
            options=self,
        )

    def as_json(self) -> dict[str, Any]:
        paths = {"images": self.images, "test": self.test}
        absolute = {key: path and str(Path(path).absolute()) for key, path in paths.items()}
        return {key: np.array(v).tolist() for key, v in (vars(self) | absolute).items()}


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
    return [order[end - size : end] for size, end in zip(task_sizes, ends, strict=True)]


def _check_order(order: Sequence[str], classes: Sequence[str]) -> None:
    for name, count in Counter(order).items():
        if name not in classes:
            raise BicrclError(f"--class-order: no class {name!r}; {suggestion(name, classes)}")
        if count > 1:
            raise BicrclError(f"--class-order names {name!r} more than once")
    if missing := [name for name in classes if name not in order]:
        raise BicrclError(f"--class-order leaves out {', '.join(missing)}")
