"""Streams: in chunks, looked into, and computed ahead by threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

from bicrcl.utils.hardware import cores

T = TypeVar("T")
U = TypeVar("U")


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def map_ahead(
    function: Callable[[T], U], items: Iterable[T], ahead: int, threads: int | None = None
) -> Iterator[U]:
    """The results in order, from threads, with at most `ahead` more held in memory."""
    rest = iter(items)
    if len(first := list(islice(rest, 2))) < 2:  # starting a thread would take longer
        yield from map(function, first)
        return
    pending: deque[Future[U]] = deque()
    pool = ThreadPoolExecutor(threads or min(cores(), 16))
    try:
        for item in chain(first, rest):
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
