"""The analytic heads, on randomly projected features; and the cosine heads, for training only."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bicrcl.config import Config
from bicrcl.nn.out_of_distribution import Familiarity


class AnalyticHeads(nn.Module):
    """Both learners' heads, on one projection. The exported heads graph is traced from this."""

    centre: Tensor
    spread: Tensor
    drift: Tensor  # how far the radical learner's mean φ lies from the conservative's
    projection: Tensor
    weights: Tensor  # [2 learners, width, classes]

    def __init__(
        self, features: int, token_width: int, config: Config, generator: torch.Generator
    ) -> None:
        super().__init__()
        projection = 5 * token_width if config.projection == "auto" else config.projection
        self.token_width, self.direct = token_width, config.direct_features
        self.width = projection + features * self.direct
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))
        self.register_buffer("drift", torch.zeros(features))
        matrix = torch.randn(features, projection, generator=generator)
        self.signs = config.projection_weights == "signs"  # the same kernel, and exact in int8
        self.register_buffer("projection", matrix.sign_() if self.signs else matrix)
        self.register_buffer("weights", torch.zeros(2, self.width, 0))
        self.familiarity = Familiarity(self.width, reads_logits=not config.multi_label)

    def fit_standardiser(self, features: Tensor) -> None:
        """From φ [N, features]. A dimension that hardly varies here is not blown up."""
        variance = features.var(0, correction=0)
        # Each token has its own floor: one may vary far less than another, yet say as much.
        typical = variance.view(-1, self.token_width).mean(1).repeat_interleave(self.token_width)
        floor = 0.1 * typical + 1e-8 * features.square().mean() + 1e-12
        self.centre, self.spread = features.mean(0), (variance + floor).sqrt()

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.spread

    def multiply(self, standardised: Tensor) -> Tensor:
        return standardised @ self.projection

    def project(self, features: Tensor) -> Tensor:
        """Eq. 6. φ [..., features] → h [..., width]."""
        features = self.standardise(features)
        return self.activate(features, self.multiply(features))

    def activate(self, features: Tensor, projected: Tensor) -> Tensor:
        """h from the standardised φ and its product with the projection."""
        if not self.direct:
            return torch.relu(projected)
        # ReLU(u) = (u + |u|) / 2, and u is only a noisy copy of φ. So give φ itself, at the
        # energy that u would have, and project for the other half.
        return torch.cat([features * projected.shape[-1] ** 0.5, projected.abs()], -1) / 2

    def hidden(self, features: Tensor, learner: Tensor) -> Tensor:
        """φ [N, K, features] and learner [1 or N, K] → h [N, K, width], corrected for drift."""
        return self.project(features - learner[..., None].to(features.dtype) * self.drift)

    def forward(
        self, features: Tensor, learner: Tensor, weights: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """φ [N, K, features], learner [1 or N, K] → logits [N, K, classes], unfamiliarity [N, 1].

        Unfamiliarity comes from the first learner listed, and is set for the conservative one.
        """
        hidden = self.hidden(features, learner)
        weights = self.weights if weights is None else weights
        conservative, radical = hidden @ weights[0], hidden @ weights[1]
        logits = torch.where(learner[..., None] == 0, conservative, radical)
        return logits, self.familiarity(hidden[:, 0], logits[:, 0])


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
