"""HᵀH, held as a matrix or, while it is of few images, as a factor of it.

A change makes either form anew, so it can stay in its file and be shared by copies. A few new rows
are kept beside it, and Woodbury's identity adds them to a solution. The heads from before and after
a small task, and those of both learners, thus all come from one Cholesky factorisation.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from bicrcl.errors import BicrclError

BAND = 384  # rows of the matrix in one tensor. It is part of the file format
RECENT = 256  # rows, beyond which it is quicker to factorise again
GONE = 0.05  # the share of a direction that may be left by rounding alone
Solver = Callable[[Tensor], Tensor]  # columns → (a matrix + βI)⁻¹ columns


class Unsolvable(BicrclError):
    """β is smaller than the rounding in the sums."""


@dataclass(eq=False)
class _Factorisation:
    """The last one of a settled part. All the copies that have that part share it."""

    made_for: object = None
    solver: Solver | None = None


class Gram(ABC):
    """A settled part, in a subclass's form, plus the products of the `recent` rows."""

    def __init__(self, like: Tensor) -> None:
        self.recent, self._last = like.new_zeros(0, like.shape[1]), _Factorisation()

    def copy(self) -> Self:
        return copy.copy(self)

    def add(self, rows: Tensor) -> None:
        self.recent = torch.cat([self.recent, rows])
        if len(self.recent) > RECENT:
            self.settle()

    def settle(self) -> None:
        """Take in the recent rows. The settled part is made anew, and shared with no copy."""
        self._last.made_for = self._last.solver = None  # its memory is needed
        rows = self.recent
        self._changed()
        self._take_in(rows)

    @property
    def trace(self) -> float:
        return float(self._trace() + self.recent.square().sum())

    def __matmul__(self, columns: Tensor) -> Tensor:
        columns = columns.to(self.recent.dtype)
        return self._times(columns) + self.recent.T @ (self.recent @ columns)

    def solve(self, cross: Tensor, ridge: float, other: Self | None = None) -> Tensor:
        """(this + other + βI)⁻¹ cross."""
        parts, last = [self] if other is None else [self, other], self._last
        if last.made_for != (wanted := (ridge, other and other._last)):
            last.made_for = last.solver = None  # so that there are never two
            last.solver, last.made_for = self._solver(parts, ridge), wanted
        assert last.solver
        rows = torch.cat([part.recent for part in parts])
        solved = last.solver(torch.cat([cross, rows.T], 1))
        solved, moved = solved.split([cross.shape[1], len(rows)], 1)
        if len(rows):
            inner = rows @ moved
            inner.diagonal().add_(1)
            solved = solved - moved @ torch.linalg.solve(inner, rows @ solved)
        return solved.double()

    def solve_roughly(self, cross: Tensor, ridge: float) -> Tensor:
        """For a head that is only compared with others."""
        return self.solve(cross, ridge)

    def _changed(self) -> None:
        Gram.__init__(self, self.recent)

    @abstractmethod
    def remove(self, rows: Tensor) -> Tensor:
        """Returns the rows as they were taken out."""

    @abstractmethod
    def _take_in(self, rows: Tensor) -> None:
        """Into the settled part, which is all that the next three are about."""

    @abstractmethod
    def _trace(self) -> Tensor: ...

    @abstractmethod
    def _times(self, columns: Tensor) -> Tensor: ...

    @abstractmethod
    def _solver(self, parts: Sequence[Self], ridge: float) -> Solver:
        """For the sum of `parts`."""


class DenseGram(Gram):
    """The lower half of the matrix, as bands of its rows. Each ends with its diagonal square."""

    def __init__(self, *bands: Tensor) -> None:
        super().__init__(bands[-1])
        self.bands = list(bands)

    @classmethod
    def zeros(cls, like: Tensor) -> "DenseGram":
        """As wide as `like`, and of its type."""
        width = like.shape[1]
        spans = ((start, min(start + BAND, width)) for start in range(0, width, BAND))
        return cls(*(like.new_zeros(()).expand(end - start, end) for start, end in spans))

    def absorb(self, other: "DenseGram") -> None:
        self.add(other.recent)
        self.settle()
        for ours, theirs in zip(self.bands, other.bands, strict=True):
            ours += theirs

    def remove(self, rows: Tensor) -> Tensor:
        if len(rows):
            self.settle()
            for band in self.bands:
                band.addmm_(*_halves(rows, band), alpha=-1)
        return rows

    def solve_roughly(self, cross: Tensor, ridge: float) -> Tensor:
        """float32 will often do."""
        if self.trace >= 1e6 * ridge:
            return self.solve(cross, ridge)
        rows = self.recent.float()
        bands = [band.to(rows.dtype, copy=True).addmm_(*_halves(rows, band)) for band in self.bands]
        return _substitute(_cholesky(bands, ridge), cross.float()).double()

    def _take_in(self, rows: Tensor) -> None:
        self.bands = bands = list(self.bands)
        for at, band in enumerate(bands):  # one by one, so that each old band can be freed
            bands[at] = band.addmm(*_halves(rows, band))

    def _trace(self) -> Tensor:
        return torch.cat([band.diagonal(_start(band)) for band in self.bands]).double().sum()

    def _times(self, columns: Tensor) -> Tensor:
        product = columns.new_zeros(columns.shape)
        for band in self.bands:
            start, end = _start(band), band.shape[1]
            product[start:end].addmm_(band, columns[:end])
            product[:start].addmm_(band[:, :start].T, columns[start:end])
        return product

    def _solver(self, parts: Sequence["DenseGram"], ridge: float) -> Solver:
        alike = zip(*(part.bands for part in parts), strict=True)
        bands = [first + rest[0] if rest else first.clone() for first, *rest in alike]
        return partial(_substitute, _cholesky(bands, ridge))


class FactoredGram(Gram):
    """HᵀH = RᵀR, where R has only as many rows as there are images."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__(rows)
        self.rows = rows  # float64 [images, width]

    def pack(self) -> Tensor:
        """The triangular factor, which tells no more of any one image than HᵀH does."""
        rows = torch.cat([self.rows, self.recent])
        # The first columns decide the rotation, and a product is far quicker than a wide QR.
        return (torch.linalg.qr(rows[:, : len(rows)]).Q.T @ rows).triu_().cpu()

    def dense(self) -> DenseGram:
        gram = DenseGram.zeros(self.rows)
        gram._take_in(self.rows)
        gram.add(self.recent)
        return gram

    def remove(self, rows: Tensor) -> Tensor:
        """It takes out the nearest rows that it holds.

        Each row takes a whole rank with it, so that rounding leaves neither a trace of the row
        nor a negative eigenvalue.
        """
        if not len(rows) or not len(self.rows) + len(self.recent):
            return rows
        self.settle()
        factor = _cholesky([self.kernel.clone()], 1e-12 * self.trace)
        mixes = _substitute(factor, self.rows @ rows.T)
        found = mixes.T @ self.rows
        identity = torch.eye(len(mixes), dtype=mixes.dtype, device=mixes.device)
        left, directions = torch.linalg.eigh(identity - mixes @ mixes.T)
        kept = left > GONE
        self.rows = (directions[:, kept] * left[kept].sqrt()).T @ self.rows
        self._changed()
        return found

    @cached_property
    def kernel(self) -> Tensor:
        return self.rows @ self.rows.T

    def _changed(self) -> None:
        super()._changed()
        vars(self).pop("kernel", None)

    def _take_in(self, rows: Tensor) -> None:
        self.rows = torch.cat([self.rows, rows])

    def _trace(self) -> Tensor:
        return self.rows.norm() ** 2

    def _times(self, columns: Tensor) -> Tensor:
        return self.rows.T @ (self.rows @ columns)

    def _solver(self, parts: Sequence["FactoredGram"], ridge: float) -> Solver:
        """By Woodbury's identity, which leaves a system with one row for each image."""
        rows, kernel = self.rows, self.kernel.clone()
        for other in parts[1:]:
            mixed, rows = other.rows @ rows.T, torch.cat([rows, other.rows])
            kernel = torch.cat([torch.cat([kernel, mixed]), torch.cat([mixed.T, other.kernel])], 1)
        factor = _cholesky([kernel], ridge)
        return lambda columns: (columns - rows.T @ _substitute(factor, rows @ columns)) / ridge


def _start(band: Tensor) -> int:
    """The index of its first row in the whole matrix."""
    return band.shape[1] - len(band)


def _halves(rows: Tensor, band: Tensor) -> tuple[Tensor, Tensor]:
    """Their product is this band of rowsᵀ rows."""
    return rows[:, _start(band) : band.shape[1]].T, rows[:, : band.shape[1]]


def _cholesky(bands: list[Tensor], ridge: float) -> list[Tensor]:
    """Overwrite a matrix with L, where LLᵀ is it plus βI. LAPACK would need twice the memory."""
    for at, band in enumerate(bands):
        left, square = band.tensor_split([_start(band)], 1)
        _forward(bands[:at], left)
        square.addmm_(left, left.T, alpha=-1).diagonal().add_(ridge)
        factor, failed = torch.linalg.cholesky_ex(square)
        if failed:
            raise Unsolvable(f"the analytic head cannot be solved with ridge = {ridge:g}; raise it")
        square.copy_(factor)
    return bands


def _forward(factor: list[Tensor], rows: Tensor) -> None:
    """Overwrite `rows` with rows L⁻ᵀ."""
    for band in factor:
        start, own = _start(band), rows[:, _start(band) : band.shape[1]]
        own.addmm_(rows[:, :start], band[:, :start].T, alpha=-1)
        own.copy_(torch.linalg.solve_triangular(band[:, start:].T, own, upper=True, left=False))


def _substitute(factor: list[Tensor], columns: Tensor) -> Tensor:
    """(LLᵀ)⁻¹ columns."""
    _forward(factor, rows := columns.T.clone(memory_format=torch.contiguous_format))
    for band in reversed(factor):
        start, own = _start(band), rows[:, _start(band) : band.shape[1]]
        own.copy_(torch.linalg.solve_triangular(band[:, start:], own, upper=False, left=False))
        rows[:, :start].addmm_(own, band[:, :start], alpha=-1)
    return rows.T
