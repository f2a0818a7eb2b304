"""Carry a change of labels into the heads and their sums. It needs no image."""

import torch
from torch.nn import functional

from bicrcl.learners import Learners
from bicrcl.relabelling import Changes, rewrite_history


def regroup(learners: Learners, changes: Changes) -> None:
    """A ridge head is linear in its targets, so a merged class's logit is the sum of its parts."""
    before = learners.classes
    rewrite_history(learners.tasks, changes)
    index: dict[str | None, int] = {name: i for i, name in enumerate(learners.classes)}
    places = [index.get(changes.get(name, name), -1) for name in before]
    destinations = torch.tensor(places, device=learners.device)
    merge = functional.one_hot(destinations + 1, len(index) + 1)[:, 1:].float()

    heads, ridges = learners.heads, learners.tasks[-1].ridge
    for head in (learners.conservative_head, learners.radical_head):
        head.weight.data = merge.T @ head.weight
    heads.weights = heads.weights @ merge
    for sums in learners.statistics:
        sums.remove_means(destinations < 0)
        sums.regroup(merge.double())
    if -1 in places:
        solved = [s.solve(ridge) for s, ridge in zip(learners.statistics, ridges, strict=False)]
        heads.weights = torch.stack([solved[0], solved[-1]]).float()
    if len(index) < len(before):
        learners.calibrate(learners.statistics[0].trial_head(ridges[0]))
