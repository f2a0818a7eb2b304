"""A module as an ONNX graph, by way of a cache of traces.

Tracing is slow, and what it finds depends only on the code and the module's layout. So a trace has
its weights as inputs, and every export fills in its own.
"""

import contextlib
import hashlib
import logging
import sys
import warnings
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript import optimizer
from torch import Tensor, nn

import bicrcl.decisions
import bicrcl.nn
from bicrcl.utils.checksums import with_checksum, without_checksum
from bicrcl.utils.hardware import cache_folder
from bicrcl.utils.storage import replace_file

OPSET = 20  # the newest that every ONNX Runtime and TensorRT we support can read
CLASSES = "classes"
# The axes of each input that may have any size.
OPEN_AXES = {
    "pixels": {0: "batch"},
    "learner": {0: "batch", 1: "learners"},
    "features": {0: "batch", 1: "learners"},
    "logits": {0: "batch", 1: "learners", 2: CLASSES},
    "weights": {2: CLASSES},
    "probabilities": {0: "batch"},
    "unfamiliarity": {0: "batch"},
}
PLAIN = (bool, int, float, str, list, tuple, torch.dtype)


def graph_of(
    module: nn.Module,
    outputs: list[str],
    inputs: dict[str, Tensor],
    classes: int = 0,
    **constants: Tensor,
) -> ir.Model:
    """`inputs` are examples. Those that `constants` names become part of the graph.

    Given `classes`, one trace serves any number of them. Else the examples' number is the graph's.
    """
    axes = {
        name: {
            axis: title for axis, title in OPEN_AXES[name].items() if classes or title != CLASSES
        }
        for name in inputs
    }
    weights = dict(module.eval().named_parameters(remove_duplicate=False))
    tensors = weights | dict(module.named_buffers(remove_duplicate=False))
    path = trace_folder() / f"{_layout_digest(module, tensors, [outputs, axes], inputs)}.trace"
    try:
        content = without_checksum(path.read_bytes())
    except (OSError, ValueError):
        content = ir.to_proto(_trace(module, tensors, outputs, inputs, axes)).SerializeToString()
        with contextlib.suppress(OSError):  # it only saves time
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, with_checksum(content), path.parent)
    # A new trace is read back too. Else its nodes would get other names, and so other checksums.
    model = ir.from_proto(onnx.load_from_string(content))
    _fill(model.graph, tensors | constants, classes)
    return _optimised(model, rewriting=False)


def trace_folder() -> Path:
    return cache_folder() / "traces"


def _trace(
    module: nn.Module,
    tensors: dict[str, Tensor],
    outputs: list[str],
    inputs: dict[str, Tensor],
    axes: dict[str, dict[int, str]],
) -> ir.Model:
    with quiet_exporter():
        program = torch.onnx.export(
            module,
            kwargs=inputs,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=axes,
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    graph = program.model.graph
    for name in [name for name in graph.initializers if name in tensors]:
        value = graph.initializers.pop(name)
        value.const_value = None
        graph.inputs.append(value)
    return _optimised(
        program.model, rewriting=True
    )  # most of that needs no weight, and so is kept too


def _optimised(model: ir.Model, rewriting: bool) -> ir.Model:
    """Rewriting takes most of the time, and finds nothing more once the weights are in."""
    with quiet_exporter():
        # With no size limit, weights are transposed here and not at every start-up.
        limits: Any = {"input_size_limit": sys.maxsize, "output_size_limit": sys.maxsize}
        if not rewriting:
            optimizer.fold_constants(model, **limits)
        optimizer.optimize(model, num_iterations=2 * rewriting, **limits)
    ClearMetadataAndDocStringPass()(model)  # stack traces name local files
    return model


def _fill(graph: ir.Graph, tensors: dict[str, Tensor], classes: int) -> None:
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None and CLASSES in value.shape.dims:
            value.shape = ir.Shape([classes if size == CLASSES else size for size in value.shape])
    for value in [value for value in graph.inputs if value.name in tensors]:
        graph.inputs.remove(value)
        value.const_value = ir.tensor(tensors[str(value.name)].numpy(force=True), name=value.name)
        graph.register_initializer(value)


def _layout_digest(
    module: nn.Module, tensors: dict[str, Tensor], ends: object, inputs: dict[str, Tensor]
) -> str:
    """Of all that tracing depends on."""
    layers = [
        (name, type(layer), sorted((k, v) for k, v in vars(layer).items() if isinstance(v, PLAIN)))
        for name, layer in module.named_modules(remove_duplicate=False)
    ]
    aliases = {id(tensor): name for name, tensor in tensors.items()}
    shapes = [(n, t.shape, t.dtype, aliases.get(id(t))) for n, t in (tensors | inputs).items()]
    return hashlib.sha256(repr([_code_digest(), layers, shapes, ends]).encode()).hexdigest()[:32]


@cache
def _code_digest() -> str:
    digest = hashlib.sha256(repr([*map(version, ("torch", "timm", "onnxscript"))]).encode())
    for package in (bicrcl.nn.__file__, bicrcl.decisions.__file__, __file__):
        for file in sorted(Path(package).parent.glob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


@contextlib.contextmanager
def quiet_exporter() -> Iterator[None]:
    """The exporter warns about its own internals; the check after it is what counts."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
