"""Run a model over labelled images, and take its answers image by image or group by group."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from bicrcl.data.imageset import ImageSet, known_images
from bicrcl.data.sample import path_of
from bicrcl.data.targets import ABSENT, PRESENT, UNKNOWN, Findings
from bicrcl.decisions.answers import Batch, verdicts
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
    def multi_label(self) -> bool: ...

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

    def at(self, thresholds: Sequence[float]) -> "Evaluation":
        """As if its findings had these thresholds."""
        scores = replace(self.batch.scores, thresholds=thresholds)
        batch = replace(self.batch, scores=scores, screening=None)
        return replace(self, batch=batch, scores=replace(self.scores, thresholds=thresholds))

    def labelled(self, finding: str) -> tuple[np.ndarray, np.ndarray]:
        """Its probability in each case that is labelled for it, and whether the case has it."""
        truth = self.cases.targets([finding])[:, 0]
        known = truth != UNKNOWN
        return self.scores.probabilities[known, self.classes.index(finding)], truth[
            known
        ] == PRESENT

    def summary(self) -> dict[str, Any]:
        """The figures that `bicrcl-eval --json` always prints."""
        index, cases = {name: i for i, name in enumerate(self.classes)}, self.cases
        if cases.multi_label:
            truth = cases.targets(self.classes)
        else:
            truth = np.array([index.get(label, -1) for label in cases.labels], np.int64)
        unknown = {name: count for name, count in cases.counts.items() if name not in index}
        failed = [
            {"path": path_of(self.batch.images[row]), "error": cause}
            for row, cause in sorted(self.batch.errors.items())
        ]
        figures = assess(self.classes, truth, self.scores, cases.groups)
        return figures | {"unknown_classes": unknown, "failed": failed}

    def by_group(
        self, aggregate: Aggregate, positive: list[str]
    ) -> tuple["Evaluation", list[dict[str, Any]]]:
        """Each group stands as one case under its name. Also returns each one's answer."""
        answers: list[dict[str, Any]] = []
        parts = [Scores.empty(len(self.classes), self.scores.thresholds)]
        for group in groups_of(self.batch, self.given.groups or []):
            if not len(group.rows):
                continue
            pooled, drivers = group.pool(self.classes, positive, aggregate)
            medians = {k: np.median(v, keepdims=True) for k, v in group.scores.figures.items()}
            parts.append(Scores(pooled[None], **medians, thresholds=self.scores.thresholds))
            labels = [self.given.labels[row] for row in group.rows]
            verdict = next(verdicts(self.classes, parts[-1]))
            answers.append(
                {
                    "group": group.name,
                    "images": len(labels),
                    "left_out": group.left_out,
                    "label": group_label(labels, positive),
                    "mixed": len(set(labels)) > 1,
                    "predicted": verdict.get("findings", verdict.get("label")),
                    "drivers": [str(self.given.samples[row]) for row in drivers],
                }
            )
        names, labels = ([answer[key] for answer in answers] for key in ("group", "label"))
        cases = ImageSet.of_files(names, labels)
        return replace(self, cases=cases, scores=Scores.join(parts), grouped=True), answers


def are_of(images: ImageSet, classes: Collection[str]) -> np.ndarray:
    """A mask of those that `images.of(classes)` keeps."""
    if images.multi_label:
        return np.array([not label.known.isdisjoint(classes) for label in images.findings])
    return np.isin(images.labels, list(classes))


def any_of(targets: np.ndarray, axis: int) -> np.ndarray:
    """Present if any is, and absent only if all are: one that is unknown may be present."""
    absent = np.where((targets == ABSENT).all(axis), ABSENT, UNKNOWN)
    return np.where((targets == PRESENT).any(axis), PRESENT, absent)


def group_label(labels: Sequence[str], positive: Sequence[str]) -> str:
    """Every finding of its images. Or its commonest positive label, or else its commonest."""
    if findings := [label for label in labels if isinstance(label, Findings)]:
        absent = frozenset.intersection(*(label.absent for label in findings))
        return Findings(Findings.joined(findings).present, absent)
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
    if names and images.multi_label:
        now, targets = [names.get(x, x) for x in images.classes], images.targets(images.classes)
        columns = {name: any_of(targets[:, np.equal(now, name)], 1) for name in now}
        labels = [Findings.of(row, [*columns]) for row in zip(*columns.values(), strict=True)]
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
