"""One ONNX graph on ONNX Runtime."""

import contextlib
import ctypes
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import onnxruntime

from bicrcl.utils.hardware import cores

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_SESSIONS: WeakSet["Session"] = WeakSet()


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
        self._graph, self._cores, self._gpu, self._split = graph, cores, gpu, split and not gpu
        self._start()
        _SESSIONS.add(self)

    def _start(self) -> None:
        self._pool, self._lock = ThreadPoolExecutor(self._cores), threading.Lock()
        self._open: dict[int, onnxruntime.InferenceSession] = {}
        self._loader: threading.Thread | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the graph itself, so it answers alike whatever becomes of the folder."""
        graph = self._graph if isinstance(self._graph, bytes) else Path(self._graph).read_bytes()
        return _unpickled, (graph, self._gpu, self._split)

    def open_meanwhile(self) -> None:
        """Load it in the background. If that fails, `run` will fail too, and say why."""

        def load() -> None:
            with contextlib.suppress(LoadError):
                self._session(self._cores)

        self._loader = threading.Thread(target=load)
        self._loader.start()

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        rows = len(next(iter(inputs.values())))
        if not self._split or rows < self._cores:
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


@lru_cache(3)  # one bundle's graphs: a pool of processes sends them again with every call
def _unpickled(graph: bytes, gpu: bool, split: bool) -> Session:
    return Session(graph, cores(), gpu, split)


def _before_fork() -> None:
    """A child would wait for ever for the locks that a loader held in ONNX Runtime."""
    for loader in filter(None, [session._loader for session in _SESSIONS]):
        loader.join()


def _after_fork() -> None:
    """A child has none of its parent's threads, so it opens the graphs again. It never frees the
    parent's, not even at its exit, since that would wait for those threads."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([*session._open.values()]))
        session._start()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
