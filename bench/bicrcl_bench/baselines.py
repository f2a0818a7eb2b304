"""The methods that are more than a setting of `Learners`. Each changes one part of it."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from bicrcl.adaptation import Descent
from bicrcl.adapters import CONSERVATIVE, RADICAL
from bicrcl.backbone import Backbone
from bicrcl.compute import Compute
from bicrcl.config import Config
from bicrcl.datasets import ImageSet
from bicrcl.encoder import Trunk
from bicrcl.features import Extractor
from bicrcl.learners import Learners
from bicrcl_bench.cache import Cache, CachingExtractor


class BiCrcl(Learners):
    """The product's learners, with cached features and a way to score a whole set."""

    def __init__(self, backbone: Backbone, config: Config, compute: Compute, cache: Cache) -> None:
        super().__init__(backbone, config, compute)
        self.extractor = CachingExtractor(self.extractor, backbone, cache)

    @torch.no_grad()
    def logits(self, images: ImageSet) -> Tensor:
        """[N, 1 or 2 learners, classes]."""
        running = self.distinct()
        learner = torch.tensor([running], device=self.device)
        batches = self.extractor.features(images.sources, running, "scoring")
        return torch.cat([self.heads(features, learner)[0] for features in batches])


class Crcl(BiCrcl):
    """The authors' earlier method adds two terms that tie the radical learner to the other."""

    ALIGNMENT = 50  # λ in their settings files, on a sum over the batch

    def radical_loss(self, trunk: Trunk, targets: Tensor) -> Tensor:
        radical, conservative = self.phi(trunk, RADICAL), self.phi(trunk, CONSERVATIVE, False)
        distance = (1 - functional.cosine_similarity(radical, conservative)).mean()
        # The conservative head scores the radical features, and the radical head's old rows.
        old, batch = len(self.classes) - len(self.tasks[-1].new_classes), self.config.batch_size
        rows = self.conservative_head(self.radical_head.weight[:old])
        crossed = functional.cross_entropy(
            rows, torch.arange(old, device=self.device), reduction="sum"
        )
        crossed = crossed + batch * functional.cross_entropy(
            self.conservative_head(radical), targets
        )
        own = functional.cross_entropy(self.radical_head(radical), targets)
        return own + self.ALIGNMENT * batch * distance + crossed / (old + batch)


class Replay(BiCrcl):
    """Bi-CRCL whose adapter also trains on stored images. The heads already hold those."""

    capacity = 2000
    memory = ImageSet([], [])

    def learn(self, images: ImageSet, classes: list[str]) -> None:
        super().learn(images, classes)
        room = max(self.capacity // len(self.classes), 1)
        self.memory = self.memory.per_class(room)
        for label in classes:
            members = images.of([label])
            batches = self.extractor.features(members.sources, [CONSERVATIVE], "herding")
            self.memory += members.take(herd(torch.cat(list(batches))[:, 0], room))

    def practice(self, images: ImageSet) -> ImageSet:
        return super().practice(images + self.memory)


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
        images, random = self.begin_task(images, classes)
        if len(self.tasks) == 1:
            self.adapt(CONSERVATIVE, self.alignment_loss, self.practice(images), random)
            self.means: list[Tensor] = []
        for label in classes:
            self.means.append(torch.cat(list(self._side_by_side(images.of([label])))).mean(0))

    def logits(self, images: ImageSet) -> Tensor:
        means = functional.normalize(torch.stack(self.means))
        cosines = [functional.normalize(batch) @ means.T for batch in self._side_by_side(images)]
        return torch.cat(cosines)[:, None]

    def _side_by_side(self, images: ImageSet) -> Iterator[Tensor]:
        running = [CONSERVATIVE, RADICAL] if self.config.first_epochs else [RADICAL]
        for batch in self.extractor.features(images.sources, running, "features"):
            yield batch.flatten(1)


class FineTuning(BiCrcl):
    """Every backbone weight and the cosine head train on each task. On one task, joint training."""

    def __init__(self, backbone: Backbone, config: Config, compute: Compute, cache: Cache) -> None:
        super().__init__(backbone, config, compute, cache)
        # Gradients reach the trunk, so no trunk can be used twice.
        self.extractor = Extractor(self.encoder, backbone.image_size, config.resize, compute)

    def learn(self, images: ImageSet, classes: list[str]) -> None:
        images, random = self.begin_task(images, classes)
        self.imprint(images, CONSERVATIVE)
        epochs = self.config.first_epochs if len(self.tasks) == 1 else self.config.later_epochs
        parameters = [*self.encoder.vit.parameters(), *self.conservative_head.parameters()]
        descent = Descent(
            self.alignment_loss, parameters, self.extractor, self.config, self.team, self.journal
        )
        descent.run(images, self.classes, epochs, random)

    @torch.no_grad()
    def logits(self, images: ImageSet) -> Tensor:
        batches = self.extractor.features(images.sources, [CONSERVATIVE], "scoring")
        return torch.cat(
            [self.conservative_head(self.heads.standardise(b[:, 0])) for b in batches]
        )[:, None]
