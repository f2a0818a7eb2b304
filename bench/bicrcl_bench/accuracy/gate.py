"""The gate's two error rates: how often it refuses honest lessons, and how often wrong ones."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import bicrcl
from bicrcl.data.imageset import ImageSet
from bicrcl.data.scanning import read_whole
from bicrcl.data.targets import ABSENT, UNKNOWN, Findings
from bicrcl.decisions.answers import Batch
from bicrcl.decisions.scores import Scores
from bicrcl.errors import BicrclError
from bicrcl.evaluation.comparison import gate_for
from bicrcl.evaluation.scoring import Evaluation
from bicrcl.learning.algorithm import learn_task
from bicrcl.learning.features import FeatureExtractor
from bicrcl.learning.state import Context
from bicrcl.run.model import Model

LESSON, ONE_CLASS, FROM_A_SITE = 30, 25, 5  # images; the last is for each class
FINDINGS_LESSON = 100  # images, since few of them have any one finding
INCOMING = 150  # images, among which the most doubtful are picked; and the most of a class to draw
Draw = Callable[[], ImageSet]


class Trial:
    """A model learns up to `learnt` images of each class. Lessons are drawn from the rest."""

    def __init__(
        self, images: ImageSet, reference: int, learnt: int, seed: int, settings: dict[str, Any]
    ) -> None:
        self.random = np.random.RandomState(seed)
        known = self._split(images, reference, learnt)
        self.model, self.learnt = (
            bicrcl.train(known, multi_label=known.multi_label, **settings),
            len(known),
        )
        self._trunks: dict[Any, Any] = {}
        self.before, self.drawn = (
            self._answers(self.model, x) for x in (self.reference, self.pool)
        )

    def _split(self, images: ImageSet, reference: int, learnt: int) -> ImageSet:
        """Each class's first images are the `reference` ones. Returns those to learn."""
        counts, ranks = Counter(images.labels), images.ranks() - reference
        ends = np.array([min((counts[label] - reference) // 2, learnt) for label in images.labels])
        parts = (
            ranks < 0,
            (ranks >= 0) & (ranks < ends),
            (ranks >= ends) & (ranks < ends + INCOMING),
        )
        self.reference, known, self.pool = (
            read_whole(images.take(np.flatnonzero(part))) for part in parts
        )
        self.common = [x for x in images.classes if self.pool.labels.count(x) >= ONE_CLASS]
        if len(self.common) < 2 or ends.min() < 1:
            raise BicrclError(
                f"DATA needs {reference + 2} images of each class, and two classes of "
                f"{reference + 2 * ONE_CLASS}; or lower --reference"
            )
        return known

    def kinds(self) -> dict[str, Draw]:
        return {
            "honest": lambda: self._any(self.pool, LESSON),
            "honest, the most doubtful images": self._doubtful,
            "honest, only the model's mistakes": self._mistakes,
            f"{ONE_CLASS} of one class, called another": self._one_class,
            "two classes swapped": self._swapped,
            "all labels wrong, at random": self._all_wrong,
            "two classes swapped, among as many right labels": self._half_swapped,
        }

    def from_a_site(self, images: ImageSet) -> Draw:
        return lambda: read_whole(images.shuffled(self.random).per_class(FROM_A_SITE))

    def refusals(self, draw: Draw, draws: int) -> dict[str, int]:
        """How many lessons are refused: in all, for their labels, and by the reference images."""
        counts = Counter(refused=0, by_labels=0, by_reference=0)
        for _ in range(draws):
            new = self._taught(draw())
            found = gate_for(self.model, new).compare(
                self.before, self._answers(new, self.reference)
            )
            counts["refused"] += not found["passed"]
            counts["by_labels"] += bool(found["contradicted"])
            counts["by_reference"] += len(found["problems"]) > len(found["contradicted"])
        return dict(counts)

    def _taught(self, lesson: ImageSet) -> Model:
        """As `Model.learn` does it, but for the trial of int8."""
        new = Model(self.model.run.copy(), self.model.compute)
        context = Context(new.config, new.extractor, for_export=False)
        learn_task(new.network, new.state, lesson, lesson.classes, context)
        return Model(new.run, new.compute)

    def _answers(self, model: Model, images: ImageSet) -> Evaluation:
        """No lesson changes the reference images' trunks, so those are computed once."""
        lasting = self._trunks if images is self.reference else None
        extractor = FeatureExtractor(model.network.encoder, model.decoding, model.compute, lasting)
        features = extractor.features(images.samples, model.running, "scoring")
        scores = Scores.join(map(model.scores_of, features))
        batch = Batch(images.samples, {}, scores, model.classes, None, None)
        return Evaluation(images, batch, images, scores)

    def _any(self, images: ImageSet, count: int) -> ImageSet:
        return images.take(self.random.permutation(len(images))[:count])

    def _doubtful(self) -> ImageSet:
        incoming = self.random.permutation(len(self.pool))[:INCOMING]
        confidence = self.drawn.scores.decisions.confidence[incoming]
        return self.pool.take(incoming[confidence.argsort()[:LESSON]])

    def _mistakes(self) -> ImageSet:
        wrong = np.flatnonzero(np.not_equal(self.drawn.predicted, self.pool.labels))
        return self._any(self.pool.take(wrong) or self.pool, LESSON)

    def _other(self, label: str) -> str:
        return str(self.random.choice([name for name in self.model.classes if name != label]))

    def _one_class(self) -> ImageSet:
        images = self._any(self.pool.of([label := self.random.choice(self.common)]), ONE_CLASS)
        return replace(images, labels=[self._other(label)] * len(images))

    def _swapped(self, count: int = LESSON) -> ImageSet:
        pair = self.random.choice(self.common, 2, replace=False).tolist()
        images = self.pool.of(pair).shuffled(self.random).per_class(count // 2)
        return replace(images, labels=[pair[label == pair[0]] for label in images.labels])

    def _half_swapped(self) -> ImageSet:
        wrong = self._swapped(LESSON // 2 + 1)
        others = self.pool.of({*self.model.classes} - {*wrong.labels})
        return wrong + self._any(others, len(wrong))

    def _all_wrong(self) -> ImageSet:
        images = self._any(self.pool, LESSON)
        return replace(images, labels=[*map(self._other, images.labels)])


class FindingsTrial(Trial):
    """`reference` and `learnt` are images for each finding, whatever they show."""

    def _split(self, images: ImageSet, reference: int, learnt: int) -> ImageSet:
        ends = np.cumsum([reference, learnt]) * len(images.classes)
        if len(images) < (needed := ends[-1] + FINDINGS_LESSON):
            raise BicrclError(f"DATA needs {needed} images; or lower --reference and --learnt")
        parts = np.split(np.arange(len(images)), ends)
        self.reference, known, self.pool = (read_whole(images.take(part)) for part in parts)
        return known

    def kinds(self) -> dict[str, Draw]:
        """Each changes a lesson's targets, whose columns are in a random order."""
        changes: dict[str, Callable[[np.ndarray], np.ndarray]] = {
            "honest": lambda y: y,
            "honest, labelled for two findings": lambda y: y[:, :2],
            "one finding, the wrong way round": lambda y: np.c_[
                np.where(y[:, 0] == UNKNOWN, UNKNOWN, y[:, 0] == ABSENT), y[:, 1:]
            ],
            "two findings swapped": lambda y: np.c_[y[:, 1::-1], y[:, 2:]],
            "the labels of other images": self.random.permutation,
        }
        return {name: partial(self._lesson, change) for name, change in changes.items()}

    def _lesson(self, change: Callable[[np.ndarray], np.ndarray]) -> ImageSet:
        images = self._any(self.pool, FINDINGS_LESSON)
        names = self.random.permutation(self.model.classes).tolist()
        return replace(
            images, labels=[Findings.of(y, names) for y in change(images.targets(names))]
        )
