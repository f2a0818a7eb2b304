"""What learning works on beside the network: a run's state, one task, and the context."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bicrcl.config import Config
from bicrcl.data.imageset import ImageSet
from bicrcl.data.sample import Sample
from bicrcl.history.holdings import Holdings
from bicrcl.history.records import TaskRecord, image_counts
from bicrcl.learning.checkpoint import TaskCheckpoint
from bicrcl.learning.distributed import DistributedContext
from bicrcl.learning.features import FeatureExtractor
from bicrcl.learning.statistics import Packed
from bicrcl.nn.ranges import Ranges
from bicrcl.utils.iterators import chunks

QUANTILES = 128
MARGINS = 1024  # quantiles: only the least hundredth or so can change a label


class Calibration(NamedTuple):
    """What the sums cannot tell of the held-out images of earlier tasks."""

    leverages: Tensor = torch.ones(QUANTILES)  # quantiles of them all; the sums give the mean
    rivalry: Tensor = torch.tensor(0.5)  # of `LogitModel`, averaged over the tasks
    margins: Tensor = torch.zeros(MARGINS)  # the top logit's leads; 0 while they are unknown


@dataclass(frozen=True)
class RoundingNoise:
    """What int8 did to the images of the tasks, as means over them all."""

    # By layer: the variance that its rounding adds to the standardised φ, across a class's border.
    variances: dict[str, float] = field(default_factory=dict)
    slope: float = 0  # of a margin in that direction, with the newest heads

    def pooled(self, new: "RoundingNoise", share: float) -> "RoundingNoise":
        """`share` is the weight of `new`. If only one of the two was measured, it stands alone."""
        variances = {
            name: share * value + (1 - share) * self.variances.get(name, value)
            for name, value in new.variances.items()
        }
        return RoundingNoise(variances or self.variances, new.slope or self.slope)


@dataclass
class RunState:
    """All that a run remembers but the network's weights. Only `tasks` is changed in place."""

    tasks: list[TaskRecord] = field(default_factory=list)
    # By learner. The radical one is there only if it keeps sums of its own.
    statistics: Mapping[str, Packed] = field(default_factory=dict)
    calibration: Calibration = field(default_factory=Calibration)
    ranges: Ranges = field(default_factory=dict)
    rounding: RoundingNoise = field(default_factory=RoundingNoise)
    ledger: Mapping[str, Packed] = field(default_factory=dict)  # a `Page`, by its task's id
    # What single tasks added to the sums, by "task's id/learner", for a merge.
    increments: Mapping[str, Packed] = field(default_factory=dict)

    @property
    def classes(self) -> list[str]:
        return list(image_counts(self.tasks))

    @property
    def holdings(self) -> Holdings:
        return Holdings(self.tasks, self.ledger)

    def copy(self) -> "RunState":
        return replace(self, tasks=copy.deepcopy(self.tasks))

    def until(self, tasks: int) -> "RunState":
        """Its history and its ledger as they were with so many tasks."""
        return RunState(self.tasks[:tasks], ledger=self.ledger)


class Task(NamedTuple):
    """The one that is being learnt."""

    number: int
    images: ImageSet  # in random order
    classes: list[str]  # all so far
    record: TaskRecord
    random: np.random.RandomState
    again: np.ndarray | None = None  # `Targets.again`


def begin_task(state: RunState, images: ImageSet, classes: list[str], seed: int) -> Task:
    """Add its record to the state. New classes take their indices in the order of `classes`.

    Its randomness depends on the seed and the task's number alone, so that a run continued later
    equals one made in a single call.
    """
    counts, known = images.counts, state.classes
    record = TaskRecord([c for c in classes if c not in known], {c: counts[c] for c in classes})
    random = np.random.RandomState([seed, len(state.tasks) + 1])
    first = images = images.reshuffled(random)
    again = None
    if images.multi_label:
        again = np.array([*map(bool, map(state.holdings.places, images.samples))])
        record.negatives = dict(
            Counter(x for label in images.findings for x in sorted(label.absent))
        )
        record.added_images = len(first := images.take(np.flatnonzero(~again)))
    if first.groups is not None:
        record.grouped_images = len(first) - len(set(first.groups))
    state.tasks.append(record)
    return Task(len(state.tasks), images, state.classes, record, random, again)


@dataclass(frozen=True)
class Context:
    """How a task is learnt: its settings, where it computes, and what it saves on the way."""

    config: Config
    extractor: FeatureExtractor
    distributed: DistributedContext = field(default_factory=DistributedContext)
    checkpoint: TaskCheckpoint = field(default_factory=TaskCheckpoint)
    branches: bool = False  # whether the task goes on from a run that other sites may have too
    for_export: bool = True  # whether to measure int8. A study's models are never exported

    def each_batch(
        self,
        key: str | None,
        samples: Sequence[Sample],
        compute: Callable[[list[Sample]], Iterator[Tensor]],
        row: Tensor,
    ) -> Iterator[Tensor]:
        """One pass, shared among the processes and, if it has a key, kept in the checkpoint."""
        batches = list(chunks(samples, self.extractor.compute.batch_size))
        gathered = partial(self.distributed.map, compute=compute, row=row)
        if key is None:
            return gathered(batches)
        return self.checkpoint.resumable(key, batches, gathered, row.device)

    def features(
        self, samples: Sequence[Sample], learners: list[int], description: str, key: str | None
    ) -> Iterator[Tensor]:
        """φ [batch, learners, width] of the unaugmented images, in order."""
        extractor = self.extractor
        compute = partial(extractor.features, learners=learners, description=description)
        row = torch.empty(len(learners), extractor.encoder.width, device=extractor.compute.device)
        return self.each_batch(key, samples, compute, row)


def within_budget(increments: dict[str, Packed], config: Config) -> dict[str, Packed]:
    """The last task's, and as many of those before it as there is room for."""
    kept: dict[str, Packed] = {}
    room = 1e6 * config.merge_megabytes
    for task in sorted({name.partition("/")[0] for name in increments}, reverse=True):
        own = {name: packed for name, packed in increments.items() if name.startswith(task)}
        if (room := room - sum(map(_size, own.values()))) < 0:
            break
        kept |= own
    return kept


def _size(packed: Packed) -> int:
    """Sums that are still in their file know it, and need not be read."""
    return getattr(packed, "nbytes", 0) or sum(tensor.nbytes for tensor in packed.values())
