"""Carry a change of labels into the heads and their sums. It needs no image."""

import torch
from torch.nn import functional

from bicrcl.learning.calibration import calibrate
from bicrcl.learning.fitting import solve_heads
from bicrcl.learning.state import RunState
from bicrcl.learning.statistics import Statistics
from bicrcl.metrics.relabelling import Changes, rewrite_history
from bicrcl.nn.network import Network


def regroup(network: Network, state: RunState, changes: Changes) -> None:
    """A ridge head is linear in its targets, so a merged class's logit is the sum of its parts."""
    before, device = state.classes, network.device
    rewrite_history(state.tasks, changes)
    index: dict[str | None, int] = {name: i for i, name in enumerate(state.classes)}
    places = [index.get(changes.get(name, name), -1) for name in before]
    if places == list(range(len(before))):  # only the names have changed
        return
    destinations = torch.tensor(places, device=device)
    merge = functional.one_hot(destinations + 1, len(index) + 1)[:, 1:].float()

    heads, ridges = network.heads, state.tasks[-1].ridge
    for head in network.cosine_heads:
        head.weight.data = merge.T @ head.weight
    statistics = {name: Statistics.unpack(p, device) for name, p in state.statistics.items()}
    for sums in statistics.values():
        sums.remove_means(destinations < 0)
        sums.regroup(merge.double())
    heads.weights = solve_heads(statistics, ridges) if -1 in places else heads.weights @ merge
    state.statistics = {name: sums.pack() for name, sums in statistics.items()}
    if len(index) < len(before):
        sums = statistics["conservative"]
        calibrate(network, state, sums, sums.trial_head(ridges[0]))
