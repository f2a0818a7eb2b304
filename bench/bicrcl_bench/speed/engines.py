"""The engines that `bicrcl-bench latency` times. Each opens in a process of its own, and imports
only what it needs, so that its memory and start-up time are its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.decisions.scores import Scores
from bicrcl.errors import BicrclError
from bicrcl.images import Decoding
from bicrcl.runtime.predictor import LocalPredictor, Predictor


@dataclass(frozen=True)
class Engine:
    name: str
    open: Callable[[], Predictor]  # must survive pickling
    device: str
    precision: str  # of its matrix products
    operations: Sequence[int]  # per image: without the radical learner, and with it
    trained: bool = True  # else its accuracy means nothing


class Plain(LocalPredictor):
    """Any function from pixels to scores, behind the decoder that a bundle uses."""

    def __init__(
        self, run: Callable, classes: list[str], image_size: int, decoding: Decoding
    ) -> None:
        self.run, self.classes, self.tasks = run, classes, []
        self.image_size, self.decoding, self.batch_size = image_size, decoding, 8

    def scores(self, pixels: np.ndarray) -> Scores:
        logits, probabilities, disagreement = self.run(pixels)
        return Scores.of(logits, probabilities, disagreement, np.zeros((len(pixels), 1)))


def open_stock(
    graph: Path, device: str, classes: list[str], size: int, decoding: Decoding
) -> Plain:
    session = stock_session(graph, device)
    return Plain(lambda pixels: session.run(None, {"pixels": pixels}), classes, size, decoding)


def stock_session(graph: Path | bytes, device: str, threads: int = 0) -> Any:
    """ONNX Runtime with its default settings, and not those of a bundle."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options, provider = onnxruntime.SessionOptions(), f"{device.upper()}ExecutionProvider"
    options.intra_op_num_threads = threads
    if device == "cuda":
        onnxruntime.preload_dlls()  # it may print, but a worker's stdout goes to stderr
    session = onnxruntime.InferenceSession(graph, options, [provider])
    if provider not in session.get_providers():
        raise BicrclError("ONNX Runtime could not start CUDA")
    return session


def open_run(path: Path, device: str, backbone: str | None, form: str) -> LocalPredictor:
    """`form` is "eager", "folded" or "compiled", in place of what suits the device."""
    import torch

    from bicrcl.nn.cuda_graphs import CudaGraphRunner
    from bicrcl.run.model import Model

    model = Model.open(path, device, backbone=backbone)
    encoder, running, size = model.network.encoder, model.running, model.image_size
    if form == "eager":
        model.runner = partial(model.extractor.encode, learners=running)
    elif form in ("folded", "compiled"):
        model.runner = fast = CudaGraphRunner(encoder, running, model.compute, None)
        # With two images, so that it is not compiled for batches of one alone.
        if form == "compiled" and (cause := fast.compile(torch.zeros(2, size, size, 3).byte())):
            raise BicrclError(f"torch.compile failed: {cause}")
    return model
