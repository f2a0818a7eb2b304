"""Set the temperature of `confidence` and the threshold of `unfamiliar`, with no old image.

Both need the scores of images that the head has not seen, from every class. The newest task's are
at hand. The rest are simulated: the held-out fold's sums give their exact means and pooled spread.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bicrcl.analytic import FIT, HELD_OUT, Statistics, folds_of
from bicrcl.familiarity import LEVERAGE_WEIGHT, Familiarity, score
from bicrcl.fusion import Fusion
from bicrcl.simulation import LogitModel

FALSE_FLAGS = 0.05
SIMULATED = 4096
QUANTILES = 128
TEMPERATURES = (0.01, 10.0)


class Unseen(NamedTuple):
    """A task's held-out images, as heads that were solved without them see them."""

    hidden: Tensor  # [N, width], of the conservative learner
    logits: Tensor  # [N, 2 learners, classes]
    targets: Tensor  # [N]
    counts: Tensor  # [classes]: the task's images, for which these stand


class Sample(NamedTuple):
    """Held-out images, real or simulated. Each row stands for `weights` training images."""

    conservative: Tensor  # logits [N, classes]
    fused: Tensor  # the same shape
    leverages: Tensor
    targets: Tensor
    weights: Tensor


class Calibration(nn.Module):
    leverages: Tensor  # quantiles over all held-out images so far; the sums give only the mean
    rivalry: Tensor  # of `LogitModel`, averaged over the tasks

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("leverages", torch.ones(QUANTILES))
        self.register_buffer("rivalry", torch.tensor(0.5))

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
        if not sums.mass[HELD_OUT].any():
            familiarity.sensitivity.zero_()
            return
        familiarity.summarise(sums.gram[FIT], ridge, int(counts.sum()))
        familiarity.set_typical(sums.gram[HELD_OUT], float(sums.total[HELD_OUT]))
        samples, model = [], LogitModel(sums, trial)
        if unseen and (found := model.rivalry(unseen.logits[:, 0], unseen.targets)) is not None:
            self.rivalry.lerp_(self.rivalry.new_tensor(found), unseen.counts.sum() / counts.sum())
        old = (counts if unseen is None else counts - unseen.counts) * (sums.mass[HELD_OUT] > 0)
        if old.any():
            classes = torch.arange(len(old), device=old.device)
            targets = _quantiles(classes, old, _levels(SIMULATED, old))
            # Mistakes lie further out than the threshold, where real tails are heavier than
            # Gaussian ones. More rival noise makes up for that.
            logits, fused = (
                model.draw(targets, float(self.rivalry) ** power) for power in (1, 0.5)
            )
            leverages = self.leverages.repeat(SIMULATED // QUANTILES)
            samples.append(Sample(logits, fused, leverages, targets, _shares(targets, old)))
        if unseen is not None and len(unseen.targets):
            fused, _ = fusion.fused(unseen.logits)
            leverages, targets = familiarity.leverage(unseen.hidden)[:, 0], unseen.targets
            weights = _shares(targets, unseen.counts)
            samples.append(Sample(unseen.logits[:, 0], fused, leverages, targets, weights))
        sample = Sample(*map(torch.cat, zip(*samples, strict=True)))

        folds = np.concatenate([folds_of(np.arange(count)) for count in counts.tolist()])
        evidence = max(int((folds == HELD_OUT).sum()), 1)
        fusion.calibrated.fill_(
            fit_temperature(sample.fused, sample.targets, sample.weights, evidence)
        )
        # A new image is as likely to fall in any of the n + 1 gaps between n held-out ones.
        level = counts.new_tensor(
            [(1 - FALSE_FLAGS) * (evidence + 1) / evidence], dtype=torch.float
        )
        scores = score(sample.conservative, sample.leverages[:, None])[:, 0]
        threshold = _quantiles(scores, sample.weights, level.clamp_max(0.995))[0]
        familiarity.sensitivity.fill_(1 / max(float(threshold), LEVERAGE_WEIGHT))
        self.leverages = _quantiles(sample.leverages, sample.weights, _levels(QUANTILES, counts))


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


def _levels(count: int, like: Tensor) -> Tensor:
    return (torch.arange(count, device=like.device) + 0.5) / count


def _quantiles(values: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    values, order = values.sort(stable=True)
    below = weights[order].double().cumsum(0)
    return values[torch.searchsorted(below, levels.double() * below[-1])]
