"""A served bundle as a predictor. Files go to the server as they are on disk."""

import io
import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bicrcl.config import MAX_BATCH_SIZE
from bicrcl.data.loading import TILE_SIDE, image_of
from bicrcl.data.sample import Sample
from bicrcl.decisions.answers import Batch
from bicrcl.decisions.scores import FIGURES, Scores
from bicrcl.decisions.screening import Screening
from bicrcl.errors import BicrclError
from bicrcl.images import Decoding, ImageError, ImageLike, picture_of, read_file
from bicrcl.runtime.client import Client, Refused
from bicrcl.runtime.predictor import Predictor
from bicrcl.utils.iterators import chunks, map_ahead
from bicrcl.utils.validation import validated

GREY_PIXEL = b"P3 1 1 255 128 128 128\n"  # a whole PPM image
# A request goes to one decoder and one encoder, so many small ones spread best over a server.
MOST_REQUESTS, MOST_IMAGES = 16, 256  # in flight
MOST_BYTES = 16 * 2**20  # of a request that holds several files
PAUSES = (0.5, 1, 2, 4, 8)  # seconds before each new try at an overloaded server


def _thresholds_in(found: dict[str, np.ndarray]) -> list[float] | None:
    return found["thresholds"][0].tolist() if "thresholds" in found else None


class TritonPredictor(Predictor):
    """Made by `bicrcl.load`. Its classes, number and thresholds are the server's at the time."""

    def __init__(self, url: str) -> None:
        self.client, self.batch_size = Client(url), 4
        self.tasks = []
        try:
            found = self._infer([GREY_PIXEL])
        except Refused as error:
            if "unknown model" not in error.cause:
                raise
            raise BicrclError(
                f"{error}; name the model as {self.client.url}/v2/models/NAME"
            ) from error
        self.classes, self.number, self.screening = self._model_in(found)
        self.thresholds = _thresholds_in(found)

    @cached_property
    def image_size(self) -> int:  # type: ignore[override]
        try:
            (pixels,) = self.client.call(f"models/{self.client.model}_pixels")["inputs"]
        except Refused:  # as below
            return TILE_SIDE
        return int(pixels["shape"][1])

    @property
    def tile_microns(self) -> float | None:  # type: ignore[override]
        stated = (self._parameters or {}).get("tile_microns")
        return stated and float(stated["string_value"])

    @property
    def identity(self) -> str | None:
        return (self._parameters or {}).get("checksum", {}).get("string_value")

    @cached_property
    def decoding(self) -> Decoding:  # type: ignore[override]
        """The server's. One that states none decodes each file as it is stored."""
        stated = (self._parameters or {}).get("decoding", {"string_value": "{}"})
        return validated(Decoding, json.loads(stated["string_value"]))

    @cached_property
    def _parameters(self) -> dict[str, Any] | None:
        try:
            config = self.client.call(f"models/{self.client.model}/config")
        except Refused:  # a gateway may pass on nothing but requests to infer
            return None
        return dict(config.get("parameters", {}))

    def _model_in(self, found: dict[str, np.ndarray]) -> tuple[list[str], int, Screening | None]:
        """The classes, the number and the threshold of the version that gave these outputs."""
        screening = None
        if "screening" in found:
            screening = validated(Screening, json.loads(found["screening"][0, 0]))
        elif "refer" in found:
            raise BicrclError(
                f"{self.client.url}: its version would clear images that it cannot judge; start "
                "it again with this release's bicrcl-serve, or after `bicrcl-release BUNDLE mend`"
            )
        names = found["finding_names" if "findings" in found else "classes"]
        return names[0].tolist(), int(found["version"][0, 0]), screening

    def _batches(self, images: Iterable[Any], size: int | None) -> Iterator[Batch]:
        size = min(size or self.batch_size, MAX_BATCH_SIZE)
        requests = min(MOST_REQUESTS, MOST_IMAGES // size)
        for batches in map_ahead(self._answer, chunks(images, size), requests, requests):
            yield from batches

    def _answer(self, images: list[ImageLike | Sample]) -> list[Batch]:
        return self._in_parts(images, [*map(self._file, images)])

    def _file(self, image: ImageLike | Sample) -> bytes | str:
        """Or why it cannot be read. The server cannot be told a frame, so that is picked here."""
        side = self.image_size if isinstance(image, Sample) and image.slide else TILE_SIDE
        try:
            content, frame = image_of(image, side, self.decoding)
            if isinstance(content, str | os.PathLike | bytes) and frame is None:
                return read_file(content)
            picture = picture_of(content, frame, decoding=self.decoding)
        except ImageError as error:
            return str(error)
        if self._parameters is None and picture.info.get("ct_window"):
            return "a frame of CT needs the model's window, but the server keeps its config back"
        picture.save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()

    def _in_parts(self, images: list[Any], files: list[bytes | str]) -> list[Batch]:
        """Halved until the server, or a proxy before it, takes each request."""
        if len(files) == 1 or sum(map(len, files)) <= MOST_BYTES:
            try:
                return [self._batch(images, files)]
            except Refused as error:
                if not error.too_large:
                    raise
                if len(files) == 1:
                    return [self._batch(images, [error.cause])]
        halves = slice(len(files) // 2), slice(len(files) // 2, None)
        return [batch for half in halves for batch in self._in_parts(images[half], files[half])]

    def _batch(self, images: list[Any], read: list[bytes | str]) -> Batch:
        """Without a threshold a bad image fails its request, and the others are sent again."""
        files = {row: file for row, file in enumerate(read) if isinstance(file, bytes)}
        errors = {row: cause for row, cause in enumerate(read) if isinstance(cause, str)}
        while rows := [row for row in files if row not in errors]:
            try:
                found = self._infer([files[row] for row in rows])
            except Refused as error:
                bad = re.search(r"\bimage (\d+): (.*)", error.cause)
                if not bad or int(bad[1]) >= len(rows):
                    raise
                errors[rows[int(bad[1])]] = bad[2]
                continue
            absent = np.zeros((len(rows), 1))  # not every version gives them all
            figures = {name: found.get(name, absent)[:, 0] for name in FIGURES}
            probabilities = found["probabilities"].astype(np.float32)
            scores = Scores(probabilities, **figures, thresholds=_thresholds_in(found))
            causes = found["error"][:, 0].tolist() if "error" in found else [""] * len(rows)
            errors |= {row: cause for row, cause in zip(rows, causes, strict=True) if cause}
            scores = scores.take(np.array([not cause for cause in causes]))
            return Batch(images, errors, scores, *self._model_in(found))
        return replace(self._no_answers(), images=images, errors=errors)

    def _infer(self, files: list[bytes]) -> dict[str, np.ndarray]:
        for pause in PAUSES:
            try:
                return self.client.infer(files)
            except Refused as error:
                if not error.overloaded:
                    raise
                time.sleep(pause)
        return self.client.infer(files)
