"""From a model's answers on labelled images to figures. Shares are percentages; ECE is not."""

from typing import Any

import numpy as np

from bicrcl.metrics.history import accuracy, balanced_accuracy, confusion_matrix, share
from bicrcl.metrics.scores import Scores

BINS = 15
KL_EDGES = (0.001, 0.01, 0.1, 1.0)


def assess(classes: list[str], truth: np.ndarray, scores: Scores) -> dict[str, Any]:
    """`truth` holds each image's index in `classes`, or -1 for a class that was not learnt."""
    unfamiliar = _unfamiliar(truth < 0, scores.unfamiliarity)
    truth, scores = truth[truth >= 0], scores.take(truth >= 0)
    probabilities = scores.probabilities
    confusion = confusion_matrix(truth, probabilities.argmax(1), len(classes))
    right = probabilities.argmax(1) == truth
    bins = reliability(probabilities.max(1), right)
    return {
        "images": len(truth),
        "accuracy": accuracy(confusion),
        "balanced_accuracy": balanced_accuracy(confusion),
        "classes": classes,
        "per_class": {
            name: _against_the_rest(confusion, row)
            | {"auroc": auroc(probabilities[:, row], truth == row)}
            for row, name in enumerate(classes)
        },
        "confusion": confusion.tolist(),
        "ece": calibration_error(bins),
        "reliability": bins,
        "unfamiliar": unfamiliar,
        "learners": _learners(scores, right),
    }


def auroc(scores: np.ndarray, positive: np.ndarray) -> float | None:
    """The chance that a positive scores above a negative, a tie counting half. From 0 to 1."""
    if positive.all() or not positive.any():
        return None
    negatives = np.sort(scores[~positive])
    beaten = [np.searchsorted(negatives, scores[positive], side) for side in ("left", "right")]
    return float(np.mean(beaten) / len(negatives))


def reliability(confidence: np.ndarray, right: np.ndarray) -> list[dict[str, float]]:
    """The mean confidence and the accuracy, from 0 to 1, in each bin that holds an image."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return [
        {
            "images": int((rows := bins == index).sum()),
            "confidence": float(confidence[rows].mean(dtype=float)),
            "accuracy": float(right[rows].mean()),
        }
        for index in np.unique(bins)
    ]


def calibration_error(bins: list[dict[str, float]]) -> float | None:
    gaps = [abs(b["confidence"] - b["accuracy"]) for b in bins]
    return float(np.average(gaps, weights=[b["images"] for b in bins])) if bins else None


def _against_the_rest(confusion: np.ndarray, row: int) -> dict[str, Any]:
    hits, images, called = confusion[row, row], confusion[row].sum(), confusion[:, row].sum()
    others = confusion.sum() - images
    return {
        "images": int(images),
        "recall": share(hits, images),
        "sensitivity": share(hits, images),
        "specificity": share(others - (called - hits), others),
        "precision": share(hits, called),
        "f1": share(2 * hits, images + called) if images else None,
    }


def _unfamiliar(unknown: np.ndarray, scores: np.ndarray) -> dict[str, Any] | None:
    if not scores.any():
        return None
    return {
        "known_flagged": share((scores[~unknown] > 1).sum(), (~unknown).sum()),
        "unknown_flagged": share((scores[unknown] > 1).sum(), unknown.sum()),
        "auroc": auroc(scores, unknown),
    }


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
