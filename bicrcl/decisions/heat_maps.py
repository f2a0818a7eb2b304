"""Why this label? Hide each part of the image in turn, and see how far its logit's lead falls."""

import io
import itertools
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from bicrcl.decisions.scores import Scores
from bicrcl.utils.iterators import chunks
from bicrcl.utils.storage import numbered_paths, write_output_file

CELLS = 8  # to a side. A window hides two by two of them, so a map takes 50 passes
WINDOWS = list(itertools.product(range(CELLS - 1), repeat=2))  # their first rows and columns
LARGEST_SIDE, LEAST_SIDE = 1024, 224  # of the picture that is written


def heat_map(
    score: Callable[[np.ndarray], Scores],
    pixels: np.ndarray,
    batch_size: int,
    label: int | None = None,
) -> np.ndarray:
    """uint8 [size, size, 3] → [size, size]: above 0 where it speaks for `label`, or its own.

    Findings have no one label, so without one there is a map for each: [findings, size, size].
    """
    size, fill = len(pixels), np.median(pixels.reshape(-1, 3), 0)
    edges = np.linspace(0, size, CELLS + 1).round().astype(int)
    images = np.repeat(pixels[None], 1 + len(WINDOWS), 0)
    for image, (row, column) in zip(images[1:], WINDOWS, strict=True):
        image[edges[row] : edges[row + 2], edges[column] : edges[column + 2]] = fill
    scores = [score(np.stack(some)) for some in chunks(images, batch_size)]
    logits = np.concatenate([part.logits[:, 0] for part in scores])
    if scores[0].multi_label:  # a finding has no rivals, so its logit is its lead
        maps = np.array([_spread(lead, size) for lead in logits.T])
        return maps if label is None else maps[label]
    label = scores[0].decisions.label[0] if label is None else label
    rivals = np.delete(logits, label, 1).mean(1) if logits.shape[1] > 1 else 0
    return _spread(logits[:, label] - rivals, size)


def _spread(lead: np.ndarray, size: int) -> np.ndarray:
    """The lead with nothing hidden, and then with each window hidden → its fall at each pixel."""
    falls, covers = np.zeros((2, CELLS, CELLS), np.float32)
    for fall, (row, column) in zip(lead[0] - lead[1:], WINDOWS, strict=True):
        falls[row : row + 2, column : column + 2] += fall
        covers[row : row + 2, column : column + 2] += 1
    return np.asarray(
        Image.fromarray(falls / covers).resize((size, size), Image.Resampling.BICUBIC)
    )


def overlay(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    """Blue to green, unlike tissue, the more a part speaks for the label. The rest is grey."""
    longest = max(picture.size)
    scale = np.clip(longest, LEAST_SIDE, LARGEST_SIDE) / longest
    size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    share = np.asarray(Image.fromarray(heat).resize(size, Image.Resampling.BILINEAR)).clip(0)
    share = share / max(share.max(), 1e-12)
    colour = np.stack([np.zeros_like(share), (0.3 + share).clip(0, 1), 1 - share**3], -1)
    opacity = Image.fromarray((150 * (2 * share).clip(0, 1)).astype(np.uint8))
    grey = picture.resize(size).convert("L").convert("RGB")
    return Image.composite(Image.fromarray((255 * colour).astype(np.uint8)), grey, opacity)


def save_overlay(picture: Image.Image, heat: np.ndarray, folder: Path, stem: str) -> Path:
    """Nothing is overwritten: a name that is taken gets a number."""
    overlay(picture, heat).save(file := io.BytesIO(), "PNG")
    path = next(path for path in numbered_paths(folder, stem, ".png") if not os.path.lexists(path))
    write_output_file(path, file.getvalue())
    return path
