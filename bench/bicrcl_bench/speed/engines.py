"""The engines that `bicrcl-bench latency` times. Each opens in a process of its own, and imports
only what it needs, so that its memory and start-up time are its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import bicrcl
from bicrcl.config import PRESETS
from bicrcl.decisions.scores import Scores
from bicrcl.runtime.predictor import LocalPredictor, Predictor

if TYPE_CHECKING:
    from bicrcl.run.model import Model
    from bicrcl_bench.speed.paper_model import PaperModel


@dataclass(frozen=True)
class Engine:
    name: str
    open: Callable[[], Predictor]  # must survive pickling
    device: str
    precision: str  # of its matrix products
    operations: Sequence[int]  # per image: without the radical learner, and with it
    trained: bool = True  # else its accuracy means nothing
    details: dict[str, object] = field(default_factory=dict)


class _Function(LocalPredictor):
    """Any function from pixels to two learners' scores, behind the decoder that a bundle uses."""

    def __init__(self, run: Callable[[np.ndarray], Sequence[np.ndarray]], like: "Baseline") -> None:
        self.run, self.classes, self.batch_size = run, like.classes, 8
        self.image_size, self.resize = like.image_size, like.resize
        self.tasks = []

    def scores(self, pixels: np.ndarray) -> Scores:
        logits, probabilities, disagreement = self.run(pixels)
        return Scores.of(logits, probabilities, disagreement, np.zeros((len(pixels), 1)))


@dataclass(frozen=True)
class Baseline:
    """The paper's model: from a run of that preset if there is one, else with random adapters."""

    backbone: str
    image_size: int
    resize: str
    classes: list[str]
    device: str
    run: Path | None

    @classmethod
    def like(cls, model: "Model", device: str, run: Path | None = None) -> "Baseline":
        backbone = model.config.backbone
        return cls(backbone, model.image_size, model.resize, model.classes, device, run)

    def as_in_the_paper(self) -> "Baseline":
        """The small backbone of `fast` is one of our savings, so it is timed against ViT-B."""
        if self.backbone != PRESETS["fast"].backbone or self.run:
            return self
        from bicrcl.nn.backbone import PAPER_IMAGE_SIZE

        return replace(self, backbone=PRESETS["paper"].backbone, image_size=PAPER_IMAGE_SIZE)

    def model(self, mixed: bool = False) -> "PaperModel":
        from bicrcl.run.model import Model
        from bicrcl_bench.speed.paper_model import PaperModel, random_network

        if self.run is None:
            size, classes = self.image_size, len(self.classes)
            network = random_network(self.backbone, size, classes, self.device)
        else:
            network = Model.open(self.run, self.device, backbone=self.backbone).network
        return PaperModel(network, self.backbone, mixed)

    def operations(self, model: "PaperModel | None" = None) -> list[int]:
        import torch

        from bicrcl.nn.network import count_operations

        built = model or replace(self, device="cpu").model()
        pixels = torch.zeros(1, self.image_size, self.image_size, 3).byte().to(built.mean.device)
        return [count_operations(lambda: built(pixels))] * 2

    def in_pytorch(self, mixed: bool = False, compiled: bool = False) -> LocalPredictor:
        import torch

        model: Callable[..., Sequence[torch.Tensor]] = self.model(mixed)
        model = torch.compile(model) if compiled else model

        @torch.inference_mode()
        def run(pixels: np.ndarray) -> list[np.ndarray]:
            # Copying the result back also waits for a GPU.
            return [out.cpu().numpy() for out in model(torch.from_numpy(pixels).to(self.device))]

        return _Function(run, self)

    def in_onnx_runtime(self, graph: Path, device: str) -> LocalPredictor:
        session = stock_session(graph, device)
        return _Function(lambda x: session.run(None, {"pixels": x}), self)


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
        raise bicrcl.BicrclError("ONNX Runtime could not start CUDA")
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
            raise bicrcl.BicrclError(f"torch.compile failed: {cause}")
    return model
