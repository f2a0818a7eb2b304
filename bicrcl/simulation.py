"""Logits that stand in for held-out images which are gone, drawn from the moments of their sums."""

import torch
from torch import Tensor
from torch.nn import functional

from bicrcl.analytic import HELD_OUT, Statistics


class LogitModel:
    """Each class's exact mean, plus noise of two kinds that have the exact total variance.

    *Shared* noise has the pooled covariance. *Rival* noise has a multinomial's, diag(p) - ppᵀ: it
    moves a class's logit to those that it is confused with. The first alone hides the mistakes of
    the hard classes and the second overstates them, so `rivalry` mixes the two.
    """

    def __init__(self, sums: Statistics, head: Tensor) -> None:
        mass = sums.mass[HELD_OUT]
        self.means = (sums.cross[HELD_OUT].T @ head) / mass.clamp_min(1e-30)[:, None]
        scatter = head.T @ sums.gram[HELD_OUT] @ head - (self.means.T * mass) @ self.means
        self.covariance = scatter / sums.total[HELD_OUT]
        self.odds = functional.normalize(self.means.clamp_min(0.04 / len(mass)), p=1)
        unit = mass @ (1 - self.odds.square().sum(1)) / mass.sum()
        self.rival_variance = self.covariance.trace().clamp_min(0) / unit.clamp_min(1e-9)

    def draw(self, targets: Tensor, rivalry: float) -> Tensor:
        """[N] → logits [N, classes], the same on every call."""
        shape, generator = (2, len(targets), len(self.means)), torch.Generator().manual_seed(0)
        first, second = torch.randn(shape, generator=generator).to(self.means)
        values, directions = torch.linalg.eigh(self.covariance)
        shared = first @ (directions * values.clamp_min(0).sqrt()) @ directions.T
        rival = second * (self.rival_variance * self.odds[targets]).sqrt()
        rival -= self.odds[targets] * rival.sum(1, keepdim=True)
        rivalry *= len(self.means) > 1
        return (self.means[targets] + (1 - rivalry) ** 0.5 * shared + rivalry**0.5 * rival).float()

    def rivalry(self, logits: Tensor, targets: Tensor) -> float | None:
        """The mix that puts as much of the noise on an image's own logit as these real rows do."""
        noise, odds = logits - self.means[targets], self.odds[targets]
        own = functional.one_hot(targets, len(self.means))
        real = (noise.square() * own).sum() / noise.square().sum()
        shared = self.covariance.diagonal()[targets].mean() / self.covariance.trace()
        rival = (odds * (1 - odds) * own).sum() / (odds * (1 - odds)).sum()
        if not (rival - shared > 0.05 and real.isfinite()):  # as with two classes
            return None
        return float(((real - shared) / (rival - shared)).clamp(0, 1))
