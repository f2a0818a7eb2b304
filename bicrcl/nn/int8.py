"""The encoder's layers as a CPU computes them in int8. Learning tries them, and export traces them.

No scale depends on another image: each is either fixed or taken from a single token.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bicrcl.nn.encoder import Encoder, Patches
from bicrcl.nn.ranges import Ranges
from bicrcl.nn.rounding import cpu_reach, round_filters, round_weights

BELOW_ZERO = 32  # of a token's 255 steps, those left for GELU's small negative values


CLASS_ROW = "class token"  # among the layers' names: every layer's work for that one token


def in_int8(encoder: Encoder, ranges: Ranges, float_layers: Collection[str]) -> Encoder:
    """A copy with the backbone's linear layers in int8, but for those that are named."""
    rounded = encoder.sharing_copy()
    for name, layer in integer_layers(encoder, ranges):
        if name not in float_layers:
            if CLASS_ROW in float_layers and isinstance(layer, FixedLinear | AfterGeluLinear):
                layer = ClassTokenApart(layer, rounded.get_submodule(name))
            rounded.set_submodule(name, layer)
    return rounded


@torch.no_grad()
def integer_layers(encoder: Encoder, ranges: Ranges) -> Iterator[tuple[str, nn.Module]]:
    """Each layer that int8 replaces, by its name in the encoder, with what takes its place.

    The adapters stay float side branches: beside the backbone's weights theirs would round to zero.
    """
    yield "stem.patches", IntegerPatches(encoder.stem.patches)
    for index, block in enumerate(encoder.blocks):
        after_gelu = block.mlp.fc2 if block.has_plain_mlp else None
        for name, layer in block.linear_layers():
            kind: Any = AfterGeluLinear if layer is after_gelu else FixedLinear
            # The class token's attention takes its qkv apart.
            if block.keeps_patches or name != "attn.qkv":
                kind = kind if block.keeps_patches else ClassTokenLinear
                seen = ranges[f"{index}.{name}"].to(encoder.device)
                yield f"blocks.{index}.{name}", kind(layer, seen).to(encoder.device)


class IntegerProduct(nn.Module):
    """Its input, in uint8, counts `step`s up from `zero`. Export swaps in the runtime's product."""

    def __init__(
        self, weight: Tensor, scale: Tensor, bias: Tensor | None, step: float, zero: int
    ) -> None:
        super().__init__()
        self.weight, self.scale = nn.Buffer(weight), nn.Buffer(scale)
        self.bias = None if bias is None else nn.Buffer(bias)
        self.step = nn.Buffer(torch.tensor(step))
        self.zero = nn.Buffer(torch.tensor(zero, dtype=torch.uint8))

    def forward(self, x: Tensor) -> Tensor:
        zero = int(self.zero)
        steps = (x.float() / self.step).round_().clamp_(-zero, 255 - zero)
        y = steps @ self.weight.float() * (self.step * self.scale)
        return y if self.bias is None else y + self.bias


class FixedLinear(nn.Module):
    """With one scale for all tokens."""

    factor: Tensor | None  # for each input, until the layer before has taken it over

    def __init__(self, linear: nn.Linear, ranges: Tensor) -> None:
        super().__init__()
        factor, weight, scale, bias, low, high = round_weights(linear, ranges, cpu_reach)
        low, high, self.factor = min(low, 0), max(high, 1e-6), nn.Buffer(factor)
        zero = round(255 * low / (low - high))
        self.product = IntegerProduct(weight, scale, bias, (high - low) / 255, zero)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x if self.factor is None else x * self.factor)

    def hand_factor_to(self, layer: Any, *names: str) -> None:
        """These parameters of the layer scale its last outputs, which only this one reads."""
        assert self.factor is not None
        for name in names:
            if (old := getattr(layer, name)) is not None:
                new = old.detach().clone()
                new[-len(self.factor) :] *= self.factor
                setattr(
                    layer, name, nn.Parameter(new, False) if isinstance(old, nn.Parameter) else new
                )
        self.factor = None


class AfterGeluLinear(nn.Module):
    """A few tokens are far larger than the rest, so each gets its own scale."""

    def __init__(self, linear: nn.Linear, ranges: Tensor) -> None:
        super().__init__()
        rounded, step = (
            round_weights(linear, ranges, cpu_reach, smooth=False),
            1 / (255 - BELOW_ZERO),
        )
        self.product = IntegerProduct(rounded.weight, rounded.scale, None, step, BELOW_ZERO)
        self.bias = nn.Buffer(rounded.bias)
        self.least_peak = nn.Buffer(torch.tensor(max(-rounded.low / (BELOW_ZERO * step), 1e-6)))

    def forward(self, x: Tensor) -> Tensor:
        peak = torch.maximum(x.amax(-1, keepdim=True), self.least_peak)
        return self.product(x / peak) * peak + self.bias


class RowwiseProduct(nn.Module):
    """For the one row of an image, whose range no small sample could tell."""

    def __init__(self, weight: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.product = IntegerProduct(weight, scale, None, 1 / 127, 128)

    def forward(self, x: Tensor) -> Tensor:
        peak = x.abs().amax(-1, keepdim=True).clamp_min(1e-12)
        return self.product(x / peak) * peak


class ClassTokenLinear(nn.Module):
    """For one token, the time goes into reading the weights."""

    def __init__(self, linear: nn.Linear, ranges: Tensor) -> None:
        super().__init__()
        self.centre = nn.Buffer(ranges[2].clone())
        rounded = round_weights(linear, ranges, cpu_reach, self.centre, smooth=False)
        self.product, self.bias = (
            RowwiseProduct(rounded.weight, rounded.scale),
            nn.Buffer(rounded.bias),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x - self.centre) + self.bias


class ClassTokenApart(nn.Module):
    """The patches in int8, and the class token in floating point.

    The patches' errors average out in what is read of them. The class token's do not, and it
    differs little between images, so most of the noise in φ comes from that one token.
    """

    def __init__(self, rounded: nn.Module, exact: nn.Module) -> None:
        super().__init__()
        self.rounded, self.exact = rounded, exact

    def forward(self, x: Tensor) -> Tensor:
        first, others = x.split([1, x.shape[-2] - 1], -2)
        return torch.cat([self.exact(first), self.rounded(others)], -2)


class IntegerPatches(nn.Module):
    """Pixels are uint8 already, once their mean and spread have gone into the weights."""

    def __init__(self, patches: Patches) -> None:
        super().__init__()
        embed, convolution = patches.embed, patches.embed.proj
        self.patch, self.norm, self.as_sequence = convolution.kernel_size, embed.norm, embed.flatten
        weight = (convolution.weight / patches.std).permute(2, 3, 1, 0).flatten(0, 1)
        steps, scale = round_filters(weight)
        bias = -patches.mean.flatten().repeat(len(weight)) @ (steps * scale)
        bias = bias if convolution.bias is None else bias + convolution.bias
        self.product = IntegerProduct(steps, scale, bias, 1.0, 0)

    def forward(self, pixels: Tensor) -> Tensor:
        height, width = self.patch
        grid = pixels.flatten(2).unflatten(2, (-1, 3 * width)).unflatten(1, (-1, height))
        patches = grid.transpose(2, 3).flatten(3)
        return self.norm(self.product(patches.flatten(1, 2) if self.as_sequence else patches))
