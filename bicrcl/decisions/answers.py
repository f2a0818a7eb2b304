"""A model's answers: in batches of arrays inside the package, and as dicts for the caller."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, TypedDict

import numpy as np

from bicrcl.data.sample import Sample, path_of
from bicrcl.data.series import role_of
from bicrcl.decisions import rules
from bicrcl.decisions.scores import Scores
from bicrcl.decisions.screening import Screening
from bicrcl.errors import CheckFailed


class Prediction(TypedDict, total=False):
    """One line of `bicrcl-predict --json`. An `error` stands in place of the model's scores."""

    path: str | None
    frame: int | None  # only with `frame="all"`; None for a file of one picture
    label: str
    confidence: float
    findings: list[str]  # in place of those two, where an image may have several
    probabilities: dict[str, float]
    disagreement: float | None
    radical_ran: bool
    learners_differ: bool
    unfamiliar: bool | None
    unfamiliarity: float | None
    error: str
    refer: bool  # only with a threshold, as is the next
    refer_reason: str | None
    version: int  # only from a bundle or a server
    explanation: str  # the heat map's file, if one was asked for
    explanations: dict[str, str]  # in its place, those of the findings


def with_frame(path: str | None, frame: int | None) -> str | None:
    return path if frame is None else f"{path}[{frame}]"


def verdicts(classes: list[str], scores: Scores) -> Iterator[dict[str, Any]]:
    """What the answer for each image or group says of its classes."""
    for row, mask in zip(scores.probabilities.tolist(), scores.answered.tolist(), strict=True):
        names, probabilities = [*compress(classes, mask)], dict(zip(classes, row, strict=True))
        if scores.multi_label:
            yield {"findings": names, "probabilities": probabilities}
        else:
            yield {"label": names[0], "confidence": max(row), "probabilities": probabilities}


@dataclass(frozen=True)
class Batch:
    """It says what answered it, since a server's model can change between two batches."""

    images: Sequence[Any]
    errors: dict[int, str]  # by row
    scores: Scores  # of the other rows
    classes: list[str]
    version: int | None
    screening: Screening | None
    explanations: dict[int, dict[str, Any]] = field(default_factory=dict)  # keys for each row
    by_frame: bool = False  # every frame of a file has a row, so an answer says which it is
    roles: Sequence[int] | None = None  # each row's in a series, if its file is not to be read

    def __post_init__(self) -> None:
        if self.screening:
            object.__setattr__(self, "scores", self.screening.applied(self.classes, self.scores))

    @property
    def readable(self) -> np.ndarray:
        """A mask of the rows."""
        return ~np.isin(np.arange(len(self.images)), list(self.errors))

    @cached_property
    def series_roles(self) -> Sequence[int]:
        return self.roles or [*map(role_of, self.images)]

    def joined(self, later: Iterable["Batch"]) -> "Batch":
        """With these after it, which the same model must have answered."""
        images, errors, parts = list(self.images), dict(self.errors), [self.scores.take()]
        for batch in later:
            if (batch.version, batch.classes) != (self.version, self.classes):
                raise CheckFailed("the server changed its model meanwhile; load it again")
            errors |= {len(images) + row: cause for row, cause in batch.errors.items()}
            images += batch.images
            parts.append(batch.scores.take())
        return replace(self, images=images, errors=errors, scores=Scores.join(parts))

    def risks(self, screening: Screening) -> np.ndarray:
        """Of every row. No threshold, and no mean with other images, clears an unreadable one."""
        risks = np.full(len(self.images), np.inf)
        risks[self.readable] = screening.risks(self.classes, self.scores)
        return risks

    def reasons(self) -> np.ndarray:
        """Why each row is referred. With no threshold, none is."""
        reasons = np.full(len(self.images), rules.CLEARED)
        if self.screening:
            reasons[:] = rules.UNREADABLE
            reasons[self.readable] = self.screening.reasons(self.classes, self.scores)
        return reasons

    def closing_keys(self, reason: int) -> dict[str, Any]:
        """What the answer for an image or a group ends with."""
        referral = {"refer": bool(reason), "refer_reason": rules.REASONS[reason] or None}
        version = {} if self.version is None else {"version": self.version}
        return (referral if self.screening else {}) | version

    def predictions(self) -> Iterator[Prediction]:
        scored = self._scored()
        for row, (image, reason) in enumerate(zip(self.images, self.reasons(), strict=True)):
            answer: Any = {"path": path_of(image)}
            if self.by_frame:
                answer["frame"] = self.frame(row)
            answer |= {"error": self.errors[row]} if row in self.errors else next(scored)
            answer |= self.closing_keys(reason) | self.explanations.get(row, {})
            yield answer

    def name(self, row: int) -> str | None:
        """Its path, with its frame in brackets if that is one of several."""
        return with_frame(path_of(self.images[row]), self.frame(row))

    def frame(self, row: int) -> int | None:
        image = self.images[row]
        return (
            image.frame if self.by_frame and isinstance(image, Sample) and image.is_file else None
        )

    def _scored(self) -> Iterator[dict[str, Any]]:
        scores, flags = self.scores, self.scores.unfamiliar
        for row, verdict in enumerate(verdicts(self.classes, scores)):
            unfamiliarity, both_ran = float(scores.unfamiliarity[row]), scores.radical_ran[row]
            yield verdict | {
                "disagreement": float(scores.disagreement[row]) if both_ran else None,
                "radical_ran": bool(both_ran),
                "learners_differ": bool(scores.learners_differ[row]),
                "unfamiliar": bool(flags[row]) if unfamiliarity else None,
                "unfamiliarity": unfamiliarity or None,
            }
