"""The package's two verbs. Each imports what it needs when called, to keep start-up short."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from bicrcl.errors import BicrclError
from bicrcl.storage import BUNDLE_MANIFEST, RUN_MANIFEST, PathLike
from bicrcl.versions import Version, split_version
from bicrcl.workspace import UNFINISHED, begun_with, check_destination

if TYPE_CHECKING:
    from bicrcl.bundle import Bundle
    from bicrcl.model import Model
    from bicrcl.remote import Remote


def train(
    data: PathLike,
    out: PathLike | None = None,
    *,
    from_run: PathLike | None = None,
    resume: bool = False,
    config: PathLike | None = None,
    device: str = "auto",
    **options: Any,
) -> "Model":
    """Learn `data`, from scratch or on top of `from_run`, and save to `out` if given.

    The options are those of `bicrcl-train`, such as `tasks`, `test` or `group_by`. Any setting of
    `Config` may be one too, such as `preset`, `backbone` or `epochs`; they beat the `config` file.
    """
    from bicrcl.config import Config, continued_config, new_config, override, with_changes
    from bicrcl.tasks import LessonOptions

    folder, base = (None if path is None else Path(path) for path in (out, from_run))
    if folder is not None:
        if base is not None and folder.resolve().is_relative_to(base.resolve()):
            raise BicrclError(f"{out}: lies inside {from_run}, which must not change")
        check_destination(folder, resume)
    elif resume:
        raise BicrclError("resume needs `out`, the folder of the run to go on with")
    about_data = {key: options.pop(key, None) for key in vars(LessonOptions())}
    about_data = {key: value for key, value in about_data.items() if value is not None}
    if folder is not None and resume and (begun := begun_with(folder)):
        about_data = begun["options"] | about_data
        base = base or (Path(begun["from_run"]) if begun["from_run"] else None)
        chosen = with_changes(override(Config(), begun["config"]), config, options)
    elif base is None:
        chosen = new_config(config, options)
    else:
        chosen = continued_config(base, config, options)
    lesson = LessonOptions(**about_data).read(data, chosen.seed)

    from bicrcl.training import train_lesson

    return train_lesson(lesson, chosen, folder, base, device, resume)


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
    if (folder / UNFINISHED).is_dir():
        raise BicrclError(f"{folder}: is unfinished; bicrcl-train with --resume goes on with it")
    cause = f"holds no {RUN_MANIFEST} or {BUNDLE_MANIFEST}" if folder.exists() else "does not exist"
    raise BicrclError(f"{folder}: not a run or a bundle: it {cause}")
