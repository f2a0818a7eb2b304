"""A run's files. They hold no image, file name or backbone weight, and no pickle."""

from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from bicrcl.adapters import CONSERVATIVE, RADICAL
from bicrcl.analytic import Statistics
from bicrcl.errors import BicrclError
from bicrcl.learners import Learners
from bicrcl.metrics import Task, summarise
from bicrcl.storage import (
    RUN_FORMAT,
    RUN_MANIFEST,
    atomic_folder,
    checksum,
    manifest,
    verify_file,
    write_json,
    write_manifest,
)

WEIGHTS, STATISTICS = "weights.safetensors", "statistics.safetensors"
RANGES = "ranges."
Tensors = dict[str, Tensor]


def learnt_tensors(learners: Learners) -> Tensors:
    """All that learning sets, but for the statistics, by its name in the file."""
    state = learners.state_dict(keep_vars=True)
    tensors = {name: tensor for name, tensor in state.items() if not name.startswith("encoder.")}
    for learner, name in ((CONSERVATIVE, "conservative"), (RADICAL, "radical")):
        for block, mlp in enumerate(learners.encoder.mlps, learners.encoder.first_adapted):
            tensors[f"{name}_adapter.{block}.down"] = mlp.down[learner]
            tensors[f"{name}_adapter.{block}.up"] = mlp.up[learner]
    return tensors | {RANGES + name: seen for name, seen in learners.ranges.items()}


def restore(learners: Learners, tasks: list[Task], tensors: Tensors) -> None:
    """Give new learners this history and these weights."""
    learners.tasks = tasks
    learners.ranges = {
        name.removeprefix(RANGES): torch.empty_like(tensor)
        for name, tensor in tensors.items()
        if name.startswith(RANGES)
    }
    classes, heads = len(learners.classes), learners.heads
    heads.weights = heads.weights.new_zeros(2, heads.width, classes)
    for head in (learners.conservative_head, learners.radical_head):
        head.imprint(head.weight.new_zeros(classes, learners.encoder.width))
    for name, target in learnt_tensors(learners).items():
        if tensors[name].shape != target.shape:
            raise TypeError(
                f"{name} has shape {list(tensors[name].shape)}, not {list(target.shape)}"
            )
        target.copy_(tensors[name])


def pack(statistics: list[Statistics]) -> Tensors:
    return {
        f"{learner}.{name}": tensor
        for learner, sums in zip(("conservative", "radical"), statistics, strict=False)
        for name, tensor in sums.pack().items()
    }


def unpack(packed: Tensors, device: torch.device) -> list[Statistics]:
    learners = ["conservative", *["radical"] * ("radical.gram" in packed)]
    return [Statistics.unpack(packed[f"{n}.gram"], packed[f"{n}.cross"], device) for n in learners]


def write_run(folder: Path, learners: Learners, packed: Tensors, backbone_sha256: str) -> None:
    description = {
        "format": RUN_FORMAT,
        "classes": learners.classes,
        "config": asdict(learners.config),
        "backbone_sha256": backbone_sha256,
        "tasks": [asdict(task) for task in learners.tasks],
    }
    with atomic_folder(folder) as draft:
        write_json(metrics := draft / "metrics.json", summarise(learners.tasks))
        for name, tensors in ((WEIGHTS, learnt_tensors(learners)), (STATISTICS, packed)):
            try:
                save_file({key: t.cpu().contiguous() for key, t in tensors.items()}, draft / name)
            except SafetensorError as error:
                raise OSError(str(error)) from error
            (draft / name).chmod(metrics.stat().st_mode)  # safetensors ignores umask
        sha256 = {name: checksum(draft / name) for name in (WEIGHTS, STATISTICS)}
        write_manifest(draft / RUN_MANIFEST, description | {"sha256": sha256})


def read_run(folder: Path, learners: Learners, backbone_sha256: str) -> Tensors:
    """Restore the learners. Returns the statistics still packed: only learning needs them."""
    with manifest(folder / RUN_MANIFEST, RUN_FORMAT) as content:
        if content["backbone_sha256"] != backbone_sha256:
            raise BicrclError(
                f"{folder}: was trained on other weights than {learners.config.backbone} now "
                "holds; --backbone FOLDER names a copy of the original"
            )
        for name in (WEIGHTS, STATISTICS):
            verify_file(folder / name, content["sha256"][name])
        restore(learners, [Task(**task) for task in content["tasks"]], _map(folder / WEIGHTS))
    return _map(folder / STATISTICS)


def _map(path: Path) -> Tensors:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise BicrclError(f"{path}: missing or damaged: {error}") from error
