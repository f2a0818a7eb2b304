"""Export from end to end. PyTorch is imported late, so that `bicrcl-serve` never loads it."""

import os
from pathlib import Path
from typing import Any

from bicrcl.errors import BicrclError, naming_missing_packages
from bicrcl.runtime.backends import backend_for, backends_of
from bicrcl.runtime.versions import live_version
from bicrcl.utils.checksums import BUNDLE_MANIFEST
from bicrcl.utils.storage import check_output, check_output_file
from bicrcl.utils.validation import PathLike, checked
from bicrcl_export.options import Options, Request
from bicrcl_export.threshold import completed


@naming_missing_packages()
@checked
def export(run: Any, out: PathLike, **options: Any) -> dict[str, Any]:
    """Write the bundle `out`, only if it agrees with the run, and return its description.

    `run` is a run's folder, or a model from `bicrcl.train` or `bicrcl.load`.
    The options are those of `bicrcl-export`. `device` names where the bundle will serve.
    """
    asked, stored = settled(Request(**options), Path(out))

    from bicrcl.run.model import Model
    from bicrcl_export.exporting import export_model

    run = getattr(run, "model_", run)  # of a fitted BiCRCLClassifier
    if isinstance(run, str | os.PathLike):
        run = Model.open(run, "cpu", backbone=asked.backbone)
    elif not isinstance(run, Model):
        kind = type(run).__name__
        raise BicrclError(f"run must be a run's folder or a model from bicrcl.train, not {kind}")
    return export_model(run, Path(out), asked, stored)


def settled(asked: Request, out: Path) -> tuple[Request, Options]:
    """With what an update inherits. A wrong call is refused here, before the run is opened."""
    asked.check_together()
    stored, live = asked.given(Options), live_version(out) if asked.update else None
    if asked.single:
        check_output_file(out, ".onnx")
        if out.exists():
            raise BicrclError(f"{out}: already exists; choose another name, or remove it")
        learners = "conservative" if asked.learners == "conservative" else "both"
        stored = {"device": "cpu"} | stored | {"learners": learners}
    elif live:
        if stored.get("name", live.name) != live.name:
            raise BicrclError(f"{out}: its model is {live.name}, and an update cannot rename it")
        device, *others = backends_of(asked.target)
        stored = live.manifest.options | ({} if others else {"device": device}) | stored
    elif (out / BUNDLE_MANIFEST).exists():
        raise BicrclError(f"{out}: already exists; --update adds a version to this bundle")
    else:
        check_output(out)
    options = Options(**stored)
    backend = backend_for(options.target, options.device, options.precision)
    if (options.precision, backend.int8) == ("int8", "qdq") and asked.check is None:
        raise BicrclError(
            f"int8 for {backend.runtime} needs --check DATA, as nothing else measures what it does "
            "to the labels; or choose --precision fp16"
        )
    return completed(asked, live), options
