"""A model's scale: the side of its tiles, in microns. Every command's options import this."""

from typing import Annotated

from pydantic import Field

from bicrcl.errors import BicrclError
from bicrcl.utils.validation import expected

TileMicrons = Annotated[float, Field(ge=1, le=100_000), expected("from 1 to 100,000 microns")]
MicronsPerPixel = Annotated[
    float, Field(ge=0.01, le=100), expected("from 0.01 to 100 microns a pixel")
]


def tile_side(learnt: float | None, asked: float | None) -> float | None:
    """A model's own side holds. One that has none takes the caller's word."""
    if learnt is not None and asked not in (None, learnt):
        raise BicrclError(
            f"--tile-microns {asked:g}: the model learnt from tiles of {learnt:g} µm, and would "
            "misread others; leave the option out"
        )
    return learnt or asked


def needed_side(side: float | None) -> float:
    if side is None:
        raise BicrclError(
            "slides need --tile-microns, the side of a tile, such as 112. For a model that has "
            "learnt from ordinary tiles, give the side of those"
        )
    return side
