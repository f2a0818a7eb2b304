"""The encoder, heads and fusion as ONNX, traced from the modules that training uses."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript import optimizer
from torch import Tensor, nn

from bicrcl.bundle import Version
from bicrcl.model import Model
from bicrcl.progress import log
from bicrcl_export.fold import fold

OPSET = 20  # the newest that every ONNX Runtime and TensorRT we support can read


def write_graphs(model: Model, version: Version) -> None:
    log.info("Folding the adapters and tracing the graphs")
    learners, size = model.learners, model.image_size
    pixels = torch.zeros(3, size, size, 3, dtype=torch.uint8)
    learner = torch.zeros(3, 2, dtype=torch.int32)
    features = torch.zeros(3, 2, learners.encoder.width)
    logits = torch.zeros(3, 2, len(model.classes))
    encoder = fold(learners.encoder)
    _trace(encoder, version.graph("encoder"), ["features"], pixels=pixels, learner=learner)
    _trace(learners.heads, version.graph("heads"), ["logits"], features=features, learner=learner)
    _trace(
        learners.fusion, version.graph("fusion"), ["probabilities", "disagreement"], logits=logits
    )


def _trace(module: nn.Module, path: Path, outputs: list[str], **inputs: Tensor) -> None:
    """Axis 0 is the batch. Axis 1 is the learners, in every input but the pixels."""
    shapes = {name: {0: "batch"} | ({} if name == "pixels" else {1: "learners"}) for name in inputs}
    with quiet_exporter():
        program = torch.onnx.export(
            module.eval(),
            kwargs=inputs,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=shapes,
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        # With no size limit, weights are transposed here and not at every start-up.
        optimizer.optimize(
            program.model, input_size_limit=sys.maxsize, output_size_limit=sys.maxsize
        )
    ClearMetadataAndDocStringPass()(
        program.model
    )  # stack traces name the exporting machine's files
    path.parent.mkdir(parents=True)
    program.save(path)


@contextmanager
def quiet_exporter() -> Iterator[None]:
    """The exporter warns about its own internals; the check after it is what counts."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
