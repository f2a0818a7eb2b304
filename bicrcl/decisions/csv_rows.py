"""Answers as the rows of a CSV file."""

import csv
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TextIO

from bicrcl.utils.formatting import for_csv
from bicrcl.utils.names import SEPARATOR

COLUMNS = ("path", "label", "confidence", "unfamiliar", "unfamiliarity", "disagreement", "error")


def csv_writer(
    file: TextIO, columns: Sequence[str], classes: list[str], refers: bool, versioned: bool
) -> Callable[[Mapping[str, Any]], None]:
    """It writes the header now, and returns what writes an answer's row."""
    last = ["refer", "refer_reason"] * refers + ["version"] * versioned
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*columns, *(for_csv(f"p({name})") for name in classes), *last])

    def write(answer: Mapping[str, Any]) -> None:
        answer = {**answer, "findings": SEPARATOR.join(answer.get("findings", []))}  # as in DATA
        probabilities = map(answer.get("probabilities", {}).get, classes)
        values = [*map(answer.get, columns), *probabilities, *map(answer.get, last)]
        writer.writerow(map(_cell, values))

    return write


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{abs(value):.6g}"  # rounding can take a disagreement just below 0
    if isinstance(value, str | list):
        return for_csv(value if isinstance(value, str) else "; ".join(value))
    return "" if value is None else json.dumps(value)


def is_unfamiliar(answer: Mapping[str, Any]) -> bool:
    """An image's flag, or whether most of a group's images have it."""
    mostly = 2 * answer.get("unfamiliar_images", 0) > answer.get("images", 0)
    return bool(answer.get("unfamiliar") or mostly)
