"""The encoder, heads and fusion as ONNX, traced from the modules that training uses."""

import copy

import numpy as np
import onnx_ir as ir
import torch

from bicrcl.nn.encoder import Encoder
from bicrcl.nn.fusion import FindingsFusion, Fusion
from bicrcl.nn.heads import AnalyticHeads
from bicrcl.nn.network import Network
from bicrcl.nn.ranges import Ranges
from bicrcl.runtime.backends import Backend
from bicrcl.runtime.manifest import ENGINES, GRAPHS
from bicrcl.runtime.versions import Version
from bicrcl.utils.progress import log
from bicrcl_export.graphs.integer_layers import IntegerHeads
from bicrcl_export.graphs.layers import with_patch_product, with_traced_attention
from bicrcl_export.graphs.quantise import quantise_for_cpu, quantise_in_pairs
from bicrcl_export.graphs.trace_cache import graph_of

LARGE = 100_000  # weights in a matrix that is worth storing small


def write_encoder(
    network: Network,
    ranges: Ranges,
    spared: list[str],
    version: Version,
    precision: str,
    backend: Backend,
) -> None:
    log.info("Tracing the graphs in %s", precision)
    size = network.encoder.image_size
    pixels = torch.zeros(3, size, size, 3, dtype=torch.uint8)
    learner = torch.zeros(3, 2, dtype=torch.int32)
    encoder = _encoder(network.encoder, ranges, spared, precision, backend)
    model = graph_of(encoder, ["features"], {"pixels": pixels, "learner": learner})
    if precision != "fp32":
        for value in list(model.graph.initializers.values()):
            if value.dtype == ir.DataType.FLOAT and value.const_value.size >= LARGE:  # type: ignore[union-attr]
                _store_small(value, "fp16")
    _save(model, version, "encoder")


def write_heads(
    heads: AnalyticHeads, fusion: Fusion, version: Version, precision: str, backend: Backend
) -> None:
    learner = torch.zeros(3, 2, dtype=torch.int32)
    features = torch.zeros(3, 2, len(heads.projection))
    integer = heads.signs and (precision, backend.int8) == ("int8", "integer")
    heads = IntegerHeads(heads) if integer else copy.deepcopy(heads)
    # The weights go in as an input, so that one trace serves any number of classes.
    weights, heads.weights, classes = heads.weights, torch.zeros(()), heads.weights.shape[-1]
    inputs = {"features": features, "learner": learner, "weights": torch.zeros(2, heads.width, 5)}
    model = graph_of(heads, ["logits", "unfamiliarity"], inputs, classes, weights=weights)
    if precision != "fp32" and not integer:
        # TensorRT takes an int8 constant only as a quantised weight.
        stored = "fp16" if backend.int8 == "qdq" else precision
        _store_small(model.graph.initializers["projection"], stored)
    _save(model, version, "heads")
    # Findings have values of their own in the fusion, and so a trace for each number of them.
    example, classes = (classes, 0) if isinstance(fusion, FindingsFusion) else (5, classes)
    inputs = {"logits": torch.zeros(3, 2, example)}
    _save(graph_of(fusion, ["probabilities", "disagreement"], inputs, classes), version, "fusion")


def copy_graphs(source: Version, target: Version, learners: list[int] | None) -> None:
    """With `learners`, the input `learner` may be left out, and they run on every image."""
    for step in GRAPHS:
        model = ir.load(source.graph(step))
        if learners is not None and step in ENGINES:
            _give_default(model.graph, learners)
        _save(model, target, step)


def _give_default(graph: ir.Graph, learners: list[int]) -> None:
    """An input that is also an initializer is optional. TensorRT takes it for a constant."""
    rows, learner = graph.inputs
    one = ir.node("Constant", [], {"value_ints": [1]}, name="learner.one")
    count = ir.node("Shape", [rows], {"end": 1}, name="learner.count")
    shape = ir.node("Concat", [*count.outputs, *one.outputs], {"axis": 0}, name="learner.shape")
    each = ir.node("Expand", [None, *shape.outputs], name="learner.each")
    for node in (nodes := [one, count, shape, each]):
        node.outputs[0].name = node.name
    each.outputs[0].type, each.outputs[0].shape = learner.type, learner.shape
    ir.convenience.replace_all_uses_with(learner, each.outputs[0])
    each.replace_input_with(0, learner)
    graph.insert_before(graph[0], nodes)
    learner.shape = ir.Shape(["one_or_batch", "learners"])
    learner.const_value = ir.tensor(np.array([learners], np.int32), name=learner.name)
    graph.register_initializer(learner)


def _save(model: ir.Model, version: Version, step: str) -> None:
    version.files(step).mkdir(parents=True)
    ir.save(model, version.graph(step))


def _encoder(
    encoder: Encoder, ranges: Ranges, spared: list[str], precision: str, backend: Backend
) -> Encoder:
    encoder = with_traced_attention(encoder, backend.own_attention)
    if precision == "int8" and backend.int8 == "integer":
        return quantise_for_cpu(encoder, ranges, spared)
    encoder = with_patch_product(encoder)
    if precision == "int8":
        return quantise_in_pairs(encoder, ranges).in_half_precision(torch.float16)
    if precision == "fp16":
        return encoder.folded(torch.float16).in_half_precision(torch.float16)
    return encoder.folded()


def _store_small(value: ir.Value, precision: str) -> None:
    """Round a constant on disk. The runtime widens it again while loading, and computes in fp32."""
    graph, name = value.graph, value.name
    assert graph is not None and value.const_value is not None
    exact = value.const_value.numpy()

    def constant(suffix: str, array: np.ndarray) -> ir.Value:
        made = ir.Value(name=f"{name}.{suffix}", const_value=ir.tensor(array))
        graph.register_initializer(made)
        return made

    step = np.asarray(np.abs(exact).max() / 127, exact.dtype)
    small = (exact / step).round().astype(np.int8) if precision == "int8" else exact.astype("f2")
    nodes = [ir.node("Cast", [constant("small", small)], {"to": ir.DataType.FLOAT})]
    if precision == "int8":
        nodes.append(ir.node("Mul", [nodes[0].outputs[0], constant("step", step)]))
    for node in nodes:
        node.name = node.outputs[0].name = f"{name}.{node.op_type}"
    graph.insert_before(graph[0], nodes)
    ir.convenience.replace_all_uses_with(value, nodes[-1].outputs[0])
    del graph.initializers[str(name)]
