"""A map as GeoJSON that QuPath imports: an annotation for each connected region of a class."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np
import shapely

from bicrcl.maps.tile_map import TileMap, colour_of
from bicrcl.slides.files import MAP_MARK

Run = tuple[int, int, int]  # tiles side by side: their row, their first column, and their last + 1


def write_regions(tiles: TileMap, file: TextIO) -> None:
    file.write(f'{MAP_MARK}, "features": [')
    for number, feature in enumerate(_features(tiles)):
        file.write(f"{',' if number else ''}\n{json.dumps(feature)}")
    file.write("\n]}\n")


def _features(tiles: TileMap) -> Iterator[dict[str, Any]]:
    grid = tiles.grid
    for index in np.unique(tiles.labels[tiles.labels >= 0]).tolist():
        classification = {"name": tiles.classes[index], "color": colour_of(index)}
        for runs in connected(tiles.labels == index):
            count = sum(end - start for _, start, end in runs)
            share = sum(int(tiles.unfamiliar[y, a:b].sum()) for y, a, b in runs) / count
            properties = {"objectType": "annotation", "classification": classification}
            measurements = {"Tiles": count, "Unfamiliar share": round(share, 3)}
            named = {"name": "mostly unfamiliar"} if share > 0.5 else {}
            yield {
                "type": "Feature",
                "geometry": {
                    "type": "Polygon",
                    "coordinates": _rings(runs, grid.width, grid.height),
                },
                "properties": properties | named | {"measurements": measurements},
            }


def connected(mask: np.ndarray) -> Iterator[list[Run]]:
    """The runs of each region, as soon as it ends. Tiles that meet at a corner are not joined."""
    above: list[list[Run]] = []  # the regions that reach the row above
    owners = np.full(mask.shape[1], -1)  # for each tile of that row, which of them holds it
    for y, row in enumerate([*mask, np.zeros_like(mask[0])]):
        regions = dict(enumerate(above))
        ends = np.flatnonzero(np.diff(row, prepend=False, append=False)).reshape(-1, 2).tolist()
        below = np.full_like(owners, -1)
        for new, (start, end) in enumerate(ends, len(above)):
            regions[new] = [(y, start, end)]
            touched = [new, *(set(owners[start:end].tolist()) - {-1})]
            kept, *joined = sorted(touched, key=lambda key: (-len(regions[key]), key))
            below[start:end] = kept
            for key in joined:
                regions[kept] += regions.pop(key)
                if key != new:
                    owners[owners == key], below[below == key] = kept, kept
        going_on = np.unique(below[below >= 0]).tolist()
        above = [regions.pop(key) for key in going_on]
        owners = np.where(below >= 0, np.searchsorted(going_on, below), -1)
        yield from regions.values()


def _rings(runs: list[Run], width: int, height: int) -> list[list[list[int]]]:
    """The region's edge, and then those of its holes."""
    rows, starts, ends = np.array(runs).T
    region = shapely.union_all(shapely.box(starts, rows, ends, rows + 1))
    rings = []
    for ring in shapely.get_rings(shapely.geometry.polygon.orient(region)):
        points = shapely.get_coordinates(ring)[:-1].astype(np.int64)
        turns = (np.roll(points, 1, 0) != np.roll(points, -1, 0)).all(1)
        corners = (points[turns] * (width, height)).tolist()
        rings.append([*corners, corners[0]])
    return rings
