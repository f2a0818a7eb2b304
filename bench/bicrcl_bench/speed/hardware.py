"""What the machine is, and the most arithmetic that it has been seen to do."""

import contextlib
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
import onnx.parser
import torch

from bicrcl.nn.compute import Compute
from bicrcl.runtime.backends import builders
from bicrcl.utils.hardware import cores
from bicrcl_bench.speed.engines import stock_session
from bicrcl_bench.speed.timing import describe_cpu, timed

PACKAGES = "bicrcl", "torch", "onnxruntime", "onnxruntime-gpu", "openvino"
SIDE = {"cpu": 1536, "cuda": 8192}


def device_type(asked: str) -> str:
    return Compute.choose(asked, "fp32", training=False).device.type


def describe(device: str) -> dict[str, Any]:
    gpu, versions = f"{torch.cuda.get_device_name()}; " if device == "cuda" else "", {}
    for package in (*PACKAGES, *builders()):
        with contextlib.suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {"hardware": gpu + describe_cpu(), "versions": versions}


def matrix_peak(device: str, precision: str) -> float:
    """Operations a second in a large square product: the best of any try, in any library."""
    side = SIDE[device]
    tries: list[Callable[[], object]]
    if device == "cuda":
        dtype = {"fp32": torch.float32, "fp16": torch.float16, "int8": torch.int8}[precision]
        a = (10 * torch.randn(side, side, device=device)).to(dtype)
        product = torch._int_mm if precision == "int8" else torch.mm
        tries = [lambda: product(a, a.T)[0, 0].item()]
    elif precision == "int8":
        tries = [_in_onnx("MatMulInteger", "uint8", np.int8, "int32", side)]
    else:
        b = torch.randn(side, side)
        tries = [lambda: b @ b, _in_onnx("MatMul", "float", np.float32, "float", side)]
    return 2 * side**3 / min(timed(multiply)[0] for multiply in tries for _ in range(12))


def _in_onnx(operator: str, given: str, stored: type, result: str, side: int) -> Callable:
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 20]> product ({given}[{side}, {side}] x) '
        f"=> ({result}[{side}, {side}] y) {{ y = {operator}(x, w) }}"
    )
    numbers = np.random.default_rng(0).integers(0, 64, (side, side))
    model.graph.initializer.append(onnx.numpy_helper.from_array(numbers.astype(stored), "w"))
    session = stock_session(model.SerializeToString(), "cpu", cores())
    x = numbers.astype(np.float32 if given == "float" else np.uint8)
    return lambda: session.run(None, {"x": x})
