"""The package's verbs. Each imports what it needs when called, to keep start-up short."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from bicrcl.data.options import Data
from bicrcl.errors import BicrclError, naming_missing_packages
from bicrcl.run.resume import UNFINISHED, begun_with, check_destination
from bicrcl.utils.checksums import BUNDLE_MANIFEST, RUN_MANIFEST
from bicrcl.utils.storage import keep_apart
from bicrcl.utils.validation import Flag, Names, PathLike, Renames, Text, checked, expected

if TYPE_CHECKING:
    from bicrcl.archive.job import Archive
    from bicrcl.run.model import Model
    from bicrcl.runtime.bundle import Bundle
    from bicrcl.runtime.remote import TritonPredictor

Paths = Annotated[PathLike | Sequence[PathLike], expected("a path or a list of paths")]


@naming_missing_packages()
@checked
def train(
    data: Data = None,
    out: PathLike | None = None,
    *,
    from_run: PathLike | None = None,
    merge: Paths | None = None,
    forget: Data = None,
    rename: Renames | None = None,
    retire: Names | None = None,
    resume: Flag = False,
    config: PathLike | None = None,
    device: Text = "auto",
    **options: Any,
) -> "Model":
    """Learn `data`, from scratch or on top of `from_run`, and save to `out` if given.

    The options are those of `bicrcl-train`, such as `tasks`, `test` or `group_by`. Any setting of
    `Config` may be one too, such as `preset`, `backbone` or `epochs`; they beat the `config` file.
    `merge`, `forget`, `rename` and `retire` change `from_run` first, and need no `data`.
    """
    from bicrcl.run.job import Corrections, Job

    folder, base = (None if path is None else Path(path) for path in (out, from_run))
    merges = [merge] if isinstance(merge, str | os.PathLike) else list(merge or ())
    if folder is not None:
        for run in filter(None, [from_run, *merges]):
            if folder.resolve().is_relative_to(Path(run).resolve()):
                raise BicrclError(f"{out}: lies inside {run}, which must not change")
        if isinstance(receipts := options.get("receipts"), str | os.PathLike):
            keep_apart(f"--receipts {receipts}", receipts, [folder, from_run, *merges])
        check_destination(folder, bool(resume))
    elif resume:
        raise BicrclError("resume needs `out`, the folder of the run to go on with")
    begun = begun_with(folder) if folder and resume else None
    job = Job.of(data, base, begun, Corrections(merges, forget, rename, retire), config, options)

    from bicrcl.run.training import run_job

    return run_job(job, folder, device, bool(resume))


@naming_missing_packages()
@checked
def load(
    path: PathLike,
    *,
    device: Text = "auto",
    precision: Text = "auto",
    backbone: PathLike | None = None,
) -> "Model | Bundle | TritonPredictor":
    """Open a run, a bundle (`BUNDLE@3` names a version) or a server's URL.

    For a run, `backbone` says where its backbone has moved to.
    """
    model = _open(path, device, precision, backbone)
    model.location = os.fspath(path)
    return model


@naming_missing_packages()
@checked
def label_archive(
    model: Any,
    images: Any = (),
    *,
    out: PathLike,
    list_file: PathLike | None = None,
    device: Text = "auto",
    precision: Text = "auto",
    backbone: PathLike | None = None,
    **options: Any,
) -> "Archive":
    """Write a row for each image to the folder `out`, or go on with that, as `--out` does.

    `model` is a run or a bundle, or its path. `images` is a path, a folder or any iterable of
    those. The options are the flags of `bicrcl-predict`, such as `frame`, `group_by` or `ray`.
    """
    if os.name != "posix":
        raise BicrclError("--out needs Linux or macOS; on Windows, run it under WSL")
    if find_spec("pyarrow") is None:  # the small install has none
        raise BicrclError("--out writes Parquet, which needs: pip install pyarrow")
    from bicrcl.archive.job import Archive, model_to_go_on_with
    from bicrcl.archive.options import ArchiveOptions
    from bicrcl.archive.sources import paths_in

    asked, paths = ArchiveOptions(**options), paths_in(images, list_file)
    if isinstance(model, str | os.PathLike):
        path, here = model_to_go_on_with(model, Path(out)), "cpu" if asked.ray else device
        model = load(path, device=here, precision=precision, backbone=backbone)
    elif precision != "auto" or backbone is not None or (device != "auto" and not asked.ray):
        raise BicrclError("a loaded model has its device, precision and backbone; give its path")
    return Archive(model, Path(out), asked).label(paths, device)


def _open(
    path: PathLike, device: str, precision: str, backbone: PathLike | None
) -> "Model | Bundle | TritonPredictor":
    from bicrcl.runtime.versions import Version, split_version

    folder, served = Path(path), isinstance(path, str) and "://" in path
    if served or (split_version(path)[0] / BUNDLE_MANIFEST).is_file():
        if precision != "auto" or backbone is not None:
            raise BicrclError(f"{path}: a bundle's precision and backbone are fixed by its export")
        if served:
            from bicrcl.runtime.remote import TritonPredictor

            return TritonPredictor(str(path))
        from bicrcl.runtime.bundle import Bundle

        return Bundle(Version.find(path), device)
    if (folder / RUN_MANIFEST).is_file():
        from bicrcl.run.model import Model

        return Model.open(folder, device, precision, backbone=backbone)
    if (folder / UNFINISHED).is_dir():
        raise BicrclError(f"{folder}: is unfinished; bicrcl-train with --resume goes on with it")
    cause = f"holds no {RUN_MANIFEST} or {BUNDLE_MANIFEST}" if folder.exists() else "does not exist"
    raise BicrclError(f"{folder}: not a run or a bundle: it {cause}")
