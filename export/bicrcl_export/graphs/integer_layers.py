"""Layers that multiply in int8. For tracing only.

No scale depends on another image: each is either fixed or taken from a single token.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from bicrcl.nn.encoder import Patches
from bicrcl.nn.heads import AnalyticHeads
from bicrcl_export.graphs.rounding import cpu_reach, gpu_reach, round_filters, round_weights

BELOW_ZERO = 32  # of a token's 255 steps, those left for GELU's small negative values


class IntegerProduct(nn.Module):
    """ONNX Runtime's product on a CPU. Its input, in uint8, counts `step`s up from `zero`."""

    def __init__(
        self, weight: Tensor, scale: Tensor, bias: Tensor | None, step: float, zero: int
    ) -> None:
        super().__init__()
        self.weight, self.scale = nn.Buffer(weight), nn.Buffer(scale)
        self.bias = None if bias is None else nn.Buffer(bias)
        self.step = nn.Buffer(torch.tensor(step))
        self.zero = nn.Buffer(torch.tensor(zero, dtype=torch.uint8))

    def steps(self, x: Tensor) -> Tensor:
        if x.dtype == torch.uint8:
            return x
        grid = (self.step, self.zero)
        return symbolic("QuantizeLinear", (x, *grid), dtype=torch.uint8, shape=x.shape)

    def forward(self, x: Tensor) -> Tensor:
        x = self.steps(x)
        return symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            (x, self.weight, self.step, self.scale, self.zero, None, self.bias),
            dtype=torch.float32,
            shape=(*x.shape[:-1], len(self.scale)),
            version=1,
        )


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


class QueryKeyValue(nn.Module):
    """Three products of one rounded input, which saves splitting their output."""

    def __init__(self, qkv: FixedLinear) -> None:
        super().__init__()
        whole, self.factor = qkv.product, None if qkv.factor is None else nn.Buffer(qkv.factor)
        assert whole.bias is not None
        thirds = zip(
            *(t.chunk(3, -1) for t in (whole.weight, whole.scale, whole.bias)), strict=True
        )
        self.products: Any = nn.ModuleList(
            IntegerProduct(
                weight.contiguous(), scale.clone(), bias.clone(), float(whole.step), int(whole.zero)
            )
            for weight, scale, bias in thirds
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        steps = self.products[0].steps(x if self.factor is None else x * self.factor)
        return [product(steps) for product in self.products]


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


class IntegerHeads(AnalyticHeads):
    """Heads whose projection is made of signs, which need no rounding."""

    def __init__(self, heads: AnalyticHeads) -> None:
        vars(self).update(vars(copy.deepcopy(heads)))
        signs = heads.projection.to(torch.int8)
        self.product = RowwiseProduct(signs, torch.ones(signs.shape[1]))

    def multiply(self, standardised: Tensor) -> Tensor:
        return self.product(standardised)


class SymmetricLinear(nn.Module):
    """For TensorRT, which takes only Q/DQ pairs with fixed scales and no zero point."""

    def __init__(self, linear: nn.Linear, ranges: Tensor) -> None:
        super().__init__()
        self.centre = nn.Buffer(ranges[:2].mean(0))
        rounded = round_weights(linear, ranges, gpu_reach, self.centre)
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
