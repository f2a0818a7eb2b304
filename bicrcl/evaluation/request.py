"""One call of `bicrcl-eval`, or of a model's `evaluate`: what it asks, and all that it finds."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.data.datasets import read_dataset
from bicrcl.data.options import Data, ReadingOptions, at_scale
from bicrcl.decisions.screening import Aggregate, Screening, chosen_screening, positive_classes
from bicrcl.errors import BicrclError
from bicrcl.evaluation.comparison import MARGIN, compare, compare_screening
from bicrcl.evaluation.scoring import Evaluation, Scorer, evaluate, run_over
from bicrcl.evaluation.screening import assess_screening
from bicrcl.history.lineage import successors
from bicrcl.utils.progress import log
from bicrcl.utils.storage import check_output_file, write_output_file
from bicrcl.utils.validation import BatchSize, Flag, Names, Number, Ordinal, PathLike, Text


class Request(ReadingOptions):
    positive: Names | None = None
    sensitivity: Number | None = None
    threshold: Number | None = None
    group_by: Text | None = None
    aggregate: Text | None = None
    margin: Number | None = None
    allow_missing: Flag = None
    new_recall: Number | None = None
    batch_size: BatchSize | None = None
    report: PathLike | None = None
    thumbnails: Ordinal = 0

    def check(self, compares: bool) -> None:
        if (
            not compares
            and (self.margin, self.allow_missing or None, self.new_recall) != (None,) * 3
        ):
            raise BicrclError("--margin, --allow-missing and --new-recall need --against OLD")
        if not 0 <= (self.margin or 0) < math.inf:
            raise BicrclError(f"--margin must be a number of points from 0, not {self.margin}")
        if not 0 <= (self.new_recall or 0) <= 100:
            raise BicrclError(f"--new-recall is a percentage, not {self.new_recall}")
        if self.sensitivity is not None and not 1 < self.sensitivity <= 100:
            raise BicrclError(f"--sensitivity is a percentage, such as 95, not {self.sensitivity}")
        if self.sensitivity is not None and self.threshold is not None:
            raise BicrclError("--sensitivity chooses a threshold, so leave out --threshold")
        if self.aggregate is not None and self.group_by is None:
            raise BicrclError("--aggregate needs --group-by")
        if self.report is not None:
            check_output_file(Path(self.report), ".html")
        elif self.thumbnails:
            raise BicrclError("--thumbnails needs --report FILE.html")
        Aggregate.parse(self.aggregate)
        Screening([], self.threshold or 0)


def examine(model: Scorer, old: Scorer | None, data: Data, request: Request) -> dict[str, Any]:
    """What `bicrcl-eval --json` prints."""
    request.check(old is not None)
    positive, screening = _screening(model, request)
    reading = at_scale(request.reading(), model.tile_microns)
    dataset = read_dataset(data, group_by=request.group_by, for_scoring=True, **reading)
    if (
        old
        and dataset.part("test").samples[0].slide
        and (theirs := old.tile_microns) not in (None, reading["tile_microns"])
    ):
        raise BicrclError(
            f"--against: that model learnt from tiles of {theirs:g} µm, so the two cannot be "
            "compared on the same tiles"
        )
    if +dataset.reading.passed_over:
        log.info("%s: left out %s", dataset.path, dataset.reading.account()[1])
    scored = single = evaluate(model, dataset.part("test"), dataset.path, request.batch_size)
    aggregate = Aggregate.parse(request.aggregate or (screening and screening.aggregate) or None)
    about: dict[str, Any] = {} if model.number is None else {"version": model.number}
    if request.group_by is not None:
        scored, answers = single.by_group(aggregate, positive)
        about |= {"images": len(single.cases.of(model.classes))}
        about |= {"groups": len(scored.cases.of(model.classes))}
        about |= {"aggregate": str(aggregate), "by_group": answers}
        if mixed := sum(answer["mixed"] for answer in answers):
            rule = "commonest positive label, if any" if positive else "commonest label"
            log.warning("%d groups have several labels; each counts under its %s", mixed, rule)
    result = scored.summary() | about
    if screening:
        result["screening"] = assess_screening(scored, screening, request.sensitivity)
    if old is not None:
        result["against"] = _gate(old, model, scored, positive, aggregate, request)
    if request.report is not None:
        from bicrcl.evaluation.report import render_evaluation  # Jinja is slow to import

        page = render_evaluation(model, old, dataset.path, result, single, request.thumbnails)
        write_output_file(Path(request.report), page)
    return result


def _screening(model: Scorer, request: Request) -> tuple[list[str], Screening | None]:
    """The positive classes, and the threshold to try. One that is yet to be chosen stands at 0."""
    own = model.screening
    positive = own.positive if own else []
    if request.positive is not None:
        positive = positive_classes(request.positive, model.classes)
    if not positive and (request.sensitivity, request.threshold) != (None, None):
        raise BicrclError("--sensitivity and --threshold need --positive A,B: the classes to refer")
    if request.sensitivity is not None:
        grouped = request.group_by is not None
        return positive, Screening(positive, 0, request.aggregate or "mean" if grouped else None)
    screening = chosen_screening(own, positive, request.threshold, request.aggregate)
    if positive and screening is None:
        raise BicrclError("--positive needs --sensitivity 95 to choose a threshold, or --threshold")
    return positive, screening


def _gate(
    old: Scorer,
    new: Scorer,
    after: Evaluation,
    positive: list[str],
    aggregate: Aggregate,
    request: Request,
) -> dict[str, Any]:
    names, margin = successors(old, new), MARGIN if request.margin is None else request.margin
    readable = after.given.take(np.flatnonzero(after.batch.readable))
    if request.group_by is None:
        before = run_over(old, readable.of({*filter(None, names.values())}), request.batch_size)
    else:
        theirs = [name for name in old.classes if names[name] in positive]
        before, _ = run_over(old, readable, request.batch_size).by_group(aggregate, theirs)
    found = compare(names, before, after, margin, bool(request.allow_missing), request.new_recall)
    return compare_screening(found, before, after, names, may_lack=new.number is None)
