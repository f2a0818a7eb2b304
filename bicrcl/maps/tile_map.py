"""What a map knows of each tile once its row of the table is written: a few bytes."""

import colorsys
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from bicrcl.slides.grid import Grid

NO_TISSUE, UNREADABLE = -1, -2
# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = [(0, 114, 178), (230, 159, 0), (0, 158, 115), (213, 94, 0), (86, 180, 233)]
COLOURS += [(240, 228, 66), (204, 121, 167)]


class ClassArea(TypedDict):
    tiles: int
    mm2: float
    unfamiliar_mm2: float  # of that area


class TileMap:
    def __init__(self, grid: Grid, classes: list[str]) -> None:
        self.grid, self.classes = grid, classes
        self.labels = np.full((grid.rows, grid.columns), NO_TISSUE, np.int16)
        self.unfamiliar = np.zeros_like(self.labels, bool)
        self._index = {name: index for index, name in enumerate(classes)}

    def add(self, answer: Mapping[str, Any]) -> None:
        place = answer["y"] // self.grid.height, answer["x"] // self.grid.width
        self.labels[place] = UNREADABLE if "error" in answer else self._index[answer["label"]]
        self.unfamiliar[place] = bool(answer.get("unfamiliar"))

    @property
    def unreadable(self) -> int:
        return int((self.labels == UNREADABLE).sum())

    def areas(self) -> dict[str, ClassArea]:
        tiles, unfamiliar = (
            np.bincount(self.labels[mask], minlength=len(self.classes)).tolist()
            for mask in (self.labels >= 0, self.unfamiliar)
        )
        area = self.grid.tile_area
        return {
            name: ClassArea(tiles=count, mm2=count * area, unfamiliar_mm2=flagged * area)
            for name, count, flagged in zip(self.classes, tiles, unfamiliar, strict=True)
        }


def colour_of(index: int) -> tuple[int, int, int]:
    """A class keeps its index, and so its colour, when later tasks add others."""
    if index < len(COLOURS):
        return COLOURS[index]
    shades = colorsys.hsv_to_rgb(
        (0.77 + 0.382 * (index - len(COLOURS))) % 1, 0.8, 0.9 - 0.3 * (index % 2)
    )
    red, green, blue = (round(255 * shade) for shade in shades)
    return red, green, blue
