"""A run in memory: it learns, predicts and saves."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bicrcl import runs
from bicrcl.accelerated import Accelerated
from bicrcl.assessment import FIGURES, Answers, assess
from bicrcl.backbone import load_backbone
from bicrcl.compute import Compute
from bicrcl.config import Config, continued_config
from bicrcl.course import Course, prepare
from bicrcl.datasets import ImageSet, Source
from bicrcl.errors import BicrclError, Diverged
from bicrcl.journal import Journal
from bicrcl.learners import Learners
from bicrcl.metrics import record_scores, summarise
from bicrcl.predictor import Scorer, Scores
from bicrcl.progress import log
from bicrcl.regrouping import regroup
from bicrcl.relabelling import Changes, Renames, plan_changes
from bicrcl.storage import PathLike
from bicrcl.survey import describe
from bicrcl.tasks import LessonOptions


class Model(Scorer):
    """Made by `bicrcl.train` or `bicrcl.load`."""

    accelerated: Accelerated | None  # made on first use, and again after every task

    def __init__(self, config: Config, device: str = "auto", precision: str = "auto") -> None:
        self.compute = Compute.choose(device, precision, training=False)
        backbone = load_backbone(config.backbone, config.depth, config.image_size)
        self.backbone_sha256, self.backbone_licence = backbone.sha256, backbone.licence
        self.image_size, self.batch_size = backbone.image_size, self.compute.batch_size
        training = Compute.choose(device, config.precision, training=True)
        self.learners = Learners(backbone, config, training)
        self.config, self.resize = self.learners.config, self.learners.extractor.resize
        self.accelerates = self.compute.accelerate
        self._packed_statistics: runs.Tensors = {}
        self._refresh()

    @classmethod
    def open(
        cls,
        run: PathLike,
        device: str = "auto",
        precision: str = "auto",
        *,
        config: Config | None = None,
        backbone: PathLike | None = None,
    ) -> "Model":
        config = config or continued_config(Path(run), None, {"backbone": backbone})
        model = cls(config, device, precision)
        model._packed_statistics = runs.read_run(Path(run), model.learners, model.backbone_sha256)
        model._refresh()
        return model

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`."""
        return summarise(self.learners.tasks)

    def learn(self, data: PathLike, **options: Any) -> "Model":
        """Learn new classes, more images of known ones, or both. No old image is needed.

        The options are those of `bicrcl-train` that are about the data, such as `tasks` or `test`.
        """
        self._check_whole()
        course = prepare(LessonOptions(**options).read(data, self.config.seed), self.learners.tasks)
        for classes in course.tasks:
            self.learn_task(course, classes, Journal())
        return self

    def relabel(
        self, rename: Renames | None = None, retire: Iterable[str] | str | None = None
    ) -> "Model":
        """Rename, merge or retire classes, with no image. `rename` maps old names to new ones."""
        self.apply(plan_changes(self.classes, rename, retire))
        return self

    def apply(self, changes: Changes) -> None:
        self._check_whole()
        if changes:
            self._unpack()
            self._finished_tasks = -1  # until it is whole again
            regroup(self.learners, changes)
            self._refresh()

    def learn_task(self, course: Course, classes: list[str], journal: Journal) -> None:
        learners, images = self.learners, course.train.of(classes)
        self._unpack()
        log.info("Learning task %d on %s", len(learners.tasks) + 1, learners.extractor.compute)
        learners.journal = journal
        learners.learn(images, classes)
        learners.record_ranges(images)
        task = learners.tasks[-1]
        task.image_size, task.fingerprints = describe(images, classes)
        self._refresh()
        for earlier in self.tasks:
            earlier.evaluation = None
        if seen := course.test.of(self.classes):
            task.evaluation = self._test(seen)
            record_scores(self.tasks, np.array(task.evaluation["confusion"]))
            log.info("Accuracy %.2f on %d test images", task.accuracy, task.test_images)

    def save(self, out: PathLike, report: bool = True) -> None:
        """Write a run, whole or not at all. `out` must be new or empty."""
        self._check_whole()
        packed = self._packed_statistics or runs.pack(self.learners.statistics)
        runs.write_run(Path(out), self.learners, packed, self.backbone_sha256, report)

    @torch.inference_mode()
    def scores(self, pixels: np.ndarray) -> Scores:
        self._check_whole()
        learners, device = self.learners, self.compute.device
        learner = torch.tensor([self._running], device=device)
        if self.accelerates and self.accelerated is None:
            self.accelerated = Accelerated(learners.encoder, self._running, self.compute)
        if self.accelerated is not None:
            features = self.accelerated(torch.tensor(pixels))
        else:
            with self.compute.autocast():
                features = learners.encoder(torch.tensor(pixels, device=device), learner)
        logits, unfamiliarity = learners.heads(features, learner)
        probabilities, disagreement = learners.fusion(logits)
        radical_ran = torch.full((len(pixels),), len(self._running) > 1)
        results = logits, probabilities, disagreement[:, 0], radical_ran, unfamiliarity[:, 0]
        return Scores(*(result.cpu().numpy() for result in results))

    def on_cpu(self) -> "Model":
        """A model that predicts as this one does, on the CPU in fp32."""
        if self.compute == Compute(torch.device("cpu"), torch.float32):
            return self
        model = Model(self.config, "cpu")
        runs.restore(model.learners, self.learners.tasks, runs.learnt_tensors(self.learners))
        model._refresh()
        return model

    def _test(self, images: ImageSet) -> dict[str, Any]:
        """The answers travel as rows of one tensor, for the journal and the other processes."""
        device, classes = self.compute.device, len(self.classes)

        def rows(sources: list[Source]) -> Iterator[torch.Tensor]:
            for scores in self.score_all(sources, "scoring"):
                if not np.isfinite(scores.probabilities).all():
                    raise Diverged("the test images give NaN")
                yield torch.from_numpy(np.column_stack(scores.answers())).to(device)

        row = torch.empty(classes + len(FIGURES), device=device)
        batches = self.learners.each_batch("testing", images.sources, rows, row)
        found = torch.cat(list(batches)).cpu().numpy()
        answers = Answers(found[:, :classes], *found[:, classes:].T)
        return assess(self.classes, images.targets(self.classes), answers)

    def _unpack(self) -> None:
        if self._packed_statistics:
            self.learners.statistics = runs.unpack(self._packed_statistics, self.learners.device)
            self._packed_statistics = {}

    def _refresh(self) -> None:
        self.tasks = self.learners.tasks
        self.classes, self._running = self.learners.classes, self.learners.distinct()
        self._finished_tasks = len(self.learners.tasks)
        self.accelerated = None

    def _check_whole(self) -> None:
        if len(self.learners.tasks) != self._finished_tasks:
            raise BicrclError(
                "this model stopped part of the way through a task; load its run again"
            )
