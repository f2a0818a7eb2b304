"""A backend is one class in one table."""

import subprocess
import sys

import pytest

from bicrcl.errors import BicrclError
from bicrcl.runtime.backends import backend_for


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
