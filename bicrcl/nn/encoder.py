"""Pixels to features, for either learner or both, on one copy of the backbone.

Only this module knows how timm lays a ViT out. Pruning, folding, int8 and tracing see a `Stem` and
a list of `Block`s.

Tokens are [N, 1, tokens, width] until the first adapter and [N, K, tokens, width] after it,
for K learners. Broadcasting makes that change, so what the learners share is computed once.
"""

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from timm.layers import GluMlp
from torch import Tensor, nn

from bicrcl.config import Config, per_block
from bicrcl.nn.adapters import FP16_SHARPNESS, SHARPNESS, Adapter, FoldedMlp, can_fold
from bicrcl.nn.backbone import Backbone
from bicrcl.nn.pooling import Rotary, TokenGrid, token_grids
from bicrcl.nn.precision import HalfPrecision

CLASS_TOKEN, MEAN_TOKEN, CENTRE_TOKEN = 0, 1, 2
LUMA = (0.299, 0.587, 0.114)  # of red, green and blue, in the brightness that JPEG keeps whole
Read = tuple[int, int]  # a block, and a kind of token


class Trunk(NamedTuple):
    """The work that no adapter affects. It ends with the first adapted block's own MLP."""

    tokens: Tensor  # [N, 1, tokens, width], still without that block's adapter
    adapter_input: Tensor  # the same shape, or the class token alone if it updates no other
    summaries: tuple[Tensor, ...]  # [N, 1, width] for each read of an earlier block


class Patches(nn.Module):
    """uint8 [N, size, size, 3] → each patch's embedding."""

    def __init__(self, backbone: Backbone, colour_detail: float = 1) -> None:
        super().__init__()
        self.embed: Any = copy.deepcopy(backbone.vit.patch_embed)
        self.mean = nn.Buffer(255 * torch.tensor(backbone.mean)[:, None, None])
        self.std = nn.Buffer(255 * torch.tensor(backbone.std)[:, None, None])
        if colour_detail < 1:
            weight = self.embed.proj.weight
            weight.data = smoothing_chroma(weight.data / self.std, colour_detail) * self.std

    def forward(self, pixels: Tensor) -> Tensor:
        return self.embed((pixels.float().permute(0, 3, 1, 2) - self.mean) / self.std)


def smoothing_chroma(filters: Tensor, share: float) -> Tensor:
    """Filters [N, 3, side, side] that see only this share of a patch's frequencies of colour.

    Codecs throw fine colour away, so a model must not learn from it. Brightness keeps its detail.
    """
    places = torch.arange(side := filters.shape[-1])
    cosines = torch.cos(torch.pi * places[:, None] * (places + 0.5) / side)
    low = nn.functional.normalize(cosines[: max(round(share * side), 1)])
    luma = filters.sum(1, keepdim=True) * torch.tensor(LUMA)[:, None, None]
    return luma + low.T @ low @ (filters - luma) @ low.T @ low


class Stem(nn.Module):
    """uint8 [N, size, size, 3] → the tokens that enter the first block, [N, 1, tokens, width]."""

    def __init__(self, backbone: Backbone, colour_detail: float) -> None:
        super().__init__()
        vit: Any = backbone.vit
        self.patches: Any = Patches(backbone, colour_detail)
        self.prefix = nn.ParameterList(t for t in (vit.cls_token, vit.reg_token) if t is not None)
        self.positions, self.norm = vit.pos_embed, vit.norm_pre
        self.prefix_has_positions = not vit.no_embed_class

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.patches(pixels).flatten(1, -2)
        prefix = [self.prefix[i].expand(x.shape[0], -1, -1) for i in range(len(self.prefix))]
        if self.positions is None:  # they are rotary
            return self.norm(torch.cat([*prefix, x], 1))[:, None]
        if self.prefix_has_positions:
            return self.norm(torch.cat([*prefix, x], 1) + self.positions)[:, None]
        return self.norm(torch.cat([*prefix, x + self.positions], 1))[:, None]


class Block(nn.Module):
    """One of the backbone's blocks, under timm's names. Any of its layers may be swapped.

    `grid` has the tokens that leave it. With none, it updates the class token alone.
    """

    def __init__(self, block: Any, grid: TokenGrid | None, adapter: Adapter | None) -> None:
        super().__init__()
        self.norm1, self.attn, self.ls1 = block.norm1, block.attn, block.ls1
        self.norm2, self.mlp, self.ls2 = block.norm2, block.mlp, block.ls2
        self.grid: Any = grid
        self.adapter: Any = adapter
        self.folded = False  # whether the adapter has gone into `mlp`

    @property
    def keeps_patches(self) -> bool:
        return self.grid is not None

    @property
    def has_plain_mlp(self) -> bool:
        return can_fold(self.mlp)

    @property
    def can_be_pruned(self) -> bool:
        """Whether each of its MLP's hidden units stands alone, as in a plain one or SwiGLU."""
        gated = type(self.mlp) is GluMlp and isinstance(self.mlp.norm, nn.Identity)
        return gated or self.has_plain_mlp

    def hidden_units(self, x: Tensor) -> Tensor:
        """What the MLP's second layer gets from these tokens."""
        mlp, x = self.mlp, self.mlp.fc1(self.norm2(x))
        if type(mlp) is not GluMlp:
            return mlp.act(x)
        gate, value = x.chunk(2, -1)[:: -1 if mlp.gate_last else 1]
        return mlp.act(gate) * value

    def linear_layers(self) -> list[tuple[str, nn.Linear]]:
        return [(name, m) for name, m in self.named_modules() if isinstance(m, nn.Linear)]

    def attend(self, x: Tensor) -> Tensor:
        """The first half, which leaves the tokens that the MLP gets."""
        normed = self.norm1(x).flatten(0, 1)
        if self.keeps_patches:
            return self.grid(x + self.ls1(self.attn(normed)).reshape(x.shape))
        x = x[:, :, :1]
        return x + self.ls1(attend_from_class_token(self.attn, normed)).reshape(x.shape)

    def feed_forward(self, x: Tensor, learner: Tensor | None = None) -> Tensor:
        """The second half. With no `learner`, the adapter is left out."""
        normed = self.norm2(x)
        update = self.mlp(normed, learner) if self.folded else self.mlp(normed)
        if self.adapter is not None and learner is not None:
            update = update + self.adapter(normed, learner)
        return x + self.ls2(update)

    def summary(self, x: Tensor, kind: int) -> Tensor:
        """[..., tokens, width] → [..., width]."""
        if kind == CLASS_TOKEN:
            return x[..., 0, :].clone()  # a view would keep all the tokens in memory
        return self.grid.mean(x, centred=kind == CENTRE_TOKEN)


class Encoder(nn.Module):
    def __init__(self, backbone: Backbone, config: Config, generator: torch.Generator) -> None:
        super().__init__()
        vit: Any = backbone.vit
        self.depth, self.image_size = len(vit.blocks), backbone.image_size
        self.has_class_token = vit.cls_token is not None
        self.reads = reads(config, self.depth, self.has_class_token)
        self.token_width, self.width = vit.embed_dim, vit.embed_dim * len(self.reads)
        self.pruning: dict[str, Tensor] = {}  # what has been cut from the MLPs, as a run stores it
        adapted = self.depth if config.adapted_blocks == "all" else config.adapted_blocks
        self.first_adapted = max(self.depth - adapted, 0)
        # The last block updates only the class token, unless its patches are read.
        patches_read = any(kind for block, kind in self.reads if block == self.depth - 1)
        sharp = [per_block(config.sharp_centre, i) for i in range(self.depth - (not patches_read))]
        grids = token_grids(vit.patch_embed.grid_size[0], vit.num_prefix_tokens, sharp)
        self.stem, self.norm = Stem(backbone, config.colour_detail), vit.norm
        self.blocks: Any = nn.ModuleList(Block(b, next(grids, None), None) for b in vit.blocks)
        for before, block in pairwise(cast(list[Any], self.blocks)):
            if isinstance(rotary := before.attn.q_norm, Rotary):
                block.attn.q_norm = block.attn.k_norm = rotary.after(before.grid)
        for block in self.blocks[self.first_adapted :]:
            block.adapter = Adapter(vit.embed_dim, config.adapter_width, generator)
        self.requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def adapters(self) -> dict[int, Adapter]:
        """By the index of their block."""
        return {i: b.adapter for i, b in enumerate(self.blocks) if b.adapter is not None}

    def adapter(self, learner: int) -> list[nn.Parameter]:
        """W_down and W_up of each adapted block in turn."""
        return [m[learner] for one in self.adapters.values() for m in (one.down, one.up)]

    def backbone_parameters(self) -> Iterator[nn.Parameter]:
        return (weight for name, weight in self.named_parameters() if ".adapter." not in name)

    def forward(self, pixels: Tensor, learner: Tensor) -> Tensor:
        """uint8 [N, size, size, 3] and the learners to run [1 or N, K] → φ [N, K, width]."""
        return self.branch(self.trunk(pixels), learner)

    def trunk(self, pixels: Tensor) -> Trunk:
        x, summaries = self.stem(pixels), []
        for index in range(self.first_adapted):
            x = self.blocks[index].feed_forward(self.blocks[index].attend(x))
            summaries += self._summarise(index, x)
        block = self.blocks[self.first_adapted]
        normed = block.norm2(x := block.attend(x))
        return Trunk(x + block.ls2(block.mlp(normed)), normed, tuple(summaries))

    def branch(self, trunk: Trunk, learner: Tensor) -> Tensor:
        """φ: the tokens that are read, side by side, each after the backbone's final norm."""
        first = self.blocks[self.first_adapted]
        x = trunk.tokens + first.ls2(first.adapter(trunk.adapter_input, learner))
        summaries = [shared.expand(-1, learner.shape[1], -1) for shared in trunk.summaries]
        summaries += self._summarise(self.first_adapted, x)
        for index in range(self.first_adapted + 1, self.depth):
            x = self.blocks[index].feed_forward(self.blocks[index].attend(x), learner)
            summaries += self._summarise(index, x)
        found = dict(zip(sorted(self.reads), summaries, strict=True))
        return self.norm(torch.stack([found[r] for r in self.reads], -2)).flatten(-2).float()

    def sharing_copy(self) -> "Encoder":
        """New modules around the same weights, so that layers can be swapped in the copy."""
        shared = (*self.parameters(), *self.buffers(), self.pruning)
        return copy.deepcopy(self, {id(part): part for part in shared})

    def folded(self, dtype: torch.dtype = torch.float32) -> "Encoder":
        """A copy for inference, whose adapters are folded into MLPs that are safe in `dtype`.

        The first adapter stays a side branch: both learners give that MLP the same input, so it
        runs once for the two, and folding would make it run twice.
        """
        encoder = self.sharing_copy()
        sharpness = FP16_SHARPNESS if dtype == torch.float16 else SHARPNESS
        for block in encoder.blocks[self.first_adapted + 1 :]:
            if block.has_plain_mlp:
                block.mlp = FoldedMlp(block.mlp, block.adapter, sharpness)
                block.adapter, block.folded = None, True
        return encoder.eval()

    def in_half_precision(self, dtype: torch.dtype) -> "Encoder":
        """A copy whose matrix products run in 16 bits, with no autocast.

        The residual stream stays in fp32, and so do the blocks' LayerNorms, which read from it.
        """
        encoder = self.sharing_copy()
        embed = encoder.stem.patches.embed
        embed.proj = HalfPrecision(embed.proj, dtype, widen=True)
        for block in encoder.blocks:
            if block.keeps_patches:  # else its attention is too small to matter
                block.attn = HalfPrecision(block.attn, dtype)
            block.mlp = HalfPrecision(block.mlp, dtype)
            block.adapter = block.adapter and HalfPrecision(block.adapter, dtype)
        return encoder

    def _summarise(self, index: int, x: Tensor) -> list[Tensor]:
        kinds = [kind for block, kind in sorted(self.reads) if block == index]
        return [self.blocks[index].summary(x, kind) for kind in kinds]


def reads(config: Config, depth: int, has_class_token: bool = True) -> list[Read]:
    """What makes up φ. The config counts blocks back from the end.

    With no class token, as in SigLIP, the mean token is read in its place.
    """
    offsets = {
        CLASS_TOKEN: config.read_class_token,
        MEAN_TOKEN: config.read_mean_token,
        CENTRE_TOKEN: config.read_centre_token,
    }
    if not has_class_token:
        offsets[MEAN_TOKEN] = tuple(sorted({*offsets[MEAN_TOKEN], *offsets.pop(CLASS_TOKEN)}))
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
    query_bias, _, value_bias = bias.reshape(3, heads, -1).unbind()

    def by_head(rows: Tensor, weight: Tensor) -> Tensor:
        """[N, 1 or heads, inputs] and [heads, inputs, outputs] → [N, heads, outputs]."""
        if getattr(attention, "row_by_row", False):
            return (rows[:, :, None] @ weight).squeeze(2)
        return (rows.transpose(0, 1) @ weight).transpose(0, 1)

    query = by_head(x[:, :1], to_query.transpose(1, 2)) + query_bias
    probe = by_head(attention.scale * query, to_key)
    mixed = (probe @ x.transpose(1, 2)).softmax(-1) @ x
    value = by_head(mixed, to_value.transpose(1, 2)) + value_bias
    return attention.proj(attention.norm(value.flatten(1)[:, None]))
