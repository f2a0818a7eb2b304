"""Pixels to features, for either learner or both, on one copy of the backbone.

Tokens are [N, 1, tokens, width] until the first adapter and [N, K, tokens, width] after it,
for K learners. Broadcasting makes that change, so what the learners share is computed once.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bicrcl.config import Config
from bicrcl.nn.adapters import AdaptedMlp
from bicrcl.nn.backbone import Backbone

CLASS_TOKEN, MEAN_TOKEN = 0, 1


class Trunk(NamedTuple):
    """The work that no adapter affects. It ends with the first adapted block's own MLP."""

    tokens: Tensor  # [N, 1, tokens, width], still without that block's adapter
    adapter_input: Tensor  # the same shape
    summaries: tuple[Tensor, ...]  # of each earlier block, as `Encoder.summarise` gives them


class Encoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, config: Config, generator: torch.Generator) -> None:
        super().__init__()
        self.vit: Any = backbone.vit
        self.depth, self.image_size = len(self.vit.blocks), backbone.image_size
        self.reads = reads(config, self.depth)
        self.width = self.vit.embed_dim * len(self.reads)
        adapted = self.depth if config.adapted_blocks == "all" else config.adapted_blocks
        self.first_adapted = max(self.depth - adapted, 0)
        blocks: Any = self.vit.blocks[self.first_adapted :]
        self.mlps: Any = nn.ModuleList(
            AdaptedMlp(block.mlp, self.vit.embed_dim, config.adapter_width, generator)
            for block in blocks
        )
        self.register_buffer("mean", 255 * torch.tensor(backbone.mean)[:, None, None])
        self.register_buffer("std", 255 * torch.tensor(backbone.std)[:, None, None])
        self.requires_grad_(False)

    def adapter(self, learner: int) -> list[nn.Parameter]:
        """W_down and W_up of each adapted block in turn."""
        return [matrix[learner] for mlp in self.mlps for matrix in (mlp.down, mlp.up)]

    def sharing_copy(self) -> "Encoder":
        """New modules around the same weights, so that layers can be swapped in the copy."""
        return copy.deepcopy(self, {id(t): t for t in (*self.parameters(), *self.buffers())})

    def keeps_all_tokens(self, index: int) -> bool:
        """The last block keeps only the class token, unless its mean token is read."""
        return index < self.depth - 1 or (index, MEAN_TOKEN) in self.reads

    def forward(self, pixels: Tensor, learner: Tensor) -> Tensor:
        """uint8 [N, size, size, 3] and the learners to run [1 or N, K] → φ [N, K, width]."""
        return self.branch(self.trunk(pixels), learner)

    def trunk(self, pixels: Tensor) -> Trunk:
        images = (pixels.float().permute(0, 3, 1, 2) - self.mean) / self.std
        x = self.vit.norm_pre(self.vit._pos_embed(self.vit.patch_embed(images)))[:, None]
        x, normed, summaries = self._run_blocks(x, range(self.first_adapted + 1))
        return Trunk(x, normed, tuple(summaries[:-1]))

    def branch(self, trunk: Trunk, learner: Tensor) -> Tensor:
        side = self.mlps[0].side_branch(trunk.adapter_input, learner)
        x = trunk.tokens + self.vit.blocks[self.first_adapted].ls2(side)
        summaries = [shared.expand(-1, learner.shape[1], -1, -1) for shared in trunk.summaries]
        summaries.append(self.summarise(x))
        summaries += self._run_blocks(x, range(self.first_adapted + 1, self.depth), learner)[2]
        return self.read(summaries, self.reads)

    def _run_blocks(
        self, x: Tensor, indices: range, learner: Tensor | None = None
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """With no `learner`, no adapter runs. Returns the tokens, the last MLP's input, and each
        block's summary."""
        normed, summaries = x, []
        for index in indices:
            block, x = self.vit.blocks[index], self._attend(index, x)
            normed = block.norm2(x)
            if learner is None:
                x = x + block.ls2(block.mlp(normed))
            else:
                x = x + block.ls2(self.mlps[index - self.first_adapted](normed, learner))
            summaries.append(self.summarise(x))
        return x, normed, summaries

    def summarise(self, x: Tensor) -> Tensor:
        """[..., tokens, width] → [..., 2, width]: the class token and the mean patch token."""
        prefix = min(self.vit.num_prefix_tokens, x.shape[-2] - 1)  # the last block may keep one
        return torch.stack([x[..., 0, :], x[..., prefix:, :].mean(-2)], -2)

    def read(self, summaries: list[Tensor], wanted: list[tuple[int, int]]) -> Tensor:
        """φ: the wanted tokens side by side, each after the backbone's final norm."""
        tokens = [self.vit.norm(summaries[block][..., kind, :]) for block, kind in wanted]
        return torch.cat(tokens, -1).float()

    def _attend(self, index: int, x: Tensor) -> Tensor:
        """The first half of a block."""
        block = self.vit.blocks[index]
        normed = block.norm1(x).flatten(0, 1)
        if self.keeps_all_tokens(index):
            update = block.attn(normed)
        else:
            x, update = x[:, :, :1], attend_from_class_token(block.attn, normed)
        return x + block.ls1(update).reshape(x.shape)


def reads(config: Config, depth: int) -> list[tuple[int, int]]:
    """The (block, kind of token) pairs that make up φ. The config counts back from the end."""
    offsets = {CLASS_TOKEN: config.read_class_token, MEAN_TOKEN: config.read_mean_token}
    return [(depth - 1 - back, kind) for kind in offsets for back in offsets[kind] if back < depth]


def attend_from_class_token(attention: Any, x: Tensor) -> Tensor:
    """Row 0 of timm's `Attention`. [N, tokens, width] → [N, 1, width].

    With one query, no token's key or value is needed: q·(W_k x) = (W_kᵀ q)·x, and W_v can be
    applied after the weighted sum. The key's bias shifts every score alike, so softmax drops it.
    """
    if not isinstance(attention.k_norm, nn.Identity):
        return attention(x)[:, :1]
    heads, qkv = attention.num_heads, attention.qkv
    to_query, to_key, to_value = qkv.weight.reshape(3, heads, -1, x.shape[-1]).unbind()
    bias = torch.zeros_like(qkv.weight[:, 0]) if qkv.bias is None else qkv.bias
    query_bias, _, value_bias = bias.reshape(3, heads, 1, -1).unbind()
    query = x[:, 0] @ to_query.mT + query_bias  # [heads, N, head width]
    probe = (attention.scale * query @ to_key).transpose(0, 1)  # [N, heads, width]
    mixed = (probe @ x.mT).softmax(-1) @ x
    value = mixed.transpose(0, 1) @ to_value.mT + value_bias
    return attention.proj(attention.norm(value.transpose(0, 1).flatten(1)[:, None]))
