"""Algorithm 1: the conservative and the radical learner, task after task."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bicrcl.config import Config
from bicrcl.data.imageset import ImageSet
from bicrcl.data.targets import PRESENT, UNKNOWN, Targets
from bicrcl.errors import Diverged, listing
from bicrcl.history.lineage import name_task
from bicrcl.history.records import image_counts, total_images
from bicrcl.learning.calibration import calibrate
from bicrcl.learning.contradiction import find_contradictions
from bicrcl.learning.harm import without_harmful_views
from bicrcl.learning.int8_trial import measure_rounding
from bicrcl.learning.leave_one_out import record_curves, unseen_images
from bicrcl.learning.ledger import Page, with_learnt_rows
from bicrcl.learning.pruning import prune_encoder
from bicrcl.learning.ridge import CHUNK, fit_heads, lasting_learners, sums_from
from bicrcl.learning.rows import Rows, RowTable, plan_entries, round_rows
from bicrcl.learning.sgd import SgdTrainer, drift_limit
from bicrcl.learning.state import Context, RunState, Task, begin_task, within_budget
from bicrcl.learning.statistics import Statistics, packed
from bicrcl.nn.adapters import CONSERVATIVE, RADICAL, consolidate, forward_transfer
from bicrcl.nn.encoder import Trunk
from bicrcl.nn.network import Network
from bicrcl.nn.ranges import observing, pool
from bicrcl.utils.iterators import chunks
from bicrcl.utils.progress import log

PROBE = 32  # images on which an adapter's drift is measured
OBSERVED = 8  # images of each class from which int8 takes its ranges

# The mean over a batch, given its trunk and its targets.
TaskLoss = Callable[[Network, Context, Trunk, Tensor], Tensor]


def learn_task(
    network: Network,
    state: RunState,
    images: ImageSet,
    classes: list[str],
    context: Context,
    *,
    loss: TaskLoss | None = None,
    replayed: ImageSet | None = None,
    transfer: bool = True,
) -> None:
    """Algorithm 1, for one task. Studies change its `loss`, replay old images or skip a step."""
    config = context.config
    task = begin_task(state, images, classes, config.seed)
    subset = adapter_subset(task.images + replayed if replayed else task.images, config)
    conservative, radical = map(network.encoder.adapter, (CONSERVATIVE, RADICAL))

    if task.number == 1:
        prune_encoder(network.encoder, task.images, context)
    with preparing_int8(network, state, images, context):
        if task.number == 1:
            train_adapter(network, CONSERVATIVE, alignment_loss, subset, task, context)  # Eq. 1
            forward_transfer(conservative, radical)
            network.radical_head.load_state_dict(network.conservative_head.state_dict())
        else:
            if transfer:
                forward_transfer(conservative, radical)
            train_adapter(network, RADICAL, loss or radical_loss, subset, task, context)  # Eq. 3-5
            consolidate(conservative, radical, config.ema_decay)  # Eq. 2
        sums = update_analytic_heads(network, state, task, context)  # Eq. 6-8, and Eq. 10
    context.extractor.forget()
    state.statistics = packed(sums)  # last, since until then they share the stored sums' memory


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """With findings, it is binary for each one, and an unknown one counts for nothing."""
    if targets.ndim == 1:
        return functional.cross_entropy(logits, targets)
    present, known = (targets == PRESENT).to(logits), (targets != UNKNOWN).to(logits)
    losses = functional.binary_cross_entropy_with_logits(logits, present, known, reduction="none")
    return (losses.sum(1) / known.sum(1)).mean()


def alignment_loss(network: Network, context: Context, trunk: Trunk, targets: Tensor) -> Tensor:
    """Eq. 1."""
    features = phi(network, context, trunk, CONSERVATIVE)
    return cross_entropy(network.conservative_head(features), targets)


def radical_loss(network: Network, context: Context, trunk: Trunk, targets: Tensor) -> Tensor:
    """Eq. 5: the sum of Eq. 3 and Eq. 4."""
    radical = phi(network, context, trunk, RADICAL)
    crossed = network.radical_head(phi(network, context, trunk, CONSERVATIVE, gradient=False))
    return cross_entropy(network.radical_head(radical), targets) + cross_entropy(crossed, targets)


def phi(
    network: Network, context: Context, trunk: Trunk, learner: int, gradient: bool = True
) -> Tensor:
    """One learner's standardised features, [N, width]."""
    with torch.set_grad_enabled(gradient):
        return network.heads.standardise(context.extractor.branch(trunk, [learner])[:, 0])


def adapter_subset(images: ImageSet, config: Config) -> ImageSet:
    """The images that the adapter trains on. The analytic heads see them all."""
    return images if config.adapter_images == "all" else images.evenly(config.adapter_images)


def train_adapter(
    network: Network, learner: int, loss: TaskLoss, images: ImageSet, task: Task, context: Context
) -> None:
    """With its cosine head."""
    config = context.config
    epochs = config.first_epochs if learner == CONSERVATIVE else config.later_epochs
    if epochs == 0:
        return
    log.info(
        "Training the adapter in %d of %d blocks, on %d images; epochs: %d",
        len(network.encoder.adapters),
        network.encoder.depth,
        len(images),
        epochs,
    )
    if not config.augment:
        context.extractor.keep(images.samples)
    imprint(network, learner, images, task, context)
    adapter, head = network.encoder.adapter(learner), network.cosine_heads[learner]

    def probe() -> Tensor:
        batches = context.features(images.samples[:PROBE], [learner], "measuring drift", key=None)
        return network.heads.standardise(torch.cat(list(batches)))

    with drift_limit(adapter, probe, config.max_drift):
        trainer = SgdTrainer(
            partial(loss, network, context), [*adapter, *head.parameters()], context
        )
        task.record.losses = trainer.run(images, task.classes, epochs, task.random)


def imprint(network: Network, learner: int, images: ImageSet, task: Task, context: Context) -> None:
    """Give the cosine heads a row for each new class, from its mean feature."""
    if new := images.of(task.record.new_classes):
        batches = context.features(new.samples, [learner], "imprinting", key="imprinting")
        for _ in _imprinting(network, batches, Targets.of(new.labels, task.classes), task, context):
            pass


def _imprinting(
    network: Network, batches: Iterable[Tensor], targets: Targets, task: Task, context: Context
) -> Iterator[Tensor]:
    """Batches of φ, joined into chunks. After the last, the cosine heads have every class's row.

    A finding's row points from the images without it to those with it. In task 1 the first chunk,
    which is a random sample, sets the standardiser.
    """
    heads, start = network.heads, 0
    sums = heads.centre.new_zeros(len(task.classes), network.encoder.width)
    for features in map(torch.cat, chunks(batches, CHUNK // context.extractor.compute.batch_size)):
        if not features.isfinite().all():
            raise Diverged("the features hold NaN")
        if not start and task.number == 1 and context.config.standardise:
            heads.fit_standardiser(features[:, 0])
        own = targets.take(slice(start, start := start + len(features)))
        wanted = sums.new_tensor(own.wanted(len(sums)))
        rows, classes = wanted.nonzero().T
        sums.index_add_(
            0, classes, wanted[rows, classes, None] * heads.standardise(features[rows, -1])
        )
        yield features
    for head in network.cosine_heads:
        head.imprint(sums[len(head.weight) :])


def update_analytic_heads(
    network: Network, state: RunState, task: Task, context: Context
) -> dict[str, Statistics]:
    """From one pass over the task's images, and over other views of them. Returns the sums."""
    config, classes = context.config, len(task.classes)
    counts, total = image_counts(state.tasks), total_images(state.tasks)
    entries = plan_entries(task.images, counts, config, total)
    if task.again is not None:  # the ledger has the views of those images
        views = [
            own[:1] if again else own for own, again in zip(entries.views, task.again, strict=True)
        ]
        entries = entries._replace(targets=replace(entries.targets, again=task.again), views=views)
    table = rounded_features(network, task, Rows.of(entries), context)
    task.record.contradicted = find_contradictions(network, state, task, table)
    if found := [*map(str, task.record.contradicted)]:
        log.warning("check these labels, for an update with them is refused:%s", listing(found))
    stored = state.statistics.get("conservative")
    earlier = partial(sums_from, stored, table, classes, config.compact_sums)
    table, entries = without_harmful_views(table, task.images, entries, earlier, config)
    table, entries = with_learnt_rows(state, task.images, table, entries)
    apart = context.branches and config.merge_megabytes > 0
    fit = fit_heads(table, state, config, context.distributed, apart)
    network.fusion.regroup(torch.eye(classes - len(task.record.new_classes), classes))
    network.heads.weights, task.record.ridge = fit.weights, fit.ridges
    # On images that a head was fitted to, the learners agree far more than they will in use.
    network.fusion.set_gate(fit.held_out.logits, config.gate_deviations)
    unseen = unseen_images(table, task, fit, config)
    calibrate(network, state, fit.conservative, fit.trial, fit.held_out, unseen)
    record_curves(table, task, entries, fit.earlier if stored else None, fit, config)
    name_task(state.tasks, fit.conservative.cross.cpu().numpy().tobytes())
    if all(task.images.keys):  # a study's images may not have been scanned
        rounded = table.rounded[:, : lasting_learners(config)]
        page = Page.of(task.images.keys, entries, rounded)
        state.ledger = {**state.ledger, task.record.id: page._asdict()}
    added = {f"{task.record.id}/{name}": packed for name, packed in fit.added.items()}
    state.increments = within_budget({**state.increments, **added}, config)
    return fit.kept


def rounded_features(network: Network, task: Task, rows: Rows, context: Context) -> RowTable:
    """The one pass. It imprints too, for a task with no training has not done so yet."""
    heads, running, parts = network.heads, network.distinct_adapters(), list[Tensor]()
    batches = context.features(rows.samples(task.images), running, "fitting heads", key="fitting")
    for features in _imprinting(network, batches, rows.targets, task, context):
        if not parts and context.config.radical_statistics == "transferred":
            # The radical head inherits the conservative sums, so its features must fit them.
            heads.drift = (features[:, -1] - features[:, 0]).mean(0)
        drift = features.new_tensor(running)[:, None] * heads.drift
        parts.append(round_rows(heads.standardise(features - drift)))
    return RowTable(heads, rows, torch.cat(parts))


@contextmanager
def preparing_int8(
    network: Network, state: RunState, images: ImageSet, context: Context
) -> Iterator[None]:
    """Record the trunk's ranges before the task is learnt, and the others after. Then try int8."""
    extractor, random = context.extractor, np.random.RandomState(context.config.seed)
    sample = images.reshuffled(random).per_class(OBSERVED).samples
    with observing(extractor.encoder) as before:
        if not context.config.augment:
            extractor.keep(sample)
    yield
    if not context.for_export:
        return
    with observing(extractor.encoder) as after:
        for trunk in extractor.trunks(list(chunks(sample, extractor.compute.batch_size))):
            extractor.branch(trunk, [CONSERVATIVE])
    share = len(state.tasks[-1].images) / sum(len(task.images) for task in state.tasks)
    state.ranges = pool(state.ranges, after | before, share)
    # Other images than gave the ranges, so that what those cut off is measured too.
    noise = measure_rounding(network, state, images.reshuffled(random), context)
    state.rounding = state.rounding.pooled(noise, share)
