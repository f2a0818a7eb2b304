"""WSInfer with a ResNet-34, on the tiles that we chose. Random weights take as long as any."""

import contextlib
import io
import multiprocessing
import shutil
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.utils.hardware import cores
from bicrcl_bench.speed.timing import timed

SIDE = 224
NORMALISATION = {"mean": [0.5] * 3, "std": [0.5] * 3}


class WSInfer:
    """Only its inference is timed: not its search for tissue, nor its GeoJSON."""

    def __init__(self, slide: Path, boxes: np.ndarray, folder: Path, speedup: bool) -> None:
        import timm
        import torch
        from wsinfer.modellib.models import LocalModelTorchScript
        from wsinfer_zoo.client import ModelConfiguration, TransformConfigurationItem

        warnings.simplefilter("ignore", FutureWarning)  # it takes only TorchScript
        multiprocessing.set_start_method("fork", force=True)  # as its own command has on Linux
        self.slide, self.boxes, self.folder, self.speedup = slide, boxes, folder, speedup
        for name in ("slides", "patches"):
            (folder / name).mkdir(parents=True)
        (folder / "slides" / slide.name).symlink_to(slide.absolute())
        network = timm.create_model("resnet34", num_classes=2).eval()
        torch.jit.script(network).save(weights := str(folder / "resnet34.pt"))
        steps: Any = {"Resize": {"size": SIDE}, "ToTensor": {}, "Normalize": NORMALISATION}
        transform = [TransformConfigurationItem(*step) for step in steps.items()]
        config = ModelConfiguration("resnet34", 2, ["a", "b"], SIDE, 0.5, transform)
        self.model = LocalModelTorchScript(config, weights)
        self.seconds(64)

    def seconds(self, tiles: int | None = None) -> float:
        """With its command's default batch size and workers."""
        from wsinfer.modellib.run_inference import run_inference
        from wsinfer.patchlib import save_hdf5

        patches = self.folder / "patches" / self.slide.with_suffix(".h5").name
        save_hdf5(patches, self.boxes[:tiles, :2], int(self.boxes[0, 2]), 0.5)
        job = self.folder / "slides", self.folder, self.model, 32, min(cores(), 8), self.speedup
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            seconds, _ = timed(run_inference, *job)
        (table,) = (self.folder / "model-outputs-csv").iterdir()
        if len(table.read_text().splitlines()) != 1 + len(self.boxes[:tiles]):
            raise RuntimeError("it did not label every tile")
        shutil.rmtree(table.parent)  # else it would pass over the slide next time
        return seconds
