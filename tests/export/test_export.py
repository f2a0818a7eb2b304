import json
import re
import shutil

import numpy as np
import onnx
import pytest
import torch

import bicrcl
from bicrcl.errors import CheckFailed
from bicrcl.runtime.versions import Version
from bicrcl_bench.speed.paper_model import PaperModel
from bicrcl_export import export
from support import (
    ROOT,
    assert_configs_fit,
    command,
    contents,
    probabilities,
    some_pixels,
    write_classes,
    write_timm_backbone,
)


@pytest.mark.parametrize("count", [1, 2, 13])
def test_the_bundle_equals_two_plain_passes_in_any_batch(paper_run, paper_bundle, count):
    pixels = some_pixels(13)
    expected = PaperModel((model := bicrcl.load(paper_run, device="cpu")).network, model.backbone)(
        torch.tensor(pixels)
    )
    assert (expected[0][:, 0] - expected[0][:, 1]).abs().max() > 0.01
    found = bicrcl.load(paper_bundle, device="cpu").scores(pixels[:count])
    for ours, theirs in zip(
        (found.logits, found.probabilities, found.disagreement[:, None]), expected, strict=True
    ):
        np.testing.assert_allclose(ours, theirs[:count], atol=1e-3)


def test_each_row_can_choose_its_learner(bundle):
    model, pixels = bicrcl.load(bundle, device="cpu"), some_pixels(3)
    learner = np.array([[1], [0], [1]], np.int32)
    (features,) = model.run("encoder", pixels=pixels, learner=learner)
    logits, _ = model.run("heads", features=features, learner=learner)
    np.testing.assert_allclose(
        logits[:, 0], model.scores(pixels).logits[[0, 1, 2], [1, 0, 1]], atol=1e-4
    )


def test_the_backbone_is_stored_once_with_wider_mlps(paper_bundle, backbone):
    graph = onnx.load(Version.find(paper_bundle).graph("encoder"))
    assert graph.ir_version <= 10
    assert {o.domain: o.version for o in graph.opset_import} == {"": 20, "com.microsoft": 1}
    shapes = [tuple(tensor.dims) for tensor in graph.graph.initializer]
    assert shapes.count((32, 128 + 2 * 4)) == 2
    assert sum(map(np.prod, shapes)) * 4 < 1.05 * (backbone / "model.safetensors").stat().st_size


def test_the_graphs_hold_no_convolution_and_need_no_learner(bundle):
    graph = onnx.load(Version.find(bundle).graph("encoder")).graph
    assert "Conv" not in {node.op_type for node in graph.node}
    model, pixels = bicrcl.load(bundle, device="cpu"), some_pixels(3)
    (features,) = model.run("encoder", pixels=pixels)
    np.testing.assert_array_equal(
        model.run("heads", features=features)[0], model.scores(pixels).logits
    )


def test_a_bundle_names_no_file_of_this_machine(bundle, data):
    assert not any(t.fingerprints or t.test_fingerprint for t in bicrcl.load(bundle).tasks)
    stored = b"".join(contents(bundle).values())
    for path in (ROOT, data, torch.__path__[0]):
        assert f"{path}/".encode() not in stored


@pytest.mark.parametrize("number", [1, 2])
def test_configs_fit_tritons_schema_and_their_graphs(versions, number):
    assert ("cascade" in assert_configs_fit(Version.find(f"{versions}@{number}"))) == (number == 2)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"depth": 8}, {"tasks": 2}),
        ({}, {"depth": 1, "preset": "paper"}),
        pytest.param(
            {"architecture": "vit_giant_patch14_dinov2"},
            {"tasks": 2, "read_mean_token": [0]},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["default", "one block, one learner", "swiglu"],
)
def test_other_models_export_and_stand_alone(train, data, files, tmp_path, arguments, options):
    write_timm_backbone(tmp_path / "backbone", **arguments)
    model = train(data, backbone=tmp_path / "backbone", **options)
    export(model, tmp_path / "bundle", precision="fp32")
    shutil.rmtree(tmp_path / "backbone")
    found = bicrcl.load((tmp_path / "bundle").rename(tmp_path / "moved")).predict(files)
    np.testing.assert_allclose(probabilities(found), probabilities(model.predict(files)), atol=1e-3)
    assert (found[0]["disagreement"] is None) == ("tasks" not in options)


def test_a_wrong_fold_is_not_published(paper_run, tmp_path, monkeypatch):
    monkeypatch.setattr("bicrcl.nn.encoder.SHARPNESS", 0.1)
    with pytest.raises(CheckFailed, match="logits differ"):
        export(paper_run, tmp_path / "bundle", precision="fp32")
    assert not list(tmp_path.iterdir())


def test_nan_is_not_published(run, tmp_path):
    model = bicrcl.load(run, device="cpu")
    model.network.heads.weights[1, 0, 0] = torch.nan
    with pytest.raises(CheckFailed, match="NaN"):
        export(model, tmp_path / "bundle", precision="int8")
    assert not list(tmp_path.iterdir())


def test_the_command_prints_what_it_checked(run, tmp_path):
    check = write_classes(tmp_path / "check", ["ant", "bee", "cat", "dog"], 3, "val")
    done = command(
        "bicrcl-export", run, "--out", tmp_path / "b", "--check", check, "--name", "cells"
    )
    assert "batch sizes 1, 3, 8" in done.stdout
    assert "Same label on 12 of 12" in done.stdout
    assert re.search(r"\nant +3 +100.00 +100.00\n", done.stdout)
    assert len(re.findall(r"\n(int8|fp32), (both|cascade) +\d", done.stdout)) == 4
    assert "\nChose " in done.stdout
    assert "no image to check for eel, fox" in done.stderr
    assert json.loads((tmp_path / "b" / "bundle.json").read_text())["name"] == "cells"
    assert (tmp_path / "b" / "triton" / "cells" / "config.pbtxt").exists()


def test_a_model_in_another_precision_exports_as_its_run_does(
    paper_run, paper_bundle, files, tmp_path
):
    export(
        bicrcl.load(paper_run, precision="bf16"), tmp_path / "out", precision="fp32", device="cpu"
    )
    assert bicrcl.load(tmp_path / "out").predict(files) == bicrcl.load(paper_bundle).predict(files)
