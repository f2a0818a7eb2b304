"""The package's verbs. Each imports what it needs when called, to keep start-up short."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bicrcl.data.options import Data
from bicrcl.errors import BicrclError, naming_missing_packages
from bicrcl.runtime.options import LoadOptions
from bicrcl.utils.checksums import BUNDLE_MANIFEST, RUN_MANIFEST
from bicrcl.utils.storage import keep_apart
from bicrcl.utils.validation import Location, PathLike, checked

if TYPE_CHECKING:
    from bicrcl.archive.job import Archive
    from bicrcl.run.model import Model
    from bicrcl.runtime.bundle import Bundle
    from bicrcl.runtime.remote import TritonPredictor


@naming_missing_packages()
@checked
def train(data: Data = None, out: PathLike | None = None, **options: Any) -> "Model":
    """Learn `data`, from scratch or on top of `from_run`, and save to `out` if given.

    The options are those of `bicrcl-train`, such as `tasks`, `test` or `group_by`. Any setting of
    `Config` may be one too, such as `preset`, `backbone` or `epochs`; they beat the `config` file.
    `merge`, `forget`, `rename` and `retire` change `from_run` first, and need no `data`.
    """
    from bicrcl.run.job import Job
    from bicrcl.run.options import TrainOptions
    from bicrcl.run.resume import begun_with, check_destination

    asked, folder = TrainOptions(**options), None if out is None else Path(out)
    runs, resume = [asked.from_run, *asked.merges], bool(asked.resume)
    if folder is not None:
        for run in filter(None, runs):
            if folder.resolve().is_relative_to(Path(run).resolve()):
                raise BicrclError(f"{out}: lies inside {run}, which must not change")
        if asked.receipts is not None:
            keep_apart(f"--receipts {asked.receipts}", asked.receipts, [folder, *runs])
        check_destination(folder, resume)
    elif resume:
        raise BicrclError("resume needs `out`, the folder of the run to go on with")
    job = Job.of(data, asked, begun_with(folder) if folder and resume else None)

    from bicrcl.run.training import run_job

    return run_job(job, folder, asked.device, resume)


@naming_missing_packages()
@checked
def load(path: Location, **options: Any) -> "Model | Bundle | TritonPredictor":
    """Open a run, a bundle (`BUNDLE@3` names a version) or a server's URL.

    The options are `device` and, for a run, `precision` and `backbone`: where that has moved to.
    """
    model = _open(path, LoadOptions(**options))
    model.location = os.fspath(path)
    return model


def load_pair(new: str, old: str | None, asked: LoadOptions) -> tuple[Any, Any]:
    """Two models to compare. Of a run and a bundle, only the run takes the options for runs."""
    runs = [path for path in (new, old) if path and (Path(path) / RUN_MANIFEST).is_file()]

    def opened(path: str) -> Any:
        return load(path, **asked.given() if path in runs or not runs else {"device": asked.device})

    return opened(new), None if old is None else opened(old)


@naming_missing_packages()
@checked
def label_archive(
    model: Any,
    data: Any = (),
    *,
    out: PathLike,
    list_file: PathLike | None = None,
    **options: Any,
) -> "Archive":
    """Write a row for each image to the folder `out`, or go on with that, as `--out` does.

    `model` is a run or a bundle, or its path. `data` is a path, a folder, any iterable of those,
    or a table. The options are the flags of `bicrcl-predict`, such as `frame`, `group_by` or `ray`.
    """
    if os.name != "posix":
        raise BicrclError("--out needs Linux or macOS; on Windows, run it under WSL")
    if find_spec("pyarrow") is None:  # the small install has none
        raise BicrclError("--out writes Parquet, which needs: pip install pyarrow")
    from bicrcl.archive.job import Archive, model_to_go_on_with
    from bicrcl.archive.options import ArchiveOptions
    from bicrcl.archive.sources import paths_in
    from bicrcl.data.datasets import read_rows
    from bicrcl.data.grouping import ListedGroups

    asked = ArchiveOptions(**options)
    images, groups = read_rows(data, asked, asked.frame, asked.group_by)
    paths = paths_in(images, list_file)
    column = ListedGroups.of(str(asked.group_by), map(str, images), groups) if groups else None
    if isinstance(model, str | os.PathLike):
        here = {"device": "cpu"} if asked.ray else {}
        model = load(model_to_go_on_with(model, Path(out)), **asked.given(LoadOptions) | here)
    elif asked.needs_a_run or (asked.device != "auto" and not asked.ray):
        raise BicrclError("a loaded model has its device, precision and backbone; give its path")
    return Archive(model, Path(out), asked).label(paths, asked.device, column)


def _open(path: Location, asked: LoadOptions) -> "Model | Bundle | TritonPredictor":
    from bicrcl.run.resume import UNFINISHED
    from bicrcl.runtime.versions import Version, split_version

    folder, served = Path(path), isinstance(path, str) and "://" in path
    if served or (split_version(path)[0] / BUNDLE_MANIFEST).is_file():
        if asked.needs_a_run:
            raise BicrclError(f"{path}: a bundle's precision and backbone are fixed by its export")
        if served:
            from bicrcl.runtime.remote import TritonPredictor

            return TritonPredictor(str(path))
        from bicrcl.runtime.bundle import Bundle

        return Bundle(Version.find(path), asked.device)
    if (folder / RUN_MANIFEST).is_file():
        from bicrcl.run.model import Model

        return Model.open(folder, asked.device, asked.precision, backbone=asked.backbone)
    if (folder / UNFINISHED).is_dir():
        raise BicrclError(f"{folder}: is unfinished; bicrcl-train with --resume goes on with it")
    cause = f"holds no {RUN_MANIFEST} or {BUNDLE_MANIFEST}" if folder.exists() else "does not exist"
    raise BicrclError(f"{folder}: not a run or a bundle: it {cause}")
