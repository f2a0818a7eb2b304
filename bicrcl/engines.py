"""Run a bundle's TensorRT engines."""

import importlib
import math
import threading
import weakref
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl import cuda
from bicrcl.errors import BicrclError
from bicrcl.storage import verify_file
from bicrcl.versions import ENGINES, MAX_BATCH_SIZE, Version

BUILDERS = ("tensorrt", "tensorrt-rtx")


def import_builder(builder: str) -> Any:
    """Its module, or None if it is not installed."""
    try:
        return importlib.import_module(builder.replace("-", "_"))
    except ImportError:
        return None


@cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""
    return trt.Logger(trt.Logger.ERROR)


def open_engines(version: Version) -> dict[str, "Engine"]:
    built, gpu = version.describe()["engines"], cuda.find_gpu()
    rebuild = f"run `bicrcl-release {version} build` on this machine"
    trt = import_builder(built["builder"]) if built and built["builder"] in BUILDERS else None
    if gpu is None:
        problem = "needs an NVIDIA GPU, and none was found; --device cpu runs its ONNX graphs"
    elif not built:
        problem = f"has no engines yet; {rebuild}"
    elif trt is None:
        problem = f"needs {built['builder']}; pip install 'bicrcl[{built['builder']}]'"
    elif (built["version"], built["sm"]) != (trt.__version__, gpu.sm):
        problem = (
            f"was built by {built['builder']} {built['version']} for SM{built['sm']}, but this is "
            f"{trt.__version__} on {gpu.name} (SM{gpu.sm}); {rebuild}"
        )
    else:
        paths = {step: version.engine(step, built["builder"]) for step in ENGINES}
        for step, path in paths.items():
            verify_file(path, built["sha256"][step])
        return {step: Engine(trt, path) for step, path in paths.items()}
    raise BicrclError(f"{version}: this TensorRT bundle {problem}")


class Engine:
    """One engine, with device memory for its largest batch."""

    def __init__(self, trt: Any, path: Path) -> None:
        cuda.enter_context()
        self._path, self._lock = path, threading.Lock()
        self._runtime = trt.Runtime(logger(trt))
        self._engine = engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        self._context = None if engine is None else engine.create_execution_context()
        if self._context is None:
            raise BicrclError(f"{path}: TensorRT cannot load it; run bicrcl-release build again")
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._types = {name: np.dtype(trt.nptype(engine.get_tensor_dtype(name))) for name in names}
        self._outputs = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.OUTPUT]
        for name in set(names) - set(self._outputs):
            self._context.set_input_shape(name, engine.get_tensor_profile_shape(name, 0)[2])
        self._memory = {}
        for name in names:
            size = math.prod(self._context.get_tensor_shape(name)) * self._types[name].itemsize
            self._memory[name] = cuda.call("cuMemAlloc", size)
            self._context.set_tensor_address(name, int(self._memory[name]))
        self._stream = cuda.call("cuStreamCreate", 0)
        weakref.finalize(self, _release, list(self._memory.values()), self._stream).atexit = False

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        starts = range(0, len(next(iter(inputs.values()))), MAX_BATCH_SIZE)
        with self._lock:
            cuda.enter_context()
            parts = [
                self._run({name: rows[at : at + MAX_BATCH_SIZE] for name, rows in inputs.items()})
                for at in starts
            ]
        return [np.concatenate(output) for output in zip(*parts, strict=True)]

    def _run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        context: Any = self._context
        inputs = {name: np.ascontiguousarray(a, self._types[name]) for name, a in inputs.items()}
        for name, array in inputs.items():
            if not context.set_input_shape(name, array.shape):
                raise BicrclError(f"{self._path}: does not take {name} of shape {array.shape}")
            where = self._memory[name], array.ctypes.data
            cuda.call("cuMemcpyHtoDAsync", *where, array.nbytes, self._stream)
        if not context.execute_async_v3(int(self._stream)):
            raise BicrclError(f"{self._path}: TensorRT could not run it; its message is above")
        outputs = []
        for name in sorted(self._outputs):  # the graphs' order, which an engine need not keep
            outputs.append(
                array := np.empty(tuple(context.get_tensor_shape(name)), self._types[name])
            )
            where = array.ctypes.data, self._memory[name]
            cuda.call("cuMemcpyDtoHAsync", *where, array.nbytes, self._stream)
        cuda.call("cuStreamSynchronize", self._stream)
        return outputs


def _release(memory: list[object], stream: object) -> None:
    cuda.enter_context()
    for block in memory:
        cuda.call("cuMemFree", block)
    cuda.call("cuStreamDestroy", stream)
