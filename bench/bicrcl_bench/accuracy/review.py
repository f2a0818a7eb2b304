"""How soon does the review page's queue turn up a class that the model has never seen?"""

from pathlib import Path
from typing import Any

import numpy as np

import bicrcl
from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet
from bicrcl.decisions.ranking import Pool
from bicrcl.errors import BicrclError, suggestion
from bicrcl.utils.storage import scratch_folder
from bicrcl_bench.accuracy.options import ReviewOptions
from bicrcl_export.api import export

WANTED = 10  # images of the class
Row = dict[str, Any]


def read_for_review(data: Path, asked: ReviewOptions) -> tuple[ImageSet, ImageSet, list[str]]:
    """The training images, the test images, and the classes to hold back in turn."""
    dataset = read_dataset(data, **asked.reading())
    if asked.test is None and "test" not in dataset.parts:
        raise BicrclError(f"{data}: has no test part; name one with --test DATA")
    train = dataset.part("train")
    test = (read_dataset(asked.test, **asked.reading()) if asked.test else dataset).part("test")
    if not all(sample.is_file for sample in (train + test).samples):
        raise BicrclError(f"{data}: the review page needs each image as a file of its own")
    common = [name for name in train.classes if test.labels.count(name) >= WANTED]
    if not common or len(train.classes) < 3:
        raise BicrclError(f"{data}: needs three classes, and {WANTED} test images of one of them")
    for name in asked.held_back:
        if name not in common:
            hint = suggestion(name, common)
            raise BicrclError(f"--held-back: {name!r} has no {WANTED} test images; {hint}")
    return train, test, asked.held_back or common


def search(train: ImageSet, incoming: ImageSet, held_back: str, settings: Row) -> Row:
    """The cases that are seen until `WANTED` of the held-back class have been, in three orders.

    A new model learns the other classes. The reviewer gives each case its true label.
    """
    known = train.of(set(train.labels) - {held_back})
    with scratch_folder("bicrcl-bench-") as folder:
        model = bicrcl.train(([*map(str, known.samples)], known.labels), **settings)
        export(model, folder / "bundle")
        bundle: Any = bicrcl.load(folder / "bundle")
    incoming = incoming.shuffled(np.random.RandomState(0))
    pool = Pool(bundle.classes, bundle.profile)
    for scores in bundle.score_all(incoming.samples, "scoring"):
        pool.add([str(len(pool) + row) for row in range(len(scores))], scores)
    labels, images = dict(zip(pool.names, incoming.labels, strict=True)), incoming.of([held_back])
    by_flag = sorted(labels, key=lambda name: -pool.answer(name)[1])
    places = [place for place, name in enumerate(by_flag, 1) if labels[name] == held_back]
    return {
        "held_back": held_back,
        "images": len(images),
        "random": WANTED * (len(incoming) + 1) / (len(images) + 1),  # on average
        "unfamiliar": places[WANTED - 1],  # the most unfamiliar first
        "queue": _review(pool, labels, held_back),
    }


def _review(pool: Pool, waiting: dict[str, str], held_back: str) -> int:
    seen: list[tuple[str, str | None]] = []
    while sum(label == held_back for _, label in seen) < WANTED:
        name = str(pool.next(waiting, seen))
        seen.append((name, waiting.pop(name)))
    return len(seen)
