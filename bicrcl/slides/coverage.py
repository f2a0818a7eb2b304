"""From outlines to the classes of tiles."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import shapely

from bicrcl.slides.grid import Grid, Place
from bicrcl.slides.outlines import Outline

LEAST_COVER = 0.75  # of a tile, by one class
EDGES = 2**14  # of an outline at a time


def outlined_tiles(grid: Grid, outlines: list[Outline]) -> list[list[Place]]:
    """Each outline's tiles. Those of one class may cover a tile together; the largest part wins."""
    shares: dict[tuple[Place, str], dict[int, float]] = defaultdict(dict)
    for index, ((label, area), lost) in enumerate(zip(outlines, _lost(outlines), strict=True)):
        if label is not None:
            # Cutting many holes into a long outline takes far longer than measuring both.
            taken = dict(_shares(grid, shapely.union_all(lost))) if lost else {}
            for place, share in _shares(grid, area):
                shares[place, label][index] = share - taken.get(place, 0)
    tiles: list[list[Place]] = [[] for _ in outlines]
    for (place, _), parts in shares.items():
        if sum(parts.values()) >= LEAST_COVER - 1e-9:
            tiles[max(parts, key=parts.__getitem__)].append(place)
    return tiles


def _lost(outlines: list[Outline]) -> list[list[Any]]:
    """The areas that each gives up. One that lies mostly inside a larger one takes its place.

    Where two classes overlap in any other way, the area goes to neither.
    """
    drawn = np.array([outline.area for outline in outlines], object)
    sizes, lengths = shapely.area(drawn), shapely.get_num_coordinates(drawn)
    tree, bounds = shapely.STRtree(drawn), shapely.bounds(drawn)
    lost: list[list[Any]] = [[] for _ in outlines]

    def prevails(one: int, other: int, shared: float) -> bool:
        if outlines[one].label == outlines[other].label:
            return bool((sizes[one], one) <= (sizes[other], other))
        return bool(sizes[one] < 0.99 * sizes[other] and shared > sizes[one] / 2)

    for index, area in enumerate(drawn):
        shorter = [at for at in tree.query(area) if (lengths[at], at) < (lengths[index], index)]
        for at, piece in _near(area, shorter, bounds):
            if (shared := piece.intersection(drawn[at])).area:
                for one, other in ((index, at), (at, index)):
                    lost[one] += [] if prevails(one, other, shared.area) else [shared]
    return lost


def _near(area: Any, others: list[int], bounds: np.ndarray) -> Iterator[tuple[int, Any]]:
    """The piece of a long outline around each of the others, cut out by halving them."""
    if not (others and area):
        return
    corner, opposite = bounds[others, :2].min(0) - 1, bounds[others, 2:].max(0) + 1
    piece = area.intersection(shapely.box(*corner, *opposite))
    if len(others) == 1:
        yield others[0], piece
        return
    others = sorted(others, key=bounds[:, (opposite - corner).argmax()].__getitem__)
    yield from _near(piece, others[: len(others) // 2], bounds)
    yield from _near(piece, others[len(others) // 2 :], bounds)


def _shares(grid: Grid, area: Any) -> Iterator[tuple[Place, float]]:
    """Exactly, and in one pass over the edges, as a font's letters are drawn: each edge adds the
    area on its right to its row of tiles, or takes it away if it runs the other way."""
    whole = shapely.box(0, 0, grid.columns * grid.width, grid.rows * grid.height)
    area = area if whole.covers(area.envelope) else area.intersection(whole)
    rings = shapely.get_rings(shapely.get_parts(area.normalize()))
    points, ring = shapely.get_coordinates(rings, return_index=True)
    if not len(points := points / (grid.width, grid.height)):
        return
    corner = np.floor(points.min(0)).astype(int)
    columns, rows = np.floor(points.max(0)).astype(int) - corner + 2
    edges = np.stack([points[:-1], points[1:]], 1)[ring[:-1] == ring[1:]] - corner
    steps = np.zeros((rows, columns))
    for start in range(0, len(edges), EDGES):
        pieces = _cut(_cut(edges[start : start + EDGES], 0), 1)
        (x, y), rise = pieces.mean(1).T, pieces[:, 0, 1] - pieces[:, 1, 1]
        row, column = y.astype(int), x.astype(int)
        np.add.at(steps, (row, column), rise * (column + 1 - x))
        np.add.at(steps, (row, column + 1), rise * (x - column))
    covered = np.abs(steps.cumsum(1)).round(10)
    places = (np.argwhere(covered) + corner[::-1]).tolist()
    yield from zip(map(tuple, places), covered[covered > 0].tolist(), strict=True)


def _cut(edges: np.ndarray, axis: int) -> np.ndarray:
    """[edges, 2 ends, 2 axes], in pieces that end where they cross a whole number on that axis."""
    first = np.floor(edges[..., axis].min(1))
    counts = np.maximum(np.ceil(edges[..., axis].max(1)) - first, 1).astype(int)
    line = (first - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
    edges = edges.repeat(counts, 0)
    along, step = edges[..., axis], edges[:, 1:] - edges[:, :1]
    moved = along.clip(line[:, None], line[:, None] + 1) - along
    return edges + step * (moved / np.where(step[..., axis], step[..., axis], 1))[..., None]
