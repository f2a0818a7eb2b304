"""Run the encoder over images on disk, a batch at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from bicrcl.compute import Compute
from bicrcl.datasets import Source
from bicrcl.encoder import Encoder, Trunk
from bicrcl.loading import chunks, pixel_batches
from bicrcl.progress import progress_bar

KEPT_BYTES = 2**30


class Extractor:
    """Training passes over its images many times, so their trunks are kept, up to a limit."""

    def __init__(self, encoder: Encoder, image_size: int, compute: Compute) -> None:
        self.encoder, self.image_size, self.compute = encoder, image_size, compute
        self._kept: dict[Source, Trunk] = {}

    def features(
        self, sources: Sequence[Source], learners: list[int], description: str, keep: bool = False
    ) -> Iterator[Tensor]:
        """φ [batch, learners, width] of the unaugmented images, in order."""
        with progress_bar(description, len(sources)) as bar:
            passes = list(chunks(sources, self.compute.batch_size))
            for trunk in self.trunks(passes, keep):
                features = self.branch(trunk, learners)
                bar.update(len(features))
                yield features

    def branch(self, trunk: Trunk, learners: list[int]) -> Tensor:
        with self.compute.autocast():
            return self.encoder.branch(trunk, torch.tensor([learners], device=self.compute.device))

    def trunks(self, passes: list[list[Source]], keep: bool) -> Iterator[Trunk]:
        """One trunk for each list of images."""
        missing = [[source for source in sources if not self.has(source)] for sources in passes]
        pixels = pixel_batches([sources for sources in missing if sources], self.image_size)
        for sources, needed in zip(passes, missing, strict=True):
            fresh = {}
            if needed:
                trunk = self._trunk(next(pixels))
                fresh = dict(zip(needed, _rows(trunk), strict=True))
                for source, row in fresh.items():
                    self.offer(source, row, keep)
            if needed == sources and not any(map(self.has, sources)):
                yield trunk
            else:
                yield _stack([self.get(s) if self.has(s) else fresh[s] for s in sources])

    def augmented_trunks(
        self, passes: list[list[Source]], random: np.random.RandomState
    ) -> Iterator[Trunk]:
        """Each image is flipped or not, and turned by a multiple of 90°, at random."""
        for pixels in pixel_batches(passes, self.image_size):
            flipped = [image[:, ::-1] if random.randint(2) else image for image in pixels]
            yield self._trunk(np.stack([np.rot90(image, random.randint(4)) for image in flipped]))

    def has(self, source: Source) -> bool:
        return source in self._kept

    def get(self, source: Source) -> Trunk:
        return self._kept[source]

    def offer(self, source: Source, trunk: Trunk, wanted_again: bool) -> None:
        if wanted_again and 2 * trunk.tokens.nbytes * len(self._kept) < KEPT_BYTES:
            self._kept[source] = trunk

    def forget(self) -> None:
        self._kept.clear()

    def _trunk(self, pixels: np.ndarray) -> Trunk:
        with self.compute.autocast():
            return self.encoder.trunk(torch.from_numpy(pixels).to(self.compute.device))


def _rows(batch: Trunk) -> Iterator[Trunk]:
    for tokens, adapter_input, *summaries in zip(*batch[:2], *batch.summaries, strict=True):
        yield Trunk(tokens, adapter_input, tuple(summaries))


def _stack(rows: list[Trunk]) -> Trunk:
    columns = zip(*((*row[:2], *row.summaries) for row in rows), strict=True)
    tokens, adapter_input, *summaries = map(torch.stack, columns)
    return Trunk(tokens, adapter_input, tuple(summaries))
