"""A bundle's Triton configs: write them from `triton_models/`, read them, and mend them."""

import json
import re
import runpy
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.field_mask_pb2 import FieldMask

from bicrcl.config import MAX_BATCH_SIZE
from bicrcl.errors import BicrclError
from bicrcl.images import Decoding
from bicrcl.migrations import mend_config
from bicrcl.runtime.manifest import Manifest
from bicrcl.runtime.versions import Version
from bicrcl.utils.formatting import fill
from bicrcl.utils.hardware import cores
from bicrcl.utils.storage import replace_file
from bicrcl.utils.text import read_text
from bicrcl_export.bundle.steps import renew_steps, triton_models

# Requests that may wait at a step before the next is refused.
QUEUE = {"cpu": 64, "cuda": 1024}
DECODERS = {"cpu": 1, "cuda": 8}
MOST_ENCODERS = 8
MAX_FILE_BYTES = 2**20
# What ties a config to its step's files and to the other steps. The rest is the user's to tune.
WIRING = ("input", "output", "ensemble_scheduling", "version_policy")
COMMENT = re.compile(r'^(?:[^"#\n]|"[^"\n]*")*(#.*)', re.MULTILINE)


def entries(name: str) -> dict[str, str]:
    """The ensembles that clients call, by what they take."""
    return {"image": name, "pixels": f"{name}_pixels"}


def entry_config(version: Version, entry: str) -> Path:
    """Promotion copies it into the repository."""
    return version.shelf / f"{entry}.pbtxt"


def published_entries(version: Version) -> dict[str, Path]:
    """The configs of those ensembles in the repository that name its steps."""
    step, found = re.compile(rf"\b{version.step('labels')}\b".encode()), {}
    for entry, model in entries(version.name).items():
        path = version.repository / model / "config.pbtxt"
        if path.is_file() and step.search(path.read_bytes()):
            found[entry] = path
    return found


def write_entry(folder: Path, number: int, config: bytes, scratch: Path) -> None:
    """Make an ensemble serve version `number`, in one step.

    Triton takes a model's version from the name of a folder. The config says which of them counts,
    so the number and the steps change together, and earlier folders can stay.
    """
    draft = folder if folder.exists() else scratch / f"{folder.name}.draft"
    (numbered := draft / str(number)).mkdir(parents=True, exist_ok=True)
    (numbered / "keep.txt").write_text("Triton needs this folder; archivers drop empty ones.\n")
    replace_file(draft / "config.pbtxt", config, scratch)
    draft.rename(folder)


def write_configs(version: Version, manifest: Manifest) -> None:
    """Anew. They describe this release's Python steps, so the version gets those too."""
    renew_steps(version, manifest)
    for model, path in _config_files(version, manifest):
        _save(version, path, render(model, version, manifest).encode())


def stored_configs(version: Version, manifest: Manifest) -> dict[str, Path]:
    """Of each step and entry."""
    steps = {step: version.folder(step) / "config.pbtxt" for step in manifest.steps}
    return steps | {entry: entry_config(version, entry) for entry in entries(version.name)}


def _config_files(version: Version, manifest: Manifest) -> list[tuple[str, Path]]:
    return [*stored_configs(version, manifest).items(), *published_entries(version).items()]


def _save(version: Version, path: Path, config: bytes) -> None:
    if path in published_entries(version).values():
        write_entry(path.parent, version.number, config, version.shelf)
    else:
        replace_file(path, config, version.shelf)


def encoder_shares(cores: int) -> tuple[int, int]:
    """How many instances of the encoder a CPU runs, and the threads of each.

    Instances are faster than threads, which wait for each other at every layer; but each
    holds its own copy of the weights.
    """
    threads = -(-cores // MOST_ENCODERS)
    return cores // threads, threads


def render(model: str, version: Version, manifest: Manifest) -> str:
    """The config of one step, or of one entry."""
    device, backend = manifest.device, manifest.backend
    instances, threads = encoder_shares(manifest.cores or cores())
    values = {
        "name": entries(version.name).get(model) or version.step(model),
        "step": version.step,
        "number": version.number,
        "max_batch_size": MAX_BATCH_SIZE,
        "size": manifest.image_size,
        "tile_microns": manifest.tile_microns,
        "decoding": _decoding(manifest),
        "classes": len(manifest.classes),
        "multi_label": manifest.thresholds is not None,
        "feature_width": manifest.feature_width,
        "cascade": manifest.learners == "cascade",
        "always_run": len(manifest.always_run),
        "takes_learner": manifest.takes_learner,
        "flags": manifest.has_unfamiliarity,
        "refers": manifest.screening is not None,
        "has_qdq": (manifest.precision, backend.int8) == ("int8", "qdq"),
        "encoder_instances": instances,
        "encoder_threads": threads,
        "gpu": device == "cuda",
        "platform": manifest.triton_platform,
        "backend": backend.triton_backend,
        "queue": QUEUE[device],
        "decoders": manifest.options["decoders"] or DECODERS[device],
    }
    return fill(triton_models() / f"{model}.pbtxt.j2", values)


@cache
def schema() -> dict[str, Any]:
    """Triton's own. Importing the package around it would need a gRPC library too."""
    import tritonclient  # a bundle's first export can do without it

    return runpy.run_path(str(Path(tritonclient.__path__[0], "grpc", "model_config_pb2.py")))


def read_config(path: Path) -> Any:
    try:
        return parse(read_text(path, MAX_FILE_BYTES))
    except text_format.ParseError as error:
        raise BicrclError(f"{path}: not a Triton config: {error}") from error


def parse(text: str) -> Any:
    return text_format.Parse(text, schema()["ModelConfig"]())


def as_bytes(config: Any) -> bytes:
    return text_format.MessageToString(config, use_short_repeated_primitives=True).encode()


def _decoding(manifest: Manifest) -> str | None:
    """As quoted JSON, for a client that picks a frame. None if files are shown as stored."""
    plain = manifest.decoding == Decoding(manifest.resize)
    return None if plain else json.dumps(json.dumps(asdict(manifest.decoding)))


def mend(config: Any, model: str, version: Version, manifest: Manifest) -> None:
    """Give a step's or an entry's config this release's wiring, and keep what was tuned."""
    fresh = parse(render(model, version, manifest))
    FieldMask(paths=WIRING).MergeMessage(
        fresh, config, replace_message_field=True, replace_repeated_field=True
    )
    mend_config(config, fresh, manifest.format)


def mend_version(version: Version) -> list[Path]:
    """In place. Returns what changed; a config's comments move to the top."""
    manifest = version.manifest
    configs = [(m, path, read_config(path)) for m, path in _config_files(version, manifest)]
    changed = renew_steps(version, manifest)
    for model, path, config in configs:
        before = as_bytes(config)
        mend(config, model, version, manifest)
        if (after := as_bytes(config)) != before:
            comments = COMMENT.findall(read_text(path, MAX_FILE_BYTES))
            _save(version, path, "".join(f"{c}\n" for c in comments).encode() + after)
            changed.append(path)
    return changed
