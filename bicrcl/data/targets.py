"""What a model should answer for each image: one class, or several findings."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

PRESENT, ABSENT, UNKNOWN = 1, 0, -1
SEPARATOR = "|"  # between findings, so no finding's name may hold it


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

    @classmethod
    def of(cls, labels: Sequence[str], classes: Sequence[str]) -> "Targets":
        if findings := [label for label in labels if isinstance(label, Findings)]:
            rows = {label: [*map(label.value, classes)] for label in set(findings)}
            return cls(np.array([rows[label] for label in findings], np.int64))
        index = {name: i for i, name in enumerate(classes)}
        return cls(np.array([index[label] for label in labels], np.int64))

    def take(self, rows: np.ndarray | slice) -> "Targets":
        return Targets(self.values[rows])

    @property
    def indices(self) -> np.ndarray:
        """[N], for what has a meaning only where each image has one class."""
        if self.values.ndim > 1:
            raise TypeError("these targets have several findings an image")
        return self.values

    def present(self) -> tuple[np.ndarray, ...]:
        """The rows and the columns of the ones in `matrix`."""
        if self.values.ndim > 1:
            return np.nonzero(self.values == PRESENT)
        return np.arange(len(self.values)), self.values

    def matrix(self, classes: int) -> np.ndarray:
        """Y, float64 [N, classes]. What is unknown is NaN, so that it cannot pass for absent."""
        if self.values.ndim == 1:
            return (self.values[:, None] == np.arange(classes)).astype(float)
        later = ((0, 0), (0, classes - self.values.shape[1]))  # findings that came after them
        values = np.pad(self.values, later, constant_values=UNKNOWN)
        return np.where(values == UNKNOWN, np.nan, values.astype(float))
