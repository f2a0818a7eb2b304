"""Triton step: files as they are on disk → pixels, by the decoder that training used."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from images import ImageError, decode  # bicrcl/images/, copied beside this file


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        settings = json.loads(Path(__file__).with_name("settings.json").read_text())
        self.size = settings["image_size"]

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        """A bad image fails its own request, and no other in the dynamic batch."""
        pixels = []
        for index, data in enumerate(
            pb_utils.get_input_tensor_by_name(request, "image").as_numpy()
        ):
            try:
                pixels.append(decode(data[0], self.size))
            except ImageError as cause:
                code = pb_utils.TritonError.INVALID_ARG
                error = pb_utils.TritonError(f"image {index}: {cause}", code)
                return pb_utils.InferenceResponse(error=error)
        return pb_utils.InferenceResponse([pb_utils.Tensor("pixels", np.stack(pixels))])
