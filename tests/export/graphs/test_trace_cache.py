import onnx_ir as ir
import pytest
import torch

import bicrcl
from bicrcl.config import Config
from bicrcl.nn.fusion import FindingsFusion, Fusion
from bicrcl.nn.heads import AnalyticHeads
from bicrcl.runtime.backends import REFERENCE
from bicrcl.runtime.sessions import Session
from bicrcl.runtime.versions import Version
from bicrcl_export.graphs import trace_cache
from bicrcl_export.graphs.layers import with_patch_product
from bicrcl_export.graphs.tracing import write_heads
from support import SIZE

SECRET = 0.123456789


@pytest.fixture
def traced(monkeypatch, tmp_path):
    """The modules that were traced, with a cache that starts empty."""
    seen, trace = [], trace_cache._trace
    monkeypatch.setattr(trace_cache, "trace_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(trace_cache, "_trace", lambda m, *rest: seen.append(m) or trace(m, *rest))
    return seen


def fused(temperature=0.1):
    fusion, logits = Fusion(temperature), torch.tensor([[[0.9, 0.1, 0.0], [0.2, 0.7, 0.1]]])
    fusion.calibrated.fill_(SECRET)
    model = trace_cache.graph_of(fusion, ["p", "d"], {"logits": torch.zeros(3, 2, 5)}, classes=3)
    found = Session(ir.to_proto(model).SerializeToString(), 1).run({"logits": logits.numpy()})
    torch.testing.assert_close([*map(torch.tensor, found)], [*fusion(logits)])


def test_other_weights_and_classes_reuse_the_traces(traced, tmp_path):
    features, learner = torch.randn(4, 2, 8), torch.tensor([[0, 1]] * 4, dtype=torch.int32)
    for classes in (3, 1, 7):
        heads = AnalyticHeads(8, 8, Config(projection=16), torch.Generator().manual_seed(classes))
        heads.weights = torch.randn(2, 16, classes)
        write_heads(
            heads, Fusion(0.1), version := Version(tmp_path, "m", classes), "fp32", REFERENCE
        )
        inputs = {"features": features.numpy(), "learner": learner.numpy()}
        logits, _ = Session(version.graph("heads"), 1).run(inputs)
        torch.testing.assert_close(torch.tensor(logits), heads(features, learner)[0])
        for step in ("heads", "fusion"):
            assert ir.load(version.graph(step)).graph.outputs[0].shape[-1] == classes
    assert [type(module) for module in traced] == [AnalyticHeads, Fusion]


def test_a_trace_holds_no_weight_and_gives_way_to_damage_or_a_new_setting(traced, tmp_path):
    fused()
    (file,) = (tmp_path / "cache").iterdir()
    assert torch.tensor(SECRET).numpy().tobytes() not in file.read_bytes()
    file.write_bytes(file.read_bytes()[:-9])
    fused()
    fused()
    assert len(traced) == 2
    fused(temperature=0.5)
    assert len(traced) == 3


@pytest.mark.slow
def test_a_new_trace_and_a_cached_one_give_the_same_bytes(traced, run):
    trained = bicrcl.load(run, device="cpu").network.encoder
    inputs = {"pixels": torch.zeros(3, SIZE, SIZE, 3).byte(), "learner": torch.zeros(3, 2).int()}
    encoder = with_patch_product(trained).folded()
    new, cached = (ir.to_proto(trace_cache.graph_of(encoder, ["features"], inputs)) for _ in "ab")
    assert len(traced) == 1 and new == cached


def test_a_cache_that_cannot_be_written_only_costs_time(traced, tmp_path):
    (tmp_path / "cache").touch()
    fused()
    assert len(traced) == 1


def test_a_fusion_of_findings_is_traced_once_for_each_number_of_them(traced, tmp_path):
    heads = AnalyticHeads(8, 8, Config(projection=16), torch.Generator())
    for number, findings in enumerate((3, 3, 1)):
        fusion, logits = FindingsFusion(0.1), torch.randn(4, 2, findings)
        fusion.threshold, fusion.calibrated = torch.rand(findings, 1), torch.rand(findings) + 0.1
        fusion.offset = number * torch.randn(findings)  # zeros at first, which must not be traced
        heads.weights = torch.randn(2, 16, findings)
        write_heads(heads, fusion, version := Version(tmp_path, "m", number), "fp32", REFERENCE)
        found = Session(version.graph("fusion"), 1).run({"logits": logits.numpy()})
        torch.testing.assert_close([*map(torch.tensor, found)], [*fusion(logits)])
    assert [type(module) for module in traced] == [AnalyticHeads, FindingsFusion, FindingsFusion]
