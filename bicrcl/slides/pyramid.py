"""What every reader of a slide's file gives: levels of falling resolution, in 8-bit RGB."""

from typing import NamedTuple, Protocol

import numpy as np

GLASS = 255  # every channel of what was not scanned
Box = tuple[int, int, int, int]  # x, y, width and height
Spacing = tuple[float, float]  # microns a pixel, across and down


class Level(NamedTuple):
    width: int
    height: int
    downsample: float


class Pyramid(Protocol):
    levels: list[Level]
    bounds: Box  # the part of level 0 that was scanned
    mpp: Spacing | None  # as the file states it, however absurd
    in_strips: bool  # whether reading a pixel decodes its whole row

    def read(self, level: int, box: Box) -> np.ndarray:
        """uint8 [height, width, 3], from any thread. `box` is in that level's own pixels."""


def over_glass(pixels: np.ndarray) -> np.ndarray:
    """RGBA becomes RGB."""
    colours, alpha = pixels[..., :3], pixels[..., 3:]
    if alpha.min() == 255:
        return colours
    return (GLASS - (GLASS - colours).astype(np.uint16) * alpha // 255).astype(np.uint8)
