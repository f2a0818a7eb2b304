"""Add a task to the statistics, then solve the analytic heads and set the gate."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bicrcl.analytic import FIT, HELD_OUT, AnalyticHeads, Statistics
from bicrcl.config import Config
from bicrcl.datasets import ImageSet
from bicrcl.fusion import gate_threshold, symmetric_kl
from bicrcl.team import Team


class Lot(NamedTuple):
    features: Tensor  # [N, 1 or 2 learners, features]
    targets: Tensor  # [N]
    rows: slice  # its place among the task's images


def fit_heads(
    heads: AnalyticHeads,
    statistics: list[Statistics],
    lots: Iterable[Lot],
    images: ImageSet,
    counts: dict[str, int],
    config: Config,
    team: Team,
) -> tuple[list[Statistics], list[float], float]:
    """Set `heads.weights`. Returns the statistics to keep, each β and the gate's threshold.

    `counts` gives every class so far, in order, with its images in this task and earlier ones.
    Every process of the team gets all the lots, and adds up only its share of their rows.
    """
    device = heads.projection.device
    statistics = statistics or [Statistics.empty(heads.width, device)]
    for sums in statistics:
        sums.grow(len(counts))
        if not team.leads:  # earlier tasks must be counted once, not once for each process
            sums.gram.zero_()
            sums.cross.zero_()
    weights, folds = (
        torch.from_numpy(a).to(device) for a in _weights_and_folds(images, counts, config)
    )
    shared = config.radical_statistics == "shared"
    transferred = config.radical_statistics == "transferred"
    first = next(lots := iter(lots))
    running = torch.arange(count := first.features.shape[1], device=device)[None]
    if transferred:  # the radical head inherits the conservative sums, so its features must fit
        heads.drift = (first.features[:, -1] - first.features[:, 0]).mean(0)
    if count > len(statistics) and not shared:
        statistics.append(statistics[0].copy())
    unseen = heads.hidden(first.features[folds[first.rows] == HELD_OUT], running)
    for features, targets, rows in chain([first], lots):
        hidden = heads.hidden(features[team.share], running)
        about = [column[team.share] for column in (targets, weights[rows], folds[rows])]
        for learner in range(max(count, len(statistics))):
            statistics[0 if shared else learner].add(hidden[:, min(learner, count - 1)], *about)
    for sums in statistics:
        team.add_up(sums.gram)
        team.add_up(sums.cross)

    ridges: list[float] = []
    trial, solved = [], []
    for sums in statistics:
        sums.mirror()
        if config.ridge != "auto":
            ridge, head = config.ridge, sums.trial_head(config.ridge)
        elif ridges and transferred:  # nearly the same sums as the conservative learner's
            ridge, head = ridges[0], sums.trial_head(ridges[0])
        else:
            ridge, head = sums.cross_validate(near=ridges[0] if ridges else None)
        ridges.append(ridge)
        trial.append(head)
        solved.append(sums.solve(ridge))
    heads.weights = torch.stack([solved[0], solved[-1]]).float()

    # On images that a head was fitted to, the learners agree far more than they will in use.
    logits = [unseen[:, learner] @ trial[learner].float() for learner in (0, -1)]
    disagreement = symmetric_kl(logits[0], logits[1], config.temperature)
    threshold = float(gate_threshold(disagreement, config.gate_deviations)) if len(unseen) else 0.0
    return statistics[:1] if transferred else statistics, ridges, threshold


def _weights_and_folds(
    images: ImageSet, counts: dict[str, int], config: Config
) -> tuple[np.ndarray, np.ndarray]:
    """Both are fixed when an image arrives: once summed, it cannot be told from the rest."""
    totals = np.array([counts[label] for label in images.labels])
    here = Counter(images.labels)
    ranks = images.ranks() + totals - [here[label] for label in images.labels]
    # Every fifth image of a class, from its second: a class of two is validated too.
    folds = np.where(ranks % 5 == 1, HELD_OUT, FIT)
    return (1 / totals if config.balance_classes else np.ones(len(images))), folds
