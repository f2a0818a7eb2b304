"""Triton step: pixels → logits, with the radical learner only where it is needed.

An ensemble cannot branch, so this calls the encoder and the heads itself. It makes both passes,
so that an image which has been let in is never refused, or queued again, before its second.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from rules import cascade  # bicrcl/decisions/rules.py, copied beside this file


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.settings = json.loads(Path(__file__).with_name("settings.json").read_text())
        declared = [output["name"] for output in json.loads(args["model_config"])["output"]]
        self.scores = [name for name in ("logits", "unfamiliarity") if name in declared]

    def execute(self, requests: list[Any]) -> list[Any]:
        parts = [pb_utils.get_input_tensor_by_name(r, "pixels").as_numpy() for r in requests]
        pixels = np.concatenate(parts)
        outputs = self._heads(pixels, 0)
        rule = self.settings["margin"], self.settings.get("multi_label", False)
        logits, ran = cascade(
            outputs["logits"], lambda rows: self._heads(pixels[rows], 1)["logits"], *rule
        )
        outputs |= {"logits": logits, "radical_ran": ran[:, None]}
        cuts = np.cumsum([len(part) for part in parts])[:-1]
        return [
            pb_utils.InferenceResponse(list(map(pb_utils.Tensor, outputs, rows)))
            for rows in zip(*(np.split(output, cuts) for output in outputs.values()), strict=True)
        ]

    def _heads(self, pixels: np.ndarray, learner: int) -> dict[str, np.ndarray]:
        which = pb_utils.Tensor("learner", np.full((len(pixels), 1), learner, np.int32))
        (features,) = self._call(
            "encoder", [pb_utils.Tensor("pixels", pixels), which], ["features"]
        )
        scores = self._call("heads", [features, which], self.scores)
        return {tensor.name(): tensor.as_numpy().copy() for tensor in [features, *scores]}

    def _call(self, step: str, inputs: list[Any], outputs: list[str]) -> list[Any]:
        response = pb_utils.InferenceRequest(
            model_name=self.settings[step],
            inputs=inputs,
            requested_output_names=outputs,
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
        return [pb_utils.get_output_tensor_by_name(response, name) for name in outputs]
