import json
from dataclasses import replace
from unittest.mock import Mock

import onnx
import pytest

import bicrcl
from bicrcl.config import PRESETS
from bicrcl.data.datasets import read_dataset
from bicrcl.errors import BicrclError
from bicrcl.evaluation.scoring import evaluate
from bicrcl.images import Decoding
from bicrcl_bench.speed import latency, resnet_peer
from bicrcl_bench.speed.discovery import EAGER
from bicrcl_bench.speed.paper_model import Baseline
from bicrcl_bench.speed.timing import batches, step_times, take_turns
from support import command, json_lines


@pytest.mark.slow
def test_a_run_is_exported_and_timed_beside_every_baseline(
    paper_run, versions, data, tmp_path, monkeypatch
):
    run = paper_run  # its bundle is a cascade
    monkeypatch.setattr(latency, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(latency.hardware, "SIDE", {"cpu": 512})
    flags = ["--data", data, "--batch-sizes", "1,4", "--rounds", 1, "--skip", "compiled,resnet"]
    flags += ["--device", "cpu", "--out", tmp_path / "report", "--json"]
    (report,) = json_lines(command("bicrcl-bench", "latency", run, f"{versions}@2", *flags))
    engines = [EAGER, "stock ONNX export", "stock ONNX export, dynamic int8", f"{run}: PyTorch"]
    engines += [f"{name}: ONNX Runtime CPU, int8, cascade" for name in (run, f"{versions}@2")]
    found = [(row["batch_size"], row["engine"]) for row in report["results"]]
    assert found == [(size, engine) for size in (1, 4) for engine in engines]
    assert all(0 < row["share_of_peak"] < 1 for row in report["results"])
    # The baselines have the run's own weights, so the exact ones score as it does.
    eager, stock, _, ours, bundle, _ = report["engines"]
    assert eager["accuracy"] == stock["accuracy"] == ours["accuracy"] > 90
    assert bundle["peak_memory_bytes"] < eager["peak_memory_bytes"] / 2
    assert report["skipped"][f"{run}: TensorRT fp16"] == "no CUDA GPU is in use"
    assert report["skipped"]["compiled PyTorch fp32"] == "--skip compiled"
    assert json.loads((tmp_path / "report" / "latency.json").read_text()) == report
    assert "p99 ms" in (tmp_path / "report" / "latency.txt").read_text()
    assert (tmp_path / "report" / "latency.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_resnet_peer_learns_real_cells(real_data, tmp_path):
    blood, graph = read_dataset(real_data / "blood"), tmp_path / "resnet.onnx"
    # With 20 images a class, even the unrounded network scores 60, and rounding moves that by 5.
    train, test = blood.part("train"), blood.part("test").per_class(20)
    try:
        resnet_peer.write_graph(train.evenly(8).samples, graph)
    except BicrclError as error:
        pytest.skip(str(error))
    peer = resnet_peer.ResNet(graph, *resnet_peer.fit_head(graph, train))
    assert evaluate(peer, test, "DATA").summary()["accuracy"] > 70
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(graph).graph.node}


def test_the_small_backbone_is_timed_against_the_papers():
    small = Baseline(PRESETS["fast"].backbone, 160, Decoding("simd"), [], "cpu", None)
    assert small.as_in_the_paper() == replace(
        small, backbone=PRESETS["paper"].backbone, image_size=224
    )
    default = replace(small, backbone=PRESETS["default"].backbone, image_size=176)
    assert default.as_in_the_paper() == small.as_in_the_paper()
    assert (other := replace(small, backbone="owner/model")).as_in_the_paper() == other


@pytest.mark.gpu
def test_a_gpu_adds_its_engines(run):
    flags = [
        "--batch-sizes",
        "2",
        "--rounds",
        1,
        "--decoded",
        "--skip",
        "stock,stock-int8",
        "--json",
    ]
    (report,) = json_lines(command("bicrcl-bench", "latency", run, *flags))
    timed = {row["engine"] for row in report["results"]}
    assert {"eager PyTorch fp16", "compiled PyTorch fp16", f"{run}: PyTorch, compiled"} <= timed


def test_engines_take_turns_and_rare_slow_rounds_count():
    calls, failed = [], {}

    def clock(*turns):
        turns = list(turns)
        return lambda batch: calls.append(batch) or turns.pop(0)

    clocks = {EAGER: clock(*[(4, 4)] * 3), "cascade": clock((1, 0), (1, 0), (4, 3))}
    clocks["dies"] = Mock(side_effect=[(1, 0), BicrclError("it died")])
    turns = take_turns(clocks, [(batch,) for batch in batches("abcde", 4, 3)], failed)
    _, row = latency.speeds(turns, 4)
    assert failed == {"dies": "it died"}
    figures = [row[key] for key in ("speedup", "images_per_second", "p50_ms", "radical_share")]
    assert figures == pytest.approx([2, 2, 1000, 0.25])
    assert ["".join(batch) for batch in calls] == ["abcd", "abcd", "eabc", "eabc", "deab", "deab"]


def test_a_bundles_steps_are_timed_and_it_is_left_as_it_was(bundle, files):
    engine = bicrcl.load(bundle)
    before, found = dict(vars(engine)), step_times(engine, files[:3])
    assert list(found) == ["decode", "encoder", "heads", "fusion", "rest"]
    assert found["encoder"] > 0 < found["decode"] and vars(engine) == before
