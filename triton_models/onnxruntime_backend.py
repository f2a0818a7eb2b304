"""An `onnxruntime` backend in Python, for the Triton build on PyPI, which has no native one.

`bicrcl-serve` installs it, so that one repository loads there and in NVIDIA's container. It
refuses the configs that the native backend refuses, and takes the same settings from them. Unlike
that, it lets an instance use the cores of the others while they are idle, and goes on to the graphs
that a config's parameter `then` lists.
"""

import fcntl
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils

Config = dict[str, Any]
PROVIDERS = ["CPUExecutionProvider"]
LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
MODES = {"0": "ORT_SEQUENTIAL", "1": "ORT_PARALLEL"}
TYPES = {"float": "fp32", "float16": "fp16", "double": "fp64"}  # the others are named alike
CALM = 3  # passes in a row that an instance must have begun alone, to take the others' cores


class Chain:
    """Graphs in a row. Each takes its inputs by name, from those of the first and from outputs."""

    def __init__(self, paths: list[Path], options: onnxruntime.SessionOptions) -> None:
        self.sessions = [onnxruntime.InferenceSession(path, options, PROVIDERS) for path in paths]

    def run(self, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        for session in self.sessions:
            names = [tensor.name for tensor in session.get_outputs()]
            given = {tensor.name: tensors[tensor.name] for tensor in session.get_inputs()}
            tensors = tensors | dict(zip(names, session.run(names, given), strict=True))
        return tensors


def parameters(config: Config) -> dict[str, str]:
    return {key: value["string_value"] for key, value in config.get("parameters", {}).items()}


def session_options(config: Config) -> onnxruntime.SessionOptions:
    given, options = parameters(config), onnxruntime.SessionOptions()
    options.log_severity_level = 3
    level = LEVELS.get(config["optimization"].get("graph", {}).get("level"), "ORT_ENABLE_ALL")
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    if (mode := given.get("execution_mode", "0")) not in MODES:
        raise ValueError(f"execution_mode must be 0 or 1, not {mode}")
    options.execution_mode = getattr(onnxruntime.ExecutionMode, MODES[mode])
    options.intra_op_num_threads = max(int(given.get("intra_op_thread_count", 0)), 0)
    options.inter_op_num_threads = max(int(given.get("inter_op_thread_count", 0)), 0)
    options.enable_cpu_mem_arena, options.enable_mem_pattern = (
        given.get(key, "1").lower() in ("1", "true", "on")
        for key in ("enable_mem_arena", "enable_mem_pattern")
    )
    return options


def check_tensors(config: Config, chain: Chain) -> None:
    """An input may be narrower than the graph's. An output must be exactly the graph's."""
    inputs = chain.sessions[0].get_inputs()
    outputs = [tensor for session in chain.sessions for tensor in session.get_outputs()]
    if (stated := len(config["input"])) != (needed := len(inputs)):
        raise ValueError(f"the configuration expects {stated} inputs, the model provides {needed}")
    for kind, tensors in (("input", inputs), ("output", outputs)):
        graph = {tensor.name: tensor for tensor in tensors}
        for declared in config[kind]:
            if declared["name"] not in graph:
                raise ValueError(f"unexpected {kind} '{declared['name']}'")
            _check_tensor(declared, graph[declared["name"]], config, exact=kind == "output")


def _check_tensor(declared: Config, tensor: Any, config: Config, exact: bool) -> None:
    name, batched = f"tensor '{tensor.name}'", config["max_batch_size"] > 0
    if declared.get("optional") and batched:
        raise ValueError(f"{name}: a model that batches cannot have an optional input")
    element = tensor.type.removeprefix("tensor(").removesuffix(")")
    if (datatype := f"TYPE_{TYPES.get(element, element).upper()}") != declared["data_type"]:
        raise ValueError(f"{name}: the model provides {datatype}, not {declared['data_type']}")
    real = [size if isinstance(size, int) else -1 for size in tensor.shape]
    dims = declared["reshape"]["shape"] if "reshape" in declared else declared["dims"]
    stated = [-1] * batched + [int(size) for size in dims]
    if len(real) != len(stated) or any(
        a != b and (exact or a != -1) for a, b in zip(real, stated, strict=True)
    ):
        raise ValueError(
            f"{name}: the model expects {real} but the model configuration specifies {stated}"
        )


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        path = Path(pb_utils.get_model_dir(), config["default_model_filename"] or "model.onnx")
        paths = [path, *json.loads(parameters(config).get("then", "[]"))]
        onnxruntime.disable_telemetry_events()
        try:
            options = session_options(config)
            self.narrow = self.wide = Chain(paths, options)
            if (instances := sum(group["count"] for group in config["instance_group"])) > 1:
                options.intra_op_num_threads *= instances
                # Its threads must not spin against the next step.
                options.add_session_config_entry("session.force_spinning_stop", "1")
                self.wide = Chain(paths, options)
            check_tensors(config, self.narrow)
        except ValueError as error:
            raise pb_utils.TritonModelException(f"model '{config['name']}', {error}") from None
        self.outputs = [tensor["name"] for tensor in config["output"]]
        self.lock, self.calm = os.open(path, os.O_RDONLY), CALM

    def execute(self, requests: list[Any]) -> list[Any]:
        """Run the dynamic batch as one, then give each request its own rows."""
        parts = [{t.name(): t.as_numpy() for t in request.inputs()} for request in requests]
        if len(parts) == 1:  # it waits for every copy
            tensors = map(pb_utils.Tensor, self.outputs, self._run(parts[0]))
            return [pb_utils.InferenceResponse(list(tensors))]
        batch = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        results = self._run(batch)
        cuts = np.cumsum([len(next(iter(part.values()))) for part in parts])[:-1]
        return [
            pb_utils.InferenceResponse(list(map(pb_utils.Tensor, self.outputs, rows)))
            for rows in zip(*(np.split(result, cuts) for result in results), strict=True)
        ]

    def _run(self, batch: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Each instance is a process, and holds a shared lock on the graph while it computes."""
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.calm += 1
        except BlockingIOError:
            self.calm = 0
        fcntl.flock(self.lock, fcntl.LOCK_SH)
        try:
            tensors = (self.wide if self.calm >= CALM else self.narrow).run(batch)
            return [tensors[name] for name in self.outputs]
        finally:
            fcntl.flock(self.lock, fcntl.LOCK_UN)
