"""95% intervals. Each takes its observations to be independent; see `design_effect`."""

import math
from collections.abc import Sequence

import numpy as np

Z = 1.959964
Interval = list[float] | None
Groups = np.ndarray | None  # each case's patient, by a number


def numbered(groups: Sequence[str] | None) -> Groups:
    return None if groups is None else np.unique(groups, return_inverse=True)[1]


def variance_of(errors: np.ndarray, groups: Groups) -> float:
    """Of a figure whose error is the sum of these. A group's count as one, and never for less."""
    together = errors if groups is None else np.bincount(groups, errors)
    return float(max(together @ together, errors @ errors))


def design_effect(errors: np.ndarray, groups: Groups) -> float:
    """How many of these cases are worth one independent case, as a patient's images are alike."""
    return variance_of(errors, groups) / alone if (alone := variance_of(errors, None)) else 1


def wilson(hits: float, total: float) -> tuple[float, float]:
    """The score interval of a proportion. Unlike the usual one, it holds near 0 and 1."""
    centre = (hits + Z**2 / 2) / (total + Z**2)
    reach = Z * math.sqrt(hits * (total - hits) / total + Z**2 / 4) / (total + Z**2)
    return max(centre - reach, 0), min(centre + reach, 1)


def share_interval(hits: float, total: float) -> Interval:
    """In percent."""
    return [100 * float(end) for end in wilson(hits, total)] if total else None


def paired_interval(gained: int, lost: int, total: int) -> tuple[float, float]:
    """For a change of proportion on the same images: Wald's, with one more of either kind."""
    up, down = (gained + 1) / (total + 2), (lost + 1) / (total + 2)
    reach = Z * math.sqrt((up + down - (up - down) ** 2) / (total + 2))
    return max(up - down - reach, -1), min(up - down + reach, 1)


def mean_share_interval(counts: Sequence[tuple[float, float]]) -> Interval:
    """In percent, for the mean of several (hits, total): Wilson's, at their effective size."""
    if not (counts := [(hits, total) for hits, total in counts if total]):
        return None
    classes = len(counts)
    mean = sum(hits / total for hits, total in counts) / classes
    shrunk = [((hits + 1 / classes) / (total + 2 / classes), total) for hits, total in counts]
    centre = sum(p for p, _ in shrunk) / classes
    variance = sum(p * (1 - p) / total for p, total in shrunk) / classes**2
    size = centre * (1 - centre) / variance
    return share_interval(mean * size, size)


def f1_interval(hits: float, mistakes: float) -> Interval:
    """F1 is 2J / (1 + J), where J is the proportion of hits among hits and mistakes."""
    ends = share_interval(hits, hits + mistakes)
    return ends and [200 * end / (100 + end) for end in ends]


def auroc_interval(area: float | None, positives: float, negatives: float) -> Interval:
    """Every area that lies within reach by its own variance, which is Hanley and McNeil's."""
    if area is None:
        return None
    others = (positives + negatives) / 2 - 1  # Newcombe's symmetric form

    def within(true: float) -> bool:
        ties = (1 - true) / (2 - true) + true / (1 + true)
        variance = true * (1 - true) * (1 + others * ties) / (positives * negatives)
        return (area - true) ** 2 <= Z**2 * variance

    ends = []
    for outside in (0.0, 1.0):
        inside = area
        for _ in range(30):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if within(middle) else (inside, middle)
        ends.append(inside)
    return ends
