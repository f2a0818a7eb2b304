"""Read and mend the Triton configs in a bundle, which its user may have tuned."""

import re
import runpy
from pathlib import Path
from typing import Any

import tritonclient
from google.protobuf import text_format

from bicrcl.errors import BicrclError
from bicrcl.runtime.versions import Version
from bicrcl.utils.storage import replace_file
from bicrcl.utils.text import read_text
from bicrcl_export.bundle.repository import render

# Triton's own schema. Importing the package around it would need a gRPC library too.
SCHEMA = runpy.run_path(str(Path(tritonclient.__path__[0], "grpc", "model_config_pb2.py")))
MAX_FILE_BYTES = 2**20
THREADS = "intra_op_thread_count"
COMMENT = re.compile(r'^(?:[^"#\n]|"[^"\n]*")*(#.*)', re.MULTILINE)


def read_config(path: Path) -> Any:
    try:
        return parse(read_text(path, MAX_FILE_BYTES))
    except text_format.ParseError as error:
        raise BicrclError(f"{path}: not a Triton config: {error}") from error


def parse(text: str) -> Any:
    return text_format.Parse(text, SCHEMA["ModelConfig"]())


def as_bytes(config: Any) -> bytes:
    return text_format.MessageToString(config, use_short_repeated_primitives=True).encode()


def mend(config: Any, fresh: Any) -> None:
    """Take from a `fresh` config what the native ONNX Runtime backend needs, and nothing else.

    Up to format 2 the outputs were declared narrower than the graphs have them, which it refuses,
    and instances and threads were left to its defaults, which crowd each other out.
    """
    if fresh.backend != "onnxruntime":
        return
    dims = {output.name: output.dims for output in fresh.output}
    for output in config.output:
        output.dims[:] = list(dims.get(output.name, output.dims))
    (usual,) = fresh.instance_group
    if not config.instance_group:
        config.instance_group.append(usual)
    for group in config.instance_group:
        group.count = group.count or usual.count
    if config.HasField("dynamic_batching") and not config.dynamic_batching.preferred_batch_size:
        sizes = fresh.dynamic_batching.preferred_batch_size  # else one instance takes the queue
        config.dynamic_batching.preferred_batch_size[:] = [
            size for size in sizes if size <= config.max_batch_size
        ]
    if THREADS not in config.parameters:
        threads = usual.count * int(fresh.parameters[THREADS].string_value)
        instances = sum(group.count for group in config.instance_group)
        config.parameters[THREADS].string_value = str(max(threads // instances, 1))


def mend_version(version: Version) -> list[Path]:
    """In place. Returns the files that changed; their comments move to the top."""
    manifest, changed = version.manifest, []
    for step in manifest.steps:
        config = read_config(path := version.folder(step) / "config.pbtxt")
        before = as_bytes(config)
        mend(config, parse(render(step, version, manifest)))
        if (after := as_bytes(config)) != before:
            comments = COMMENT.findall(read_text(path, MAX_FILE_BYTES))
            replace_file(path, "".join(f"{c}\n" for c in comments).encode() + after, version.shelf)
            changed.append(path)
    return changed
