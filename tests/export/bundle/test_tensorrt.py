"""Engines are really built, for an A100, with no GPU."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import bicrcl
from bicrcl.errors import BicrclError
from bicrcl.runtime import cuda
from bicrcl.runtime.backends import TensorRT
from bicrcl.runtime.engines import build, logger
from bicrcl.runtime.manifest import ALWAYS_RUN
from bicrcl.runtime.versions import Version
from bicrcl_export import export
from bicrcl_export.bundle import builder
from bicrcl_export.bundle.configs import write_configs
from bicrcl_export.graphs.tracing import write_heads
from support import assert_configs_fit, command, logit_error, write_timm_backbone

trt = pytest.importorskip("tensorrt_rtx", reason="needs bicrcl[tensorrt-rtx]")
pytestmark = pytest.mark.slow  # building the engines takes most of a minute


@pytest.fixture(scope="module", autouse=True)
def no_cache_at_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def bundles(run, train, data, tmp_path_factory):
    """Each precision, and both presets, by name: the run's model and its bundle."""
    folder = tmp_path_factory.mktemp("tensorrt")
    write_timm_backbone(folder / "backbone", depth=6, init_values=0.5)
    default = train(data, backbone=folder / "backbone", tasks=2)
    paper = bicrcl.load(run, device="cpu")
    made = {
        "fp16": (paper, "cascade"),
        "int8": (default, "both"),
        "fp32": (default, "conservative"),
    }
    for precision, (model, learners) in made.items():
        asked = {"target": "tensorrt", "precision": precision, "learners": learners}
        export(model, folder / precision, **asked, check=data if precision == "int8" else None)
    return {precision: (model, folder / precision) for precision, (model, _) in made.items()}


@pytest.mark.parametrize("precision", ["fp16", "int8", "fp32"])
def test_every_graph_builds_for_an_a100(bundles, files, precision, tmp_path, monkeypatch):
    model, bundle = bundles[precision]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    version = Version.find(bundle)
    running = len(ALWAYS_RUN[version.manifest.learners])
    for step in ("encoder", "heads", "fusion"):
        assert {o.domain for o in onnx.load(version.graph(step)).opset_import} == {""}
        assert len(build(trt, version.graph(step), running, 80)) > 1000
    assert (tmp_path / "bicrcl" / f"tensorrt_rtx-{trt.__version__}-sm80.timing").exists()
    limit = {"fp32": 1e-4, "fp16": 3e-3, "int8": 0.03}[precision]
    assert logit_error(model, bicrcl.load(bundle, device="cpu"), files) < limit


def test_the_heads_and_the_fusion_of_findings_build_too(findings_run, tmp_path):
    network, version = bicrcl.load(findings_run, device="cpu").network, Version(tmp_path, "any", 1)
    write_heads(network.heads, network.fusion, version, "fp16", TensorRT())
    for step in ("heads", "fusion"):
        assert len(build(trt, version.graph(step), 2, 80)) > 1000


def test_softmax_stays_in_fp32_and_int8_is_symmetric(bundles):
    graph = onnx.load(Version.find(bundles["int8"][1]).graph("encoder")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    safe = [n for n in graph.node if n.op_type in ("Softmax", "LayerNormalization")]
    assert {types[node.output[0]] for node in safe} == {onnx.TensorProto.FLOAT}
    constants = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer}
    zeros = [constants[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert len(zeros) == 6 and all(zero.dtype == np.int8 and zero == 0 for zero in zeros)


def test_an_engine_that_triton_cannot_load_stays_out_of_its_repository(bundles):
    version = Version.find(bundles["fp16"][1])
    built = version.manifest.engines
    assert (built.builder, built.version) == ("tensorrt-rtx", trt.__version__)
    assert (built.sm, built.gpu) == (80, None)
    assert len(list(version.bundle.rglob("*.plan"))) == 2
    assert not list(version.repository.rglob("*.plan"))
    assert assert_configs_fit(version)["encoder"].backend == "onnxruntime"


def test_configs_for_engines_from_tensorrt(bundles, tmp_path):
    version = Version.find(shutil.copytree(bundles["int8"][1], tmp_path / "bundle"))
    write_configs(
        version,
        replace(made := version.manifest, engines=replace(made.engines, builder="tensorrt")),
    )
    configs = assert_configs_fit(version)
    for step in ("encoder", "heads"):
        assert configs[step].platform == "tensorrt_plan"
        assert (
            version.engine(step, "tensorrt")
            == version.repository / configs[step].name / "1/model.plan"
        )
        assert not configs[step].optimization.HasField("cuda")  # its graphs give stale answers
        assert [w.batch_size for w in configs[step].model_warmup] == [1, builder.MAX_BATCH_SIZE]


def test_engines_are_built_later_with_no_pytorch(bundles, tmp_path):
    bundle = shutil.copytree(bundles["fp16"][1], tmp_path / "bundle")
    script = "import sys; sys.modules.update(torch=None, onnx=None)\n"
    script += "from bicrcl_export.cli.release import app; app()"
    arguments = [sys.executable, "-c", script, bundle, "build", "--sm", "86"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert "for SM86; they have not run" in done.stdout, done.stderr
    assert Version.find(bundle).manifest.engines.sm == 86
    assert (
        "cannot build for SM90"
        in command("bicrcl-release", bundle, "build", "--sm", 90, status=2).stderr
    )
    assert "SM86" in command("bicrcl-release", bundle, "list").stdout


def test_one_line_says_what_is_missing(bundles, bundle, files):
    (line,) = command("bicrcl-predict", bundles["fp16"][1], files[0], status=2).stderr.splitlines()
    assert "needs an NVIDIA GPU" in line
    assert "--target tensorrt" in command("bicrcl-release", bundle, "build", status=2).stderr
    with pytest.raises(BicrclError, match=r"bicrcl\[tensorrt\]|an NVIDIA GPU"):
        builder.build_engines(Version.find(bundles["fp16"][1]), "tensorrt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sm": 75}, "for SM75, but.*SM80"),
        ({"version": "0.1"}, "built by .* 0.1 "),
        (None, "no engines"),
    ],
)
def test_a_mismatch_says_how_to_rebuild(bundles, tmp_path, monkeypatch, change, message):
    version = Version.find(shutil.copytree(bundles["fp16"][1], tmp_path / "bundle"))
    made = version.manifest
    version.save_manifest(replace(made, engines=change and replace(made.engines, **change)))
    monkeypatch.setattr(cuda, "find_gpu", lambda: cuda.Gpu("A100", 80))
    with pytest.raises(BicrclError, match=f"{message}.*bicrcl-release .*@1 build"):
        bicrcl.load(version.bundle)


@pytest.mark.slow
def test_attention_becomes_one_kernel_on_an_a100(train, data, tmp_path):
    write_timm_backbone(tmp_path / "backbone", embed_dim=128, img_size=112, depth=2)
    model = train(data, backbone=tmp_path / "backbone", depth="all", epochs=0)
    export(model, tmp_path / "bundle", target="tensorrt")
    assert (
        b"_gemm_mha"
        in Version.find(tmp_path / "bundle").engine("encoder", "tensorrt-rtx").read_bytes()
    )


def test_only_a_cascades_engines_are_told_their_learner(bundles):
    for precision, inputs in (("fp16", ["pixels", "learner"]), ("int8", ["pixels"])):
        network = (maker := trt.Builder(logger(trt))).create_network()
        graph = Version.find(bundles[precision][1]).graph("encoder")
        assert trt.OnnxParser(network, maker.logger).parse_from_file(str(graph))
        assert [network.get_input(i).name for i in range(network.num_inputs)] == inputs


def test_a_gpu_that_the_builder_does_not_know_is_passed_over(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "find_gpu", lambda: cuda.Gpu("H100", 90))
    monkeypatch.setattr(TensorRT, "builders", TensorRT.builders[1:])
    assert export(run, tmp_path / "bundle", target="tensorrt")["engines"] is None
    assert "no engines were built" in caplog.text
    assert "cannot build for this GPU" in TensorRT().lacks()
