"""A pathologist's outlines, from the GeoJSON that QuPath exports."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely.errors import ShapelyError
from shapely.geometry import shape

from bicrcl.errors import BicrclError
from bicrcl.utils.blame import blaming
from bicrcl.utils.names import composed
from bicrcl.utils.text import read_text

# What QuPath computes, under its names of today and of before version 0.3.
NOT_DRAWN = {"detection", "tile", "cell", "tmaCore", "tma_core", "root", "TMACoreObject"}
NOT_DRAWN |= {"PathDetectionObject", "PathTileObject", "PathCellObject", "PathRootObject"}
FRAME = "Region*"  # QuPath's class for an area to work in, which says nothing of its tissue
MALFORMED = (ShapelyError, AttributeError, LookupError, TypeError, ValueError, OverflowError)


class Outline(NamedTuple):
    label: str | None  # None for an area to ignore
    area: Any  # a shapely geometry


def read_outlines(file: Path, passed_over: Counter[str]) -> list[Outline]:
    """`passed_over` counts the other objects, by the words that follow their number."""
    try:
        with blaming(f"{file}: not valid JSON", json.JSONDecodeError, RecursionError):
            features = list(_features(json.loads(read_text(file))))
            found = [_outline(feature, passed_over) for feature in features]
    except MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise BicrclError(f"{file}: not GeoJSON as QuPath exports it: {cause}") from error
    return [outline for outline in found if outline]


def _features(content: Any) -> Iterator[dict[str, Any]]:
    if isinstance(content, list):
        for item in content:
            yield from _features(item)
    elif not isinstance(content, dict):
        raise TypeError("expected a FeatureCollection, a Feature or a list of them")
    elif content["type"] == "FeatureCollection":
        yield from _features(content["features"])
    elif content["type"] == "Feature":
        yield content
        properties = content.get("properties") or {}
        yield from _features(properties.get("childObjects") or properties.get("children") or [])
    elif content.keys() & {"coordinates", "geometries"}:
        yield {"geometry": content}
    else:
        raise TypeError(f"{content['type']!r} is no type of feature or geometry")


def _outline(feature: dict[str, Any], passed_over: Counter[str]) -> Outline | None:
    properties = feature.get("properties") or {}
    kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    if kind in NOT_DRAWN:
        passed_over["objects that QuPath computed"] += 1
    elif not (area := _area(feature.get("geometry"))):
        passed_over["annotations with no area"] += 1
    elif (label := _label(properties.get("classification"))) in ("", FRAME):
        passed_over["outlines with no class"] += 1
    elif label.endswith("*"):
        passed_over["outlines of a class to ignore, whose name ends in *"] += 1
        return Outline(None, area)
    else:
        return Outline(label, area)
    return None


def _label(classification: Any) -> str:
    if isinstance(classification, dict):
        classification = classification.get("names") or classification.get("name")
    if isinstance(classification, list):
        classification = ": ".join(classification)  # as QuPath shows a derived class
    return "" if classification is None else composed(str(classification).strip())


def _area(geometry: Any) -> Any:
    """Its polygons, mended where a hand-drawn line crosses itself. It is empty if it has none."""
    if not geometry:
        return None
    with np.errstate(invalid="ignore"):
        drawn = shape(geometry)
    if not (np.abs(shapely.get_coordinates(drawn)) < 2**31).all():
        raise ValueError("a coordinate is not a number of pixels")
    parts = shapely.get_parts(shapely.make_valid(shapely.get_parts(drawn)))
    return shapely.union_all(parts[shapely.area(parts) > 0])
