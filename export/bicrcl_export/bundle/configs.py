"""A bundle's Triton configs: write them from `triton_models/`, read them, and mend them."""

import re
import runpy
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from bicrcl.config import MAX_BATCH_SIZE
from bicrcl.errors import BicrclError
from bicrcl.migrations import mend_config
from bicrcl.runtime.manifest import Manifest
from bicrcl.runtime.versions import Version
from bicrcl.utils.formatting import fill
from bicrcl.utils.hardware import cores
from bicrcl.utils.storage import replace_file
from bicrcl.utils.text import read_text

# Requests that may wait at a step before the next is refused.
QUEUE = {"cpu": 64, "cuda": 1024}
DECODERS = {"cpu": 1, "cuda": 8}
MOST_ENCODERS = 8
MAX_FILE_BYTES = 2**20
COMMENT = re.compile(r'^(?:[^"#\n]|"[^"\n]*")*(#.*)', re.MULTILINE)


def triton_models() -> Path:
    """The checkout's folder comes first: an editable install's own copy goes stale."""
    package = Path(__file__).resolve().parents[1]
    checkout = package.parents[1] / "triton_models"
    in_checkout = package.parent.name == "export" and checkout.is_dir()
    return checkout if in_checkout else package.parent / "bicrcl_triton_models"


def entries(name: str) -> dict[str, str]:
    """The ensembles that clients call, by what they take."""
    return {"image": name, "pixels": f"{name}_pixels"}


def entry_config(version: Version, entry: str) -> Path:
    """Promotion copies it into the repository."""
    return version.shelf / f"{entry}.pbtxt"


def write_configs(version: Version, manifest: Manifest) -> None:
    for step in manifest.steps:
        text = render(step, version, manifest)
        replace_file(version.folder(step) / "config.pbtxt", text.encode(), version.shelf)
    for entry in entries(version.name):
        text = render(entry, version, manifest)
        replace_file(entry_config(version, entry), text.encode(), version.shelf)


def encoder_shares(cores: int) -> tuple[int, int]:
    """How many instances of the encoder a CPU runs, and the threads of each.

    Instances are faster than threads, which wait for each other at every layer; but each
    holds its own copy of the weights.
    """
    threads = -(-cores // MOST_ENCODERS)
    return cores // threads, threads


def render(model: str, version: Version, manifest: Manifest) -> str:
    """The config of one step, or of one entry."""
    device, engines = manifest.device, manifest.engines
    instances, threads = encoder_shares(manifest.cores or cores())
    values = {
        "name": entries(version.name).get(model) or version.step(model),
        "step": version.step,
        "max_batch_size": MAX_BATCH_SIZE,
        "size": manifest.image_size,
        "tile_microns": manifest.tile_microns,
        "classes": len(manifest.classes),
        "feature_width": manifest.feature_width,
        "cascade": manifest.learners == "cascade",
        "always_run": len(manifest.always_run),
        "takes_learner": manifest.takes_learner,
        "flags": manifest.has_unfamiliarity,
        "refers": manifest.screening is not None,
        "reasons": manifest.screening is not None and manifest.refers_unjudged,
        "has_qdq": (manifest.target, manifest.precision) == ("tensorrt", "int8"),
        "encoder_instances": instances,
        "encoder_threads": threads,
        "gpu": device == "cuda",
        "plan": engines is not None and engines.builder == "tensorrt",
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


def mend(config: Any, step: str, version: Version, manifest: Manifest) -> None:
    """Correct the faults that earlier releases wrote into a step's config, and nothing else."""
    mend_config(config, parse(render(step, version, manifest)), manifest.format)


def mend_version(version: Version) -> list[Path]:
    """In place. Returns the files that changed; their comments move to the top."""
    manifest, changed = version.manifest, []
    for step in manifest.steps:
        config = read_config(path := version.folder(step) / "config.pbtxt")
        before = as_bytes(config)
        mend(config, step, version, manifest)
        if (after := as_bytes(config)) != before:
            comments = COMMENT.findall(read_text(path, MAX_FILE_BYTES))
            replace_file(path, "".join(f"{c}\n" for c in comments).encode() + after, version.shelf)
            changed.append(path)
    return changed
