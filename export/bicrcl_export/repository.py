"""Fill in a version's Triton steps and configs around its graphs, from `triton_models/`."""

import shutil
from pathlib import Path
from typing import Any

from bicrcl import cascade, images
from bicrcl.machine import cores
from bicrcl.storage import checksum, replace_file, write_json, write_manifest
from bicrcl.templates import fill
from bicrcl.versions import ALWAYS_RUN, GRAPHS, MAX_BATCH_SIZE, Version

# Requests that may wait at a step before the next is refused.
QUEUE = {"cpu": 64, "cuda": 1024}
DECODERS = {"cpu": 1, "cuda": 8}
MOST_ENCODERS = 8
GRAPHED_BATCHES = 16  # Triton replays an engine from a CUDA graph, up to this many images


def triton_models() -> Path:
    """The checkout's folder comes first: an editable install's own copy goes stale."""
    package = Path(__file__).resolve().parent
    checkout = package.parents[1] / "triton_models"
    in_checkout = package.parent.name == "export" and checkout.is_dir()
    return checkout if in_checkout else package.parent / "bicrcl_triton_models"


def steps(description: dict[str, Any]) -> list[str]:
    if description["learners"] == "cascade":
        return ["decode", "cascade", *GRAPHS, "labels"]
    # Up to format 2, the graphs had no default for `learner`, and a step supplied it.
    return ["decode", *["learner"] * takes_learner(description), *GRAPHS, "labels"]


def takes_learner(description: dict[str, Any]) -> bool:
    """Whether the encoder and the heads must be told which learners to run."""
    return description["learners"] == "cascade" or description["format"] < 3


def entries(name: str) -> dict[str, str]:
    """The ensembles that clients call, by what they take."""
    return {"image": name, "pixels": f"{name}_pixels"}


def entry_config(version: Version, entry: str) -> Path:
    """Promotion copies it into the repository."""
    return version.shelf / f"{entry}.pbtxt"


def write_version(version: Version, description: dict[str, Any]) -> None:
    """All but the graphs, which must be there: Python steps, configs and the manifest."""
    settings = {key: description[key] for key in ("image_size", "resize")}
    _python_step(version, "decode", settings, *Path(images.__file__).parent.glob("*.py"))
    # Class names are the user's text, so they go in JSON and never in a config.
    settings = {"classes": description["classes"], "version": version.number}
    _python_step(version, "labels", settings)
    if description["learners"] == "cascade":
        settings = {step: version.step(step) for step in ("encoder", "heads")}
        settings["margin"] = description["margin"]
        _python_step(version, "cascade", settings, Path(cascade.__file__))
    write_configs(version, description)
    write_description(version, description)


def write_description(version: Version, description: dict[str, Any]) -> None:
    sha256 = {step: _checksums(version.files(step)) for step in steps(description)}
    write_manifest(version.manifest, description | {"sha256": sha256})


def _checksums(folder: Path) -> dict[str, str]:
    """Engines have their own, since they can be built again."""
    files = (file for file in sorted(folder.rglob("*.*")) if file.suffix != ".plan")
    return {file.relative_to(folder).as_posix(): checksum(file) for file in files}


def write_configs(version: Version, description: dict[str, Any]) -> None:
    for step in steps(description):
        text = render(step, version, description)
        replace_file(version.folder(step) / "config.pbtxt", text.encode(), version.shelf)
    for entry in entries(version.name):
        text = render(entry, version, description)
        replace_file(entry_config(version, entry), text.encode(), version.shelf)


def encoder_shares(cores: int) -> tuple[int, int]:
    """How many instances of the encoder a CPU runs, and the threads of each.

    Instances are faster than threads, which wait for each other at every layer; but each
    holds its own copy of the weights.
    """
    threads = -(-cores // MOST_ENCODERS)
    return cores // threads, threads


def render(model: str, version: Version, description: dict[str, Any]) -> str:
    """The config of one step, or of one entry."""
    device, engines = description["device"], description["engines"]
    instances, threads = encoder_shares(description["cores"] or cores())
    values = {
        "name": entries(version.name).get(model) or version.step(model),
        "step": version.step,
        "max_batch_size": MAX_BATCH_SIZE,
        "size": description["image_size"],
        "classes": len(description["classes"]),
        "feature_width": description["feature_width"],
        "cascade": description["learners"] == "cascade",
        "always_run": len(ALWAYS_RUN[description["learners"]]),
        "takes_learner": takes_learner(description),
        "flags": description["format"] >= 2,  # format 1 has no `unfamiliar`
        "has_qdq": (description["target"], description["precision"]) == ("tensorrt", "int8"),
        "encoder_instances": instances,
        "encoder_threads": threads,
        "graphed_batches": GRAPHED_BATCHES,
        "gpu": device == "cuda",
        "plan": bool(engines) and engines["builder"] == "tensorrt",
        "queue": QUEUE[device],
        "decoders": description["options"]["decoders"] or DECODERS[device],
    }
    return fill(triton_models() / f"{model}.pbtxt.j2", values)


def _python_step(version: Version, step: str, settings: dict[str, Any], *modules: Path) -> None:
    folder = version.files(step)
    folder.mkdir(parents=True)
    shutil.copyfile(triton_models() / f"{step}_step.py", folder / "model.py")
    for module in modules:
        copy = folder / module.relative_to(Path(cascade.__file__).parent)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(module, copy)
    write_json(folder / "settings.json", settings)
