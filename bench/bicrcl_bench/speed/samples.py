"""The images that a benchmark runs on, and the folder that it works in."""

import io
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from PIL import Image

from bicrcl.data.folders import find_images
from bicrcl.data.scanning import check_readable
from bicrcl.errors import BicrclError
from bicrcl.utils.scratch import remove_abandoned, scratch_folder
from bicrcl_export.bundle.probes import generated_images

GENERATED_SIDE = 360


def bench_folder() -> AbstractContextManager[Path]:
    remove_abandoned("bicrcl-bench-*")
    return scratch_folder("bicrcl-bench-")


def sample_files(images: Path | None, count: int) -> list[str] | list[bytes]:
    """At most `count` files, drawn at random: a cascade's speed depends on the class."""
    if images is None:
        return [_jpeg(pixels) for pixels in generated_images(8, GENERATED_SIDE)]
    files = find_images(images) if images.is_dir() else [str(images)]
    if not files:
        raise BicrclError(f"{images}: holds no images")
    files = [files[i] for i in np.random.RandomState(0).permutation(len(files))[:count]]
    check_readable(files)
    return files


def _jpeg(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return file.getvalue()
