"""What a model should answer for each image: one class, or several findings."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bicrcl.utils.names import SEPARATOR

PRESENT, ABSENT, UNKNOWN = 1, 0, -1


class Findings(str):
    """One image's label, where it may have several. A finding in neither set is unknown.

    As text it is like `Effusion=1|Mass=0`, so it is compared, sorted and written as any label is.
    """

    present: frozenset[str]
    absent: frozenset[str]

    def __new__(cls, present: Iterable[str] = (), absent: Iterable[str] = ()) -> "Findings":
        values = dict.fromkeys(absent, ABSENT) | dict.fromkeys(present, PRESENT)
        label = super().__new__(cls, SEPARATOR.join(f"{n}={values[n]}" for n in sorted(values)))
        label.present = frozenset(name for name, value in values.items() if value)
        label.absent = frozenset(values) - label.present
        return label

    @classmethod
    def of(cls, values: Iterable[int], names: Sequence[str]) -> "Findings":
        """From a row of `Targets`, which may lack the last names."""
        pairs = [*zip(names, values, strict=False)]
        return cls(*([n for n, value in pairs if value == side] for side in (PRESENT, ABSENT)))

    @classmethod
    def joined(cls, labels: Collection["Findings"]) -> "Findings":
        """All that these say of one image. Where they clash, the finding is present."""
        return cls((n for x in labels for n in x.present), (n for x in labels for n in x.absent))

    def __reduce__(self) -> tuple[type, tuple[frozenset[str], ...]]:
        return type(self), (self.present, self.absent)

    @property
    def known(self) -> frozenset[str]:
        return self.present | self.absent

    def only(self, names: Iterable[str]) -> "Findings":
        kept = self.known.intersection(names)
        return self if kept == self.known else Findings(self.present & kept, self.absent & kept)

    def clashes(self, other: "Findings") -> list[str]:
        return sorted(self.present & other.absent | self.absent & other.present)

    def value(self, name: str) -> int:
        return PRESENT if name in self.present else ABSENT if name in self.absent else UNKNOWN


@dataclass(frozen=True, eq=False)
class Targets:
    # [N], each image's one class by its index; or [N, findings], each PRESENT, ABSENT or UNKNOWN.
    values: np.ndarray
    # [N]: whether an earlier task has put the image in HᵀH, so that it only gets more findings.
    again: np.ndarray | None = None

    @classmethod
    def of(cls, labels: Sequence[str], classes: Sequence[str]) -> "Targets":
        if findings := [label for label in labels if isinstance(label, Findings)]:
            rows = {label: [*map(label.value, classes)] for label in set(findings)}
            return cls(np.array([rows[label] for label in findings], np.int64))
        index = {name: i for i, name in enumerate(classes)}
        return cls(np.array([index[label] for label in labels], np.int64))

    def take(self, rows: np.ndarray | slice) -> "Targets":
        return Targets(self.values[rows], None if self.again is None else self.again[rows])

    @property
    def multi_label(self) -> bool:
        return self.values.ndim > 1

    @property
    def width(self) -> int:
        """The fewest classes or findings that `matrix` can have."""
        return self.values.shape[1] if self.multi_label else int(self.values.max()) + 1

    @property
    def indices(self) -> np.ndarray:
        """[N]: each image's class. Images with findings all count as one class."""
        return np.zeros(len(self.values), np.int64) if self.multi_label else self.values

    def present(self) -> tuple[np.ndarray, ...]:
        """The rows and the columns of the ones in `matrix`."""
        if self.multi_label:
            return np.nonzero(self.values == PRESENT)
        return np.arange(len(self.values)), self.values

    def columns(self) -> tuple[np.ndarray, ...]:
        """Rows, and the columns of HᵀY that they go to. A finding has two: present, then absent."""
        if not self.multi_label:
            return self.present()
        rows, findings = np.nonzero(self.values != UNKNOWN)
        return rows, 2 * findings + (self.values[rows, findings] == ABSENT)

    def matrix(self, classes: int) -> np.ndarray:
        """Y, float64 [N, classes]. What is unknown is NaN, so that it cannot pass for absent."""
        if not self.multi_label:
            return (self.values[:, None] == np.arange(classes)).astype(float)
        later = ((0, 0), (0, classes - self.values.shape[1]))  # findings that came after them
        values = np.pad(self.values, later, constant_values=UNKNOWN)
        return np.where(values == UNKNOWN, np.nan, values.astype(float))

    def wanted(self, classes: int, prevalence: np.ndarray | None = None) -> np.ndarray:
        """What ridge aims at. A finding's is less its `prevalence`, or that among these images.

        An unknown one is taken to be its prevalence, so it pulls neither way.
        """
        matrix = self.matrix(classes)
        if not self.multi_label:
            return matrix
        if prevalence is None:
            prevalence = np.nansum(matrix, 0) / np.isfinite(matrix).sum(0).clip(1)
        return np.nan_to_num(matrix - prevalence)
