"""One ONNX graph on ONNX Runtime."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from typing import Any

import numpy as np
import onnxruntime

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class LoadError(ValueError):
    """The graph cannot be loaded. The message is the cause; the caller knows the name."""


def has_cuda() -> bool:
    return CUDA in onnxruntime.get_available_providers()


def open_on_gpu(
    graph: PathLike[str] | bytes, options: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    providers: list[Any] = [(CUDA, {"use_tf32": 0}), CPU]  # TF32 would not match the run in fp32
    with contextlib.redirect_stdout(sys.stderr):  # both print what they miss, among our results
        onnxruntime.preload_dlls()
        session = onnxruntime.InferenceSession(graph, options, providers)
    if CUDA not in session.get_providers():  # it says so only in its log
        raise LoadError("it fell back to the CPU")
    session.disable_fallback()  # else a pass that fails moves it to the CPU, unknown to us
    return session


class Session:
    """With `split`, a CPU gives each core its own rows whenever there are enough to go round.

    For the encoder that is faster than one pass on all cores, which wait for each other at
    every layer. Each of the two ways holds a copy of the weights, made on first use.
    """

    def __init__(
        self, graph: PathLike[str] | bytes, cores: int, gpu: bool = False, split: bool = False
    ) -> None:
        self._graph, self._cores, self._gpu = graph, cores, gpu
        self._pool = ThreadPoolExecutor(cores) if split and not gpu else None
        self._open: dict[int, onnxruntime.InferenceSession] = {}
        self._lock = threading.Lock()

    def open_meanwhile(self) -> None:
        """Load it in the background. If that fails, `run` will fail too, and say why."""

        def load() -> None:
            with contextlib.suppress(LoadError):
                self._session(self._cores)

        threading.Thread(target=load).start()

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        rows = len(next(iter(inputs.values())))
        if self._pool is None or rows < self._cores:
            return self._session(self._cores).run(None, inputs)
        session = self._session(1)
        singles = ({name: value[[row]] for name, value in inputs.items()} for row in range(rows))
        results = self._pool.map(lambda single: session.run(None, single), singles)
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def _session(self, threads: int) -> onnxruntime.InferenceSession:
        with self._lock:
            if threads not in self._open:
                self._open[threads] = self._load(threads)
            return self._open[threads]

    def _load(self, threads: int) -> onnxruntime.InferenceSession:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # Each graph has its own threads: one that has finished must not spin against the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # TensorRT's Q/DQ pairs must stay float here: fused, they would saturate without VNNI.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        try:
            if self._gpu:
                return open_on_gpu(self._graph, options)
            return onnxruntime.InferenceSession(self._graph, options, [CPU])
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise LoadError(str(error)) from error
