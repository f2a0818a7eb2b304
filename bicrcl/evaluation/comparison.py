"""Is an update safe? Two models on the same images, class by class."""

import math
from collections import Counter
from typing import Any

import numpy as np

from bicrcl.evaluation.scoring import Evaluation, run_over
from bicrcl.metrics.history import share
from bicrcl.metrics.relabelling import follow, history
from bicrcl.runtime.predictor import Predictor

Z = 1.959964  # for 95% intervals


def compare(
    old: Predictor,
    new: Predictor,
    after: Evaluation,
    margin: float,
    allow_missing: bool,
    batch_size: int | None = None,
) -> dict[str, Any]:
    """`after` is the new model's evaluation. The update is safe if `problems` is empty."""
    names = successors(old, new)
    known = dict.fromkeys(name for name in names.values() if name is not None)
    before = run_over(old, after.images.of(known), batch_size)
    was = dict(zip(before.images.sources, before.predicted, strict=True))
    pairs: dict[str, list[tuple[bool, bool]]] = {name: [] for name in known}
    now_wrong = []
    images = after.images
    for source, label, now in zip(images.sources, images.labels, after.predicted, strict=True):
        if label in known and source in was:
            pairs[label].append(right := (names[was[source]] == label, now == label))
            if right == (True, False):
                now_wrong.append({"path": str(source), "label": label, "predicted": now})
    rows = {name: recall_change(outcomes) for name, outcomes in pairs.items()}
    problems = []
    for name, row in rows.items():
        if name not in new.classes:
            problems.append(f"the new model does not know {name}")
        elif not row["images"] and not allow_missing:
            problems.append(f"{name} has no test image; add some, or pass --allow-missing")
        elif row["images"] and -row["change"] > margin + 1e-9:
            problems.append(
                f"the recall of {name} fell from {row['before']:.2f} to {row['after']:.2f}, "
                f"by more than the margin of {margin:g} points"
            )
    if not before.images:
        problems.append("no image is of a class that the old model knows, so nothing was compared")
    if before.failed:
        problems.append(f"the old model cannot read {len(before.failed)} of the images")
    return {
        "passed": not problems,
        "problems": problems,
        "margin": margin,
        "per_class": rows,
        "new_classes": [name for name in new.classes if name not in known],
        "retired_classes": [name for name in names if names[name] is None],
        "right_to_wrong": now_wrong,
    }


def successors(old: Predictor, new: Predictor) -> dict[str, str | None]:
    """What the new model calls each of the old one's classes; None if it was retired."""
    earlier, steps = history(old.tasks), history(new.tasks)
    # A server does not tell its history, so there a name that both know is taken as one class.
    descends = bool(old.tasks) and steps[: len(earlier)] == earlier
    steps = steps[len(earlier) :] if descends else steps
    names = {name: follow(name, steps) for name in old.classes}
    same = [n for n in names if n in new.classes and (names[n] is None or not descends)]
    return names | {name: name for name in same}


def wilson(hits: int, total: int) -> tuple[float, float]:
    """The score interval of a proportion. Unlike the usual one, it holds near 0 and 1."""
    centre = (hits + Z**2 / 2) / (total + Z**2)
    reach = Z * math.sqrt(hits * (total - hits) / total + Z**2 / 4) / (total + Z**2)
    return max(centre - reach, 0), min(centre + reach, 1)


def paired_interval(gained: int, lost: int, total: int) -> tuple[float, float]:
    """For a change of proportion on the same images: Wald's, with one more of either kind."""
    up, down = (gained + 1) / (total + 2), (lost + 1) / (total + 2)
    reach = Z * math.sqrt((up + down - (up - down) ** 2) / (total + 2))
    return max(up - down - reach, -1), min(up - down + reach, 1)


def recall_change(outcomes: list[tuple[bool, bool]]) -> dict[str, Any]:
    """From whether each image of a class was labelled rightly before, and after."""
    counts, total = Counter(outcomes), len(outcomes)
    kept, lost, gained = counts[True, True], counts[True, False], counts[False, True]
    row: dict[str, Any] = {"images": total, "right_to_wrong": lost, "wrong_to_right": gained}
    for key, hits in (("before", kept + lost), ("after", kept + gained), ("change", gained - lost)):
        row[key], row[f"{key}_interval"] = share(hits, total), None
        if total:
            ends = paired_interval(gained, lost, total) if key == "change" else wilson(hits, total)
            row[f"{key}_interval"] = np.multiply(100.0, ends).tolist()
    return row
