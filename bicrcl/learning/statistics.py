"""The running sums from which the analytic heads are solved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bicrcl.data.targets import Targets
from bicrcl.nn.gram import DenseGram, FactoredGram, Gram, Unsolvable

FIT, HELD_OUT = 0, 1  # the folds: the docs' fit part and calibration part
FACTORED_SHARE = 0.4  # rows to each unit of h, up to which a factor is the quicker form
BORROWED = (0, 0.5, 1)  # the strengths that `Statistics.borrowing` chooses from
MULTI_LABEL = "multi_label"  # among packed sums, if they are of findings
Packed = Mapping[str, Tensor]  # `Statistics` as they are stored: smaller, and never changed


@dataclass
class Statistics:
    """HᵀH and HᵀY, summed apart for two folds.

    The head is solved from both folds. Keeping them apart lets β be cross-validated on every
    class ever seen, with no old image. All is float64, so that what was added can be taken out
    again without a trace in the answers.

    A finding has two columns, for the images that have it and for those that are known not to.
    An image in neither still counts in the one HᵀH that all findings share.
    """

    gram: list[Any]  # a `Gram` for each fold, both of one kind
    cross: Tensor  # [2, width, classes]
    mass: Tensor  # [2, classes]: the sum of each class's weights
    total: Tensor  # [2]: the sum of all weights, retired classes' too
    multi_label: bool = False

    @classmethod
    def empty(
        cls, width: int, device: torch.device, compact: bool = False, multi_label: bool = False
    ) -> "Statistics":
        total = torch.zeros(2, dtype=torch.float64, device=device)
        no_rows, form = total.new_zeros(0, width), FactoredGram if compact else DenseGram.zeros
        gram = [form(no_rows) for _ in total]
        return cls(gram, total.new_zeros(2, width, 0), total.new_zeros(2, 0), total, multi_label)

    @property
    def factored(self) -> bool:
        return isinstance(self.gram[FIT], FactoredGram)

    def make_room(self, images: float) -> None:
        """For so many more. A factor that they would make too large becomes a matrix, for good."""
        if self.factored and images + self._rows > FACTORED_SHARE * self.cross.shape[1]:
            self.gram = [gram.dense() for gram in self.gram]

    @property
    def _rows(self) -> int:
        """Of factored sums."""
        return sum(len(gram.rows) + len(gram.recent) for gram in self.gram)

    def copy(self) -> "Statistics":
        cross, mass, total = (tensor.clone() for tensor in (self.cross, self.mass, self.total))
        return Statistics([gram.copy() for gram in self.gram], cross, mass, total, self.multi_label)

    def tensors(self) -> list[Tensor]:
        """Of dense sums: all that adds up, in tensors that may be written to."""
        for gram in self.gram:
            gram.settle()
        bands = (band for gram in self.gram for band in gram.bands)
        return [*bands, self.cross, self.mass, self.total]

    def grow(self, classes: int) -> None:
        more = 0, classes * (1 + self.multi_label) - self.mass.shape[-1]
        self.cross, self.mass = functional.pad(self.cross, more), functional.pad(self.mass, more)

    def regroup(self, merge: Tensor) -> None:
        """`merge` is a `merge_matrix`."""
        merge = _of_columns(merge, self.multi_label).to(self.cross)
        self.cross, self.mass = self.cross @ merge, self.mass @ merge

    def remove_means(self, classes: Tensor) -> None:
        """Take out what can be told apart of the classes in a mask: their means, not their spread.

        Left in, their images would count against any class that is later learnt in their place.
        """
        if classes.any():
            self.make_room(math.inf)
        for gram, cross, mass in zip(self.gram, self.cross, self.mass, strict=True):
            if (gone := classes & (mass > 0)).any():
                gram.remove((cross[:, gone] / mass[gone].sqrt()).T)

    def add(self, hidden: Tensor, targets: Targets, weights: Tensor, folds: Tensor) -> None:
        """h [N, width], and each image's target, weight and fold [N]."""
        self._change(hidden, targets, weights, folds, 1)

    def remove(self, hidden: Tensor, targets: Targets, weights: Tensor, folds: Tensor) -> None:
        """Undo `add`."""
        self._change(hidden, targets, weights, folds, -1)
        present = self.mass > 1e-9
        self.cross, self.mass = self.cross * present[:, None], self.mass * present

    def _change(
        self, hidden: Tensor, targets: Targets, weights: Tensor, folds: Tensor, sign: int
    ) -> None:
        """An image counts once in HᵀH, and in HᵀY for its class or for each known finding."""
        for fold, gram in enumerate(self.gram):
            own = folds == fold
            root = (weight := weights[own].double()).sqrt()[:, None]
            h = hidden[own].double() * root
            part = targets.take(own.cpu().numpy())
            first = slice(None) if part.again is None else torch.from_numpy(~part.again)
            if sign > 0:
                gram.add(h[first])
            else:
                h[first] = gram.remove(h[first])
            rows, classes = (torch.as_tensor(at, device=h.device) for at in part.columns())
            self.cross[fold].index_add_(1, classes, h[rows].mul_(root[rows]).T, alpha=sign)
            self.mass[fold].index_add_(0, classes, weight[rows], alpha=sign)
            self.total[fold] += sign * weight[first].sum()

    def absorb(self, other: "Statistics") -> None:
        """Add sums of other images, of the same classes."""
        self.make_room(other._rows if other.factored else math.inf)
        for ours, theirs in zip(self.gram, other.gram, strict=True):
            if other.factored:
                ours.add(torch.cat([theirs.rows, theirs.recent]))
            else:
                ours.absorb(theirs)
        self.cross, self.mass = self.cross + other.cross, self.mass + other.mass
        self.total = self.total + other.total

    @property
    def prevalence(self) -> Tensor:
        """[findings]: each one's share of the images that are labelled for it."""
        present, absent = self.mass.sum(0).view(-1, 2).T
        return present / (present + absent).clamp_min(1e-30)

    @property
    def labelled(self) -> Tensor:
        """[findings]: the share of all images that are labelled for each."""
        return self.mass.sum(0).view(-1, 2).sum(1) / self.total.sum()

    @property
    def aims(self) -> Tensor:
        """HᵀY of each fold, [2, width, classes], where Y is as `Targets.wanted` gives it."""
        if not self.multi_label:
            return self.cross
        present, absent = self.cross[..., ::2], self.cross[..., 1::2]
        return present - self.prevalence * (present + absent)

    def solve(self, ridge: float) -> Tensor:
        """Eq. 8. → [width, classes]."""
        return self.gram[FIT].solve(self.aims.sum(0), ridge, self.gram[HELD_OUT])

    def balancing(self, head: Tensor, folds: slice = slice(None)) -> Tensor:
        """[classes, classes]. After `head`, it gives the head for classes of one size.

        Only the classes' means are weighed anew, in HᵀH and in HᵀY; their spreads stay pooled. That
        is a change of low rank, which Woodbury's identity applies with no second solve.
        Findings do not compete, so they need none.
        """
        if self.multi_label:
            return torch.eye(head.shape[1]).to(head)
        sums, mass = self.cross[folds].sum(0), self.mass[folds].sum(0)
        usual = mass.sum() / (mass > 0).sum().clamp_min(1)
        mass = torch.where(mass > 0, mass, usual.clamp_min(1))
        system = ((usual - mass) / mass.square())[:, None] * (sums.T @ head)
        system.diagonal().add_(1)
        return torch.linalg.solve(system, torch.diag(usual / mass))

    def borrowing(self, trial: Tensor) -> Tensor:
        """[findings, findings]. After a head, it lets a finding with few labels lean on the rest.

        Diseases often look alike. So the findings' mean logit is added to each, in proportion to
        its unknown labels, and only as far as that helps the `trial` head on the held-out fold.
        """
        products, shares = trial.T @ (self.gram[HELD_OUT] @ trial), self.labelled
        sizes = products.diagonal().clamp_min(1e-30).sqrt()
        loan = torch.outer(shares / shares.sum() / sizes, (1 - shares) * sizes)
        mixes = torch.eye(len(loan)).to(loan) + loan.new_tensor(BORROWED)[:, None, None] * loan
        mixes *= sizes / (mixes * (products @ mixes)).sum(1, keepdim=True).clamp_min(1e-30).sqrt()
        fits = (mixes * (trial.T @ self.aims[HELD_OUT])).sum(1)
        # Without both sides among the held-out images, nothing can show that it helps.
        best = fits.argmax(0) * (self.mass[HELD_OUT].view(-1, 2) > 0).all(1)
        return mixes[best, :, torch.arange(len(loan))].T

    @property
    def typical_eigenvalue(self) -> float:
        """The mean without the largest, which only reflects that h is not centred.

        A β near that one would shrink everything else away, and the error would look flat.
        """
        gram, direction = self.gram[FIT], self.cross.new_ones(self.cross.shape[1], 1)
        for _ in range(5):
            direction = functional.normalize(gram @ direction, dim=0)
        total, largest = gram.trace, float(direction.T @ (gram @ direction))
        return max(total - largest, 1e-6 * total, 1e-6) / len(direction)

    def cross_validate(
        self, near: float | None = None, likely: float | None = None
    ) -> tuple[float, Tensor]:
        """The β with the least squared error on the held-out fold, and `trial_head` at that β.

        The error has one valley in practice, so this walks to its floor from `near`, in steps
        of four, rather than solve for every β. A `likely` β only saves time: its step is solved
        first, which leaves the factorisation that its neighbours and the head need.
        """
        scale = self.typical_eigenvalue
        steps, gram, aims = range(-8, 9), self.gram[FIT], self.aims

        @cache
        def explained(step: int) -> float:
            """‖Y‖² - ‖Y - HW‖²."""
            try:
                w = gram.solve_roughly(aims[FIT], scale * 4.0**step)
            except Unsolvable:  # β is lost in the rounding
                return -math.inf
            return float((w * (2 * aims[HELD_OUT] - self.gram[HELD_OUT] @ w)).sum())

        if likely:
            explained(round(math.log(likely / scale, 4)))
        step = max(0 if near is None else min(round(math.log(near / scale, 4)), 0), steps[0])
        while explained(step) == -math.inf and step + 1 in steps:
            step += 1
        for direction in (-1, 1):
            while step + direction in steps and (
                explained(step + direction) - explained(step) > 1e-4 * abs(explained(step))
            ):
                step += direction
        return scale * 4.0**step, self.trial_head(scale * 4.0**step)

    def trial_head(self, ridge: float) -> Tensor:
        """The head without the held-out fold."""
        return self.gram[FIT].solve(self.aims[FIT], ridge)

    def pack(self) -> Packed:
        packed = {name: getattr(self, name).cpu() for name in ("cross", "mass", "total")}
        packed |= {MULTI_LABEL: torch.tensor(True)} if self.multi_label else {}
        if self.factored:
            return packed | {f"factor.{fold}": gram.pack() for fold, gram in enumerate(self.gram)}
        for fold, gram in enumerate(self.gram):
            gram.settle()
            packed |= {f"band.{fold}.{at}": band.cpu() for at, band in enumerate(gram.bands)}
        return packed

    @classmethod
    def unpack(cls, packed: Packed, device: torch.device) -> "Statistics":
        """On the CPU, HᵀH is not copied."""
        bands = sum(name.startswith("band.0.") for name in packed)
        gram: list[Gram] = [
            DenseGram(*(packed[f"band.{fold}.{at}"].to(device) for at in range(bands)))
            if bands
            else FactoredGram(packed[f"factor.{fold}"].to(device))
            for fold in (FIT, HELD_OUT)
        ]
        cross, mass, total = (packed[n].to(device, copy=True) for n in ("cross", "mass", "total"))
        return cls(gram, cross, mass, total, MULTI_LABEL in packed)


def merge_matrix(places: list[int], classes: int) -> Tensor:
    """[classes before, classes after], with a 1 at each class's new index. It has none for -1."""
    return (torch.tensor(places)[:, None] == torch.arange(classes)).double()


def _of_columns(merge: Tensor, multi_label: bool) -> Tensor:
    return torch.kron(merge, torch.eye(2).to(merge)) if multi_label else merge


def regrouped(packed: Packed, merge: Tensor) -> Packed:
    """As `Statistics.regroup`. An increment may lack the last classes."""
    known = _of_columns(merge, MULTI_LABEL in packed)[: packed["mass"].shape[-1]]
    return {**packed, **{n: packed[n] @ known.to(packed[n]) for n in ("cross", "mass")}}


def packed(statistics: Mapping[str, Statistics]) -> dict[str, Packed]:
    return {name: sums.pack() for name, sums in statistics.items()}


def unpacked(statistics: Mapping[str, Packed], device: torch.device) -> dict[str, Statistics]:
    return {name: Statistics.unpack(packed, device) for name, packed in statistics.items()}
