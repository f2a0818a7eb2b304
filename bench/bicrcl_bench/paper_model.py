"""The baseline for speed: the paper's model as one would write it, with two full passes."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from bicrcl.adapters import CONSERVATIVE, RADICAL
from bicrcl.learners import Learners
from bicrcl.predictor import Predictor, Scores
from bicrcl_export.graphs import quiet_exporter


class _MlpWithAdapter(nn.Module):
    def __init__(self, mlp: nn.Module, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.mlp, self.down, self.up = mlp, down, up

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(x) + torch.relu(x @ self.down) @ self.up


class PaperModel(nn.Module):
    """Learners of the paper preset, run as two unchanged timm models with nothing folded."""

    def __init__(self, learners: Learners) -> None:
        super().__init__()
        encoder = learners.encoder
        self.mean, self.std = nn.Buffer(encoder.mean), nn.Buffer(encoder.std)
        self.heads, self.fusion = learners.heads, learners.fusion
        self.vits: Any = nn.ModuleList()
        for learner in (CONSERVATIVE, RADICAL):
            vit = copy.deepcopy(encoder.vit, {id(p): p for p in encoder.vit.parameters()})
            for block, adapted in zip(vit.blocks, encoder.mlps, strict=True):
                block.mlp = _MlpWithAdapter(block.mlp, adapted.down[learner], adapted.up[learner])
            self.vits.append(vit)
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """uint8 [N, size, size, 3] → the fields of `Scores`."""
        images = ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        hidden = [self.heads.project(vit.forward_features(images)[:, 0]) for vit in self.vits]
        logits = torch.stack([h @ self.heads.weights[i] for i, h in enumerate(hidden)], 1)
        probabilities, disagreement = self.fusion(logits)
        return logits, probabilities, disagreement[:, 0]


class Engine(Predictor):
    """Any function from pixels to scores, behind the decoder that a bundle uses."""

    def __init__(
        self, run: Callable[[np.ndarray], Sequence[np.ndarray]], classes: list[str], size: int
    ) -> None:
        self.run, self.classes, self.image_size, self.batch_size = run, classes, size, 8

    def scores(self, pixels: np.ndarray) -> Scores:
        return Scores(*self.run(pixels))


def eager(model: PaperModel, classes: list[str], size: int) -> Engine:
    @torch.inference_mode()
    def run(pixels: np.ndarray) -> list[np.ndarray]:
        # Copying the result back also waits for a GPU.
        return [out.cpu().numpy() for out in model(torch.from_numpy(pixels).to(model.mean.device))]

    return Engine(run, classes, size)


def stock_export(model: PaperModel, classes: list[str], size: int, folder: Path) -> Engine:
    """`torch.onnx.export` and ONNX Runtime, each with its default settings."""
    device, path = model.mean.device, folder / "paper.onnx"
    example = torch.zeros(2, size, size, 3, dtype=torch.uint8, device=device)
    with quiet_exporter():
        torch.onnx.export(model, (example,), path, dynamic_shapes=[{0: "batch"}], verbose=False)
    session = onnxruntime.InferenceSession(
        path, providers=[f"{device.type.upper()}ExecutionProvider"]
    )
    return Engine(lambda pixels: session.run(None, {"pixels": pixels}), classes, size)
