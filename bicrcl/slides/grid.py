"""The tiles of a slide: squares of one physical side, from its top left corner."""

from dataclasses import dataclass

from bicrcl.images import ImageError
from bicrcl.slides.pyramid import Box, Spacing
from bicrcl.slides.slide import Slide
from bicrcl.slides.spacing import spacing

LEAST_SIDE = 8  # px
MOST_TILES = 20_000_000
Place = tuple[int, int]  # a tile's row and column


@dataclass(frozen=True)
class Grid:
    """The last row and column may reach past the slide, where they show glass."""

    slide: Slide
    mpp: Spacing
    width: int  # of a tile, in pixels
    height: int
    columns: int
    rows: int

    @classmethod
    def of(cls, slide: Slide, microns: float, mpp: float | None) -> "Grid":
        (across, down), (wide, high) = spacing(slide, mpp), slide.size
        width, height = round(microns / across), round(microns / down)
        if min(width, height) < LEAST_SIDE or wide * high > MOST_TILES * width * height:
            raise ImageError(
                f"at {across:.3g} µm a pixel, a tile of {microns:g} µm would be only {width} px; "
                "check --tile-microns and --mpp"
            )
        return cls(slide, (across, down), width, height, -(-wide // width), -(-high // height))

    @property
    def microns(self) -> float:
        return self.width * self.mpp[0]

    @property
    def tile_area(self) -> float:
        """In mm²."""
        return self.microns * self.height * self.mpp[1] / 1e6

    def box(self, row: int, column: int, rows: int = 1, columns: int = 1) -> Box:
        return column * self.width, row * self.height, columns * self.width, rows * self.height
