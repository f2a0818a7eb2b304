"""Run a model over labelled images, and take its answers image by image or group by group."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from bicrcl.data.imageset import ImageSet, known_images
from bicrcl.data.sample import path_of
from bicrcl.decisions.answers import Batch
from bicrcl.decisions.groups import groups_of
from bicrcl.decisions.scores import Scores
from bicrcl.decisions.screening import Aggregate, Screening
from bicrcl.evaluation.figures import assess
from bicrcl.history.holdings import Holdings
from bicrcl.history.labels import follow, label_changes
from bicrcl.history.lineage import Classifier
from bicrcl.metrics.falls import Fall
from bicrcl.utils.progress import log


class Scorer(Classifier, Protocol):
    """What an evaluation needs of a run, a bundle or a server."""

    screening: Screening | None
    tile_microns: float | None
    number: int | None  # its version, in a bundle
    location: str | None  # the path or address that it was loaded from
    backbone: str | None
    checksum: str | None

    @property
    def holdings(self) -> Holdings | None:
        """None where its run is not at hand."""

    @property
    def falls(self) -> Mapping[str, Fall]:
        """What its figures have lost over the updates that led to it."""

    @property
    def wanted_sensitivity(self) -> float | None:
        """The one that its threshold was set for."""

    def answer_all(self, images: Sequence[Any], batch_size: int | None) -> Batch: ...


@dataclass(frozen=True)
class Evaluation:
    """A model's answers on labelled cases, which are images or groups."""

    given: ImageSet  # all the images
    batch: Batch  # the answers for those
    cases: ImageSet  # the images that could be read, or the groups that have such an image
    scores: Scores  # of the cases
    grouped: bool = False

    @property
    def classes(self) -> list[str]:
        return self.batch.classes

    @property
    def predicted(self) -> list[str]:
        return [self.classes[index] for index in self.scores.decisions.label]

    def unflagged(self) -> "Evaluation":
        """As if no image were unfamiliar."""
        scores = replace(self.batch.scores, unfamiliarity=0 * self.batch.scores.unfamiliarity)
        return replace(self, batch=replace(self.batch, scores=scores))

    def summary(self) -> dict[str, Any]:
        """The figures that `bicrcl-eval --json` always prints."""
        index, labels = {name: i for i, name in enumerate(self.classes)}, self.cases.labels
        truth = np.array([index.get(label, -1) for label in labels], np.int64)
        unknown = Counter(label for label in labels if label not in index)
        failed = [
            {"path": path_of(self.batch.images[row]), "error": cause}
            for row, cause in sorted(self.batch.errors.items())
        ]
        figures = assess(self.classes, truth, self.scores)
        return figures | {"unknown_classes": dict(unknown), "failed": failed}

    def by_group(
        self, aggregate: Aggregate, positive: list[str]
    ) -> tuple["Evaluation", list[dict[str, Any]]]:
        """Each group stands as one case under its name. Also returns each one's answer."""
        answers, parts = [], [Scores.empty(len(self.classes))]
        for group in groups_of(self.batch, self.given.groups or []):
            if not len(group.rows):
                continue
            pooled, drivers = group.pool(self.classes, positive, aggregate)
            medians = {k: np.median(v, keepdims=True) for k, v in group.scores.figures.items()}
            parts.append(Scores(pooled[None], **medians))
            labels = [self.given.labels[row] for row in group.rows]
            answers.append(
                {
                    "group": group.name,
                    "images": len(labels),
                    "left_out": group.left_out,
                    "label": group_label(labels, positive),
                    "mixed": len(set(labels)) > 1,
                    "predicted": self.classes[pooled.argmax()],
                    "drivers": [str(self.given.samples[row]) for row in drivers],
                }
            )
        names, labels = ([str(answer[key]) for answer in answers] for key in ("group", "label"))
        cases = ImageSet.of_files(names, labels)
        return replace(self, cases=cases, scores=Scores.join(parts), grouped=True), answers


def are_of(images: ImageSet, classes: Collection[str]) -> np.ndarray:
    """A mask of those that `images.of(classes)` keeps."""
    if images.multi_label:
        return np.array([not label.known.isdisjoint(classes) for label in images.findings])
    return np.isin(images.labels, list(classes))


def group_label(labels: Sequence[str], positive: Sequence[str]) -> str:
    """Its commonest positive label, or else its commonest."""
    counts = Counter(labels)
    return min(counts, key=lambda name: (name not in positive, -counts[name], name))


def under_current_names(images: ImageSet, model: Classifier) -> ImageSet:
    """A reference set may be older than a renaming."""
    steps, names = label_changes(model.tasks), {}
    for label in images.classes:
        if label not in model.classes and (new := follow(label, steps)) in model.classes:
            log.info("Scoring %s as %s, its new name", label, new)
            names[label] = str(new)
    labels = [names.get(label, label) for label in images.labels]
    return ImageSet(images.samples, labels, groups=images.groups)


def evaluate(
    model: Scorer, images: ImageSet, name: object, batch_size: int | None = None
) -> Evaluation:
    """Images of classes that were not learnt are run too: they show whether those get flagged."""
    images = under_current_names(images, model)
    known_images(images, model.classes, name)
    return run_over(model, images, batch_size)


def run_over(model: Scorer, images: ImageSet, batch_size: int | None) -> Evaluation:
    batch = model.answer_all(images.samples, batch_size)
    return Evaluation(images, batch, images.take(np.flatnonzero(batch.readable)), batch.scores)
