"""The two learners' adapters, and the two ways in which they exchange knowledge."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

CONSERVATIVE, RADICAL = 0, 1


class AdaptedMlp(nn.Module):
    """`MLP(x) + ReLU(x W_down) W_up`, with one pair of matrices per learner."""

    def __init__(self, mlp: nn.Module, width: int, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        self.mlp = mlp
        down = (2 * torch.rand(width, rank, generator=generator) - 1) / width**0.5
        self.down = nn.ParameterList(down.clone() for _ in range(2))
        self.up = nn.ParameterList(torch.zeros(rank, width) for _ in range(2))

    def forward(self, x: Tensor, learner: Tensor) -> Tensor:
        """x [N, 1 or K, tokens, width] and learner [1 or N, K] → [N, K, tokens, width]."""
        return self.mlp(x) + self.side_branch(x, learner)

    def side_branch(self, x: Tensor, learner: Tensor) -> Tensor:
        # By index, since torch.compile in PyTorch 2.11 cannot unpack a ParameterList.
        down, up = (pick(torch.stack([m[0], m[1]]), learner) for m in (self.down, self.up))
        return torch.relu(x.to(down.dtype) @ down) @ up


def pick(table: Tensor, learner: Tensor) -> Tensor:
    """`table[learner]`, in the form that exports as a plain Gather."""
    return functional.embedding(learner, table.flatten(1)).unflatten(-1, table.shape[1:])


@torch.no_grad()
def forward_transfer(conservative: Iterable[Tensor], radical: Iterable[Tensor]) -> None:
    """Algorithm 1, line 3: radical ← conservative."""
    for source, target in zip(conservative, radical, strict=True):
        target.copy_(source)


@torch.no_grad()
def consolidate(conservative: Iterable[Tensor], radical: Iterable[Tensor], decay: float) -> None:
    """Eq. 2: conservative ← α conservative + (1 - α) radical."""
    for target, source in zip(conservative, radical, strict=True):
        target.lerp_(source, 1 - decay)
