"""What runs, bundles and servers have in common: from images to answers."""

import contextlib
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, tee
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from PIL import Image

from bicrcl.data.grouping import Grouping
from bicrcl.data.loading import Decoded, decode_ahead, image_of, pixel_batches
from bicrcl.data.objects import is_tensor
from bicrcl.data.options import Data, Frames
from bicrcl.data.sample import Sample, path_of
from bicrcl.decisions.answers import Batch, Prediction
from bicrcl.decisions.drift import Profile, Sums, summary
from bicrcl.decisions.groups import group_predictions
from bicrcl.decisions.heat_maps import heat_map, save_overlay
from bicrcl.decisions.scores import Scores
from bicrcl.decisions.screening import Aggregate, Screening, chosen_screening, positive_classes
from bicrcl.errors import BicrclError
from bicrcl.history.records import TaskRecord, image_counts
from bicrcl.images import ImageError, ImageLike, picture_of
from bicrcl.runtime.pictures import Pictures, expand_folder
from bicrcl.utils.formatting import for_terminal
from bicrcl.utils.iterators import chunks
from bicrcl.utils.progress import log, progress_bar
from bicrcl.utils.storage import copy_once, writable_folder
from bicrcl.utils.validation import (
    BatchSize,
    Flag,
    Names,
    Number,
    Options,
    PathLike,
    Text,
    checked,
    expected,
)

Groups = Annotated[str | Sequence[str | int], expected("a pattern, or a name for each image")]


class AnswerOptions(Options):
    """The flags of `bicrcl-predict` that every way of asking takes."""

    batch_size: BatchSize | None = None
    frame: Frames | None = None  # which to take from a path that holds several
    positive: Names | None = None
    threshold: Number | None = None  # in place of the model's own


class PredictionOptions(AnswerOptions):
    gather: PathLike | None = None  # a folder for copies of the unfamiliar images
    explain: PathLike | None = None  # a folder for heat maps
    pass_over: Flag = False  # objects with no picture get no answer even if they are named


class Rule(NamedTuple):
    """How one call decides."""

    positive: list[str]
    pooling: Aggregate
    blank: Batch  # it has no rows, but says what answers, and with which threshold


class Predictor(ABC):
    """An image is a path, a file's content, a PIL image, an array or a tensor.

    A folder stands for the images in it. `options` are the fields of `PredictionOptions`.
    """

    classes: list[str]
    tasks: list[TaskRecord]  # empty where the history is not known
    batch_size: int
    image_size: int
    tile_microns: float | None  # the side of its images, if its run states that
    screening: Screening | None = None
    backbone: str | None = None
    checksum: str | None = None  # of the manifest of its run or version
    number: int | None = None  # its version, in a bundle
    location: str | None = None  # the path or address that it was loaded from

    @property
    def profile(self) -> Profile | None:
        return None

    @property
    def holdings(self) -> Any:
        """Which images it has learnt. A server does not say."""
        return None

    @property
    def falls(self) -> Mapping[str, Any]:
        """What the gate has found it to have lost, in the versions that led to it."""
        return {}

    @property
    def wanted_sensitivity(self) -> float | None:
        """The one that its threshold was set for."""
        return None

    @checked
    def predict(self, images: Any, batch_size: Any = None, **options: Any) -> list[Prediction]:
        """One answer for each image, in order. An unreadable one gets an `error`."""
        return list(self.stream(images, batch_size, **options))

    @checked
    def stream(self, images: Any, batch_size: Any = None, **options: Any) -> Iterator[Prediction]:
        """As `predict`, but holds only a few batches in memory."""
        asked = PredictionOptions(batch_size=batch_size, **options)
        pictures = Pictures(asked.frame, bool(asked.pass_over)).of_all(_as_many(images))
        # A wrong call is refused now, and not when the first batch is asked for.
        batches = self._batches_as_asked(pictures, asked, self.decision_rule(asked))
        return chain.from_iterable(batch.predictions() for batch in batches)

    @checked
    def predict_groups(
        self, images: Any, groups: Groups, aggregate: Text | None = None, **options: Any
    ) -> list[dict[str, Any]]:
        """One answer for each patient or slide, as `bicrcl-predict --group-by` prints.

        `groups` has each image's group, or is a DICOM keyword, or a pattern to find in its path.
        """
        asked = PredictionOptions(**options)
        rule = self.decision_rule(asked, aggregate, grouped=True)
        pictures, names = _grouped(_as_many(images), groups, asked.frame, self.classes)
        batch = rule.blank.joined(_reporting_errors(self._batches_as_asked(pictures, asked, rule)))
        return list(group_predictions(batch, names, rule.pooling, rule.positive))

    @checked
    def summarise(self, images: Any, **options: Any) -> dict[str, Any]:
        """How these images compare with the training images, as `--summary` prints."""
        asked, sums, profile = PredictionOptions(**options), Sums(), self.profile
        rule, pictures = self.decision_rule(asked), Pictures(asked.frame, True)
        batches = self._batches_as_asked(pictures.of_all(_as_many(images)), asked, rule)
        batch = rule.blank
        for batch in _reporting_errors(batches):
            sums += Sums.of(batch, profile)
        return summary(sums, batch, image_counts(self.tasks), profile, pictures.passed_over)

    @checked
    def explain(self, images: Any, *, frame: Frames | None = None) -> np.ndarray:
        """Heat maps [N, size, size]: above 0 where an image speaks for its label."""
        return np.array([*map(self._heat_map, Pictures(frame).of_all(_as_many(images)))])

    @checked
    def predict_proba(
        self, images: Any, batch_size: BatchSize | None = None, *, frame: Frames | None = None
    ) -> np.ndarray:
        """[N, classes], in the order of `classes`. An unreadable image is an error."""
        found = [scores.probabilities for scores in self._all_scores(images, batch_size, frame)]
        return np.concatenate(found or [np.zeros((0, len(self.classes)))], dtype=np.float32)

    @checked
    def evaluate(self, data: Data, against: Any = None, **options: Any) -> dict[str, Any]:
        """What `bicrcl-eval --json` prints. The options are its flags, such as `positive`."""
        from bicrcl.evaluation.request import Request, examine  # predicting starts sooner without

        if not isinstance(against, Predictor | None):
            kind = type(against).__name__
            raise BicrclError(f"against must be a model from bicrcl.load, not {kind}")
        result = examine(self, against, data, Request(**options))
        if against is not None:
            self._note_comparison(against, result)
        return result

    @checked
    def map(
        self, slide: PathLike, out: PathLike | None = None, **options: Any
    ) -> list[dict[str, Any]]:
        """The place and the answer of each tile of tissue. `out` gets the files of `bicrcl-map`.

        The options are that command's flags, such as `mpp`.
        """
        from bicrcl.maps.mapping import tile_answers  # predicting starts sooner without

        return tile_answers(self, Path(slide), None if out is None else Path(out), options)

    def answer_all(self, images: Sequence[Any], batch_size: int | None) -> Batch:
        """As one batch, with a progress bar."""
        with progress_bar("scoring", len(images)) as bar:

            def counted(batch: Batch) -> Batch:
                bar.update(len(batch.images))
                return batch

            return self._no_answers().joined(map(counted, self._batches(images, batch_size)))

    @abstractmethod
    def _batches(self, images: Iterable[Any], size: int | None) -> Iterator[Batch]: ...

    def _note_comparison(self, old: "Predictor", result: dict[str, Any]) -> None:  # noqa: B027
        """A bundle keeps the gate's verdict. A run or a server has nowhere to."""

    def _heat_map(self, image: Any) -> np.ndarray:
        raise BicrclError("--explain needs a run or a bundle, not a server")

    def _no_answers(self) -> Batch:
        scores = Scores.empty(len(self.classes))
        return Batch([], {}, scores, self.classes, self.number, self.screening)

    def decision_rule(
        self, asked: AnswerOptions, aggregate: str | None = None, grouped: bool = False
    ) -> Rule:
        """The positive classes and the threshold. Groups may be ranked by those with none."""
        own = self.screening
        positive = own.positive if own else []
        if asked.positive is not None:
            positive = positive_classes(asked.positive, self.classes)
        screening = chosen_screening(own, positive, asked.threshold, aggregate)
        if positive and screening is None and (own or not grouped):
            raise BicrclError("--positive needs --threshold P; bicrcl-eval --sensitivity finds one")
        pooling = Aggregate.parse(aggregate or (screening and screening.aggregate) or None)
        blank = replace(self._no_answers(), screening=screening, by_frame=asked.frame == "all")
        return Rule(positive, pooling, blank)

    def _batches_as_asked(
        self, pictures: Iterable[Any], asked: PredictionOptions, rule: Rule
    ) -> Iterator[Batch]:
        gather, explain = (
            None if folder is None else writable_folder(Path(folder))
            for folder in (asked.gather, asked.explain)
        )
        count = gathered = 0
        for batch in self._batches(pictures, asked.batch_size):
            count += len(batch.images)
            if asked.threshold is not None:
                batch = replace(batch, screening=rule.blank.screening)
            if rule.blank.by_frame:
                batch = replace(batch, by_frame=True)
            if gather:
                gathered += _gather(batch, gather)
            yield self._explained(batch, explain) if explain else batch
        if gather:
            log.info(
                "%d of %d images are unfamiliar, and copies are in %s", gathered, count, gather
            )

    def _explained(self, batch: Batch, folder: Path) -> Batch:
        files = {}
        for row in np.flatnonzero(batch.readable).tolist():
            heat = self._heat_map(image := batch.images[row])
            stem = Path(path_of(image) or "image").stem
            if (frame := batch.frame(row)) is not None:
                stem += f"-frame{frame}"
            files[row] = str(save_overlay(picture_of(*image_of(image)), heat, folder, stem))
        return replace(batch, explanations=files)

    def _all_scores(
        self, images: Any, batch_size: int | None, frame: Frames | None
    ) -> Iterator[Scores]:
        done = 0
        for batch in self._batches(Pictures(frame).of_all(_as_many(images)), batch_size):
            for row, cause in batch.errors.items():
                raise BicrclError(f"{path_of(batch.images[row]) or f'image {done + row}'}: {cause}")
            if batch.classes != self.classes:
                raise BicrclError("the server has changed its classes; load it again")
            done += len(batch.images)
            yield batch.scores


class LocalPredictor(Predictor):
    """A predictor that computes in this process."""

    resize: str
    thread_safe = False  # whether several threads may call `scores` at once

    @abstractmethod
    def scores(self, pixels: np.ndarray) -> Scores:
        """Score uint8 [N, size, size, 3]."""

    @checked
    def embed(
        self, images: Any, batch_size: BatchSize | None = None, *, frame: Frames | None = None
    ) -> np.ndarray:
        """[N, features]: the conservative learner's φ. An unreadable image is an error."""
        found = [scores.features for scores in self._all_scores(images, batch_size, frame)]
        blank = np.zeros((1, self.image_size, self.image_size, 3), np.uint8)
        return np.concatenate(found or [self.scores(blank).features[:0]])

    def score_all(self, samples: Sequence[Sample], description: str) -> Iterator[Scores]:
        """A batch at a time. An unreadable image is an error."""
        with progress_bar(description, len(samples)) as bar:
            batches = list(chunks(samples, self.batch_size))
            for pixels in pixel_batches(batches, self.image_size, self.resize):
                yield self.scores(pixels)
                bar.update(len(pixels))

    def answer(self, images: Sequence[Any], decoded: Sequence[Decoded]) -> Batch:
        """For images that have been decoded, each to its pixels or its error."""
        errors = {row: str(e) for row, e in enumerate(decoded) if isinstance(e, ImageError)}
        good = [pixels for pixels in decoded if not isinstance(pixels, ImageError)]
        scores = self.scores(np.stack(good)) if good else Scores.empty(len(self.classes))
        if not np.isfinite(scores.probabilities).all():
            raise BicrclError("the model gives NaN: its weights are damaged, or overflow in fp16")
        return Batch(images, errors, scores, self.classes, self.number, self.screening)

    def _batches(self, images: Iterable[Any], size: int | None) -> Iterator[Batch]:
        size, (named, samples) = size or self.batch_size, tee(images)
        decoded = decode_ahead(samples, self.image_size, 2 * size, self.resize)
        for batch, found in zip(chunks(named, size), chunks(decoded, size), strict=True):
            yield self.answer(batch, found)

    def _heat_map(self, image: Any) -> np.ndarray:
        (pixels,) = pixel_batches([[image]], self.image_size, self.resize)
        return heat_map(self.scores, pixels[0], self.batch_size)


def _gather(batch: Batch, folder: Path) -> int:
    """Copy the unfamiliar images, for a person to label. Returns their number."""
    if len(batch.scores) and not batch.scores.unfamiliarity.any():
        raise BicrclError("the model has no threshold for unfamiliar images; it needs a new task")
    rows = np.flatnonzero(batch.readable)[batch.scores.unfamiliar]
    images = [batch.images[row] for row in rows]
    if not all(isinstance(image, Sample) and image.is_file for image in images):
        raise BicrclError("gather copies files, so give the images as paths")
    for path in dict.fromkeys(map(str, images)):  # a file's frames share it
        copy_once(Path(path), folder)
    return len(rows)


def _reporting_errors(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Where no image gets an answer of its own, only the log can name an unreadable one."""
    for batch in batches:
        for row, cause in batch.errors.items():
            log.warning("%s: %s", for_terminal(batch.name(row) or "an image"), cause)
        yield batch


def _grouped(
    images: Iterable[Any], groups: Groups, frame: Frames | None, classes: list[str]
) -> tuple[list[Any], list[str]]:
    """Every picture, and the name of its group."""
    pictures = Pictures(frame, True)
    files = [file for image in images for file in expand_folder(image)]
    if not isinstance(groups, str) and len(groups) != len(files):
        raise BicrclError(f"there are {len(files)} images, but {len(groups)} groups")
    found = {row: some for row, file in enumerate(files) if (some := pictures.of(file))}
    pictures.report()
    if not isinstance(groups, str):
        names = [str(groups[row]) for row in found]
    else:
        grouping = Grouping(groups)
        names = grouping.of_all([grouping.file_of(files[row]) for row in found], classes)
    each = [name for name, some in zip(names, found.values(), strict=True) for _ in some]
    return [*chain.from_iterable(found.values())], each


def _as_many(images: Any) -> Iterable[ImageLike | Sample]:
    if is_tensor(images):
        return images if images.ndim == 4 else [images]
    if isinstance(images, np.ndarray):
        if images.dtype.kind in "OU":  # of paths, or of images of several sizes
            return images.ravel().tolist()
        return images if images.ndim == 4 else [images]
    if isinstance(images, str | os.PathLike | bytes | Image.Image):
        return [images]
    # These can be iterated, but would give keys, lines, numbers, a table's columns or planes.
    if not isinstance(images, Mapping | io.IOBase | bytearray) and getattr(images, "ndim", 1) == 1:
        with contextlib.suppress(TypeError):
            return iter(images)
    raise BicrclError(
        "images must be a path, bytes, a PIL image, an array or a list of those, "
        f"not {type(images).__name__}"
    )
