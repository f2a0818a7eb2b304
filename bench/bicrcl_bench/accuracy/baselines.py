"""The methods that are more than a setting of Bi-CRCL. Any `Learner` can be one."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import cross_entropy

from bicrcl.config import Config
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import settled_resize
from bicrcl.learning.algorithm import (
    adapter_subset,
    alignment_loss,
    imprint,
    learn_task,
    phi,
    train_adapter,
)
from bicrcl.learning.features import FeatureExtractor
from bicrcl.learning.sgd import SgdTrainer
from bicrcl.learning.state import Context, RunState, begin_task
from bicrcl.nn.adapters import CONSERVATIVE, RADICAL
from bicrcl.nn.backbone import Backbone
from bicrcl.nn.compute import Compute
from bicrcl.nn.encoder import Trunk
from bicrcl.nn.network import Network
from bicrcl_bench.accuracy.cache import Cache, CachingExtractor


class Learner(Protocol):
    """What a study asks of a method. One with a gate has a `gate_threshold` too."""

    def learn(self, images: ImageSet, classes: list[str]) -> None:
        """One task. New classes take their indices in the order of `classes`."""

    def logits(self, images: ImageSet) -> Tensor:
        """[N, 1 or 2 learners, classes so far]."""


class Setup(NamedTuple):
    """What a study gives a method."""

    backbone: Backbone
    config: Config
    compute: Compute
    cache: Cache
    replay_images: int = 2000


class BiCrcl:
    """The product's own algorithm, with cached features."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.config, self.state = setup, setup.config, RunState()
        self.network = Network(setup.backbone, setup.config).to(setup.compute.device)
        resize = settled_resize(setup.config.resize)
        plain = FeatureExtractor(self.network.encoder, resize, setup.compute)
        self.context = Context(setup.config, self._extractor(plain))

    @property
    def gate_threshold(self) -> float:
        return self.network.fusion.threshold.item()

    def learn(self, images: ImageSet, classes: list[str]) -> None:
        learn_task(self.network, self.state, images, classes, self.context)

    @torch.no_grad()
    def logits(self, images: ImageSet) -> Tensor:
        running = self.network.distinct_learners()
        return torch.cat(
            [self.network(batch, running)[0] for batch in self.features(images, running)]
        )

    def features(self, images: ImageSet, learners: list[int]) -> Iterator[Tensor]:
        return self.context.extractor.features(images.sources, learners, "features")

    def _extractor(self, plain: FeatureExtractor) -> FeatureExtractor:
        return CachingExtractor(plain, self.setup.backbone, self.setup.cache)


class Crcl(BiCrcl):
    """The authors' earlier method adds two terms that tie the radical learner to the other."""

    ALIGNMENT = 50  # λ in their settings files, on a sum over the batch

    def learn(self, images: ImageSet, classes: list[str]) -> None:
        loss = partial(self.radical_loss, len(self.state.classes))
        learn_task(self.network, self.state, images, classes, self.context, loss=loss)

    def radical_loss(
        self, old: int, network: Network, context: Context, trunk: Trunk, targets: Tensor
    ) -> Tensor:
        """`old` is the number of classes before this task."""
        radical, batch = phi(network, context, trunk, RADICAL), context.config.batch_size
        conservative = phi(network, context, trunk, CONSERVATIVE, gradient=False)
        distance = (1 - functional.cosine_similarity(radical, conservative)).mean()
        # The conservative head scores the radical features, and the radical head's old rows.
        rows = network.conservative_head(network.radical_head.weight[:old])
        crossed = cross_entropy(rows, torch.arange(old, device=rows.device), reduction="sum")
        crossed = crossed + batch * cross_entropy(network.conservative_head(radical), targets)
        own = cross_entropy(network.radical_head(radical), targets)
        return own + self.ALIGNMENT * batch * distance + crossed / (old + batch)


class Replay(BiCrcl):
    """Bi-CRCL whose adapter also trains on stored images. The heads already hold those."""

    memory = ImageSet([], [])

    def learn(self, images: ImageSet, classes: list[str]) -> None:
        learn_task(self.network, self.state, images, classes, self.context, replayed=self.memory)
        room = max(self.setup.replay_images // len(self.state.classes), 1)
        self.memory = self.memory.per_class(room)
        for members in (images.of([label]) for label in classes):
            features = torch.cat(list(self.features(members, [CONSERVATIVE])))
            self.memory += members.take(herd(features[:, 0], room))


def herd(features: Tensor, count: int) -> list[int]:
    """iCaRL's selection: each pick brings the mean of the picks closest to the class's mean."""
    features = functional.normalize(features)
    mean, total = features.mean(0), torch.zeros_like(features[0])
    picks: list[int] = []
    for n in range(1, min(count, len(features)) + 1):
        distances = (mean - (total + features) / n).norm(dim=1)
        distances[picks] = torch.inf
        picks.append(int(distances.argmin()))
        total += features[picks[-1]]
    return picks


class Prototypes(BiCrcl):
    """The nearest class mean, by cosine. SimpleCIL with no training, ADAM-Adapter with some.

    ADAM sets the frozen backbone's feature beside that of the adapter from task 1. The
    radical adapter is never trained here, so it gives the frozen one.
    """

    def learn(self, images: ImageSet, classes: list[str]) -> None:
        task = begin_task(self.state, images, classes, self.config.seed)
        if task.number == 1:
            subset = adapter_subset(task.images, self.config)
            train_adapter(self.network, CONSERVATIVE, alignment_loss, subset, task, self.context)
            self.means: list[Tensor] = []
        for label in classes:
            self.means.append(self._side_by_side(task.images.of([label])).mean(0))

    def logits(self, images: ImageSet) -> Tensor:
        means = functional.normalize(torch.stack(self.means))
        return (functional.normalize(self._side_by_side(images)) @ means.T)[:, None]

    def _side_by_side(self, images: ImageSet) -> Tensor:
        running = [CONSERVATIVE, RADICAL] if self.config.first_epochs else [RADICAL]
        return torch.cat(list(self.features(images, running))).flatten(1)


class FineTuning(BiCrcl):
    """Every backbone weight and the cosine head train on each task. On one task, joint training."""

    def learn(self, images: ImageSet, classes: list[str]) -> None:
        network, config, context = self.network, self.config, self.context
        task = begin_task(self.state, images, classes, config.seed)
        imprint(network, CONSERVATIVE, task.images, task, context)
        epochs = config.first_epochs if task.number == 1 else config.later_epochs
        parameters = [*network.encoder.vit.parameters(), *network.conservative_head.parameters()]
        trainer = SgdTrainer(partial(alignment_loss, network, context), parameters, context)
        trainer.run(task.images, task.classes, epochs, task.random)

    @torch.no_grad()
    def logits(self, images: ImageSet) -> Tensor:
        features = torch.cat(list(self.features(images, [CONSERVATIVE])))[:, 0]
        return self.network.conservative_head(self.network.heads.standardise(features))[:, None]

    def _extractor(self, plain: FeatureExtractor) -> FeatureExtractor:
        return plain  # gradients reach the trunk, so no trunk can be used twice
