"""Export from end to end. PyTorch is imported late, so that `bicrcl-serve` never loads it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bicrcl.errors import BicrclError
from bicrcl.storage import BUNDLE_MANIFEST, PathLike, check_output

if TYPE_CHECKING:
    from bicrcl.model import Model
    from bicrcl_export.options import Options


def export(
    run: "PathLike | Model",
    out: PathLike,
    *,
    precision: str | None = None,
    target: str | None = None,
    learners: str | None = None,
    device: str | None = None,
    decoders: int | None = None,
    name: str | None = None,
    check: PathLike | None = None,
    images: PathLike | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    frame: int | None = None,
    max_drop: float = 0.5,
    update: bool = False,
    stage: bool = False,
    backbone: PathLike | None = None,
) -> dict[str, Any]:
    """Write the bundle `out`, only if it agrees with the run, and return its description.

    The options are those of `bicrcl-export`. `device` names where the bundle will serve.
    """
    if not 0 <= max_drop < math.inf:
        raise BicrclError(f"--max-drop must be a number of points from 0, not {max_drop}")
    if stage and not update:
        raise BicrclError("--stage needs --update: a bundle's first version is always live")
    asked = {
        "precision": precision,
        "target": target,
        "learners": learners,
        "device": device,
        "decoders": decoders,
        "name": name,
    }
    options = _options(Path(out), update, {k: v for k, v in asked.items() if v is not None})

    import torch

    from bicrcl.datasets import read_dataset
    from bicrcl.model import Model
    from bicrcl.progress import log
    from bicrcl_export import releases
    from bicrcl_export.builder import build_if_possible
    from bicrcl_export.choice import Chooser
    from bicrcl_export.recall import images_to_check

    dataset = (
        None
        if check is None
        else read_dataset(
            check, images, image_column=image_column, label_column=label_column, frame=frame
        )
    )
    model = run.on_cpu() if isinstance(run, Model) else Model.open(run, "cpu", backbone=backbone)
    real = None if dataset is None else images_to_check(dataset, model)
    if not model.learners.heads.familiarity.sensitivity:
        log.warning(
            "no image will be flagged unfamiliar: the run has no threshold until its next task"
        )
    options = options.on(torch.cuda.is_available())
    with releases.new_version(Path(out), options.name, update) as (version, scratch):
        chosen = Chooser(model, options, scratch, version.number).choose(real, max_drop)
        build_if_possible(chosen)
        releases.adopt(chosen, version)
        if not stage:
            releases.make_live(version)
        return version.describe() | {"version": version.number}


def _options(out: Path, update: bool, asked: dict[str, Any]) -> "Options":
    from bicrcl.versions import Version
    from bicrcl_export.options import Options

    if not update:
        if (out / BUNDLE_MANIFEST).exists():
            raise BicrclError(f"{out}: already exists; --update adds a version to this bundle")
        check_output(out)
        return Options(**asked)
    live = Version.find(out)
    if live.bundle != out:
        raise BicrclError(f"{out}: --update numbers the new version itself; name {live.bundle}")
    if asked.get("name", live.name) != live.name:
        raise BicrclError(f"{out}: its model is called {live.name}, and an update cannot rename it")
    before = Options(**live.describe()["options"])
    if asked.get("target") == "tensorrt":
        before = replace(before, device="cuda")
    return replace(before, **asked)
