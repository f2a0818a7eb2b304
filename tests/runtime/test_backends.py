"""A backend is one class in one table."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import bicrcl
from bicrcl.errors import BicrclError
from bicrcl.runtime import backends
from bicrcl.runtime.backends import Backend, backend_for
from bicrcl.runtime.versions import Version
from bicrcl_bench.speed.discovery import exports
from bicrcl_export import export
from support import probabilities


class Evaluator:
    def __init__(self, graph):
        model = onnx.load_from_string(graph) if isinstance(graph, bytes) else onnx.load(graph)
        self.evaluator, self.rows = ReferenceEvaluator(model), 0

    def run(self, inputs):
        self.rows += len(inputs["learner"])
        return self.evaluator.run(None, inputs)


class InNumPy(Backend):
    """ONNX's own evaluator, which knows none of ONNX Runtime's operators."""

    target, runtime, triton_backend = "numpy", "NumPy", "python"
    precisions = fast = ("fp32",)
    own_attention = False

    def open(self, step, graph):
        return Evaluator(graph)


def test_a_new_backend_is_exported_run_configured_and_timed(
    paper_run, paper_bundle, files, tmp_path
):
    backends.BACKENDS.append(InNumPy())
    try:
        made = export(paper_run, out := tmp_path / "bundle", target="numpy", learners="both")
        model = bicrcl.load(out)
        assert (made["precision"], model.runtime) == ("fp32", "NumPy")
        before, expected = (
            model.graphs["encoder"].rows,
            bicrcl.load(paper_bundle).predict(files[:3]),
        )
        found = model.predict(files[:3])
        assert model.graphs["encoder"].rows >= before + 3
        np.testing.assert_allclose(probabilities(found), probabilities(expected), atol=1e-3)
        config = Version.find(out).folder("encoder") / "config.pbtxt"
        assert 'backend: "python"' in config.read_text()
        assert "NumPy" in [name for name, *_ in exports(None)]
        with pytest.raises(BicrclError, match="a bundle for numpy cannot run there"):
            bicrcl.load(out, device="cuda")
    finally:
        backends.BACKENDS.pop()
    with pytest.raises(BicrclError, match="unknown target 'numpy'"):
        bicrcl.load(out)


@pytest.mark.parametrize(
    ("asked", "gpu_here", "device"),
    [
        (("onnx", "auto", "auto"), False, "cpu"),
        (("onnx", "auto", "auto"), True, "cuda"),
        (("onnx", "auto", "fp32"), True, "cuda"),
        (("onnx", "auto", "int8"), True, "cpu"),
        (("onnx", "auto", "fp16"), False, "cuda"),
        (("onnx", "cpu", "fp16"), True, "cpu"),
        (("tensorrt", "auto", "fp32"), False, "cuda"),
    ],
)
def test_the_precision_settles_the_device_or_else_the_machine_does(asked, gpu_here, device):
    backend = backend_for(*asked, gpu_here)
    assert (backend.target, backend.device) == (asked[0], device)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (("tensorrt", "cpu"), "--target tensorrt needs --device cuda, not cpu"),
        (("onnx", "cuda", "int8"), "on a GPU needs --target tensorrt; or choose --precision fp16"),
        (("tensort",), "did you mean 'tensorrt'"),
    ],
)
def test_what_no_backend_does_is_refused(asked, message):
    with pytest.raises(BicrclError, match=message):
        backend_for(*asked)


def test_the_names_are_known_with_no_numpy():
    script = "import sys; sys.modules['numpy'] = None\n"
    script += "from bicrcl.runtime.backends import *; print(*targets(), *builders())"
    names = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert names.split() == ["onnx", "tensorrt", "tensorrt", "tensorrt-rtx"]
