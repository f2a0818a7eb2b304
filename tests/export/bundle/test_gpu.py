"""Bundles on a real GPU, against their own graphs on the CPU."""

import numpy as np
import pytest

import bicrcl
from bicrcl.runtime.backends import TensorRT
from bicrcl.runtime.sessions import has_cuda
from bicrcl.runtime.versions import Version
from bicrcl_export import export
from support import probabilities

pytestmark = pytest.mark.gpu
KINDS = [("fp16", "cascade"), ("int8", "both"), ("fp32", "conservative")]


def assert_the_cpus_answers(bundle, files, runtime):
    on_gpu, on_cpu = (bicrcl.load(bundle, device=device) for device in ("cuda", "cpu"))
    assert (on_gpu.device, on_gpu.runtime) == ("cuda", runtime)
    expected = probabilities(on_cpu.predict(files * 3))
    for batch_size in (1, 7, 72, 7):
        found = probabilities(on_gpu.predict(files * 3, batch_size))
        np.testing.assert_allclose(found, expected, atol=0.05)


@pytest.mark.parametrize(("precision", "learners"), [KINDS[0], KINDS[2], ("fp16", "both")])
def test_onnx_runtime_gives_the_cpus_answers(run, files, tmp_path, precision, learners):
    if not has_cuda():
        pytest.skip("needs onnxruntime-gpu")
    export(run, tmp_path / "bundle", precision=precision, learners=learners, device="cuda")
    assert_the_cpus_answers(tmp_path / "bundle", files, "ONNX Runtime")


@pytest.mark.parametrize("builder", TensorRT.builders, ids=lambda builder: builder.name)
@pytest.mark.parametrize(("precision", "learners"), KINDS)
def test_engines_give_the_graphs_answers(
    run, data, files, tmp_path, monkeypatch, builder, precision, learners
):
    monkeypatch.setattr(TensorRT, "builders", (builder,))
    if lack := TensorRT().lacks():
        pytest.skip(f"{builder.name}: {lack}")
    export(
        run,
        tmp_path / "bundle",
        target="tensorrt",
        precision=precision,
        learners=learners,
        check=data,
    )
    assert Version.find(tmp_path / "bundle").manifest.engines.builder == builder.name
    assert_the_cpus_answers(tmp_path / "bundle", files, "TensorRT")
