"""Fill in the Triton model repository around a version's graphs, from `triton_models/`."""

import shutil
from pathlib import Path
from typing import Any

import jinja2

from bicrcl import images
from bicrcl.bundle import GRAPHS, Version
from bicrcl.storage import write_json

MAX_BATCH_SIZE = 64


def triton_models() -> Path:
    """The checkout's folder comes first: an editable install's own copy goes stale."""
    package = Path(__file__).resolve().parent
    checkout = package.parents[1] / "triton_models"
    in_checkout = package.parent.name == "export" and checkout.is_dir()
    return checkout if in_checkout else package.parent / "bicrcl_triton_models"


def write_repository(version: Version, description: dict[str, Any], feature_width: int) -> None:
    source = triton_models()
    for step in ("decode", "labels"):
        version.files(step).mkdir(parents=True)
        shutil.copyfile(source / f"{step}.py", version.files(step) / "model.py")
    shutil.copyfile(images.__file__, version.files("decode") / "images.py")
    settings = {"image_size": description["image_size"], "learners": description["learners"]}
    write_json(version.files("decode") / "settings.json", settings)
    # Class names are the user's text, so they go in JSON and never in a config.
    settings = {"classes": description["classes"], "version": version.number}
    write_json(version.files("labels") / "settings.json", settings)

    ensemble = version.repository / version.name
    (ensemble / "1").mkdir(parents=True)
    (ensemble / "1" / "keep.txt").write_text(
        "Triton needs this folder; archivers drop empty ones.\n"
    )

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(source),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    folders = {step: version.files(step).parent for step in ("decode", *GRAPHS, "labels")}
    for step, folder in {**folders, "ensemble": ensemble}.items():
        config = templates.get_template(f"{step}.pbtxt.j2").render(
            name=folder.name,
            step=version.step,
            max_batch_size=MAX_BATCH_SIZE,
            size=description["image_size"],
            classes=len(description["classes"]),
            feature_width=feature_width,
            kind="KIND_CPU" if description["device"] == "cpu" else "KIND_AUTO",
        )
        (folder / "config.pbtxt").write_text(config)
