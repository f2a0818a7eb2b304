"""A version's answers on the reference images, kept so that it scores each of them once.

Its threshold, its own gate and the gates of the versions after it all ask for the same ones.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl import __version__
from bicrcl.data.sample import Sample
from bicrcl.decisions.answers import Batch
from bicrcl.decisions.scores import Scores
from bicrcl.errors import BicrclError
from bicrcl.history.holdings import derived
from bicrcl.history.lineage import tag_of
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.manifest import GRAPHS
from bicrcl.utils.checksums import manifest, write_manifest


class CachingScorer:
    """It stands for `bundle` in an evaluation, with a file of its answers in `folder`."""

    def __init__(self, bundle: Bundle, folder: Path) -> None:
        self._bundle, self._file, made = bundle, folder / f"{bundle.number}.json", bundle.manifest
        # All that its scores depend on. Its threshold is set later, and changes none of them.
        graphs = [made.sha256[step] for step in GRAPHS], made.learners, made.margin, made.engines
        self._model = tag_of(graphs, bundle.decoding, bundle.runtime, bundle.device, __version__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bundle, name)

    def answer_all(self, images: Sequence[Sample], batch_size: int | None) -> Batch:
        """The images have been scanned, and so have their keys."""
        ids = [derived(image.key + image.file_hash, b"answer", 16).hex() for image in images]
        known = self._read()
        new = {name: x for name, x in zip(ids, images, strict=True) if name not in known}
        batch = self._bundle.answer_all([*new.values()], batch_size)
        if batch.errors or not ids:  # a file may have changed since it was scanned
            return self._bundle.answer_all(images, batch_size)
        if new:
            known |= zip(new, batch.scores.table().tolist(), strict=True)
            with suppress(OSError):  # it only saves time
                self._file.parent.mkdir(exist_ok=True)
                write_manifest(self._file, {"model": self._model, "answers": known})
        table = np.array([known[name] for name in ids], np.float32)
        return replace(batch, images=images, scores=Scores.from_table(table, self.thresholds))

    def _read(self) -> dict[str, list[float]]:
        with suppress(BicrclError), manifest(self._file) as content:
            if content["model"] == self._model:
                return content["answers"]
        return {}
