"""The files that are written as answers pass by: unfamiliar images' copies, and heat maps."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.data.loading import whole_picture
from bicrcl.data.sample import Sample, path_of
from bicrcl.decisions.answers import Batch
from bicrcl.decisions.heat_maps import save_overlay
from bicrcl.errors import BicrclError
from bicrcl.images import Decoding
from bicrcl.utils.progress import log
from bicrcl.utils.storage import copy_once, writable_folder


def gathering(batches: Iterator[Batch], folder: Path) -> Iterator[Batch]:
    """Copy the unfamiliar images, for a person to label."""
    writable_folder(folder)
    count = gathered = 0
    for batch in batches:
        if len(batch.scores) and not batch.scores.unfamiliarity.any():
            raise BicrclError(
                "the model has no threshold for unfamiliar images; it needs a new task"
            )
        rows = np.flatnonzero(batch.readable)[batch.scores.unfamiliar]
        images = [batch.images[row] for row in rows]
        if not all(isinstance(image, Sample) and image.is_file for image in images):
            raise BicrclError("gather copies files, so give the images as paths")
        for path in dict.fromkeys(map(str, images)):  # a file's frames share it
            copy_once(Path(path), folder)
        count, gathered = count + len(batch.images), gathered + len(images)
        yield batch
    log.info("%d of %d images are unfamiliar, and copies are in %s", gathered, count, folder)


def explaining(
    batches: Iterator[Batch],
    folder: Path,
    heat_map: Callable[[Any], np.ndarray],
    decoding: Decoding,
) -> Iterator[Batch]:
    """Write a heat map over each image, and name that file in its answer."""
    writable_folder(folder)
    for batch in batches:
        files = {}
        for row in np.flatnonzero(batch.readable).tolist():
            heat = heat_map(image := batch.images[row])
            stem = Path(path_of(image) or "image").stem
            if (frame := batch.frame(row)) is not None:
                stem += f"-frame{frame}"
            files[row] = str(save_overlay(whole_picture(image, decoding), heat, folder, stem))
        yield replace(batch, explanations=files)
