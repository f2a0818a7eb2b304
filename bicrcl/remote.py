"""A served bundle as a predictor. Files go to the server as they are on disk."""

import io
import os
import re
import time
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from bicrcl.assessment import FIGURES
from bicrcl.client import Client, Refused
from bicrcl.errors import BicrclError
from bicrcl.images import Frame, ImageError, ImageLike, picture_of, read_file
from bicrcl.loading import chunks, image_of, map_ahead
from bicrcl.npz import ArrayRow
from bicrcl.predictor import Prediction, Predictor, answer, path_of
from bicrcl.versions import MAX_BATCH_SIZE

GREY_PIXEL = b"P3 1 1 255 128 128 128\n"  # a whole PPM image
# A request goes to one decoder and one encoder, so many small ones spread best over a server.
MOST_REQUESTS, MOST_IMAGES = 16, 256  # in flight
PAUSES = (0.5, 1, 2, 4, 8)  # seconds before each new try at an overloaded server


class Remote(Predictor):
    """Made by `bicrcl.load`. `classes` are those that the server had at that moment."""

    def __init__(self, url: str) -> None:
        self.client, self.batch_size = Client(url), 4
        self.tasks = []
        try:
            self.classes = self._infer([GREY_PIXEL])["classes"][0].tolist()
        except Refused as error:
            if "unknown model" not in error.cause:
                raise
            raise BicrclError(
                f"{error}; name the model as {self.client.url}/v2/models/NAME"
            ) from error

    def _stream(
        self, images: Iterable[ImageLike | ArrayRow], batch_size: int
    ) -> Iterator[Prediction]:
        size = min(batch_size, MAX_BATCH_SIZE)
        requests = min(MOST_REQUESTS, MOST_IMAGES // size)
        return chain.from_iterable(map_ahead(self._batch, chunks(images, size), requests, requests))

    def _batch(self, images: list[ImageLike | ArrayRow]) -> list[Prediction]:
        results: dict[int, Prediction] = {}
        files = {}
        for row, image in enumerate(images):
            try:
                files[row] = _as_file(image_of(image))
            except ImageError as error:
                results[row] = {"error": str(error)}
        results |= self._answers(files)
        return [{"path": path_of(image), **results[row]} for row, image in enumerate(images)]

    def _answers(self, files: dict[int, bytes]) -> dict[int, Prediction]:
        """A bad image fails its whole request, so the others are sent again without it."""
        results: dict[int, Prediction] = {}
        while rows := [row for row in files if row not in results]:
            try:
                found = self._infer([files[row] for row in rows])
            except Refused as error:
                bad = re.search(r"\bimage (\d+): (.*)", error.cause)
                if not bad or int(bad[1]) >= len(rows):
                    raise
                results[rows[int(bad[1])]] = {"error": bad[2]}
                continue
            for at, row in enumerate(rows):
                # A version in format 1 lacks some.
                figures: list[Any] = [found[n][at, 0] if n in found else 0 for n in FIGURES]
                results[row] = answer(
                    found["classes"][at].tolist(), found["probabilities"][at], *figures
                )
                results[row]["version"] = int(found["version"][at, 0])
        return results

    def _infer(self, files: list[bytes]) -> dict[str, np.ndarray]:
        for pause in PAUSES:
            try:
                return self.client.infer(files)
            except Refused as error:
                if not error.overloaded:
                    raise
                time.sleep(pause)
        return self.client.infer(files)


def _as_file(image: ImageLike) -> bytes:
    """The server cannot be told a frame, so that is picked here."""
    if isinstance(image, str | os.PathLike | bytes) and not isinstance(image, Frame):
        return read_file(image)
    file = io.BytesIO()
    picture_of(image).save(file, "PNG", compress_level=1)
    return file.getvalue()
