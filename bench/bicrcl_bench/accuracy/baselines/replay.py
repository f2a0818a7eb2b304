"""Methods that store images: iCaRL (Rebuffi et al., CVPR 2017), and the paper's Table VII."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from bicrcl.data.imageset import ImageSet
from bicrcl.data.targets import Targets
from bicrcl.nn.adapters import CONSERVATIVE
from bicrcl_bench.accuracy.baselines.base import BiCrcl
from bicrcl_bench.accuracy.baselines.training import GradientLearner

RATE = 0.1  # iCaRL's share of the preset's learning rate, since the whole backbone trains


class Replay(BiCrcl):
    """Bi-CRCL whose adapter also trains on stored images. The heads already hold those."""

    memory = ImageSet([], [])

    def learn(self, images: ImageSet, classes: list[str]) -> None:
        self.learn_with(images, classes, replayed=self.memory)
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


class Icarl(GradientLearner):
    """The backbone trains on new images and stored exemplars. The nearest exemplar mean answers."""

    memory = ImageSet([], [])  # each class's exemplars, the most typical first

    def learn(self, images: ImageSet, classes: list[str]) -> None:
        task = self.begin(images, classes)
        both = task.images + self.memory
        wanted = self.wanted_outputs(both, len(task.classes) - len(classes))

        def loss(pixels: Tensor, rows: Tensor) -> Tensor:
            logits = self.head(self.encode(pixels))
            return binary_cross_entropy_with_logits(logits, wanted[rows]) * len(task.classes)

        trained = [*self.encoder.backbone_parameters(), *self.head.parameters()]
        self.train(loss, self.sgd((trained, RATE)), task, both)
        room = max(self.setup.replay_images // len(task.classes), 1)
        self.memory = self.memory.per_class(room)
        for members in (task.images.of([label]) for label in classes):
            self.memory += members.take(herd(self.phi(members), room))
        exemplars = (normalize(self.phi(self.memory.of([label]))) for label in task.classes)
        self.means = normalize(torch.stack([features.mean(0) for features in exemplars]))

    def logits(self, images: ImageSet) -> Tensor:
        return (normalize(self.phi(images)) @ self.means.T)[:, None]

    def wanted_outputs(self, images: ImageSet, old: int) -> Tensor:
        """[N, classes]: the label for a new class; for the `old` ones, the present output."""
        labels = Targets.of(images.labels, self.state.classes).matrix(len(self.state.classes))
        wanted = torch.from_numpy(labels).float().to(self.device)
        if old:
            wanted[:, :old] = self.head(self.phi(images))[:, :old].sigmoid()
        return wanted
