"""Build and run TensorRT engines, with `tensorrt` or `tensorrt-rtx`."""

import importlib
import math
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from bicrcl.config import MAX_BATCH_SIZE
from bicrcl.errors import BicrclError, CheckFailed, listing
from bicrcl.runtime import cuda
from bicrcl.utils.hardware import cache_folder
from bicrcl.utils.progress import log
from bicrcl.utils.storage import replace_file

TUNED_BATCH_SIZE = 32
UNLOADABLE = "TensorRT cannot load it; run bicrcl-release build again"
Shapes = tuple[tuple[int, ...], ...]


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


def knows(trt: Any, sm: int) -> bool:
    """tensorrt-rtx knows only some kinds of GPU: an H100 is not among them."""
    return not hasattr(trt, "ComputeCapability") or hasattr(trt.ComputeCapability, f"SM{sm}")


def build(trt: Any, graph: Path, learners: int, sm: int) -> bytes:
    """A strongly typed engine, for up to MAX_BATCH_SIZE images with so many `learners` each."""
    builder = trt.Builder(logger(trt))
    # TensorRT 10 needs the flag; from 11 on, every network is strongly typed.
    typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if typed is None else 1 << int(typed))
    parser = trt.OnnxParser(network, logger(trt))
    if not parser.parse_from_file(str(graph)):
        errors = [str(parser.get_error(index)) for index in range(parser.num_errors)]
        raise CheckFailed(f"{graph}: TensorRT cannot parse it:{listing(errors)}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        row = [learners if size < 0 else size for size in tuple(tensor.shape)[1:]]
        profile.set_shape(tensor.name, *([n, *row] for n in (1, TUNED_BATCH_SIZE, MAX_BATCH_SIZE)))
    config.add_optimization_profile(profile)
    config.clear_flag(trt.BuilderFlag.TF32)  # what the graph keeps in fp32 must stay so
    if hasattr(config, "set_compute_capability"):  # tensorrt-rtx builds for a GPU by name
        if not knows(trt, sm):
            raise BicrclError(f"tensorrt-rtx {trt.__version__} cannot build for SM{sm}")
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{sm}"), 0)
    path = cache_folder() / f"{trt.__name__}-{trt.__version__}-sm{sm}.timing"
    timings = config.create_timing_cache(path.read_bytes() if path.is_file() else b"")
    if timings is None or not config.set_timing_cache(timings, False):  # damaged, or another GPU's
        config.set_timing_cache(timings := config.create_timing_cache(b""), False)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise CheckFailed(f"{graph}: TensorRT cannot build it; its messages are above")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, bytes(timings.serialize()), path.parent)
    except OSError as error:
        log.warning("%s: the timing cache cannot be saved: %s", path, error.strerror)
    return bytes(plan)


def padded(rows: int) -> int:
    """A CUDA graph is fixed to one batch size, so a few sizes serve for all."""
    return 1 << (rows - 1).bit_length() if rows <= 8 else -(-rows // 8) * 8


class Engine:
    """One engine, with pinned and device memory for its largest batch. `path` is for messages."""

    def __reduce__(self) -> NoReturn:
        raise BicrclError(f"{self._path}: an engine cannot be pickled; load it in each process")

    def __init__(self, trt: Any, path: Path, plan: bytes) -> None:
        cuda.enter_context()
        self._path, self._lock = path, threading.Lock()
        self._runtime = trt.Runtime(logger(trt))
        self._engine = engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise BicrclError(f"{path}: {UNLOADABLE}")
        self._stream = stream = cuda.Stream()
        # The contexts never run at once, so they share one block of memory.
        self._settings, self._kernels = trt.ExecutionContextAllocationStrategy.USER_MANAGED, None
        if hasattr(trt, "CudaGraphStrategy"):
            self._settings, self._kernels = _rtx_settings(trt, engine, self._settings)
        context = self._new_context()
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._inputs = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        # In the graphs' order, which an engine need not keep.
        self._outputs = sorted(set(names) - set(self._inputs))
        for name in self._inputs:
            context.set_input_shape(name, engine.get_tensor_profile_shape(name, 0)[2])
        self._buffers = {
            name: stream.buffer(
                math.prod(context.get_tensor_shape(name)), trt.nptype(engine.get_tensor_dtype(name))
            )
            for name in names
        }
        self._activations = stream.allocate(engine.device_memory_size_v2)
        self._passes: dict[Shapes, tuple[Any, Callable[[], object]]] = {}

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        """An input that the engine holds as a constant is passed over."""
        starts = range(0, len(inputs[self._inputs[0]]), MAX_BATCH_SIZE)
        with self._lock:
            cuda.enter_context()
            parts = [
                self._run([inputs[name][at : at + MAX_BATCH_SIZE] for name in self._inputs])
                for at in starts
            ]
        return [np.concatenate(output) for output in zip(*parts, strict=True)]

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        rows = len(inputs[0])
        shapes = tuple((padded(rows), *array.shape[1:]) for array in inputs)
        if shapes not in self._passes:
            self._passes[shapes] = self._prepare(shapes)
        context, launch = self._passes[shapes]
        for name, array in zip(self._inputs, inputs, strict=True):
            self._buffers[name].view(array.shape)[:] = array  # the padding keeps older rows
        launch()
        self._stream.wait()
        return [
            self._buffers[name].view(context.get_tensor_shape(name))[:rows].copy()
            for name in self._outputs
        ]

    def _prepare(self, shapes: Shapes) -> tuple[Any, Callable[[], object]]:
        """A context for these shapes alone: a change would spoil the graph captured from it."""
        context, stream = self._new_context(), self._stream
        context.set_device_memory(self._activations, self._engine.device_memory_size_v2)
        for name, shape in zip(self._inputs, shapes, strict=True):
            if not context.set_input_shape(name, shape):
                raise BicrclError(f"{self._path}: does not take {name} of shape {shape}")
        for name, buffer in self._buffers.items():
            context.set_tensor_address(name, buffer.address)

        def launch() -> None:
            for name in self._inputs:
                stream.upload(self._buffers[name], context.get_tensor_shape(name))
            if not context.execute_async_v3(stream.handle):
                raise BicrclError(f"{self._path}: TensorRT could not run it; its message is above")
            for name in self._outputs:
                stream.download(self._buffers[name], context.get_tensor_shape(name))

        if self._kernels is not None:
            return context, launch
        launch()  # TensorRT finishes setting up on a first run, which cannot be captured
        stream.wait()
        try:
            return context, stream.capture(launch)
        except BicrclError as error:
            log.warning("%s runs with no CUDA graph: %s", self._path, str(error))
            return context, launch

    def _new_context(self) -> Any:
        if (context := self._engine.create_execution_context(self._settings)) is None:
            raise BicrclError(f"{self._path}: {UNLOADABLE}")
        return context


def _rtx_settings(trt: Any, engine: Any, memory: object) -> tuple[Any, Any]:
    """tensorrt-rtx compiles kernels as it runs and swaps them in, so it captures its own graphs."""
    settings = engine.create_runtime_config()
    settings.set_execution_context_allocation_strategy(memory)
    settings.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
    settings.set_runtime_cache(kernels := settings.create_runtime_cache())
    return settings, kernels
