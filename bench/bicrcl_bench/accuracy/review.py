"""How soon does the review page's queue turn up a class that the model has never seen?"""

from typing import Any, NamedTuple

import numpy as np

import bicrcl
from bicrcl.data.imageset import ImageSet
from bicrcl.decisions.ranking import Pool
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.versions import Version
from bicrcl.utils.storage import scratch_folder
from bicrcl_export.api import export

WANTED = 10  # images of the class


class Search(NamedTuple):
    """The cases that are seen until `WANTED` of the held-back class have been, in three orders."""

    held_back: str
    images: int  # of that class, among the incoming ones
    random: float  # on average
    unfamiliar: int  # the most unfamiliar first
    queue: int


def search(train: ImageSet, incoming: ImageSet, held_back: str, settings: dict[str, Any]) -> Search:
    """A new model learns the other classes. The reviewer gives each case its true label."""
    known = train.of(set(train.labels) - {held_back})
    with scratch_folder("bicrcl-bench-") as folder:
        model = bicrcl.train(([*map(str, known.samples)], known.labels), **settings)
        export(model, folder / "bundle")
        bundle = Bundle(Version.find(folder / "bundle"))
    incoming, pool = (
        incoming.shuffled(np.random.RandomState(0)),
        Pool(bundle.classes, bundle.profile),
    )
    for scores in bundle.score_all(incoming.samples, "scoring"):
        pool.add([str(len(pool) + row) for row in range(len(scores))], scores)
    labels, images = dict(zip(pool.names, incoming.labels, strict=True)), incoming.of([held_back])
    by_flag = sorted(labels, key=lambda name: -pool.answer(name)[1])
    places = [place for place, name in enumerate(by_flag, 1) if labels[name] == held_back]
    random = WANTED * (len(incoming) + 1) / (len(images) + 1)
    return Search(
        held_back, len(images), random, places[WANTED - 1], _review(pool, labels, held_back)
    )


def _review(pool: Pool, waiting: dict[str, str], held_back: str) -> int:
    seen: list[tuple[str, str | None]] = []
    while sum(label == held_back for _, label in seen) < WANTED:
        name = str(pool.next(waiting, seen))
        seen.append((name, waiting.pop(name)))
    return len(seen)
