"""Gradient descent on an adapter."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bicrcl.data.imageset import ImageSet
from bicrcl.data.views import View, turned
from bicrcl.errors import Diverged
from bicrcl.learning.state import Context
from bicrcl.nn.encoder import Trunk
from bicrcl.utils.iterators import chunks
from bicrcl.utils.progress import progress_bar

Loss = Callable[[Trunk, Tensor], Tensor]  # the mean over a batch, given its targets


@contextmanager
def drift_limit(
    adapter: list[nn.Parameter], features: Callable[[], Tensor], limit: float | Literal["none"]
) -> Iterator[None]:
    """Halve the block's change to the adapter until `features` has moved by at most `limit` (RMS).

    No learning rate suits every backbone: one that leaves ViT-B's features as they were moves
    DINOv2's by several standard deviations, and the stored sums no longer describe them.
    """
    if limit == "none":
        yield
        return
    start, before = [matrix.clone() for matrix in adapter], features()
    yield
    for _ in range(40):
        if (features() - before).square().mean().sqrt() <= limit:
            return
        for matrix, original in zip(adapter, start, strict=True):
            matrix.lerp_(original, 0.5)


class _Objective(nn.Module):
    """The loss as a module, since that is what DistributedDataParallel takes."""

    def __init__(self, loss: Loss, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.loss, self.trained = loss, nn.ParameterList(parameters)

    def forward(self, trunks: Iterator[Trunk], targets: Tensor) -> Tensor:
        """The sum over the next trunk's images."""
        if not len(targets):  # a process with no share of a batch must still join in its gradient
            return torch.stack([0 * parameter.sum() for parameter in self.trained]).sum()
        return self.loss(next(trunks), targets) * len(targets)


class SgdTrainer:
    """SGD with momentum and a cosine schedule. Several processes share out each batch."""

    def __init__(self, loss: Loss, parameters: Iterable[nn.Parameter], context: Context) -> None:
        config, extractor = self.config, self.extractor = context.config, context.extractor
        self.distributed, self.checkpoint = context.distributed, context.checkpoint
        self.objective, compute = _Objective(loss, parameters), extractor.compute
        self.trained = self.objective.trained
        self.optimiser = torch.optim.SGD(
            self.trained, config.learning_rate, config.momentum, weight_decay=config.weight_decay
        )
        self.scaler = torch.GradScaler(compute.device.type, enabled=compute.dtype == torch.float16)

    def run(
        self, images: ImageSet, classes: list[str], epochs: int, random: np.random.RandomState
    ) -> list[float]:
        """Returns each epoch's mean loss."""
        if epochs == 0 or len(classes) == 1:  # with one class in all, the loss is zero
            return []
        losses, config = self._load(), self.config
        self.trained.requires_grad_(True)
        model = (
            DistributedDataParallel(self.objective)
            if self.distributed.world_size > 1
            else self.objective
        )
        batches = math.ceil(len(images) / config.batch_size)
        with progress_bar("training", (epochs - len(losses)) * len(images)) as bar:
            for epoch in range(epochs):
                # Drawn for the epochs on record too, so that the later ones get the same numbers.
                order = images.shuffled(random)
                views = self._views(len(order), random) if config.augment else []
                if epoch < len(losses):
                    continue
                total = torch.zeros((), device=self.extractor.compute.device)
                trunks = self._trunks(order, views)
                targets = torch.from_numpy(order.targets(classes)).to(total.device)
                for step, batch in enumerate(targets.split(config.batch_size), epoch * batches):
                    cosine = (1 + math.cos(math.pi * step / (epochs * batches))) / 2
                    total += self._step(model, trunks, batch, config.learning_rate * cosine)
                    bar.update(len(batch))
                self.distributed.all_reduce(total)
                losses.append(float(total) / len(images))
                if not math.isfinite(losses[-1]):
                    raise Diverged(f"the loss is {losses[-1]}")
                self._save(losses)
                bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        self.trained.requires_grad_(False)
        return losses

    def _step(self, model: Any, trunks: Iterator[Trunk], batch: Tensor, rate: float) -> Tensor:
        """A batch may take several passes, whose gradients add up to the batch's own."""
        parts = batch[self.distributed.shard].split(self.extractor.compute.batch_size)
        total = torch.zeros((), device=batch.device)
        for number, part in enumerate(parts, 1):
            with (
                model.no_sync()
                if self.distributed.world_size > 1 and number < len(parts)
                else nullcontext()
            ):
                summed = model(trunks, part)
                # The processes' gradients are averaged, where we want their sum.
                self.scaler.scale(summed * self.distributed.world_size / len(batch)).backward()
            total += summed.detach()
        self.optimiser.param_groups[0]["lr"] = rate
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        return total

    def _passes(self, count: int, shard: slice = slice(None)) -> list[list[int]]:
        """The rows of so many images, in the parts that a shard of each batch is computed in."""
        size = self.extractor.compute.batch_size
        batches = chunks(range(count), self.config.batch_size)
        return [rows for batch in batches for rows in chunks(batch[shard], size)]

    def _views(self, count: int, random: np.random.RandomState) -> list[View]:
        """For each image, a flip or none and a number of quarter turns."""
        views: list[View] = []
        for size in map(len, self._passes(count)):
            views += map(turned, random.randint(2, size=size), random.randint(4, size=size))
        return views

    def _trunks(self, order: ImageSet, views: list[View]) -> Iterator[Trunk]:
        ours = self._passes(len(order), self.distributed.shard)
        passes = [[order.samples[row] for row in rows] for rows in ours]
        if not views:
            return self.extractor.trunks(passes)
        views = [views[row] for rows in ours for row in rows]
        return map(self.extractor.trunk, self.extractor.augmented(passes, views))

    def _save(self, losses: list[float]) -> None:
        state = {"losses": torch.tensor(losses, dtype=torch.float64)}
        state["scale"] = torch.tensor(self.scaler.get_scale())
        for index, parameter in enumerate(self.trained):
            state[f"value.{index}"] = parameter
            if (speed := self.optimiser.state[parameter].get("momentum_buffer")) is not None:
                state[f"speed.{index}"] = speed
        self.checkpoint.save("epochs", state)

    def _load(self) -> list[float]:
        if (state := self.checkpoint.load("epochs")) is None:
            return []
        self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": float(state["scale"])})
        for index, parameter in enumerate(self.trained):
            parameter.data.copy_(state[f"value.{index}"])
            if (speed := state.get(f"speed.{index}")) is not None:
                self.optimiser.state[parameter]["momentum_buffer"] = speed.to(
                    parameter.device, copy=True
                )
        return state["losses"].tolist()
