"""The one place where features are computed, whatever runs the encoder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from bicrcl.data.loading import pixel_batches
from bicrcl.data.sample import Sample
from bicrcl.data.views import View, changed
from bicrcl.images import Decoding
from bicrcl.nn.compute import Compute
from bicrcl.nn.cuda_graphs import CudaGraphRunner
from bicrcl.nn.encoder import Encoder, Trunk
from bicrcl.nn.precision import FastAutocast
from bicrcl.utils.iterators import chunks
from bicrcl.utils.progress import log, progress_bar

KEPT_BYTES = 2**30
LONG_PASS = 1024  # images: a shorter pass is over before it has earned back a CUDA graph
Runner = Callable[[Tensor], Tensor]  # uint8 [N, size, size, 3] → φ [N, learners, width]
Output = TypeVar("Output", Tensor, Trunk)


class FeatureExtractor:
    """Training passes over its images many times, so their trunks are kept, up to a limit.

    Augmented images have no trunk to keep, and their resized pixels are kept instead.
    Given `lasting`, it keeps every trunk there, for the extractors of later tasks.
    """

    def __init__(
        self,
        encoder: Encoder,
        decoding: Decoding,
        compute: Compute,
        lasting: dict[Sample, Trunk] | None = None,
    ) -> None:
        self.encoder, self.decoding, self.compute = encoder, decoding, compute
        self._kept, self._keeps_all = {} if lasting is None else lasting, lasting is not None
        self._kept_pixels: dict[Sample, np.ndarray] = {}
        self._without_gradient = compute.without_gradient  # less any that has overflowed
        dtypes = {way.dtype for way in (compute, *self._without_gradient)} - {torch.float32}
        self._fast = {dtype: FastAutocast(dtype) for dtype in dtypes}

    @contextmanager
    def autocast(self, compute: Compute | None = None) -> Iterator[None]:
        compute = compute or self.compute
        with compute.autocast(), self._fast.get(compute.dtype, nullcontext()):
            yield

    def pixels(self, passes: list[list[Sample]], keep: bool = False) -> Iterator[np.ndarray]:
        """uint8 [batch, size, size, 3] for each list of images."""
        kept, size = self._kept_pixels, self.encoder.image_size
        missing = [[sample for sample in samples if sample not in kept] for samples in passes]
        decoded = pixel_batches([samples for samples in missing if samples], size, self.decoding)
        for samples, needed in zip(passes, missing, strict=True):
            fresh = dict(zip(needed, next(decoded), strict=True)) if needed else {}
            if keep and 3 * size**2 * len(kept) < KEPT_BYTES:
                kept |= fresh
            yield np.stack([fresh[s] if s in fresh else kept[s] for s in samples])

    def features(
        self, samples: Sequence[Sample], learners: list[int], description: str
    ) -> Iterator[Tensor]:
        """φ [batch, learners, width] of the unaugmented images, in order."""
        with progress_bar(description, len(samples)) as bar:
            passes = list(chunks(samples, self.compute.batch_size))
            if self.compute.accelerate and len(samples) >= LONG_PASS:
                batches = map(self.runner(learners), map(torch.from_numpy, self.pixels(passes)))
            else:
                batches = map(partial(self.branch, learners=learners), self.trunks(passes))
            for features in batches:
                bar.update(len(features))
                yield features

    def runner(self, learners: list[int]) -> Runner:
        """The fastest way here for many batches, for as long as the adapters stay as they are."""
        if not self.compute.accelerate:
            return partial(self.encode, learners=learners)
        runner = cache(partial(CudaGraphRunner, self.encoder, learners))
        if self.compute.on_overflow is None:
            return runner(self.compute)
        return lambda pixels: self._without_overflow(lambda compute: runner(compute)(pixels))

    def encode(self, pixels: Tensor, learners: list[int]) -> Tensor:
        return self.branch(self.trunk(pixels), learners)

    def branch(self, trunk: Trunk, learners: list[int]) -> Tensor:
        learner = torch.tensor([learners], device=self.compute.device)
        return self._pass(partial(self.encoder.branch, trunk, learner))

    def trunks(self, passes: list[list[Sample]]) -> Iterator[Trunk]:
        """One trunk for each list of images."""
        missing = [[sample for sample in samples if not self.has(sample)] for samples in passes]
        pixels = self.pixels([samples for samples in missing if samples])
        for samples, needed in zip(passes, missing, strict=True):
            fresh = {}
            if needed:
                trunk = self.trunk(next(pixels))
                fresh = dict(zip(needed, _rows(trunk), strict=True))
                for sample, row in fresh.items():
                    self.offer(sample, row, wanted_again=self._keeps_all)
            # A cache may round what it keeps, and a later pass must see the same values.
            kept = {sample: self.get(sample) for sample in samples if self.has(sample)}
            if needed == samples and not kept:
                yield trunk
            else:
                rows = fresh | kept
                yield _stack([rows[sample] for sample in samples])

    def augmented(self, passes: list[list[Sample]], views: list[View]) -> Iterator[Tensor]:
        """As `pixels`, on the device, with a flip or turn for each image of all the passes."""
        each = iter(views)
        for pixels in self.pixels(passes, keep=True):
            batch = np.stack([changed(image, next(each)) for image in pixels])
            yield torch.as_tensor(batch, device=self.compute.device)

    def keep(self, samples: Sequence[Sample]) -> None:
        """Work out the trunks that training will use again, as many as there is room for.

        The last digits depend on the batch, so this is done in one order, before any epoch.
        """
        passes = list(chunks([s for s in samples if not self.has(s)], self.compute.batch_size))
        with progress_bar("preparing", sum(map(len, passes))) as bar:
            for batch, pixels in zip(passes, self.pixels(passes), strict=True):
                for sample, row in zip(batch, _rows(self.trunk(pixels)), strict=True):
                    self.offer(sample, row, wanted_again=True)
                if not self.has(batch[-1]):
                    return
                bar.update(len(batch))

    def has(self, sample: Sample) -> bool:
        return sample in self._kept

    def get(self, sample: Sample) -> Trunk:
        return self._kept[sample]

    def offer(self, sample: Sample, trunk: Trunk, wanted_again: bool) -> None:
        size = sum(part.nbytes for part in (*trunk[:2], *trunk.summaries))
        if wanted_again and size * len(self._kept) < KEPT_BYTES:
            self._kept[sample] = trunk

    def forget(self) -> None:
        self._kept.clear()
        self._kept_pixels.clear()

    def trunk(self, pixels: np.ndarray | Tensor) -> Trunk:
        on_device = torch.as_tensor(pixels, device=self.compute.device)
        return self._pass(partial(self.encoder.trunk, on_device))

    def _pass(self, forward: Callable[[], Output]) -> Output:
        def run(compute: Compute) -> Output:
            with self.autocast(compute):
                return forward()

        if self.compute.on_overflow is None or self._trains():
            return run(self.compute)
        return self._without_overflow(run)

    def _trains(self) -> bool:
        return torch.is_grad_enabled() and any(p.requires_grad for p in self.encoder.parameters())

    def _without_overflow(self, run: Callable[[Compute], Output]) -> Output:
        """Once fp16 has overflowed, this pass and all later ones take the wider type."""
        first, *wider = self._without_gradient
        output = run(first)
        # An infinity in any layer reaches the residual stream, and stays there.
        if not wider or (output.tokens if isinstance(output, Trunk) else output).isfinite().all():
            return output
        log.info("The encoder overflows in float16, so it goes on with %s", wider[0])
        self._without_gradient = wider
        return run(wider[0])


def _rows(batch: Trunk) -> Iterator[Trunk]:
    for tokens, adapter_input, *summaries in zip(*batch[:2], *batch.summaries, strict=True):
        yield Trunk(tokens, adapter_input, tuple(summaries))


def _stack(rows: list[Trunk]) -> Trunk:
    columns = zip(*((*row[:2], *row.summaries) for row in rows), strict=True)
    tokens, adapter_input, *summaries = map(torch.stack, columns)
    return Trunk(tokens, adapter_input, tuple(summaries))
