"""The encoder's layers as a CPU computes them in int8. Learning tries them, and export traces them.

No scale depends on another image: each is either fixed or taken from a single token.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from bicrcl.nn.encoder import Encoder, Patches
from bicrcl.nn.ranges import MEAN, Ranges, class_row
from bicrcl.nn.rounding import Rounded, cpu_reach, round_filters, round_weights

BELOW_ZERO = 32  # of a token's 255 steps, those left for GELU's small negative values


def in_int8(encoder: Encoder, ranges: Ranges, spared: Collection[str]) -> Encoder:
    """A copy with the backbone's linear layers in int8. Of those that are `spared`, a layer stays
    in floating point, and a class token's row is rounded apart."""
    rounded = encoder.sharing_copy()
    for name, layer in integer_layers(encoder, ranges):
        if name not in spared:
            if isinstance(layer, TokensLinear) and class_row(name) not in spared:
                layer.apart = None
            rounded.set_submodule(name, layer)
    return rounded


@torch.no_grad()
def integer_layers(encoder: Encoder, ranges: Ranges) -> Iterator[tuple[str, nn.Module]]:
    """Each layer that int8 replaces, by its name in the encoder, with what takes its place.

    The adapters stay float side branches: beside the backbone's weights theirs would round to zero.
    """
    device = encoder.device
    on = {key: seen.to(device) for key, seen in ranges.items()}
    yield "stem.patches", IntegerPatches(encoder.stem.patches)
    for index, block in enumerate(encoder.blocks):
        after_gelu = block.mlp.fc2 if block.has_plain_mlp else None
        for name, layer in block.linear_layers():
            key = f"{index}.{name}"
            if block.keeps_patches:
                kind = AfterGeluLinear if layer is after_gelu else FixedLinear
                yield f"blocks.{key}", kind(layer, on[key], on.get(class_row(key))).to(device)
            elif name != "attn.qkv":  # which the class token's attention takes apart
                rounded = round_weights(layer, on[key], cpu_reach, smooth=False)
                yield f"blocks.{key}", ClassTokenLinear(layer, rounded, on[key]).to(device)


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


class TokensLinear(nn.Module):
    """For all of an image's tokens, of which the class token may be rounded `apart`.

    The patches' errors average out in what is read of them. The class token's do not, and it
    differs little between images, so most of the noise in φ would come from that one token.
    """

    def __init__(self, linear: nn.Linear, rounded: Rounded, class_ranges: Tensor | None) -> None:
        super().__init__()
        self.apart = None
        if class_ranges is not None:
            self.apart = ClassTokenLinear(linear, rounded, class_ranges)

    def forward(self, x: Tensor) -> Tensor:
        y = self.together(x := self.smoothed(x))
        return y if self.apart is None else with_first_row(y, self.apart(x[..., :1, :]))

    def smoothed(self, x: Tensor) -> Tensor:
        return x

    @abstractmethod
    def together(self, x: Tensor) -> Tensor:
        """Every row alike, from the smoothed input."""


def with_first_row(tokens: Tensor, row: Tensor) -> Tensor:
    """ONNX Runtime does this in place, where joining the rows would copy them all."""
    return tokens.scatter(-2, torch.zeros_like(row, dtype=torch.int64), row)


class FixedLinear(TokensLinear):
    """With one scale for all tokens."""

    factor: Tensor | None  # for each input, until the layer before has taken it over

    def __init__(self, linear: nn.Linear, ranges: Tensor, class_ranges: Tensor | None) -> None:
        rounded = round_weights(linear, ranges, cpu_reach)
        super().__init__(linear, rounded, class_ranges)
        factor, weight, scale, bias, low, high = rounded
        low, high, self.factor = min(low, 0), max(high, 1e-6), nn.Buffer(factor)
        zero = round(255 * low / (low - high))
        self.product = IntegerProduct(weight, scale, bias, (high - low) / 255, zero)

    def smoothed(self, x: Tensor) -> Tensor:
        return x if self.factor is None else x * self.factor

    def together(self, x: Tensor) -> Tensor:
        return self.product(x)

    def hand_factor_to(self, before: nn.Module) -> None:
        """That is a norm or an int8 layer, whose last outputs only this one reads."""
        assert self.factor is not None
        for part in before.modules():
            for name in ("weight", "bias") if isinstance(part, nn.LayerNorm) else ("scale", "bias"):
                if (old := getattr(part, name, None)) is not None:
                    new = old.detach().clone()
                    new[-len(self.factor) :] *= self.factor
                    is_parameter = isinstance(old, nn.Parameter)
                    setattr(part, name, nn.Parameter(new, False) if is_parameter else new)
        self.factor = None


class AfterGeluLinear(TokensLinear):
    """A few tokens are far larger than the rest, so each gets its own scale."""

    def __init__(self, linear: nn.Linear, ranges: Tensor, class_ranges: Tensor | None) -> None:
        rounded = round_weights(linear, ranges, cpu_reach, smooth=False)
        super().__init__(linear, rounded, class_ranges)
        step = 1 / (255 - BELOW_ZERO)
        self.product = IntegerProduct(rounded.weight, rounded.scale, None, step, BELOW_ZERO)
        self.bias = nn.Buffer(rounded.bias)
        self.least_peak = nn.Buffer(torch.tensor(max(-rounded.low / (BELOW_ZERO * step), 1e-6)))

    def together(self, x: Tensor) -> Tensor:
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
    """Only what this image's token differs by from the mean one is rounded, at its own scale.

    It takes its input with `rounded.factor` applied.
    """

    def __init__(self, linear: nn.Linear, rounded: Rounded, ranges: Tensor) -> None:
        super().__init__()
        self.centre = nn.Buffer(ranges[MEAN] * rounded.factor)
        self.product = RowwiseProduct(rounded.weight, rounded.scale)
        self.bias = nn.Buffer(linear(ranges[MEAN]))

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x - self.centre) + self.bias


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
