"""A model's scores for a batch of images: the one form in which they travel inside the package."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bicrcl.decisions import rules

# The fields that have one number for each image.
FIGURES = ("disagreement", "radical_ran", "learners_differ", "unfamiliarity")


@dataclass(frozen=True)
class Scores:
    """One row for each image. The names are those in a prediction, and in Triton."""

    probabilities: np.ndarray  # [N, classes]
    disagreement: np.ndarray
    radical_ran: np.ndarray
    learners_differ: np.ndarray
    unfamiliarity: np.ndarray  # 0 from a model that has no threshold
    logits: np.ndarray = field(default_factory=lambda: np.zeros(0))  # [N, learners, classes]
    features: np.ndarray = field(default_factory=lambda: np.zeros(0))  # conservative φ [N, width]
    thresholds: Sequence[float] | None = None  # of each finding; None for single labels

    @classmethod
    def of(
        cls,
        logits: np.ndarray,
        probabilities: np.ndarray,
        disagreement: np.ndarray,
        unfamiliarity: np.ndarray,
        radical_ran: np.ndarray | None = None,
        features: np.ndarray | None = None,
        *,
        thresholds: Sequence[float] | None = None,
    ) -> "Scores":
        """From the outputs of the heads and the fusion. Only a cascade need give `radical_ran`."""
        ran = np.full(len(logits), logits.shape[1] > 1) if radical_ran is None else radical_ran
        differ = rules.learners_differ(logits, thresholds is not None)
        scores = cls(probabilities, disagreement[:, 0], ran, differ, unfamiliarity[:, 0], logits)
        first = scores.features if features is None else features[:, 0]
        return replace(scores, features=first, thresholds=thresholds)

    @classmethod
    def empty(cls, classes: int, thresholds: Sequence[float] | None = None) -> "Scores":
        figures = dict.fromkeys(FIGURES, np.zeros(0, np.float32))
        return cls(np.zeros((0, classes), np.float32), **figures, thresholds=thresholds)

    @classmethod
    def join(cls, batches: Iterable["Scores"]) -> "Scores":
        parts = [vars(scores) for scores in batches]
        names = parts[0].keys() - {"thresholds"}
        columns = {name: np.concatenate([part[name] for part in parts]) for name in names}
        return cls(**columns, thresholds=parts[-1]["thresholds"])

    @classmethod
    def from_table(cls, table: np.ndarray, thresholds: Sequence[float] | None = None) -> "Scores":
        figures = dict(zip(FIGURES, table[:, -len(FIGURES) :].T, strict=True))
        return cls(table[:, : -len(FIGURES)], **figures, thresholds=thresholds)

    def table(self) -> np.ndarray:
        """The probabilities and the figures side by side, for where only one array can go."""
        return np.column_stack([self.probabilities, *self.figures.values()])

    def __len__(self) -> int:
        return len(self.probabilities)

    @property
    def figures(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in FIGURES}

    @property
    def multi_label(self) -> bool:
        return self.thresholds is not None

    @property
    def answered(self) -> np.ndarray:
        """A mask [N, classes] of each image's findings, or of its one label."""
        return rules.answered(self.probabilities, self.thresholds)

    @property
    def decisions(self) -> rules.Decisions:
        assert not self.multi_label, "the likeliest finding is no label"
        return rules.decide(self.probabilities, self.unfamiliarity)

    @property
    def unfamiliar(self) -> np.ndarray:
        return rules.is_unfamiliar(self.unfamiliarity)

    def take(self, rows: np.ndarray | slice = slice(None)) -> "Scores":
        """Without the logits and the features, which are large."""
        figures = {name: column[rows] for name, column in self.figures.items()}
        return Scores(self.probabilities[rows], **figures, thresholds=self.thresholds)
