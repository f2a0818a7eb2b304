"""Add a task to the statistics, then solve the analytic heads."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bicrcl.analytic import HELD_OUT, AnalyticHeads, Statistics, folds_of
from bicrcl.calibration import Unseen
from bicrcl.config import Config
from bicrcl.datasets import ImageSet
from bicrcl.team import Team

UNSEEN = 2048  # held-out images of a task that are enough to set the thresholds


class Lot(NamedTuple):
    features: Tensor  # [N, 1 or 2 learners, features]
    targets: Tensor  # [N]
    rows: slice  # its place among the task's images


class Fit(NamedTuple):
    statistics: list[Statistics]  # those to keep
    ridges: list[float]
    trial: Tensor  # the conservative head without the held-out fold
    unseen: Unseen


def fit_heads(
    heads: AnalyticHeads,
    statistics: list[Statistics],
    lots: Iterable[Lot],
    images: ImageSet,
    counts: dict[str, int],
    config: Config,
    team: Team,
) -> Fit:
    """Set `heads.weights`.

    `counts` gives every class so far, in order, with its images in this task and earlier ones.
    Every process of the team gets all the lots, and adds up only its share of their rows.
    """
    device = heads.projection.device
    statistics = statistics or [Statistics.empty(heads.width, device)]
    for sums in statistics:
        sums.grow(len(counts))
        if not team.leads:  # earlier tasks must be counted once, not once for each process
            for tensor in sums.tensors():
                tensor.zero_()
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
    held_out: list[tuple[Tensor, Tensor]] = []
    for features, targets, rows in chain([first], lots):
        if sum(len(kept) for kept, _ in held_out) < UNSEEN:
            held_out.append((features[folds[rows] == HELD_OUT], targets[folds[rows] == HELD_OUT]))
        hidden = heads.hidden(features[team.share], running)
        about = [column[team.share] for column in (targets, weights[rows], folds[rows])]
        for learner in range(max(count, len(statistics))):
            statistics[0 if shared else learner].add(hidden[:, min(learner, count - 1)], *about)
    for sums in statistics:
        for tensor in sums.tensors():
            team.add_up(tensor)
    ridges, trial = _solve_heads(heads, statistics, config)

    features, targets = map(torch.cat, zip(*held_out, strict=True))
    hidden = heads.hidden(features, running)
    logits = torch.stack([hidden[:, learner] @ trial[learner].float() for learner in (0, -1)], 1)
    here = torch.from_numpy(np.bincount(images.targets(list(counts)), minlength=len(counts)))
    unseen = Unseen(hidden[:, 0], logits, targets, here.to(device))
    return Fit(statistics[:1] if transferred else statistics, ridges, trial[0], unseen)


def _solve_heads(
    heads: AnalyticHeads, statistics: list[Statistics], config: Config
) -> tuple[list[float], list[Tensor]]:
    """Returns each β, and each head without the held-out fold."""
    ridges: list[float] = []
    trial, solved = [], []
    for sums in statistics:
        sums.mirror()
        if config.ridge != "auto":
            ridge, head = config.ridge, sums.trial_head(config.ridge)
        elif ridges and config.radical_statistics == "transferred":  # nearly the same sums
            ridge, head = ridges[0], sums.trial_head(ridges[0])
        else:
            ridge, head = sums.cross_validate(near=ridges[0] if ridges else None)
        ridges.append(ridge)
        trial.append(head)
        solved.append(sums.solve(ridge))
    heads.weights = torch.stack([solved[0], solved[-1]]).float()
    return ridges, trial


def _weights_and_folds(
    images: ImageSet, counts: dict[str, int], config: Config
) -> tuple[np.ndarray, np.ndarray]:
    """Both are fixed when an image arrives: once summed, it cannot be told from the rest."""
    totals = np.array([counts[label] for label in images.labels])
    here = Counter(images.labels)
    ranks = images.ranks() + totals - [here[label] for label in images.labels]
    return (1 / totals if config.balance_classes else np.ones(len(images))), folds_of(ranks)
