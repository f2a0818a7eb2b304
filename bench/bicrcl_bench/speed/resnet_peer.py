"""What a user in a hurry would pick: ResNet-18 on ONNX Runtime in int8, with a ridge head."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import OVERSAMPLING, pixel_batches, settled_resize
from bicrcl.data.sample import as_sample
from bicrcl.decisions.scores import Scores
from bicrcl.errors import BicrclError
from bicrcl.images import Decoding
from bicrcl.runtime.predictor import LocalPredictor
from bicrcl.utils.hardware import cores, cpu_flags
from bicrcl_bench.speed.engines import stock_session

NAME, WEIGHTS = "ResNet-18: ONNX Runtime CPU, int8", "timm/resnet18.a1_in1k"
SIZE, WIDTH, OPERATIONS = 224, 512, 3_627_000_000
CALIBRATION = 32  # images


class ResNet(LocalPredictor):
    """With a bundle's decoder. The last row of its `head` is the intercept."""

    def __init__(self, graph: Path, classes: list[str], head: np.ndarray | None = None) -> None:
        self.classes, self.tasks, self.batch_size = classes, [], 8
        self.image_size, self.decoding = SIZE, Decoding(settled_resize("auto"), OVERSAMPLING * SIZE)
        self.session = stock_session(graph, "cpu", cores())
        self.head = np.zeros((WIDTH + 1, len(classes)), "f") if head is None else head

    def scores(self, pixels: np.ndarray) -> Scores:
        features = self.session.run(None, {"pixels": pixels})[0][:, None]
        logits, nothing = features @ self.head[:-1] + self.head[-1], np.zeros((len(pixels), 1))
        odds = np.exp(logits[:, 0] - logits[:, 0].max(1, keepdims=True))
        probabilities = odds / odds.sum(1, keepdims=True)
        return Scores.of(logits, probabilities, nothing, nothing, None, features)


def write_graph(files: Sequence[Any], graph: Path) -> None:
    """By ONNX Runtime's static quantisation, with its ranges taken from `files`."""
    import timm  # the engine's own process needs none of these
    import torch
    from onnxruntime import quantization

    from bicrcl_export.graphs.trace_cache import quiet_exporter

    try:
        network: Any = timm.create_model(f"hf-hub:{WEIGHTS}", pretrained=True, num_classes=0)
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise BicrclError(f"{WEIGHTS} cannot be downloaded") from error
    mean, std = (255 * torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))

    class FromPixels(torch.nn.Sequential):
        def forward(self, pixels: torch.Tensor) -> torch.Tensor:
            return self[0](((pixels.float() - mean) / std).permute(0, 3, 1, 2))

    samples = [[as_sample(file)] for file in files[:CALIBRATION]]
    batches = ({"pixels": pixels} for pixels in pixel_batches(samples, SIZE))

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(batches, None)

    example = (torch.zeros(2, SIZE, SIZE, 3, dtype=torch.uint8),)
    with quiet_exporter():
        options: dict[str, Any] = {"dynamic_shapes": [{0: "batch"}], "external_data": False}
        torch.onnx.export(FromPixels(network).eval(), example, graph, verbose=False, **options)
        quantization.quant_pre_process(graph, graph, skip_symbolic_shape=True)
        quantization.quantize_static(
            graph,
            graph,
            Calibration(),
            op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool"],
            per_channel=True,
            reduce_range=not cpu_flags() & {"avx512_vnni", "avx_vnni"},  # else it would saturate
            activation_type=quantization.QuantType.QUInt8,
        )


def fit_head(graph: Path, train: ImageSet) -> tuple[list[str], np.ndarray]:
    """On the graph's own features, with balanced classes as in our presets."""
    from sklearn.linear_model import RidgeClassifierCV

    batches = ResNet(graph, train.classes).score_all(train.samples, "fitting ResNet-18")
    features = np.concatenate([scores.features for scores in batches])
    ridge = RidgeClassifierCV(np.logspace(-2, 4, 13), class_weight="balanced")
    ridge.fit(features, train.labels)
    head = np.vstack([np.atleast_2d(ridge.coef_).T, ridge.intercept_]).astype(np.float32)
    return ridge.classes_.tolist(), np.hstack([-head, head]) if head.shape[1] == 1 else head
