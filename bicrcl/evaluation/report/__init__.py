"""`report.html`: one file that needs no network and runs no script."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bicrcl.data.loading import decode_ahead
from bicrcl.evaluation.scoring import Evaluation
from bicrcl.metrics.history import summarise
from bicrcl.metrics.records import TaskRecord
from bicrcl.utils.formatting import for_terminal
from bicrcl.utils.templates import fill

REPORT = "report.html"
LARGEST_MATRIX = 64  # classes; beyond that, the commonest confusions stand for it
THUMBNAIL = 128


def render_report(
    tasks: Sequence[TaskRecord],
    evaluation: dict[str, Any] | None,
    comparison: dict[str, Any] | None = None,
    mistakes: Sequence[dict[str, Any]] = (),
) -> bytes:
    """It names no file and shows no image, but for the `mistakes` that it is given."""
    from bicrcl.evaluation.report import charts  # matplotlib is slow to import

    values = {
        "tasks": tasks,
        "metrics": summarise(tasks) if tasks else None,
        "scores": evaluation,
        "confusions": _commonest_confusions(evaluation) if evaluation else [],
        "largest_matrix": LARGEST_MATRIX,
        "comparison": comparison,
        "mistakes": mistakes,
        "charts": charts,
    }
    return fill(Path(__file__).with_name("report.html.j2"), values, text=for_terminal).encode()


def worst_mistakes(evaluation: Evaluation, count: int) -> list[dict[str, Any]]:
    """The most confident wrong answers on known classes, with thumbnails."""
    images, predicted = evaluation.images, evaluation.predicted
    confidence = evaluation.scores.probabilities.max(1)
    rows = [
        row
        for row in np.argsort(-confidence, kind="stable")
        if images.labels[row] != predicted[row] and images.labels[row] in evaluation.classes
    ][:count]
    decoded = decode_ahead([images.sources[row] for row in rows], THUMBNAIL, 8)
    return [
        {
            "path": str(images.sources[row]),
            "label": images.labels[row],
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
