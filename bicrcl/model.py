"""A run in memory: it learns, predicts and saves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bicrcl import runs
from bicrcl.accelerated import Accelerated
from bicrcl.backbone import load_backbone
from bicrcl.compute import Compute
from bicrcl.config import Config, continued_config
from bicrcl.datasets import ImageSet
from bicrcl.errors import BicrclError
from bicrcl.evaluation import evaluate, known_images
from bicrcl.learners import Learners
from bicrcl.loading import check_readable
from bicrcl.metrics import record_scores, summarise
from bicrcl.predictor import Scorer, Scores
from bicrcl.progress import log
from bicrcl.storage import PathLike
from bicrcl.tasks import Lesson, read_lesson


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

    def learn(
        self,
        data: PathLike,
        *,
        tasks: int | None = None,
        task_sizes: Sequence[int] | None = None,
        class_order: Sequence[str] | None = None,
        images: PathLike | None = None,
        test: PathLike | None = None,
    ) -> "Model":
        """Learn new classes, more images of known ones, or both. No old image is needed."""
        seed = self.config.seed
        self.learn_lesson(read_lesson(data, seed, tasks, task_sizes, class_order, images, test))
        return self

    def learn_lesson(self, lesson: Lesson) -> None:
        self._check_whole()
        log.info("Known classes: %s", ", ".join(self.classes) or "none")
        for number, classes in enumerate(lesson.tasks, len(self.learners.tasks) + 1):
            new = ", ".join(name for name in classes if name not in self.classes) or "none"
            known = ", ".join(name for name in classes if name in self.classes) or "none"
            count = len(lesson.train.of(classes))
            log.info("Task %d, %d images. New: %s. Known: %s.", number, count, new, known)
        test = self._test_images(lesson)
        check_readable([*lesson.train.sources, *test.sources])
        if self._packed_statistics:
            self.learners.statistics = runs.unpack(self._packed_statistics, self.learners.device)
            self._packed_statistics = {}
        for classes in lesson.tasks:
            number = len(self.learners.tasks) + 1
            log.info("Learning task %d on %s", number, self.learners.extractor.compute)
            self.learners.learn(lesson.train.of(classes), classes)
            self.learners.record_ranges(lesson.train.of(classes))
            self._refresh()
            if seen := test.of(self.classes):
                result = evaluate(self, seen, lesson.test_name)
                record_scores(self.learners.tasks, np.array(result["confusion"]))
                log.info("Accuracy %.2f on %d test images", result["accuracy"], result["images"])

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

    def _test_images(self, lesson: Lesson) -> ImageSet:
        if lesson.test is None:
            return ImageSet([], [])
        classes = list(dict.fromkeys([*self.classes, *lesson.train.classes]))
        test = known_images(lesson.test, classes, lesson.test_name)
        if lacking := ", ".join(name for name in classes if name not in test.classes):
            log.warning("%s: no test image, and so no score, for %s", lesson.test_name, lacking)
        return test
