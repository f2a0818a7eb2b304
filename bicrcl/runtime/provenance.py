"""The run that a version was exported from. A bundle has no ledger, so it asks that run's."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from bicrcl.errors import BicrclError
from bicrcl.history.holdings import StoredRun
from bicrcl.history.records import image_counts
from bicrcl.runtime.manifest import Manifest
from bicrcl.runtime.versions import Version, stamp
from bicrcl.utils.checksums import RUN_MANIFEST


def run_of(version: Version, elsewhere: Iterable[Path] = ()) -> StoredRun | None:
    """Where it lay at the export, or else among the folders `elsewhere`."""
    if (manifest := version.sound_manifest) is None:
        return None
    recorded = manifest.provenance and manifest.provenance.run
    folders = [(version.bundle / recorded).resolve()] if recorded else []
    runs = filter(None, map(stored_run, [*folders, *elsewhere]))
    return next((run for run in runs if _is_source(run, manifest)), None)


def stored_run(folder: Path) -> StoredRun | None:
    """None if there is none, or it is damaged. It is read again only once it has changed."""
    return _read(folder.absolute(), stamp(folder / RUN_MANIFEST))


@lru_cache(maxsize=32)
def _read(folder: Path, stamp: object) -> StoredRun | None:
    try:
        return StoredRun(folder)
    except BicrclError:
        return None


def _is_source(run: StoredRun, manifest: Manifest) -> bool:
    if checksum := manifest.provenance and manifest.provenance.run_checksum:
        return run.checksum == checksum
    if run.backbone_sha256 != manifest.backbone_sha256:
        return False
    if not manifest.tasks:  # with no history, its classes are all that there is to go by
        return [*image_counts(run.tasks)] == manifest.classes
    return run.has_history(manifest.tasks)
