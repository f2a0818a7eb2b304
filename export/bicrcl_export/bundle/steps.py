"""A version's Python steps: this release's decoder and rules, with the manifest's settings."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bicrcl import images
from bicrcl.decisions import drift, rules
from bicrcl.runtime.manifest import Manifest
from bicrcl.runtime.versions import Version
from bicrcl.utils.storage import flush_tree

RENEWED = "2"  # the numbered folder of a step that was written anew
Files = dict[str, bytes]  # by their paths in a step's numbered folder


def triton_models() -> Path:
    """The checkout's folder comes first: an editable install's own copy goes stale."""
    package = Path(__file__).resolve().parents[1]
    checkout = package.parents[1] / "triton_models"
    in_checkout = package.parent.name == "export" and checkout.is_dir()
    return checkout if in_checkout else package.parent / "bicrcl_triton_models"


def write_steps(version: Version, manifest: Manifest) -> None:
    for step, files in _python_steps(version, manifest).items():
        _write(version.files(step), files)


def renew_steps(version: Version, manifest: Manifest) -> list[Path]:
    """Give it this release's steps, where it was exported with others. Returns what was written.

    They go in a folder `2`, which Triton prefers to `1`. The exported files stay as they are, and
    with them the version's checksums and the verdicts that name those.
    """
    written = []
    for step, files in _python_steps(version, manifest).items():
        renewed = version.folder(step) / RENEWED
        if not _holds(renewed if renewed.exists() else version.files(step), files):
            _write(draft := version.shelf / f"{step}.draft", files)
            flush_tree(draft)
            shutil.rmtree(renewed, ignore_errors=True)
            written.append(draft.rename(renewed))
    return written


def _python_steps(version: Version, manifest: Manifest) -> dict[str, Files]:
    decoder = {f"images/{path.name}": path for path in Path(images.__file__).parent.glob("*.py")}
    deciding = {"rules.py": Path(rules.__file__)}
    counting = {name: triton_models() / name for name in ("counters.py", "sites.py")}
    steps = {
        "decode": _files(
            "decode", decoder, image_size=manifest.image_size, **asdict(manifest.decoding)
        ),
        "labels": _files(
            "labels",
            deciding | counting | {"drift.py": Path(drift.__file__)},
            classes=manifest.classes,  # the user's text, so it goes in JSON and never in a config
            thresholds=manifest.thresholds,
            version=version.number,
            name=version.name,
            screening=manifest.screening and asdict(manifest.screening),
        ),
    }
    if "cascade" in manifest.steps:
        called = {step: version.step(step) for step in ("encoder", "heads")}
        rule = {"margin": manifest.margin, "multi_label": manifest.thresholds is not None}
        steps["cascade"] = _files("cascade", deciding, **called, **rule)
    return steps


def _files(step: str, modules: dict[str, Path], **settings: Any) -> Files:
    sources = modules | {"model.py": triton_models() / f"{step}_step.py"}
    files = {name: path.read_bytes() for name, path in sources.items()}
    return files | {"settings.json": f"{json.dumps(settings, indent=2)}\n".encode()}


def _holds(folder: Path, files: Files) -> bool:
    paths = {folder / name: content for name, content in files.items()}
    return all(path.is_file() and path.read_bytes() == content for path, content in paths.items())


def _write(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
