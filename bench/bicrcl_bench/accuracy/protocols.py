"""The images and tasks of a study: the paper's five sets, or any other data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.data.datasets import read_dataset
from bicrcl.data.holdout import split_by_name
from bicrcl.data.imageset import ImageSet, known_images
from bicrcl.data.sample import Sample
from bicrcl.errors import BicrclError, suggestion
from bicrcl.images import decode
from bicrcl.run.scenario import plan_tasks
from bicrcl.utils.progress import log
from bicrcl_bench.accuracy.options import StudyOptions

Planner = Callable[[int], list[list[str]]]


@dataclass(frozen=True)
class Protocol:
    task_sizes: tuple[int, ...]
    images: tuple[int, int] | None = None  # for training and for testing, from Table I
    replay_images: int = 2000


PROTOCOLS = {
    "colon": Protocol((3, 2, 2, 2), (70_000, 30_000)),
    "blood": Protocol((2, 2, 2, 2), (11_965, 5_127)),
    "skin8": Protocol((2, 2, 2, 2), (3_555, 705), 400),
    "medmnist-sub": Protocol((10, 10, 10, 6), (302_002, 75_659)),
    "covid": Protocol((2, 2, 2, 2, 2, 1), (3_939, 1_072), 400),
    "mixed-28": Protocol((10, 6, 5, 5)),  # like MedMNIST-Sub, but not the paper's
}
MIXED = ("blood", "dermoscopy", "cytology", "x-ray")
MEDMNIST_SUB = ("bloodmnist", "organamnist", "pathmnist", "tissuemnist")


@dataclass(frozen=True)
class Split:
    train: ImageSet
    test: ImageSet
    val: ImageSet | None = None

    @classmethod
    def to_validate(cls, train: ImageSet, val: ImageSet | None) -> "Split":
        """Score on the validation images, or else on a fifth of the training images."""
        val = val and val.of(train.classes)
        return cls(train, val) if val else cls(*split_by_name(train, 0.2))

    def drawn(self, seed: int, train: int | None, test: int | None) -> "Split":
        """At most so many images per class. Training images vary with the seed; test images not."""
        if train is not None:
            shuffled = self.train.shuffled(np.random.RandomState(seed))
            self = replace(self, train=shuffled.per_class(train))
        if test is not None:
            self = replace(self, test=self.test.shuffled(np.random.RandomState(0)).per_class(test))
        return self


@dataclass(eq=False)
class Shrunk:
    """An image file, at MedMNIST's size."""

    path: Path
    name: str = "shrunk"

    def read(self, index: int) -> np.ndarray:
        return decode(self.path, 28)


def shrunk(split: Split) -> Split:
    def part(images: ImageSet) -> ImageSet:
        return ImageSet([Sample(Shrunk(Path(str(s))), 0) for s in images.samples], images.labels)

    return Split(part(split.train), part(split.test), part(split.val) if split.val else None)


def read_split(data: Path, test: Path | None = None, **reading: Any) -> Split:
    dataset = read_dataset(data, **reading)
    train = dataset.part("train")
    scored = (
        dataset.parts.get("test") if test is None else read_dataset(test, **reading).part("test")
    )
    if scored is None:
        log.info("%s: has no test part, so 30%% of each class is held out", data)
        train, scored = split_by_name(train, 0.3)
    return Split(train, known_images(scored, train.classes, test or data), dataset.parts.get("val"))


def join(splits: dict[str, Split]) -> Split:
    """Several data sets as one. A class's name starts with its set's."""

    def part(name: str) -> ImageSet:
        whole = ImageSet([], [])
        for prefix, split in splits.items():
            images = getattr(split, name)
            whole += ImageSet(images.samples, [f"{prefix}/{label}" for label in images.labels])
        return whole

    val = part("val") if all(split.val for split in splits.values()) else None
    return Split(part("train"), part("test"), val)


def read_protocol(name: str, data: Path, test: Path | None, **reading: Any) -> Split:
    if name not in PROTOCOLS:
        raise BicrclError(f"unknown protocol {name!r}; {suggestion(name, PROTOCOLS)}")
    if name == "medmnist-sub":
        split = join({part: read_split(data / f"{part}.npz") for part in MEDMNIST_SUB})
    elif name == "mixed-28":
        split = shrunk(join({part: read_split(data / part, **reading) for part in MIXED}))
    else:
        split = read_split(data, test, **reading)
    protocol, classes = PROTOCOLS[name], len(split.train.classes)
    if classes != (wanted := sum(protocol.task_sizes)):
        raise BicrclError(f"{data}: has {classes} classes, but {name} has {wanted}")
    found = len(split.train), len(split.test)
    if protocol.images not in (None, found):
        sizes = "{} training and {} test images; the paper has {} and {}"
        log.warning("%s: %s", data, sizes.format(*found, *protocol.images or ()))
    return split


def read_study_data(data: Sequence[Path], asked: StudyOptions) -> tuple[Split, Planner]:
    """The images, and the tasks for a seed. Several data sets make one task each, in turn."""
    protocol, tasks, reading = asked.protocol, asked.tasks, asked.reading()
    sizes: Sequence[int] | None = asked.task_sizes
    if len(data) > 1:
        if protocol or asked.test or tasks or sizes:
            raise BicrclError("several DATA take no --protocol, --test, --tasks or --task-sizes")
        named = {f"{number}-{path.resolve().stem}": path for number, path in enumerate(data, 1)}
        splits = {name: read_split(path, **reading) for name, path in named.items()}
        plan = [[f"{name}/{c}" for c in split.train.classes] for name, split in splits.items()]
        return join(splits), lambda seed: plan
    if protocol:
        split = read_protocol(protocol, data[0], asked.test, **reading)
        sizes = sizes if tasks or sizes else PROTOCOLS[protocol].task_sizes
    else:
        split = read_split(data[0], asked.test, **reading)
        tasks = tasks if tasks or sizes else min(4, len(split.train.classes))
    return split, lambda seed: plan_tasks(split.train.classes, seed, tasks, sizes)
