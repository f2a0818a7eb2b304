"""A run in memory: it learns, predicts and saves."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bicrcl import runs
from bicrcl.accelerated import Accelerated
from bicrcl.backbone import load_backbone
from bicrcl.compute import Compute
from bicrcl.config import Config, continued_config
from bicrcl.course import Course, prepare
from bicrcl.datasets import Source
from bicrcl.errors import BicrclError, Diverged
from bicrcl.journal import Journal
from bicrcl.learners import Learners
from bicrcl.loading import chunks, pixel_batches
from bicrcl.metrics import confusion_matrix, record_scores, summarise
from bicrcl.predictor import Scorer, Scores
from bicrcl.progress import log, progress_bar
from bicrcl.storage import PathLike
from bicrcl.survey import describe
from bicrcl.tasks import LessonOptions


class Model(Scorer):
    """Made by `bicrcl.train` or `bicrcl.load`."""

    accelerated: Accelerated | None  # made on first use, and again after every task

    def __init__(self, config: Config, device: str = "auto", precision: str = "auto") -> None:
        self.compute = Compute.choose(device, precision, training=False)
        backbone = load_backbone(config.backbone, config.depth, config.image_size)
        self.backbone_sha256 = backbone.sha256
        self.image_size, self.batch_size = backbone.image_size, self.compute.batch_size
        training = Compute.choose(device, config.precision, training=True)
        self.learners = Learners(backbone, config, training)
        self.config = self.learners.config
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

    def learn_task(self, course: Course, classes: list[str], journal: Journal) -> None:
        learners, images = self.learners, course.train.of(classes)
        if self._packed_statistics:
            learners.statistics = runs.unpack(self._packed_statistics, learners.device)
            self._packed_statistics = {}
        log.info("Learning task %d on %s", len(learners.tasks) + 1, learners.extractor.compute)
        learners.journal = journal
        learners.learn(images, classes)
        learners.record_ranges(images)
        task = learners.tasks[-1]
        task.image_size, task.fingerprints = describe(images, classes)
        self._refresh()
        if seen := course.test.of(self.classes):
            row = torch.zeros((), dtype=torch.int64, device=learners.device)
            labels = learners.each_batch("scoring", seen.sources, self._labels, row)
            found = np.fromiter((label for batch in labels for label in batch.tolist()), np.int64)
            truth = seen.targets(self.classes)
            record_scores(learners.tasks, confusion_matrix(truth, found, len(self.classes)))
            log.info("Accuracy %.2f on %d test images", task.accuracy, task.test_images)

    def _labels(self, sources: list[Source]) -> Iterator[torch.Tensor]:
        with progress_bar("scoring", len(sources)) as bar:
            for pixels in pixel_batches(list(chunks(sources, self.batch_size)), self.image_size):
                probabilities = self.scores(pixels).probabilities
                if not np.isfinite(probabilities).all():
                    raise Diverged("the test images give NaN")
                bar.update(len(pixels))
                yield torch.from_numpy(probabilities.argmax(1)).to(self.compute.device)

    def save(self, out: PathLike) -> None:
        """Write a run, whole or not at all. `out` must be new or empty."""
        self._check_whole()
        packed = self._packed_statistics or runs.pack(self.learners.statistics)
        runs.write_run(Path(out), self.learners, packed, self.backbone_sha256)

    @torch.inference_mode()
    def scores(self, pixels: np.ndarray) -> Scores:
        self._check_whole()
        learners, device = self.learners, self.compute.device
        learner = torch.tensor([self._running], device=device)
        if self.compute.accelerate and self.accelerated is None:
            self.accelerated = Accelerated(learners.encoder, self._running, self.compute)
        if self.accelerated is not None:
            features = self.accelerated(torch.tensor(pixels))
        else:
            with self.compute.autocast():
                features = learners.encoder(torch.tensor(pixels, device=device), learner)
        logits = learners.heads(features, learner)
        probabilities, disagreement = learners.fusion(logits)
        radical_ran = torch.full((len(pixels),), len(self._running) > 1)
        results = logits, probabilities, disagreement[:, 0], radical_ran
        return Scores(*(result.cpu().numpy() for result in results))

    def on_cpu(self) -> "Model":
        """A model that predicts as this one does, on the CPU in fp32."""
        if self.compute == Compute(torch.device("cpu"), torch.float32):
            return self
        model = Model(self.config, "cpu")
        runs.restore(model.learners, self.learners.tasks, runs.learnt_tensors(self.learners))
        model._refresh()
        return model

    def _refresh(self) -> None:
        self.classes, self._running = self.learners.classes, self.learners.distinct()
        self._finished_tasks = len(self.learners.tasks)
        self.accelerated = None

    def _check_whole(self) -> None:
        if len(self.learners.tasks) != self._finished_tasks:
            raise BicrclError(
                "this model stopped part of the way through a task; load its run again"
            )
