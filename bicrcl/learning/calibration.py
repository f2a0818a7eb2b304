"""Set the temperature of `confidence` and the threshold of `unfamiliar`, with no old image.

Both need the scores of images that the head has not seen, from every class. Those are simulated:
the held-out fold's sums give their exact means and pooled spread. For the threshold, the newest
task's real scores take their place. The temperature rests on the sums alone, so that a run which
has forgotten an image gives the same probabilities as one that never saw it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bicrcl.decisions.drift import LEAST_HIDDEN, Cloud, Profile
from bicrcl.history.records import image_counts, total_images
from bicrcl.learning.binormal import calibrate_findings
from bicrcl.learning.ledger import pages
from bicrcl.learning.state import MARGINS, QUANTILES, Calibration, RunState
from bicrcl.learning.statistics import FIT, HELD_OUT, MULTI_LABEL, Statistics
from bicrcl.nn.fusion import FindingsFusion
from bicrcl.nn.heads import AnalyticHeads
from bicrcl.nn.network import Network
from bicrcl.nn.out_of_distribution import LEVERAGE_WEIGHT, score

FALSE_FLAGS = 0.05
SIMULATED = 4096
TEMPERATURES = (0.01, 10.0)
# For the temperature. Mistakes lie in the tails, which are heavier than Gaussian ones, and much
# rival noise makes up for that.
RIVALRY = 0.7


class LogitModel:
    """Each class's exact mean, plus noise of two kinds that have the exact total variance.

    *Shared* noise has the pooled covariance. *Rival* noise has a multinomial's, diag(p) - ppᵀ: it
    moves a class's logit to those that it is confused with. The first alone hides the mistakes of
    the hard classes and the second overstates them, so `rivalry` mixes the two.
    """

    def __init__(self, sums: Statistics, head: Tensor) -> None:
        mass = sums.mass[HELD_OUT]
        self.means = (sums.cross[HELD_OUT].T @ head) / mass.clamp_min(1e-30)[:, None]
        scatter = head.T @ (sums.gram[HELD_OUT] @ head) - (self.means.T * mass) @ self.means
        self.covariance = scatter / sums.total[HELD_OUT]
        self.odds = functional.normalize(self.means.clamp_min(0.04 / len(mass)), p=1)
        unit = mass @ (1 - self.odds.square().sum(1)) / mass.sum()
        self.order = self.means.diagonal().argsort()  # no draw depends on the classes' own order
        self.rival_variance = self.covariance.trace().clamp_min(0) / unit.clamp_min(1e-9)

    def draw(self, targets: Tensor, rivalry: float) -> Tensor:
        """[N] → logits [N, classes], the same on every call."""
        shape, generator = (2, len(targets), len(self.means)), torch.Generator().manual_seed(0)
        first, second = torch.randn(shape, generator=generator).to(self.means)[
            ..., self.order.argsort()
        ]
        values, directions = torch.linalg.eigh(self.covariance)
        shared = first @ (directions * values.clamp_min(0).sqrt()) @ directions.T
        rival = second * (self.rival_variance * self.odds[targets]).sqrt()
        rival -= self.odds[targets] * rival.sum(1, keepdim=True)
        rivalry *= len(self.means) > 1
        return (self.means[targets] + (1 - rivalry) ** 0.5 * shared + rivalry**0.5 * rival).float()

    def rivalry(self, logits: Tensor, targets: Tensor) -> float | None:
        """The mix that puts as much of the noise on an image's own logit as these real rows do."""
        noise, odds = logits - self.means[targets], self.odds[targets]
        own = functional.one_hot(targets, len(self.means))
        real = (noise.square() * own).sum() / noise.square().sum()
        shared = self.covariance.diagonal()[targets].mean() / self.covariance.trace()
        rival = (odds * (1 - odds) * own).sum() / (odds * (1 - odds)).sum()
        if not (rival - shared > 0.05 and real.isfinite()):  # as with two classes
            return None
        return float(((real - shared) / (rival - shared)).clamp(0, 1))


class HeldOut(NamedTuple):
    """Some of a task's images, as heads that were solved without them see them."""

    hidden: Tensor  # [N, width], of the conservative learner
    logits: Tensor  # [N, 1 or 2 learners, classes]
    targets: Tensor  # [N]
    folds: Tensor
    counts: Tensor  # [classes]: the task's images, for which these stand


class Evidence(NamedTuple):
    """Held-out images, real or simulated. Each row stands for `weights` training images."""

    logits: Tensor  # [N, classes]; findings give none
    leverages: Tensor
    weights: Tensor


def calibrate(
    network: Network,
    state: RunState,
    sums: Statistics,
    trial: Tensor,
    held_out: HeldOut | None = None,
    unseen: HeldOut | None = None,
) -> None:
    """`trial` is the head of `sums` without the held-out fold.

    A new task gives its images of that fold, and the most that it can score as `unseen`.
    """
    familiarity, model = network.heads.familiarity, None
    counts = torch.tensor(list(image_counts(state.tasks).values()), device=network.device)
    share = sums.mass[HELD_OUT] / sums.mass.sum(0).clamp_min(1e-30)  # of each class, held out
    if isinstance(network.fusion, FindingsFusion):
        leads = calibrate_findings(network.fusion, sums, trial, _levels(MARGINS, counts.device))
        counts = counts.new_tensor([total_images(state.tasks)])  # from here on they are one class
        share = (sums.total[HELD_OUT] / sums.total.sum())[None]
    if not sums.mass[HELD_OUT].any():
        familiarity.sensitivity.zero_()
        return
    held = max(round(float(counts.double() @ share)), 1)
    if not sums.multi_label:
        model = LogitModel(sums, trial)
        logits, targets, weights = _simulated(model, counts * (share > 0), RIVALRY)
        network.fusion.calibrated.fill_(fit_temperature(logits, targets, weights, held))
        leads = _quantiles(margins(logits), weights, _levels(MARGINS, counts.device))

    familiarity.summarise(sums.gram[FIT], state.tasks[-1].ridge[0], int(counts.sum()))
    familiarity.set_typical(sums.gram[HELD_OUT], float(sums.total[HELD_OUT]))
    leverages, rivalry = (tensor.to(network.device) for tensor in state.calibration[:2])
    found = model.rivalry(held_out.logits[:, 0], held_out.targets) if model and held_out else None
    if held_out and found is not None:
        rivalry = rivalry.lerp(rivalry.new_tensor(found), held_out.counts.sum() / counts.sum())
    samples, unseen = [], unseen or held_out
    if (old := (counts - unseen.counts if unseen else counts).clamp_min(0) * (share > 0)).any():
        leverages = leverages.repeat(SIMULATED // QUANTILES)
        if model:
            logits, _, weights = _simulated(model, old, float(rivalry))
        else:
            logits, weights = leverages.new_zeros(SIMULATED, 0), old.expand(SIMULATED) / SIMULATED
        samples.append(Evidence(logits, leverages, weights))
    if unseen and len(unseen.targets):
        real, fitted = familiarity.leverage(unseen.hidden)[:, 0], unseen.folds == FIT
        # The fitted images shaped the summary, which lowers their own leverage.
        real = torch.where(fitted, real / real[fitted].mean().clamp_min(1e-12), real)
        logits = unseen.logits[:, 0] if model else real.new_zeros(len(real), 0)
        samples.append(Evidence(logits, real, _shares(unseen.targets, unseen.counts)))
    sample = Evidence(*map(torch.cat, zip(*samples, strict=True)))
    cases = int(counts.sum()) - sum(task.grouped_images for task in state.tasks)
    cases = cases if unseen else round(cases * held / int(counts.sum()))
    familiarity.sensitivity.fill_(1 / fit_threshold(sample, max(cases, 1)))
    leverages = _quantiles(sample.leverages, sample.weights, _levels(QUANTILES, counts.device))
    state.calibration = Calibration(leverages, rivalry, leads.cpu())


def training_profile(heads: AnalyticHeads, state: RunState) -> Profile | None:
    """From the ledger's totals and HᵀY, which holds each class's mean φ if the heads read φ."""
    if not heads.direct:
        return None
    sums, (features, projected) = state.statistics["conservative"], heads.projection.shape
    mass = sums["mass"].sum(0)
    means = (sums["cross"].sum(0)[:features] / mass).T * 2 / projected**0.5
    counts = (
        mass.round().int().tolist() if MULTI_LABEL in sums else image_counts(state.tasks).values()
    )
    classes = [*map(Cloud, counts, means.cpu().numpy())]
    if MULTI_LABEL in sums:  # the mean of all but a few images would give those few away
        pairs = zip(classes[::2], classes[1::2], strict=True)
        classes = [c for pair in pairs if min(c.images for c in pair) >= LEAST_HIDDEN for c in pair]
    tasks = [cloud for page in pages(state).values() if (cloud := page.cloud())]
    units = heads.centre.cpu().numpy(), heads.spread.cpu().numpy()
    return Profile.of(classes, tasks, *units, total_images(state.tasks))


def margins(logits: Tensor) -> Tensor:
    """[N, classes] → [N]: the lead of the top logit over the next. A lone class leads over 0."""
    first, second = functional.pad(logits, (0, int(logits.shape[1] < 2))).topk(2).values.T
    return first - second


def _simulated(model: LogitModel, counts: Tensor, rivalry: float) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, targets and weights that stand for so many images of each class."""
    places = torch.arange(len(counts), device=counts.device)
    targets = model.order[
        _quantiles(places, counts[model.order], _levels(SIMULATED, counts.device))
    ]
    return model.draw(targets, rivalry), targets, _shares(targets, counts)


def fit_threshold(sample: Evidence, real_images: int) -> float:
    """The score that FALSE_FLAGS of new images will exceed, judged from so many real ones."""
    # A new image is as likely to fall in any of the n + 1 gaps between n held-out ones.
    level = sample.weights.new_tensor([(1 - FALSE_FLAGS) * (real_images + 1) / real_images])
    scores = score(sample.logits if sample.logits.numel() else None, sample.leverages[:, None])[
        :, 0
    ]
    return max(float(_quantiles(scores, sample.weights, level.clamp_max(0.995))), LEVERAGE_WEIGHT)


def fit_temperature(logits: Tensor, targets: Tensor, weights: Tensor, real_images: int) -> float:
    """The one with the least cross-entropy. `real_images` are those behind these.

    The targets are softened as in Platt's scaling: a few images with no mistake among them are
    no ground for certainty.
    """
    doubt = 1 / (real_images + 2)
    aim = (1 - doubt) * logits.gather(1, targets[:, None])[:, 0] + doubt * logits.mean(1)
    low, high = TEMPERATURES
    for _ in range(20):  # the loss is convex in 1 / T, and this is the sign of its slope
        middle = math.sqrt(low * high)
        expected = (torch.softmax(logits / middle, 1) * logits).sum(1)
        low, high = (middle, high) if weights @ (expected - aim) > 0 else (low, middle)
    return middle


def _shares(targets: Tensor, counts: Tensor) -> Tensor:
    """How many of its class's images each row stands for."""
    return (counts[targets] / torch.bincount(targets, minlength=len(counts))[targets]).float()


def _levels(count: int, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) + 0.5) / count


def _quantiles(values: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    values, order = values.sort(stable=True)
    below = weights[order].double().cumsum(0)
    return values[torch.searchsorted(below, levels.double() * below[-1])]
