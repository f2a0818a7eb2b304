"""A map as a picture: the slide with its classes laid over it, a legend and a scale bar."""

import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from bicrcl.maps.tile_map import NO_TISSUE, UNREADABLE, TileMap, colour_of
from bicrcl.utils.formatting import for_terminal

Colour = tuple[int, int, int]
UNFAMILIAR_COLOUR, UNREADABLE_COLOUR = (40, 40, 40), (255, 0, 255)
OPACITY = 0.55
MARGIN, LINE, TEXT = 24, 36, 22  # px
LONGEST_NAME, MOST_LISTED = 40, 30


def draw_map(tiles: TileMap, overview: np.ndarray, title: str) -> Image.Image:
    font, legend = _font(), _legend(tiles)
    lines = [_short(title), *(text for _, text in legend)]
    height, width = overview.shape[:2]
    left = max(width, 300) + 2 * MARGIN  # of the legend
    wide = left + LINE + math.ceil(max(map(font.getlength, lines))) + MARGIN
    page = Image.new("RGB", (wide, max(height + LINE, LINE * len(lines)) + 2 * MARGIN), "white")
    page.paste(_overlaid(tiles, overview), (MARGIN, MARGIN))
    draw = ImageDraw.Draw(page)
    draw.rectangle((MARGIN - 1, MARGIN - 1, MARGIN + width, MARGIN + height), outline="grey")
    draw.text((left, MARGIN), lines[0], "black", font)
    for number, (colour, text) in enumerate(legend, 1):
        top = MARGIN + number * LINE
        if colour:
            draw.rectangle((left, top, left + TEXT + 2, top + TEXT + 2), colour)
        draw.text((left + LINE * bool(colour), top), text, "black", font)
    microns_a_pixel = tiles.grid.slide.size[0] * tiles.grid.mpp[0] / width
    microns = bar_length(max(width, 300) / 4 * microns_a_pixel)
    length, middle = round(microns / microns_a_pixel), MARGIN + height + LINE * 2 // 3
    draw.rectangle((MARGIN, middle - 3, MARGIN + length - 1, middle + 3), "black")
    label = f"{microns / 1000:g} mm" if microns >= 1000 else f"{microns:g} µm"
    draw.text((MARGIN + length + 10, middle), label, "black", font, "lm")
    return page


def bar_length(most: float) -> float:
    """The largest of 1, 2, 5, 10, 20 and so on that fits."""
    power = 10 ** math.floor(math.log10(most))
    return max(step * power for step in (1, 2, 5) if step == 1 or step * power <= most)


def _overlaid(tiles: TileMap, overview: np.ndarray) -> Image.Image:
    """The tissue turns grey under the colours, since pink would make them all alike."""
    grid, (height, width), (wide, high) = tiles.grid, overview.shape[:2], tiles.grid.slide.size
    rows = ((np.arange(height) + 0.5) * high / height // grid.height).astype(int)
    columns = ((np.arange(width) + 0.5) * wide / width // grid.width).astype(int)
    labels, unfamiliar = (known[rows][:, columns] for known in (tiles.labels, tiles.unfamiliar))
    # The last two are those of UNREADABLE and NO_TISSUE, which count from the end.
    palette = [*map(colour_of, range(len(tiles.classes))), UNREADABLE_COLOUR, (0, 0, 0)]
    colours = np.array(palette, np.uint8)[labels]
    colours[unfamiliar] = UNFAMILIAR_COLOUR
    slide = Image.fromarray(overview)
    tinted = Image.blend(slide.convert("L").convert("RGB"), Image.fromarray(colours), OPACITY)
    return Image.composite(slide, tinted, Image.fromarray(labels == NO_TISSUE))


def _legend(tiles: TileMap) -> list[tuple[Colour | None, str]]:
    areas = tiles.areas()
    found = [(at, name) for at, name in enumerate(areas) if areas[name]["tiles"]]
    found.sort(key=lambda item: -areas[item[1]]["tiles"])
    lines: list[tuple[Colour | None, str]] = [
        (colour_of(at), f"{_short(name)}: {areas[name]['mm2']:.3f} mm²")
        for at, name in found[:MOST_LISTED]
    ]
    if found[MOST_LISTED:]:
        lines.append((None, f"and {len(found) - MOST_LISTED} smaller classes"))
    if flagged := sum(area["unfamiliar_mm2"] for area in areas.values()):
        lines.append((UNFAMILIAR_COLOUR, f"unfamiliar: {flagged:.3f} mm² of these"))
    if (tiles.labels == UNREADABLE).any():
        lines.append((UNREADABLE_COLOUR, f"unreadable: {tiles.unreadable:,} tiles"))
    return lines or [(None, "no tissue was found")]


def _short(name: str) -> str:
    return for_terminal(name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 3] + "...")


def _font() -> Any:
    """Matplotlib's has most alphabets. The small install has only Pillow's."""
    if (spec := find_spec("matplotlib")) and spec.origin:
        file = Path(spec.origin).with_name("mpl-data") / "fonts" / "ttf" / "DejaVuSans.ttf"
        if file.is_file():
            return ImageFont.truetype(file, TEXT)
    return ImageFont.load_default(TEXT)
