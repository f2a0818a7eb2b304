"""How well a threshold screens, and which one gives a wanted sensitivity."""

import math
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from bicrcl.data.imageset import ImageSet
from bicrcl.decisions.groups import groups_of, members
from bicrcl.decisions.screening import Screening
from bicrcl.errors import BicrclError
from bicrcl.evaluation.scoring import Evaluation, group_label
from bicrcl.metrics.classification import ranking, shares
from bicrcl.metrics.intervals import wilson

Outcomes = list[tuple[bool, bool]]  # whether each case was right before, and after


class Screened(NamedTuple):
    """Every image or group, those that cannot be read too, with the risk that decides on it."""

    cases: ImageSet
    risks: np.ndarray


def screened(evaluation: Evaluation, screening: Screening, positive: list[str]) -> Screened:
    """`positive` are the positive classes as the labels name them."""
    images, risks = evaluation.given, evaluation.batch.risks(screening)
    if images.groups is None or not evaluation.grouped:  # frames and tiles have groups unasked
        return Screened(images, risks)
    groups = members(images.groups)
    labels = [group_label([images.labels[r] for r in rows], positive) for rows in groups.values()]
    pooled = [
        screening.pooling(np.append(risks[group.rows], [np.inf] * group.failed))
        for group in groups_of(evaluation.batch, images.groups)
    ]
    return Screened(ImageSet.of_files(groups, labels), np.array(pooled))


def assess_screening(
    evaluation: Evaluation, screening: Screening, sensitivity: float | None
) -> dict[str, Any]:
    """Over the cases of known classes. With a `sensitivity`, they choose the threshold too."""
    cases, risks = screened(evaluation, screening, screening.positive)
    known = np.isin(cases.labels, evaluation.classes)
    risks, positive = risks[known], np.isin(cases.labels, screening.positive)[known]
    if sensitivity is not None:
        read = np.isfinite(risks)  # a broken file is no evidence that the model finds the disease
        threshold = threshold_for(risks[read], positive[read], sensitivity)
        screening = replace(screening, threshold=threshold)
    facts = {"wanted_sensitivity": sensitivity, "optimistic": sensitivity is not None}
    figures = screening_figures(risks, risks >= screening.threshold, positive)
    return asdict(screening) | facts | figures


def referral_outcomes(
    before: Evaluation,
    after: Evaluation,
    positive: list[str],
    classes: list[str],
    aim: float | None = None,
) -> dict[str, Outcomes]:
    """On the cases of these classes, by each model's own threshold.

    With the sensitivity that the new one had as its `aim`, by the highest that is within chance.
    """
    old, new = before.batch.screening, after.batch.screening
    assert old and new
    cases, risks = screened(before, old, positive)
    was = dict(zip(cases.samples, (risks >= old.threshold).tolist(), strict=True))
    cases, risks = screened(after, new, positive)
    rows = [row for row, x in enumerate(cases.samples) if x in was and cases.labels[row] in classes]
    cases, risks, threshold = cases.take(rows), risks[rows], new.threshold
    truth = np.isin(cases.labels, positive)
    if aim and 0 < (count := truth.sum()) < len(truth):
        least = 100 * wilson(aim / 100 * count, count)[0]
        threshold = max(threshold_for(risks, truth, least), threshold)
    earlier = np.array([was[case] for case in cases.samples], bool)
    right = np.column_stack([earlier, risks >= threshold]) == truth[:, None]
    return {
        "sensitivity": [*map(tuple, right[truth].tolist())],
        "specificity": [*map(tuple, right[~truth].tolist())],
    }


def threshold_for(risks: np.ndarray, positive: np.ndarray, sensitivity: float) -> float:
    """It refers at least that percentage of the positives, and no more images than it must.

    It has as few digits as keep it well clear of the scores on either side.
    """
    if not positive.any() or positive.all():
        raise BicrclError("a threshold needs images of the positive classes, and of others")
    needed = math.ceil(sensitivity / 100 * positive.sum() - 1e-9)
    above = min(float(np.sort(risks[positive])[-needed]), 1.0)
    below = float(risks[risks < above].max(initial=0))
    middle = (above + below) / 2
    rounded = (round(middle, digits) for digits in range(1, 60))
    return next((r for r in rounded if abs(r - middle) <= (above - below) / 4), middle)


def screening_figures(
    risks: np.ndarray, referred: np.ndarray, positive: np.ndarray
) -> dict[str, Any]:
    hits, passes = (referred & positive).sum(), (~referred & ~positive).sum()
    return {
        "positives": int(positive.sum()),
        "negatives": int((~positive).sum()),
        **shares(
            sensitivity=(hits, positive.sum()),
            specificity=(passes, (~positive).sum()),
            ppv=(hits, referred.sum()),
            npv=(passes, (~referred).sum()),
            referred=(referred.sum(), len(referred)),
        ),
        **ranking(risks, positive),
    }
