import json
from collections import Counter

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from bicrcl import BicrclError
from bicrcl.slides.coverage import _near, _shares, outlined_tiles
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


STARS = st.lists(st.tuples(st.floats(-40, 200), st.floats(-40, 170)), min_size=3, max_size=9)


@given(STARS)
def test_shares_are_the_exact_areas_for_any_shape(points):
    area = shapely.LineString(points).buffer(9)  # it has bays and holes
    found = dict(_shares(GRID, area))
    for row, column in np.ndindex(GRID.rows, GRID.columns):
        tile = shapely.box(*np.multiply([column, row, column + 1, row + 1], TILE))
        assert found.pop((row, column), 0) == pytest.approx((area & tile).area / TILE**2, abs=1e-8)
    assert not found


@pytest.mark.parametrize("drift", [0, 1])
def test_small_outlines_meet_only_the_part_of_a_long_one_that_is_near(drift):
    large = shapely.Point(0, 0).buffer(1000, 1000)
    small = [shapely.Point(900 + 100 * drift, y).buffer(5) for y in range(-99, 99, 12)]
    pieces = dict(_near(large, [*range(len(small))], shapely.bounds(small)))
    for at, own in enumerate(small):
        assert shapely.get_num_coordinates(pieces[at]) < 20
        assert (pieces[at] & own).area == pytest.approx((large & own).area)


@pytest.mark.parametrize(
    "bad",
    [
        outline("B", [[0, 0], [1, 1]]),
        outline("B", []),
        outline("B", [[0, 0], [9, 9], [float("nan"), 3], [0, 0]]),
        outline("B", [[0, 0], [9], [5, 3], None]),
        outline(None, WHOLE, classification="{'name': 'B"),
        {"type": "Feature", "geometry": {"type": "Polygon"}},
        {"type": "Feature", "geometry": None, "properties": None},
        None,
    ],
)
def test_one_bad_annotation_costs_a_slide_no_others(tmp_path, bad):
    holed = outline("A", ring(0, 0, 1, 1)[:-1], [[5, 5]])
    parts = [[[[1, 1], [2, 2]]], [[[*point, 0] for point in ring(2, 0, 3, 1)]]]
    several = outline("C") | {"geometry": {"type": "MultiPolygon", "coordinates": parts}}
    file = write_outlines(tmp_path / "a", [holed, bad, several])
    assert plan_of(read_outlines(file, counts := Counter())) == "A.C.. ..... ..... ....."
    assert counts.total() == 1


@pytest.mark.parametrize("as_text", [repr, json.dumps])
def test_a_class_may_have_been_saved_as_text(tmp_path, as_text):
    classes = [{"name": "Paget's", "color": None}, {"names": ["Tumor", "Positive"]}]
    drawn = [outline(None, WHOLE, classification=as_text(own)) for own in classes]
    found = read_outlines(write_outlines(tmp_path / "a", drawn), Counter())
    assert [own.label for own in found] == ["Paget's", "Tumor: Positive"]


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
        (json.dumps(outline("A", [0, 0, 1, 1])), "not GeoJSON"),
        (json.dumps(outline("A", [[0, 0], [1, 1], ["NaN", 3], [0, 0]])), "not a number of pixels"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, cause):
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(BicrclError, match=rf"(?s)a\.geojson: .*{cause}"):
        read_outlines(tmp_path / "a.geojson", Counter())
