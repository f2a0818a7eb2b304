"""Upgrade what an earlier release stored, once, as it is opened. Nothing else asks its age.

Each table holds the fields that a format added, with the values that were true before it. They are
spelt out, so that a default can change without changing a stored run.
"""

import base64
import hashlib
import json
import struct
import zlib
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

from bicrcl.errors import BicrclError

FORMAT = 5  # of runs and bundles alike
T = TypeVar("T")
Json = dict[str, Any]
THREADS = "intra_op_thread_count"

# Of a run's settings: the last is from format 4, and the others from format 3.
SETTINGS = {
    "resize": "pillow",
    "read_centre_token": [],
    "mlp_share": [],
    "sharp_centre": [],
    "projection_weights": "normal",
    "symmetry": "none",
    "small_class": 128,
    "folds": "rank",
    "compact_sums": False,
    "merge_megabytes": 600,
    "tile_microns": "none",
}
FORMAT_5_SETTINGS = {"reduce_large": False, "window": "own", "measuring_luts": True}
FORMAT_5_SETTINGS |= {"colour_detail": 1.0, "changed_views": 0, "multi_label": False}
STUDY_SETTINGS = ("forward_transfer", "cross_loss")  # up to format 3; no stored tensor needs them
# Of a version's manifest, by the format that added them.
VERSION_FIELDS: dict[int, Json] = {
    2: {"has_unfamiliarity": False},
    3: {"has_learner_step": True},
    4: {"tile_microns": None},
}


def upgraded_run(content: Json) -> Json:
    """Of `run.json`."""
    if content["format"] == FORMAT:
        return content
    tasks = _upgraded_tasks(content["tasks"])
    config = FORMAT_5_SETTINGS | content.get("config", {})
    if config.get("preset") != "paper":  # its encoder is fixed, but its later tasks can have views
        config["changed_views"] = 2
    content = content | {"config": config}
    if content["format"] == 4:
        return content | {"tasks": tasks}
    for number, task in enumerate(tasks, 1):
        # Before format 3 a task had no id, and is known by its record.
        facts = [task.get("losses", []), task.get("image_size", []), task.get("fingerprints", {})]
        digest = hashlib.sha256(repr([*facts, sum(task["images"].values())]).encode()).hexdigest()
        task["id"] = task.get("id") or f"{number:06}-{digest[:16]}"
    config = {k: v for k, v in (SETTINGS | content["config"]).items() if k not in STUDY_SETTINGS}
    config["merge_megabytes"] *= 2  # an increment was in float32, and is now in float64
    added = {"job": None, "backbone_revision": None, "backbone_strict": False}
    return added | content | {"config": config, "tasks": tasks}


def upgraded_plan(content: Json, unfinished: Path) -> Json:
    """Of the `plan.json` in that folder. Before format 4, its tasks were learnt in another way."""
    if content["format"] < 4:
        raise BicrclError(
            f"{unfinished.parent}: was begun by an earlier release; finish it with that one, or "
            f"remove it. A whole task in {unfinished} is a run that --from can go on from"
        )
    if content["format"] == 4:
        content["call"]["config"] = FORMAT_5_SETTINGS | content["call"]["config"]
    return content


def upgraded_sums(tensors: dict[str, Any]) -> dict[str, Any]:
    """Up to format 4, HᵀH was its lower triangle in one line. Now it is in bands of 384 rows."""
    upgraded = dict(tensors)
    for key in [name.removesuffix("gram") for name in tensors if name.endswith(".gram")]:
        width = tensors[f"{key}cross"].shape[1]
        for fold, triangle in enumerate(upgraded.pop(f"{key}gram")):
            for at, start in enumerate(range(0, width, 384)):
                end = min(start + 384, width)
                band = triangle.new_ones(end - start, end).double().tril_(start)
                values = triangle[start * (start + 1) // 2 : end * (end + 1) // 2]
                band.masked_scatter_(band > 0, values.double())
                band[:, start:] += band[:, start:].tril(-1).T
                upgraded[f"{key}band.{fold}.{at}"] = band
    return upgraded


def upgraded_statistics(content: Json, tensors: dict[str, Any]) -> dict[str, Any]:
    """A run of format 1 lacks the sums of its images' weights, which follow from the counts."""
    tensors = upgraded_sums(tensors)
    if content["format"] > 1:
        return tensors
    config, tasks = content["config"], content["tasks"]
    classes = [name for task in tasks for name in task["new_classes"]]
    mass, seen = [[0.0] * len(classes) for _ in range(2)], Counter[str]()
    for number, task in enumerate(tasks):
        twice = config["radical_statistics"] == "shared" and number > 0 and bool(task["losses"])
        for name, count in task["images"].items():
            seen[name] += count
            weight = (1 + twice) / (seen[name] if config["balance_classes"] else 1)
            for rank in range(seen[name] - count, seen[name]):
                mass[rank % 5 == 1][classes.index(name)] += weight
    return tensors | {
        key.replace("cross", name): cross.new_tensor(values).double()
        for key, cross in tensors.items()
        if key.endswith(".cross")
        for name, values in (("mass", mass), ("total", [*map(sum, mass)]))
    }


def upgraded_ledger(content: Json, arrays: dict[str, Any]) -> dict[str, Any]:
    """Of NumPy's arrays. Up to format 4, an image's views were the bits of one byte."""
    if content["format"] == FORMAT:
        return arrays
    pages = arrays if content["format"] == 4 else _pages(content, arrays)
    return {name: _named_views(a) if name.endswith(".views") else a for name, a in pages.items()}


def _named_views(masks: Any) -> Any:
    """A view's number was the sum of its moves, and an image's rows lie in this order of views."""
    import numpy as np  # a command's --help should not wait for it

    moves, order = {1: "mirror", 2: "upside_down", 4: "transpose"}, (0, 7, 1, 6, 3, 2, 4, 5)
    views = {n: [[name, []] for move, name in moves.items() if n & move] for n in order}
    lists = [[view for n, view in views.items() if mask >> n & 1] for mask in range(256)]
    lines = [json.dumps(own, separators=(",", ":")) + "\n" for own in lists]
    return np.frombuffer(bytearray("".join(lines[m] for m in masks.tolist()), "ascii"), np.uint8)


def _pages(content: Json, tensors: dict[str, Any]) -> dict[str, Any]:
    """Format 3 had one table for all tasks, with their adapters in place of sealed rows."""
    pages: dict[str, Any] = {}
    for index in sorted(set(tensors["tasks"].tolist())):
        rows = tensors["tasks"] == index
        page = {name: tensors[name][rows] for name in ("targets", "weights", "folds", "views")}
        page |= {"ids": tensors["keys"][rows], "sizes": 0 * page["targets"]}
        page["sealed"] = 0 * page["folds"][:0]
        page["adapters"] = tensors["adapters"][[*dict.fromkeys(tensors["used"][rows][0].tolist())]]
        pages |= {f"{content['tasks'][index]['id']}.{name}": t for name, t in page.items()}
    return pages


def upgraded_weights(content: Json, stored: dict[str, T], fresh: dict[str, T]) -> dict[str, T]:
    """A run of format 1 was not calibrated, and has a `fresh` network's values until it learns."""
    return fresh | stored if content["format"] == 1 else stored


def upgraded_version(content: Json) -> Json:
    """Of a version's manifest in a bundle."""
    if content["format"] == FORMAT:
        return content
    for added_in, fields in VERSION_FIELDS.items():
        content = fields | content if content["format"] < added_in else content
    return {"resize": "pillow"} | content | {"tasks": _upgraded_tasks(content.get("tasks", []))}


def upgraded_part(notes: Json, paths: Any) -> Json:
    """Of an archive's part, given Arrow's column. Once it had whole files, and no stamp or role."""
    if "hidden" in notes:
        return notes
    counts = Counter(names := [path.as_py() for path in paths])
    hidden = struct.pack(f"<{len(names)}q{16 * len(names)}x", *map(counts.get, names))
    passed_over = dict.fromkeys(notes["passed_over"], 0)
    return notes | {"hidden": base64.b64encode(zlib.compress(hidden)), "passed_over": passed_over}


def mend_config(config: Any, fresh: Any, written_in: int) -> None:
    """Of a Triton step, in place. A user may have tuned it, so only its faults are corrected."""
    _mend_engine(config)
    if written_in < 3:
        _mend_graph(config, fresh)


def _upgraded_tasks(tasks: list[Json]) -> list[Json]:
    """A tag comes from what neither an export nor a later change alters, so all agree on it."""
    seen, upgraded = Counter[str](), []
    for task in tasks:
        seen[facts := repr([task.get("losses", []), task.get("image_size", [])])] += 1
        tag = hashlib.sha256(f"{facts}{seen[facts]}".encode()).hexdigest()[:16]
        # Format 3 only counted what it forgot. Places below 0 stand for those images.
        places = task.get("forgotten_places", [])
        unplaced = range(len(places) - task.get("forgotten", 0), 0)
        upgraded.append({"tag": tag} | task | {"forgotten_places": [*unplaced, *places]})
    return upgraded


def _mend_engine(config: Any) -> None:
    """Turn off the CUDA graphs of Triton's TensorRT backend, which can give wrong answers.

    With `output_copy_stream` it takes turns with two sets of buffers but three sets of graphs, so
    in three executions of every six it returns an earlier batch's output. Even without that, it
    captures every batch size from one context, where TensorRT asks for a context for each.
    """
    is_engine = config.platform == "tensorrt_plan" or config.backend == "tensorrt"
    if is_engine and (cuda := config.optimization.cuda).graphs:
        for field in ("graphs", "graph_spec", "output_copy_stream"):
            cuda.ClearField(field)
        if not cuda.ListFields():
            config.optimization.ClearField("cuda")


def _mend_graph(config: Any, fresh: Any) -> None:
    """Take from a `fresh` config what the native ONNX Runtime backend needs.

    Up to format 2 instances and threads were left to its defaults, which crowd each other out.
    """
    if fresh.backend != "onnxruntime":
        return
    (usual,) = fresh.instance_group
    if not config.instance_group:
        config.instance_group.append(usual)
    for group in config.instance_group:
        group.count = group.count or usual.count
    if config.HasField("dynamic_batching") and not config.dynamic_batching.preferred_batch_size:
        sizes = fresh.dynamic_batching.preferred_batch_size  # else one instance takes the queue
        config.dynamic_batching.preferred_batch_size[:] = [
            size for size in sizes if size <= config.max_batch_size
        ]
    if THREADS not in config.parameters:
        threads = usual.count * int(fresh.parameters[THREADS].string_value)
        instances = sum(group.count for group in config.instance_group)
        config.parameters[THREADS].string_value = str(max(threads // instances, 1))
