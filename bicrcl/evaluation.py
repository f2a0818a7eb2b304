"""Run a model over labelled images: a run, a bundle or a server."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from bicrcl.assessment import FIGURES, Answers, assess
from bicrcl.datasets import ImageSet
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.names import check_names
from bicrcl.predictor import Predictor
from bicrcl.progress import log, progress_bar
from bicrcl.relabelling import follow, history


@dataclass(frozen=True)
class Evaluation:
    classes: list[str]
    images: ImageSet  # those that could be read
    answers: Answers
    failed: list[dict[str, Any]]

    @property
    def predicted(self) -> list[str]:
        return [self.classes[index] for index in self.answers.probabilities.argmax(1)]

    def summary(self) -> dict[str, Any]:
        """The object that `bicrcl-eval --json` prints."""
        index, labels = {name: i for i, name in enumerate(self.classes)}, self.images.labels
        truth = np.array([index.get(label, -1) for label in labels], np.int64)
        unknown = Counter(label for label in labels if label not in index)
        figures = assess(self.classes, truth, self.answers)
        return figures | {"unknown_classes": dict(unknown), "failed": self.failed}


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


def under_current_names(images: ImageSet, model: Predictor) -> ImageSet:
    """A reference set may be older than a renaming."""
    steps, names = history(model.tasks), {}
    for label in images.classes:
        if label not in model.classes and (new := follow(label, steps)) in model.classes:
            log.info("Scoring %s as %s, its new name", label, new)
            names[label] = str(new)
    return ImageSet(images.sources, [names.get(label, label) for label in images.labels])


def evaluate(
    model: Predictor, images: ImageSet, name: object, batch_size: int | None = None
) -> Evaluation:
    """Images of classes that were not learnt are run too: they show whether those get flagged."""
    images = under_current_names(images, model)
    known_images(images, model.classes, name)
    return run_over(model, images, batch_size)


def run_over(model: Predictor, images: ImageSet, batch_size: int | None) -> Evaluation:
    probabilities = np.zeros((len(images), len(model.classes)), np.float32)
    columns, read = np.zeros((len(images), len(FIGURES))), np.ones(len(images), bool)
    failed, versions = [], set()
    with progress_bar("scoring", len(images)) as bar:
        for row, result in enumerate(model.stream(images.sources, batch_size)):
            if "error" in result:
                failed.append(dict(result))
                read[row] = False
            else:
                versions.add(result.get("version"))
                if len(versions) > 1 or list(result["probabilities"]) != model.classes:
                    raise CheckFailed("the server changed its model meanwhile; score it again")
                probabilities[row] = list(result["probabilities"].values())
                columns[row] = np.array([result.get(name) or 0 for name in FIGURES])
            bar.update()
    answers = Answers(probabilities, *columns.T).take(read)
    return Evaluation(model.classes, images.take(np.flatnonzero(read)), answers, failed)
