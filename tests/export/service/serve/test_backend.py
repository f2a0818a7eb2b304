"""Bundles in a plain `tritonserver`. With BICRCL_TEST_TRITON, these hold for NVIDIA's own ONNX
Runtime backend; without, for our stand-in, which must therefore be as strict."""

import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import bicrcl
from bicrcl.migrations import THREADS
from bicrcl.runtime.client import Client
from bicrcl.runtime.manifest import Index
from bicrcl.runtime.versions import Version
from bicrcl_bench.speed.traffic import send_traffic
from bicrcl_export import export
from bicrcl_export.bundle import releases
from bicrcl_export.bundle.configs import read_config
from bicrcl_export.bundle.publishing import write_index
from bicrcl_export.bundle.repository import write_version
from serving import (
    assert_same_answers,
    assert_takes_standard_calls,
    infer,
    needs_triton,
    plain_triton,
    relay_before,
    serve,
)
from support import ROOT, assert_configs_fit, command, contents, probabilities

FIXTURES = ROOT / "tests" / "fixtures"
FORMATS = sorted(path.name for path in FIXTURES.glob("format*"))
FAULTS = {
    "narrow_output": ("dims: [-1, 6]", "dims: [2, 6]", "'logits'"),
    "wide_output": ("dims: [-1, 6]", "dims: [-1, -1]", "'logits'"),
    "wide_input": ("TYPE_FP32 dims: [2, 32] }\n", "TYPE_FP32 dims: [2, -1] }\n", "'features'"),
    "output_type": ('"logits" data_type: TYPE_FP32', '"logits" data_type: TYPE_FP16', "'logits'"),
    "unknown_output": ('"unfamiliarity"', '"novelty"', "'novelty'"),
    "extra_input": (
        "backend:",
        'input { name: "learner" data_type: TYPE_INT32 dims: [2] } backend:',
        "expects 2 inputs",
    ),
    "mode": (
        f'{THREADS}" value {{ string_value: "1',
        'execution_mode" value { string_value: "7',
        "7",
    ),
}


def as_version_2(fixture, name, folder):
    """A released bundle as if it had been updated once, and by a name of its own."""
    for path in (FIXTURES / fixture / "bundle").rglob("*.*"):
        old = path.relative_to(FIXTURES / fixture / "bundle").as_posix()
        new = old.replace("bicrcl", name).replace("_v1", "_v2").replace("versions/1", "versions/2")
        (folder / new).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / new)
        if path.suffix == ".pbtxt":
            (folder / new).write_text(
                path.read_text().replace("bicrcl", name).replace("_v1", "_v2")
            )
    write_index(folder, Index(name, live=2, history=[], newest=2))
    return Version.find(folder)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Each released format, and a cascade of the first, after `mend`."""
    found = {n: as_version_2(n, n, tmp_path_factory.mktemp(n)) for n in FORMATS}
    found["cascade"] = old = as_version_2("format1", "cascade", tmp_path_factory.mktemp("cascade"))
    shutil.rmtree(old.folder("learner"))
    write_version(old, replace(old.manifest, learners="cascade", margin=0.8))
    old.folder("cascade").rename(old.repository / old.step("cascade"))
    for version in found.values():
        releases.mend(version.bundle)
    return found


@pytest.fixture(scope="module")
def plain(paper_bundle, released, tmp_path_factory):
    """One server for those, a new bundle, and each of the `FAULTS`."""
    repository = shutil.copytree(
        paper_bundle / "triton", tmp_path_factory.mktemp("plain") / "triton"
    )
    for name, (old, new, _) in FAULTS.items():
        path = shutil.copytree(repository / "bicrcl_heads_v1", repository / name) / "config.pbtxt"
        before, _, warmups = (
            path.read_text().replace("bicrcl_heads_v1", name).partition("model_warmup")
        )
        text = before + warmups[warmups.index("output {") :]
        assert old in text
        path.write_text(text.replace(old, new))
    with plain_triton(repository, *(old.repository for old in released.values())) as started:
        yield started


@needs_triton
def test_a_bundle_loads_as_it_is_and_wrong_configs_do_not(plain, paper_bundle, files):
    ports, refused = plain
    assert refused.keys() == FAULTS.keys()
    assert all(cause in refused[name] for name, (*_, cause) in FAULTS.items())
    assert_same_answers(infer(ports, "grpc", files), bicrcl.load(paper_bundle).predict(files))


@needs_triton
@pytest.mark.parametrize("name", [*FORMATS, "cascade"])
def test_a_mended_old_bundle_is_served_as_a_new_one_is(plain, released, files, name):
    expected = bicrcl.load(released[name].bundle).predict(files)
    assert_same_answers(infer(plain[0], "http", files, name), expected, 2)
    assert_takes_standard_calls(plain[0], files, 2, name)


@needs_triton
def test_the_relay_keeps_within_the_windows_that_triton_widens_under_load(plain, files):
    large = [[Path(files[0]).read_bytes().ljust(32_000_000)]]
    with relay_before(plain[0], limit=100_000_000) as (_, near):
        found = send_traffic(Client("http://127.0.0.1"), large, 16, 60, 16, near["grpc"])
    assert found.outcomes == {"answered": 16}


def test_the_stand_in_takes_its_threads_from_the_config(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", Mock())
    backend = runpy.run_path(str(ROOT / "triton_models" / "onnxruntime_backend.py"))
    config = {
        "parameters": {THREADS: {"string_value": "3"}},
        "optimization": {"graph": {"level": -1}},
    }
    options = backend["session_options"](config)
    assert (options.intra_op_num_threads, options.graph_optimization_level.name) == (
        3,
        "ORT_ENABLE_BASIC",
    )
    assert backend["session_options"]({"optimization": {}}).intra_op_num_threads == 0


@pytest.mark.parametrize("name", FORMATS[:4])  # those that need it
def test_mending_keeps_the_checksums_that_a_verdict_names(name, tmp_path):
    version = Version.find(shutil.copytree(FIXTURES / name / "bundle", tmp_path / "bundle"))
    digest = version.manifest.digest
    assert version.folder("labels") / "2" in releases.mend(version.bundle)
    assert bicrcl.load(version.bundle).checksum == digest
    assert_configs_fit(version)
    assert releases.mend(version.bundle) == []


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_mending_keeps_what_was_tuned(name, tmp_path):
    bundle = shutil.copytree(FIXTURES / name / "bundle", tmp_path / "bundle")
    path = Version.find(bundle).folder("encoder") / "config.pbtxt"
    tuned = path.read_text().replace("KIND_CPU }", "KIND_CPU count: 3 }  # for the night's batch")
    path.write_text(tuned.replace("max_queue_size: 64", "max_queue_size: 9"))
    assert f"Mended {path}" in command("bicrcl-release", bundle, "mend").stdout
    encoder = assert_configs_fit(Version.find(bundle))["encoder"]
    assert encoder.instance_group[0].count == 3
    assert encoder.dynamic_batching.default_queue_policy.max_queue_size == 9
    assert "# for the night's batch" in path.read_text()
    assert releases.mend(bundle) == []
    path.write_text("dims: [")
    with pytest.raises(bicrcl.BicrclError, match=f"{path}: not a Triton config: 1:1"):
        releases.mend(bundle)


@needs_triton
@pytest.mark.slow
def test_format_1_is_served_untouched_and_updated_to_fp16(run, files, tmp_path):
    bundle = shutil.copytree(FIXTURES / "format1" / "bundle", tmp_path / "bundle")
    before, old = contents(bundle), Version.find(bundle)
    with serve(bundle) as (process, ports):
        served = bicrcl.load(f"http://127.0.0.1:{ports['http']}").predict(files)
        expected = probabilities(bicrcl.load(bundle).predict(files))
        np.testing.assert_allclose(probabilities(served), expected, atol=1e-4)
        assert_takes_standard_calls(ports, files)
        assert contents(bundle) == before
        export(run, bundle, update=True, precision="fp16", learners="conservative", device="cuda")
        assert any("Serving version 2" in line for line in process.stdout)
        expected = bicrcl.load(bundle, device="cpu").predict(files)
        assert_same_answers(infer(ports, "grpc", files), expected, 2)
    # The old version stays in the repository, so the update has mended it.
    assert read_config(old.folder("heads") / "config.pbtxt").output[0].dims[0] == -1
