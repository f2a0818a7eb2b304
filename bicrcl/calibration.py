"""Set the temperature of `confidence` and the threshold of `unfamiliar`, with no old image.

Both need scores of images that the head has not seen, from every class. For old classes the
held-out fold's sums give the exact mean and spread of those scores under the newest head.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bicrcl.analytic import FIT, HELD_OUT, Statistics
from bicrcl.familiarity import LEVERAGE_WEIGHT, Familiarity
from bicrcl.fusion import Fusion

FALSE_FLAGS = 0.05
SIMULATED = 4096
TEMPERATURES = (0.01, 10.0)


class Unseen(NamedTuple):
    """A task's held-out images, as heads that were solved without them see them."""

    hidden: Tensor  # [N, width], of the conservative learner
    logits: Tensor  # [N, 2 learners, classes]
    targets: Tensor  # [N]
    counts: Tensor  # [classes]: the task's images, for which these stand


class Calibration(nn.Module):
    """Remembers one number for each held-out image: its unfamiliarity, less its class's level."""

    offsets: Tensor  # [N]
    owners: Tensor  # [N], their classes

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("offsets", torch.zeros(0))
        self.register_buffer("owners", torch.zeros(0, dtype=torch.int64))

    def fit(
        self,
        familiarity: Familiarity,
        fusion: Fusion,
        sums: Statistics,
        trial: Tensor,
        ridge: float,
        counts: Tensor,
        unseen: Unseen | None = None,
    ) -> None:
        """`trial` is the head without the held-out fold, and `counts` each class's images."""
        mass = sums.mass[HELD_OUT]
        if not mass.any():
            familiarity.sensitivity.zero_()
            return
        means = (sums.cross[HELD_OUT].T @ trial) / mass.clamp_min(1e-30)[:, None]
        levels = (1 - means.diagonal()).float()
        familiarity.summarise(sums.gram[FIT], ridge, int(counts.sum()))
        familiarity.set_typical(sums.gram[HELD_OUT], float(sums.total[HELD_OUT]))
        if unseen is not None:
            scores = familiarity.score(unseen.hidden, unseen.logits[:, 0])[:, 0]
            self.offsets = torch.cat([self.offsets, scores - levels[unseen.targets]])
            self.owners = torch.cat([self.owners, unseen.targets])
        familiarity.sensitivity.fill_(self._sensitivity(levels, counts))

        old = (counts if unseen is None else counts - unseen.counts) * (mass > 0)
        samples = [_simulate(means, _variance(sums, trial, means), old)] if old.any() else []
        if unseen is not None and len(unseen.targets):
            weights = _shares(unseen.targets, unseen.counts)
            samples.append((fusion.fused(unseen.logits)[0], unseen.targets, weights))
        logits, targets, weights = map(torch.cat, zip(*samples, strict=True))
        fusion.calibrated.fill_(fit_temperature(logits, targets, weights, len(self.offsets)))

    def regroup(self, destinations: Tensor) -> None:
        """`destinations` [classes] gives each class's new index, or -1 if it is retired."""
        owners = destinations[self.owners]
        self.offsets, self.owners = self.offsets[owners >= 0], owners[owners >= 0]

    def _sensitivity(self, levels: Tensor, counts: Tensor) -> float:
        if not (size := len(self.offsets)):
            return 0.0
        scores, order = (self.offsets + levels[self.owners]).sort(stable=True)
        below = _shares(self.owners, counts)[order].double().cumsum(0)
        # A new image is as likely to fall in any of the size + 1 gaps between these.
        wanted = (1 - FALSE_FLAGS) * (size + 1) / size * below[-1]
        threshold = scores[min(int(torch.searchsorted(below, wanted)), size - 1)]
        return 1 / max(float(threshold), LEVERAGE_WEIGHT)


def fit_temperature(logits: Tensor, targets: Tensor, weights: Tensor, evidence: int) -> float:
    """The one with the least cross-entropy. `evidence` is the number of real images behind these.

    The targets are softened as in Platt's scaling: a few images with no mistake among them are
    no ground for certainty.
    """
    doubt = 1 / (evidence + 2)
    aim = (1 - doubt) * logits.gather(1, targets[:, None])[:, 0] + doubt * logits.mean(1)
    low, high = TEMPERATURES
    for _ in range(20):  # the loss is convex in 1 / T, and this is the sign of its slope
        middle = math.sqrt(low * high)
        expected = (torch.softmax(logits / middle, 1) * logits).sum(1)
        low, high = (middle, high) if weights @ (expected - aim) > 0 else (low, middle)
    return middle


def _shares(targets: Tensor, counts: Tensor) -> Tensor:
    """How many of its class's images each row stands for."""
    return (counts[targets] / torch.bincount(targets, minlength=len(counts))[targets]).float()


def _variance(sums: Statistics, trial: Tensor, means: Tensor) -> Tensor:
    """The scale of `_simulate`'s noise that gives the held-out logits' spread within classes."""
    mass = sums.mass[HELD_OUT]
    within = (trial * (sums.gram[HELD_OUT] @ trial)).sum() - mass @ means.square().sum(1)
    shape = 1 - _odds(means).square().sum(1)
    return within.clamp_min(0) / sums.total[HELD_OUT] * mass.sum() / (mass @ shape + 1e-12)


def _odds(means: Tensor) -> Tensor:
    return functional.normalize(means.clamp_min(0.04 / len(means)), p=1)


def _simulate(means: Tensor, variance: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, targets and weights that stand in for `counts` images of each class.

    The noise has a multinomial's covariance, diag(p) - ppᵀ, so it lies between a class and those
    that it is confused with. One covariance for all would hide the errors of the hard classes.
    """
    quantiles = (torch.arange(SIMULATED, device=counts.device) + 0.5) / SIMULATED
    targets = torch.searchsorted(counts.cumsum(0) / counts.sum(), quantiles)
    odds = _odds(means).float()[targets]
    noise = torch.randn(odds.shape, generator=torch.Generator().manual_seed(0)).to(odds)
    noise *= odds.sqrt()
    noise -= odds * noise.sum(1, keepdim=True)
    logits = means.float()[targets] + float(variance.sqrt()) * noise
    return logits, targets, _shares(targets, counts)
