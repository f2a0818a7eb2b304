"""Check every way to run a model on this GPU against the CPU's answers, and time them all.

Each path works in a process of its own, so that one which crashes or hangs stops no other.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import bicrcl
from bicrcl.errors import CheckFailed
from bicrcl.learning.features import LONG_PASS
from bicrcl.nn.network import operations_per_image
from bicrcl.run.model import Model
from bicrcl.runtime.backends import REFERENCE, backend_for
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.predictor import Predictor
from bicrcl.runtime.versions import Version
from bicrcl.utils.hardware import cores
from bicrcl.utils.progress import log
from bicrcl_bench.speed import hardware, samples
from bicrcl_bench.speed.discovery import EAGER, NO_GPU, exports, lacking
from bicrcl_bench.speed.engines import Engine, open_run
from bicrcl_bench.speed.latency import Race
from bicrcl_bench.speed.options import GpuCheckOptions
from bicrcl_bench.speed.paper_model import Baseline
from bicrcl_bench.speed.workers import Worker, cause_of
from bicrcl_export import export
from bicrcl_export.bundle.probes import feature_error
from bicrcl_export.service.serve.install import find_triton
from bicrcl_export.service.serve.proof import Proof, answer_of

READY_SECONDS = 360  # for all paths to start, which leaves the timing its share of 8 minutes
LATE_SECONDS = 20  # for each path that a slow one has kept waiting beyond that
ROUNDS = {"cpu": 2, "cuda": 10}
CHECKED_BATCHES = (1, 5, 16)
TOLERANCE = {"fp32": 0.01, "fp16": 0.1, "int8": 0.25}  # of an image's logits; bf16 counts as fp16
LEAST_ACCURACY = 90
TRITON = "Triton, from files over HTTP"


def check_gpu(asked: GpuCheckOptions) -> dict[str, Any]:
    """A latency report, with each path's verdict under `checks`."""
    with samples.bench_folder() as folder, contextlib.ExitStack() as stack:
        return GpuCheck(folder, stack, asked).run(asked.backbone)


class GpuCheck:
    def __init__(self, folder: Path, stack: contextlib.ExitStack, asked: GpuCheckOptions) -> None:
        self.folder, self.skip, self.device = folder, asked.skip, hardware.device_type(asked.device)
        self.triton, self.ready_by = find_triton(asked.triton), time.monotonic() + READY_SECONDS
        self.files = samples.write_images(folder / "test", 2, seed=0)
        self.race = Race(stack, self.files, self.device, decoded=True)
        self.checks: dict[str, dict[str, str]] = {}

    @property
    def deadline(self) -> float:
        return max(self.ready_by, time.monotonic() + LATE_SECONDS)

    def run(self, backbone: str | None) -> dict[str, Any]:
        model = self._train(backbone or str(samples.write_backbone(self.folder / "backbone")))
        self.operations = operations_per_image(model.network)
        self.expected = answers(model, self.files, model.batch_size)
        wanted = self._bundles()
        # Exports and builds are most of the time, and go on while PyTorch's paths start.
        with ThreadPoolExecutor(max(cores() // 4, 1)) as pool:
            exporting = {
                name: pool.submit(self._apart, export, self.trained, self.folder / name, **options)
                for name, options in wanted.items()
            }
            self._start_pytorch(model)
        for name, done in exporting.items():
            with self._path(name):
                done.result()
                self._start_bundle(name, wanted[name]["precision"])
        with self._path(TRITON):
            self._start_triton([name for name, done in exporting.items() if not done.exception()])
        for _, worker, cost in self.race.entries.values():
            worker.deadline, cost["gpu_memory_bytes"] = None, None  # they started side by side
        report = self.race.run(ROUNDS[self.device])
        for name, cause in report["skipped"].items():
            self._record(name, "FAILED", f"while it was timed: {cause}")
        checks = [{"path": name, **check} for name, check in self.checks.items()]
        report["skipped"] = {c["path"]: c["detail"] for c in checks if c["result"] != "passed"}
        return report | {"image_size": model.image_size, "images": "generated", "checks": checks}

    def _train(self, backbone: str) -> Model:
        """Returns the run on the CPU in fp32. If the GPU cannot train, the CPU does."""
        for device in dict.fromkeys([self.device, "cpu"]):
            # On a GPU, each of the two tasks is long enough to go through CUDA graphs.
            per_class = 2 * LONG_PASS // samples.CLASSES if device == "cuda" else 6
            samples.write_images(data := self.folder / f"train-{device}", per_class, seed=1)
            self.trained = run = self.folder / f"run-{device}"
            with self._path(name := f"training on {device}"):
                self._apart(bicrcl.train, data, run, backbone=backbone, tasks=2, device=device)
                found = (model := Model.open(run, "cpu")).predict(self.files)
                right = sum(r["label"] == Path(str(r["path"])).parent.name for r in found)
                detail = f"the CPU labels {right} of {len(found)} new images rightly with its run"
                if 100 * right < LEAST_ACCURACY * len(found):
                    raise CheckFailed(detail)
                self._record(name, "passed", detail)
                return model
        cause = self.checks[name]["detail"]
        raise CheckFailed(f"nothing can be checked, as training failed: {cause}")

    def _bundles(self) -> dict[str, dict[str, Any]]:
        """Export's options for each that can be checked here."""
        wanted = {}
        for name, backend, options in exports(self.folder / "test"):
            if backend.target in self.skip:
                self._record(name, "skipped", f"--skip {backend.target}")
            elif lacks := lacking(backend, self.device):
                self._record(name, "skipped", lacks)
            elif backend.device != self.device:
                self._record(name, "skipped", f"it is for --device {backend.device}")
            else:
                wanted[name] = {"precision": backend.fast[0], "learners": "both"} | options
        return wanted

    def _start_pytorch(self, model: Model) -> None:
        gpu = self.device == "cuda"
        precision = "fp16" if gpu else "fp32"
        proof = Proof(model, precision)
        baseline = Baseline.like(model, self.device)
        with self._path(EAGER):
            engine = Engine(EAGER, baseline.in_pytorch, self.device, "fp32", baseline.operations())
            self.race.start(engine, self.deadline)
        for name, form in (
            ("PyTorch", "eager"),
            ("PyTorch, CUDA graphs" if gpu else "PyTorch, folded", "folded"),
            ("PyTorch, compiled", "compiled"),
        ):
            if form in self.skip:
                self._record(name, "skipped", f"--skip {form}")
                continue
            with self._path(name):
                opener = partial(open_run, self.trained, self.device, None, form)
                self._check(name, opener, precision, proof)
        if not gpu:
            self._record("PyTorch, CUDA graphs", "skipped", NO_GPU)

    def _start_bundle(self, name: str, precision: str) -> None:
        proof = Proof(Bundle(Version.find(self.folder / name), backend=REFERENCE), precision)
        opener = partial(bicrcl.load, self.folder / name, device=self.device)
        self._check(name, opener, precision, proof)

    def _start_triton(self, exported: list[str]) -> None:
        """On the first bundle with engines that Triton can load, or else on ONNX Runtime."""
        if "triton" in self.skip:
            return self._record(TRITON, "skipped", "--skip triton")
        if self.triton is None or (self.device == "cuda" and not self.triton.gpus):
            lacks = f"no Triton for {self.device} is installed; --triton FOLDER names one"
            return self._record(TRITON, "skipped", lacks)
        if missing := [p for p in ("tritonclient", "httptools", "uvloop") if not find_spec(p)]:
            return self._record(TRITON, "skipped", f"needs {', '.join(missing)}")
        from bicrcl_export.service.serve.server import Address, serving

        versions = [Version.find(self.folder / name) for name in exported]
        version = next((v for v in versions if v.manifest.triton_platform), None)
        if version is None:
            onnx = backend_for("onnx", self.device)
            if (name := onnx.name) not in exported:  # Triton has an ONNX Runtime of its own
                options = {"device": self.device, "precision": onnx.fast[0], "learners": "both"}
                self._apart(export, self.trained, self.folder / name, **options)
            version = Version.find(self.folder / name)
        # It starts only if it passes the proof.
        server = self.race.stack.enter_context(serving(version.bundle, Address.free(), self.triton))
        self._check(TRITON, partial(bicrcl.load, server.url), version.manifest.precision, None)

    def _check(self, name: str, opener: Callable, precision: str, proof: Proof | None) -> None:
        engine = Engine(name, opener, self.device, precision, self.operations)
        worker = self.race.start(engine, self.deadline)
        if proof is not None:
            proof.run(partial(worker.ask, answer_of), self.device)
        worst = 0.0
        for size in CHECKED_BATCHES:
            found = worker.ask(answers, self.files, size)
            error = feature_error(_logits(self.expected), _logits(found))
            if not error <= TOLERANCE[precision]:  # NaN fails too
                raise CheckFailed(
                    f"in batches of {size}, its logits are {error:.1%} off the CPU's, "
                    f"and {TOLERANCE[precision]:.0%} is allowed"
                )
            if changed := (found.argmax(1) != self.expected.argmax(1)).sum():
                raise CheckFailed(f"in batches of {size}, {changed} labels are not the CPU's")
            worst = max(worst, error)
        self._record(name, "passed", f"the CPU's labels, and its logits within {worst:.2%}")

    def _apart(self, function: Callable[..., Any], *arguments: object, **options: object) -> None:
        with Worker(partial(function, *arguments, **options), self.deadline) as worker:
            worker.ask(bool)

    @contextlib.contextmanager
    def _path(self, name: str) -> Iterator[None]:
        log.info("Checking %s", name)
        try:
            yield
        except Exception as error:  # whatever stops one path, the others are still checked
            self.race.entries.pop(name, None)
            self._record(name, "FAILED", cause_of(error))

    def _record(self, name: str, result: str, detail: str) -> None:
        self.checks[name] = {"result": result, "detail": detail}
        log.info("%s: %s; %s", name, result, detail)


def _logits(probabilities: np.ndarray) -> np.ndarray:
    """Up to a scale and less their mean. Probabilities near 0 and 1 would hide an error."""
    logs = np.log(probabilities.clip(1e-30))
    return logs - logs.mean(1, keepdims=True)


def answers(engine: Predictor, files: list[str], batch_size: int) -> np.ndarray:
    return np.array([list(r["probabilities"].values()) for r in engine.predict(files, batch_size)])
