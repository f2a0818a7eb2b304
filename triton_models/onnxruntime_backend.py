"""An `onnxruntime` backend in Python, for the Triton build on PyPI, which has no native one.

`bicrcl-serve` installs it, so that one repository loads there and in NVIDIA's container.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        options.add_session_config_entry("session.force_spinning_stop", "1")
        path = Path(pb_utils.get_model_dir()) / "model.onnx"
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.inputs = [tensor.name for tensor in self.session.get_inputs()]
        self.outputs = [tensor.name for tensor in self.session.get_outputs()]

    def execute(self, requests: list[Any]) -> list[Any]:
        """Run the dynamic batch as one, then give each request its own rows."""
        parts = {
            name: [
                pb_utils.get_input_tensor_by_name(request, name).as_numpy() for request in requests
            ]
            for name in self.inputs
        }
        results = self.session.run(None, {name: np.concatenate(p) for name, p in parts.items()})
        cuts = np.cumsum([len(part) for part in parts[self.inputs[0]]])[:-1]
        return [
            pb_utils.InferenceResponse(list(map(pb_utils.Tensor, self.outputs, rows)))
            for rows in zip(*(np.split(result, cuts) for result in results), strict=True)
        ]
