"""The model repository that `bicrcl-serve` gives Triton: a private copy of what it serves.

Triton watches this folder. A version's steps are loaded, beside the old ones if there are any, and
must pass the proof; only then do the entries that clients call point at them. So a version that
fails here never takes traffic, whatever happens to the bundle.
"""

import contextlib
import copy
import fnmatch
import io
import json
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.client import Client, Refused
from bicrcl.runtime.manifest import GRAPHS, Manifest
from bicrcl.runtime.versions import Version
from bicrcl.utils.progress import log
from bicrcl_export.bundle.configs import (
    as_bytes,
    entries,
    mend,
    parse,
    read_config,
    render,
    stored_configs,
    write_entry,
)
from bicrcl_export.bundle.steps import RENEWED, renew_steps
from bicrcl_export.service.serve.proof import Answer, Proof

LOAD_SECONDS = 300
POLL_SECONDS = 1
NOTICE_SECONDS = 4 * POLL_SECONDS
DRAIN_SECONDS = 60  # a version that has answered nothing for this long has no request left
PROVEN = ("features", "logits")  # what the proof must see, beside the public outputs
JOINED = ("heads", "fusion")  # the graphs that the encoder's step can go on to


@dataclass
class _Retiring:
    version: Version
    activity: object = None
    since: float = 0


def polling(seconds: float) -> Iterator[None]:
    """For a loop that asks Triton again and again, and gives up after so long."""
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        time.sleep(0.05)
        yield


class RepositoryManager:
    """With no `gpus`, a bundle that was made for one gets configs for the CPU."""

    def __init__(
        self, root: Path, client: Client, gpus: int, decoders: int | None, stand_in: bool = False
    ) -> None:
        self.root, self.client, self.gpus, self.decoders = root, client, gpus, decoders
        self.stand_in = stand_in
        self.repository = root / "triton"  # as in a bundle, so that a copy can be opened as one
        self.repository.mkdir()
        self.gpu_pool = False  # whether Triton may keep what passes between steps on the GPU
        self.live: Version | None = None
        self._configs: dict[int, dict[str, Any]] = {}  # of each loaded version's steps and entries
        self._retiring: dict[int, _Retiring] = {}
        self._failed: set[Version] = set()  # they stay until Triton has stopped reading them

    def place(self, version: Version) -> None:
        """Before Triton first starts."""
        # For every batch, ONNX Runtime's backend would otherwise allocate and free GPU memory,
        # which waits for the whole GPU. TensorRT's has buffers of its own.
        self.gpu_pool = self.gpus > 0 and not version.manifest.triton_platform
        self._copy(version)

    def withdraw(self, version: Version) -> None:
        """While Triton is stopped: it will start with this version's steps, and no public name."""
        for other in [*self._failed, *(old.version for old in self._retiring.values())]:
            self._remove(other)
        for model in entries(version.name).values():
            shutil.rmtree(self.repository / model, ignore_errors=True)
        self._write_trials(version)

    def copy_of(self, version: Version) -> Version:
        return Version(self.root, version.name, version.number)

    def prepare_proof(self, version: Version) -> Future[Proof]:
        """In the background, from the copy's own graphs, while Triton loads them too."""
        copied = self.copy_of(version)
        pool = ThreadPoolExecutor(1)
        proof = pool.submit(lambda: Proof(Bundle(copied, "cpu"), copied.manifest.precision))
        pool.shutdown(wait=False)
        return proof

    def admit(self, version: Version, proof: Future[Proof]) -> None:
        """Give a loaded version the public names, if it passes the proof."""
        self._prove(version, proof)
        self._point_at(version)
        self._wait_until_public(version)

    def swap(self, version: Version) -> None:
        """While Triton runs. On an error the live version stays."""
        if version in self._failed:
            self._remove(version)
        is_loaded = version.number in self._configs
        if is_loaded and self.copy_of(version).manifest.digest != version.manifest.digest:
            raise BicrclError(f"{version}: has been replaced by another; start the server again")
        try:
            if not is_loaded:
                self._wait_until_unloaded(version)
                self._copy(version)
            self._write_trials(version)
            proof = self.prepare_proof(version)
            self._wait_until_loaded(version)
            self.admit(version, proof)
        except BicrclError:
            if version != self.live and version.number not in self._retiring:
                self._failed.add(version)
            raise

    def retire_idle(self) -> None:
        """Unload the versions that were replaced, once their last requests are answered."""
        for version in list(self._failed):
            if all(model.get("state") != "LOADING" for model in self._states(version)):
                self._remove(version)
        for old in list(self._retiring.values()):
            activity = self.client.call(f"models/{old.version.step('encoder')}/stats")
            if activity != old.activity:
                old.activity, old.since = activity, time.monotonic()
            elif time.monotonic() - old.since > DRAIN_SECONDS:
                self._remove(old.version)

    def _copy(self, version: Version) -> None:
        manifest = version.manifest
        if manifest.device == "cuda" and not self.gpus:
            log.warning("%s is for a GPU, which this Triton lacks: it will be slow", version)
        draft = Version(self.root / "draft", version.name, version.number)
        try:
            for step in manifest.steps:
                folder, mended = draft.folder(step), shutil.ignore_patterns(RENEWED)  # no checksum
                shutil.copytree(version.folder(step), folder, ignore=mended)
                for path in (folder, *folder.rglob("*")):  # the bundle may be read-only
                    path.chmod(0o700)
            shutil.copyfile(version.manifest_path, draft.manifest_path)
            draft.verify()
            stored = stored_configs(version, manifest).items()
            configs = {m: self._config(version, manifest, m, read_config(p)) for m, p in stored}
            renew_steps(draft, manifest)
            (copied := self.copy_of(version)).shelf.mkdir(parents=True, exist_ok=True)
            if self.stand_in and _can_join(configs, version, self._here(manifest)):
                for step in JOINED:  # before Triton finds the encoder, which needs them
                    draft.folder(step).rename(copied.shelf / version.step(step))
                _join(configs, copied)
            for step in filter(configs.__contains__, manifest.steps):
                (draft.folder(step) / "config.pbtxt").write_bytes(as_bytes(configs[step]))
                draft.folder(step).rename(self.repository / version.step(step))
            draft.manifest_path.replace(copied.manifest_path)
        except BicrclError:
            version.verify()  # names the bundle's file, where the first error names the copy
            raise
        except (OSError, ValueError) as error:
            raise BicrclError(f"{version}: cannot be copied for Triton: {error}") from error
        finally:
            shutil.rmtree(draft.bundle, ignore_errors=True)
        self._configs[version.number] = configs

    def _here(self, manifest: Manifest) -> Manifest:
        """As if the version had been exported for this machine."""
        here = replace(manifest, cores=None)
        if self.decoders:
            here = replace(here, options=here.options | {"decoders": self.decoders})
        if manifest.device == "cuda" and not self.gpus:
            here = replace(here, device="cpu", engines=None)
        return here

    def _config(self, version: Version, manifest: Manifest, model: str, config: Any) -> Any:
        """A step's or an entry's. One that is as export wrote it is sized for this machine."""
        here = self._here(manifest)
        mend(config, model, version, manifest)
        if here.device != manifest.device or config == parse(render(model, version, manifest)):
            config = parse(render(model, version, here))
            if self.gpu_pool and here.device == "cuda" and model in ("fusion", "labels"):
                # The heads' outputs stay on the GPU. A step on the CPU would fetch them on the null
                # stream, which waits for the encoder; one on the GPU has a stream of its own.
                (group,) = config.instance_group
                group.kind = group.KIND_GPU
        if model == "image":  # a DICOM report names the model that answered
            config.parameters["checksum"].string_value = manifest.digest
        if model == "decode" and self.decoders:
            for group in config.instance_group or [config.instance_group.add()]:
                group.count = self.decoders
        return config

    def _write_trials(self, version: Version) -> None:
        """The entries under names that no client knows, with what passes between the steps too."""
        configs = self._configs[version.number]
        steps = {config.name: config for config in configs.values()}
        for entry in entries(version.name):
            trial = copy.deepcopy(configs[entry])
            trial.name = _trial(version, entry)
            for step in trial.ensemble_scheduling.step:
                for output in steps[step.model_name].output if step.model_name in steps else ():
                    if (name := step.output_map.get(output.name)) in PROVEN:
                        trial.output.add(name=name, data_type=output.data_type, dims=output.dims)
            write_entry(self.repository / trial.name, version.number, as_bytes(trial), self.root)

    def _prove(self, version: Version, proof: Future[Proof]) -> None:
        configs = self._configs[version.number].values()
        groups = [[*config.instance_group] for config in configs]
        on_gpu = any(group.kind == group.KIND_GPU for step in groups for group in step)
        instances = max(sum(map(self._instances, step)) for step in groups)
        largest = max(min(config.max_batch_size for config in configs), 1)
        ask = partial(self._ask, _trial(version, "image"))
        (proving := self.root / f"proving-{version.number}").touch()  # see counters.py
        try:
            count = proof.result().run(ask, "cuda" if on_gpu else "cpu", instances, largest, True)
        except Refused as error:
            raise CheckFailed(f"{version}: Triton cannot answer: {error.cause}") from error
        except CheckFailed as error:
            raise CheckFailed(
                f"{version} is not served, as Triton does not give the answers of its ONNX graphs: "
                f"{error}. Undo any change to the configs in {version.folder('encoder').parent}, "
                "build its engines again if it has any, or try another release of Triton"
            ) from error
        finally:
            proving.unlink()
        log.info("Version %d passed the proof on %d requests", version.number, count)

    def _instances(self, group: Any) -> int:
        """A group on the GPU has its count on each of them."""
        gpus = (len(group.gpus) or self.gpus) if group.kind == group.KIND_GPU else 1
        return (group.count or 1) * gpus

    def _ask(self, model: str, pixels: np.ndarray) -> Answer:
        """A full queue is no fault: the version may still be answering its last clients."""
        files = [*map(_png, pixels)]
        for _ in polling(LOAD_SECONDS):
            try:
                return self.client.infer(files, model)
            except Refused as error:
                if "queue" not in error.cause:
                    raise
        return self.client.infer(files, model)

    def _wait_until_loaded(self, version: Version) -> None:
        trials = {_trial(version, entry) for entry in entries(version.name)}
        progress, tried = time.monotonic(), set()
        for _ in polling(LOAD_SECONDS):
            now, states = time.monotonic(), self._states(version)
            waiting = [model for model in states if model.get("state") != "READY"]
            if not waiting and trials <= {model["name"] for model in states}:
                return
            loading = {model["name"] for model in waiting if model.get("state") == "LOADING"}
            tried |= loading
            progress = now if loading or not waiting else progress
            # Until Triton has tried a model, its state is none, or that of an earlier copy. That is
            # so too if it cannot accept the config, and only time tells the two apart.
            failed = [model for model in waiting if model["name"] in tried and _has_failed(model)]
            if failed or now - progress > NOTICE_SECONDS:
                raise CheckFailed(f"Triton cannot load {version}: {_cause(failed or waiting)}")
        raise CheckFailed(f"Triton did not load {version} within {LOAD_SECONDS} s")

    def _wait_until_unloaded(self, version: Version) -> None:
        """If a step of an earlier copy is still loaded, a new one that fails would look ready."""
        for _ in polling(DRAIN_SECONDS):
            if not _of(version, self.client.call("models/stats")["model_stats"]):
                return

    def _states(self, version: Version) -> list[dict[str, Any]]:
        return _of(version, self.client.call("repository/index", b"{}"))

    def _wait_until_public(self, version: Version) -> None:
        """Asked with no image, which the metrics would count."""
        for _ in polling(LOAD_SECONDS):
            with contextlib.suppress(Refused):
                for model in entries(version.name).values():
                    self.client.call(f"models/{model}/versions/{version.number}")
                return

    def _point_at(self, version: Version) -> None:
        for entry, model in entries(version.name).items():
            config = self._configs[version.number][entry]
            write_entry(self.repository / model, version.number, as_bytes(config), self.root)
        if self.live is not None:
            self._retiring[self.live.number] = _Retiring(self.live)
        self._retiring.pop(version.number, None)
        self.live = version

    def _remove(self, version: Version) -> None:
        self._failed.discard(version)
        self._configs.pop(version.number, None)
        self._retiring.pop(version.number, None)
        for folder in sorted(self.repository.glob(version.step("*")), reverse=True):
            with contextlib.suppress(OSError):
                shutil.rmtree(folder.rename(self.root / folder.name))
        shutil.rmtree(self.copy_of(version).shelf, ignore_errors=True)


def _can_join(configs: dict[str, Any], version: Version, here: Manifest) -> bool:
    """A cascade calls each graph itself, and whoever tuned a graph's step wants that step."""
    untouched = (configs[step] == parse(render(step, version, here)) for step in GRAPHS)
    return "cascade" not in configs and all(untouched)


def _join(configs: dict[str, Any], copied: Version) -> None:
    """Let the encoder's step run the heads and the fusion too, from the copy's shelf.

    With the stand-in each step is a process, and to reach one costs more than those graphs do.
    """
    encoder = configs["encoder"]
    encoder.parameters["then"].string_value = json.dumps([str(copied.graph(s)) for s in JOINED])
    for step in JOINED:
        encoder.output.extend(configs.pop(step).output)
        for entry in entries(copied.name):
            steps = configs[entry].ensemble_scheduling.step
            named = {each.model_name: each for each in steps}
            named[encoder.name].output_map.update(named[copied.step(step)].output_map)
            steps.remove(named[copied.step(step)])


def _trial(version: Version, entry: str) -> str:
    return version.step(f"trial-{entry}")


def _png(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def _of(version: Version, models: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [model for model in models if fnmatch.fnmatchcase(model["name"], version.step("*"))]


def _has_failed(model: dict[str, Any]) -> bool:
    return model.get("state") == "UNAVAILABLE" and model.get("reason", "unloaded") != "unloaded"


def _cause(models: list[dict[str, Any]]) -> str:
    if failed := next(filter(_has_failed, models), None):
        return f"{failed['name']}: {failed['reason'].strip().splitlines()[0]}"
    return f"{models[0]['name']} was refused; Triton's message is above"
