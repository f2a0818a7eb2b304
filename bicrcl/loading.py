"""Images stream from disk in batches, decoded by threads while the caller computes."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from bicrcl.datasets import Source
from bicrcl.errors import BicrclError, listing
from bicrcl.images import ImageError, ImageLike, decode
from bicrcl.machine import cores
from bicrcl.npz import ArrayRow
from bicrcl.progress import progress_bar

T = TypeVar("T")
Decoded = np.ndarray | ImageError


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def decode_ahead(
    sources: Iterable[ImageLike | ArrayRow], size: int, ahead: int
) -> Iterator[Decoded]:
    """Each image's pixels or error, in order, with at most `ahead` more held in memory."""
    pending: deque[Future[Decoded]] = deque()
    pool = ThreadPoolExecutor(min(cores(), 16))
    try:
        for source in sources:
            pending.append(pool.submit(_try_decode, source, size))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def pixel_batches(batches: Sequence[Sequence[Source]], size: int) -> Iterator[np.ndarray]:
    """uint8 [batch, size, size, 3] for each list of images. An unreadable image is an error."""
    ahead = 2 * max(map(len, batches), default=0)
    decoded = decode_ahead(chain.from_iterable(batches), size, ahead)
    for sources in batches:
        batch = []
        for source, pixels in zip(sources, decoded, strict=False):
            if isinstance(pixels, ImageError):
                raise BicrclError(f"{source}: {pixels}")
            batch.append(pixels)
        yield np.stack(batch)


def check_readable(sources: Sequence[Source]) -> None:
    """Name every unreadable file now, so that none of them ends a long run halfway."""
    files = [source for source in sources if isinstance(source, str)]
    problems = []
    with progress_bar("checking images", len(files)) as bar:
        for file, pixels in zip(files, decode_ahead(files, 1, 64), strict=True):
            if isinstance(pixels, ImageError):
                problems.append(f"{file}: {pixels}")
            bar.update()
    if problems:
        raise BicrclError(f"mend or remove the images that cannot be read:{listing(problems)}")


def image_of(source: ImageLike | ArrayRow) -> ImageLike:
    return source.array.read(source.row) if isinstance(source, ArrayRow) else source


def _try_decode(source: ImageLike | ArrayRow, size: int) -> Decoded:
    try:
        return decode(image_of(source), size)
    except ImageError as error:
        return error
