"""Both learners as one module: the encoder, the heads and the fusion."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bicrcl.config import Config
from bicrcl.nn.adapters import CONSERVATIVE, RADICAL
from bicrcl.nn.backbone import Backbone
from bicrcl.nn.encoder import Encoder
from bicrcl.nn.fusion import FindingsFusion, Fusion
from bicrcl.nn.heads import AnalyticHeads, CosineHead


class Network(nn.Module):
    """Its attributes' names are those of the tensors in a run's file."""

    def __init__(self, backbone: Backbone, config: Config) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(config.seed)
        self.encoder = Encoder(backbone, config, generator)
        self.heads = AnalyticHeads(self.encoder.width, self.encoder.token_width, config, generator)
        self.fusion = (FindingsFusion if config.multi_label else Fusion)(config.temperature)
        self.conservative_head = CosineHead(self.encoder.width)
        self.radical_head = CosineHead(self.encoder.width)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.encoder.device

    @property
    def cosine_heads(self) -> tuple[CosineHead, CosineHead]:
        return self.conservative_head, self.radical_head

    @property
    def thresholds(self) -> list[float] | None:
        """Of each finding's probability, or None for single labels."""
        return self.fusion.cutoffs.tolist() if isinstance(self.fusion, FindingsFusion) else None

    def forward(self, features: Tensor, learners: list[int]) -> tuple[Tensor, ...]:
        """Their φ [N, K, width] → logits, probabilities, disagreement, unfamiliarity."""
        logits, unfamiliarity = self.heads(features, torch.tensor([learners], device=self.device))
        return logits, *self.fusion(logits), unfamiliarity

    def distinct_adapters(self) -> list[int]:
        equal = all(map(torch.equal, *map(self.encoder.adapter, (CONSERVATIVE, RADICAL))))
        return [CONSERVATIVE] if equal else [CONSERVATIVE, RADICAL]

    def distinct_learners(self) -> list[int]:
        """The learners that need to run. While they are equal, one stands for both."""
        if torch.equal(*self.heads.weights):
            return self.distinct_adapters()
        return [CONSERVATIVE, RADICAL]

    def copy(self) -> "Network":
        """One that can learn apart from this. They share the weights that never change."""
        frozen = (*self.encoder.backbone_parameters(), self.encoder.pruning, self.heads.projection)
        return copy.deepcopy(self, {id(part): part for part in frozen})


def count_operations(run: Callable[[], object]) -> int:
    """Multiplications and additions in matrix products. Fused attention would go uncounted."""
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def operations_per_image(network: Network) -> list[int]:
    """With one learner, and with both."""
    size, device = network.encoder.image_size, network.device
    pixels = torch.zeros(1, size, size, 3, dtype=torch.uint8, device=device)

    def count(running: int) -> int:
        learner = torch.arange(running, device=device)[None]
        return count_operations(lambda: network.heads(network.encoder(pixels, learner), learner))

    return [count(1), count(2)]
