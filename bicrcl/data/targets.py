"""What a model should answer for each image: one class, or several findings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

PRESENT, ABSENT, UNKNOWN = 1, 0, -1


@dataclass(frozen=True, eq=False)
class Targets:
    # [N], each image's one class by its index; or [N, findings], each PRESENT, ABSENT or UNKNOWN.
    values: np.ndarray

    @classmethod
    def of(cls, labels: Sequence[str], classes: Sequence[str]) -> "Targets":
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
