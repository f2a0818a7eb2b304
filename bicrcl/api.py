"""The package's two verbs. Each imports what it needs when called, to keep start-up short."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bicrcl.errors import BicrclError
from bicrcl.storage import BUNDLE_MANIFEST, RUN_MANIFEST, PathLike, check_output, read_json
from bicrcl.versions import Version, split_version
from bicrcl.workspace import UNFINISHED, begun_with, check_destination

if TYPE_CHECKING:
    from bicrcl.bundle import Bundle
    from bicrcl.config import Config
    from bicrcl.model import Model
    from bicrcl.relabelling import Changes, Renames
    from bicrcl.remote import Remote


def train(
    data: PathLike | None = None,
    out: PathLike | None = None,
    *,
    from_run: PathLike | None = None,
    rename: "Renames | None" = None,
    retire: Iterable[str] | str | None = None,
    resume: bool = False,
    config: PathLike | None = None,
    device: str = "auto",
    **options: Any,
) -> "Model":
    """Learn `data`, from scratch or on top of `from_run`, and save to `out` if given.

    The options are those of `bicrcl-train`, such as `tasks`, `test` or `group_by`. Any setting of
    `Config` may be one too, such as `preset`, `backbone` or `epochs`; they beat the `config` file.
    `rename` and `retire` change the labels of `from_run` first, and need no `data`.
    """
    from bicrcl.config import (
        Config,
        continued_config,
        new_config,
        override,
        stored_config,
        with_changes,
    )
    from bicrcl.relabelling import plan_changes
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
    changes: Changes = {}
    if folder is not None and resume and (begun := begun_with(folder)):
        about_data = begun["options"] | about_data
        changes = begun.get("changes", {})
        base = base or (Path(begun["from_run"]) if begun["from_run"] else None)
        chosen = with_changes(override(Config(), begun["config"]), config, options)
    elif base is None:
        chosen = new_config(config, options)
    else:
        chosen = continued_config(base, config, options)
    if rename or retire:
        if base is None:
            raise BicrclError("--rename and --retire need --from RUN, the run whose labels change")
        stored_config(base)
        changes = plan_changes(read_json(base / RUN_MANIFEST)["classes"], rename, retire)
    if data is None:
        if base is None or not changes:
            raise BicrclError("DATA is missing; only --rename and --retire, with --from, need none")
        if about_data:
            flag = min(about_data).replace("_", "-")
            raise BicrclError(f"--{flag} needs DATA to learn; bicrcl-eval scores a run")
        return _relabel(base, changes, chosen, folder, device)
    lesson = LessonOptions(**about_data).read(data, chosen.seed)

    from bicrcl.training import train_lesson

    return train_lesson(lesson, changes, chosen, folder, base, device, resume)


def _relabel(
    base: Path, changes: "Changes", config: "Config", out: Path | None, device: str
) -> "Model":
    from bicrcl.model import Model

    if out is not None and (out / RUN_MANIFEST).is_file():  # --resume, with nothing left to do
        done = Model.open(out, device, backbone=config.backbone)
        if done.tasks[-1].relabelled[-1:] == [changes]:
            return done
    if out is not None:
        check_output(out)
    model = Model.open(base, device, config=config)
    model.apply(changes)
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
    if (folder / UNFINISHED).is_dir():
        raise BicrclError(f"{folder}: is unfinished; bicrcl-train with --resume goes on with it")
    cause = f"holds no {RUN_MANIFEST} or {BUNDLE_MANIFEST}" if folder.exists() else "does not exist"
    raise BicrclError(f"{folder}: not a run or a bundle: it {cause}")
