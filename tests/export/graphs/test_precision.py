import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bicrcl
from bicrcl.errors import CheckFailed
from bicrcl.nn.int8 import FixedLinear
from bicrcl.nn.rounding import cpu_reach, gpu_reach, round_filters, round_weights
from bicrcl.runtime.sessions import Session
from bicrcl.runtime.versions import Version
from bicrcl_export import export
from bicrcl_export.graphs.quantise import allow_for_rounding
from bicrcl_export.options import Options
from bicrcl_export.verify import losses
from support import assert_configs_fit, logit_error, some_pixels, write_timm_backbone


def load_graph(bundle, step="encoder"):
    return onnx.load(Version.find(bundle).graph(step))


@given(st.integers(0, 999), st.booleans(), st.booleans())
@torch.no_grad()
def test_rounding_is_small_and_exact_for_the_mean_input(seed, centred, smooth):
    torch.manual_seed(seed)
    linear = torch.nn.Linear(40, 7)
    x = torch.randn(200, 40) * torch.rand(40).pow(3) + torch.randn(40)
    x[:, 0] = 0  # a channel that no image has used
    ranges = torch.stack([x.amin(0), x.amax(0), x.mean(0)])
    centre = ranges[:2].mean(0) if centred else 0
    r = round_weights(linear, ranges, cpu_reach, centre, smooth)
    inputs = (x - centre) * r.factor
    error = inputs @ (r.weight * r.scale) + r.bias - linear(x)
    assert error.mean(0).abs().max() < 1e-4
    assert error.std() < 0.05 * linear(x).std(0).mean()
    assert (r.low, r.high) == pytest.approx((inputs.min().item(), inputs.max().item()), abs=1e-5)


@torch.no_grad()
def test_no_scale_is_zero_in_fp16():
    linear = torch.nn.Linear(4, 3)
    linear.weight[0] = 0
    assert (
        round_weights(linear, torch.tensor([[-1.0], [1], [0]]).expand(3, 4), gpu_reach)
        .scale.half()
        .all()
    )


def test_int8_products_cannot_saturate_on_a_cpu_without_vnni(versions):
    graph = load_graph(f"{versions}@2").graph
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    used = [weights[n.input[1]] for n in graph.node if n.op_type == "MatMulIntegerToFloat"]
    assert len(used) == 1 + 12 + 3 and max(matrix.max() for matrix in used) > 100
    assert all(255 * np.abs(m[1:].astype(int) + m[:-1]).max() <= 32767 for m in used)


@given(st.integers(0, 999))
def test_rounded_filters_are_exact_on_an_even_patch_and_cannot_saturate(seed):
    weight = torch.randn(64, 3, 5, generator=torch.Generator().manual_seed(seed)) ** 3
    steps, scale = round_filters(weight)
    assert (steps[1:].int() + steps[:-1]).abs().max() <= 128
    error = steps.view(weight.shape) - weight / scale
    assert error.abs().max() <= 1.001 and error.sum(0).abs().max() <= 0.501


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_an_int8_result_does_not_depend_on_its_batch(versions, threads):
    graph, pixels = Version.find(f"{versions}@2").graph("encoder"), some_pixels(24)
    pixels[::3], pixels[1::6] = 0, 255
    inputs = {"pixels": pixels, "learner": np.tile(np.int32([0, 1]), (24, 1))}
    (alone,) = Session(graph, 2, split=True).run(inputs)
    np.testing.assert_array_equal(Session(graph, threads).run(inputs)[0], alone)


def test_with_no_options_a_cpu_gets_int8_and_the_runs_logits(train, data, files, tmp_path):
    write_timm_backbone(tmp_path / "backbone", depth=8)
    model = train(data, backbone=tmp_path / "backbone", tasks=2)
    made = export(model, tmp_path / "bundle", device="cpu")
    assert (made["precision"], made["learners"]) == ("int8", "both")
    assert logit_error(model, bicrcl.load(tmp_path / "bundle"), files) < 0.03
    stored = {
        t.name: t.data_type for t in load_graph(tmp_path / "bundle", "heads").graph.initializer
    }
    assert stored["product.product.weight"] == onnx.TensorProto.INT8 and "projection" not in stored


def test_fp16_keeps_norms_and_heads_in_fp32(run, files, tmp_path):
    export(run, tmp_path / "bundle", precision="fp16", learners="conservative")
    for step, operator, kinds in [
        ("encoder", "LayerNormalization", {1}),
        ("heads", "MatMul", {1}),
        ("encoder", "Gelu", {10}),
    ]:
        graph = load_graph(tmp_path / "bundle", step).graph
        types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
        assert {types[n.output[0]] for n in graph.node if n.op_type == operator} == kinds
    model, bundle = bicrcl.load(run, device="cpu"), bicrcl.load(tmp_path / "bundle")
    expected = model.scores(pixels := some_pixels(5)).logits[:, :1]
    np.testing.assert_allclose(bundle.scores(pixels).logits, expected, atol=0.02)
    assert [(r["radical_ran"], r["disagreement"]) for r in bundle.predict(files[0])] == [
        (False, None)
    ]
    encoder = assert_configs_fit(Version.find(tmp_path / "bundle"))["encoder"]
    assert (encoder.backend, encoder.instance_group[0].kind) == ("onnxruntime", 1)  # KIND_GPU


def test_int8_that_loses_accuracy_gives_way_to_fp32(run, data, tmp_path):
    model = bicrcl.load(run, device="cpu")
    for ranges in model.state.ranges.values():
        ranges[2] = 3000  # a wrong mean shifts every output
    options = {"learners": "both", "check": data / "test", "same_labels": 0}
    with pytest.raises(CheckFailed, match=r"int8, both: accuracy falls.*recall of"):
        export(model, tmp_path / "bundle", precision="int8", **options)
    assert not list(tmp_path.iterdir())


def test_a_broken_int8_graph_gives_way_to_fp32(run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        FixedLinear, "hand_factor_to", lambda self, *_: setattr(self, "factor", None)
    )
    made = export(run, tmp_path / "bundle", device="cpu", learners="both", same_labels=0)
    assert made["precision"] == "fp32"
    assert "features differ" in made["check"]["candidates"][0]["refused"]


@pytest.mark.parametrize(
    ("rows", "refused"),
    [
        ([(1000, 990, 988), (1000, 990, 990)], None),
        ([(1000, 990, 975), (1000, 990, 990)], "accuracy"),
        ([(1000, 990, 990), (10, 10, 9)], "balanced"),
        ([(100, 50, 90), (20, 20, 18)], "recall of 1"),
        ([(40, 40, 39)] + [(40, 40, 40)] * 7, None),
    ],
    ids=["noise", "all classes", "a rare class", "hidden by a gain", "one image"],
)
def test_a_rare_class_does_not_pay_for_the_speed(rows, refused):
    images, *right = np.array(rows).T
    found = {"per_class": {str(i): {"images": n} for i, n in enumerate(images)}}
    for who, counts in zip(("run", "bundle"), right, strict=True):
        found[f"{who}_accuracy"] = 100 * counts.sum() / images.sum()
        found[f"{who}_balanced_accuracy"] = 100 * (counts / images).mean()
        for row, recall in zip(found["per_class"].values(), 100 * counts / images, strict=True):
            row[f"{who}_recall"] = recall
    problems = losses(found, 0.5)
    assert refused in problems[0] if refused else not problems


@pytest.mark.parametrize(
    ("options", "gpu_here", "radical_cost", "expected"),
    [
        ({}, False, 0.9, "int8, cascade"),
        ({}, False, 0.01, "int8, both"),
        ({}, False, None, "int8, conservative"),
        ({}, True, 0.9, "fp16, both"),
        ({"device": "cpu"}, True, 0.9, "int8, cascade"),
        ({"precision": "int8"}, True, 0.9, "int8, cascade"),
        ({"precision": "fp32"}, False, 0.9, "fp32, both"),
        ({"target": "tensorrt"}, False, 0.9, "fp16, both"),
    ],
)
def test_the_fast_path_for_each_device(options, gpu_here, radical_cost, expected):
    assert str(Options(**options).on(gpu_here).candidates(radical_cost, False)[0]) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "did you mean 'int8'"),
        ({"precision": "int8", "device": "cuda"}, "--target tensorrt"),
        ({"target": "tensorrt", "device": "cpu"}, "--device cuda"),
        ({"max_drop": float("nan")}, "max.drop"),
        ({"decoders": 0}, "decoders"),
        ({"stage": True}, "--update"),
        ({"update": True}, "not a bundle"),
    ],
)
def test_wrong_options_are_refused_at_once(tmp_path, options, message):
    with pytest.raises(bicrcl.BicrclError, match=message):
        export(tmp_path / "no run", tmp_path / "bundle", **options)


def test_the_typical_leverage_grows_by_that_of_the_rounding(run):
    heads = bicrcl.load(run, device="cpu").network.heads
    before = float(heads.familiarity.typical)
    growth = [
        float(allow_for_rounding(heads, variance).familiarity.typical) - before
        for variance in (0, 1e-4, 4e-4)
    ]
    assert growth[0] == 0 < growth[1] == pytest.approx(growth[2] / 4, rel=0.1)
    assert heads.familiarity.typical == before
