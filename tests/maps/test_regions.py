import io
import json

import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from shapely.geometry import shape

from bicrcl.maps.regions import write_regions
from bicrcl.maps.tile_map import TileMap
from bicrcl.slides.grid import Grid


@given(arrays(np.int16, (9, 11), elements=st.sampled_from([-1, 0, 0, 0, 1]), fill=st.nothing()))
def test_regions_are_valid_and_are_exactly_the_joined_tiles_of_their_class(labels):
    tiles = TileMap(Grid(None, (1, 1), 10, 7, 11, 9), ["a", "b"])
    tiles.labels[:], tiles.unfamiliar[:3] = labels, labels[:3] >= 0
    write_regions(tiles, file := io.StringIO())
    features = json.loads(file.getvalue())["features"]
    for index, name in enumerate(tiles.classes):
        own = [f for f in features if f["properties"]["classification"]["name"] == name]
        regions, (y, x) = [shape(f["geometry"]) for f in own], np.nonzero(labels == index)
        expected = shapely.union_all(shapely.box(10 * x, 7 * y, 10 * x + 10, 7 * y + 7))
        assert all(shapely.is_valid(regions)) and shapely.union_all(regions).equals(expected)
        assert len(regions) == shapely.get_num_geometries(expected)
        for feature, region in zip(own, regions, strict=True):
            flagged = region.intersection(shapely.box(0, 0, 110, 21)).area / region.area
            measured = feature["properties"]["measurements"]
            assert measured == {"Tiles": region.area / 70, "Unfamiliar share": round(flagged, 3)}
