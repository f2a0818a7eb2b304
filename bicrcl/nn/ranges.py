"""What the backbone's linear layers have been given, kept so that int8 needs no old image."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from bicrcl.nn.adapters import CONSERVATIVE
from bicrcl.nn.encoder import Encoder

LOW, HIGH, MEAN = 0, 1, 2
Ranges = dict[str, Tensor]  # by the layer's name among the blocks: [3, channels]


@torch.no_grad()
def observe(encoder: Encoder, batches: Iterable[Tensor]) -> Ranges:
    """Each input channel's range and mean, over batches of uint8 [N, size, size, 3]."""
    ranges: Ranges = {}
    rows: dict[str, int] = {}

    def record(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].flatten(0, -2).float()
        seen = torch.stack([x.amin(0), x.amax(0), x.mean(0)]).cpu()
        rows[name] = rows.get(name, 0) + len(x)
        ranges[name] = _pool(ranges.get(name, seen), seen, len(x) / rows[name])

    hooks = [
        layer.register_forward_pre_hook(partial(record, name))
        for name, layer in encoder.vit.blocks.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    try:
        device = encoder.mean.device
        for pixels in batches:
            encoder(pixels.to(device), torch.tensor([[CONSERVATIVE]], device=device))
    finally:
        for hook in hooks:
            hook.remove()
    return ranges


def pool(old: Ranges, new: Ranges, share: float) -> Ranges:
    """Ranges that cover both. `share` is the weight of `new` in the means."""
    return {name: _pool(old.get(name, seen), seen, share) for name, seen in new.items()}


def _pool(old: Tensor, new: Tensor, share: float) -> Tensor:
    low, high = torch.minimum(old[LOW], new[LOW]), torch.maximum(old[HIGH], new[HIGH])
    return torch.stack([low, high, old[MEAN].lerp(new[MEAN], share)])
