"""The package's two verbs. Each imports what it needs when called, to keep start-up short."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bicrcl.errors import BicrclError
from bicrcl.storage import BUNDLE_MANIFEST, RUN_MANIFEST, PathLike, check_output
from bicrcl.versions import Version, split_version

if TYPE_CHECKING:
    from bicrcl.bundle import Bundle
    from bicrcl.model import Model
    from bicrcl.remote import Remote


def train(
    data: PathLike,
    out: PathLike | None = None,
    *,
    from_run: PathLike | None = None,
    tasks: int | None = None,
    task_sizes: Sequence[int] | None = None,
    class_order: Sequence[str] | None = None,
    images: PathLike | None = None,
    test: PathLike | None = None,
    config: PathLike | None = None,
    device: str = "auto",
    **settings: Any,
) -> "Model":
    """Learn `data`, from scratch or on top of `from_run`, and save to `out` if given.

    The options are those of `bicrcl-train`. Any setting of `Config` may be a keyword, such as
    `preset`, `backbone`, `depth`, `epochs` or `seed`; keywords beat the `config` file.
    """
    from bicrcl.config import continued_config, new_config
    from bicrcl.tasks import read_lesson

    if out is not None:
        check_output(Path(out))
    if from_run is None:
        chosen = new_config(config, settings)
    else:
        if out is not None and Path(out).resolve().is_relative_to(Path(from_run).resolve()):
            raise BicrclError(f"{out}: lies inside {from_run}, which must not change")
        chosen = continued_config(Path(from_run), config, settings)
    lesson = read_lesson(data, chosen.seed, tasks, task_sizes, class_order, images, test)

    from bicrcl.model import Model

    model = (
        Model(chosen, device) if from_run is None else Model.open(from_run, device, config=chosen)
    )
    model.learn_lesson(lesson)
    if out is not None:
        model.save(out)
    return model


def load(
    path: PathLike,
    *,
    device: str = "auto",
    precision: str = "auto",
    backbone: PathLike | None = None,
) -> "Model | Bundle | Remote":
    """Open a run, a bundle (`BUNDLE@3` names a version) or a server's URL.

    For a run, `backbone` says where its backbone has moved to.
    """
    folder, served = Path(path), isinstance(path, str) and "://" in path
    if served or (split_version(path)[0] / BUNDLE_MANIFEST).is_file():
        if precision != "auto" or backbone is not None:
            raise BicrclError(f"{path}: a bundle's precision and backbone are fixed by its export")
        if served:
            from bicrcl.remote import Remote

            return Remote(str(path))
        from bicrcl.bundle import Bundle

        return Bundle(Version.find(path), device)
    if (folder / RUN_MANIFEST).is_file():
        from bicrcl.model import Model

        return Model.open(folder, device, precision, backbone=backbone)
    cause = f"holds no {RUN_MANIFEST} or {BUNDLE_MANIFEST}" if folder.exists() else "does not exist"
    raise BicrclError(f"{folder}: not a run or a bundle: it {cause}")
