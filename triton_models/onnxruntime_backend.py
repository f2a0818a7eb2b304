"""An `onnxruntime` backend in Python, for the Triton build on PyPI, which has no native one.

`bicrcl-serve` installs it, so that one repository loads there and in NVIDIA's container.
"""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from sessions import Session  # bicrcl/sessions.py, copied beside this file


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        path = Path(pb_utils.get_model_dir()) / "model.onnx"
        self.inputs = [tensor["name"] for tensor in config["input"]]
        self.outputs = [tensor["name"] for tensor in config["output"]]  # in the graph's order
        # Only the encoder gains from more cores; the other steps would just get in its way.
        encoder = self.outputs == ["features"]
        self.session = Session(path, len(os.sched_getaffinity(0)) if encoder else 1, split=encoder)

    def execute(self, requests: list[Any]) -> list[Any]:
        """Run the dynamic batch as one, then give each request its own rows."""
        parts = {
            name: [
                pb_utils.get_input_tensor_by_name(request, name).as_numpy() for request in requests
            ]
            for name in self.inputs
        }
        results = self.session.run({name: np.concatenate(p) for name, p in parts.items()})
        cuts = np.cumsum([len(part) for part in parts[self.inputs[0]]])[:-1]
        return [
            pb_utils.InferenceResponse(list(map(pb_utils.Tensor, self.outputs, rows)))
            for rows in zip(*(np.split(result, cuts) for result in results), strict=True)
        ]
