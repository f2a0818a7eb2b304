"""The baseline for speed: the paper's model as one would write it, with two full passes."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from bicrcl.config import LARGEST_SIZES, PRESETS
from bicrcl.images import Decoding
from bicrcl.nn.adapters import CONSERVATIVE, RADICAL
from bicrcl.nn.backbone import load_backbone
from bicrcl.nn.encoder import CLASS_TOKEN
from bicrcl.nn.network import Network, count_operations
from bicrcl.run.model import Model
from bicrcl_bench.speed.engines import Plain, open_stock
from bicrcl_export.graphs.trace_cache import quiet_exporter


class _MlpWithAdapter(nn.Module):
    def __init__(self, mlp: nn.Module, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.mlp, self.down, self.up = mlp, down, up

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(x) + torch.relu(x @ self.down) @ self.up


class PaperModel(nn.Module):
    """A network of the paper preset, run as two unchanged timm models with nothing folded."""

    def __init__(self, network: Network, backbone: str, mixed: bool = False) -> None:
        super().__init__()
        self.mixed, encoder = mixed, network.encoder
        patches = encoder.stem.patches
        self.mean, self.std = nn.Buffer(patches.mean), nn.Buffer(patches.std)
        self.heads, self.fusion = network.heads, network.fusion
        self.vits: Any = nn.ModuleList()
        plain: Any = load_backbone(backbone, "all", encoder.image_size).vit.to(network.device)
        for learner in (CONSERVATIVE, RADICAL):
            vit = copy.deepcopy(plain, {id(p): p for p in plain.parameters()})
            for block, adapted in zip(vit.blocks, encoder.adapters.values(), strict=True):
                block.mlp = _MlpWithAdapter(block.mlp, adapted.down[learner], adapted.up[learner])
            self.vits.append(vit)
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """uint8 [N, size, size, 3] → logits, probabilities and disagreement."""
        images = (pixels.float().permute(0, 3, 1, 2) - self.mean) / self.std
        with torch.autocast(pixels.device.type, torch.float16) if self.mixed else nullcontext():
            features = [vit.forward_features(images)[:, 0] for vit in self.vits]
        hidden = [self.heads.project(feature.float()) for feature in features]
        logits = torch.stack([h @ self.heads.weights[i] for i, h in enumerate(hidden)], 1)
        probabilities, disagreement = self.fusion(logits)
        return logits, probabilities, disagreement


def is_paper_model(network: Network, backbone: str) -> bool:
    """Whether `PaperModel` computes what this network does."""
    encoder = network.encoder
    plain = encoder.first_adapted == 0 and encoder.reads == [(encoder.depth - 1, CLASS_TOKEN)]
    plain &= not (encoder.pruning or any(b.grid and b.grid.pools for b in encoder.blocks))
    whole = encoder.depth == len(load_backbone(backbone).vit.blocks) if plain else False
    return whole and not network.heads.drift.any()


@dataclass(frozen=True)
class Baseline:
    """The paper's model: from a run of that preset if there is one, else with random adapters."""

    backbone: str
    image_size: int
    decoding: Decoding
    classes: list[str]
    device: str
    run: Path | None

    @classmethod
    def like(cls, model: Model, device: str, run: Path | None = None) -> "Baseline":
        return cls(
            model.config.backbone, model.image_size, model.decoding, model.classes, device, run
        )

    def as_in_the_paper(self) -> "Baseline":
        """The presets' smaller image and backbone are our savings, so it has the paper's own."""
        smaller = (PRESETS["default"].backbone, LARGEST_SIZES["smaller"])
        is_default = (self.backbone, self.image_size) == smaller
        if self.run or not (is_default or self.backbone == PRESETS["fast"].backbone):
            return self
        return replace(self, backbone=PRESETS["paper"].backbone, image_size=LARGEST_SIZES["auto"])

    def model(self, mixed: bool = False) -> PaperModel:
        """Random weights take as long as trained ones."""
        if self.run:
            network = Model.open(self.run, self.device, backbone=self.backbone).network
            return PaperModel(network, self.backbone, mixed)
        whole = load_backbone(self.backbone, "all", self.image_size)
        network = Network(whole, PRESETS["paper"]).to(self.device)
        weights = torch.randn(2, network.heads.width, len(self.classes), device=self.device)
        network.heads.weights = 1e-4 * weights
        for adapter in network.encoder.adapters.values():
            for up in adapter.up:
                up.normal_(std=0.01)  # an exporter could drop zeros, or merge equal learners
        return PaperModel(network, self.backbone, mixed)

    def operations(self, model: PaperModel | None = None) -> list[int]:
        built = model or replace(self, device="cpu").model()
        pixels = torch.zeros(1, self.image_size, self.image_size, 3).byte().to(built.mean.device)
        return [count_operations(lambda: built(pixels))] * 2

    def in_pytorch(self, mixed: bool = False, compiled: bool = False) -> Plain:
        model: Any = torch.compile(self.model(mixed)) if compiled else self.model(mixed)

        @torch.inference_mode()
        def run(pixels: np.ndarray) -> list[np.ndarray]:
            # Copying the result back also waits for a GPU.
            return [out.cpu().numpy() for out in model(torch.from_numpy(pixels).to(self.device))]

        return Plain(run, self.classes, self.image_size, self.decoding)

    def stock_opener(self, graph: Path, device: str) -> partial[Plain]:
        """Its process imports nothing of this module, and so no PyTorch."""
        return partial(open_stock, graph, device, self.classes, self.image_size, self.decoding)


def stock_export(model: PaperModel, size: int, path: Path) -> None:
    """`torch.onnx.export` with its default settings."""
    example = torch.zeros(2, size, size, 3, dtype=torch.uint8, device=model.mean.device)
    with quiet_exporter():
        torch.onnx.export(model, (example,), path, dynamic_shapes=[{0: "batch"}], verbose=False)


def stock_int8(source: Path, path: Path) -> None:
    """ONNX Runtime's dynamic quantisation, after the preparation that its manual asks for."""
    from onnxruntime.quantization import quant_pre_process, quantize_dynamic

    prepared = path.with_name("prepared.onnx")
    onnx.save(onnx.load(source), prepared)  # the tool loses weights that lie in a second file
    quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
    # Its integer convolution is slower than the float one, so a careful user leaves that out.
    quantize_dynamic(prepared, path, op_types_to_quantize=["MatMul"])
    prepared.unlink()
