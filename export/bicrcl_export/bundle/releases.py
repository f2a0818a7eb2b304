"""Add, list, build, promote, roll back and prune a bundle's versions.

Those that take a path are the actions of `bicrcl-release`, and public.
"""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.history.lineage import news
from bicrcl.history.records import TaskRecord
from bicrcl.runtime.backends import REFERENCE
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.manifest import ENGINES, Provenance
from bicrcl.runtime.verdicts import failure_of, standing_verdict
from bicrcl.runtime.versions import Version, read_index, split_version, version_numbers
from bicrcl.utils.checksums import verify_file
from bicrcl.utils.storage import atomic_folder, flush_tree
from bicrcl.utils.validation import Flag, Ordinal, PathLike, Text, checked
from bicrcl_export.bundle.admission import Overrides, go_live, withdrawn_images
from bicrcl_export.bundle.builder import build_engines
from bicrcl_export.bundle.configs import entries, entry_config, mend_version
from bicrcl_export.bundle.locking import recover_if_possible, writing
from bicrcl_export.bundle.probes import generated_images
from bicrcl_export.bundle.publishing import shelve_all_but, write_index
from bicrcl_export.bundle.repository import CARD, render_card

DISCARDED = ".discarded"  # an empty file keeps the number of a staged version that was deleted


@contextlib.contextmanager
def new_version(bundle: Path, name: str, update: bool) -> Iterator[tuple[Version, Path]]:
    """Yield the next version, which does not exist yet, and a scratch folder beside it."""
    with contextlib.ExitStack() as stack:
        if update:
            stack.enter_context(writing(bundle))
            gone = (path.stem for path in bundle.glob(f"versions/*{DISCARDED}"))
            used = [*version_numbers(bundle), *map(int, filter(str.isdecimal, gone))]
            number = max(read_index(bundle).newest, *used) + 1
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


@checked
def promote(
    bundle: PathLike,
    version: Ordinal | None = None,
    gated: Flag = False,
    force: Flag = False,
    restore_withdrawn: Flag = False,
) -> int:
    """Make a version live, by default the newest staged one. Returns its number.

    With `gated`, only if it has passed `bicrcl-eval --against` the live version.
    """
    with writing(split_version(bundle)[0]):
        if (chosen := _named_or_staged(bundle, version)) is None:
            raise BicrclError(f"{bundle}: has no staged version; name the version to promote")
        _try_out(chosen)
        go_live(chosen, Overrides(bool(force), bool(restore_withdrawn)), bool(gated))
        return chosen.number


@checked
def rollback(bundle: PathLike, force: Flag = False, restore_withdrawn: Flag = False) -> int:
    """Return to the version that was live before, and give its number. Again goes further back."""
    with writing(bundle := Path(bundle)):
        index = read_index(bundle)
        if not index.history:
            raise BicrclError(f"{bundle}: has no earlier live version to roll back to")
        *history, number = index.history
        _try_out(version := Version(bundle, index.name, number))
        go_live(version, Overrides(bool(force), bool(restore_withdrawn)), history=history)
        return number


@checked
def build(
    bundle: PathLike,
    version: Ordinal | None = None,
    builder: Text | None = None,
    sm: Ordinal | None = None,
) -> dict[str, Any]:
    """TensorRT engines, by default for the newest staged version or else the live one."""
    with writing(split_version(bundle)[0]):
        chosen = _named_or_staged(bundle, version) or Version.find(bundle)
        return build_engines(chosen, builder, sm) | {"bundle_version": chosen.number}


@checked
def mend(bundle: PathLike) -> list[Path]:
    """Correct what earlier releases wrote into configs and steps. Returns those that changed."""
    with writing(Path(bundle)):
        return [path for v in Version.find(bundle).siblings() for path in mend_version(v)]


@checked
def prune(bundle: PathLike, keep: Ordinal = 1) -> list[int]:
    """Delete all but the live version, `keep` to roll back to, and the staged ones.

    One that holds images which have been forgotten is none to roll back to.
    """
    with writing(bundle := Path(bundle)):
        index, live = read_index(bundle), Version.find(bundle)
        history = index.history[max(len(index.history) - keep, 0) :]
        history = [number for number in history if not withdrawn_images(live.sibling(number))]
        spared = {live.number, *history}
        gone = [v for v in live.siblings() if v.number not in spared and v.number <= index.newest]
        _delete(gone, live, history)
        return [version.number for version in gone]


def discard(bundle: Path, numbers: Collection[int]) -> None:
    """Delete these versions, staged or old. The live one always stays."""
    with writing(bundle):
        index, live = read_index(bundle), Version.find(bundle)
        gone = [v for v in live.siblings() if v.number in numbers and v != live]
        for version in gone:
            if version.number > index.newest:
                version.manifest_path.with_suffix(DISCARDED).touch()
        _delete(gone, live, [number for number in index.history if number not in numbers])


def _delete(gone: list[Version], live: Version, history: list[int]) -> None:
    index = read_index(live.bundle)
    failures = [*index.pruned_failures, *filter(None, map(failure_of, gone))]
    write_index(live.bundle, replace(index, history=history, pruned_failures=failures))
    shelve_all_but(live, history)
    for version in gone:
        version.manifest_path.unlink()
        shutil.rmtree(version.shelf, ignore_errors=True)


def states(bundle: Path) -> dict[int, str]:
    index = read_index(bundle)
    return {
        number: "live" if number == index.live else "staged" if number > index.newest else "old"
        for number in version_numbers(bundle)
    }


def _named_or_staged(path: PathLike, number: int | None) -> Version | None:
    bundle, named = split_version(path)
    if None not in (named, number) and named != number:
        raise BicrclError(f"{path} and {number} name two versions; give one")
    staged = [n for n, state in states(bundle).items() if state == "staged"]
    number = next((n for n in (number, named, *staged[-1:]) if n is not None), None)
    return None if number is None else Version.find(f"{bundle}@{number}")


@checked
def list_versions(bundle: PathLike) -> list[dict[str, Any]]:
    recover_if_possible(bundle := Path(bundle))
    live, forced, rows = Version.find(bundle), read_index(bundle).forced, []
    earlier: list[TaskRecord] = []
    for number, state in states(bundle).items():
        overrides = [asdict(override) for override in forced if override.version == number]
        facts = _describe(version := live.sibling(number), earlier)
        rows.append({"version": number, "state": state} | facts | {"forced": overrides})
        if state != "staged" and "error" not in facts:
            earlier = version.manifest.tasks
    return rows


def _describe(version: Version, earlier: list[TaskRecord]) -> dict[str, Any]:
    """`earlier` is the history of the version before it, for one that has no provenance."""
    try:
        manifest, verdict = version.manifest, standing_verdict(version)
    except BicrclError as error:
        return {"error": str(error)}
    written = datetime.fromtimestamp(int(version.manifest_path.stat().st_mtime), UTC).isoformat()
    made = manifest.provenance or Provenance(written, *news(earlier, manifest.tasks))
    fields = {"classes", "precision", "learners", "target", "device", "engines"}
    fields |= {"screening", "thresholds"}
    row = {key: value for key, value in asdict(manifest).items() if key in fields}
    row |= {"time": made.time, "learnt": made.learnt, "forgot": made.forgot}
    row["run"] = made.run and os.path.relpath((version.bundle / made.run).resolve())
    return row | {"bytes": size(version), "gate": asdict(verdict) if verdict else None}


def size(version: Version) -> int:
    folders = [version.shelf, *version.repository.glob(version.step("*"))]
    return sum(f.stat().st_size for folder in folders for f in folder.rglob("*") if f.is_file())


def _try_out(version: Version) -> None:
    try:
        bundle = Bundle(version, backend=REFERENCE)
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
