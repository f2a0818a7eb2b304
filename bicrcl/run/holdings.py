"""Which images a stored run holds, and under which labels. It loads no backbone."""

from functools import cached_property, partial
from pathlib import Path

from bicrcl.data.sample import Sample
from bicrcl.history.lineage import run_digest
from bicrcl.history.records import record_from_json
from bicrcl.learning.ledger import id_of, pages
from bicrcl.learning.state import RunState
from bicrcl.migrations import upgraded_ledger
from bicrcl.run.manifest import read_run_manifest
from bicrcl.run.run import LEDGER, StoredTensors
from bicrcl.runtime.manifest import Manifest

RETIRED = ""  # the label of an image whose class has been retired


class Holdings:
    def __init__(self, run: Path) -> None:
        self.run, self._content = run, read_run_manifest(run)
        self.checksum = self._content["checksum"]
        self.tasks = [*map(record_from_json, self._content["tasks"])]
        self._found: dict[bytes, str | None] = {}

    def label(self, sample: Sample) -> str | None:
        """Of a scanned image. None if the run never learnt it, or has forgotten it."""
        if sample.key not in self._found:
            labels = self._labels
            self._found[sample.key] = labels.get(id_of(sample.key), labels.get(sample.file_hash))
        return self._found[sample.key]

    def is_source_of(self, version: Manifest) -> bool:
        """Whether the version is an export of this run."""
        ours, theirs = self.tasks, version.tasks
        return (
            self._content["backbone_sha256"] == version.backbone_sha256
            and run_digest(ours) == run_digest(theirs)
            and [task.losses for task in ours] == [task.losses for task in theirs]
        )

    @cached_property
    def _labels(self) -> dict[bytes, str]:
        if not (sha256 := self._content["sha256"].get(LEDGER)):
            return {}
        ledger = StoredTensors(self.run / LEDGER, sha256, partial(upgraded_ledger, self._content))
        state = RunState(self.tasks, ledger=ledger)
        names = [*state.classes, RETIRED]
        return {
            name.tobytes(): names[target]
            for page in pages(state).values()
            for name, target in zip(page.ids.numpy(), page.targets.tolist(), strict=True)
        }
