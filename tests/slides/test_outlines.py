import json
from collections import Counter

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from bicrcl import BicrclError
from bicrcl.slides.coverage import outlined_tiles
from bicrcl.slides.grid import Grid
from bicrcl.slides.outlines import Outline, read_outlines
from pyramids import TILE, outline, ring, write_outlines

GRID = Grid(None, (2, 2), TILE, TILE, 5, 4)


def plan_of(outlines):
    plan = np.full((GRID.rows, GRID.columns), ".")
    for drawn, places in zip(outlines, outlined_tiles(GRID, outlines), strict=True):
        for place in places:
            assert plan[place] == "."
            plan[place] = drawn.label
    return " ".join(map("".join, plan))


WHOLE = ring(0, 0, 5, 4)


@pytest.mark.parametrize(
    ("features", "plan"),
    [
        ([outline("A", ring(0.2, 0, 2.7, 1))], "AA... ..... ..... ....."),
        ([outline("A", WHOLE, ring(1, 1, 3, 2))], "AAAAA A..AA AAAAA AAAAA"),
        (
            [outline("B", ring(1, 1, 4, 4)), outline("A", WHOLE), outline("A", ring(2, 2, 3, 3))],
            "AAAAA ABBBA ABABA ABBBA",
        ),
        (
            [outline("A", WHOLE, childObjects=[outline("B", ring(0, 0, 1.5, 1))])],
            "B.AAA AAAAA AAAAA AAAAA",
        ),
        (
            [outline("A", ring(0, 0, 3, 1)), outline("B", ring(2, 0, 5, 2))],
            "AA.BB ..BBB ..... .....",
        ),
        ([outline("A", WHOLE), outline("B", WHOLE)], "..... ..... ..... ....."),
        ([outline("A", ring(0, 0, 0.5, 1))] * 2, "..... ..... ..... ....."),
        (
            [outline("A", ring(0, 0, 0.5, 1)), outline("A", ring(0.5, 0, 1, 1))],
            "A.... ..... ..... .....",
        ),
        (
            [
                outline("A", WHOLE),
                outline("Ignore*", ring(0, 0, 1, 1)),
                outline("Region*", ring(1, 0, 2, 1)),
                outline(None, ring(2, 0, 3, 1)),
                outline("B", ring(3, 0, 4, 1), objectType="detection"),
            ],
            ".AAAA AAAAA AAAAA AAAAA",
        ),
        (  # it crosses itself
            [outline("A", [[0, 0], [160, 128], [160, 0], [0, 128], [0, 0]])],
            "..... AA.AA AA.AA .....",
        ),
    ],
)
def test_a_tile_takes_the_class_that_covers_most_of_it(tmp_path, features, plan):
    assert plan_of(read_outlines(write_outlines(tmp_path / "a", features), Counter())) == plan


@given(st.lists(st.tuples(st.integers(-40, 200), st.integers(-40, 170)), min_size=3, max_size=8))
def test_coverage_agrees_with_counting_pixels(points):
    area = shapely.MultiPoint(points).convex_hull.buffer(1)
    y, x = np.mgrid[: 4 * TILE, : 5 * TILE] + 0.5
    shares = shapely.contains_xy(area, x, y).reshape(4, TILE, 5, TILE).mean((1, 3))
    found = np.array([list(row) for row in plan_of([Outline("A", area)]).split()]) == "A"
    assert found[shares > 0.78].all() and not found[shares < 0.72].any()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_form_that_qupath_writes_is_read(tmp_path, encoding):
    derived = outline(None, WHOLE, classification={"names": ["Tumör", "Positive"]})
    old = outline(None, WHOLE, classification={"name": "Stroma", "colorRGB": -1})
    old["properties"]["measurements"] = {"Area": "NaN"}
    cell = old | {"id": "PathCellObject", "properties": {"classification": {"name": "Stroma"}}}
    point = old | {"geometry": {"type": "Point", "coordinates": [1, 2]}}
    several = old | {"geometry": {"type": "MultiPolygon", "coordinates": [[WHOLE], [WHOLE]]}}
    features = [derived, several, cell, point, outline(None, WHOLE), derived["geometry"]]
    for content in (features, {"type": "FeatureCollection", "features": features}, derived):
        (tmp_path / "a").write_text(json.dumps(content, ensure_ascii=False), encoding)
        found = read_outlines(tmp_path / "a", counts := Counter())
        assert {drawn.area.area for drawn in found} == {20 * TILE**2}
        assert [drawn.label for drawn in found] == ["Tumör: Positive", "Stroma"][: len(found)]
        assert sorted(counts.values()) == ([] if content is derived else [1, 1, 2])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"type": "Feature', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "expected a FeatureCollection"),
        ("{}", "'type' is missing"),
        (json.dumps(outline("A", [[0, 0], [1, 1]])), "not GeoJSON"),
        (json.dumps(outline("A", [[0, 0], [1, 1], ["NaN", 3], [0, 0]])), "not a number of pixels"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, cause):
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(BicrclError, match=rf"a\.geojson: .*{cause}"):
        read_outlines(tmp_path / "a.geojson", Counter())
