"""What the backbone's linear layers have been given, kept so that int8 needs no old image."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from bicrcl.nn.encoder import Encoder

LOW, HIGH, MEAN = 0, 1, 2
Ranges = dict[str, Tensor]  # by the layer's name among the blocks: [3, channels]


def class_row(layer: str) -> str:
    """The name of a layer's work for the class token."""
    return f"class token/{layer}"


@contextmanager
def observing(encoder: Encoder) -> Iterator[Ranges]:
    """Each input channel's range and mean, for the layers that run meanwhile."""
    ranges: Ranges = {}
    rows: dict[str, int] = {}

    def observe(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        record(name, x := inputs[0])
        if encoder.has_class_token and x.shape[-2] > 1:
            record(class_row(name), x[..., 0, :])

    def record(name: str, x: Tensor) -> None:
        x = x.flatten(0, -2).float()
        seen = torch.stack([x.amin(0), x.amax(0), x.mean(0)]).cpu()
        rows[name] = rows.get(name, 0) + len(x)
        ranges[name] = _pool(ranges.get(name, seen), seen, len(x) / rows[name])

    with torch.no_grad(), ExitStack() as hooks:
        for index, block in enumerate(encoder.blocks):
            for name, layer in block.linear_layers():
                hook = partial(observe, f"{index}.{name}")
                hooks.enter_context(layer.register_forward_pre_hook(hook))
        yield ranges


def pool(old: Ranges, new: Ranges, share: float) -> Ranges:
    """Ranges that cover both. `share` is the weight of `new` in the means."""
    return {name: _pool(old.get(name, seen), seen, share) for name, seen in new.items()}


def _pool(old: Tensor, new: Tensor, share: float) -> Tensor:
    low, high = torch.minimum(old[LOW], new[LOW]), torch.maximum(old[HIGH], new[HIGH])
    return torch.stack([low, high, old[MEAN].lerp(new[MEAN], share)])
