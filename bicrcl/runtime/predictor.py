"""What runs, bundles and servers have in common: the verbs that lead from images to answers.

A call's images are found in `pictures.py`, its rule in `options.py`, and what it writes in
`side_files.py`. Each kind of model has only to give `_batches`, or else `scores`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, tee
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.data.loading import Decoded, decode_ahead, pixel_batches
from bicrcl.data.options import Data, Frames, TableOptions
from bicrcl.data.sample import Sample, path_of
from bicrcl.decisions.answers import Batch, Prediction
from bicrcl.decisions.drift import Profile, Sums, summary
from bicrcl.decisions.groups import group_predictions, members
from bicrcl.decisions.heat_maps import heat_map
from bicrcl.decisions.scores import Scores
from bicrcl.decisions.screening import Screening
from bicrcl.errors import BicrclError, suggestion
from bicrcl.history.records import TaskRecord, prevalences
from bicrcl.images import Decoding, ImageError
from bicrcl.runtime.options import PredictionOptions, ReportOptions, Rule
from bicrcl.runtime.pictures import Groups, Pictures
from bicrcl.runtime.side_files import explaining, gathering
from bicrcl.utils.formatting import for_terminal
from bicrcl.utils.iterators import chunks
from bicrcl.utils.names import composed
from bicrcl.utils.progress import log, progress_bar
from bicrcl.utils.validation import BatchSize, PathLike, Text, checked


class Predictor(ABC):
    """An image is a path, a file's content, a PIL image, an array or a tensor.

    A folder stands for the images in it, and a table or a DataFrame for those of its rows.
    `options` are the fields of `PredictionOptions`, and `table` those of `TableOptions`.
    """

    classes: list[str]
    tasks: list[TaskRecord]  # empty where the history is not known
    batch_size: int
    image_size: int
    decoding: Decoding
    tile_microns: float | None  # the side of its images, if its run states that
    thresholds: list[float] | None = None  # of each finding; None for single labels
    screening: Screening | None = None
    backbone: str | None = None
    checksum: str | None = None  # of the manifest of its run or version
    number: int | None = None  # its version, in a bundle
    location: str | None = None  # the path or address that it was loaded from

    @property
    def multi_label(self) -> bool:
        return self.thresholds is not None

    @property
    def profile(self) -> Profile | None:
        return None

    @property
    def identity(self) -> str | None:
        """Its checksum, which a server may state although it has no files to show."""
        return self.checksum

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
    def predict(self, data: Any, batch_size: Any = None, **options: Any) -> list[Prediction]:
        """One answer for each image, in order. An unreadable one gets an `error`."""
        return list(self.stream(data, batch_size, **options))

    @checked
    def stream(self, data: Any, batch_size: Any = None, **options: Any) -> Iterator[Prediction]:
        """As `predict`, but holds only a few batches in memory."""
        asked = PredictionOptions(batch_size=batch_size, **options)
        pictures = Pictures(data, asked.frame, bool(asked.pass_over), **asked.given(TableOptions))
        # A wrong call is refused now, and not when the first batch is asked for.
        batches = self._batches_as_asked(iter(pictures), asked, asked.rule(self._no_answers()))
        return chain.from_iterable(batch.predictions() for batch in batches)

    @checked
    def predict_groups(
        self, data: Any, groups: Groups, aggregate: Text | None = None, **options: Any
    ) -> list[dict[str, Any]]:
        """One answer for each patient or slide, as `bicrcl-predict --group-by` prints.

        `groups` has each image's group, or is a column, a DICOM keyword, or a pattern in its path.
        """
        asked = ReportOptions(**options)
        rule = asked.rule(self._no_answers(), aggregate, grouped=True)
        pictures, names = Pictures(data, asked.frame, True, **asked.given(TableOptions)).grouped(
            groups, self.classes
        )
        if asked.dicom_sr is not None:
            from bicrcl.runtime.dicom_sr import Reports  # it needs an extra

            reports = Reports(asked, rule, pictures, names, self.identity)
        batch = rule.blank.joined(_reporting_errors(self._batches_as_asked(pictures, asked, rule)))
        answers = list(group_predictions(batch, names, rule.pooling, rule.positive))
        return answers if asked.dicom_sr is None else reports.write(batch, answers)

    @checked
    def summarise(self, data: Any, **options: Any) -> dict[str, Any]:
        """How these images compare with the training images, as `--summary` prints."""
        asked = PredictionOptions(**options)
        pictures = Pictures(data, asked.frame, True, **asked.given(TableOptions))
        return self._summary(pictures, asked) | {"passed_over": pictures.passed_over}

    @checked
    def summarise_groups(self, data: Any, groups: Groups, **options: Any) -> list[dict[str, Any]]:
        """A summary for each site. `groups` are as for `predict_groups`."""
        asked = PredictionOptions(**options)
        # With no classes to look for, a site may be the folder that all the images share.
        pictures, names = Pictures(data, asked.frame, True, **asked.given(TableOptions)).grouped(
            groups, []
        )
        return [
            {"group": name} | self._summary([pictures[row] for row in rows], asked)
            for name, rows in members(names).items()
        ]

    @checked
    def explain(
        self, data: Any, target: Text | None = None, *, frame: Frames | None = None, **table: Any
    ) -> np.ndarray:
        """Heat maps [N, size, size]: above 0 where an image speaks for `target`, or its label.

        With no `target`, a model of findings gives a map for each: [N, findings, size, size].
        """
        target, pictures = self._known(target), Pictures(data, frame, **table)
        return np.array([self._heat_map(image, target) for image in pictures])

    @checked
    def predict_proba(
        self,
        data: Any,
        batch_size: BatchSize | None = None,
        *,
        frame: Frames | None = None,
        **table: Any,
    ) -> np.ndarray:
        """[N, classes], in the order of `classes`. An unreadable image is an error."""
        pictures = Pictures(data, frame, **table)
        found = [scores.probabilities for scores in self._all_scores(pictures, batch_size)]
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

    def summary_of(self, sums: Sums, model: Batch, passed_over: int) -> dict[str, Any]:
        return summary(sums, model, prevalences(self.tasks), self.profile, passed_over)

    @abstractmethod
    def _batches(self, images: Iterable[Any], size: int | None) -> Iterator[Batch]: ...

    def _note_comparison(self, old: "Predictor", result: dict[str, Any]) -> None:  # noqa: B027
        """A bundle keeps the gate's verdict. A run or a server has nowhere to."""

    def _known(self, target: str | None) -> str | None:
        if target is not None and (target := composed(target)) not in self.classes:
            raise BicrclError(f"--target: no class {target!r}; {suggestion(target, self.classes)}")
        return target

    def _heat_map(self, image: Any, target: str | None) -> np.ndarray:
        raise BicrclError("--explain needs a run or a bundle, not a server")

    def _no_answers(self) -> Batch:
        scores = Scores.empty(len(self.classes), self.thresholds)
        return Batch([], {}, scores, self.classes, self.number, self.screening)

    def _summary(self, pictures: Iterable[Any], asked: PredictionOptions) -> dict[str, Any]:
        rule, sums, profile = asked.rule(self._no_answers()), Sums(), self.profile
        batch = rule.blank
        for batch in _reporting_errors(self._batches_as_asked(pictures, asked, rule)):
            sums += Sums.of(batch, profile)
        return self.summary_of(sums, batch, 0)

    def _batches_as_asked(
        self, pictures: Iterable[Any], asked: PredictionOptions, rule: Rule
    ) -> Iterator[Batch]:
        changes: dict[str, Any] = {"by_frame": rule.blank.by_frame}
        if asked.sets_screening(self.multi_label):  # or else a server's new version brings its own
            changes["screening"] = rule.blank.screening
        batches = self._batches(pictures, asked.batch_size)
        batches = (replace(batch, **changes) for batch in batches)
        if asked.gather is not None:
            batches = gathering(batches, Path(asked.gather))
        if asked.explain is not None:
            folder, target = Path(asked.explain), self._known(asked.target)
            batches = explaining(batches, folder, self._heat_map, self.decoding, target)
        elif asked.target is not None:
            raise BicrclError("--target says what a heat map is for, so it needs --explain FOLDER")
        return batches

    def _all_scores(self, pictures: Pictures, batch_size: int | None) -> Iterator[Scores]:
        done = 0
        for batch in self._batches(pictures, batch_size):
            for row, cause in batch.errors.items():
                raise BicrclError(f"{path_of(batch.images[row]) or f'image {done + row}'}: {cause}")
            if batch.classes != self.classes:
                raise BicrclError("the server has changed its classes; load it again")
            done += len(batch.images)
            yield batch.scores


class LocalPredictor(Predictor):
    """A predictor that computes in this process."""

    thread_safe = False  # whether several threads may call `scores` at once

    @abstractmethod
    def scores(self, pixels: np.ndarray) -> Scores:
        """Score uint8 [N, size, size, 3]."""

    @checked
    def embed(
        self,
        data: Any,
        batch_size: BatchSize | None = None,
        *,
        frame: Frames | None = None,
        **table: Any,
    ) -> np.ndarray:
        """[N, features]: the conservative learner's φ. An unreadable image is an error."""
        pictures = Pictures(data, frame, **table)
        found = [scores.features for scores in self._all_scores(pictures, batch_size)]
        blank = np.zeros((1, self.image_size, self.image_size, 3), np.uint8)
        return np.concatenate(found or [self.scores(blank).features[:0]])

    def score_all(self, samples: Sequence[Sample], description: str) -> Iterator[Scores]:
        """A batch at a time. An unreadable image is an error."""
        with progress_bar(description, len(samples)) as bar:
            batches = list(chunks(samples, self.batch_size))
            for pixels in pixel_batches(batches, self.image_size, self.decoding):
                yield self.scores(pixels)
                bar.update(len(pixels))

    def answer(self, images: Sequence[Any], decoded: Sequence[Decoded]) -> Batch:
        """For images that have been decoded, each to its pixels or its error."""
        errors = {row: str(e) for row, e in enumerate(decoded) if isinstance(e, ImageError)}
        good = [pixels for pixels in decoded if not isinstance(pixels, ImageError)]
        scores = self.scores(np.stack(good)) if good else self._no_answers().scores
        if not np.isfinite(scores.probabilities).all():
            raise BicrclError("the model gives NaN: its weights are damaged, or overflow in fp16")
        return Batch(images, errors, scores, self.classes, self.number, self.screening)

    def _batches(self, images: Iterable[Any], size: int | None) -> Iterator[Batch]:
        size, (named, samples) = size or self.batch_size, tee(images)
        decoded = decode_ahead(samples, self.image_size, 2 * size, self.decoding)
        for batch, found in zip(chunks(named, size), chunks(decoded, size), strict=True):
            yield self.answer(batch, found)

    def _heat_map(self, image: Any, target: str | None) -> np.ndarray:
        (pixels,) = pixel_batches([[image]], self.image_size, self.decoding)
        label = None if target is None else self.classes.index(target)
        return heat_map(self.scores, pixels[0], self.batch_size, label)


def _reporting_errors(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Where no image gets an answer of its own, only the log can name an unreadable one."""
    for batch in batches:
        for row, cause in batch.errors.items():
            log.warning("%s: %s", for_terminal(batch.name(row) or "an image"), cause)
        yield batch
