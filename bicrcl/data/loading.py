"""Images stream from disk in batches, decoded by threads while the caller computes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Literal, cast

import numpy as np
from PIL import Image

from bicrcl.data.sample import Sample, path_of
from bicrcl.data.sources.objects import from_tensor, is_tensor
from bicrcl.data.views import KINDS, changed
from bicrcl.errors import BicrclError
from bicrcl.images import AS_STORED, Decoding, ImageError, ImageLike, decode, picture_of, simd
from bicrcl.slides.slide import Slide
from bicrcl.utils.formatting import for_terminal
from bicrcl.utils.iterators import map_ahead
from bicrcl.utils.progress import log

TILE_SIDE = 224  # px. A tile's key is of its pixels at this side, so it must never change
# A large picture keeps this many pixels for each of the input's, so that resizing still averages.
OVERSAMPLING = 2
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


def decoding_of(settings: Any, size: int) -> Decoding:
    """That of a run's config or a version's manifest, for an input of `size` pixels."""
    return Decoding(
        settings.resize,
        OVERSAMPLING * size if settings.reduce_large else None,
        None if isinstance(settings.window, str) else settings.window,
        settings.measuring_luts,
    )


def decode_ahead(
    samples: Iterable[ImageLike | Sample], size: int, ahead: int, decoding: Any = AS_STORED
) -> Iterator[Decoded]:
    """Each image's pixels or error. A doubtful one gets a warning."""
    return map_ahead(partial(_try_decode, size=size, decoding=decoding, warn=True), samples, ahead)


def pixel_batches(
    batches: Sequence[Sequence[Sample]], size: int, decoding: Any = AS_STORED
) -> Iterator[np.ndarray]:
    """uint8 [batch, size, size, 3] for each list of images. An unreadable image is an error."""
    ahead = 2 * max(map(len, batches), default=0)
    # Training comes here in every epoch, and has had its warnings from `scan_images`.
    silently = partial(_try_decode, size=size, decoding=decoding, warn=False)
    decoded = map_ahead(silently, chain.from_iterable(batches), ahead)
    for samples in batches:
        batch = []
        for sample, pixels in zip(samples, decoded, strict=False):
            if isinstance(pixels, ImageError):
                raise BicrclError(f"{sample}: {pixels}")
            batch.append(pixels)
        yield np.stack(batch)


def whole_picture(sample: ImageLike | Sample, decoding: Decoding) -> Image.Image:
    """For a person: in the tones that the model sees, but with all of its pixels."""
    whole = replace(decoding, least_side=None)
    return picture_of(*image_of(sample, decoding=whole), decoding=whole)


def image_of(
    sample: ImageLike | Sample, side: int = TILE_SIDE, decoding: Decoding = AS_STORED
) -> tuple[ImageLike, int | None]:
    """What to give the decoder, and the frame to take from that.

    A slide's tile comes from the level of its pyramid that suits an input of `side` pixels. The
    changes of its view that act on a file's own pixels have been made.
    """
    if not isinstance(sample, Sample):
        return from_tensor(sample) if is_tensor(sample) else sample, None
    image, frame = _source(sample, side, decoding)
    if any(KINDS[change.kind].full_size for change in sample.view):
        own = np.array(picture_of(image, frame, decoding=decoding))
        return changed(own, sample.view, full_size=True), None
    return image, frame


def _source(sample: Sample, side: int, decoding: Decoding) -> tuple[ImageLike, int | None]:
    if isinstance(sample.file, Slide):
        return sample.file.tile(sample.region or (0, 0, *sample.file.size), side), None
    if isinstance(sample.file, str):
        image, frame = cast(ImageLike, sample.file), sample.frame
    else:
        image, frame = image_of(sample.file.read(sample.frame or 0), side, decoding)
        frame = getattr(sample.file, "frame", frame)  # a stack of files takes the same from each
    if sample.region is None:
        return image, frame
    x, y, width, height = sample.region
    whole = picture_of(image, frame, decoding=replace(decoding, least_side=None))
    return whole.crop((x, y, x + width, y + height)), None


def _try_decode(sample: ImageLike | Sample, size: int, decoding: Decoding, warn: bool) -> Decoded:
    decoding = Decoding(decoding) if isinstance(decoding, str) else decoding
    view, tell = sample.view if isinstance(sample, Sample) else (), partial(_warn, sample)
    try:
        image, frame = image_of(sample, size, decoding)
        if isinstance(sample, Sample) and sample.slide:
            return changed(_resized(cast(np.ndarray, image), size, decoding.resize), view)
        return changed(decode(image, size, decoding, tell if warn else None, frame), view)
    except ImageError as error:
        return type(error)(str(error))  # without its traceback, which holds the whole image


def _resized(tile: np.ndarray, size: int, resize: str) -> np.ndarray:
    """What the decoder gives, without its copies: a tile is 8-bit RGB already."""
    if tile.shape[:2] == (size, size):
        return tile
    return simd.resized(tile, size) if resize == "simd" else decode(tile, size)


def _warn(sample: ImageLike | Sample, doubt: str) -> None:
    log.warning("%s: %s", for_terminal(path_of(sample) or "an image"), doubt)
