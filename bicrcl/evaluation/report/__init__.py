"""`report.html`: one file that needs no network and runs no script."""

import base64
import io
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bicrcl.data.loading import decode_ahead
from bicrcl.data.targets import PRESENT, UNKNOWN
from bicrcl.evaluation.comparison import in_words
from bicrcl.evaluation.report import charts
from bicrcl.evaluation.scoring import Evaluation, Scorer
from bicrcl.history.accuracy import summarise
from bicrcl.history.records import TaskRecord
from bicrcl.utils.formatting import fill, for_terminal, natural, ranged, short_name
from bicrcl.version import __version__

REPORT = "report.html"
LARGEST_MATRIX = 64  # classes; beyond that, the commonest confusions stand for it
THUMBNAIL = 128
STILL_RISING = 2  # points of recall, from the last doubling of a class's images


def render_evaluation(
    new: Scorer,
    old: Scorer | None,
    data: Path,
    result: dict[str, Any],
    single: Evaluation,
    thumbnails: int,
) -> bytes:
    """`result` is what `bicrcl-eval --json` prints, and `single` has the images' own answers."""
    facts: dict[str, str | None] = {}
    for role, model in zip(("Model", "Old model"), filter(None, (new, old)), strict=False):
        name = model.location or "not saved"
        served = "://" in name
        kind = "server" if served else "run" if model.number is None else "bundle"
        version = "" if model.number is None else f", version {model.number}"
        facts[role] = f"{name if served else Path(name).absolute().name} (a {kind}{version})"
        facts |= {
            f"{role}'s checksum": model.checksum,
            f"{role}'s backbone": model.backbone and short_name(model.backbone),
        }
    groups = (
        f" in {result['groups']} groups, by their {result['aggregate']}"
        if "groups" in result
        else ""
    )
    facts["Test set"] = f"{data.absolute().name}: {result['images']} images{groups}"
    facts["Date"] = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    mistakes = worst_mistakes(single, thumbnails)
    return render_report(new.tasks, result, facts, mistakes, exported=new.number is not None)


def render_run(tasks: Sequence[TaskRecord], backbone: str, weights_sha256: str) -> bytes:
    """It has no date and no folder's name, so that the same training gives the same bytes."""
    last = tasks[-1]
    facts = {"Weights' checksum": weights_sha256, "Backbone": short_name(backbone)}
    if last.evaluation:
        facts["Test set"] = f"{last.test_images} images, with the hash {last.test_fingerprint}"
    return render_report(tasks, last.evaluation, facts)


def render_report(
    tasks: Sequence[TaskRecord],
    evaluation: dict[str, Any] | None,
    facts: dict[str, Any] | None = None,
    mistakes: Sequence[dict[str, Any]] = (),
    exported: bool = False,
) -> bytes:
    """It names no file and shows no image, but for the `mistakes` that it is given."""

    classes = evaluation["classes"] if evaluation else []
    findings = "multi_label" in (evaluation or {})
    curves = {
        name: (n, curve) for n, task in enumerate(tasks, 1) for name, curve in task.curve.items()
    }
    values = {
        "facts": (facts or {}) | {"Written by": f"bicrcl {__version__}"},
        "tasks": tasks,
        "exported": exported,
        "metrics": summarise(tasks) if tasks else None,
        "scores": evaluation,
        "unit": "groups" if "groups" in (evaluation or {}) else "images",
        "order": sorted(range(len(classes)), key=lambda index: natural(classes[index])),
        "confusions": _commonest_confusions(evaluation) if evaluation and not findings else [],
        "findings": findings,
        "largest_matrix": LARGEST_MATRIX,
        "comparison": (evaluation or {}).get("against"),
        "in_words": in_words,
        "learning": [(name, *curves[name]) for name in sorted(curves, key=natural)],
        "still_rising": STILL_RISING,
        "mistakes": mistakes,
        "charts": charts,
    }
    filters: dict[str, Any] = {"text": for_terminal, "ranged": ranged}
    filters["naturally"] = lambda names: sorted(names, key=natural)
    return fill(Path(__file__).with_name("report.html.j2"), values, **filters).encode()


def worst_mistakes(evaluation: Evaluation, count: int) -> list[dict[str, Any]]:
    """The most confident wrong answers on known classes, with thumbnails."""
    images, classes, scores = evaluation.cases, evaluation.classes, evaluation.scores
    if images.multi_label:  # a mistake is as bad as its probability is far from the label
        truth = images.targets(classes)
        wrong = (truth != UNKNOWN) & (scores.answered != truth)
        confidence = (wrong * abs(truth - scores.probabilities)).max(1)
        mistaken = wrong.any(1)
        labels, predicted = (
            [", ".join(compress(classes, row)) or "no finding" for row in masks]
            for masks in (truth == PRESENT, scores.answered)
        )
    else:
        labels, predicted = [*images.labels], evaluation.predicted
        confidence = scores.decisions.confidence
        mistaken = np.not_equal(labels, predicted) & np.isin(labels, classes)
    rows = [row for row in np.argsort(-confidence, kind="stable") if mistaken[row]][:count]
    decoded = decode_ahead([images.samples[row] for row in rows], THUMBNAIL, 8)
    return [
        {
            "path": str(images.samples[row]),
            "label": labels[row],
            "predicted": predicted[row],
            "confidence": float(confidence[row]),
            "jpeg": _jpeg(pixels),
        }
        for row, pixels in zip(rows, decoded, strict=True)
        if isinstance(pixels, np.ndarray)
    ]


def _jpeg(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return base64.b64encode(file.getvalue()).decode()


def _commonest_confusions(evaluation: dict[str, Any]) -> list[tuple[str, str, int]]:
    classes, wrong = evaluation["classes"], np.array(evaluation["confusion"])
    np.fill_diagonal(wrong, 0)
    cells = sorted(np.argwhere(wrong).tolist(), key=lambda cell: -wrong[tuple(cell)])[:30]
    return [(classes[row], classes[column], int(wrong[row, column])) for row, column in cells]
