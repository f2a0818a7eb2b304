"""What every reader of a slide's file gives: levels of falling resolution, in 8-bit RGB."""

from typing import NamedTuple, Protocol

import numpy as np

GLASS = 255  # every channel of what was not scanned
Box = tuple[int, int, int, int]  # x, y, width and height
Spacing = tuple[float, float]  # microns a pixel, across and down
SEVERAL_SCANS = "it holds several scans; export each as a file of its own"
ROUNDING = 0.02  # by this share a scale may be off, as files give few digits of it
# A 100× objective gives 0.1 µm a pixel, and a 1.25× one 8. A printer's 72 dpi reads as 353.
FINEST, COARSEST = 0.05, 8.5


class Level(NamedTuple):
    width: int
    height: int
    downsample: float


class Picture(NamedTuple):
    """What a file says of one of its pictures."""

    size: tuple[int, int]
    tile: tuple[int, int] | None  # None if it is stored in strips
    mpp: Spacing | None
    is_reduced: bool  # whether it is marked as a copy of another


class Pyramid(Protocol):
    levels: list[Level]
    bounds: Box  # the part of level 0 that was scanned
    mpp: Spacing | None  # as the file states it, however absurd
    in_strips: bool  # whether reading a pixel decodes its whole row

    def read(self, level: int, box: Box) -> np.ndarray:
        """uint8 [height, width, 3], from any thread. `box` is in that level's own pixels."""


def is_plausible(mpp: Spacing | None) -> bool:
    return mpp is not None and all(FINEST <= step <= COARSEST for step in mpp)


def downsample(base: Picture, other: Picture) -> float | None:
    """None unless `other` is known to show `base` at a lower resolution.

    Its own scale comes before its size, since some scanners pad each level to whole tiles.
    """
    full, size = np.array(base.size), np.array(other.size)
    if base.mpp and other.mpp:
        stated = other.mpp[0] / base.mpp[0]
        stated = round(stated) if abs(round(stated) - stated) < ROUNDING * stated else stated
        padding = size - full / stated
        if stated > 1 and ((padding > -2) & (padding <= (other.tile or 1))).all():
            return stated
        if not other.is_reduced:
            return None
    ratio = float(full.sum() / size.sum())
    may_be_padded = other.tile and not (size % other.tile).any()
    factors = [2 ** round(np.log2(ratio)), *([] if may_be_padded else [round(ratio), ratio])]
    return next((n for n in factors if n > 1 and np.abs(full / n - size).max() <= 1), None)


def over_glass(pixels: np.ndarray) -> np.ndarray:
    """RGBA becomes RGB."""
    colours, alpha = pixels[..., :3], pixels[..., 3:]
    if alpha.min() == 255:
        return colours
    return (GLASS - (GLASS - colours).astype(np.uint16) * alpha // 255).astype(np.uint8)
