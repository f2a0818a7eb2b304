"""What runs, bundles and servers have in common: from images to labels."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, tee
from typing import NamedTuple, TypedDict

import numpy as np

from bicrcl.data.imageset import Source, at_frame
from bicrcl.data.loading import decode_ahead, pixel_batches
from bicrcl.data.npz import ArrayRow
from bicrcl.errors import BicrclError
from bicrcl.images import ImageError, ImageLike
from bicrcl.metrics.records import TaskRecord
from bicrcl.metrics.scores import Scores
from bicrcl.utils.iterators import chunks
from bicrcl.utils.progress import progress_bar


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


class Batch(NamedTuple):
    images: Sequence[ImageLike | ArrayRow]
    errors: dict[int, str]  # by row
    scores: Scores | None  # of the other rows, if there are any
    classes: list[str]
    version: int | None = None  # from a server, whose model can change between two batches


class Predictor(ABC):
    classes: list[str]
    tasks: list[TaskRecord]  # empty where the history is not known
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
        batches = self.batches((at_frame(image, frame) for image in images), batch_size)
        return chain.from_iterable(map(_predictions, batches))

    def batches(
        self, images: Iterable[ImageLike | ArrayRow], batch_size: int | None = None
    ) -> Iterator[Batch]:
        batch_size = self.batch_size if batch_size is None else batch_size
        if batch_size < 1:
            raise BicrclError(f"the batch size must be at least 1, not {batch_size}")
        return self._batches(images, batch_size)

    @abstractmethod
    def _batches(self, images: Iterable[ImageLike | ArrayRow], size: int) -> Iterator[Batch]: ...


class LocalPredictor(Predictor):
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

    def _batches(self, images: Iterable[ImageLike | ArrayRow], size: int) -> Iterator[Batch]:
        named, sources = tee(images)
        decoded = decode_ahead(sources, self.image_size, 2 * size, self.resize)
        for batch, found in zip(chunks(named, size), chunks(decoded, size), strict=True):
            errors = {row: str(e) for row, e in enumerate(found) if isinstance(e, ImageError)}
            good = [pixels for pixels in found if not isinstance(pixels, ImageError)]
            scores = self.scores(np.stack(good)) if good else None
            if scores and not np.isfinite(scores.probabilities).all():
                raise BicrclError(
                    "the model gives NaN: its weights are damaged, or overflow in fp16"
                )
            yield Batch(batch, errors, scores, self.classes)


def path_of(image: ImageLike | ArrayRow) -> str | None:
    return str(image) if isinstance(image, str | os.PathLike | ArrayRow) else None


def _predictions(batch: Batch) -> Iterator[Prediction]:
    rows = zip(*batch.scores[:-1], strict=True) if batch.scores else iter(())
    for row, image in enumerate(batch.images):
        if row in batch.errors:
            yield {"path": path_of(image), "error": batch.errors[row]}
            continue
        probabilities, disagreement, radical_ran, learners_differ, unfamiliarity = next(rows)
        result: Prediction = {
            "path": path_of(image),
            "label": batch.classes[probabilities.argmax()],
            "confidence": float(probabilities.max()),
            "probabilities": dict(zip(batch.classes, probabilities.tolist(), strict=True)),
            "disagreement": float(disagreement) if radical_ran else None,
            "radical_ran": bool(radical_ran),
            "learners_differ": bool(learners_differ),
            "unfamiliar": bool(unfamiliarity > 1) if unfamiliarity else None,
            "unfamiliarity": float(unfamiliarity) or None,
        }
        yield result if batch.version is None else {**result, "version": batch.version}
