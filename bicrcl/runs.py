"""A run's files. They hold no image, file name or backbone weight, and no pickle."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from bicrcl.analytic import Statistics, folds_of
from bicrcl.errors import BicrclError
from bicrcl.learners import Learners
from bicrcl.metrics import Task, summarise
from bicrcl.report import REPORT, render_report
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
SINCE_FORMAT_2 = ("heads.familiarity.", "fusion.calibrated", "calibration.")
LEARNERS = ("conservative", "radical")
Tensors = dict[str, Tensor]


def learnt_tensors(learners: Learners) -> Tensors:
    """All that learning sets, but for the statistics, by its name in the file."""
    state = learners.state_dict(keep_vars=True)
    tensors = {name: tensor for name, tensor in state.items() if not name.startswith("encoder.")}
    for learner, name in enumerate(LEARNERS):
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
        for learner, sums in zip(LEARNERS, statistics, strict=False)
        for name, tensor in sums.pack().items()
    }


def unpack(packed: Tensors, device: torch.device) -> list[Statistics]:
    parts = (
        {key.partition(".")[2]: tensor for key, tensor in packed.items() if key.startswith(learner)}
        for learner in LEARNERS
    )
    return [Statistics.unpack(part, device) for part in parts if part]


def write_run(
    folder: Path, learners: Learners, packed: Tensors, backbone_sha256: str, report: bool
) -> None:
    tasks = learners.tasks
    description = {
        "format": RUN_FORMAT,
        "classes": learners.classes,
        "config": asdict(learners.config),
        "backbone_sha256": backbone_sha256,
        "tasks": [asdict(task) for task in tasks],
    }
    with atomic_folder(folder) as draft:
        write_json(metrics := draft / "metrics.json", summarise(tasks))
        if report:
            (draft / REPORT).write_bytes(render_report(tasks, tasks[-1].evaluation))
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
        tasks = [Task(**task) for task in content["tasks"]]
        weights, packed = _map(folder / WEIGHTS), _map(folder / STATISTICS)
        if content["format"] == 1:
            _upgrade(learners, tasks, weights, packed)
        restore(learners, tasks, weights)
    return packed


def _upgrade(learners: Learners, tasks: list[Task], weights: Tensors, packed: Tensors) -> None:
    """Format 1 was not calibrated, and stays so until it learns. Its masses follow from counts."""
    weights |= {k: t for k, t in learners.state_dict().items() if k.startswith(SINCE_FORMAT_2)}
    config, classes = learners.config, [name for task in tasks for name in task.new_classes]
    mass, seen = np.zeros((2, len(classes))), Counter[str]()
    for number, task in enumerate(tasks):
        twice = config.radical_statistics == "shared" and number > 0 and bool(task.losses)
        for name, count in task.images.items():
            sizes = np.bincount(folds_of(seen[name] + np.arange(count)), minlength=2) * (1 + twice)
            seen[name] += count
            mass[:, classes.index(name)] += sizes / (seen[name] if config.balance_classes else 1)
    for learner in LEARNERS:
        if f"{learner}.gram" in packed:
            packed[f"{learner}.mass"] = torch.tensor(mass)
            packed[f"{learner}.total"] = torch.tensor(mass.sum(1))


def _map(path: Path) -> Tensors:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise BicrclError(f"{path}: missing or damaged: {error}") from error
