"""How well a threshold screens, and which one gives a wanted sensitivity."""

import math
import shlex
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from bicrcl.data.imageset import ImageSet
from bicrcl.data.targets import ABSENT, PRESENT, UNKNOWN
from bicrcl.decisions.groups import groups_of, members
from bicrcl.decisions.screening import Screening
from bicrcl.errors import BicrclError, listing
from bicrcl.evaluation.scoring import Evaluation, any_of, group_label
from bicrcl.metrics.classification import ranking, shares
from bicrcl.metrics.intervals import wilson

Outcomes = list[tuple[bool, bool]]  # whether each case was right before, and after


class Screened(NamedTuple):
    """Every image or group, those that cannot be read too, with the risk that decides on it."""

    cases: ImageSet
    risks: np.ndarray

    def truth(self, positive: list[str], classes: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the cases that should be referred, and of those whose labels can tell."""
        if self.cases.multi_label:
            has = any_of(self.cases.targets(positive), 1)
            return has == PRESENT, has != UNKNOWN
        return np.isin(self.cases.labels, positive), np.isin(self.cases.labels, classes)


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
    """Over the cases of known classes. With a `sensitivity`, they choose the threshold too.

    Findings must have been given theirs, by `thresholds_for`.
    """
    found = screened(evaluation, screening, screening.positive)
    positive, known = found.truth(screening.positive, evaluation.classes)
    risks, positive, several = found.risks[known], positive[known], evaluation.scores.multi_label
    if sensitivity is not None and not several:
        read = np.isfinite(risks)  # a broken file is no evidence that the model finds the disease
        threshold = threshold_for(risks[read], positive[read], sensitivity)
        screening = replace(screening, threshold=threshold)
    facts = {"wanted_sensitivity": sensitivity, "optimistic": sensitivity is not None}
    figures = screening_figures(risks, screening.refers(risks), positive)
    if several:  # a count of findings ranks nothing
        del figures["auroc"], figures["auroc_interval"]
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
    was = dict(zip(cases.samples, old.refers(risks).tolist(), strict=True))
    if several := after.scores.multi_label:  # to refer a new finding too is no harm
        new = replace(new, positive=[name for name in new.positive if name in positive])
        if aim:
            own = zip(after.classes, after.scores.thresholds or (), strict=True)
            after = after.at([_lenient(*after.labelled(name), aim, at) for name, at in own])
    found = screened(after, new, positive)
    truth, known = found.truth(positive, classes)
    rows = [row for row, case in enumerate(found.cases.samples) if case in was and known[row]]
    cases, risks, truth = found.cases.take(rows), found.risks[rows], truth[rows]
    if aim and not several:
        new = replace(new, threshold=_lenient(risks, truth, aim, new.threshold or 0))
    earlier = np.array([was[case] for case in cases.samples], bool)
    right = np.column_stack([earlier, new.refers(risks)]) == truth[:, None]
    return {
        "sensitivity": [*map(tuple, right[truth].tolist())],
        "specificity": [*map(tuple, right[~truth].tolist())],
    }


def _lenient(risks: np.ndarray, positive: np.ndarray, aim: float, threshold: float) -> float:
    if not 0 < (count := positive.sum()) < len(positive):
        return threshold
    least = 100 * wilson(aim / 100 * count, count)[0]
    return max(threshold_for(risks, positive, least), threshold)


def thresholds_for(evaluation: Evaluation, positive: list[str], sensitivity: float) -> list[float]:
    """Each finding's. The `positive` ones get that sensitivity, and the rest keep their own.

    A threshold that finds k of these n positives finds, on average, k in n + 1 of other patients'.
    So it is set for that share, which no threshold can bring to 95% with fewer than 19.
    """
    thresholds = dict(zip(evaluation.classes, evaluation.scores.thresholds or (), strict=True))
    check_positives(evaluation.cases, positive, sensitivity, evaluation.grouped)
    for name in positive:
        probabilities, present = evaluation.labelled(name)
        level = min(sensitivity * (present.sum() + 1) / present.sum(), 100)
        # Halfway down to the next negative, which costs nothing here and may find more.
        kept = ~present | (probabilities >= threshold_for(probabilities, present, level))
        thresholds[name] = threshold_for(probabilities[kept], present[kept], 100)
    return [*thresholds.values()]


def check_positives(
    cases: ImageSet, positive: list[str], sensitivity: float, grouped: bool
) -> None:
    """Whether there are enough of them to set each finding's threshold."""
    fewest, lacking = math.ceil(sensitivity / max(100 - sensitivity, 1) - 1e-9), {}
    for name, truth in zip(positive, cases.targets(positive).T, strict=True):
        having, without = (truth == PRESENT).sum(), (truth == ABSENT).sum()
        if having < fewest or not without:
            lacking[name] = f"{name}: {having} with it, {without} without"
    if lacking:
        others = shlex.quote(",".join(name for name in positive if name not in lacking))
        raise BicrclError(
            f"a threshold for a sensitivity of {sensitivity:g} takes {fewest} "
            f"{'groups' if grouped else 'images'} with the finding, and some without:"
            f"{listing([*lacking.values()])}\nAdd such images, or lower --sensitivity"
            + f", or refer on the others alone with --positive {others}"
            * (len(lacking) < len(positive))
        )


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
