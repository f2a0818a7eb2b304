"""Run an encoder's matrix products in 16 bits, with no autocast.

The residual stream stays in fp32, and so do the blocks' LayerNorms, which read from it.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from bicrcl.adapters import AdaptedMlp
from bicrcl.encoder import Encoder


class Halved(nn.Module):
    """A 16-bit copy of a module, which takes fp32."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, widen: bool = False) -> None:
        super().__init__()
        self.module, self.dtype, self.widen = copy.deepcopy(module).to(dtype), dtype, widen

    def forward(self, x: Tensor, *rest: Tensor) -> Tensor:
        y = self.module(x.to(self.dtype), *rest)
        return y.float() if self.widen else y


def halve(encoder: Encoder, dtype: torch.dtype) -> Encoder:
    """A copy, sharing the weights that stay in fp32."""
    halved = encoder.sharing_copy()
    vit: Any = halved.vit
    vit.patch_embed.proj = Halved(vit.patch_embed.proj, dtype, widen=True)
    for index, block in enumerate(vit.blocks):
        if halved.keeps_all_tokens(index):  # else its attention is too small to matter
            block.attn = Halved(block.attn, dtype)
        if index <= halved.first_adapted:
            block.mlp = Halved(block.mlp, dtype)
    first: AdaptedMlp = halved.mlps[0]
    first.mlp = vit.blocks[halved.first_adapted].mlp
    first.down, first.up = (copy.deepcopy(m).to(dtype) for m in (first.down, first.up))
    for index in range(1, len(halved.mlps)):
        halved.mlps[index] = Halved(halved.mlps[index], dtype)
    return halved
