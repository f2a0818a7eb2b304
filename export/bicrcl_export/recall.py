"""What a faster bundle costs in accuracy on real images, class by class."""

from typing import Any

import numpy as np

from bicrcl.bundle import Bundle
from bicrcl.datasets import Dataset, ImageSet
from bicrcl.errors import CheckFailed
from bicrcl.evaluation import known_images, under_current_names
from bicrcl.metrics import accuracy, balanced_accuracy, confusion_matrix
from bicrcl.predictor import Scorer, Scores
from bicrcl.progress import log
from bicrcl.survey import check_readable
from bicrcl_export.check import TOLERANCE, within

CLASS_ALLOWANCE = 4  # times --max-drop: one class has fewer images than the whole, so more noise


def images_to_check(dataset: Dataset, model: Scorer) -> ImageSet:
    images, classes = (
        under_current_names(dataset.part("val", "train", "test"), model),
        model.classes,
    )
    images = known_images(images, classes, dataset.path)
    if lacking := [name for name in classes if name not in images.classes]:
        log.warning("%s: has no image to check for %s", dataset.path, ", ".join(lacking))
    check_readable(images.sources)
    return images


def score_all(model: Scorer, images: ImageSet, description: str) -> Scores:
    parts = list(model.score_all(images.sources, description))
    if not all(np.isfinite(part.probabilities).all() for part in parts):
        raise CheckFailed("the model gives NaN or infinite values")
    return Scores(*map(np.concatenate, zip(*parts, strict=True)))


def compare(run: Scores, bundle: Bundle, images: ImageSet) -> dict[str, Any]:
    found, classes = score_all(bundle, images, "checking"), bundle.classes
    if bundle.description["precision"] == "fp32":
        shared = slice(None) if bundle.learners == "both" else slice(1)
        within("logits", run.logits[:, shared], found.logits[:, shared], TOLERANCE)
    labels = [scores.probabilities.argmax(1) for scores in (run, found)]
    before, after = (confusion_matrix(images.targets(classes), x, len(classes)) for x in labels)
    return {
        "images": len(images),
        "same_label": int((labels[0] == labels[1]).sum()),
        "radical_ran": int(found.radical_ran.sum()),
        "run_unfamiliar": int((run.unfamiliarity > 1).sum()),
        "bundle_unfamiliar": int((found.unfamiliarity > 1).sum()),
        "run_accuracy": accuracy(before),
        "bundle_accuracy": accuracy(after),
        "run_balanced_accuracy": balanced_accuracy(before),
        "bundle_balanced_accuracy": balanced_accuracy(after),
        "per_class": {
            name: {
                "images": int(before[row].sum()),
                "run_recall": accuracy(before, [row]),
                "bundle_recall": accuracy(after, [row]),
            }
            for row, name in enumerate(classes)
        },
    }


def losses(found: dict[str, Any], max_drop: float) -> list[str]:
    """Each way in which the bundle loses too much. A gain elsewhere does not excuse a class."""
    problems = []
    for figure in ("accuracy", "balanced_accuracy"):
        before, after = found[f"run_{figure}"], found[f"bundle_{figure}"]
        if before - after > max_drop + 1e-9:
            problems.append(f"{figure.replace('_', ' ')} falls from {before:.2f} to {after:.2f}")
    for name, row in found["per_class"].items():
        before, after = row["run_recall"] or 0, row["bundle_recall"] or 0
        lost = round((before - after) * row["images"] / 100)
        if lost > 1 and before - after > CLASS_ALLOWANCE * max_drop + 1e-9:
            problems.append(f"the recall of {name} falls from {before:.2f} to {after:.2f}")
    return problems
