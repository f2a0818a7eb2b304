"""The analytic heads: ridge regression on randomly projected features, from running sums."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bicrcl.config import Config
from bicrcl.errors import BicrclError
from bicrcl.familiarity import Familiarity

FIT, HELD_OUT = 0, 1
BAND = 512


def folds_of(ranks: np.ndarray) -> np.ndarray:
    """Every fifth image of a class is held out, from its second: a class of two has one too."""
    return np.where(ranks % 5 == 1, HELD_OUT, FIT)


class AnalyticHeads(nn.Module):
    """Both learners' heads, on one projection. The exported heads graph is traced from this."""

    centre: Tensor
    spread: Tensor
    drift: Tensor  # how far the radical learner's mean φ lies from the conservative's
    projection: Tensor
    weights: Tensor  # [2 learners, width, classes]

    def __init__(
        self, features: int, token_width: int, config: Config, generator: torch.Generator
    ) -> None:
        super().__init__()
        projection = 5 * token_width if config.projection == "auto" else config.projection
        self.token_width, self.direct = token_width, config.direct_features
        self.width = projection + features * self.direct
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))
        self.register_buffer("drift", torch.zeros(features))
        self.register_buffer("projection", torch.randn(features, projection, generator=generator))
        self.register_buffer("weights", torch.zeros(2, self.width, 0))
        self.familiarity = Familiarity(self.width)

    def fit_standardiser(self, features: Tensor) -> None:
        """From φ [N, features]. A dimension that hardly varies here is not blown up."""
        variance = features.var(0, correction=0)
        # Each token has its own floor: one may vary far less than another, yet say as much.
        typical = variance.view(-1, self.token_width).mean(1).repeat_interleave(self.token_width)
        floor = 0.1 * typical + 1e-8 * features.square().mean() + 1e-12
        self.centre, self.spread = features.mean(0), (variance + floor).sqrt()

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.spread

    def project(self, features: Tensor) -> Tensor:
        """Eq. 6. φ [..., features] → h [..., width]."""
        features = self.standardise(features)
        projected = features @ self.projection
        if not self.direct:
            return torch.relu(projected)
        # ReLU(u) = (u + |u|) / 2, and u is only a noisy copy of φ. So give φ itself, at the
        # energy that u would have, and project for the other half.
        return torch.cat([features * projected.shape[-1] ** 0.5, projected.abs()], -1) / 2

    def hidden(self, features: Tensor, learner: Tensor) -> Tensor:
        """φ [N, K, features] and learner [1 or N, K] → h [N, K, width], corrected for drift."""
        return self.project(features - learner[..., None].to(features.dtype) * self.drift)

    def forward(self, features: Tensor, learner: Tensor) -> tuple[Tensor, Tensor]:
        """φ [N, K, features], learner [1 or N, K] → logits [N, K, classes], unfamiliarity [N, 1].

        Unfamiliarity comes from the first learner listed, and is set for the conservative one.
        """
        hidden = self.hidden(features, learner)
        conservative, radical = hidden @ self.weights[0], hidden @ self.weights[1]
        logits = torch.where(learner[..., None] == 0, conservative, radical)
        return logits, self.familiarity(hidden[:, 0], logits[:, 0])


@dataclass
class Statistics:
    """HᵀH and HᵀY in float64, summed apart for two folds.

    The head is solved from both folds. Keeping them apart lets β be cross-validated on every
    class ever seen, with no old image.
    """

    gram: Tensor  # [2, width, width]
    cross: Tensor  # [2, width, classes]
    mass: Tensor  # [2, classes]: the sum of each class's weights
    total: Tensor  # [2]: the sum of all weights, retired classes' too

    @classmethod
    def empty(cls, width: int, device: torch.device) -> "Statistics":
        gram = torch.zeros(2, width, width, dtype=torch.float64, device=device)
        return cls(gram, gram.new_zeros(2, width, 0), gram.new_zeros(2, 0), gram.new_zeros(2))

    def copy(self) -> "Statistics":
        return Statistics(*(tensor.clone() for tensor in self.tensors()))

    def tensors(self) -> list[Tensor]:
        return list(vars(self).values())

    def grow(self, classes: int) -> None:
        self.cross = functional.pad(self.cross, (0, classes - self.cross.shape[-1]))
        self.mass = functional.pad(self.mass, (0, classes - self.mass.shape[-1]))

    def regroup(self, merge: Tensor) -> None:
        """`merge` [classes, new classes] has a 1 where a class becomes a new one, or part of it."""
        self.cross, self.mass = self.cross @ merge, self.mass @ merge

    def remove_means(self, classes: Tensor) -> None:
        """Take out what can be told apart of the classes in a mask: their means, not their spread.

        Left in, their images would count against any class that is later learnt in their place.
        """
        for gram, cross, mass in zip(self.gram, self.cross, self.mass, strict=True):
            if (gone := classes & (mass > 0)).any():
                roots = cross[:, gone] / mass[gone].sqrt()
                gram.addmm_(roots, roots.T, alpha=-1)

    def add(self, hidden: Tensor, targets: Tensor, weights: Tensor, folds: Tensor) -> None:
        """h [N, width], and each image's class, weight and fold [N]."""
        root = weights.double().sqrt()[:, None]
        for fold in (FIT, HELD_OUT):
            rows = folds == fold
            h = hidden[rows].double() * root[rows]
            for start in range(0, h.shape[1], BAND):  # the lower triangle is half the work
                end = start + BAND
                self.gram[fold, start:end, :end].addmm_(h[:, start:end].T, h[:, :end])
            self.cross[fold].index_add_(1, targets[rows], (h * root[rows]).T)
            self.mass[fold].index_add_(0, targets[rows], weights[rows].double())
            self.total[fold] += weights[rows].double().sum()

    def mirror(self) -> None:
        """Fill the upper triangle from the lower. `add` leaves that to be done once, before use."""
        for start in range(0, self.gram.shape[-1], BAND):
            band = slice(start, start + BAND)
            self.gram[:, :start, band] = self.gram[:, band, :start].mT
            square = self.gram[:, band, band]
            square.copy_(square.tril() + square.tril(-1).mT)

    def solve(self, ridge: float) -> Tensor:
        """Eq. 8. → [width, classes]."""
        return _solve(self.gram.sum(0), self.cross.sum(0), ridge)

    def cross_validate(self, near: float | None = None) -> tuple[float, Tensor]:
        """The β with the least squared error on the held-out fold, and `trial_head` at that β.

        The error has one valley in practice, so this walks to its floor from `near`, in steps
        of four, rather than solve for every β.
        """
        scale = _typical_eigenvalue(self.gram[FIT])

        @cache
        def head(step: int) -> Tensor:
            return self.trial_head(scale * 4.0**step)

        @cache
        def explained(step: int) -> float:
            """‖Y‖² - ‖Y - HW‖²."""
            w = head(step)
            return float((w * (2 * self.cross[HELD_OUT] - self.gram[HELD_OUT] @ w)).sum())

        step = 0 if near is None else min(max(round(math.log(near / scale, 4)), -8), 0)
        for direction in (-1, 1):
            while abs(step + direction) <= 8 and (
                explained(step + direction) - explained(step) > 1e-4 * abs(explained(step))
            ):
                step += direction
        return scale * 4.0**step, head(step)

    def trial_head(self, ridge: float) -> Tensor:
        """The head without the held-out fold. It is only scored, so float32 will often do."""
        gram = self.gram[FIT]
        dtype = torch.float32 if gram.trace() < 1e6 * ridge else torch.float64
        return _solve(gram.to(dtype, copy=True), self.cross[FIT].to(dtype), ridge).double()

    def pack(self) -> dict[str, Tensor]:
        """For storage: a symmetric matrix needs only one triangle."""
        return vars(self) | {"gram": torch.cat(self._lower_rows(), 1)}

    @classmethod
    def unpack(cls, packed: dict[str, Tensor], device: torch.device) -> "Statistics":
        gram, statistics = packed["gram"], cls.empty(packed["cross"].shape[1], device)
        for name in ("cross", "mass", "total"):
            setattr(statistics, name, packed[name].to(device, copy=True))
        rows = statistics._lower_rows()
        for row, stored in zip(rows, gram.split([row.shape[1] for row in rows], 1), strict=True):
            row.copy_(stored)
        statistics.mirror()
        return statistics

    def _lower_rows(self) -> list[Tensor]:
        return [self.gram[:, row, : row + 1] for row in range(self.gram.shape[-1])]


def _typical_eigenvalue(gram: Tensor) -> float:
    """The mean without the largest, which only reflects that h is not centred.

    A β near that one would shrink everything else away, and the error would look flat.
    """
    direction = gram.new_ones(len(gram))
    for _ in range(5):
        direction = functional.normalize(gram @ direction, dim=0)
    total, largest = float(gram.trace()), float(direction @ gram @ direction)
    return max(total - largest, 1e-6 * total, 1e-6) / len(gram)


def _solve(gram: Tensor, cross: Tensor, ridge: float) -> Tensor:
    """(gram + βI)⁻¹ cross by Cholesky. `gram` is overwritten."""
    gram.diagonal().add_(ridge)
    # The transpose is the same matrix in the order that LAPACK works in, which saves a copy.
    factor, failed = gram.mT, torch.zeros((), dtype=torch.int32, device=gram.device)
    torch.linalg.cholesky_ex(factor, out=(factor, failed))
    if failed:
        raise BicrclError(f"the analytic head cannot be solved with ridge = {ridge:g}; raise it")
    half = torch.linalg.solve_triangular(factor, cross, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)
