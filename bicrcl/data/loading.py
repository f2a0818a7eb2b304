"""Images stream from disk in batches, decoded by threads while the caller computes."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Literal, cast

import numpy as np

from bicrcl.data.sample import Sample, path_of
from bicrcl.data.sources.objects import from_tensor, is_tensor
from bicrcl.data.views import KINDS, changed
from bicrcl.errors import BicrclError
from bicrcl.images import ImageError, ImageLike, decode, picture_of, simd
from bicrcl.slides.slide import Slide
from bicrcl.utils.formatting import for_terminal
from bicrcl.utils.iterators import map_ahead
from bicrcl.utils.progress import log

TILE_SIDE = 224  # px. A tile's key is of its pixels at this side, so it must never change
Decoded = np.ndarray | ImageError


def settled_resize(setting: str) -> Literal["pillow", "simd"]:
    """What the setting `resize` comes to on this machine."""
    if setting == "auto":
        return "simd" if simd.available() else "pillow"
    if setting == "simd" and not simd.available():
        raise BicrclError(
            f'this model has resize = "simd", which needs: pip install {simd.PACKAGE}'
        )
    return "simd" if setting == "simd" else "pillow"


def decode_ahead(
    samples: Iterable[ImageLike | Sample], size: int, ahead: int, resize: str = "pillow"
) -> Iterator[Decoded]:
    """Each image's pixels or error. A doubtful one gets a warning."""
    return map_ahead(partial(_try_decode, size=size, resize=resize, warn=True), samples, ahead)


def pixel_batches(
    batches: Sequence[Sequence[Sample]], size: int, resize: str = "pillow"
) -> Iterator[np.ndarray]:
    """uint8 [batch, size, size, 3] for each list of images. An unreadable image is an error."""
    ahead = 2 * max(map(len, batches), default=0)
    # Training comes here in every epoch, and has had its warnings from `scan_images`.
    silently = partial(_try_decode, size=size, resize=resize, warn=False)
    decoded = map_ahead(silently, chain.from_iterable(batches), ahead)
    for samples in batches:
        batch = []
        for sample, pixels in zip(samples, decoded, strict=False):
            if isinstance(pixels, ImageError):
                raise BicrclError(f"{sample}: {pixels}")
            batch.append(pixels)
        yield np.stack(batch)


def image_of(sample: ImageLike | Sample, side: int = TILE_SIDE) -> tuple[ImageLike, int | None]:
    """What to give the decoder, and the frame to take from that.

    A slide's tile comes from the level of its pyramid that suits an input of `side` pixels.
    """
    if not isinstance(sample, Sample):
        return from_tensor(sample) if is_tensor(sample) else sample, None
    if isinstance(sample.file, Slide):
        return sample.file.tile(sample.region or (0, 0, *sample.file.size), side), None
    if isinstance(sample.file, str):
        image, frame = cast(ImageLike, sample.file), sample.frame
    else:
        image, frame = image_of(sample.file.read(sample.frame or 0))
    if sample.region is None:
        return image, frame
    x, y, width, height = sample.region
    return picture_of(image, frame).crop((x, y, x + width, y + height)), None


def _try_decode(sample: ImageLike | Sample, size: int, resize: str, warn: bool) -> Decoded:
    view, tell = sample.view if isinstance(sample, Sample) else (), partial(_warn, sample)
    try:
        image, frame = image_of(sample, size)
        if any(KINDS[change.kind].full_size for change in view):
            image, frame = changed(np.array(picture_of(image, frame)), view, full_size=True), None
        if isinstance(sample, Sample) and sample.slide:
            return changed(_resized(cast(np.ndarray, image), size, resize), view)
        return changed(decode(image, size, resize, tell if warn else None, frame), view)
    except ImageError as error:
        return type(error)(str(error))  # without its traceback, which holds the whole image


def _resized(tile: np.ndarray, size: int, resize: str) -> np.ndarray:
    """What the decoder gives, without its copies: a tile is 8-bit RGB already."""
    if tile.shape[:2] == (size, size):
        return tile
    return simd.resized(tile, size) if resize == "simd" else decode(tile, size)


def _warn(sample: ImageLike | Sample, doubt: str) -> None:
    log.warning("%s: %s", for_terminal(path_of(sample) or "an image"), doubt)
