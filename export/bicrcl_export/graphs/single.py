"""A version's three graphs as one file, from pixels to probabilities."""

import json

import onnx
import onnx_ir as ir
import torch
from onnx import compose, helper
from torch import Tensor, nn

from bicrcl.decisions import rules
from bicrcl.decisions.screening import Screening
from bicrcl.runtime.manifest import GRAPHS, Manifest
from bicrcl.runtime.versions import Version
from bicrcl_export.graphs.trace_cache import graph_of

SHARED = {"pixels", "features", "logits", "probabilities", "disagreement", "unfamiliarity"}
SHARED |= {"findings", "refer", "refer_reason"}
RESIZE = "the whole image, as 8-bit RGB, to {0} x {0} px with no crop, by Pillow's BICUBIC"


class Findings(nn.Module):
    def __init__(self, thresholds: list[float]) -> None:
        super().__init__()
        self.thresholds = _constant(thresholds)

    def forward(self, probabilities: Tensor) -> Tensor:
        """[N, findings] → whether each image has each."""
        return rules.found(probabilities, self.thresholds)


class Referral(nn.Module):
    positive: Tensor
    threshold: Tensor | None
    thresholds: Tensor | None

    def __init__(self, manifest: Manifest, screening: Screening) -> None:
        super().__init__()
        mask, limit = rules.positive_mask(manifest.classes, screening.positive), screening.threshold
        self.positive = _constant(mask.tolist())
        self.threshold = None if limit is None else _constant([limit])
        self.thresholds = _constant(manifest.thresholds) if manifest.thresholds else None

    def forward(self, probabilities: Tensor, unfamiliarity: Tensor) -> tuple[Tensor, Tensor]:
        """[N, classes] and [N, 1] → whether each image is referred, and why, [N, 1] each."""
        risks = rules.risk(probabilities, self.positive, self.thresholds)[:, None]
        reason = rules.referral(risks, rules.is_unfamiliar(unfamiliarity), self.threshold)
        return reason != rules.CLEARED, reason


def single_file(version: Version, card: str) -> bytes:
    """Its learners must run on every image, so that the graphs have them as their default."""
    manifest, parts = version.manifest, [onnx.load(version.graph(step)) for step in GRAPHS]
    graphs = [_set_apart(part.graph, f"{step}/") for part, step in zip(parts, GRAPHS, strict=True)]
    outputs = [output for graph in graphs[::-1] for output in graph.output]
    inputs = {"probabilities": torch.zeros(3, len(manifest.classes))}
    if manifest.thresholds:
        graphs.append(_traced(Findings(manifest.thresholds), ["findings"], inputs))
    if screening := manifest.screening:
        inputs["unfamiliarity"] = torch.zeros(3, 1)
        graphs.append(_traced(Referral(manifest, screening), ["refer", "refer_reason"], inputs))
    outputs += [output for graph in graphs[len(GRAPHS) :] for output in graph.output]
    whole = helper.make_graph(
        [node for graph in graphs for node in graph.node],
        version.name,
        [graphs[0].input[0]],
        outputs,
        [tensor for graph in graphs for tensor in graph.initializer],
    )
    facts = {
        "classes": json.dumps(manifest.classes),
        "image_size": str(manifest.image_size),
        "resize": RESIZE.format(manifest.image_size),
        "model_card": card,
    }
    if manifest.tile_microns:
        facts["tile_microns"] = repr(manifest.tile_microns)
    if window := manifest.decoding.window:
        facts["ct_window"] = json.dumps(window)
    if manifest.thresholds:
        facts["thresholds"] = json.dumps(manifest.thresholds)
    elif screening:
        facts["threshold"] = repr(screening.threshold)
    if screening:
        facts |= {
            "positive": json.dumps(screening.positive),
            "aggregate": str(screening.pooling),
            "refer_reasons": json.dumps(rules.REASONS),
        }
    opsets = {opset.domain: opset for part in parts for opset in part.opset_import}
    model = helper.make_model(
        whole, opset_imports=opsets.values(), ir_version=parts[0].ir_version, producer_name="bicrcl"
    )
    helper.set_model_props(model, facts)
    return model.SerializeToString()


def _constant(values: list[float]) -> Tensor:
    """In float64, in which the package compares too."""
    return nn.Buffer(torch.tensor(values, dtype=torch.float64))


def _traced(rule: nn.Module, outputs: list[str], inputs: dict[str, Tensor]) -> onnx.GraphProto:
    graph = ir.to_proto(graph_of(rule, outputs, inputs)).graph
    return _set_apart(graph, f"{type(rule).__name__.lower()}/")


def _set_apart(graph: onnx.GraphProto, prefix: str) -> onnx.GraphProto:
    """Every name gets the prefix, but those by which the graphs feed each other."""
    ends = {
        prefix + end.name: end.name for end in (*graph.input, *graph.output) if end.name in SHARED
    }
    graph = compose.add_prefix_graph(graph, prefix, inplace=True)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [ends.get(name, name) for name in names]
    for end in (*graph.input, *graph.output):
        end.name = ends.get(end.name, end.name)
    return graph
