"""All the figures of a model on labelled images, as `bicrcl-eval --json` prints them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bicrcl.data.targets import PRESENT, UNKNOWN
from bicrcl.decisions.rules import found, is_unfamiliar
from bicrcl.decisions.scores import Scores
from bicrcl.metrics.classification import (
    accuracy,
    auroc_errors,
    balanced_accuracy,
    calibration_error,
    calibration_interval,
    confusion_matrix,
    curve,
    grouped_shares,
    mean_of,
    ranking,
    reliability,
    share,
    shares,
)
from bicrcl.metrics.intervals import (
    Groups,
    f1_interval,
    mean_share_interval,
    numbered,
    share_interval,
    variance_of,
)

MOST_CURVES = 20  # classes
KL_EDGES = (0.001, 0.01, 0.1, 1.0)


def assess(
    classes: list[str], truth: np.ndarray, scores: Scores, groups: Sequence[str] | None = None
) -> dict[str, Any]:
    """`truth` is as `Targets.values`, with -1 for a class that was not learnt.

    The intervals of findings allow for the likeness of the images in each of the `groups`.
    """
    if truth.ndim > 1:
        return _assess_findings(classes, truth, scores, numbered(groups))
    unfamiliar = _unfamiliar(truth < 0, scores.unfamiliarity)
    truth, scores = truth[truth >= 0], scores.take(truth >= 0)
    probabilities, (labels, confidence, _) = scores.probabilities, scores.decisions
    confusion, right = confusion_matrix(truth, labels, len(classes)), labels == truth
    bins = reliability(confidence, right)
    return {
        "images": len(truth),
        "accuracy": accuracy(confusion),
        "balanced_accuracy": balanced_accuracy(confusion),
        "accuracy_interval": share_interval(confusion.trace(), len(truth)),
        "balanced_accuracy_interval": mean_share_interval(
            [*zip(confusion.diagonal(), confusion.sum(1), strict=True)]
        ),
        "classes": classes,
        "per_class": {
            name: _against_the_rest(confusion, row) | ranking(probabilities[:, row], truth == row)
            for row, name in enumerate(classes)
        },
        "confusion": confusion.tolist(),
        "curves": {
            name: curve(probabilities[:, row], truth == row)
            for row, name in enumerate(classes)
            if len(classes) <= MOST_CURVES and 0 < (truth == row).sum() < len(truth)
        },
        "ece": calibration_error(bins),
        "ece_interval": calibration_interval(confidence, right),
        "reliability": bins,
        "unfamiliar": unfamiliar,
        "learners": _learners(scores, right),
    }


def _assess_findings(
    classes: list[str], truth: np.ndarray, scores: Scores, groups: Groups
) -> dict[str, Any]:
    """Each finding is scored on the cases that are labelled for it."""
    assert scores.thresholds is not None
    rows, curves, errors = {}, {}, []
    for name, column, labels, threshold in zip(
        classes, scores.probabilities.T, truth.T, scores.thresholds, strict=True
    ):
        known = labels != UNKNOWN
        cases = column[known], labels[known] == PRESENT
        rows[name] = _finding(*cases, threshold, None if groups is None else groups[known])
        if rows[name]["auroc"] is not None:
            curves[name] = curve(*cases)
            errors.append(auroc_errors(column, labels))
    mean, ends, known = mean_of(row["auroc"] for row in rows.values()), None, truth != UNKNOWN
    if mean is not None:
        # The mean of the intervals holds if all the findings err together. It narrows as they part.
        apart = sum(variance_of(each, groups) ** 0.5 for each in errors)
        narrowing = variance_of(np.sum(errors, 0), groups) ** 0.5 / apart if apart else 1
        widest = np.mean([rows[name]["auroc_interval"] for name in curves], 0)
        ends = (mean + narrowing * (widest - mean)).tolist()
    labelled = known.any(1)
    return {
        "images": int(labelled.sum()),
        "multi_label": True,
        "patients": None if groups is None else len(np.unique(groups[labelled])),
        "mean_auroc": mean,
        "mean_auroc_interval": ends,
        "mean_ece": mean_of(row["ece"] for row in rows.values()),
        "classes": classes,
        "per_class": rows,
        "curves": curves if len(classes) <= MOST_CURVES else {},
        "reliability": reliability(scores.probabilities[known], truth[known] == PRESENT),
        "unfamiliar": _unfamiliar(~labelled[labelled], scores.unfamiliarity[labelled]),
    }


def _finding(
    probabilities: np.ndarray, present: np.ndarray, threshold: float, groups: Groups
) -> dict[str, Any]:
    called = found(probabilities, np.array([threshold]))
    among = {"sensitivity": present, "specificity": ~present, "precision": called}
    return {
        "images": len(present),
        "positives": int(present.sum()),
        "negatives": int((~present).sum()),
        "threshold": float(threshold),
        **grouped_shares(called == present, groups, **among),
        **ranking(probabilities, present, groups),
        "ece": calibration_error(reliability(probabilities, present)),
        "ece_interval": calibration_interval(probabilities, present, groups),
    }


def _against_the_rest(confusion: np.ndarray, row: int) -> dict[str, Any]:
    hits, images, called = confusion[row, row], confusion[row].sum(), confusion[:, row].sum()
    others = confusion.sum() - images
    return {
        "images": int(images),
        **shares(
            sensitivity=(hits, images),
            specificity=(others - (called - hits), others),
            precision=(hits, called),
        ),
        "f1": share(2 * hits, images + called) if images else None,
        "f1_interval": f1_interval(hits, images + called - 2 * hits) if images else None,
    }


def _unfamiliar(unknown: np.ndarray, scores: np.ndarray) -> dict[str, Any] | None:
    if not scores.any():
        return None
    return ranking(scores, unknown) | shares(
        known_flagged=(is_unfamiliar(scores[~unknown]).sum(), (~unknown).sum()),
        unknown_flagged=(is_unfamiliar(scores[unknown]).sum(), unknown.sum()),
    )


def _learners(scores: Scores, right: np.ndarray) -> dict[str, Any]:
    ran = scores.radical_ran.astype(bool)
    bins = np.digitize(scores.disagreement[ran], KL_EDGES)
    return {
        "both_ran": int(ran.sum()),
        "differ": int(scores.learners_differ.sum()),
        "by_disagreement": [
            {
                "from": edge,
                "images": int((bins == index).sum()),
                "accuracy": share(right[ran][bins == index].sum(), (bins == index).sum()),
            }
            for index, edge in enumerate((0.0, *KL_EDGES))
        ],
    }
