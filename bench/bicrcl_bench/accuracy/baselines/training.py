"""What the methods share that train a head by gradient descent, each with its own optimiser."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bicrcl.data.imageset import ImageSet
from bicrcl.data.views import turned
from bicrcl.errors import Diverged
from bicrcl.learning.features import FeatureExtractor
from bicrcl.learning.state import Task, begin_task
from bicrcl.nn.adapters import CONSERVATIVE
from bicrcl.utils.iterators import chunks
from bicrcl.utils.progress import progress_bar
from bicrcl_bench.accuracy.baselines.base import BiCrcl, Setup

# uint8 [N, size, size, 3], and their places [N] among the images → the mean loss
Loss = Callable[[Tensor, Tensor], Tensor]


class LinearHead(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(0, features), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(0), requires_grad=False)

    def grow(self, classes: int, generator: torch.Generator) -> None:
        """Add a small random row for each new class."""
        rows = 0.02 * torch.randn(classes, self.weight.shape[1], generator=generator)
        weight = torch.cat([self.weight, rows.to(self.weight.device)])
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = nn.Parameter(functional.pad(self.bias, (0, classes)), requires_grad=False)

    def forward(self, features: Tensor) -> Tensor:
        """[N, features] → logits [N, classes]."""
        return functional.linear(features, self.weight, self.bias)


class GradientLearner(BiCrcl):
    """Bi-CRCL's encoder with one adapter, which does nothing until trained, and a new head."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.encoder, self.device = self.network.encoder, setup.compute.device
        self.generator = torch.Generator().manual_seed(setup.config.seed)
        self.head = LinearHead(self.encoder.width).to(self.device)

    def begin(self, images: ImageSet, classes: list[str]) -> Task:
        self.head.grow(len(classes), self.generator)
        return begin_task(self.state, images, classes, self.config.seed)

    def targets(self, images: ImageSet) -> Tensor:
        return torch.from_numpy(images.targets(self.state.classes)).to(self.device)

    def encode(self, pixels: Tensor) -> Tensor:
        """uint8 [N, size, size, 3] → φ [N, width]."""
        return self.context.extractor.encode(pixels, [CONSERVATIVE])[:, 0]

    @torch.no_grad()
    def phi(self, images: ImageSet) -> Tensor:
        """Of the unaugmented images, [N, width]."""
        return torch.cat(list(self.features(images, [CONSERVATIVE])))[:, 0]

    def local_loss(self, task: Task, logits: Callable[[Tensor], Tensor]) -> Loss:
        """Cross-entropy among this task's classes alone, so that no old class is pushed down.

        `logits` takes the first argument of the loss.
        """
        old = len(task.classes) - len(task.record.new_classes)
        targets = self.targets(task.images) - old
        return lambda batch, rows: functional.cross_entropy(logits(batch)[:, old:], targets[rows])

    def sgd(self, *groups: tuple[Iterable[nn.Parameter], float]) -> torch.optim.SGD:
        """Each group of parameters comes with its share of the preset's learning rate."""
        config = self.config
        return torch.optim.SGD(
            [
                {"params": list(group), "lr": share * config.learning_rate}
                for group, share in groups
            ],
            momentum=config.momentum,
            weight_decay=config.weight_decay,
        )

    def train(
        self,
        loss: Loss,
        optimiser: torch.optim.Optimizer,
        task: Task,
        images: ImageSet,
        anneal: bool = True,
    ) -> None:
        """With the preset's epochs, batches and augmentation; a cosine schedule if `anneal`."""
        config, compute = self.config, self.setup.compute
        epochs = config.first_epochs if task.number == 1 else config.later_epochs
        steps, step = epochs * math.ceil(len(images) / config.batch_size), 0
        rates = [group["lr"] for group in optimiser.param_groups]
        trained = nn.ParameterList(p for group in optimiser.param_groups for p in group["params"])
        scaler = torch.GradScaler(self.device.type, enabled=compute.dtype == torch.float16)
        trained.requires_grad_(True)
        with progress_bar("training", epochs * len(images)) as bar:
            for _ in range(epochs):
                total = torch.zeros((), device=self.device)
                for batch in chunks(task.random.permutation(len(images)), config.batch_size):
                    for rows in chunks(batch, compute.batch_size):
                        pixels = self._training_pixels(images.take(rows), task.random)
                        summed = len(rows) * loss(pixels, torch.tensor(rows, device=self.device))
                        scaler.scale(summed / len(batch)).backward()
                        total += summed.detach()
                    cosine = (1 + math.cos(math.pi * step / steps)) / 2 if anneal else 1
                    for group, rate in zip(optimiser.param_groups, rates, strict=True):
                        group["lr"] = rate * cosine
                    scaler.step(optimiser)
                    scaler.update()
                    optimiser.zero_grad()
                    step += 1
                    bar.update(len(batch))
                task.record.losses.append(float(total) / len(images))
                if not total.isfinite():
                    raise Diverged(f"the loss is {task.record.losses[-1]}")
        trained.requires_grad_(False)
        self.context.extractor.forget()

    def _training_pixels(self, images: ImageSet, random: np.random.RandomState) -> Tensor:
        augment, samples = self.config.augment, list(images.samples)
        views = [turned(random.randint(2), random.randint(4)) if augment else () for _ in samples]
        return next(self.context.extractor.augmented([samples], views))

    def _extractor(self, plain: FeatureExtractor) -> FeatureExtractor:
        return plain  # features change from task to task, so a cache would never be read
