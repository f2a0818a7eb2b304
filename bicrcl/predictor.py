"""What runs, bundles and servers have in common: from images to labels."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import tee
from typing import NamedTuple, TypedDict

import numpy as np

from bicrcl.assessment import Answers
from bicrcl.datasets import Source, at_frame
from bicrcl.errors import BicrclError
from bicrcl.images import ImageError, ImageLike
from bicrcl.loading import chunks, decode_ahead, pixel_batches
from bicrcl.metrics import Task
from bicrcl.npz import ArrayRow
from bicrcl.progress import progress_bar


class Scores(NamedTuple):
    logits: np.ndarray  # [N, learners, classes], the conservative learner first
    probabilities: np.ndarray  # [N, classes]
    disagreement: np.ndarray  # [N]
    radical_ran: np.ndarray  # [N]
    unfamiliarity: np.ndarray  # [N], or zeros from a model that has no threshold

    def answers(self) -> Answers:
        differ = self.logits[:, 0].argmax(1) != self.logits[:, -1].argmax(1)
        return Answers(
            self.probabilities, self.disagreement, self.radical_ran, differ, self.unfamiliarity
        )


class Prediction(TypedDict, total=False):
    """One line of `bicrcl-predict --json`: `path`, and either `error` or the rest."""

    path: str | None
    label: str
    confidence: float
    probabilities: dict[str, float]
    disagreement: float | None
    radical_ran: bool
    learners_differ: bool
    unfamiliar: bool | None
    unfamiliarity: float | None
    version: int  # only from a server, whose model can change between two images
    error: str


class Predictor(ABC):
    classes: list[str]
    tasks: list[Task]  # empty where the history is not known
    batch_size: int

    def predict(
        self,
        images: ImageLike | Iterable[ImageLike],
        batch_size: int | None = None,
        *,
        frame: int | None = None,
    ) -> list[Prediction]:
        """One result per path, file content, PIL image or array, in order.

        An unreadable image gets an `error` in its result and does not stop the rest. `frame` is
        the one to take from a path that holds several.
        """
        if isinstance(images, np.ndarray):
            images = list(images) if images.ndim == 4 else [images]
        elif isinstance(images, str | bytes) or not isinstance(images, Iterable):
            images = [images]
        return list(self.stream(images, batch_size, frame=frame))

    def stream(
        self,
        images: Iterable[ImageLike | ArrayRow],
        batch_size: int | None = None,
        *,
        frame: int | None = None,
    ) -> Iterator[Prediction]:
        """As `predict`, but holds only a few batches in memory."""
        batch_size = self.batch_size if batch_size is None else batch_size
        if batch_size < 1:
            raise BicrclError(f"the batch size must be at least 1, not {batch_size}")
        return self._stream((at_frame(image, frame) for image in images), batch_size)

    @abstractmethod
    def _stream(
        self, images: Iterable[ImageLike | ArrayRow], batch_size: int
    ) -> Iterator[Prediction]: ...


class Scorer(Predictor):
    """A predictor that computes in this process."""

    image_size: int
    resize: str

    @abstractmethod
    def scores(self, pixels: np.ndarray) -> Scores:
        """Score uint8 [N, size, size, 3]."""

    def score_all(self, sources: Sequence[Source], description: str) -> Iterator[Scores]:
        """A batch at a time. An unreadable image is an error."""
        with progress_bar(description, len(sources)) as bar:
            batches = list(chunks(sources, self.batch_size))
            for pixels in pixel_batches(batches, self.image_size, self.resize):
                yield self.scores(pixels)
                bar.update(len(pixels))

    def _stream(
        self, images: Iterable[ImageLike | ArrayRow], batch_size: int
    ) -> Iterator[Prediction]:
        named, sources = tee(images)
        decoded = decode_ahead(sources, self.image_size, 2 * batch_size, self.resize)
        for chunk in chunks(zip(named, decoded, strict=True), batch_size):
            good = [pixels for _, pixels in chunk if not isinstance(pixels, ImageError)]
            answers = self._answers(good)
            for image, pixels in chunk:
                path = path_of(image)
                if isinstance(pixels, ImageError):
                    yield {"path": path, "error": str(pixels)}
                else:
                    yield {"path": path, **next(answers)}

    def _answers(self, pixels: list[np.ndarray]) -> Iterator[Prediction]:
        scores = self.scores(np.stack(pixels))
        if not np.isfinite(scores.probabilities).all():
            raise BicrclError("the model gives NaN: its weights are damaged, or overflow in fp16")
        for row in zip(*scores.answers(), strict=True):
            yield answer(self.classes, *row)


def path_of(image: ImageLike | ArrayRow) -> str | None:
    return str(image) if isinstance(image, str | os.PathLike | ArrayRow) else None


def answer(
    classes: list[str],
    probabilities: np.ndarray,
    disagreement: float,
    radical_ran: bool,
    learners_differ: bool,
    unfamiliarity: float,
) -> Prediction:
    """From one row of `Answers`."""
    return {
        "label": classes[probabilities.argmax()],
        "confidence": float(probabilities.max()),
        "probabilities": dict(zip(classes, probabilities.tolist(), strict=True)),
        "disagreement": float(disagreement) if radical_ran else None,
        "radical_ran": bool(radical_ran),
        "learners_differ": bool(learners_differ),
        "unfamiliar": bool(unfamiliarity > 1) if unfamiliarity else None,
        "unfamiliarity": float(unfamiliarity) or None,
    }
