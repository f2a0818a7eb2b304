"""The usual metrics of a classifier. Shares are percentages; AUROC and ECE are not."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from bicrcl.metrics.intervals import (
    Groups,
    Interval,
    Z,
    auroc_interval,
    design_effect,
    share_interval,
)

BINS = 15


def share(part: float, whole: float) -> float | None:
    return float(100 * part / whole) if whole else None


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts [true class, predicted class]."""
    return np.bincount(truth * classes + predicted, minlength=classes**2).reshape(classes, classes)


def accuracy(confusion: np.ndarray, rows: Sequence[int] | slice = slice(None)) -> float | None:
    """Over the images of these true classes."""
    return share(confusion.diagonal()[rows].sum(), confusion.sum(1)[rows].sum())


def balanced_accuracy(confusion: np.ndarray) -> float | None:
    """The mean recall of the classes that have images."""
    return mean_of(accuracy(confusion, [row]) for row in range(len(confusion)))


def mean_of(figures: Iterable[float | None]) -> float | None:
    """Of those that there are."""
    present = [figure for figure in figures if figure is not None]
    return fmean(present) if present else None


def auroc(scores: np.ndarray, positive: np.ndarray) -> float | None:
    """The chance that a positive scores above a negative, a tie counting half. From 0 to 1."""
    if positive.all() or not positive.any():
        return None
    return float(_beaten(scores[positive], scores[~positive]).mean() / (~positive).sum())


def _beaten(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """How many of `theirs` lie below each of `ours`."""
    theirs = np.sort(theirs)
    return (theirs.searchsorted(ours, "left") + theirs.searchsorted(ours, "right")) / 2


def aurocs(probabilities: np.ndarray, targets: np.ndarray) -> list[float | None]:
    """Each finding's. Both are [N, findings]; a target is 1, 0, or -1 to leave the case out."""
    columns = zip(probabilities.T, targets.T, targets.T >= 0, strict=True)
    return [auroc(scores[known], truth[known] == 1) for scores, truth, known in columns]


def auroc_errors(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each case's part in the error of a finding's AUROC, by DeLong. An unknown one has none."""
    errors, positive, negative = np.zeros(len(truth)), truth == 1, truth == 0
    if positive.any() and negative.any():
        for ours, theirs, sign in ((positive, negative, 1), (negative, positive, -1)):
            placed = _beaten(scores[ours], scores[theirs]) / theirs.sum()
            errors[ours] = sign * (placed - placed.mean()) / ours.sum()
    return errors


def ranking(scores: np.ndarray, positive: np.ndarray, groups: Groups = None) -> dict[str, Any]:
    area = auroc(scores, positive)
    effect = 1 if groups is None else design_effect(auroc_errors(scores, positive), groups)
    ends = auroc_interval(area, positive.sum() / effect, (~positive).sum() / effect)
    return {"auroc": area, "auroc_interval": ends}


def curve(scores: np.ndarray, positive: np.ndarray) -> list[list[int]]:
    """[true positives, false positives] as the threshold falls, at no more than 100 or so steps."""
    order = np.argsort(-scores, kind="stable")
    last = np.r_[np.diff(scores[order]) != 0, True]  # of each run of equal scores
    points = np.stack([positive[order].cumsum(), (~positive[order]).cumsum()], 1)[last]
    along = (points / points[-1].clip(1)).sum(1)
    kept = np.unique(np.searchsorted(along, np.linspace(0, along[-1], 100)))
    return points[kept].tolist()


def shares(**counts: tuple[float, float]) -> dict[str, Any]:
    """Each (hits, total) as a percentage, and its interval."""
    found: dict[str, Any] = {}
    for name, pair in counts.items():
        found |= {name: share(*pair), f"{name}_interval": share_interval(*pair)}
    return found


def grouped_shares(right: np.ndarray, groups: Groups, **among: np.ndarray) -> dict[str, Any]:
    """As `shares`: how many are `right` among the cases in each mask."""
    counts = {}
    for name, mask in among.items():
        hits, total = (right & mask).sum(), mask.sum()
        # Shrunk, so that a share of 100 is not taken to show that a patient's images differ.
        effect = design_effect(mask * (right - (hits + 0.5) / (total + 1)), groups)
        counts[name] = hits / effect, total / effect
    exact = {name: share((right & mask).sum(), mask.sum()) for name, mask in among.items()}
    return shares(**counts) | exact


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


def calibration_interval(
    confidence: np.ndarray, right: np.ndarray, groups: Groups = None
) -> Interval:
    """The bootstrap's spread, laid around the figure itself, which resampling would inflate."""
    if not (count := len(right)):
        return None
    bins, gaps = np.minimum((confidence * BINS).astype(int), BINS - 1), confidence - right
    random = np.random.default_rng(0)
    units = np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]
    count = units.max() + 1
    draws = [np.arange(count), *(random.integers(count, size=count) for _ in range(200))]
    weights = (np.bincount(draw, minlength=count)[units] for draw in draws)
    found, *again = (np.abs(np.bincount(bins, w * gaps)).sum() / w.sum() for w in weights)
    reach = Z * np.std(again)
    return [max(float(found - reach), 0), float(found + reach)]
