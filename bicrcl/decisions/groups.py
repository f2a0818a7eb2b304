"""One answer for a patient or a slide, from those for its images."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bicrcl.data.series import CAUSES, left_out
from bicrcl.decisions import rules
from bicrcl.decisions.answers import Batch, verdicts
from bicrcl.decisions.scores import Scores
from bicrcl.decisions.screening import Aggregate, risk

NAMED = 3  # images, of those that make up a mean or show a finding


@dataclass(frozen=True)
class Group:
    name: str
    rows: np.ndarray  # in the batch, of its images that vote
    failed: int  # images that could not be read
    scores: Scores  # of those rows
    left_out: dict[str, int]  # the others, by cause

    def pool(
        self, classes: list[str], positive: list[str], aggregate: Aggregate
    ) -> tuple[np.ndarray, list[int]]:
        """Its probabilities, and the batch's rows that drove them."""
        if self.scores.multi_label:
            strongest = (rows[0] for rows in self.found_in(classes).values())
            return self.scores.probabilities.max(0), [*dict.fromkeys(strongest)]
        pooled, drivers = pool(classes, positive, aggregate, self.scores.probabilities)
        return pooled, self.rows[drivers].tolist()

    def found_in(self, classes: list[str]) -> dict[str, list[int]]:
        """For each finding that any of its images has, the batch's rows that show it best."""
        order = np.argsort(-self.scores.probabilities, 0, kind="stable")[:NAMED]
        columns = zip(classes, order.T, self.scores.answered.T, strict=True)
        return {name: self.rows[top[has[top]]].tolist() for name, top, has in columns if has.any()}


def members(groups: Sequence[str]) -> dict[str, list[int]]:
    """Each group's rows, in the order of their first."""
    rows = defaultdict(list)
    for row, group in enumerate(groups):
        rows[group].append(row)
    return dict(rows)


def groups_of(batch: Batch, groups: Sequence[str]) -> Iterator[Group]:
    """`groups` has a name for each row."""
    readable = batch.readable
    places = readable.cumsum() - 1  # among the scores
    for name, rows in members(groups).items():
        read = np.array(rows)[readable[rows]]
        frames = [getattr(batch.images[row], "frame", None) for row in read]
        scores = batch.scores.take(places[read])
        causes = left_out([batch.series_roles[row] for row in read], frames, scores.table())
        votes, counts = (
            np.array([not c for c in causes], bool),
            {c: causes.count(c) for c in CAUSES},
        )
        yield Group(name, read[votes], len(rows) - len(read), scores.take(votes), counts)


def pool(
    classes: list[str], positive: list[str], aggregate: Aggregate, probabilities: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """A group's probabilities, and the rows that drove them, the strongest first.

    With `positive` classes the top images are the riskiest. With none, each class has its own.
    """
    if positive:
        order = np.argsort(-risk(classes, positive, probabilities), kind="stable")
        pooled = probabilities[order[: aggregate.top]].mean(0)
    else:
        pooled = aggregate(probabilities)
        pooled = pooled / pooled.sum()
        order = np.argsort(-probabilities[:, pooled.argmax()], kind="stable")
    return pooled, order[: aggregate.top or NAMED].tolist()


def group_predictions(
    batch: Batch, groups: Sequence[str], aggregate: Aggregate, positive: list[str]
) -> Iterator[dict[str, Any]]:
    """The lines of `bicrcl-predict --group-by --json`."""
    classes = batch.classes
    for group in groups_of(batch, groups):
        answer = {"group": group.name, "images": len(group.rows), "failed": group.failed}
        answer["left_out"] = group.left_out
        reason = rules.UNREADABLE if group.failed else rules.CLEARED
        if batch.screening and not reason:
            reason = batch.screening.group_reason(classes, group.scores)
        if not len(group.rows):
            yield answer | {"error": "none of its images can be read"} | batch.closing_keys(reason)
            continue
        pooled, drivers = group.pool(classes, positive, aggregate)
        if reason == rules.UNFAMILIAR:
            drivers = group.rows[group.scores.unfamiliar][: len(drivers) or NAMED].tolist()
        answer |= next(verdicts(classes, replace(group.scores, probabilities=pooled[None])))
        if group.scores.multi_label:
            shown = group.found_in(classes).items()
            answer["found_in"] = {name: [*map(batch.name, rows)] for name, rows in shown}
        yield answer | {
            "unfamiliar_images": int(group.scores.unfamiliar.sum()),
            "drivers": [*map(batch.name, drivers)],
            **batch.closing_keys(reason),
        }
