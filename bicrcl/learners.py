"""Algorithm 1: the conservative and the radical learner, task after task."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bicrcl.adaptation import CosineHead, Descent, Loss, drift_limit
from bicrcl.adapters import CONSERVATIVE, RADICAL, consolidate, forward_transfer
from bicrcl.analytic import AnalyticHeads, Statistics
from bicrcl.backbone import Backbone
from bicrcl.calibration import Calibration, Unseen
from bicrcl.compute import Compute
from bicrcl.config import Config
from bicrcl.datasets import ImageSet, Source
from bicrcl.encoder import Encoder, Trunk
from bicrcl.errors import Diverged
from bicrcl.features import Extractor
from bicrcl.fitting import Lot, fit_heads
from bicrcl.fusion import Fusion, gate_threshold
from bicrcl.journal import Journal
from bicrcl.loading import chunks
from bicrcl.metrics import Task, image_counts
from bicrcl.ranges import Ranges, observe, pool
from bicrcl.team import Team

# Features wait in memory until there are this many. A task's first lot, being a random sample,
# also sets the standardiser and the drift.
LOT = 1024
PROBE = 32  # images on which an adapter's drift is measured
OBSERVED = 8  # images of each class from which int8 takes its ranges


class Learners(nn.Module):
    def __init__(self, backbone: Backbone, config: Config, compute: Compute) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(config.seed)
        self.device = compute.device
        self.encoder = Encoder(backbone, config, generator)
        self.heads = AnalyticHeads(self.encoder.width, backbone.vit.embed_dim, config, generator)
        self.fusion = Fusion(config.temperature)
        self.calibration = Calibration()
        self.conservative_head = CosineHead(self.encoder.width)
        self.radical_head = CosineHead(self.encoder.width)
        self.to(compute.device).eval()
        self.extractor = Extractor(self.encoder, backbone.image_size, config.resize, compute)
        # A run stores what its open-ended settings came to.
        self.config = replace(
            config,
            backbone=backbone.name,
            depth=self.encoder.depth,
            image_size=backbone.image_size,
            resize=self.extractor.resize,
            projection=self.heads.projection.shape[1],
        )
        self.tasks: list[Task] = []
        # The conservative learner's sums, then the radical's if it keeps its own.
        self.statistics: list[Statistics] = []
        self.ranges: Ranges = {}
        self.team, self.journal = Team(), Journal()

    @property
    def classes(self) -> list[str]:
        return [name for task in self.tasks for name in task.new_classes]

    def distinct(self) -> list[int]:
        """The learners that need to run. While they are equal, one stands for both."""
        equal = self._adapters_equal() and torch.equal(*self.heads.weights)
        return [CONSERVATIVE] if equal else [CONSERVATIVE, RADICAL]

    def learn(self, images: ImageSet, classes: list[str]) -> None:
        """One task. New classes take their indices in the order of `classes`."""
        images, random = self.begin_task(images, classes)
        config, task, practice = self.config, self.tasks[-1], self.practice(images)
        conservative, radical = self.encoder.adapter(CONSERVATIVE), self.encoder.adapter(RADICAL)

        if len(self.tasks) == 1:
            task.losses = self.adapt(CONSERVATIVE, self.alignment_loss, practice, random)
            forward_transfer(conservative, radical)
            self.radical_head.load_state_dict(self.conservative_head.state_dict())
        else:
            if config.forward_transfer:
                forward_transfer(conservative, radical)
            task.losses = self.adapt(RADICAL, self.radical_loss, practice, random)
            consolidate(conservative, radical, config.ema_decay)
        self._update_analytic_heads(images)
        self.extractor.forget()

    def begin_task(
        self, images: ImageSet, classes: list[str]
    ) -> tuple[ImageSet, np.random.RandomState]:
        """Record a new task. Returns its images in random order, and its source of randomness.

        That depends on the seed and the task's number alone, so that a run continued later
        equals one made in a single call.
        """
        counts, known = Counter(images.labels), self.classes
        self.tasks.append(
            Task([c for c in classes if c not in known], {c: counts[c] for c in classes})
        )
        random = np.random.RandomState([self.config.seed, len(self.tasks)])
        return images.take(np.argsort(images.labels, kind="stable")).shuffled(random), random

    def practice(self, images: ImageSet) -> ImageSet:
        """The images that the adapter trains on. The analytic heads see them all."""
        limit = self.config.adapter_images
        return images if limit == "all" else images.evenly(limit)

    def record_ranges(self, images: ImageSet) -> None:
        """After a task, while its images are at hand. Only export reads the ranges."""
        sample = images.take(np.argsort(images.labels, kind="stable"))
        sample = sample.shuffled(np.random.RandomState(self.config.seed)).per_class(OBSERVED)
        extractor = self.extractor
        passes = list(chunks(sample.sources, extractor.compute.batch_size))
        pixels = map(torch.from_numpy, extractor.pixels(passes))
        with extractor.compute.autocast():
            seen = observe(self.encoder, pixels)
        share = len(self.tasks[-1].images) / sum(len(task.images) for task in self.tasks)
        self.ranges = pool(self.ranges, seen, share)

    def alignment_loss(self, trunk: Trunk, targets: Tensor) -> Tensor:
        """Eq. 1."""
        return cross_entropy(self.conservative_head(self.phi(trunk, CONSERVATIVE)), targets)

    def radical_loss(self, trunk: Trunk, targets: Tensor) -> Tensor:
        """Eq. 5: the sum of Eq. 3 and Eq. 4, which the authors' code turns round."""
        radical = self.phi(trunk, RADICAL)
        if self.config.cross_loss == "paper":
            crossed = self.radical_head(self.phi(trunk, CONSERVATIVE, gradient=False))
        else:
            crossed = self.conservative_head(radical)
        return cross_entropy(self.radical_head(radical), targets) + cross_entropy(crossed, targets)

    def phi(self, trunk: Trunk, learner: int, gradient: bool = True) -> Tensor:
        with torch.set_grad_enabled(gradient):
            return self.heads.standardise(self.extractor.branch(trunk, [learner])[:, 0])

    def adapt(
        self, learner: int, loss: Loss, images: ImageSet, random: np.random.RandomState
    ) -> list[float]:
        config = self.config
        epochs = config.first_epochs if learner == CONSERVATIVE else config.later_epochs
        if epochs == 0:
            return []
        if not config.augment:
            self.extractor.keep(images.sources)
        self.imprint(images, learner)
        head = self.conservative_head if learner == CONSERVATIVE else self.radical_head
        adapter = self.encoder.adapter(learner)
        parameters = [*adapter, *head.parameters()]

        def probe() -> Tensor:
            batches = self._features(images.sources[:PROBE], [learner], "measuring drift", False)
            return self.heads.standardise(torch.cat(list(batches)))

        with drift_limit(adapter, probe, config.max_drift):
            descent = Descent(loss, parameters, self.extractor, config, self.team, self.journal)
            return descent.run(images, self.classes, epochs, random)

    def imprint(self, images: ImageSet, learner: int) -> None:
        new = images.of(self.tasks[-1].new_classes)
        for _ in self._imprinting(self._lots(new, [learner], "imprinting")):
            pass

    def _update_analytic_heads(self, images: ImageSet) -> None:
        """Line 9, from one pass over the task's unaugmented images."""
        running = [CONSERVATIVE] if self._adapters_equal() else [CONSERVATIVE, RADICAL]
        # A task with no training has not imprinted yet, and a later task will need its rows.
        lots = self._imprinting(self._lots(images, running, "fitting heads"))
        counts = image_counts(self.tasks)
        fit = fit_heads(self.heads, self.statistics, lots, images, counts, self.config, self.team)
        self.statistics, self.tasks[-1].ridge = fit.statistics, fit.ridges
        # On images that a head was fitted to, the learners agree far more than they will in use.
        _, disagreement = self.fusion.fused(fit.unseen.logits)
        deviations = self.config.gate_deviations
        self.fusion.threshold.fill_(
            gate_threshold(disagreement, deviations) if len(disagreement) else 0
        )
        self.calibrate(fit.trial, fit.unseen)

    def calibrate(self, trial: Tensor, unseen: Unseen | None = None) -> None:
        counts = torch.tensor(list(image_counts(self.tasks).values()), device=self.device)
        sums, ridge = self.statistics[0], self.tasks[-1].ridge[0]
        self.calibration.fit(
            self.heads.familiarity, self.fusion, sums, trial, ridge, counts, unseen
        )

    def each_batch(
        self,
        name: str | None,
        sources: Sequence[Source],
        compute: Callable[[list[Source]], Iterator[Tensor]],
        row: Tensor,
    ) -> Iterator[Tensor]:
        """One pass, shared out among the team and, if it has a name, kept in the journal."""
        batches = list(chunks(sources, self.extractor.compute.batch_size))
        spread = partial(self.team.spread, compute=compute, row=row)
        if name is None:
            return spread(batches)
        return self.journal.resumable(name, batches, spread, self.device)

    def _features(
        self, sources: Sequence[Source], learners: list[int], description: str, kept: bool = True
    ) -> Iterator[Tensor]:
        compute = partial(self.extractor.features, learners=learners, description=description)
        row = torch.empty(len(learners), self.encoder.width, device=self.device)
        return self.each_batch(description.split()[0] if kept else None, sources, compute, row)

    def _lots(self, images: ImageSet, learners: list[int], description: str) -> Iterator[Lot]:
        batches = self._features(images.sources, learners, description)
        targets, start = torch.from_numpy(images.targets(self.classes)).to(self.device), 0
        for some in chunks(batches, LOT // self.extractor.compute.batch_size):
            features = torch.cat(some)
            if not features.isfinite().all():
                raise Diverged("the features hold NaN")
            if self.config.standardise and len(self.tasks) == 1 and start == 0:
                self.heads.fit_standardiser(features[:, 0])
            rows = slice(start, start := start + len(features))
            yield Lot(features, targets[rows], rows)

    def _imprinting(self, lots: Iterator[Lot]) -> Iterator[Lot]:
        """Pass the lots on, then give the cosine heads a row for each class that has none."""
        sums = torch.zeros(len(self.classes), self.encoder.width, device=self.device)
        for lot in lots:
            sums.index_add_(0, lot.targets, self.heads.standardise(lot.features[:, -1]))
            yield lot
        for head in (self.conservative_head, self.radical_head):
            head.imprint(sums[len(head.weight) :])

    def _adapters_equal(self) -> bool:
        return all(
            map(torch.equal, self.encoder.adapter(CONSERVATIVE), self.encoder.adapter(RADICAL))
        )
