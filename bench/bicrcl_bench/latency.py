"""Time a bundle beside the paper's model, from file to label, in one run."""

import io
import itertools
import tempfile
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from PIL import Image

from bicrcl.backbone import load_backbone
from bicrcl.bundle import Bundle, Version
from bicrcl.compute import Compute
from bicrcl.config import PRESETS
from bicrcl.datasets import find_images
from bicrcl.errors import BicrclError
from bicrcl.images import ImageLike
from bicrcl.learners import Learners
from bicrcl.loading import check_readable
from bicrcl.machine import cores, cpu_flags, cpu_name
from bicrcl.predictor import Predictor
from bicrcl.progress import log, progress_bar
from bicrcl_bench.paper_model import PaperModel, eager, stock_export
from bicrcl_export.check import generated_images

EAGER, STOCK, BUNDLE = "eager PyTorch fp32", "stock ONNX export", "bundle"
SETTLE_SECONDS = 0.1  # idle threads spin for a while, and would slow the next engine


def measure_latency(
    path: Path,
    images: Path | None,
    batch_sizes: Sequence[int],
    rounds: int,
    device: str = "auto",
    backbone: str | None = None,
) -> dict[str, Any]:
    bundle = Bundle(Version.live(path), device)
    files = _files(images, bundle.image_size, max(batch_sizes) * (rounds + 1))
    log.info("Building the baselines")
    paper = _paper_model(bundle, backbone or bundle.backbone)
    with tempfile.TemporaryDirectory() as folder:
        engines = {
            EAGER: eager(paper, bundle.classes, bundle.image_size),
            STOCK: stock_export(paper, bundle.classes, bundle.image_size, Path(folder)),
            BUNDLE: bundle,
        }
        results = [
            row for size in batch_sizes for row in time_engines(engines, files, size, rounds)
        ]
    return {
        "hardware": hardware(bundle.device),
        "versions": {"torch": version("torch"), "onnxruntime": onnxruntime.__version__},
        "images": "generated" if images is None else str(images),
        "image_size": bundle.image_size,
        "rounds": rounds,
        "results": results,
    }


def time_engines(
    engines: Mapping[str, Predictor], files: Sequence[ImageLike], batch_size: int, rounds: int
) -> list[dict[str, Any]]:
    """The engines take turns on the same batches. An extra first round warms them up."""
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    supply = itertools.cycle(files)
    with progress_bar(f"batch {batch_size}", rounds + 1, "round") as bar:
        for _ in range(rounds + 1):
            batch = list(itertools.islice(supply, batch_size))
            for name, engine in engines.items():
                time.sleep(SETTLE_SECONDS)
                start = time.perf_counter()
                engine.predict(batch, batch_size)
                seconds[name].append(time.perf_counter() - start)
            bar.update()
    timed = {name: np.array(times[1:]) for name, times in seconds.items()}
    return [
        {
            "engine": name,
            "batch_size": batch_size,
            "p50_ms": 1000 * float(np.median(times)),
            "images_per_second": batch_size / float(np.median(times)),
            # Round by round, so that a slow spell of the machine cancels out.
            "speedup": float(np.median(timed[EAGER] / times)),
        }
        for name, times in timed.items()
    ]


def hardware(device: str) -> str:
    features = sorted(cpu_flags() & {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16"})
    cpu = ", ".join([cpu_name(), f"{cores()} cores", *features])
    return f"{torch.cuda.get_device_name()}; {cpu}" if device == "cuda" else cpu


def _paper_model(bundle: Bundle, backbone: str) -> PaperModel:
    """Every block of the bundle's backbone. Adapters and heads are random: only time counts."""
    config = PRESETS["paper"]
    compute = Compute.choose(bundle.device, "fp32", training=False)
    learners = Learners(load_backbone(backbone, "all", bundle.image_size), config, compute)
    weights = torch.randn(2, learners.heads.width, len(bundle.classes), device=compute.device)
    learners.heads.weights = 1e-4 * weights
    for mlp in learners.encoder.mlps:
        for up in mlp.up:
            up.normal_(std=0.01)  # an exporter could drop zeros, or merge equal learners
    return PaperModel(learners)


def _files(images: Path | None, size: int, count: int) -> Sequence[ImageLike]:
    if images is None:
        return [_jpeg(pixels) for pixels in generated_images(8, size)]
    files = find_images(images)[:count] if images.is_dir() else [str(images)]
    if not files:
        raise BicrclError(f"{images}: holds no images")
    check_readable(files)
    return files


def _jpeg(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return file.getvalue()
