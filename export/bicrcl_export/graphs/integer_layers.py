"""The int8 layers in the operators of ONNX Runtime on a CPU, and of TensorRT. For tracing only."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from bicrcl.nn.heads import AnalyticHeads
from bicrcl.nn.int8 import FixedLinear, IntegerProduct, RowwiseProduct, with_first_row
from bicrcl.nn.rounding import gpu_reach, round_weights


class TracedProduct(IntegerProduct):
    def __init__(self, product: IntegerProduct) -> None:
        vars(self).update(vars(product))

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


def trace_products(module: nn.Module) -> None:
    for name, layer in list(module.named_modules()):
        if type(layer) is IntegerProduct:
            module.set_submodule(name, TracedProduct(layer))


class RowByRowLinear(nn.Module):
    """A float layer for one token. Multiplied as one batch, its rows could differ in their last bit
    from what they are alone, which would tip a later rounding. ONNX Runtime keeps the rows apart
    only if the weights are a stack of matrices."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.halves = nn.Buffer(linear.weight.unflatten(0, (2, -1)).mT.contiguous())
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        y = (x[..., None, None, :] @ self.halves).flatten(-3)
        return y if self.bias is None else y + self.bias


class QueryKeyValue(nn.Module):
    """Three products of one rounded input, which saves splitting their output."""

    def __init__(self, qkv: FixedLinear) -> None:
        super().__init__()
        whole, self.factor = qkv.product, None if qkv.factor is None else nn.Buffer(qkv.factor)
        self.apart = qkv.apart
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
        x = x if self.factor is None else x * self.factor
        steps = self.products[0].steps(x)
        thirds = [product(steps) for product in self.products]
        if self.apart is None:
            return thirds
        return [*map(with_first_row, thirds, self.apart(x[..., :1, :]).chunk(3, -1))]


class IntegerHeads(AnalyticHeads):
    """Heads whose projection is made of signs, which need no rounding."""

    def __init__(self, heads: AnalyticHeads) -> None:
        vars(self).update(vars(copy.deepcopy(heads)))
        signs = heads.projection.to(torch.int8)
        self.product = RowwiseProduct(signs, torch.ones(signs.shape[1]))
        trace_products(self)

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
