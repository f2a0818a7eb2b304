"""Gradient descent on an adapter, through a cosine head that serves only for training."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bicrcl.config import Config
from bicrcl.datasets import ImageSet
from bicrcl.encoder import Trunk
from bicrcl.errors import BicrclError
from bicrcl.features import Extractor
from bicrcl.loading import chunks
from bicrcl.progress import progress_bar

Loss = Callable[[Trunk, Tensor], Tensor]  # the mean over a batch, given its targets


class CosineHead(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(0, features), requires_grad=False)
        self.scale = nn.Parameter(torch.tensor(10.0), requires_grad=False)

    def imprint(self, prototypes: Tensor) -> None:
        """Add a row for each new class, from its mean feature [classes, features]."""
        self.weight.data = torch.cat([self.weight, functional.normalize(prototypes)])

    def forward(self, features: Tensor) -> Tensor:
        """[N, features] → logits [N, classes]."""
        return self.scale * functional.normalize(features) @ functional.normalize(self.weight).T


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


def descend(
    loss: Loss,
    parameters: Iterable[nn.Parameter],
    images: ImageSet,
    classes: list[str],
    epochs: int,
    extractor: Extractor,
    config: Config,
    random: np.random.RandomState,
) -> list[float]:
    """SGD with momentum and a cosine schedule. Returns each epoch's mean loss."""
    if epochs == 0 or len(classes) == 1:  # with one class in all, the loss is zero
        return []
    compute, trained = extractor.compute, nn.ParameterList(parameters).requires_grad_(True)
    optimiser = torch.optim.SGD(
        trained, config.learning_rate, config.momentum, weight_decay=config.weight_decay
    )
    steps = epochs * math.ceil(len(images) / config.batch_size)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: (1 + math.cos(math.pi * step / steps)) / 2
    )
    scaler = torch.GradScaler(compute.device.type, enabled=compute.dtype == torch.float16)
    losses = []
    with progress_bar("training", epochs * len(images)) as bar:
        for _ in range(epochs):
            order = images.shuffled(random)
            targets = torch.from_numpy(order.targets(classes)).to(compute.device)
            passes = [
                part
                for batch in chunks(order.sources, config.batch_size)
                for part in chunks(batch, compute.batch_size)
            ]
            if config.augment:
                trunks = extractor.augmented_trunks(passes, random)
            else:
                trunks = extractor.trunks(passes, keep=True)
            total = torch.zeros((), device=compute.device)
            for batch in targets.split(config.batch_size):
                # A batch may take several passes, whose gradients add up to the batch's own.
                for part in batch.split(compute.batch_size):
                    summed = loss(next(trunks), part) * len(part)
                    scaler.scale(summed / len(batch)).backward()
                    total += summed.detach()
                    bar.update(len(part))
                scaler.step(optimiser)
                scaler.update()
                schedule.step()
                optimiser.zero_grad()
            losses.append(float(total) / len(images))
            if not math.isfinite(losses[-1]):
                raise BicrclError(
                    f"training diverged (the loss is {losses[-1]}); lower learning_rate, "
                    'or set precision = "fp32"'
                )
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    trained.requires_grad_(False)
    return losses
