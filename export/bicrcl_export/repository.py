"""Fill in a version's Triton steps and configs around its graphs, from `triton_models/`."""

import shutil
from pathlib import Path
from typing import Any

from bicrcl import cascade, images
from bicrcl.storage import checksum, replace_file, write_json, write_manifest
from bicrcl.templates import fill
from bicrcl.versions import ALWAYS_RUN, GRAPHS, MAX_BATCH_SIZE, Version

# Requests that may wait at a step before the next is refused.
QUEUE = {"cpu": 64, "cuda": 1024}
DECODERS = {"cpu": 1, "cuda": 8}


def triton_models() -> Path:
    """The checkout's folder comes first: an editable install's own copy goes stale."""
    package = Path(__file__).resolve().parent
    checkout = package.parents[1] / "triton_models"
    in_checkout = package.parent.name == "export" and checkout.is_dir()
    return checkout if in_checkout else package.parent / "bicrcl_triton_models"


def steps(description: dict[str, Any]) -> list[str]:
    chooser = "cascade" if description["learners"] == "cascade" else "learner"
    return ["decode", chooser, *GRAPHS, "labels"]


def entries(name: str) -> dict[str, str]:
    """The ensembles that clients call, by what they take."""
    return {"image": name, "pixels": f"{name}_pixels"}


def entry_config(version: Version, entry: str) -> Path:
    """Promotion copies it into the repository."""
    return version.shelf / f"{entry}.pbtxt"


def write_version(version: Version, description: dict[str, Any]) -> None:
    """All but the graphs, which must be there: Python steps, configs and the manifest."""
    for step in ("decode", "cascade", "learner", "labels"):
        shutil.rmtree(version.folder(step), ignore_errors=True)
    decoder = Path(images.__file__).parent
    _python_step(
        version, "decode", {"image_size": description["image_size"]}, *decoder.glob("*.py")
    )
    # Class names are the user's text, so they go in JSON and never in a config.
    settings = {"classes": description["classes"], "version": version.number}
    _python_step(version, "labels", settings)
    if description["learners"] == "cascade":
        settings = {step: version.step(step) for step in ("encoder", "heads")}
        settings["margin"] = description["margin"]
        _python_step(version, "cascade", settings, Path(cascade.__file__))
    else:
        _learner_step(version, description)
    write_configs(version, description)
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


def render(model: str, version: Version, description: dict[str, Any]) -> str:
    """The config of one step, or of one entry."""
    device, engines = description["device"], description["engines"]
    values = {
        "name": entries(version.name).get(model) or version.step(model),
        "step": version.step,
        "max_batch_size": MAX_BATCH_SIZE,
        "size": description["image_size"],
        "classes": len(description["classes"]),
        "feature_width": description["feature_width"],
        "cascade": description["learners"] == "cascade",
        "always_run": len(ALWAYS_RUN[description["learners"]]),
        "flags": description["format"] >= 2,  # format 1 has no `unfamiliar`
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


def _learner_step(version: Version, description: dict[str, Any]) -> None:
    """A graph that gives every image the same learners. It reads only the batch's size."""
    import onnx
    import onnx.parser

    learners, size = ALWAYS_RUN[description["learners"]], description["image_size"]
    graph = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        learners (uint8[batch, {size}, {size}, 3] pixels)
            => (int32[batch, {len(learners)}] learner, bool[batch, 1] radical_ran)
        <int32[{len(learners)}] row = {{{str(learners)[1:-1]}}},
         bool[1] ran = {{{len(learners) - 1}}}, int64[1] one = {{1}}>
        {{
            count = Shape<end = 1>(pixels)
            column = Concat<axis = 0>(count, one)
            learner = Expand(row, column)
            radical_ran = Expand(ran, column)
        }}
    """)
    version.files("learner").mkdir(parents=True)
    onnx.save(graph, version.graph("learner"))
