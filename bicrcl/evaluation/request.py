"""One call of `bicrcl-eval`, or of a model's `evaluate`: all that it finds."""

from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet
from bicrcl.data.options import Data, at_scale
from bicrcl.decisions.scores import Scores
from bicrcl.decisions.screening import Aggregate, Screening, chosen_screening, positive_classes
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.evaluation.comparison import Gate, gate_for
from bicrcl.evaluation.options import Request
from bicrcl.evaluation.robustness import robustness
from bicrcl.evaluation.scoring import (
    Evaluation,
    Scorer,
    are_of,
    evaluate,
    run_over,
    under_current_names,
)
from bicrcl.evaluation.screening import assess_screening, thresholds_for
from bicrcl.history.holdings import StoredRun, are_learnt, without
from bicrcl.utils.progress import log
from bicrcl.utils.storage import write_output_file


def examine(model: Scorer, old: Scorer | None, data: Data, request: Request) -> dict[str, Any]:
    """What `bicrcl-eval --json` prints."""
    request.check(old is not None)
    several = model.multi_label
    gate = None if old is None else gate_for(old, model, **request.gate())
    positive, screening = _screening(model, request)
    reading = at_scale(request.reading(), model.tile_microns)
    dataset = read_dataset(
        data,
        group_by=request.group_by,
        for_scoring=True,
        multi_label=several,
        known_findings=model.classes,
        **reading,
    )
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
    images = under_current_names(dataset.part("test"), model)
    images, learnt = _unlearnt(images, dataset.path, model, old, request)
    scored = single = clean = evaluate(model, images, dataset.path, request.batch_size)
    aggregate = Aggregate.parse(
        request.aggregate or (screening and screening.aggregate) or None, several
    )
    about: dict[str, Any] = {} if model.number is None else {"version": model.number}
    about["learnt"] = None if learnt is None else len(learnt)
    about["kept_learnt"] = bool(request.keep_learnt)
    if request.group_by is not None:
        scored, answers = single.by_group(aggregate, positive)
        about |= {"images": len(single.cases.of(model.classes))}
        about |= {"groups": len(scored.cases.of(model.classes))}
        about |= {"aggregate": str(aggregate), "by_group": answers}
        if not several and (mixed := sum(answer["mixed"] for answer in answers)):
            rule = "commonest positive label, if any" if positive else "commonest label"
            log.warning("%d groups have several labels; each counts under its %s", mixed, rule)
    shown = scored
    if screening and scored.scores.thresholds:
        thresholds = screening.thresholds(model.classes, scored.scores.thresholds)
        if request.sensitivity is not None:
            thresholds = thresholds_for(scored, screening.positive, request.sensitivity)
        shown, single = scored.at(thresholds), single.at(thresholds)
    result = shown.summary() | about
    if several and scored.grouped:  # a finding is read image by image, too
        result["by_image"] = single.summary()
    if screening:
        result["screening"] = assess_screening(shown, screening, request.sensitivity)
    if request.robustness:
        result["robustness"] = _robustness(model, clean, request.batch_size)
    if gate:
        gate.learnt = learnt.counts if learnt else {}
        result["against"] = gate.compare(
            _before(gate, scored, positive, aggregate, request), scored
        )
    if request.report is not None:
        from bicrcl.evaluation.report import render_evaluation  # Jinja is slow to import

        page = render_evaluation(model, old, dataset.path, result, single, request.thumbnails)
        write_output_file(Path(request.report), page)
    return result


def _robustness(model: Scorer, clean: Evaluation, batch_size: int | None) -> dict[str, Any]:
    known = are_of(clean.cases, model.classes)
    images = clean.cases.take(np.flatnonzero(known))

    def score(changed: ImageSet, name: str) -> Scores:
        if changed is images:
            return clean.scores.take(known)
        log.info("Scoring the images with %s", name)
        batch = model.answer_all(changed.samples, batch_size)
        for row, cause in batch.errors.items():
            raise BicrclError(f"{changed.samples[row]}, with {name}: {cause}")
        return batch.scores

    return robustness(images, model.classes, score)


def _unlearnt(
    images: ImageSet, name: Path, model: Scorer, old: Scorer | None, request: Request
) -> tuple[ImageSet, ImageSet | None]:
    """Those to score, and those that have been learnt, if that can be told."""
    holdings = model.holdings
    if request.run is not None:
        if not (run := StoredRun(Path(request.run))).has_history(model.tasks or run.tasks):
            raise BicrclError(f"--run {request.run}: is not the run of {model.location}")
        holdings = run.holdings
    if holdings is None:
        log.warning(
            "%s: its run is not at hand, so images that it has learnt cannot be told and left "
            "out; --run RUN names it",
            model.location,
        )
        return images, None
    learnt = are_learnt(images, *filter(None, [holdings, old.holdings if old else None]))
    held = images.take(np.flatnonzero(learnt))
    if request.keep_learnt:
        log.warning("%s: the model has learnt %d of these images", name, len(held))
        return images, held
    if held and learnt[are_of(images, model.classes)].all():
        cause = f"{name}: {len(held)} images have been learnt, which leaves none to"
        if old:
            raise CheckFailed(
                f"{cause} judge on. Judge on images that were never learnt, or take these out "
                "of the run again with --forget"
            )
        raise BicrclError(f"{cause} score. Give others, or pass --keep-learnt to score these")
    return without(images, learnt, name), held


def _screening(model: Scorer, request: Request) -> tuple[list[str], Screening | None]:
    """The positive classes, and the threshold to try. One that is yet to be chosen stands at 0."""
    own = model.screening
    positive = own.positive if own else []
    if request.positive is not None:
        positive = positive_classes(request.positive, model.classes, model.multi_label)
    if model.multi_label:
        positive = positive or model.classes * (request.sensitivity is not None)
        screening = chosen_screening(own, positive, request.threshold, None, model.classes)
        return positive, screening
    if not positive and (request.sensitivity, request.threshold) != (None, None):
        raise BicrclError("--sensitivity and --threshold need --positive A,B: the classes to refer")
    if request.sensitivity is not None:
        grouped = request.group_by is not None
        return positive, Screening(positive, 0, request.aggregate or "mean" if grouped else None)
    screening = chosen_screening(own, positive, request.threshold, request.aggregate)
    if positive and screening is None:
        raise BicrclError("--positive needs --sensitivity 95 to choose a threshold, or --threshold")
    return positive, screening


def _before(
    gate: Gate, after: Evaluation, positive: list[str], aggregate: Aggregate, request: Request
) -> Evaluation:
    """The old model's answers on the same cases."""
    old, readable = gate.old, after.given.take(np.flatnonzero(after.batch.readable))
    if not after.grouped:
        return run_over(old, readable.of(gate.known), request.batch_size)
    theirs = [name for name in old.classes if gate.names[name] in positive]
    return run_over(old, readable, request.batch_size).by_group(aggregate, theirs)[0]
