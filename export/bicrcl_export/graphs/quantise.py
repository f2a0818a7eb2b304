"""The encoder in int8, and what its rounding does to the heads."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from bicrcl.nn.encoder import Encoder
from bicrcl.nn.heads import AnalyticHeads
from bicrcl.nn.int8 import FixedLinear, in_int8
from bicrcl.nn.ranges import Ranges
from bicrcl.utils.progress import log
from bicrcl_export.graphs.integer_layers import (
    QueryKeyValue,
    RowByRowLinear,
    SymmetricLinear,
    trace_products,
)

NOTICEABLE = 0.5  # of the known classes' own leverage


@torch.no_grad()
def quantise_for_cpu(encoder: Encoder, ranges: Ranges, spared: Collection[str]) -> Encoder:
    """`in_int8`, in the form that ONNX Runtime runs best."""
    quantised = in_int8(encoder, ranges, spared)
    for block in quantised.blocks:
        if not block.keeps_patches:
            block.attn.row_by_row = True
            for name, layer in block.linear_layers():
                if name != "attn.qkv":
                    block.set_submodule(name, RowByRowLinear(layer))
            continue
        _merge_factors(block)
        if isinstance(block.attn.qkv, FixedLinear):
            block.attn.qkv = QueryKeyValue(block.attn.qkv)
    trace_products(quantised)
    return quantised


def _merge_factors(block: Any) -> None:
    """Into the layer before, where nothing else reads it. That saves a pass over the tokens."""
    attention, pairs = block.attn, [(block.attn.qkv, block.norm1)]
    if block.adapter is None:
        pairs.append((getattr(block.mlp, "fc1", None), block.norm2))
    for linear, norm in pairs:
        if (
            isinstance(linear, FixedLinear)
            and isinstance(norm, nn.LayerNorm)
            and norm.weight is not None
        ):
            linear.hand_factor_to(norm)
    both = isinstance(attention.qkv, FixedLinear) and isinstance(attention.proj, FixedLinear)
    if both and isinstance(attention.norm, nn.Identity):  # attention only averages the values
        attention.proj.hand_factor_to(attention.qkv)


@torch.no_grad()
def quantise_in_pairs(encoder: Encoder, ranges: Ranges) -> Encoder:
    """With Q/DQ pairs. The layer after GELU stays float, as no fixed scale suits all of its
    tokens, and so does a last block that keeps one token."""
    quantised = encoder.sharing_copy()
    for index, block in enumerate(quantised.blocks):
        after_gelu = block.mlp.fc2 if block.has_plain_mlp else None
        for name, layer in block.linear_layers():
            if block.keeps_patches and layer is not after_gelu:
                block.set_submodule(name, SymmetricLinear(layer, ranges[f"{index}.{name}"]))
    return quantised


@torch.no_grad()
def allow_for_rounding(heads: AnalyticHeads, variance: float) -> AnalyticHeads:
    """A copy whose typical leverage includes that of the rounding, which is noise on every image.

    `variance` is that of the noise in each standardised feature.
    """
    generator = torch.Generator().manual_seed(0)
    exact, noise = torch.randn(2, 8, len(heads.spread), generator=generator) * heads.spread
    exact += heads.centre
    moved = heads.project(exact + variance**0.5 * noise) - heads.project(exact)
    added = float(heads.familiarity.leverage(moved).median())
    if added > NOTICEABLE and heads.familiarity.sensitivity:
        log.warning(
            "in int8 this model will flag fewer unfamiliar images; --precision fp32 keeps them"
        )
    allowing = copy.deepcopy(heads)
    allowing.familiarity.typical *= 1 + added
    return allowing
