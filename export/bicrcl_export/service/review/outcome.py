"""The gate's result as counts of reference images, which the page puts into words."""

from collections import Counter
from typing import Any


def outcome_of(result: dict[str, Any]) -> dict[str, Any]:
    """From what `bicrcl-eval --against --json` prints. It names no image."""
    gate = result["against"]
    classes = []
    for name in gate["new_classes"]:
        figures = result["per_class"][name]
        found = round(figures["images"] * (figures["sensitivity"] or 0) / 100)
        classes.append({"name": name, "change": "new", "images": figures["images"], "after": found})
    for name, row in gate["per_class"].items():
        taken = Counter(x["predicted"] for x in gate["right_to_wrong"] if x["label"] == name)
        classes.append(
            _counts(name, row) | {"rival": max(taken, key=taken.__getitem__, default=None)}
        )
    referrals = [_counts(name, row) for name, row in gate.get("refer", {}).items()]
    return {
        "classes": classes,
        "gone": gate["retired_classes"],
        "unchecked": [row["name"] for row in classes if not row["images"]],
        "referrals": referrals,
        "contradicted": gate["contradicted"],
        "could_show": gate["power"] and round(gate["power"]["points"]),
        "problems": gate["problems"],
        "advice": gate["advice"],
    }


def _counts(name: str, row: dict[str, Any]) -> dict[str, Any]:
    if not (images := row["images"]):
        return {"name": name, "change": "unchecked", "images": 0}
    before, after = (round(images * row[key] / 100) for key in ("before", "after"))
    change = "same" if after == before else "better" if after > before else "lower"
    return {
        "name": name,
        "change": "worse" if row["harm"] else change,
        "images": images,
        "before": before,
        "after": after,
    }
