"""From outlines to the classes of tiles."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import shapely

from bicrcl.slides.grid import Grid, Place
from bicrcl.slides.outlines import Outline

LEAST_COVER = 0.75  # of a tile, by one class


def outlined_tiles(grid: Grid, outlines: list[Outline]) -> list[list[Place]]:
    """Each outline's tiles. Those of one class may cover a tile together; the largest part wins."""
    shares: dict[tuple[Place, str], dict[int, float]] = defaultdict(dict)
    for index, (outline, area) in enumerate(zip(outlines, _apart(outlines), strict=True)):
        if outline.label is not None and area:
            for place, share in _shares(grid, area):
                shares[place, outline.label][index] = share
    tiles: list[list[Place]] = [[] for _ in outlines]
    for (place, _), parts in shares.items():
        if sum(parts.values()) >= LEAST_COVER - 1e-9:
            tiles[Counter(parts).most_common(1)[0][0]].append(place)
    return tiles


def _apart(outlines: list[Outline]) -> list[Any]:
    """Each one's own area. One that lies mostly inside a larger one takes its place there.

    Where two classes overlap in any other way, the area goes to neither.
    """
    drawn = [outline.area for outline in outlines]
    sizes, tree, own = shapely.area(drawn), shapely.STRtree(drawn), []

    def prevails(one: int, other: int) -> bool:
        if outlines[one].label == outlines[other].label:
            return bool((sizes[one], one) <= (sizes[other], other))
        smaller = sizes[one] < 0.99 * sizes[other]
        return bool(smaller and drawn[one].intersection(drawn[other]).area > sizes[one] / 2)

    for index, area in enumerate(drawn):
        rivals = [drawn[at] for at in tree.query(area, "intersects") if not prevails(index, at)]
        own.append(area.difference(shapely.union_all(rivals)) if rivals else area)
    return own


def _shares(grid: Grid, area: Any) -> Iterator[tuple[Place, float]]:
    """Row by row, so that each tile meets only a small piece of a long outline."""
    left, top, right, bottom = area.bounds
    for row in _span(top, bottom, grid.height, grid.rows):
        upper, lower = row * grid.height, (row + 1) * grid.height
        if strip := area.intersection(shapely.box(left, upper, right, lower)):
            columns = np.array(_span(strip.bounds[0], strip.bounds[2], grid.width, grid.columns))
            tiles = shapely.box(columns * grid.width, upper, (columns + 1) * grid.width, lower)
            covered = shapely.area(shapely.intersection(strip, tiles)) / (grid.width * grid.height)
            for column, share in zip(columns.tolist(), covered.tolist(), strict=True):
                if share:
                    yield (row, column), share


def _span(start: float, end: float, side: int, count: int) -> range:
    return range(max(math.floor(start / side), 0), min(math.ceil(end / side), count))
