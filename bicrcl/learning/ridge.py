"""The ridge fit: add a task to the sums, choose β, and solve the analytic heads (Eq. 8)."""

from typing import NamedTuple

import torch
from torch import Tensor

from bicrcl.config import Config
from bicrcl.learning.calibration import HeldOut, calibrate
from bicrcl.learning.distributed import DistributedContext
from bicrcl.learning.rows import RowTable
from bicrcl.learning.state import RunState
from bicrcl.learning.statistics import FIT, HELD_OUT, Packed, Statistics, packed
from bicrcl.nn.adapters import CONSERVATIVE, RADICAL, forward_transfer
from bicrcl.nn.gram import RECENT
from bicrcl.nn.network import Network

CHUNK = 1024  # rows to work on at once
HELD_OUT_IMAGES = 2048  # of a task: enough to set the thresholds


class Fit(NamedTuple):
    weights: Tensor  # [2 learners, width, classes]
    ridges: list[float]  # of each head that was solved
    kept: dict[str, Statistics]  # the sums for the next task
    added: dict[str, Packed]  # this task's part of them, if that was asked for
    earlier: Statistics  # the conservative sums from before the task
    conservative: Statistics
    trial: Tensor  # the conservative head without the held-out fold
    held_out: HeldOut


def feeds(config: Config, radical_differs: bool, radical_has_sums: bool) -> list[tuple[str, int]]:
    """Which sums take which learner's features. The last learner that runs is the radical one."""
    if config.radical_statistics == "shared":
        return [("conservative", 0), ("conservative", -1)][: 1 + radical_differs]
    return [("conservative", 0), ("radical", -1)][: 1 + (radical_differs or radical_has_sums)]


def lasting_learners(config: Config) -> int:
    """How many keep their rows and their sums. Transferred sums are copied anew for every task."""
    return 1 if config.radical_statistics == "transferred" else 2


def sums_from(stored: Packed | None, table: RowTable, classes: int, compact: bool) -> Statistics:
    """A copy of the `stored` ones, or empty ones, with room for so many classes."""
    if stored:
        sums = Statistics.unpack(stored, table.device)
    else:
        multi_label = table.rows.targets.multi_label
        sums = Statistics.empty(table.heads.width, table.device, compact, multi_label)
    sums.grow(classes)
    return sums


def fit_heads(
    table: RowTable, state: RunState, config: Config, distributed: DistributedContext, apart: bool
) -> Fit:
    """Add the last task's rows to copies of the sums. With `apart`, also add them up by themselves.

    Every process has all the rows, and adds up only its shard of them.
    """
    classes, count = len(state.classes), len(table.rounded)
    count -= 0 if (again := table.rows.targets.again) is None else int(again.sum())
    stored = {"conservative": None, **state.statistics}
    sums = {
        name: sums_from(own, table, classes, config.compact_sums) for name, own in stored.items()
    }
    earlier = sums["conservative"].copy()
    fed = feeds(config, table.rounded.shape[1] > 1, "radical" in sums)
    kept = {name for name, _ in fed[: lasting_learners(config)]}
    added = {name: sums_from(None, table, classes, True) for name in kept if apart}
    for learnt in (*sums.values(), *added.values()):
        learnt.make_room(count * sum(name == "conservative" for name, _ in fed))
    if sums["conservative"].factored or count <= RECENT:  # too little work to share out
        distributed = DistributedContext()
    elif not distributed.is_main:  # earlier tasks must count once, not once for each process
        sums = {name: sums_from(None, table, classes, False) for name in sums}
    sums |= {name: sums["conservative"].copy() for name, _ in fed if name not in sums}
    for some in torch.arange(len(table.rounded)).split(CHUNK):
        rows, hidden = table.take(some)
        for statistics, part in ((sums, distributed.shard), (added, slice(None))):
            about = rows.targets.take(part), rows.weights[part], rows.folds[part]
            for name, learner in fed:
                if name in statistics:
                    statistics[name].add(hidden[part, learner], *about)
    if distributed.world_size > 1:
        for tensor in (tensor for learnt in sums.values() for tensor in learnt.tensors()):
            distributed.all_reduce(tensor)
    increments = {name: added.pop(name).pack() for name in sorted(added)}
    near = state.tasks[-2].ridge[0] if len(state.tasks) > 1 else None
    ridges, trials = choose_ridges(sums, config, near)
    weights, trials = _with_borrowing(sums, solve_heads(sums, ridges, config), trials)
    sums = {name: learnt for name, learnt in sums.items() if name in kept}  # frees the other
    held_out = _score_held_out(table, trials, classes)
    conservative = sums["conservative"]
    return Fit(weights, ridges, sums, increments, earlier, conservative, trials[0], held_out)


def _score_held_out(table: RowTable, trials: list[Tensor], classes: int) -> HeldOut:
    plain = table.rows.plain
    some = torch.nonzero(plain & (table.rows.folds == HELD_OUT))[:HELD_OUT_IMAGES, 0]
    rows, hidden = table.take(some)
    logits = torch.stack([hidden[:, at] @ trials[at] for at in (0, -1)], 1).float()
    classes = 1 if rows.targets.multi_label else classes
    counts = torch.bincount(table.rows.classes[plain], minlength=classes).to(table.device)
    return HeldOut(hidden[:, 0].float(), logits, rows.classes, rows.folds, counts)


def choose_ridges(
    statistics: dict[str, Statistics], config: Config, near: float | None
) -> tuple[list[float], list[Tensor]]:
    """β, and the head without the held-out fold, for each learner that has sums.

    The search starts `near` the last β, unless the result must not depend on the history.
    It scores heads that are not balanced, where a few images of a rare class cannot sway it.
    """
    ridges, trials = list[float](), []
    for sums in statistics.values():
        if config.ridge != "auto":
            ridge, trial = config.ridge, sums.trial_head(config.ridge)
        elif ridges and config.radical_statistics == "transferred":  # nearly the same sums
            ridge, trial = ridges[0], sums.trial_head(ridges[0])
        else:
            start = [*ridges, near if config.folds == "rank" else None][0]
            ridge, trial = sums.cross_validate(start, likely=start or near)
        ridges.append(ridge)
        trials.append(balanced(sums, trial, config, slice(FIT, FIT + 1)))
    return ridges, trials


def solve_heads(statistics: dict[str, Statistics], ridges: list[float], config: Config) -> Tensor:
    """Eq. 8 → [2 learners, width, classes]. With no sums of its own, the radical is the other."""
    solved = [
        balanced(sums, sums.solve(ridge), config)
        for sums, ridge in zip(statistics.values(), ridges, strict=False)
    ]
    return torch.stack([solved[0], solved[-1]]).float()


def _with_borrowing(
    statistics: dict[str, Statistics], weights: Tensor, trials: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    if not statistics["conservative"].multi_label:
        return weights, trials
    mixes = [*map(Statistics.borrowing, statistics.values(), trials)]
    weights = weights @ torch.stack([mixes[0], mixes[-1]]).float()
    return weights, [*map(torch.matmul, trials, mixes)]


def balanced(sums: Statistics, head: Tensor, config: Config, folds: slice = slice(None)) -> Tensor:
    return head @ sums.balancing(head, folds) if config.balance_classes == "means" else head


def refit(network: Network, state: RunState, sums: dict[str, Statistics], config: Config) -> None:
    """Take sums that have changed with no new task, and all that follows from them."""
    last = state.tasks[-1]
    last.ridge, trials = choose_ridges(sums, config, last.ridge[0])
    weights = solve_heads(sums, last.ridge, config)
    network.heads.weights, trials = _with_borrowing(sums, weights, trials)
    if config.radical_statistics == "transferred":  # its own rows of the last task are not kept
        forward_transfer(*map(network.encoder.adapter, (CONSERVATIVE, RADICAL)))
        network.heads.drift = torch.zeros_like(network.heads.drift)
    state.statistics = packed(sums)
    calibrate(network, state, sums["conservative"], trials[0])
