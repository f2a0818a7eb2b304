"""Our encoder on OpenVINO, with its own int8 and fused attention, before our heads."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bicrcl.data.loading import pixel_batches
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.versions import Version
from bicrcl.utils.hardware import cores

if TYPE_CHECKING:
    from bicrcl.run.model import Model

CALIBRATION_IMAGES = 32


def _openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or it reports its use
    return importlib.import_module("openvino")


def write_graph(model: "Model", files: Sequence[Any], path: Path) -> None:
    """For one image at a time, with its ranges taken from `files`."""
    openvino = _openvino()

    import nncf
    import torch

    batches = [[file] for file in files[:CALIBRATION_IMAGES]]
    learner = np.array([model.running], np.int32)
    inputs = [(x, learner) for x in pixel_batches(batches, model.image_size, model.decoding)]
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
        graph = openvino.convert_model(
            model.network.encoder,
            example_input=tuple(map(torch.tensor, inputs[0])),
            input=[array.shape for array in inputs[0]],
        )
        sample, kind = nncf.Dataset(inputs), nncf.ModelType.TRANSFORMER
        # Like a bundle, it must not saturate on a CPU without VNNI.
        safe = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
        graph = nncf.quantize(
            graph, sample, model_type=kind, subset_size=len(inputs), advanced_parameters=safe
        )
    openvino.save_model(graph, path, compress_to_fp16=False)


class _Encoder:
    """As in a bundle, each core takes its own image when there are enough to go round."""

    def __init__(self, graph: Path) -> None:
        openvino = _openvino()
        core, threads = openvino.Core(), {"INFERENCE_NUM_THREADS": cores()}
        self.queues = []
        for streams in (1, cores()):
            model = core.compile_model(graph, "CPU", threads | {"NUM_STREAMS": streams})
            self.queues.append(openvino.AsyncInferQueue(model, streams))

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        found: list[Any] = [None] * len(inputs["pixels"])

        def keep(request: Any, row: int) -> None:
            found[row] = request.get_output_tensor().data.copy()

        queue = self.queues[len(found) >= cores()]
        queue.set_callback(keep)
        for row in range(len(found)):
            queue.start_async([inputs[name][[row]] for name in ("pixels", "learner")], row)
        queue.wait_all()
        return [np.concatenate(found)]


def open_on_openvino(bundle: Path, graph: Path) -> Bundle:
    opened = Bundle(Version.find(bundle), "cpu")
    opened.graphs["encoder"] = _Encoder(graph)
    return opened
