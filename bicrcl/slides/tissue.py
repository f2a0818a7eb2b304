"""Which tiles hold tissue: what is stained, with fat's empty cells, and without ink or shadows."""

import math
from functools import partial
from itertools import product

import numpy as np

from bicrcl.images import ImageError
from bicrcl.slides.grid import Grid, Place
from bicrcl.slides.pyramid import GLASS
from bicrcl.slides.slide import Slide
from bicrcl.utils.iterators import map_ahead
from bicrcl.utils.progress import progress_bar

OVERVIEW, STRIP = 1200, 200  # px along its longer side, and the rows that one thread makes of it
COARSE = 8  # µm a pixel, at which the whole slide is searched
FINE, CELL = 2, 3  # µm a pixel, at which a tile is searched for cells, and their radius there
BLOCK = 320  # px of that search at a time
FAT_CELL = 110  # µm: a gap up to this wide is part of the tissue around it
LEAST_TISSUE = 0.25  # of a tile
LEAST_STAIN = 0.03  # of a tile, as much as the walls of fat cells cover
LEAST_CELLS, LEAST_SPOTS = 0.01, 0.06  # of a tile: what is plainly cells, or else any fine detail
# These are levels of 255.
SHADE, FAINT = 40, 8  # a pixel this much darker than glass is stained, or this much if it has
TINT, WALL = 6, 8  # either so much of a hue, or lies so far below the pixels on both its sides
DETAIL = 10  # a cell against its surroundings. Ink on the cover glass is too blurred for it
FILLER = 3  # no stain is as black as what some programs put around a scan


def overview(slide: Slide) -> np.ndarray:
    width, height = slide.size
    scale = OVERVIEW / max(width, height)
    columns, rows = max(round(width * scale), 1), max(round(height * scale), 1)

    def strip(top: int) -> np.ndarray:
        count, step = min(STRIP, rows - top), height / rows
        return slide.view((0, top * step, width, count * step), columns, count)

    return np.concatenate([*map_ahead(strip, range(0, rows, STRIP), 16)])


def glass_colour(picture: np.ndarray) -> np.ndarray:
    """Of an overview. Lamps and scanners tint it, and a slide may show none."""
    pixels = _channels(picture[::4, ::4]).reshape(3, -1)
    darkest, brightest = pixels.min(0), pixels.max(0)
    scanned = darkest[(brightest > FILLER) & (darkest < GLASS)]
    if len(scanned) and np.median(scanned) < 20 and (darkest > 150).mean() < 0.01:
        raise ImageError("its background is black, as in fluorescence; only brightfield is read")
    pale = (darkest > 170) & (brightest - darkest < 30)
    if not pale.any():
        return np.full(3, GLASS)
    # Pure white may be what was not scanned, beside glass that is a little grey.
    grey = pale & (darkest < GLASS - FILLER) & (brightest - darkest < 10)
    pale = grey if grey.sum() > pale.sum() / 5 else pale
    return np.median(pixels[:, pale & (darkest >= np.quantile(darkest[pale], 0.75))], 1)


def find_tissue(
    grid: Grid, picture: np.ndarray, among: np.ndarray | None = None, with_ink: bool = False
) -> np.ndarray:
    """bool [rows, columns]. `picture` is the slide's overview. Only tiles `among` are looked at."""
    glass = glass_colour(picture).astype(np.int16)[:, None, None]
    tissue = np.ones((grid.rows, grid.columns), bool) if among is None else among.copy()
    cell = int(np.clip(round(grid.microns / COARSE), 4, 64))  # px of the search for each tile
    step = BLOCK // cell
    corners = product(range(0, grid.rows, step), range(0, grid.columns, step))
    blocks = [(y, x, tissue[y : y + step, x : x + step]) for y, x in corners]
    blocks = [block for block in blocks if block[2].any()]
    found = map_ahead(partial(_search, grid, glass, cell, with_ink), blocks, 16)
    with progress_bar("finding tissue", len(blocks), "block") as bar:
        for (*_, wanted), block in zip(blocks, found, strict=True):
            wanted[:] = block
            bar.update()
    return tissue


def _search(
    grid: Grid, glass: np.ndarray, cell: int, with_ink: bool, block: tuple[int, int, np.ndarray]
) -> np.ndarray:
    top, left, wanted = block
    reach = max(round(FAT_CELL / 2 / grid.microns * cell), 1)
    margin = math.ceil(2 * reach / cell)
    rows, columns = (count + 2 * margin for count in wanted.shape)
    box = grid.box(top - margin, left - margin, rows, columns)
    pixels = _channels(grid.slide.view(box, columns * cell, rows * cell))
    if not (stained := _stained(pixels, glass)).any():
        return np.zeros_like(wanted)

    def share(mask: np.ndarray, rim: int = 0) -> np.ndarray:
        tiles = mask.reshape(rows, cell, columns, cell)[margin:-margin, :, margin:-margin]
        return tiles[:, rim : cell - rim, :, rim : cell - rim].mean((1, 3))

    covered = share(_closed(stained, reach))
    # The rim of a tile of glass takes on some colour from the tissue next to it.
    tissue = wanted & (covered >= LEAST_TISSUE) & (share(stained, 1) >= LEAST_STAIN)
    doubtful = tissue & (share(stained & _is_pink_or_purple(pixels, glass)) < share(stained) / 2)
    for y, x in [] if with_ink else np.argwhere(doubtful).tolist():
        tissue[y, x] = _has_detail(grid, (top + y, left + x), covered[y, x], glass)
    return tissue


def _channels(pixels: np.ndarray) -> np.ndarray:
    """int16 [3, height, width], over whose first axis NumPy is many times as fast."""
    return np.ascontiguousarray(np.moveaxis(pixels, 2, 0), np.int16)


def _stained(pixels: np.ndarray, glass: np.ndarray) -> np.ndarray:
    absorbed, green = glass - pixels, pixels[1]
    most = absorbed.max(0)
    tinted = most - absorbed.min(0) >= TINT
    wall = _closed(green, 1) - green >= WALL
    return ((most >= SHADE) | (most >= FAINT) & (tinted | wall)) & (pixels.max(0) > FILLER)


def _is_pink_or_purple(pixels: np.ndarray, glass: np.ndarray) -> np.ndarray:
    """Haematoxylin and eosin absorb green the most. Red and blue pens are purer than they are."""
    red, green, blue = glass - pixels
    too_pure = (pixels[0] > 3 * pixels[1]) | (pixels[2] > 2 * pixels[0])
    return (green > red + 3) & (5 * blue < 4 * green) & ~too_pure


def _has_detail(grid: Grid, place: Place, covered: float, glass: np.ndarray) -> bool:
    """Other stains may have any colour that a pen has, but they show cells, however few.

    A cell or a fibre is darker than what lies on both its sides, which a stroke's edge is not.
    """
    side = max(min(round(grid.microns / FINE), grid.width), 2 * CELL)
    try:
        pixels = _channels(grid.slide.view(grid.box(*place), side, side))
    except ImageError:
        return True  # so that it gets a row with its cause
    grey = pixels.sum(0) // 3
    around = _closed(np.pad(grey, CELL, "edge"), CELL)[CELL:-CELL, CELL:-CELL]
    depth, span = around - grey, _spread(grey, CELL) + _spread(-grey, CELL)
    # The dark has less contrast left, and compression leaves ripples beside a sharp edge.
    spots = (depth >= DETAIL * np.clip(around / 160, 0.6, 1)) & (depth >= span / 3)
    # A few will do if they have a hue, and hold much of the stain there, as dust in ink does not.
    tinted = np.ptp(glass - pixels, axis=0) >= np.maximum(TINT, depth / 8)
    cells = spots & tinted & (1.5 * depth >= glass.mean() - around)
    return bool(cells.mean() >= LEAST_CELLS or spots.mean() >= LEAST_SPOTS * covered)


def _closed(values: np.ndarray, reach: int) -> np.ndarray:
    """With the dips filled that are up to twice so many pixels wide."""
    return ~_spread(~_spread(values, reach), reach)


def _spread(values: np.ndarray, reach: int) -> np.ndarray:
    """The largest value within so many pixels of each."""
    for _ in range(2):
        source, values = values, values.copy()
        for shift in range(1, reach + 1):
            np.maximum(values[shift:], source[:-shift], out=values[shift:])
            np.maximum(values[:-shift], source[shift:], out=values[:-shift])
        values = np.ascontiguousarray(values.T)
    return values
