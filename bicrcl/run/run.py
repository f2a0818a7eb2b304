"""A run: its settings, its network and its state, in memory and on disk.

Its files hold no image, file name or backbone weight, and no pickle.
"""

import copy
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, load_file, save_file
from torch import Tensor

from bicrcl.config import Config
from bicrcl.data.loading import settled_resize
from bicrcl.decisions.drift import Profile
from bicrcl.errors import BicrclError
from bicrcl.history.accuracy import summarise
from bicrcl.history.holdings import LEDGER
from bicrcl.history.records import record_as_json, record_from_json
from bicrcl.learning.calibration import training_profile
from bicrcl.learning.pruning import apply_cuts
from bicrcl.learning.state import Calibration, RoundingNoise, RunState
from bicrcl.learning.statistics import Packed
from bicrcl.migrations import (
    upgraded_ledger,
    upgraded_run,
    upgraded_statistics,
    upgraded_sums,
    upgraded_weights,
)
from bicrcl.nn.backbone import Origin, load_backbone
from bicrcl.nn.network import Network
from bicrcl.run.manifest import check_fixed
from bicrcl.utils.blame import blaming
from bicrcl.utils.checksums import (
    DAMAGED,
    RUN_MANIFEST,
    checksum,
    manifest,
    read_run_manifest,
    verify_file,
    write_manifest,
)
from bicrcl.utils.storage import atomic_folder, write_json

WEIGHTS, STATISTICS = "weights.safetensors", "statistics.safetensors"
INCREMENT = re.compile(r"increment\.([\w-]+)\.(\w+)\.safetensors")  # of a task and a learner
INCREMENTS = "increments.safetensors"  # where a run has them all in one file
RANGES, CALIBRATION, PRUNING, ROUNDING = "ranges.", "calibration.", "pruning.", "rounding."
LEARNERS = ("conservative", "radical")
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Run:
    """All that learning needs to go on. A `Model` predicts with it, and changes copies of it."""

    config: Config  # with what its open-ended settings came to
    origin: Origin  # of its backbone
    backbone_licence: str | None
    network: Network
    state: RunState = field(default_factory=RunState)
    # These hold until it changes: the digest of the call that made it, where it is stored, and its
    # manifest's checksum.
    job: dict[str, Any] | None = None
    folder: Path | None = None
    checksum: str | None = None

    @classmethod
    def new(cls, config: Config, device: torch.device, like: Path | None = None) -> "Run":
        """One that has learnt nothing. It loads its backbone as the run in `like` did."""
        origin = None
        if like is not None:
            stored = read_run_manifest(like)
            same = stored["config"]["backbone"] == config.backbone
            revision = stored["backbone_revision"] if same else None
            origin = Origin(stored["backbone_sha256"], revision, stored["backbone_strict"])
        backbone = load_backbone(config.backbone, config.depth, config.image_size, origin)
        origin = Origin(backbone.sha256, backbone.revision, origin is None or origin.strict)
        network = Network(backbone, config).to(device)
        config = replace(
            config,
            backbone=backbone.name,
            depth=network.encoder.depth,
            image_size=backbone.image_size,
            resize=settled_resize(config.resize),
            projection=network.heads.projection.shape[1],
        )
        return cls(config, origin, backbone.licence, network)

    def read(self, folder: Path) -> "Run":
        """The run in `folder`, with the backbone and the settings of this new one."""
        check_fixed(folder, self.config)
        if read_run_manifest(folder)["backbone_sha256"] != self.origin.sha256:
            raise BicrclError(
                f"{folder}: was trained on other weights than {self.config.backbone} now holds; "
                "--backbone FOLDER names a copy of the original"
            )
        with manifest(folder / RUN_MANIFEST) as stored:
            content, network = upgraded_run(stored), self.network.copy()
            state = _read_state(folder, content, network)
        return replace(self, network=network, state=state, job=content["job"]).stored_in(folder)

    def stored_in(self, folder: Path) -> "Run":
        return replace(
            self, folder=folder.absolute(), checksum=read_run_manifest(folder)["checksum"]
        )

    def save(self, folder: Path, report: bool = True, linking: Path | None = None) -> None:
        """Whole or not at all. It shares unchanged increments with runs in the folder `linking`."""
        state, records = self.state, [*map(record_as_json, self.state.tasks)]
        files: dict[str, Mapping[str, Tensor]] = {WEIGHTS: self._learnt_tensors()}
        files |= {STATISTICS: _flat(state.statistics)}
        files |= {LEDGER: _flat(state.ledger)} if state.ledger else {}
        files |= {_increment_file(key): added for key, added in state.increments.items()}
        with atomic_folder(folder) as draft:
            metrics = draft / "metrics.json"
            write_json(metrics, summarise(state.tasks) | {"tasks": records})
            mode = metrics.stat().st_mode  # safetensors ignores umask
            sha256 = {name: _store(own, draft / name, mode, linking) for name, own in files.items()}
            if report:
                from bicrcl.evaluation.report import REPORT, render_run  # matplotlib is slow

                page = render_run(state.tasks, self.config.backbone, sha256[WEIGHTS])
                (draft / REPORT).write_bytes(page)
            facts = {"classes": state.classes, "config": asdict(self.config)}
            about = {f"backbone_{key}": value for key, value in asdict(self.origin).items()}
            about |= {"job": self.job, "tasks": records}
            write_manifest(draft / RUN_MANIFEST, facts | about | {"sha256": sha256})

    def copy(self) -> "Run":
        """One that may be changed."""
        network, state = self.network.copy(), self.state.copy()
        return replace(self, network=network, state=state, job=None, folder=None, checksum=None)

    def on_cpu(self) -> "Run":
        on_cpu = self.network.device.type == "cpu"
        return self if on_cpu else replace(self, network=copy.deepcopy(self.network).cpu())

    @property
    def profile(self) -> Profile | None:
        return training_profile(self.network.heads, self.state)

    def _learnt_tensors(self) -> Tensors:
        """All that learning sets, but for the statistics, by its name in the file."""
        network, state = self.network, self.state
        tensors = _network_tensors(network) | _named(CALIBRATION, state.calibration._asdict())
        if network.heads.signs:
            tensors["heads.projection"] = network.heads.projection.to(torch.int8)
        noise = state.rounding.variances | {"slope": state.rounding.slope}
        tensors |= {ROUNDING + k: torch.tensor(v, dtype=torch.float64) for k, v in noise.items()}
        return tensors | _named(RANGES, state.ranges) | _named(PRUNING, network.encoder.pruning)


def _read_state(folder: Path, content: dict[str, Any], network: Network) -> RunState:
    """This also gives a new `network` the run's weights. `content` is the run's manifest."""
    sha256, heads = content["sha256"], network.heads
    verify_file(folder / WEIGHTS, sha256[WEIGHTS])
    weights = upgraded_weights(content, _map(folder / WEIGHTS), _network_tensors(network))
    ranges, calibration, cuts = (
        {name: tensor.clone() for name, tensor in _part(prefix, weights).items()}
        for prefix in (RANGES, CALIBRATION, PRUNING)
    )
    tasks = [*map(record_from_json, content["tasks"])]

    def stored(name: str, read: Callable[[Tensors], Any] | None = None) -> Mapping[str, Any]:
        return StoredTensors(folder / name, sha256[name], read) if name in sha256 else {}

    statistics = stored(STATISTICS, partial(_upgraded_statistics, content))
    ledger = stored(LEDGER, lambda flat: _nested(_upgraded_ledger(content, flat)))
    apart = filter(None, map(INCREMENT.fullmatch, sha256))
    increments: Mapping[str, Packed] = {f"{m[1]}/{m[2]}": stored(m[0]) for m in apart}
    increments = increments or stored(INCREMENTS, lambda flat: _nested(upgraded_sums(flat)))
    noise = {name: float(value) for name, value in _part(ROUNDING, weights).items()}
    rounding = RoundingNoise(noise, noise.pop("slope", 0))
    state = RunState(
        tasks, statistics, Calibration(**calibration), ranges, rounding, ledger, increments
    )

    apply_cuts(network.encoder, cuts)
    heads.weights = heads.weights.new_zeros(2, heads.width, classes := len(state.classes))
    network.fusion.regroup(torch.zeros(0, classes))
    for head in network.cosine_heads:
        head.imprint(head.weight.new_zeros(classes, network.encoder.width))
    heads.projection = heads.projection.clone()  # copies of a network share it
    for name, target in _network_tensors(network).items():
        if (shape := weights[name].shape) != target.shape:
            raise TypeError(f"{name} has shape {list(shape)}, not {list(target.shape)}")
        target.copy_(weights[name])
    return state


def _upgraded_statistics(content: dict[str, Any], tensors: Tensors) -> dict[str, Tensors]:
    """Copied out of the file: the last digits of MKL's products depend on a matrix's alignment."""
    upgraded = upgraded_statistics(content, tensors)
    mapped = tensors.keys() & upgraded.keys()
    return _nested(upgraded | {name: upgraded[name].clone() for name in mapped})


def _upgraded_ledger(content: dict[str, Any], tensors: Tensors) -> Tensors:
    arrays = upgraded_ledger(content, {name: tensor.numpy() for name, tensor in tensors.items()})
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _increment_file(key: str) -> str:
    return f"increment.{key.replace('/', '.')}.safetensors"


def _store(tensors: Mapping[str, Tensor], path: Path, mode: int, linking: Path | None) -> str:
    """Returns the file's checksum. A link keeps the old one, so damage still shows."""
    if linking and isinstance(tensors, StoredTensors) and tensors.lies_in(linking):
        with suppress(OSError):  # not every file system has hard links
            path.hardlink_to(tensors.path)
            return tensors.sha256
    try:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)
    return checksum(path)


class StoredTensors(Mapping[str, Any]):
    """Mapped now, and verified and `read` on first use, since only learning needs them."""

    def __init__(self, path: Path, sha256: str, read: Callable[[Tensors], Any] | None) -> None:
        """With no `read`, not even its header is touched, which costs a megabyte of memory."""
        self.path, self.sha256, self._read = path, sha256, read
        self._mapped = _map(path) if read else {}
        with blaming(f"{path}: missing or damaged", OSError, RuntimeError):
            self.nbytes = path.stat().st_size
            # Unlike NumPy's, this map holds no file open, and a run may have a thousand files.
            self._content = torch.from_file(str(path), False, self.nbytes, dtype=torch.uint8)

    def lies_in(self, folder: Path) -> bool:
        return self.path.resolve().is_relative_to(folder.resolve())

    @cached_property
    def _parts(self) -> dict[str, Any]:
        if hashlib.sha256(self._content.numpy().data).hexdigest() != self.sha256:
            raise BicrclError(f"{self.path}: {DAMAGED}")
        if self._read is None:
            return load(vars(self).pop("_content").numpy().tobytes())
        del self._content
        return self._read(vars(self).pop("_mapped"))

    def __getitem__(self, key: str) -> Any:
        return self._parts[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def _network_tensors(network: Network) -> Tensors:
    state = network.state_dict(keep_vars=True)
    tensors = {name: tensor for name, tensor in state.items() if not name.startswith("encoder.")}
    for learner, name in enumerate(LEARNERS):
        for block, adapter in network.encoder.adapters.items():
            tensors[f"{name}_adapter.{block}.down"] = adapter.down[learner]
            tensors[f"{name}_adapter.{block}.up"] = adapter.up[learner]
    return tensors


def _flat(statistics: Mapping[str, Packed]) -> Tensors:
    return {f"{key}.{n}": t for key, packed in statistics.items() for n, t in packed.items()}


def _nested(flat: Tensors) -> dict[str, Tensors]:
    parts: dict[str, Tensors] = {}
    for name, tensor in sorted(flat.items()):
        key, _, rest = name.partition(".")
        parts.setdefault(key, {})[rest] = tensor
    return parts


def _named(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _part(prefix: str, tensors: Tensors) -> Tensors:
    return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}


def _map(path: Path) -> Tensors:
    with blaming(f"{path}: missing or damaged", OSError, SafetensorError):
        return load_file(path)
