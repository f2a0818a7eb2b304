"""Export from end to end. PyTorch is imported late, so that `bicrcl-serve` never loads it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bicrcl.errors import BicrclError
from bicrcl.machine import check_device
from bicrcl.storage import (
    BUNDLE_FORMAT,
    BUNDLE_MANIFEST,
    PathLike,
    atomic_folder,
    check_output,
    write_json,
)

if TYPE_CHECKING:
    from bicrcl.model import Model


def export(
    run: "PathLike | Model",
    out: PathLike,
    *,
    precision: str = "auto",
    name: str = "bicrcl",
    check: PathLike | None = None,
    images: PathLike | None = None,
    device: str = "auto",
    backbone: PathLike | None = None,
) -> dict[str, Any]:
    """Write the bundle `out`, only if it agrees with the run, and return its description.

    The options are those of `bicrcl-export`. `device` names where the bundle will serve.
    """
    check_device(device)
    if precision not in ("auto", "fp32"):
        raise BicrclError(f"precision {precision!r} is not available; choose auto or fp32")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise BicrclError(f"--name {name!r}: use up to 64 letters, digits, '_' and '-'")
    check_output(Path(out))

    import torch

    from bicrcl.bundle import Bundle, Version
    from bicrcl.datasets import read_dataset
    from bicrcl.model import Model
    from bicrcl_export.check import check_bundle, images_to_check
    from bicrcl_export.graphs import write_graphs
    from bicrcl_export.repository import write_repository

    dataset = None if check is None else read_dataset(check, images)
    model = run.on_cpu() if isinstance(run, Model) else Model.open(run, "cpu", backbone=backbone)
    real = None if dataset is None else images_to_check(dataset, model.classes)
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    description = {
        "format": BUNDLE_FORMAT,
        "classes": model.classes,
        "image_size": model.image_size,
        "learners": model.learners.distinct(),
        "precision": "fp32",
        "device": device,
        "backbone": model.config.backbone,
        "backbone_sha256": model.backbone_sha256,
        "depth": model.config.depth,
    }
    with atomic_folder(Path(out)) as draft:
        version = Version(draft, name, 1)
        write_graphs(model, version)
        write_repository(version, description, model.learners.encoder.width)
        version.manifest.parent.mkdir()
        write_json(version.manifest, description)
        description["check"] = check_bundle(model, Bundle(version, "cpu"), real)
        write_json(version.manifest, description)
        write_json(
            draft / BUNDLE_MANIFEST, {"format": BUNDLE_FORMAT, "name": name, "live": version.number}
        )
    return description
