"""Score a run or a bundle on labelled images."""

from collections import Counter
from typing import Any

import numpy as np

from bicrcl.datasets import ImageSet
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.metrics import accuracy, balanced_accuracy
from bicrcl.names import check_names
from bicrcl.predictor import Predictor
from bicrcl.progress import log, progress_bar


def known_images(images: ImageSet, classes: list[str], name: object) -> ImageSet:
    """The images of these classes, with a warning about the rest."""
    check_names([*classes, *images.classes], f"{name}, with the model's classes")
    known = images.of(classes)
    unknown = ", ".join(label for label in images.classes if label not in classes)
    if not known:
        raise BicrclError(
            f"{name}: none of its classes ({unknown}) is one of the model's ({', '.join(classes)})"
        )
    if unknown:
        left_out = len(images) - len(known)
        log.warning("%s: leaving out %d images of classes not learnt: %s", name, left_out, unknown)
    return known


def evaluate(
    model: Predictor, images: ImageSet, name: object, batch_size: int | None = None
) -> dict[str, Any]:
    """The object that `bicrcl-eval --json` prints."""
    known = known_images(images, model.classes, name)
    index = {label: i for i, label in enumerate(model.classes)}
    confusion = np.zeros((len(index), len(index)), np.int64)
    failed = []
    versions = set()
    with progress_bar("scoring", len(known)) as bar:
        for truth, result in zip(
            known.labels, model.stream(known.sources, batch_size), strict=True
        ):
            if "error" in result:
                failed.append({"path": result["path"], "error": result["error"]})
            else:
                versions.add(result.get("version"))
                if len(versions) > 1 or result["label"] not in index:
                    raise CheckFailed("the server changed its model meanwhile; score it again")
                confusion[index[truth], index[result["label"]]] += 1
            bar.update()
    return {
        "images": int(confusion.sum()),
        "accuracy": accuracy(confusion),
        "balanced_accuracy": balanced_accuracy(confusion),
        "classes": model.classes,
        "per_class": {
            label: {"images": int(confusion[i].sum()), "recall": accuracy(confusion, [i])}
            for label, i in index.items()
        },
        "confusion": confusion.tolist(),
        "unknown_classes": dict(Counter(label for label in images.labels if label not in index)),
        "failed": failed,
    }
