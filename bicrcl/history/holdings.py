"""Which images a run holds, and under which labels. It asks the ledger, and needs no PyTorch."""

import hmac
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load

from bicrcl.data.imageset import ImageSet
from bicrcl.data.sample import Sample
from bicrcl.data.scanning import scanned
from bicrcl.data.targets import Findings
from bicrcl.history.lineage import run_digest
from bicrcl.history.records import TaskRecord, image_counts, record_from_json
from bicrcl.migrations import upgraded_ledger
from bicrcl.utils.checksums import read_run_manifest, read_verified
from bicrcl.utils.progress import log

LEDGER = "ledger.safetensors"
RETIRED = ""  # the label of an image whose class has been retired
Place = tuple[int, int]  # a task's index, and an image's among those on its page
Pages = Mapping[str, Mapping[str, Any]]  # by a task's id: its page's columns, as arrays or tensors


def derived(key: bytes, purpose: bytes, length: int) -> bytes:
    """HKDF-SHA256, unsalted (RFC 5869). The small install lacks `cryptography`, which has it."""
    secret, blocks = hmac.digest(bytes(32), key, "sha256"), [b""]
    for number in range(1, (length + 31) // 32 + 1):
        message = blocks[-1] + b"bicrcl ledger " + purpose + bytes([number])
        blocks.append(hmac.digest(secret, message, "sha256"))
    return b"".join(blocks)[:length]


def id_of(key: bytes) -> bytes:
    return derived(key, b"id", 16)


class Holdings:
    def __init__(self, tasks: Sequence[TaskRecord], pages: Pages) -> None:
        self.tasks, self.pages = tasks, pages
        self._found: dict[bytes, dict[Place, str]] = {}

    def places(self, sample: Sample) -> dict[Place, str]:
        """Where a scanned image was learnt, each with its class's present name or RETIRED.

        With findings, each has those that were labelled there.
        """
        if (both := sample.key + sample.file_hash) not in self._found:
            names = (id_of(sample.key), sample.file_hash) if self._index else ()
            found = (self._index.get(name, {}) for name in names)
            self._found[both] = {place: label for some in found for place, label in some.items()}
        return self._found[both]

    def label(self, sample: Sample) -> str | None:
        """None if the run never learnt it, or has forgotten it."""
        return _label(self.places(sample))

    @property
    def labels(self) -> list[str | None]:
        """One for each image."""
        return [*map(_label, self._index.values())]

    def lacking_in(self, other: "Holdings") -> int:
        """How many of its images `other` lacks, or lacks findings of, from tasks it never had."""
        shared = {task.id for task in other.tasks}
        return sum(
            any(
                label
                and self.tasks[task].id not in shared
                and _lacks(other._index.get(name), label)
                for (task, _), label in places.items()
            )
            for name, places in self._index.items()
        )

    @property
    def is_whole(self) -> bool:
        """Whether every task that has images has recorded them."""
        return all(task.id in self.pages for task in self.tasks if task.images)

    @cached_property
    def _index(self) -> dict[bytes, dict[Place, str]]:
        names, index = [*image_counts(self.tasks), RETIRED], defaultdict[bytes, Any](dict)
        for number, task in enumerate(self.tasks):
            if page := self.pages.get(task.id):
                rows = zip(np.asarray(page["ids"]), page["targets"].tolist(), strict=True)
                for at, (name, target) in enumerate(rows):
                    label = (
                        Findings.of(target, names) if isinstance(target, list) else names[target]
                    )
                    index[name.tobytes()][number, at] = label
        return dict(index)


def _label(places: dict[Place, str]) -> str | None:
    if findings := [label for label in places.values() if isinstance(label, Findings)]:
        return Findings.joined(findings)
    return max(places.values(), default=None)


def _lacks(places: dict[Place, str] | None, label: str) -> bool:
    held = _label(places or {})
    if isinstance(held, Findings) and isinstance(label, Findings):
        return not label.known <= held.known
    return held is None


class StoredRun:
    """A run's folder, with no backbone loaded."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._content = folder, read_run_manifest(folder)
        self.checksum, self.backbone_sha256 = (
            self._content[key] for key in ("checksum", "backbone_sha256")
        )
        self.tasks = [*map(record_from_json, self._content["tasks"])]

    def has_history(self, tasks: Sequence[TaskRecord]) -> bool:
        """As a version that was exported from it has."""
        ours, theirs = ([task.losses for task in some] for some in (self.tasks, tasks))
        return ours == theirs and run_digest(self.tasks) == run_digest(tasks)

    @cached_property
    def holdings(self) -> Holdings:
        pages = defaultdict[str, dict[str, Any]](dict)
        if sha256 := self._content["sha256"].get(LEDGER):
            arrays = load(read_verified(self.folder / LEDGER, sha256))
            for name, column in upgraded_ledger(self._content, arrays).items():
                task, _, title = name.partition(".")
                if title in ("ids", "targets"):
                    pages[task][title] = column
        return Holdings(self.tasks, dict(pages))


def are_learnt(images: ImageSet, *runs: Holdings) -> np.ndarray:
    """For each image, whether any of the runs holds it. One that cannot be read is not held."""
    samples = scanned(images.samples)
    return np.array([any(run.places(sample) for run in runs) for sample in samples], bool)


def without(images: ImageSet, learnt: np.ndarray, name: object) -> ImageSet:
    """A score on images that were learnt would flatter the model."""
    if learnt.any():
        log.warning("%s: leaving out %d images that the model has learnt", name, learnt.sum())
    return images.take(np.flatnonzero(~learnt))
