"""Images stream from disk in batches, decoded by threads while the caller computes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from typing import Literal, TypeVar

import numpy as np

from bicrcl.datasets import Source
from bicrcl.errors import BicrclError
from bicrcl.images import ImageError, ImageLike, decode, simd
from bicrcl.machine import cores
from bicrcl.npz import ArrayRow

T = TypeVar("T")
U = TypeVar("U")
Decoded = np.ndarray | ImageError


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def map_ahead(
    function: Callable[[T], U], items: Iterable[T], ahead: int, threads: int | None = None
) -> Iterator[U]:
    """The results in order, from threads, with at most `ahead` more held in memory."""
    pending: deque[Future[U]] = deque()
    pool = ThreadPoolExecutor(threads or min(cores(), 16))
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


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
    sources: Iterable[ImageLike | ArrayRow], size: int, ahead: int, resize: str = "pillow"
) -> Iterator[Decoded]:
    """Each image's pixels or error."""
    return map_ahead(partial(_try_decode, size=size, resize=resize), sources, ahead)


def pixel_batches(
    batches: Sequence[Sequence[Source]], size: int, resize: str = "pillow"
) -> Iterator[np.ndarray]:
    """uint8 [batch, size, size, 3] for each list of images. An unreadable image is an error."""
    ahead = 2 * max(map(len, batches), default=0)
    decoded = decode_ahead(chain.from_iterable(batches), size, ahead, resize)
    for sources in batches:
        batch = []
        for source, pixels in zip(sources, decoded, strict=False):
            if isinstance(pixels, ImageError):
                raise BicrclError(f"{source}: {pixels}")
            batch.append(pixels)
        yield np.stack(batch)


def image_of(source: ImageLike | ArrayRow) -> ImageLike:
    return source.array.read(source.row) if isinstance(source, ArrayRow) else source


def _try_decode(source: ImageLike | ArrayRow, size: int, resize: str) -> Decoded:
    try:
        return decode(image_of(source), size, resize)
    except ImageError as error:
        return error
