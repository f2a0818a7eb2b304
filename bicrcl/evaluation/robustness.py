"""A model's score under a fixed set of changes to the files, none of which changes a diagnosis."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bicrcl.data.changes import is_colour
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import decode_ahead
from bicrcl.data.views import Change
from bicrcl.decisions.scores import Scores
from bicrcl.images import Decoding
from bicrcl.metrics.classification import (
    accuracy,
    aurocs,
    balanced_accuracy,
    confusion_matrix,
    mean_of,
)

# No model learns from JPEG 2000 or from sharpening, so those show whether it generalises.
CHANGES = {
    "JPEG 90": Change("jpeg", (90,)),
    "JPEG 90, off the grid": Change("jpeg", (90, 3, 5)),
    "JPEG 75": Change("jpeg", (75,)),
    "JPEG 75, off the grid": Change("jpeg", (75, 3, 5)),
    "JPEG 2000, 10 to 1": Change("jpeg_2000", (10,)),
    "half the resolution": Change("shrunk", (0.5,)),
    "sharpening": Change("sharpened", (1.5, 80)),
    "10% brighter": Change("exposed", (1, 1.1, 1.1, 1.1)),
    "gamma 1.25": Change("exposed", (1.25, 1, 1, 1)),
    "a warm tint": Change("exposed", (1, 1.04, 1, 0.94)),
    "another stain": Change("stained", (1.15, -0.05, 0, 0.05, 0.85, 0.05, -0.05, 0.05, 1.1)),
}
LEAST, ONE_IN, MOST = 8, 20, 256  # images, for a run's own report


def robustness(
    images: ImageSet, classes: list[str], score: Callable[[ImageSet, str], Scores]
) -> dict[str, Any]:
    """`images` can be read, and are of these classes.

    A loss is in points of balanced accuracy, or with several findings of 100 times the mean AUROC.
    """
    truth, clean = images.targets(classes), score(images, "clean")
    judged, scale = ("mean_auroc", 100) if images.multi_label else ("balanced_accuracy", 1)

    def figures(scores: Scores) -> dict[str, Any]:
        if images.multi_label:
            return {"mean_auroc": mean_of(aurocs(scores.probabilities, truth))}
        confusion = confusion_matrix(truth, scores.decisions.label, len(classes))
        return {"accuracy": accuracy(confusion), "balanced_accuracy": balanced_accuracy(confusion)}

    before, rows = figures(clean), {}
    for name, change in CHANGES.items():
        if change.kind != "stained" or _any_colour(images):
            samples = [replace(sample, view=(change,)) for sample in images.samples]
            row = rows[name] = figures(scores := score(replace(images, samples=samples), name))
            row["loss"] = None if row[judged] is None else scale * (before[judged] - row[judged])
            row["same_labels"] = 100 * float((scores.answered == clean.answered).all(1).mean())
    mean_loss = mean_of(row["loss"] for row in rows.values())
    return {"images": len(images), "clean": before, "changes": rows, "mean_loss": mean_loss}


def sampled_robustness(model: Any, test: ImageSet, learnt: int) -> dict[str, Any]:
    """Of a run that has just `learnt` so many images, on as many as add a fraction to its time."""
    count = min(max((learnt + len(test)) // ONE_IN, LEAST), MOST)
    images = test.reshuffled(np.random.RandomState(0)).evenly(count)

    def score(changed: ImageSet, name: str) -> Scores:
        return Scores.join(model.score_all(changed.samples, name))

    return robustness(images, model.classes, score)


def _any_colour(images: ImageSet) -> bool:
    thumbnails = decode_ahead(images.samples, 8, 8, Decoding(least_side=64))
    return any(isinstance(pixels, np.ndarray) and is_colour(pixels) for pixels in thumbnails)
