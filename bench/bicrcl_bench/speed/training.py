"""Time training beside what a user would do instead: timm's features and a ridge classifier."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

import bicrcl
from bicrcl.config import Config, new_config
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import pixel_batches
from bicrcl.errors import BicrclError
from bicrcl.nn.backbone import load_backbone
from bicrcl.nn.compute import Compute
from bicrcl.nn.encoder import Patches
from bicrcl.run.scenario import DataOptions, ScenarioBuilder
from bicrcl.utils.iterators import chunks
from bicrcl.utils.progress import log
from bicrcl_bench.speed import hardware
from bicrcl_bench.speed.options import TrainingOptions
from bicrcl_bench.speed.samples import bench_folder
from bicrcl_bench.speed.workers import Worker, peak_memory

RECIPE = "timm and scikit-learn"
Outcome = dict[str, Any]  # `accuracy`, and `bytes` on disk


def measure_training(data: Path, asked: TrainingOptions) -> dict[str, Any]:
    """Each in a new process, one after the other."""
    if not find_spec("sklearn"):
        raise BicrclError("the recipe needs scikit-learn, which comes with bicrcl[demo]")
    recipe, *configs = (
        new_config(None, {"preset": name, "backbone": asked.backbone})
        for name in ("paper", *asked.presets)
    )
    options, device = asked.given(DataOptions), hardware.device_type(asked.device)
    ScenarioBuilder(data, DataOptions(**options), recipe.seed)  # mistakes show before the wait
    for name in {config.backbone for config in (recipe, *configs)}:
        load_backbone(name)  # a download is no part of the time
    rows = [_timed(RECIPE, partial(ridge_on_timm, data, options, recipe, device))]
    for config in configs:
        settings = {"preset": config.preset, "backbone": config.backbone, "device": device}
        with bench_folder() as folder:
            job = partial(_train, data, folder / "run", options | settings)
            rows.append(_timed(config.preset, job))
    rows = [row | {"speedup": rows[0]["seconds"] / row["seconds"]} for row in rows]
    return hardware.describe(device) | {"results": rows}


def _timed(name: str, job: Callable[[], Outcome]) -> dict[str, Any]:
    log.info("Timing %s", name)
    with Worker(job) as worker:
        outcome = worker.ask(dict) | {"seconds": worker.age}
        return {"method": name, **outcome, "peak_memory_bytes": worker.ask(peak_memory)}


def _train(data: Path, out: Path, options: dict[str, Any]) -> Outcome:
    model = bicrcl.train(data, out, **options)
    size = sum(file.stat().st_size for file in out.iterdir())
    return {"accuracy": model.metrics["acc_last"], "bytes": size}


def ridge_on_timm(data: Path, options: dict[str, Any], config: Config, device: str) -> Outcome:
    """One fp32 pass through the whole backbone. Unlike a run, it keeps every image's features."""
    from sklearn.linear_model import RidgeClassifierCV

    builder = ScenarioBuilder(data, DataOptions(**options), config.seed)
    scenario, backbone = builder.build([], lambda images: images), load_backbone(config.backbone)
    vit, colours = backbone.vit.to(device), Patches(backbone).to(device)
    batch_size = Compute.choose(device, "fp32", training=False).batch_size

    @torch.inference_mode()
    def features(images: ImageSet) -> np.ndarray:
        batches, found = list(chunks(images.samples, batch_size)), [np.zeros((0, vit.embed_dim))]
        for pixels in pixel_batches(batches, backbone.image_size):
            x = torch.tensor(pixels, device=device).permute(0, 3, 1, 2)
            found.append(vit.forward_features((x - colours.mean) / colours.std)[:, 0].cpu().numpy())
        return np.concatenate(found)

    parts = [(features(p), np.array(p.labels, str)) for p in (scenario.train, scenario.test)]
    known: list[str] = []
    for classes in scenario.tasks:
        known += classes
        seen, scored = ([column[np.isin(part[1], known)] for column in part] for part in parts)
        head = RidgeClassifierCV(np.logspace(-1, 4, 6)).fit(*seen)
        accuracy = 100 * head.score(*scored) if len(scored[1]) else None
    return {"accuracy": accuracy, "bytes": None}
