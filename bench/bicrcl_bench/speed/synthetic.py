"""A backbone and labelled images made from random numbers, for a machine with no network."""

from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from bicrcl.utils.storage import write_json
from bicrcl_bench.speed.samples import GENERATED_SIDE

ARCHITECTURE = "vit_base_patch16_224"
CLASSES = 8


def write_backbone(folder: Path) -> Path:
    """ViT-B/16, in timm's layout. Random weights take as long as trained ones."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        vit = timm.create_model(ARCHITECTURE, num_classes=0)
    folder.mkdir()
    colours = {"mean": [0.5] * 3, "std": [0.5] * 3}
    write_json(folder / "config.json", {"architecture": ARCHITECTURE, "pretrained_cfg": colours})
    save_file(vit.state_dict(), folder / "model.safetensors")
    return folder


def write_images(folder: Path, per_class: int, seed: int) -> list[str]:
    """JPEGs in class folders. A class is a pattern of colours, and each image adds its noise."""
    patterns = np.random.default_rng(0).uniform(30, 225, (CLASSES, 2, 2, 3))
    random, files = np.random.default_rng([1, seed]), []
    for index in range(per_class):
        for label, pattern in enumerate(patterns):
            values = pattern.repeat(8, 0).repeat(8, 1) + random.normal(0, 15, (16, 16, 3))
            picture = Image.fromarray(values.clip(0, 255).astype(np.uint8))
            (path := folder / f"class{label}" / f"{index}.jpg").parent.mkdir(
                parents=True, exist_ok=True
            )
            picture.resize((GENERATED_SIDE, GENERATED_SIDE), Image.Resampling.BILINEAR).save(path)
            files.append(str(path))
    return files
