"""The one place where features are computed, whatever runs the encoder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bicrcl.data.imageset import Source
from bicrcl.data.loading import pixel_batches
from bicrcl.nn.compute import Compute
from bicrcl.nn.cuda_graphs import CudaGraphRunner
from bicrcl.nn.encoder import Encoder, Trunk
from bicrcl.nn.mixed import FastAutocast
from bicrcl.utils.iterators import chunks
from bicrcl.utils.progress import progress_bar

KEPT_BYTES = 2**30
LONG_PASS = 1024  # images: a shorter pass is over before it has earned back a CUDA graph
Runner = Callable[[Tensor], Tensor]  # uint8 [N, size, size, 3] → φ [N, learners, width]


class FeatureExtractor:
    """Training passes over its images many times, so their trunks are kept, up to a limit.

    Augmented images have no trunk to keep, and their resized pixels are kept instead.
    Given `lasting`, it keeps every trunk there, for the extractors of later tasks.
    """

    def __init__(
        self,
        encoder: Encoder,
        resize: str,
        compute: Compute,
        lasting: dict[Source, Trunk] | None = None,
    ) -> None:
        self.encoder, self.resize, self.compute = encoder, resize, compute
        self._kept, self._keeps_all = {} if lasting is None else lasting, lasting is not None
        self._kept_pixels: dict[Source, np.ndarray] = {}
        mixed = compute.dtype != torch.float32
        self._fast = FastAutocast(compute.dtype) if mixed else nullcontext()

    @contextmanager
    def autocast(self) -> Iterator[None]:
        with self.compute.autocast(), self._fast:
            yield

    def pixels(self, passes: list[list[Source]], keep: bool = False) -> Iterator[np.ndarray]:
        """uint8 [batch, size, size, 3] for each list of images."""
        kept, size = self._kept_pixels, self.encoder.image_size
        missing = [[source for source in sources if source not in kept] for sources in passes]
        decoded = pixel_batches([sources for sources in missing if sources], size, self.resize)
        for sources, needed in zip(passes, missing, strict=True):
            fresh = dict(zip(needed, next(decoded), strict=True)) if needed else {}
            if keep and 3 * size**2 * len(kept) < KEPT_BYTES:
                kept |= fresh
            yield np.stack([fresh[s] if s in fresh else kept[s] for s in sources])

    def features(
        self, sources: Sequence[Source], learners: list[int], description: str
    ) -> Iterator[Tensor]:
        """φ [batch, learners, width] of the unaugmented images, in order."""
        with progress_bar(description, len(sources)) as bar:
            passes = list(chunks(sources, self.compute.batch_size))
            if self.compute.accelerate and len(sources) >= LONG_PASS:
                batches = map(self.runner(learners), map(torch.from_numpy, self.pixels(passes)))
            else:
                batches = map(partial(self.branch, learners=learners), self.trunks(passes))
            for features in batches:
                bar.update(len(features))
                yield features

    def runner(self, learners: list[int]) -> Runner:
        """The fastest way here for many batches, for as long as the adapters stay as they are."""
        if self.compute.accelerate:
            return CudaGraphRunner(self.encoder, learners, self.compute)
        return partial(self.encode, learners=learners)

    def encode(self, pixels: Tensor, learners: list[int]) -> Tensor:
        return self.branch(self._trunk(pixels), learners)

    def branch(self, trunk: Trunk, learners: list[int]) -> Tensor:
        with self.autocast():
            return self.encoder.branch(trunk, torch.tensor([learners], device=self.compute.device))

    def trunks(self, passes: list[list[Source]]) -> Iterator[Trunk]:
        """One trunk for each list of images."""
        missing = [[source for source in sources if not self.has(source)] for sources in passes]
        pixels = self.pixels([sources for sources in missing if sources])
        for sources, needed in zip(passes, missing, strict=True):
            fresh = {}
            if needed:
                trunk = self._trunk(next(pixels))
                fresh = dict(zip(needed, _rows(trunk), strict=True))
                for source, row in fresh.items():
                    self.offer(source, row, wanted_again=self._keeps_all)
            # A cache may round what it keeps, and a later pass must see the same values.
            kept = {source: self.get(source) for source in sources if self.has(source)}
            if needed == sources and not kept:
                yield trunk
            else:
                rows = fresh | kept
                yield _stack([rows[source] for source in sources])

    def augmented_trunks(self, passes: list[list[Source]], moves: np.ndarray) -> Iterator[Trunk]:
        """`moves` has a row for each image: whether to flip it, and its quarter turns."""
        rows = iter(moves)
        for pixels in self.pixels(passes, keep=True):
            moved = [
                np.rot90(image[:, ::-1] if flip else image, turns)
                for image, (flip, turns) in zip(pixels, rows, strict=False)
            ]
            yield self._trunk(np.stack(moved))

    def keep(self, sources: Sequence[Source]) -> None:
        """Work out the trunks that training will use again, as many as there is room for.

        The last digits depend on the batch, so this is done in one order, before any epoch.
        """
        passes = list(chunks([s for s in sources if not self.has(s)], self.compute.batch_size))
        with progress_bar("preparing", sum(map(len, passes))) as bar:
            for batch, pixels in zip(passes, self.pixels(passes), strict=True):
                for source, row in zip(batch, _rows(self._trunk(pixels)), strict=True):
                    self.offer(source, row, wanted_again=True)
                if not self.has(batch[-1]):
                    return
                bar.update(len(batch))

    def has(self, source: Source) -> bool:
        return source in self._kept

    def get(self, source: Source) -> Trunk:
        return self._kept[source]

    def offer(self, source: Source, trunk: Trunk, wanted_again: bool) -> None:
        size = sum(part.nbytes for part in (*trunk[:2], *trunk.summaries))
        if wanted_again and size * len(self._kept) < KEPT_BYTES:
            self._kept[source] = trunk

    def forget(self) -> None:
        self._kept.clear()
        self._kept_pixels.clear()

    def _trunk(self, pixels: np.ndarray | Tensor) -> Trunk:
        with self.autocast():
            return self.encoder.trunk(torch.as_tensor(pixels, device=self.compute.device))


def _rows(batch: Trunk) -> Iterator[Trunk]:
    for tokens, adapter_input, *summaries in zip(*batch[:2], *batch.summaries, strict=True):
        yield Trunk(tokens, adapter_input, tuple(summaries))


def _stack(rows: list[Trunk]) -> Trunk:
    columns = zip(*((*row[:2], *row.summaries) for row in rows), strict=True)
    tokens, adapter_input, *summaries = map(torch.stack, columns)
    return Trunk(tokens, adapter_input, tuple(summaries))
