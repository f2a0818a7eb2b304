"""What int8 does to a task's real images, measured while they are at hand and kept for export.

A label changes when rounding moves an image further than its margin: the lead of its top logit, or
a finding's distance from its threshold. So the run keeps how far each layer's rounding moves an
image, and `calibration` keeps the margins.
Counting the labels that change would take thousands of images that the heads have not learnt.
"""

from collections import defaultdict
from contextlib import ExitStack, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from bicrcl.data.imageset import ImageSet
from bicrcl.learning.calibration import margins
from bicrcl.learning.state import Context, RoundingNoise, RunState
from bicrcl.nn.adapters import CONSERVATIVE
from bicrcl.nn.int8 import TokensLinear, integer_layers, with_first_row
from bicrcl.nn.network import Network
from bicrcl.nn.ranges import class_row
from bicrcl.utils.iterators import chunks

# The sample of a task. The layers' errors are independent, so a few images tell their sum well.
LEAST, ONE_IN, MOST = 8, 16, 32
BATCH = 4  # the backward pass holds every layer's output


def measure_rounding(
    network: Network, state: RunState, images: ImageSet, context: Context
) -> RoundingNoise:
    """On a sample of `images`, which are in random order."""
    layers, extractor = dict(integer_layers(network.encoder, state.ranges)), context.extractor
    count = min(max(len(images) // ONE_IN, LEAST), MOST)
    passes = list(chunks(images.evenly(count).samples[:count], BATCH))
    # In fp16, the gradients would vanish.
    precision = extractor.autocast if extractor.compute.dtype == torch.bfloat16 else nullcontext
    squares, steepness = defaultdict[str, float](float), 1e-30
    for pixels in extractor.pixels(passes):
        with precision(), torch.enable_grad():
            shifts, slopes = margin_shifts(network, layers, torch.tensor(pixels).to(network.device))
        steepness += float(slopes.square().sum())
        for name, shift in shifts.items():
            squares[name] += float(shift.square().sum())
    variances = {name: square / steepness for name, square in squares.items()}
    return RoundingNoise(variances, (steepness / sum(map(len, passes))) ** 0.5)


def margin_shifts(
    network: Network, layers: dict[str, nn.Module], pixels: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    """How far each layer's rounding moves each image's margin, to first order, and the margin's
    slope in the standardised φ. All are [N].

    Each layer's error is added to its output with a weight of zero, so that one backward pass
    gives the effect of every layer. A layer's own error is with its class token rounded apart,
    and that of its `class_row` is what rounding it with the others adds.
    """
    encoder, weights = network.encoder, dict[str, Tensor]()

    def add_error(name: str, _: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor:
        layer, (x,) = layers[name], inputs
        with torch.no_grad():
            errors = {name: (rounded := layer(x)) - y}
            if isinstance(layer, TokensLinear) and layer.apart is not None:
                gap = layer.together(layer.smoothed(x[..., :1, :])) - rounded[..., :1, :]
                errors[class_row(name)] = with_first_row(torch.zeros_like(rounded), gap)
        for key, error in errors.items():
            weights[key] = error.new_zeros(len(y), *[1] * (y.ndim - 1), requires_grad=True)
            y = y + weights[key] * error
        return y

    with ExitStack() as hooks:
        for name in layers:
            hook = partial(add_error, name)
            hooks.enter_context(encoder.get_submodule(name).register_forward_hook(hook))
        features = encoder(pixels, torch.tensor([[CONSERVATIVE]], device=pixels.device))
    with torch.autocast(pixels.device.type, enabled=False):
        logits = network.heads.project(features[:, 0]) @ network.heads.weights[CONSERVATIVE]
        if network.thresholds is None:
            leads = margins(logits)
        else:  # with random signs, one pass gives the mean square of all the findings' shifts
            generator = torch.Generator().manual_seed(int(pixels.sum()))
            signs = torch.randn(logits.shape, generator=generator).sign().to(logits)
            leads = signs * logits / logits.shape[1] ** 0.5
        slopes, *found = torch.autograd.grad(leads.sum(), [features, *weights.values()])
    shifts = {name: shift.flatten().float() for name, shift in zip(weights, found, strict=True)}
    return shifts, (slopes[:, 0] * network.heads.spread).norm(dim=1)
