"""Add, promote, roll back and prune a bundle's versions. Each step is a rename.

`triton/` holds the steps of the live version, and those of the one before it, which a server may
still be answering from. The rest wait on their shelves, where Triton does not see them.
"""

import contextlib
import re
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.manifest import ENGINES, Index
from bicrcl.runtime.versions import Version, read_index, version_numbers
from bicrcl.utils.progress import log
from bicrcl.utils.storage import (
    BUNDLE_FORMAT,
    BUNDLE_MANIFEST,
    atomic_folder,
    flush_tree,
    replace_file,
    verify_file,
    write_manifest,
)
from bicrcl_export.bundle.card import CARD, render_card
from bicrcl_export.bundle.probes import generated_images
from bicrcl_export.bundle.repository import entries, entry_config


@contextlib.contextmanager
def writing(bundle: Path) -> Iterator[None]:
    """Be the bundle's only writer, once it is mended of what a killed one left."""
    read_index(bundle)
    try:
        with filelock.FileLock(bundle / ".lock", timeout=0):
            _recover(bundle)
            yield
    except filelock.Timeout as error:
        raise BicrclError(f"{bundle}: another command is changing it; wait for that") from error
    except OSError as error:
        raise BicrclError(f"{bundle}: cannot be written: {error.strerror or error}") from error


def recover_if_possible(bundle: Path) -> None:
    """For a command that only reads. It leaves a sound, busy or read-only bundle untouched."""
    with contextlib.suppress(OSError, BicrclError):
        if _leftovers(bundle) or not _is_published(Version.find(bundle)):
            with writing(bundle):
                pass


def _recover(bundle: Path) -> None:
    """`bundle.json` is written after the ensembles, so it decides: what came before is undone."""
    for path in _leftovers(bundle):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if not _is_published(live := Version.find(bundle)):
        # A damaged version must not block its replacement.
        with contextlib.suppress(BicrclError, FileNotFoundError):
            replace_file(bundle / CARD, render_card(live), live.shelf)
            _publish(live)
            earlier = read_index(bundle).history[-1:]
            _shelve_all_but(live, *(Version(bundle, live.name, number) for number in earlier))
            log.warning("%s: a command was cut short; version %d is live", bundle, live.number)


def _leftovers(bundle: Path) -> list[Path]:
    """Drafts, and the shelves of versions that never got their manifest or have lost it."""
    shelves = [path for path in bundle.glob("versions/*") if path.name.isdecimal()]
    index = read_index(bundle)
    known = {*version_numbers(bundle), index.live, *index.history}
    drafts = [*bundle.glob(".draft")]
    for folder in (bundle, bundle / "versions", *(s for s in shelves if int(s.name) in known)):
        drafts += folder.glob(f".{'[0-9a-f]' * 8}.partial")
        drafts += folder.glob("*.draft") if folder in shelves else []
    return drafts + [shelf for shelf in shelves if int(shelf.name) not in known]


def _is_published(live: Version) -> bool:
    """Whether both ensembles name its steps, with those of at most one old version beside them."""
    newest = read_index(live.bundle).newest
    versions = (Version(live.bundle, live.name, n) for n in version_numbers(live.bundle))
    loaded = [v.number for v in versions if any(live.repository.glob(v.step("*")))]
    configs = (live.repository / model / "config.pbtxt" for model in entries(live.name).values())
    step = re.compile(rf"\b{live.step('labels')}\b".encode())
    agree = all(path.is_file() and step.search(path.read_bytes()) for path in configs)
    return agree and len(loaded) <= 2 and all(number <= newest for number in loaded)


def mend(bundle: Path) -> list[Path]:
    """Make every version's configs fit Triton's native backend. Returns those that changed."""
    from bicrcl_export.bundle.configs import mend_version

    with writing(bundle):
        name = read_index(bundle).name
        versions = (Version(bundle, name, number) for number in version_numbers(bundle))
        return [path for version in versions for path in mend_version(version)]


@contextlib.contextmanager
def new_version(bundle: Path, name: str, update: bool) -> Iterator[tuple[Version, Path]]:
    """Yield the next version, which does not exist yet, and a scratch folder beside it."""
    with contextlib.ExitStack() as stack:
        if update:
            stack.enter_context(writing(bundle))
            number = max(read_index(bundle).newest, *version_numbers(bundle)) + 1
        else:
            bundle, number = stack.enter_context(atomic_folder(bundle)), 1
        (scratch := bundle / ".draft").mkdir()
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield Version(bundle, name, number), scratch


def adopt(draft: Version, version: Version) -> None:
    """Move a finished version into its bundle. It exists once its manifest does."""
    (draft.shelf / CARD).write_bytes(render_card(draft))
    flush_tree(draft.bundle)
    shutil.rmtree(version.shelf, ignore_errors=True)
    version.shelf.parent.mkdir(exist_ok=True)
    draft.shelf.rename(version.shelf)
    draft.manifest_path.rename(version.manifest_path)


def promote(version: Version) -> None:
    with writing(version.bundle):
        _try_out(version)
        make_live(version)


def roll_back(bundle: Path) -> Version:
    """Return to the version that was live before. Doing it again goes further back."""
    with writing(bundle):
        index = read_index(bundle)
        if not index.history:
            raise BicrclError(f"{bundle}: has no earlier live version to roll back to")
        *history, number = index.history
        _try_out(version := Version(bundle, index.name, number))
        make_live(version, history)
        return version


def make_live(version: Version, history: list[int] | None = None) -> None:
    """The caller is the only writer. If it is cut short, the next one clears up after it."""
    bundle = version.bundle
    first = Index(version.name, live=1, history=[], newest=1)
    index = read_index(bundle) if (bundle / BUNDLE_MANIFEST).exists() else first
    before = Version(bundle, version.name, index.live)
    _warn_of_changes(before, version)
    _mend_if_old(version)
    with contextlib.suppress(BicrclError):
        _mend_if_old(before)  # it stays in the repository, all of which a plain Triton must load
    _publish(version)
    replace_file(bundle / CARD, render_card(version), version.shelf)
    if history is None:
        earlier = [*index.history, before.number]
        history = [number for number in earlier if number != version.number]
    _write_index(version, history, index.newest)
    _shelve_all_but(version, before)


def _publish(version: Version) -> None:
    (repository := version.repository).mkdir(exist_ok=True)
    for step in version.manifest.steps:
        version.folder(step).rename(repository / version.step(step))
    for entry, model in entries(version.name).items():
        write_entry(repository / model, entry_config(version, entry).read_bytes(), version.shelf)


def _mend_if_old(version: Version) -> None:
    if version.manifest.needs_mending:
        from bicrcl_export.bundle.configs import mend_version  # a new bundle needs no Triton client

        mend_version(version)


def write_entry(folder: Path, config: bytes, scratch: Path) -> None:
    """Replace an ensemble's config in one step, or make the whole ensemble in one step."""
    if folder.exists():
        replace_file(folder / "config.pbtxt", config, scratch)
        return
    (draft := scratch / f"{folder.name}.draft" / "1").mkdir(parents=True, exist_ok=True)
    (draft / "keep.txt").write_text("Triton needs this folder; archivers drop empty ones.\n")
    (draft.parent / "config.pbtxt").write_bytes(config)
    draft.parent.rename(folder)


def prune(bundle: Path, keep: int) -> list[int]:
    """Delete all but the live version, `keep` to roll back to, and the staged ones."""
    with writing(bundle):
        index, live = read_index(bundle), Version.find(bundle)
        history = index.history[max(len(index.history) - keep, 0) :]
        spared = {live.number, *history}
        gone = [n for n in version_numbers(bundle) if n not in spared and n <= index.newest]
        _write_index(live, history, index.newest)
        _shelve_all_but(live, *(Version(bundle, live.name, n) for n in history))
        for number in gone:
            (version := Version(bundle, live.name, number)).manifest_path.unlink()
            shutil.rmtree(version.shelf, ignore_errors=True)
        return gone


def list_versions(bundle: Path) -> list[dict[str, Any]]:
    index, rows = read_index(bundle), []
    for number in version_numbers(bundle):
        version = Version(bundle, index.name, number)
        state = "live" if number == index.live else "staged" if number > index.newest else "old"
        row: dict[str, Any] = {"version": number, "state": state}
        try:
            manifest = asdict(version.manifest)
        except BicrclError as error:
            rows.append(row | {"error": str(error)})
            continue
        fields = ("classes", "precision", "learners", "target", "device", "engines")
        rows.append(row | {key: manifest[key] for key in fields} | {"bytes": size(version)})
    return rows


def size(version: Version) -> int:
    folders = [version.shelf, *version.repository.glob(version.step("*"))]
    return sum(f.stat().st_size for folder in folders for f in folder.rglob("*") if f.is_file())


def _try_out(version: Version) -> None:
    try:
        bundle = Bundle(version, "cpu")
        scores = bundle.scores(generated_images(1, bundle.image_size))
        if not np.isfinite(scores.probabilities).all():
            raise BicrclError("it gives NaN")
        if built := bundle.manifest.engines:
            for step in ENGINES:
                verify_file(version.engine(step, built.builder), built.sha256[step])
        configs = [version.folder(step) / "config.pbtxt" for step in bundle.manifest.steps]
        for path in (*configs, *(entry_config(version, entry) for entry in entries(version.name))):
            if not path.is_file():
                raise BicrclError(f"{path}: is missing from the bundle")
    except BicrclError as cause:
        raise CheckFailed(f"{version} cannot go live, and nothing was changed: {cause}") from cause


def _warn_of_changes(before: Version, after: Version) -> None:
    with contextlib.suppress(BicrclError):  # a damaged version must not block its replacement
        old, new = before.manifest, after.manifest
        if lost := [name for name in old.classes if name not in new.classes]:
            log.warning("version %d does not know %s", after.number, ", ".join(lost))
        if old.image_size != new.image_size:
            log.warning("clients of %s_pixels must now send %d px", after.name, new.image_size)


def _write_index(live: Version, history: list[int], newest: int) -> None:
    index = Index(live.name, live.number, history, max(newest, live.number))
    write_manifest(live.bundle / BUNDLE_MANIFEST, {"format": BUNDLE_FORMAT, **asdict(index)})


def _shelve_all_but(live: Version, *others: Version) -> None:
    """A damaged version goes too: it would stop Triton from starting on the repository."""
    staying = [live]
    for other in set(others) - {live}:
        with contextlib.suppress(BicrclError):
            other.verify()
            staying.append(other)
    for number in version_numbers(live.bundle):
        if (version := Version(live.bundle, live.name, number)) not in staying:
            for folder in version.repository.glob(version.step("*")):
                version.shelf.mkdir(exist_ok=True)
                folder.rename(version.shelf / folder.name)
