"""HᵀH, held as a matrix or, while it is of few images, as a factor of it.

A change makes either form anew, so that copies can share it. A few new rows are kept beside it, and
Woodbury's identity adds them to a solution. The heads from before and after a small task, and those
of both learners, thus all come from one Cholesky factorisation.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from bicrcl.errors import BicrclError
from bicrcl.utils.hardware import return_freed_memory

BAND = 384  # rows of the matrix in one tensor. It is part of the file format
RECENT = 256  # rows, beyond which it is quicker to factorise again
GONE = 0.05  # the share of a direction that may be left by rounding alone
ROUGH = 1e-4  # the relative error of a solution that is only compared with others
FEW = 32  # columns, up to which a solve takes as long as reading the factorisation
Solver = Callable[[Tensor], Tensor]  # columns → (a matrix + βI)⁻¹ columns


class Unsolvable(BicrclError):
    """β is smaller than the rounding in the sums."""


@dataclass(eq=False)
class _Factorisation:
    """The last one of a settled part. All the copies that have that part share it."""

    solver: Solver | None = None
    ridge: float = 0
    other: object = None  # that of the part which was added to it
    rough: bool = False  # whether it has fewer digits than the sums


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
        if self._last.solver:  # its memory is needed
            self._last.solver = None
            return_freed_memory()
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
        """(this + other + βI)⁻¹ cross. Iterative refinement makes a rough solution exact."""
        cross, inverse = cross.to(self.recent), self._inverse(ridge, other, cross.shape[1])
        solved = step = inverse(cross)
        # Each step leaves the square of its own relative size.
        while self._last.rough and step.norm() > ROUGH * solved.norm():
            found = self @ solved + (other @ solved if other else 0) + ridge * solved
            solved = solved + (step := inverse(cross - found))
        return solved.double()

    def solve_roughly(self, cross: Tensor, ridge: float, other: Self | None = None) -> Tensor:
        """For scores that are only compared with others."""
        return self._inverse(ridge, other, cross.shape[1])(cross.to(self.recent)).double()

    def _inverse(self, ridge: float, other: Self | None, columns: int) -> Solver:
        """The last factorisation serves if it is for this β, or for one that is near enough."""
        parts, last = [self] if other is None else [self, other], self._last
        steps = math.inf
        if last.solver and last.other is (other and other._last):
            steps = _steps(ridge / last.ridge)
        rough = self._may_round(parts, ridge)
        quicker = rough and last.rough and 8 * steps * max(columns, FEW) < self.recent.shape[1]
        if steps and not quicker:
            last.solver = None  # so that there are never two
            last.solver = self._solver(parts, ridge, torch.float32 if rough else self.recent.dtype)
            last.ridge, last.other, last.rough = ridge, other and other._last, rough
        assert last.solver
        solver = _with_rows(last.solver, torch.cat([part.recent for part in parts]))
        return solver if ridge == last.ridge else partial(_shifted, solver, last.ridge, ridge)

    def _may_round(self, parts: Sequence[Self], ridge: float) -> bool:
        """Whether to factorise their sum in float32."""
        return False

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
    def _solver(self, parts: Sequence[Self], ridge: float, dtype: torch.dtype) -> Solver:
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

    def _may_round(self, parts: Sequence["DenseGram"], ridge: float) -> bool:
        """That takes half the time and memory, and will do unless β is tiny."""
        return self.recent.dtype == torch.float64 and sum(p.trace for p in parts) < 1e6 * ridge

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

    def _solver(self, parts: Sequence["DenseGram"], ridge: float, dtype: torch.dtype) -> Solver:
        bands = [band.to(dtype, copy=True) for band in self.bands]
        for other in parts[1:]:
            for ours, theirs in zip(bands, other.bands, strict=True):
                ours += theirs.to(dtype)
        factor = _cholesky(bands, ridge)
        return lambda columns: _substitute(factor, columns.to(dtype)).to(columns.dtype)


class FactoredGram(Gram):
    """HᵀH = RᵀR, where R has only as many rows as there are images."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__(rows)
        self.rows = rows  # float64 [images, width]

    def pack(self) -> Tensor:
        """The triangular factor, which tells no more of any one image than HᵀH does."""
        upper, below = self.rows, self.recent
        if upper[:, : len(upper)].tril(-1).any():
            upper, below = upper[:0], torch.cat([upper, below])
        factor = upper.new_zeros(len(upper) + len(below), upper.shape[1])
        # Rows that are triangular already need only be mixed with those below, a few at a time.
        start = 0
        for some in [*filter(len, upper.split(RECENT // 4)), upper[:0]]:
            rows = torch.cat([some[:, start:], below])
            done = len(some) or len(rows)
            # The first columns decide the rotation, and a product is far quicker than a wide QR.
            rows = torch.linalg.qr(rows[:, :done], "complete").Q.T @ rows
            factor[start : start + done, start:], below = rows[:done], rows[done:, done:]
            start += done
        return factor.triu_().cpu()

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
        factor = _cholesky(_kernel([self.rows]), 1e-12 * self.trace)
        mixes = _substitute(factor, self.rows @ rows.T)
        found = mixes.T @ self.rows
        identity = torch.eye(len(mixes), dtype=mixes.dtype, device=mixes.device)
        left, directions = torch.linalg.eigh(identity - mixes @ mixes.T)
        kept = left > GONE
        self.rows = (directions[:, kept] * left[kept].sqrt()).T @ self.rows
        self._changed()
        return found

    def _take_in(self, rows: Tensor) -> None:
        self.rows = torch.cat([self.rows, rows])

    def _trace(self) -> Tensor:
        return self.rows.flatten() @ self.rows.flatten()

    def _times(self, columns: Tensor) -> Tensor:
        return self.rows.T @ (self.rows @ columns)

    def _solver(self, parts: Sequence["FactoredGram"], ridge: float, dtype: torch.dtype) -> Solver:
        """By Woodbury's identity, which leaves a system with one row for each image."""
        rows = [part.rows for part in parts]
        factor = _cholesky(_kernel(rows), ridge)

        def solver(columns: Tensor) -> Tensor:
            mixes = _substitute(factor, torch.cat([own @ columns for own in rows]))
            for own, mix in zip(rows, mixes.split([*map(len, rows)]), strict=True):
                columns = columns.addmm(own.T, mix, alpha=-1)
            return columns / ridge

        return solver


# By a factor's rows. A task unpacks the stored sums more than once, and solves them for several β.
_kernels = WeakTensorKeyDictionary()


def _kernel(parts: list[Tensor]) -> list[Tensor]:
    """The bands of RRᵀ, where R is these rows one below another."""
    bands = []
    for at, rows in enumerate(parts):
        if rows not in _kernels:
            starts = range(0, len(rows), BAND)
            _kernels[rows] = [rows[s : s + BAND] @ rows[: s + BAND].T for s in starts]
        for some, own in zip(rows.split(BAND), _kernels[rows], strict=False):
            bands.append(torch.cat([*(some @ above.T for above in parts[:at]), own], 1))
    return bands


def _with_rows(solver: Solver, rows: Tensor) -> Solver:
    """For the matrix plus rowsᵀ rows, by Woodbury's identity."""
    if not len(rows):
        return solver
    moved = solver(rows.T)
    inner = rows @ moved
    inner.diagonal().add_(1)
    return lambda x: (solved := solver(x)) - moved @ torch.linalg.solve(inner, rows @ solved)


def _steps(ratio: float) -> int:
    """How many `_shifted` takes, for a β that is so many times the solver's."""
    gain = abs(math.sqrt(ratio) - 1) / (math.sqrt(ratio) + 1)
    return math.ceil(math.log(ROUGH, gain)) if gain else 0


def _shifted(solver: Solver, own: float, ridge: float, columns: Tensor) -> Tensor:
    """For β = `ridge`, from the solver for its `own`, by Chebyshev's iteration."""
    ratio, solved = ridge / own, torch.zeros_like(columns)
    for step in range(steps := _steps(ratio)):
        node = (ratio + 1 + abs(ratio - 1) * math.cos(math.pi * (step + 0.5) / steps)) / 2
        solved += (solver(columns - (ridge - own) * solved) - solved) / node
    return solved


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
