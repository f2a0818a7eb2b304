"""The running sums from which the analytic heads are solved."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bicrcl.errors import BicrclError

FIT, HELD_OUT = 0, 1
BAND = 512
Packed = dict[str, Tensor]  # `Statistics` as they are stored: half the size, and never changed


def folds_of(ranks: np.ndarray) -> np.ndarray:
    """Every fifth image of a class is held out, from its second: a class of two has one too."""
    return np.where(ranks % 5 == 1, HELD_OUT, FIT)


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

    def symmetrise(self) -> None:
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

    def pack(self) -> Packed:
        """For storage: a symmetric matrix needs only one triangle."""
        return vars(self) | {"gram": torch.cat(self._lower_rows(), 1)}

    @classmethod
    def unpack(cls, packed: Packed, device: torch.device) -> "Statistics":
        gram, statistics = packed["gram"], cls.empty(packed["cross"].shape[1], device)
        for name in ("cross", "mass", "total"):
            setattr(statistics, name, packed[name].to(device, copy=True))
        rows = statistics._lower_rows()
        for row, stored in zip(rows, gram.split([row.shape[1] for row in rows], 1), strict=True):
            row.copy_(stored)
        statistics.symmetrise()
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
