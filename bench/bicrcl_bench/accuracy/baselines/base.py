"""What a study asks of a method, and Bi-CRCL as one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from bicrcl.config import Config
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import decoding_of, settled_resize
from bicrcl.data.scanning import read_whole
from bicrcl.learning.algorithm import learn_task
from bicrcl.learning.features import FeatureExtractor
from bicrcl.learning.state import Context, RunState
from bicrcl.nn.backbone import Backbone
from bicrcl.nn.compute import Compute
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
        settled = replace(setup.config, resize=settled_resize(setup.config.resize))
        decoding = decoding_of(settled, self.network.encoder.image_size)
        plain = FeatureExtractor(self.network.encoder, decoding, setup.compute)
        self.context = Context(setup.config, self._extractor(plain), for_export=False)

    @property
    def gate_threshold(self) -> float:
        return self.network.fusion.threshold.item()

    def learn(self, images: ImageSet, classes: list[str]) -> None:
        self.learn_with(images, classes)

    def learn_with(self, images: ImageSet, classes: list[str], **changes: Any) -> None:
        """`changes` are `learn_task`'s keywords."""
        images = read_whole(images) if self.config.folds == "hash" else images
        learn_task(self.network, self.state, images, classes, self.context, **changes)

    @torch.no_grad()
    def logits(self, images: ImageSet) -> Tensor:
        running = self.network.distinct_learners()
        return torch.cat(
            [self.network(batch, running)[0] for batch in self.features(images, running)]
        )

    def features(self, images: ImageSet, learners: list[int]) -> Iterator[Tensor]:
        return self.context.extractor.features(images.samples, learners, "features")

    def _extractor(self, plain: FeatureExtractor) -> FeatureExtractor:
        return CachingExtractor(plain, self.setup.backbone, self.setup.cache)
