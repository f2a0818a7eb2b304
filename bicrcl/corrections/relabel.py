"""Carry a change of labels into the heads and their sums. It needs no image."""

import torch
from torch import Tensor

from bicrcl.config import Config
from bicrcl.data.targets import Findings
from bicrcl.errors import BicrclError
from bicrcl.history.labels import Changes, rewrite_history
from bicrcl.learning.calibration import calibrate
from bicrcl.learning.ledger import Page
from bicrcl.learning.ridge import balanced, refit, solve_heads
from bicrcl.learning.state import RunState
from bicrcl.learning.statistics import FIT, merge_matrix, packed, regrouped, unpacked
from bicrcl.nn.network import Network


def regroup(network: Network, state: RunState, changes: Changes, config: Config) -> None:
    """A ridge head is linear in its targets, so a combined class's logit is its parts' sum."""
    before, device = state.classes, network.device
    if config.multi_label:
        _check_apart(state, changes)
    rewrite_history(state.tasks, changes)
    index: dict[str | None, int] = {name: i for i, name in enumerate(state.classes)}
    places = [index.get(changes.get(name, name), -1) for name in before]
    if places == list(range(len(before))):  # only the names have changed
        return
    heads, ridges = network.heads, state.tasks[-1].ridge
    statistics, retired = unpacked(state.statistics, device), -1 in places
    if retired and not config.multi_label:  # no task's own sums hold the means that go
        state.increments = {}
    merge = move_classes(network, state, places)
    if config.multi_label:  # an image stays when a finding of it goes, and prevalences change
        for learnt in statistics.values():
            learnt.regroup(merge)
        refit(network, state, statistics, config)
        return
    sums, fit = statistics["conservative"], slice(FIT, FIT + 1)
    trial = None if retired else balanced(sums, sums.trial_head(ridges[0]), config, fit)
    for learnt in statistics.values():
        learnt.remove_means(torch.tensor(places, device=device) < 0)
        learnt.regroup(merge)
    state.statistics = packed(statistics)
    if trial is None:
        heads.weights = solve_heads(statistics, ridges, config)
        calibrate(network, state, sums, balanced(sums, sums.trial_head(ridges[0]), config, fit))
    else:
        heads.weights = heads.weights @ merge.float()
        if len(index) < len(before):
            calibrate(network, state, sums, trial @ merge)


def _check_apart(state: RunState, changes: Changes) -> None:
    """The sums of two findings add up to one's only if no image is labelled for both."""
    for label in set(state.holdings.labels):
        names = sorted(label.known) if isinstance(label, Findings) else []
        becomes = [changes.get(name, name) for name in names]
        if both := [
            n for n, new in zip(names, becomes, strict=True) if new and becomes.count(new) > 1
        ]:
            raise BicrclError(
                f"--rename cannot combine {' and '.join(both)}, since some images are labelled for "
                "both. --retire them, and give the images again with one finding of a new name"
            )


def move_classes(network: Network, state: RunState, places: list[int]) -> Tensor:
    """In all but the sums and the analytic heads. `places` has each one's new index, or -1.

    Returns the same as a `merge_matrix`.
    """
    merge = merge_matrix(places, len(state.classes)).to(network.device)
    if places == list(range(len(places))):  # so that no stored increment need be written again
        return merge
    for head in network.cosine_heads:
        head.weight.data = merge.T.float() @ head.weight
    network.fusion.regroup(merge)
    state.ledger = {k: Page(**page).regrouped(places)._asdict() for k, page in state.ledger.items()}
    state.increments = {k: regrouped(added, merge) for k, added in state.increments.items()}
    return merge
