"""Narrower MLPs: keep the hidden units that matter most, and let them stand in for the rest.

It is done once, before the first task is learnt, on a sample of that task's images.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bicrcl.config import per_block
from bicrcl.data.imageset import ImageSet
from bicrcl.errors import Diverged
from bicrcl.learning.state import Context
from bicrcl.nn.adapters import linear
from bicrcl.nn.encoder import Encoder
from bicrcl.nn.gram import DenseGram
from bicrcl.utils.iterators import chunks
from bicrcl.utils.progress import log

MULTIPLE = 32  # of hidden units, for the sake of every runtime's kernels
CLASS_TOKEN_WEIGHT = 10  # it is one token among hundreds, and much of φ
DAMPING = 0.01  # of the repair's least squares, against the mean variance of a unit
ENOUGH = 16  # real images. With fewer, less is pruned
TOKENS_PER_UNIT = 2  # in the sample, for each hidden unit of a whole MLP


@torch.no_grad()
def prune_encoder(encoder: Encoder, images: ImageSet, context: Context) -> None:
    """`images` are in random order."""
    costly = [block for block in encoder.blocks if block.keeps_patches]
    asked = {
        i: per_block(context.config.mlp_share, i) for i, b in enumerate(costly) if b.can_be_pruned
    }
    evidence = min(len(images) / ENOUGH, 1)
    if not (shares := {i: 1 - evidence * (1 - share) for i, share in asked.items() if share < 1}):
        if costly and not asked and min(context.config.mlp_share, default=1) < 1:
            log.info("This backbone's MLPs are of a kind that is not pruned")
        return
    if evidence < 1:
        log.warning(
            "the first task has under %d images, so the encoder keeps %.0f%% of its MLPs, not "
            "%.0f%%, and will be slower for good",
            ENOUGH,
            100 * np.mean(list(shares.values())),
            100 * np.mean([asked[index] for index in shares]),
        )
    cuts = context.checkpoint.load("pruning")
    if cuts is None:
        log.info("Pruning the encoder")
        trial, compute = encoder.sharing_copy(), context.extractor.compute
        sample = _sample(encoder, images, context, max(shares)).to(compute.device)
        with compute.autocast():
            prune(trial, list(sample.split(compute.batch_size)), shares)
        # Rounding could tip the choice of a unit, and every process needs the same encoder.
        cuts = {name: context.distributed.from_main(t) for name, t in trial.pruning.items()}
        context.checkpoint.save("pruning", cuts)
    apply_cuts(encoder, cuts)


def _sample(encoder: Encoder, images: ImageSet, context: Context, last: int) -> Tensor:
    """Half real images. The rest are there for later tasks, which may look quite unlike these."""
    units, tokens = encoder.blocks[last].mlp.fc2.in_features, encoder.blocks[last].grid.tokens
    half = max(math.ceil(TOKENS_PER_UNIT * units / (len(tokens) + 1) / 2), ENOUGH)
    passes = list(chunks(images.evenly(half).samples[:half], context.extractor.compute.batch_size))
    real = torch.from_numpy(np.concatenate(list(context.extractor.pixels(passes))))
    generator = torch.Generator().manual_seed(context.config.seed)
    others = [
        _altered(real[n % len(real)], generator) if n % 2 else _texture(real.shape[1], generator)
        for n in range(2 * half - len(real))
    ]
    return torch.cat([real, (255 * torch.stack(others).clamp(0, 1)).byte().permute(0, 2, 3, 1)])


def _altered(pixels: Tensor, generator: torch.Generator) -> Tensor:
    """Another magnification, other colours and another contrast. → [3, size, size] in 0 to 1."""
    size, (zoom, top, left, grey, gain, level) = len(pixels), torch.rand(6, generator=generator)
    side = max(int(size * (0.3 + 0.7 * zoom)), 1)
    row, column = int((size - side) * top), int((size - side) * left)
    crop = pixels[row : row + side, column : column + side].permute(2, 0, 1) / 255
    image = functional.interpolate(crop[None], size, mode="bilinear")[0]
    image = image[torch.randperm(3, generator=generator)]
    image = image.mean(0).expand(3, -1, -1) if grey < 0.3 else image
    return (image - image.mean()) * (3 * gain - 1.5).sign() * (0.6 + level) + 0.3 + 0.4 * level


def _texture(size: int, generator: torch.Generator) -> Tensor:
    """Noise at every scale, as photographs have, with edges in it. → [3, size, size] in 0 to 1."""
    slope, colour, edges = torch.rand(3, generator=generator)
    image = torch.zeros(3, size, size)
    for side in (2**power for power in range(1, size.bit_length())):
        noise = torch.randn(1, 4, side, side, generator=generator)
        noise = functional.interpolate(noise, size, mode="bicubic")[0]
        image += (noise[0] + colour * noise[1:]) / side ** (0.2 + 0.8 * slope)
    image = (image / image.std().clamp_min(1e-6)).mul(1 + 4 * edges).tanh()
    return 0.25 * image + 0.3 + 0.4 * torch.rand(3, 1, 1, generator=generator)


def prune(encoder: Encoder, batches: list[Tensor], shares: dict[int, float]) -> None:
    """Block by block, each on the pruned blocks' output for these uint8 [N, size, size, 3]."""
    tokens = [encoder.stem(pixels) for pixels in batches]
    for index in range(max(shares) + 1):
        block = encoder.blocks[index]
        tokens = [block.attend(x) for x in tokens]
        if index not in shares:
            tokens = [block.feed_forward(x) for x in tokens]
            continue
        mlp = block.mlp
        hidden = torch.cat([block.hidden_units(x) for x in tokens])
        count = MULTIPLE * max(math.ceil(shares[index] * hidden.shape[-1] / MULTIPLE), 1)
        if count < hidden.shape[-1]:
            cut = _choose_and_repair(hidden, mlp.fc2.weight, count, encoder.has_class_token)
            apply_cuts(encoder, {f"{index}.{name}": t.cpu() for name, t in cut.items()})
            hidden = hidden[..., cut["units"]]
        updates = mlp.fc2(hidden).split([len(x) for x in tokens])
        tokens = [x + block.ls2(update) for x, update in zip(tokens, updates, strict=True)]


def apply_cuts(encoder: Encoder, cuts: dict[str, Tensor]) -> None:
    """To MLPs that are still whole. Each block's cut is its `units`, `repair` and `shift`."""
    for index in {int(name.partition(".")[0]) for name in cuts}:
        mlp: Any = encoder.blocks[index].mlp
        fc1, fc2 = mlp.fc1, mlp.fc2
        units, repair, shift = (
            cuts[f"{index}.{name}"].to(encoder.device) for name in ("units", "repair", "shift")
        )
        # In a gated MLP, each unit has a row in both halves of the first layer.
        rows = torch.cat([units + start for start in range(0, fc1.out_features, fc2.in_features)])
        mlp.fc1 = linear(fc1.weight[rows], None if fc1.bias is None else fc1.bias[rows])
        bias = shift if fc2.bias is None else fc2.bias + shift
        mlp.fc2 = linear(fc2.weight[:, units] + repair, bias)
    encoder.pruning = encoder.pruning | cuts


def _choose_and_repair(
    hidden: Tensor, fc2: Tensor, count: int, class_token: bool
) -> dict[str, Tensor]:
    """hidden [N, 1, tokens, units]. The kept units predict what the others gave to the output."""
    weights = torch.ones(hidden.shape[:-1], device=hidden.device)
    weights[..., 0] = CLASS_TOKEN_WEIGHT if class_token else 1
    weights, rows = weights.view(-1, 1) / weights.sum(), hidden.flatten(0, -2)
    with torch.autocast(hidden.device.type, enabled=False):
        rows = rows.to(torch.float32, copy=True)
        mean = (weights.T @ rows)[0]
        rows.sub_(mean).mul_(weights.sqrt())
        order = (rows.norm(dim=0) * fc2.norm(dim=0)).argsort(descending=True, stable=True)
        units, dropped = order[:count].sort().values, order[count:]
        gram = DenseGram.zeros(kept := rows[:, units])
        gram.add(kept)
        gram.settle()
        cross = kept.T @ (rows[:, dropped] @ fc2[:, dropped].T)
        if not math.isfinite(gram.trace):
            raise Diverged("the features hold NaN")
        repair = gram.solve(cross, DAMPING * gram.trace / count + 1e-12).T.half()
        shift = fc2[:, dropped] @ mean[dropped] - repair.float() @ mean[units]
    return {"units": units, "repair": repair.contiguous(), "shift": shift}
