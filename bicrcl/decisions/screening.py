"""Who is referred: a threshold on the positive classes, or any positive finding."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bicrcl.decisions import rules
from bicrcl.decisions.scores import Scores
from bicrcl.errors import BicrclError, suggestion
from bicrcl.utils.names import composed


@dataclass(frozen=True)
class Aggregate:
    """The mean of a group's `top` images, or of all."""

    top: int | None

    @classmethod
    def parse(cls, text: str | None, multi_label: bool = False) -> "Aggregate":
        if multi_label:
            if cls.parse(text or "max").top == 1:
                return cls(1)
            raise BicrclError(
                f"a group has every finding of its images, so leave out --aggregate {text}"
            )
        if text in (None, "mean", "max"):
            return cls(1 if text == "max" else None)
        if found := re.fullmatch(r"top[-_ ]?([1-9][0-9]{0,8})", str(text)):
            return cls(int(found[1]))
        raise BicrclError(f"--aggregate is mean, max or top-K, such as top-3, not {text!r}")

    def __str__(self) -> str:
        return {None: "mean", 1: "max"}.get(self.top, f"top-{self.top}")

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """[images, ...] → [...]."""
        return np.sort(values, 0)[::-1][: self.top].mean(0)


@dataclass(frozen=True)
class Screening:
    """Findings are referred at their own thresholds. A `threshold` replaces the positive ones'."""

    positive: list[str]
    threshold: float | None = None
    aggregate: str | None = None  # of the groups that it was set on; None for single images

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise BicrclError(f"--threshold is a probability from 0 to 1, not {self.threshold}")
        if self.aggregate is not None:
            object.__setattr__(self, "aggregate", str(Aggregate.parse(self.aggregate)))

    @property
    def pooling(self) -> Aggregate:
        """A threshold for single images refers a group if it refers any of its images."""
        return Aggregate.parse(self.aggregate or "max")

    def thresholds(self, classes: list[str], own: Sequence[float]) -> list[float]:
        """Each finding's, given the model's `own`."""
        given = {} if self.threshold is None else dict.fromkeys(self.positive, self.threshold)
        return [*map(given.get, classes, own)]

    def applied(self, classes: list[str], scores: Scores) -> Scores:
        """With those thresholds, so that an answer's findings agree with its referral."""
        own = scores.thresholds
        return scores if own is None else replace(scores, thresholds=self.thresholds(classes, own))

    def risks(self, classes: list[str], scores: Scores) -> np.ndarray:
        """An unfamiliar image cannot be judged, so it counts as certainly positive."""
        mask, own = rules.positive_mask(classes, self.positive), self.applied(classes, scores)
        return np.where(scores.unfamiliar, 1, rules.risk(own.probabilities, mask, own.thresholds))

    def refers(self, risks: np.ndarray) -> np.ndarray:
        return rules.reaches(risks, self.threshold)

    def reasons(self, classes: list[str], scores: Scores) -> np.ndarray:
        return rules.referral(self.risks(classes, scores), scores.unfamiliar, self.threshold)

    def group_reason(self, classes: list[str], scores: Scores) -> int:
        """For one group, whose images could all be read."""
        risks = self.risks(classes, scores)
        if self.refers(self.pooling(risks * ~scores.unfamiliar)):
            return rules.THRESHOLD
        return rules.UNFAMILIAR if self.refers(self.pooling(risks)) else rules.CLEARED


def risk(classes: list[str], positive: list[str], probabilities: np.ndarray) -> np.ndarray:
    return rules.risk(probabilities, rules.positive_mask(classes, positive))


def positive_classes(
    names: str | Iterable[object], classes: Sequence[str], multi_label: bool = False
) -> list[str]:
    """In the model's order. In a string, commas part the names, unless they are within one."""
    if isinstance(names, str):
        parts, names = composed(names).split(","), []
        while parts:
            ends = (n for n in range(len(parts), 0, -1) if ",".join(parts[:n]).strip() in classes)
            end = next(ends, 1)
            names, parts = [*names, ",".join(parts[:end]).strip()], parts[end:]
    wanted = [composed(str(name)) for name in names]
    if multi_label and wanted == ["all"] and "all" not in classes:
        return list(classes)
    for name in wanted:
        if name not in classes:
            raise BicrclError(f"--positive: no class {name!r}; {suggestion(name, classes)}")
    if not wanted or (len(set(wanted)) == len(classes) and not multi_label):
        raise BicrclError("--positive must name some of the classes, and leave some out")
    return [name for name in classes if name in wanted]


def chosen_screening(
    own: Screening | None,
    positive: list[str],
    threshold: float | None,
    aggregate: str | None,
    findings: Sequence[str] = (),
) -> Screening | None:
    """The one that a call asks for, or else the model's `own` if that has these `positive` classes.

    A `threshold` that comes with an `aggregate` was set on such groups, and one without on images.
    `findings` are the classes of a model that has several an image. By default all are positive.
    """
    if findings and (positive or threshold is not None):
        return Screening(positive or list(findings), threshold)
    if threshold is not None:
        if not positive:
            raise BicrclError("--threshold needs --positive A,B: the classes to refer")
        return Screening(positive, threshold, aggregate)
    if own is None or own.positive != positive:
        return None
    if own.aggregate and aggregate and Aggregate.parse(aggregate) != own.pooling:
        raise BicrclError(
            f"the model's threshold was set on groups by their {own.aggregate}; leave out "
            f"--aggregate, or give a --threshold that was set with --aggregate {aggregate}"
        )
    return own
