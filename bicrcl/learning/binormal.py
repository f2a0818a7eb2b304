"""Each finding's probability and threshold, from the sums alone.

The held-out fold gives the exact mean of a finding's logit with and without it, and its spread.
As two normal curves of one width, those make the probability a logistic function of the logit.
"""

import torch
from torch import Tensor

from bicrcl.learning.statistics import HELD_OUT, Statistics
from bicrcl.nn.fusion import FindingsFusion

DOUBT = 0.5  # of the gap that ridge itself expects between the two means, as a share of that gap
LEAST_GAP = 0.02  # in widths. It keeps the order of the images where the held-out ones show no gap


def calibrate_findings(
    fusion: FindingsFusion, sums: Statistics, trial: Tensor, levels: Tensor
) -> Tensor:
    """`trial` is the head without the held-out fold. Returns, at these `levels`, the quantiles of
    a logit's distance from its finding's threshold."""
    labelled = sums.mass.sum(0).view(-1, 2)
    prevalence = (labelled[:, 0] + 0.5) / (labelled.sum(1) + 1)
    middle, gap, width = _curves(sums, trial, prevalence)
    slope = gap / width.square()
    offset = prevalence.logit() - slope * middle
    # Equally likely logits of the images with each finding, and of those without it.
    spread = torch.special.ndtri(levels.double())[:, None] * width + middle
    having, lacking = spread + gap / 2, spread - gap / 2

    def probability(logits: Tensor) -> Tensor:
        return torch.sigmoid(slope * logits + offset)

    # With true probabilities, F1 is highest where the threshold is half of that F1.
    # A model that cannot tell would get its best F1 by always saying yes, so it starts higher.
    cutoffs = prevalence.clamp_max(0.5)
    for _ in range(20):
        hits = prevalence * (probability(having) >= cutoffs).double().mean(0)
        false = (1 - prevalence) * (probability(lacking) >= cutoffs).double().mean(0)
        cutoffs = (hits / (hits + false + prevalence)).maximum(cutoffs)
    fusion.calibrated, fusion.offset, fusion.cutoffs = (
        (1 / slope).float(),
        offset.float(),
        cutoffs.float(),
    )

    # The golden ratio spreads each finding's share of positives evenly over the levels.
    positive = (
        torch.arange(len(levels), device=levels.device)[:, None] * 0.618034 % 1
    ) < prevalence
    distances = torch.where(positive, having, lacking) - (cutoffs.logit() - offset) / slope
    return distances.abs().flatten().quantile(levels.double()).float()


def _curves(sums: Statistics, trial: Tensor, prevalence: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The point between the two means, the gap between them, and the curves' standard deviation."""
    mass, total = sums.mass[HELD_OUT].view(-1, 2), sums.total[HELD_OUT]
    pairs = sums.cross[HELD_OUT].unflatten(1, (-1, 2))
    means = (pairs * trial[..., None]).sum(0) / mass.clamp_min(1e-30)
    shares = mass / mass.sum(1, keepdim=True).clamp_min(1e-30)
    mean, found = (shares * means).sum(1), (means[:, 0] - means[:, 1]) * (mass > 0).all(1)
    squares = (trial * (sums.gram[HELD_OUT] @ trial)).sum(0) / total.clamp_min(1e-30)
    variance = (squares - mean.square()).clamp_min(1e-6)
    # Few images with no mistake among them are no ground for certainty.
    floor = variance * (0.02 + 1 / (mass.sum(1) + 1))
    within = (variance - shares.prod(1) * found.square()).maximum(floor)
    # Ridge's logit estimates the probability less the prevalence, shrunk by the share of unknown
    # labels. That gives a gap too, which counts for more where few held-out images are positive.
    expected = variance / (sums.labelled * prevalence * (1 - prevalence)).clamp_min(1e-9)
    expected = expected.clamp_max(1)
    evidence = (DOUBT * expected).square() * mass.sum(1) * shares.prod(1) / within
    gap = expected.lerp(found, evidence / (1 + evidence)).maximum(LEAST_GAP * within.sqrt())
    return mean + (0.5 - shares[:, 0]) * gap, gap, within.sqrt()
