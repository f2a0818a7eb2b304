"""The gate's result as counts of reference images, which the page puts into words."""

from collections.abc import Mapping
from typing import Any


def outcome_of(result: dict[str, Any], ids: Mapping[str, str]) -> dict[str, Any]:
    """From what `bicrcl-eval --against --json` prints. `ids` are the reference images', by path."""
    gate = result["against"]
    classes = []
    for name in gate["new_classes"]:
        figures = result["per_class"][name]
        found = round(figures["images"] * (figures["sensitivity"] or 0) / 100)
        answers = zip(
            result["classes"], result["confusion"][result["classes"].index(name)], strict=True
        )
        row = {"name": name, "change": "new", "images": figures["images"], "after": found}
        classes.append(row | {"taken_for": {x: n for x, n in answers if n and x != name}})
    classes += [_counts(name, row) for name, row in gate["per_class"].items()]
    return {
        "classes": classes,
        "wrong": [row | {"id": ids.get(row["path"])} for row in gate["right_to_wrong"]],
        "unchecked": [row["name"] for row in classes if not row["images"]],
        "referrals": [_counts(name, row) for name, row in gate.get("refer", {}).items()],
        "contradicted": gate["contradicted"],
        "could_show": gate["power"] and round(gate["power"]["points"]),
        "problems": gate["problems"],
        "advice": gate["advice"],
    }


def blamed_labels(outcome: dict[str, Any]) -> set[str]:
    """Those that contradict the model, or else those that have taken other classes' images."""
    worse = {row["name"] for row in outcome["classes"] if row["change"] == "worse"}
    wrong = (row for row in outcome.get("wrong", ()) if row["label"] in worse or not worse)
    contradicted = {row["label"] for row in outcome.get("contradicted", ())}
    return contradicted or {row["predicted"] for row in wrong}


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
