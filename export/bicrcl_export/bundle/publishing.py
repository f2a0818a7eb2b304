"""Make `triton/` serve one version. The caller is the bundle's only writer; each step is a rename.

`triton/` holds the steps of the live version, and those of the one before it, which a server may
still be answering from. The rest wait on their shelves, where Triton does not see them.
"""

import contextlib
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from bicrcl.errors import BicrclError
from bicrcl.runtime.manifest import Index, Override
from bicrcl.runtime.versions import Version, read_index
from bicrcl.utils.checksums import BUNDLE_MANIFEST, write_manifest
from bicrcl.utils.progress import log
from bicrcl.utils.storage import replace_file
from bicrcl_export.bundle.configs import entries, entry_config, mend_version, write_entry
from bicrcl_export.bundle.repository import CARD, render_card


def make_live(
    version: Version, history: list[int] | None = None, override: Override | None = None
) -> None:
    """If it is cut short, the next writer clears up after it."""
    bundle = version.bundle
    first = Index(version.name, live=1, history=[], newest=1)
    index = read_index(bundle) if (bundle / BUNDLE_MANIFEST).exists() else first
    before = version.sibling(index.live)
    _warn_of_another_size(before, version)
    if index is not first:
        mend_version(version)
        with contextlib.suppress(BicrclError):
            mend_version(before)  # it stays in the repository, all of which Triton may load
    publish(version)
    replace_file(bundle / CARD, render_card(version), version.shelf)
    if history is None:
        earlier = [*index.history, before.number]
        history = [number for number in earlier if number != version.number]
    index = replace(index, live=version.number, newest=max(index.newest, version.number))
    forced = [*index.forced, override] if override else index.forced
    write_index(bundle, replace(index, history=history, forced=forced))
    shelve_all_but(version, [before.number])


def publish(version: Version) -> None:
    (repository := version.repository).mkdir(exist_ok=True)
    for step in version.manifest.steps:
        version.folder(step).rename(repository / version.step(step))
    for entry, model in entries(version.name).items():
        config = entry_config(version, entry).read_bytes()
        write_entry(repository / model, version.number, config, version.shelf)


def _warn_of_another_size(before: Version, after: Version) -> None:
    old, size = before.sound_manifest, after.manifest.image_size
    if old and old.image_size != size:
        log.warning("clients of %s_pixels must now send %d px", after.name, size)


def write_index(bundle: Path, index: Index) -> None:
    write_manifest(bundle / BUNDLE_MANIFEST, asdict(index))


def shelve_all_but(live: Version, others: list[int]) -> None:
    """A damaged version goes too: it would stop Triton from starting on the repository."""
    staying = [live]
    for other in map(live.sibling, set(others) - {live.number}):
        with contextlib.suppress(BicrclError):
            other.verify()
            staying.append(other)
    for version in live.siblings():
        if version not in staying:
            for folder in version.repository.glob(version.step("*")):
                version.shelf.mkdir(exist_ok=True)
                folder.rename(version.shelf / folder.name)
            for model in entries(live.name).values():
                if (live.repository / model / str(live.number)).exists():  # else it is not mended
                    shutil.rmtree(live.repository / model / str(version.number), ignore_errors=True)
