"""Tiny backbones, generated images and a way to run the commands."""

import json
import socket
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

ROOT = Path(__file__).parents[1]
SIZE = 32
CLASSES = ["ant", "bee", "cat", "dog", "eel", "fox"]
TINY = {"img_size": SIZE, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}
QUICK = {"epochs": 2, "projection": 96, "adapter_width": 4, "batch_size": 12, "precision": "fp32"}


def randomise(model, seed=0):
    """Fresh models have zero biases and unit norms, which would hide a misplaced tensor."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            noise = torch.randn(tensor.shape, generator=generator)
            gain = tensor.ndim == 1 and "bias" not in name
            tensor.copy_(1 + 0.1 * noise if gain else 0.08 * noise)
    return model.eval()


def write_timm_backbone(folder, seed=0, architecture="vit_tiny_patch16_224", **arguments):
    arguments = TINY | arguments
    model = randomise(timm.create_model(architecture, **arguments), seed)
    folder.mkdir(parents=True, exist_ok=True)
    colours = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": colours}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


def picture(label, key):
    """The class's own pattern under noise. uint8 [40, 48, 3]."""
    pattern = np.random.default_rng(zlib.crc32(label.encode())).uniform(60, 200, (4, 4, 3))
    noise = np.random.default_rng(zlib.crc32(f"{label}{key}".encode())).normal(0, 25, (8, 8, 3))
    image = pattern.repeat(10, 0).repeat(12, 1) + noise.repeat(5, 0).repeat(6, 1)
    return image.clip(0, 255).astype(np.uint8)


def write_classes(folder, classes, count, key="train"):
    for label in classes:
        (folder / label).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            Image.fromarray(picture(label, f"{key}{i}")).save(folder / label / f"{key}{i:03}.png")
    return folder


def some_pixels(count, size=SIZE, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, size, size, 3), np.uint8)


def executable(name):
    return str(Path(sys.executable).with_name(name))


def command(name, *arguments, status=0, **options):
    done = subprocess.run(
        [executable(name), *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def json_lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def probabilities(results):
    return np.array([[p for _, p in sorted(r["probabilities"].items())] for r in results])


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [s.getsockname()[1] for s in sockets]
    for s in sockets:
        s.close()
    return ports
