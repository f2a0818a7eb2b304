"""Linear layers in int8, from the ranges that the run recorded. For tracing only.

No scale depends on another image: each is either fixed or taken from a single token.
"""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from bicrcl.nn.encoder import Encoder
from bicrcl.nn.fold import can_fold
from bicrcl.nn.heads import AnalyticHeads
from bicrcl.nn.ranges import Ranges
from bicrcl.utils.progress import log

# Without VNNI, a CPU adds pairs of uint8 × int8 products in 16 bits, and saturates silently.
# 2 × 255 × 64 just fits.
CPU_WEIGHT_LIMIT = 64
GPU_WEIGHT_LIMIT = 127
LEAST_SCALE = 2.0**-24  # fp16's smallest number: TensorRT refuses a scale that rounds to 0
BELOW_ZERO = 32  # of a token's 255 steps, those left for GELU's small negative values
# Generated images lie outside the recorded ranges. Rounding has added 2.7 to 4.6 times as much
# leverage to them as to real ones.
OVERSTATED = 4
NOTICEABLE = 0.5  # of the known classes' own leverage


class Rounded(NamedTuple):
    """`linear(x) ≈ ((x - centre) * factor) @ (weight * scale) + bias`."""

    factor: Tensor  # [inputs]
    weight: Tensor  # int8 [inputs, outputs]
    scale: Tensor  # [outputs]
    bias: Tensor  # [outputs]
    low: float  # the least and the greatest (x - centre) * factor that the run has seen
    high: float


def round_weights(
    linear: nn.Linear, ranges: Tensor, limit: int, centre: Tensor | float = 0, smooth: bool = True
) -> Rounded:
    low, high, mean = ranges - centre
    factor = torch.ones_like(mean)
    if smooth:
        # A few channels are far larger than the rest. The weights take over half of that
        # imbalance (SmoothQuant, arXiv 2211.10438), so that one scale suits every channel.
        reach, strength = torch.maximum(high, -low), linear.weight.square().mean(0).sqrt()
        factor = (_floored(strength) / _floored(reach)).sqrt()
        factor = factor / _floored(reach * factor).max()
    smoothed = linear.weight.T / factor[:, None]
    scale = (smoothed.abs().amax(0) / limit).clamp_min(LEAST_SCALE)
    weight = (smoothed / scale).round()
    # Rounding would move every image's output the same way; the bias takes that back.
    bias = linear(mean + centre) - (mean * factor) @ (weight * scale)
    least, greatest = float((low * factor).min()), float((high * factor).max())
    return Rounded(factor, weight.to(torch.int8).contiguous(), scale, bias, least, greatest)


def _floored(sizes: Tensor) -> Tensor:
    """A channel that has hardly been used so far must not be blown up."""
    return sizes.clamp_min(0.1 * sizes.median()).clamp_min(1e-6)


class IntegerLinear(nn.Module):
    """For ONNX Runtime on a CPU. With `per_token`, the input comes from a GELU or its like."""

    def __init__(self, linear: nn.Linear, ranges: Tensor, per_token: bool) -> None:
        super().__init__()
        rounded = round_weights(linear, ranges, CPU_WEIGHT_LIMIT, smooth=not per_token)
        self.factor, self.weight, self.scale, self.bias = (nn.Buffer(t) for t in rounded[:4])
        low, high = min(rounded.low, 0), max(rounded.high, 1e-6)
        if per_token:
            step, zero = 1 / (255 - BELOW_ZERO), BELOW_ZERO
        else:
            step, zero = (high - low) / 255, round(255 * low / (low - high))
        self.least_peak = max(-low / (BELOW_ZERO * step), 1e-6) if per_token else None
        self.step = nn.Buffer(torch.tensor(step))
        self.zero = nn.Buffer(torch.tensor(zero, dtype=torch.uint8))

    def forward(self, x: Tensor) -> Tensor:
        if self.least_peak is None:
            return self._product(x * self.factor, self.bias)
        # A few tokens are far larger than the rest, so each gets its own scale.
        peak = x.amax(-1, keepdim=True).clamp_min(self.least_peak)
        return self._product(x / peak, None) * peak + self.bias

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        steps = symbolic(
            "QuantizeLinear", (x, self.step, self.zero), dtype=torch.uint8, shape=x.shape
        )
        return symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            (steps, self.weight, self.step, self.scale, self.zero, None, bias),
            dtype=torch.float32,
            shape=(*x.shape[:-1], len(self.scale)),
            version=1,
        )


class SymmetricLinear(nn.Module):
    """For TensorRT, which takes only Q/DQ pairs with fixed scales and no zero point."""

    def __init__(self, linear: nn.Linear, ranges: Tensor) -> None:
        super().__init__()
        self.centre = nn.Buffer(ranges[:2].mean(0))
        rounded = round_weights(linear, ranges, GPU_WEIGHT_LIMIT, self.centre)
        self.factor, self.weight, self.scale, self.bias = (nn.Buffer(t) for t in rounded[:4])
        self.step = nn.Buffer(torch.tensor(max(rounded.high, 1e-2) / 127))
        self.zero = nn.Buffer(torch.zeros((), dtype=torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        x, grid = (x - self.centre) * self.factor, (self.step, self.zero)
        steps = symbolic("QuantizeLinear", (x, *grid), dtype=torch.int8, shape=x.shape)
        x = symbolic("DequantizeLinear", (steps, *grid), dtype=x.dtype, shape=x.shape)
        weight = symbolic(
            "DequantizeLinear",
            (self.weight, self.scale),
            {"axis": 1},
            dtype=x.dtype,
            shape=self.weight.shape,
        )
        return x @ weight + self.bias


def quantise(encoder: Encoder, ranges: Ranges, symmetric: bool) -> Encoder:
    """A copy with the backbone's linear layers in int8.

    The adapters stay float side branches: beside the backbone's weights theirs would round to
    zero. A last block that keeps one token stays float too, since it costs next to nothing.
    With `symmetric`, so does the layer after GELU: no fixed scale suits all of its tokens.
    """
    quantised = encoder.sharing_copy()
    blocks: Any = quantised.vit.blocks
    for index, block in enumerate(blocks):
        if not quantised.keeps_all_tokens(index):
            continue
        after_gelu = block.mlp.fc2 if can_fold(block.mlp) else None
        for name, layer in list(block.named_modules()):
            if isinstance(layer, nn.Linear) and not (symmetric and layer is after_gelu):
                seen = ranges[f"{index}.{name}"]
                rounded: nn.Module = (
                    SymmetricLinear(layer, seen)
                    if symmetric
                    else IntegerLinear(layer, seen, per_token=layer is after_gelu)
                )
                block.set_submodule(name, rounded)
    return quantised


@torch.no_grad()
def allow_for_rounding(heads: AnalyticHeads, exact: np.ndarray, found: np.ndarray) -> AnalyticHeads:
    """A copy whose typical leverage includes that of the rounding, which is noise on every image.

    `exact` and `found` are φ [N, features] of generated images, from the run and from its graph.
    """
    noise = heads.project(torch.tensor(found)) - heads.project(torch.tensor(exact))
    added = float(heads.familiarity.leverage(noise).median()) / OVERSTATED
    if added > NOTICEABLE and heads.familiarity.sensitivity:
        log.warning(
            "in int8 this model will flag fewer unfamiliar images; --precision fp32 keeps them"
        )
    allowing = copy.deepcopy(heads)
    allowing.familiarity.typical *= 1 + added
    return allowing
