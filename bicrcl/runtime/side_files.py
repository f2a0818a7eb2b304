"""The files that are written as answers pass by: unfamiliar images' copies, and heat maps."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress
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
    heat_map: Callable[[Any, str | None], np.ndarray],
    decoding: Decoding,
    target: str | None,
) -> Iterator[Batch]:
    """Write heat maps over each image, for `target` or what it is answered, and name the files."""
    writable_folder(folder)
    for batch in batches:
        keys: dict[int, dict[str, Any]] = {}
        rows, classes = np.flatnonzero(batch.readable).tolist(), batch.classes
        for row, answered in zip(rows, batch.scores.answered, strict=True):
            stem = Path(path_of(image := batch.images[row]) or "image").stem
            if (frame := batch.frame(row)) is not None:
                stem += f"-frame{frame}"
            save = partial(save_overlay, whole_picture(image, decoding), folder=folder)
            if not batch.scores.multi_label:
                keys[row] = {"explanation": str(save(heat_map(image, target), stem=stem))}
                continue
            names = [target] if target else [*compress(classes, answered)]
            maps = dict(zip(classes, heat_map(image, None), strict=True)) if names else {}
            stems = {name: re.sub(r"\W+", "_", name) for name in names}
            files = {name: str(save(maps[name], stem=f"{stem}-{stems[name]}")) for name in names}
            keys[row] = {"explanations": files}
        yield replace(batch, explanations=keys)
