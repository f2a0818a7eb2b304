"""Export from end to end. PyTorch is imported late, so that `bicrcl-serve` never loads it."""

import inspect
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bicrcl.data.options import ReadingOptions, at_scale
from bicrcl.errors import BicrclError, naming_missing_packages
from bicrcl.runtime.versions import Version
from bicrcl.utils.checksums import BUNDLE_MANIFEST
from bicrcl.utils.storage import (
    check_output,
    check_output_file,
    remove_abandoned,
    scratch_folder,
    write_output_file,
)
from bicrcl.utils.validation import (
    Flag,
    Invalid,
    Names,
    Number,
    PathLike,
    Text,
    checked,
    unknown_option,
    validated,
)
from bicrcl_export.options import UNDECIDED, Candidate, Options, refusals


@naming_missing_packages()
@checked
def export(
    run: Any,
    out: PathLike,
    *,
    precision: str | None = None,
    target: str | None = None,
    learners: str | None = None,
    device: str | None = None,
    decoders: Any = None,
    name: str | None = None,
    check: PathLike | None = None,
    max_drop: Number = 0.5,
    same_labels: Number | None = None,
    positive: Names | None = None,
    threshold: Number | None = None,
    aggregate: Text | None = None,
    no_threshold: Flag = False,
    single: Flag = False,
    update: Flag = False,
    stage: Flag = False,
    force: Flag = False,
    backbone: PathLike | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Write the bundle `out`, only if it agrees with the run, and return its description.

    `run` is a run's folder, or a model from `bicrcl.train` or `bicrcl.load`.
    The options are those of `bicrcl-export`. `device` names where the bundle will serve.
    """
    offered = [*inspect.signature(export).parameters, *ReadingOptions.model_fields]
    if unknown := [
        unknown_option(k, offered) for k in reading if k not in ReadingOptions.model_fields
    ]:
        raise Invalid(*unknown)
    ReadingOptions(**reading)
    if not 0 <= max_drop < math.inf:
        raise BicrclError(f"--max-drop must be a number of points from 0, not {max_drop}")
    if stage and not update:
        raise BicrclError("--stage needs --update: a bundle's first version is always live")
    if force and (stage or not update):
        raise BicrclError("--force is for a version that goes live: --update, without --stage")
    if aggregate is not None and threshold is None:
        raise BicrclError("--aggregate says what groups a --threshold was set on, and needs one")
    update = bool(update)
    asked: dict[str, Any] = {"precision": precision, "target": target, "learners": learners}
    asked |= {"device": device, "decoders": decoders, "name": name, "same_labels": same_labels}
    asked = {key: value for key, value in asked.items() if value is not None}
    options = (
        _single_options(Path(out), update, asked) if single else _options(Path(out), update, asked)
    )
    _check_threshold(Version.find(out) if update else None, positive, threshold, bool(no_threshold))
    live = Version.find(out).manifest if update and check is None else None

    import torch

    from bicrcl.data.datasets import read_dataset
    from bicrcl.decisions.screening import Screening, positive_classes
    from bicrcl.run.model import Model
    from bicrcl.utils.progress import log
    from bicrcl_export.bundle import releases
    from bicrcl_export.bundle.admission import admit, refusals_of
    from bicrcl_export.bundle.builder import build_if_possible
    from bicrcl_export.bundle.publishing import make_live
    from bicrcl_export.bundle.repository import render_card
    from bicrcl_export.graphs.single import single_file
    from bicrcl_export.selection import Selector
    from bicrcl_export.verify import images_to_check

    if not isinstance(run, Model | str | os.PathLike):
        kind = type(run).__name__
        raise BicrclError(f"run must be a run's folder or a model from bicrcl.train, not {kind}")
    model = run.on_cpu() if isinstance(run, Model) else Model.open(run, "cpu", backbone=backbone)
    dataset = (
        None if check is None else read_dataset(check, **at_scale(reading, model.tile_microns))
    )
    screening = None
    if positive is not None and threshold is not None:
        screening = Screening(positive_classes(positive, model.classes), threshold, aggregate)
    real = None if dataset is None else images_to_check(dataset, model)
    if not model.network.heads.familiarity.sensitivity:
        log.warning(
            "no image will be flagged unfamiliar: the run has no threshold until its next task"
        )
    options = options.on(torch.cuda.is_available())
    kept = UNDECIDED if live is None else options.kept_from(live, asked)
    if single:
        remove_abandoned("bicrcl-single-*")
        with scratch_folder("bicrcl-single-") as scratch:
            chosen = Selector(model, options, scratch, 1, screening).choose(real, max_drop, kept)
            write_output_file(Path(out), single_file(chosen, render_card(chosen).decode()))
            return asdict(chosen.manifest) | {"version": 1}
    with releases.new_version(Path(out), options.name, update) as (version, scratch):
        selector = Selector(model, options, scratch, version.number, screening, live)
        chosen = selector.choose(real, max_drop, kept)
        made = Candidate(chosen.manifest.precision, chosen.manifest.learners)
        if live and (cause := refusals(live).get(made)):
            log.warning("%s is unchecked, and was refused for the live version: %s", made, cause)
        build_if_possible(chosen)
        releases.adopt(chosen, version)
        refused = refusals_of(version) if update else []
        if stage:
            for refusal in refused:
                log.warning("%s will be refused promotion, as %s", version, refusal.cause)
        else:
            make_live(version, override=admit(version, refused, bool(force), "is staged instead"))
        return asdict(version.manifest) | {"version": version.number}


def _check_threshold(
    live: Version | None, positive: object, threshold: float | None, no_threshold: bool
) -> None:
    if (positive is None) != (threshold is None):
        raise BicrclError(
            "--positive and --threshold go together; bicrcl-eval --sensitivity finds a threshold"
        )
    if no_threshold and threshold is not None:
        raise BicrclError("choose --threshold or --no-threshold, not both")
    if live and (old := live.manifest.screening) and threshold is None and not no_threshold:
        raise BicrclError(
            f"{live}: refers {', '.join(old.positive)} from {old.threshold}, and a new version "
            "needs its own threshold. Find that with bicrcl-eval RUN DATA --sensitivity, and "
            "pass --positive and --threshold; or pass --no-threshold, to stop answering `refer`"
        )


def _single_options(out: Path, update: bool, asked: dict[str, Any]) -> Options:
    if update or asked.get("target") == "tensorrt" or asked.get("learners") == "cascade":
        raise BicrclError("--single is one ONNX graph: it has no versions, engines or cascade")
    check_output_file(out, ".onnx")
    if out.exists():
        raise BicrclError(f"{out}: already exists; choose another name, or remove it")
    learners = "conservative" if asked.get("learners") == "conservative" else "both"
    return validated(Options, {"device": "cpu"} | asked | {"learners": learners})


def _options(out: Path, update: bool, asked: dict[str, Any]) -> Options:
    if update:
        live = Version.find(out)
        if live.bundle != out:
            raise BicrclError(f"{out}: --update numbers the new version itself; name {live.bundle}")
        if asked.get("name", live.name) != live.name:
            raise BicrclError(f"{out}: its model is {live.name}, and an update cannot rename it")
        gpu = {"device": "cuda"} if asked.get("target") == "tensorrt" else {}
        asked = live.manifest.options | gpu | asked
    elif (out / BUNDLE_MANIFEST).exists():
        raise BicrclError(f"{out}: already exists; --update adds a version to this bundle")
    else:
        check_output(out)
    return validated(Options, asked)
