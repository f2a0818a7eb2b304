"""A pathologist's outlines, from the GeoJSON that QuPath exports."""

import json
from ast import literal_eval
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely.errors import ShapelyError

from bicrcl.errors import BicrclError, listing
from bicrcl.slides.files import unpacked
from bicrcl.utils.blame import blaming
from bicrcl.utils.names import composed
from bicrcl.utils.progress import log
from bicrcl.utils.text import MAX_BYTES, read_text

# What QuPath computes, under its names of today and of before version 0.3.
NOT_DRAWN = {"detection", "tile", "cell", "tmaCore", "tma_core", "root", "TMACoreObject"}
NOT_DRAWN |= {"PathDetectionObject", "PathTileObject", "PathCellObject", "PathRootObject"}
FRAME = "Region*"  # QuPath's class for an area to work in, which says nothing of its tissue
MALFORMED = (
    ShapelyError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    OverflowError,
    SyntaxError,
)


class Outline(NamedTuple):
    label: str | None  # None for an area to ignore
    area: Any  # a shapely geometry


def read_outlines(
    file: Path, passed_over: Counter[str], kept: Collection[str] = ()
) -> list[Outline]:
    """`passed_over` counts the other objects, by the words that follow their number.

    `kept` are classes though their names end in *.
    """
    with blaming(f"{file}: not valid JSON", Exception):  # the unpackers raise many types
        is_packed = file.suffix.lower() in (".gz", ".zip")
        features = list(
            _features(json.loads(unpacked(file, MAX_BYTES) if is_packed else read_text(file)))
        )
    found, faults = [], []
    for number, feature in enumerate(features, 1):
        try:
            found.append(_outline(feature, passed_over, kept))
        except MALFORMED as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            faults.append(f"annotation {number}: {cause}")
    if faults and not any(found):
        raise BicrclError(f"{file}: not GeoJSON as QuPath exports it:{listing(faults, 3)}")
    if faults:
        passed_over["annotations that cannot be read"] += len(faults)
        log.warning("%s: leaving out what cannot be read:%s", file, listing(faults, 3))
    return [outline for outline in found if outline]


def _features(content: Any) -> Iterator[Any]:
    """Each with those that it holds. What is wrong with one shows when it is read."""
    if isinstance(content, list):
        for item in content:
            yield from _features(item)
    elif isinstance(content, dict) and "features" in content:
        yield from _features(content["features"])
    else:
        yield content
        if isinstance(content, dict) and isinstance(own := content.get("properties"), dict):
            yield from _features(own.get("childObjects") or own.get("children") or [])


def _outline(feature: Any, passed_over: Counter[str], kept: Collection[str]) -> Outline | None:
    if not isinstance(feature, dict):
        raise TypeError("expected a FeatureCollection, a Feature or a list of them")
    geometry = feature.get("geometry") if feature["type"] == "Feature" else feature
    properties = feature.get("properties") or {}
    kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    if kind in NOT_DRAWN:
        passed_over["objects that QuPath computed"] += 1
    elif not (area := _area(geometry)):
        passed_over["annotations with no area"] += 1
    elif (label := _label(properties.get("classification"))) in ("", FRAME):
        passed_over["outlines with no class"] += 1
    elif label.endswith("*") and label not in kept:
        passed_over[f"outlines of {label}, which QuPath ignores (--keep-class)"] += 1
        return Outline(None, area)
    else:
        return Outline(label, area)
    return None


def _label(classification: Any) -> str:
    if isinstance(text := classification, str) and text.startswith("{"):  # as GeoPandas saves it
        classification = json.loads(text) if text.lstrip("{ \n")[:1] == '"' else literal_eval(text)
    if isinstance(classification, dict):
        classification = classification.get("names") or classification.get("name")
    if isinstance(classification, list):
        classification = ": ".join(classification)  # as QuPath shows a derived class
    return "" if classification is None else composed(str(classification).strip())


def _area(geometry: Any) -> Any:
    """Its polygons, mended where a hand-drawn line crosses itself. It is empty if it has none."""
    parts = shapely.get_parts(shapely.make_valid([*_polygons(geometry)] or [shapely.Polygon()]))
    return shapely.union_all(parts[shapely.area(parts) > 0])


def _polygons(geometry: Any) -> Iterator[Any]:
    """A stray click leaves a ring of one or two points, which costs the others nothing."""
    kind = geometry and geometry["type"]
    if kind == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _polygons(part)
    elif kind in ("Polygon", "MultiPolygon"):
        for rings in [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]:
            if rings and len(rings[0]) > 2:
                shell, *holes = (np.array(ring, float)[:, :2] for ring in rings if len(ring) > 2)
                if not all((np.abs(ring) < 2**31).all() for ring in (shell, *holes)):
                    raise ValueError("a coordinate is not a number of pixels")
                yield shapely.Polygon(shell, holes)
