"""Images stream from disk in batches, decoded by threads while the caller computes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any, Literal, cast

import numpy as np
from PIL import Image

from bicrcl.data.sample import Sample, path_of
from bicrcl.data.sources.objects import from_tensor, is_tensor
from bicrcl.data.views import KINDS, View, changed
from bicrcl.errors import BicrclError
from bicrcl.images import AS_STORED, Decoding, ImageError, ImageLike, decode, picture_of, simd
from bicrcl.images.intensity import Warn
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
    samples: Iterable[ImageLike | Sample], size: int, ahead: int, decoding: Decoding = AS_STORED
) -> Iterator[Decoded]:
    """Each image's pixels or error. A doubtful one gets a warning."""
    each = map_ahead(lambda one: _try_decode([one], size, decoding, True), samples, ahead)
    return chain.from_iterable(each)


def pixel_batches(
    batches: Sequence[Sequence[Sample]], size: int, decoding: Decoding = AS_STORED
) -> Iterator[np.ndarray]:
    """uint8 [batch, size, size, 3] for each list of images. An unreadable image is an error."""
    ahead = 2 * max(map(len, batches), default=0)
    # Training comes here in every epoch, and has had its warnings from `scan_images`.
    silently = partial(_try_decode, size=size, decoding=decoding, warn=False)
    images = ([*views] for _, views in groupby(chain.from_iterable(batches), _which_image))
    decoded = chain.from_iterable(map_ahead(silently, images, ahead))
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
    ((_, image, frame),) = _at_full_size([sample], side, decoding)
    return image, frame


def _at_full_size(
    views: Sequence[Sample], side: int, decoding: Decoding, warn: Warn = None
) -> Iterator[tuple[View, ImageLike, int | None]]:
    """Each set of changes that they make to one image's own pixels, the result, and its frame."""
    image, frame = _source(views[0], side, decoding)
    distinct = dict.fromkeys(_full_size_changes(sample.view) for sample in views)
    if any(distinct):
        image, frame = np.array(picture_of(image, frame, warn, decoding)), None
    for changes in distinct:
        yield changes, changed(cast(np.ndarray, image), changes, full_size=True), frame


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


def _which_image(sample: ImageLike | Sample) -> object:
    return (sample.file, sample.frame, sample.region) if isinstance(sample, Sample) else object()


def _try_decode(
    views: Sequence[ImageLike | Sample], size: int, decoding: Decoding, warn: bool
) -> list[Decoded]:
    """They are all of one image, which is read once."""
    first, tell = views[0], partial(_warn, views[0]) if warn else None
    try:
        if not isinstance(first, Sample):
            return [decode(image_of(first)[0], size, decoding, tell)]
        own = cast(Sequence[Sample], views)
        resized = {
            changes: _resized(cast(np.ndarray, image), size, decoding)
            if first.slide
            else decode(image, size, decoding, tell, frame)
            for changes, image, frame in _at_full_size(own, size, decoding, tell)
        }
        return [changed(resized[_full_size_changes(one.view)], one.view) for one in own]
    except ImageError as error:  # its traceback holds the whole image
        return [type(error)(str(error))] * len(views)


def _full_size_changes(view: View) -> View:
    return tuple(change for change in view if KINDS[change.kind].full_size)


def _resized(tile: np.ndarray, size: int, decoding: Decoding) -> np.ndarray:
    """What the decoder gives, without its copies: a tile is 8-bit RGB already."""
    if tile.shape[:2] == (size, size):
        return tile
    return simd.resized(tile, size) if decoding.resize == "simd" else decode(tile, size)


def _warn(sample: ImageLike | Sample, doubt: str) -> None:
    log.warning("%s: %s", for_terminal(path_of(sample) or "an image"), doubt)
