"""Tiny backbones, generated images and a way to run the commands."""

import contextlib
import json
import pkgutil
import socket
import subprocess
import sys
import tomllib
import zlib
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from typer.testing import CliRunner

from bicrcl.images import decode
from bicrcl.learning.statistics import Statistics

ROOT = Path(__file__).parents[1]
COMMANDS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
SIZE = 32
CLASSES = ["ant", "bee", "cat", "dog", "eel", "fox"]
FINDINGS = CLASSES[:4]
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


def findings_picture(present, key):
    """Each finding is a pattern of its own in a strip of the image. uint8 [40, 48, 3]."""
    image = picture("healthy", f"{sorted(present)}{key}")
    for name in present:
        strip = slice(at := 8 * CLASSES.index(name), at + 8)
        image[:, strip] = picture(name, key)[:, strip] // 3
    return image


def findings_table(folder, names=FINDINGS, count=60, key="train"):
    """Writes images and `key`.csv, with a list of findings and a patient for each. Returns that."""
    folder.mkdir(parents=True, exist_ok=True)
    random, lines = np.random.default_rng(zlib.crc32(key.encode())), ["image,findings,patient"]
    for i in range(count):
        present = [name for name in names if random.random() < 0.35]
        Image.fromarray(findings_picture(present, f"{key}{i}")).save(folder / f"{key}{i:03}.png")
        lines.append(f"{key}{i:03}.png,{'|'.join(present) or 'No Finding'},{key}-{i // 2}")
    (table := folder / f"{key}.csv").write_text("\n".join(lines) + "\n")
    return table


def some_pixels(count, size=SIZE, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, size, size, 3), np.uint8)


def mixed_pixels(count):
    """Halfway between two classes, so that a learner is unsure of some."""
    pairs = [(CLASSES[i % 6], CLASSES[(i + 1 + i // 6) % 6]) for i in range(count)]
    blends = [picture(a, i) // 2 + picture(b, i) // 2 for i, (a, b) in enumerate(pairs)]
    return np.stack([decode(blend, SIZE) for blend in blends])


def executable(name):
    return str(Path(sys.executable).with_name(name))


def command(name, *arguments, status=0, cwd=".", **options):
    """In this process, unless it needs one of its own: for `options`, or to handle signals."""
    words = list(map(str, arguments))
    if options or name == "bicrcl-serve":
        done = subprocess.run(
            [executable(name), *words], capture_output=True, text=True, cwd=cwd, **options
        )
    else:
        with contextlib.chdir(cwd):
            app = pkgutil.resolve_name(COMMANDS[name])
            ran = CliRunner().invoke(app, words, catch_exceptions=False, prog_name=name)
        done = subprocess.CompletedProcess(words, ran.exit_code, ran.stdout, ran.stderr)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def json_lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def statistics(model):
    return [Statistics.unpack(packed, "cpu") for packed in model.state.statistics.values()]


def probabilities(results):
    return np.array([[p for _, p in sorted(r["probabilities"].items())] for r in results])


def logit_error(model, bundle, files):
    """Root mean square, for the conservative learner."""
    pixels = np.stack([decode(file, model.image_size) for file in files])
    return np.sqrt(np.mean((model.scores(pixels).logits - bundle.scores(pixels).logits)[:, 0] ** 2))


def assert_configs_fit(version):
    """Each config against Triton's schema, its graph, and the steps on either side of it."""
    import onnx
    from google.protobuf import text_format
    from tritonclient.grpc import model_config_pb2 as schema

    from bicrcl_export.bundle.configs import entries, entry_config

    def read(path):
        return text_format.Parse(path.read_text(), schema.ModelConfig())

    def tensors(listed):
        return {t.name: (schema.DataType.Name(t.data_type), list(t.dims)) for t in listed}

    def fits(given, taken):
        sizes = zip(given[1], taken[1], strict=True)
        return given[0] == taken[0] and all(b in (a, -1) for a, b in sizes)

    types = {1: "TYPE_FP32", 2: "TYPE_UINT8", 6: "TYPE_INT32", 9: "TYPE_BOOL"}

    def described(tensor):
        kind = tensor.type.tensor_type
        batch, *dims = [dim.dim_value or -1 for dim in kind.shape.dim]
        assert batch == -1
        return types[kind.elem_type], dims

    configs = {}
    for step in version.manifest.steps:
        config = configs[step] = read(version.folder(step) / "config.pbtxt")
        assert config.name == version.step(step) and config.HasField("dynamic_batching")
        for warmup in config.model_warmup:
            assert 1 <= warmup.batch_size <= config.max_batch_size
            given = {k: (v.data_type, list(v.dims)) for k, v in warmup.inputs.items()}
            assert given == {t.name: (t.data_type, list(t.dims)) for t in config.input}
        assert all(group.count for group in config.instance_group) and config.instance_group
        if config.backend != "python":
            graph = onnx.load(version.graph(step)).graph
            given = {tensor.name for tensor in graph.initializer}
            inputs, outputs = (
                {t.name: described(t) for t in real if t.name not in given}
                for real in (graph.input, graph.output)
            )
            assert list(tensors(config.input)) == list(inputs)
            assert all(fits(stated, inputs[n]) for n, stated in tensors(config.input).items())
            assert list(tensors(config.output).items()) == list(outputs.items())
            assert config.platform or "intra_op_thread_count" in config.parameters
    by_name = {config.name: config for config in configs.values()}
    for entry, name in entries(version.name).items():
        ensemble = read(entry_config(version, entry))
        known = tensors(ensemble.input)
        assert (ensemble.name, list(known)) == (name, [entry])
        for step in ensemble.ensemble_scheduling.step:
            config = by_name[step.model_name]
            assert config.max_batch_size == ensemble.max_batch_size
            optional = {tensor.name for tensor in config.input if tensor.optional}
            for key, taken in tensors(config.input).items():
                if key in optional and key not in step.input_map:
                    continue
                made = known[step.input_map[key]]
                assert fits(made, taken) or fits(taken, made)
            known |= {step.output_map[key]: made for key, made in tensors(config.output).items()}
        assert all(known[key] == made for key, made in tensors(ensemble.output).items())
    return configs


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [s.getsockname()[1] for s in sockets]
    for s in sockets:
        s.close()
    return ports
