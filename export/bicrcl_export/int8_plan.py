"""Which layers int8 may round, judged by what the run measured on real images as it learnt."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from bicrcl.learning.state import RunState
from bicrcl.nn.encoder import Encoder
from bicrcl.nn.network import Network
from bicrcl.nn.ranges import class_row

# A layer for the class token reads all its weights, which costs as much as so many tokens do.
ONE_TOKEN = 20
APART = 8  # and rounding that token apart costs as much as so many tokens do in fp32
# The run measures learnt images. Unseen ones near a border move about this many times as far.
NEAR_A_BORDER = 1.25
# The variance that rounding the standardised φ adds, for a projection of signs: 1/12 of the square
# of a step, which is 1/127 of the largest feature, at about three standard deviations.
IN_THE_HEADS = 5e-5
ABOUT_AS_GOOD = 0.05  # of the work
LAYERS = ("stem.", "blocks.")
ROOM = 0.8  # of the labels that may change: what a choice that replaces another allows
MOST_FLOAT = 0.75  # of the work, with the heads'. Beyond that, fp32 is about as fast, and exact


class Int8Plan(NamedTuple):
    float_layers: list[str]  # by their names in the encoder
    class_rows: list[str]  # those of the other layers that are rounded apart
    float_share: float  # of the work of the encoder's linear layers
    variance: float  # that the other layers add to each standardised feature
    same_labels: float | None  # the percentage that is expected, if the run measured it
    pays: bool = False  # whether enough labels hold, and at a speed that is worth it

    @property
    def spared(self) -> list[str]:
        return self.float_layers + self.class_rows

    def objection(self) -> str | None:
        """Why export does not take int8 unasked."""
        if self.same_labels is None:
            return "the run holds no measure of what int8 does to its images"
        if not self.pays:
            return "int8 would change too many labels, in nearly any of the layers"
        return None


UNMEASURED = Int8Plan([], [], 0, 0, None)


def plan_int8(
    network: Network, state: RunState, same_labels: float, earlier: Collection[str] = ()
) -> Int8Plan:
    """Round class tokens apart and leave layers in fp32, until enough labels hold. What removes
    most noise for its work comes first.

    An `earlier` choice stands if it is about as good, since a new one must be traced.
    """
    encoder, heads = network.encoder, network.heads
    variances = dict(sorted(state.rounding.variances.items()))
    if not (
        variances and state.calibration.margins.any() and math.isfinite(sum(variances.values()))
    ):
        return UNMEASURED
    # A run of format 4 has one figure for all its class rows, which only fp32 throughout removes.
    layers = {name: _work(encoder, name) for name in variances if name.startswith(LAYERS)}
    rows = {class_row(n): APART * _weights(encoder, n) for n in layers if class_row(n) in variances}
    work, whole = layers | rows, sum(layers.values())
    projection = ONE_TOKEN * heads.projection.numel() * heads.signs

    def plan(spared: set[str]) -> Int8Plan:
        floats = spared & layers.keys()
        float_rows = {*map(class_row, floats)}
        exact = spared | float_rows if floats < layers.keys() else variances.keys()
        left = sum(variance for name, variance in variances.items() if name not in exact)
        left += IN_THE_HEADS * heads.signs
        slow, same = sum(work[name] for name in floats), expected_same_labels(state, left)
        pays = same >= same_labels and slow <= MOST_FLOAT * (whole + projection)
        apart = spared - floats - float_rows
        return Int8Plan(sorted(floats), sorted(apart), slow / whole, left, same, pays)

    def enough(spared: set[str], wanted: float) -> bool:
        return expected_same_labels(state, plan(spared).variance) >= wanted

    # A choice that is only just enough would fall short again at the next update.
    wanted = 100 - ROOM * (100 - same_labels) if earlier else same_labels
    fresh: set[str] = set()
    for name in sorted(work, key=lambda name: -variances[name] / work[name]):
        fresh |= set() if enough(fresh, wanted) else {name}
    # The last may have been so noisy that some before it can go back.
    for name in sorted(fresh, key=lambda name: (-work[name], name)):
        fresh -= {name} if enough(fresh - {name}, wanted) else set()
    kept = work.keys() & set(earlier)
    more = sum(work[name] for name in kept) - sum(work[name] for name in fresh)
    as_good = more < ABOUT_AS_GOOD * whole
    return plan(kept if as_good and enough(kept, same_labels) else fresh)


def expected_same_labels(state: RunState, variance: float) -> float:
    """In percent. A label holds unless Gaussian noise takes more than its margin away."""
    spread = max(NEAR_A_BORDER * state.rounding.slope * variance**0.5, 1e-12)
    return 100 * float(torch.special.ndtr(state.calibration.margins / spread).mean())


def _weights(encoder: Encoder, name: str) -> int:
    return sum(weight.numel() for weight in encoder.get_submodule(name).parameters())


def _work(encoder: Encoder, name: str) -> int:
    """Its multiplications for one image."""
    weights, tokens = _weights(encoder, name), encoder.stem.patches.embed.num_patches
    if name.startswith("blocks."):
        _, index, half, _ = name.split(".")
        if not encoder.blocks[int(index)].keeps_patches:
            return ONE_TOKEN * weights
        if (last := int(index) - (half == "attn")) >= 0:  # a block pools between its halves
            tokens = len(encoder.blocks[last].grid.tokens)
    return tokens * weights
