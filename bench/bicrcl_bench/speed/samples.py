"""What a benchmark runs on: the user's images, or a backbone and images from random numbers."""

import io
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from PIL import Image

from bicrcl.data.folders import find_images
from bicrcl.data.sample import Sample
from bicrcl.data.scanning import check_readable
from bicrcl.errors import BicrclError
from bicrcl.utils.storage import remove_abandoned, scratch_folder, write_json
from bicrcl.utils.validation import PathLike
from bicrcl_export.bundle.probes import generated_images

GENERATED_SIDE = 360
ARCHITECTURE = "vit_base_patch16_224"
CLASSES = 8


def bench_folder() -> AbstractContextManager[Path]:
    remove_abandoned("bicrcl-bench-*")
    return scratch_folder("bicrcl-bench-")


def sample_files(images: PathLike | None, count: int) -> list[str] | list[bytes]:
    """At most `count` files, drawn at random: a cascade's speed depends on the class."""
    if images is None:
        return [_jpeg(pixels) for pixels in generated_images(8, GENERATED_SIDE)]
    files = find_images(Path(images)) if Path(images).is_dir() else [str(images)]
    if not files:
        raise BicrclError(f"{images}: holds no images")
    files = [files[i] for i in np.random.RandomState(0).permutation(len(files))[:count]]
    check_readable([*map(Sample, files)])
    return files


def _jpeg(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return file.getvalue()


def write_backbone(folder: Path, **changes: int) -> Path:
    """ViT-B/16 with `changes`, in timm's layout. Random weights take as long as trained ones."""
    import timm  # a load test needs none of these
    import torch
    from safetensors.torch import save_file

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        vit = timm.create_model(ARCHITECTURE, num_classes=0, **changes)  # type: ignore[arg-type]
    folder.mkdir()
    colours = {"mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": ARCHITECTURE, "model_args": changes, "pretrained_cfg": colours}
    write_json(folder / "config.json", config)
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
            path = folder / f"class{label}" / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.resize((GENERATED_SIDE, GENERATED_SIDE), Image.Resampling.BILINEAR).save(path)
            files.append(str(path))
    return files
