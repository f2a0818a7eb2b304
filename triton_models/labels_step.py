"""Triton step: scores → the label (Eq. 12) and its flags, with this version's class names."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        settings = json.loads(Path(__file__).with_name("settings.json").read_text())
        self.classes = np.array(
            [name.encode(errors="replace") for name in settings["classes"]], object
        )
        self.version = settings["version"]

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        probabilities, logits, unfamiliarity = (
            pb_utils.get_input_tensor_by_name(request, name).as_numpy()
            for name in ("probabilities", "logits", "unfamiliarity")
        )
        choices = logits.argmax(2)
        if not np.isfinite(probabilities).all():
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("the model gave NaN"))
        outputs = {
            "label": self.classes[probabilities.argmax(1)][:, None],
            "confidence": probabilities.max(1, keepdims=True),
            "classes": np.tile(self.classes, (len(probabilities), 1)),
            "version": np.full((len(probabilities), 1), self.version, np.int32),
            "unfamiliar": unfamiliarity > 1,
            "learners_differ": choices[:, :1] != choices[:, -1:],
        }
        return pb_utils.InferenceResponse([pb_utils.Tensor(*output) for output in outputs.items()])
