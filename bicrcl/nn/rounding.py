"""A layer's weights in int8, from the ranges that the run recorded."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

LEAST_SCALE = 2.0**-24  # fp16's smallest number: TensorRT refuses a scale that rounds to 0
Reach = Callable[[Tensor], Tensor]  # weights [inputs, outputs] → [outputs]: what 127 stands for


def gpu_reach(weight: Tensor) -> Tensor:
    return weight.abs().amax(0)


def cpu_reach(weight: Tensor) -> Tensor:
    """Without VNNI, a CPU adds the products of two neighbouring inputs in 16 bits, and saturates
    silently. 255 × 128 just fits, so a weight has all eight bits that its neighbours leave it."""
    return gpu_reach(torch.cat([weight, weight[1:] + weight[:-1]]))


class Rounded(NamedTuple):
    """`linear(x) ≈ ((x - centre) * factor) @ (weight * scale) + bias`."""

    factor: Tensor  # [inputs]
    weight: Tensor  # int8 [inputs, outputs]
    scale: Tensor  # [outputs]
    bias: Tensor  # [outputs]
    low: float  # the least and the greatest (x - centre) * factor that the run has seen
    high: float


def round_weights(
    linear: nn.Linear, ranges: Tensor, reach: Reach, centre: Tensor | float = 0, smooth: bool = True
) -> Rounded:
    low, high, mean = ranges - centre
    factor = torch.ones_like(mean)
    if smooth:
        # A few channels are far larger than the rest. The weights take over half of that
        # imbalance (SmoothQuant, arXiv 2211.10438), so that one scale suits every channel.
        span, strength = torch.maximum(high, -low), linear.weight.square().mean(0).sqrt()
        factor = (_floored(strength) / _floored(span)).sqrt()
        factor = factor / _floored(span * factor).max()
    smoothed = linear.weight.T / factor[:, None]
    scale = (reach(smoothed) / 127).clamp_min(LEAST_SCALE)
    weight = (smoothed / scale).round()
    # Rounding would move every image's output the same way; the bias takes that back.
    bias = linear(mean + centre) - (mean * factor) @ (weight * scale)
    least, greatest = float((low * factor).min()), float((high * factor).max())
    return Rounded(factor, weight.to(torch.int8).contiguous(), scale, bias, least, greatest)


def _floored(sizes: Tensor) -> Tensor:
    """A channel that has hardly been used so far must not be blown up."""
    return sizes.clamp_min(0.1 * sizes.median()).clamp_min(1e-6)


def round_filters(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[pixels, 3 colours, outputs] → int8 [3 × pixels, outputs] for a CPU, and its scale.

    Each weight's error is carried to the next pixel's, so that it cancels where the image is even.
    """
    scale = (cpu_reach(weight.flatten(0, 1)) / 126).clamp_min(LEAST_SCALE)  # each may move by 1
    sums = (weight.double() / scale).cumsum(0).round()
    steps = sums.diff(dim=0, prepend=torch.zeros_like(sums[:1]))
    return steps.flatten(0, 1).to(torch.int8).contiguous(), scale
