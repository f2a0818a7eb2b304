"""Triton step: files as they are on disk → pixels, by the decoder that training used."""

import base64
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from images import (
    Decoding,
    ImageError,
    decode_with_size,
    memory,
)  # bicrcl/images/, copied beside this file

# As `base64` writes it, with or without line breaks, or in a data URL.
BASE64 = re.compile(rb"(?:data:[^,]{0,99};base64,)?([\w+/=\r\n-]+)")


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        file = Path(__file__).with_name("settings.json")
        settings = json.loads(file.read_text())
        memory.PIXELS.lock_file = file  # each of this step's instances is a process
        self.size, self.decoding = settings.pop("image_size"), Decoding(**settings)
        self.outputs = [output["name"] for output in json.loads(args["model_config"])["output"]]
        self.refers = "cause" in self.outputs  # a version with a threshold refers a bad image
        decode_with_size(np.zeros((2, 2), np.uint8), self.size, self.decoding)  # it imports now
        # Once glibc has freed a block this large, it keeps smaller ones for reuse. Otherwise every
        # image's buffers would be faulted in anew, which adds a third to the work.
        np.empty(2**24, np.uint8)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        """A bad image never touches another request in the dynamic batch."""
        files = pb_utils.get_input_tensor_by_name(request, "image").as_numpy()[:, 0]
        pixels, causes = [], np.full((len(files), 1), b"", object)
        sizes = np.zeros((len(files), 2), np.int32)
        for index, data in enumerate(files):
            try:
                decoded, sizes[index] = self._decode(data)
                pixels.append(decoded)
            except ImageError as cause:
                if not self.refers:
                    code = pb_utils.TritonError.INVALID_ARG
                    error = pb_utils.TritonError(f"image {index}: {cause}", code)
                    return pb_utils.InferenceResponse(error=error)
                causes[index] = (str(cause) or "damaged image").encode(errors="replace")
                pixels.append(np.zeros((self.size, self.size, 3), np.uint8))
        batch = np.stack(pixels) if len(pixels) > 1 else pixels[0][None]  # spares a copy
        tensors = {"pixels": batch, "cause": causes, "size": sizes}
        return pb_utils.InferenceResponse([pb_utils.Tensor(n, tensors[n]) for n in self.outputs])

    def _decode(self, data: bytes) -> tuple[np.ndarray, tuple[int, int]]:
        """JSON holds only text, so a file may also come in base64. It costs the rest nothing."""
        try:
            return decode_with_size(data, self.size, self.decoding)
        except ImageError:
            if not (text := BASE64.fullmatch(data)):
                raise
        try:
            content = base64.urlsafe_b64decode(text[1] + b"==")
        except ValueError:
            raise ImageError("not an image, nor one in whole base64") from None
        return decode_with_size(content, self.size, self.decoding)
