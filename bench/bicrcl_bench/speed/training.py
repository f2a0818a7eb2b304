"""Time training beside what a user would do instead: timm's features and a ridge classifier."""

import contextlib
import importlib.util
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import bicrcl
from bicrcl.config import Config, new_config
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import pixel_batches
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.nn.backbone import load_backbone
from bicrcl.nn.compute import Compute
from bicrcl.nn.encoder import Patches
from bicrcl.run.scenario import DataOptions, ScenarioBuilder
from bicrcl.utils.iterators import chunks
from bicrcl.utils.progress import log
from bicrcl_bench.speed import hardware
from bicrcl_bench.speed.samples import bench_folder
from bicrcl_bench.speed.workers import Worker, peak_memory

RECIPE = "timm and scikit-learn"
Outcome = dict[str, Any]  # `accuracy`, and `bytes` on disk


def measure_training(
    data: Path,
    options: Mapping[str, Any],
    presets: Sequence[str],
    backbone: str | None,
    device: str,
) -> dict[str, Any]:
    """Each in a new process, one after the other. `options` are those about the data."""
    if not importlib.util.find_spec("sklearn"):
        raise BicrclError(
            "the recipe needs scikit-learn; `pip install '.[demo]'` in a clone adds it"
        )
    configs = [new_config(None, {"preset": name, "backbone": backbone}) for name in presets]
    ScenarioBuilder(data, DataOptions(**options), configs[0].seed)  # mistakes show before the wait
    recipe = new_config(None, {"preset": "paper", "backbone": backbone})
    for name in {config.backbone for config in (recipe, *configs)}:
        load_backbone(name)  # a download is no part of the time
    device = Compute.choose(device, "fp32", training=False).device.type
    with bench_folder() as folder:
        jobs: dict[str, Callable[[], Outcome]] = {
            RECIPE: partial(ridge_on_timm, data, options, recipe, device)
        }
        for config in configs:
            jobs[config.preset] = partial(
                _train, data, options, config, device, folder / config.preset
            )
        rows = [_timed(name, job) for name, job in jobs.items()]
    rows = [row | {"speedup": rows[0]["seconds"] / row["seconds"]} for row in rows]
    return {"hardware": hardware.describe(device), "versions": hardware.versions(), "results": rows}


def _timed(name: str, job: Callable[[], Outcome]) -> dict[str, Any]:
    log.info("Timing %s", name)
    start = time.perf_counter()
    with contextlib.closing(Worker(job)) as worker:
        try:
            outcome = worker.ask(dict)
        except CheckFailed as error:
            raise BicrclError(str(error)) from error
        row = {"method": name, "seconds": time.perf_counter() - start}
        return row | {"peak_memory_bytes": worker.ask(peak_memory)} | outcome


def _train(
    data: Path, options: Mapping[str, Any], config: Config, device: str, out: Path
) -> Outcome:
    settings: dict[str, Any] = {
        "preset": config.preset,
        "backbone": config.backbone,
        "device": device,
    }
    model = bicrcl.train(data, out, **settings, **options)
    size = sum(file.stat().st_size for file in out.iterdir())
    return {"accuracy": model.metrics["acc_last"], "bytes": size}


def ridge_on_timm(data: Path, options: Mapping[str, Any], config: Config, device: str) -> Outcome:
    """One fp32 pass through the whole backbone. Unlike a run, it keeps every image's features."""
    from sklearn.linear_model import RidgeClassifierCV

    scenario = ScenarioBuilder(data, DataOptions(**options), config.seed).build(
        [], lambda images: images
    )
    backbone, compute = (
        load_backbone(config.backbone),
        Compute.choose(device, "fp32", training=False),
    )
    vit, colours = backbone.vit.to(device), Patches(backbone).to(device)

    @torch.inference_mode()
    def features(images: ImageSet) -> np.ndarray:
        batches, found = (
            list(chunks(images.samples, compute.batch_size)),
            [np.zeros((0, vit.embed_dim))],
        )
        for pixels in pixel_batches(batches, backbone.image_size, "pillow"):
            x = (
                torch.tensor(pixels, device=device).permute(0, 3, 1, 2) - colours.mean
            ) / colours.std
            found.append(vit.forward_features(x)[:, 0].cpu().numpy())
        return np.concatenate(found)

    train, test = (
        (features(part), np.array(part.labels, str)) for part in (scenario.train, scenario.test)
    )
    known: list[str] = []
    for classes in scenario.tasks:
        known += classes
        seen, scored = (
            [column[np.isin(part[1], known)] for column in part] for part in (train, test)
        )
        head = RidgeClassifierCV(np.logspace(-1, 4, 6)).fit(*seen)
        accuracy = 100 * head.score(*scored) if len(scored[1]) else None
    return {"accuracy": accuracy, "bytes": None}
