"""The engines that `bicrcl-bench latency` times. Each opens in a process of its own, and imports
only what it needs, so that its memory and start-up time are its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import bicrcl
from bicrcl.predictor import Scorer, Scores

if TYPE_CHECKING:
    from bicrcl_bench.paper_model import PaperModel


@dataclass(frozen=True)
class Engine:
    name: str
    open: Callable[[], Scorer]  # must survive pickling
    device: str
    precision: str  # of its matrix products
    operations: Sequence[int]  # per image: without the radical learner, and with it
    trained: bool = True  # else its accuracy means nothing
    details: dict[str, object] = field(default_factory=dict)


class _Function(Scorer):
    """Any function from pixels to two learners' scores, behind the decoder that a bundle uses."""

    def __init__(
        self, run: Callable[[np.ndarray], Sequence[np.ndarray]], classes: list[str], size: int
    ) -> None:
        self.run, self.classes, self.image_size, self.batch_size = run, classes, size, 8
        self.tasks = []

    def scores(self, pixels: np.ndarray) -> Scores:
        logits, probabilities, disagreement = self.run(pixels)
        ran = np.ones(len(pixels), bool)
        return Scores(logits, probabilities, disagreement, ran, np.zeros(len(pixels)))


@dataclass(frozen=True)
class Baseline:
    """The paper's model: from a run of that preset if there is one, else with random adapters."""

    backbone: str
    image_size: int
    classes: list[str]
    device: str
    run: Path | None

    def model(self, mixed: bool = False) -> "PaperModel":
        from bicrcl.model import Model
        from bicrcl_bench.paper_model import PaperModel, random_learners

        if self.run is None:
            size, classes = self.image_size, len(self.classes)
            return PaperModel(random_learners(self.backbone, size, classes, self.device), mixed)
        return PaperModel(Model.open(self.run, self.device, backbone=self.backbone).learners, mixed)

    def in_pytorch(self, mixed: bool = False, compiled: bool = False) -> Scorer:
        import torch

        model: Callable[..., Sequence[torch.Tensor]] = self.model(mixed)
        model = torch.compile(model) if compiled else model

        @torch.inference_mode()
        def run(pixels: np.ndarray) -> list[np.ndarray]:
            # Copying the result back also waits for a GPU.
            return [out.cpu().numpy() for out in model(torch.from_numpy(pixels).to(self.device))]

        return _Function(run, self.classes, self.image_size)

    def in_onnx_runtime(self, graph: Path, device: str) -> Scorer:
        """With its default settings."""
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        provider = f"{device.upper()}ExecutionProvider"
        if device == "cuda":
            onnxruntime.preload_dlls()
        session = onnxruntime.InferenceSession(graph, providers=[provider])
        if provider not in session.get_providers():
            raise bicrcl.BicrclError("ONNX Runtime could not start CUDA")
        return _Function(lambda x: session.run(None, {"pixels": x}), self.classes, self.image_size)


def open_bundle(path: str, device: str) -> Scorer:
    from bicrcl.bundle import Bundle
    from bicrcl.versions import Version

    return Bundle(Version.find(path), device)


def open_run(path: Path, device: str, backbone: str | None, compiled: bool) -> Scorer:
    from bicrcl.accelerated import Accelerated
    from bicrcl.model import Model

    model = Model.open(path, device, backbone=backbone)
    if compiled:
        learners = model.learners
        model.accelerated = Accelerated(learners.encoder, learners.distinct(), model.compute, 0)
    return model
