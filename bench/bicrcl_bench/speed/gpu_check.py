"""Check every way to run a model on this GPU against the CPU's answers, and time them all.

Each path works in a process of its own, so that one which crashes or hangs stops no other.
"""

import contextlib
import importlib.util
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import bicrcl
from bicrcl.errors import BicrclError, CheckFailed, suggestion
from bicrcl.learning.features import LONG_PASS
from bicrcl.nn.compute import Compute
from bicrcl.nn.network import operations_per_image
from bicrcl.run.model import Model
from bicrcl.runtime.backends import TensorRT
from bicrcl.runtime.predictor import Predictor
from bicrcl.utils.hardware import cores
from bicrcl.utils.progress import log
from bicrcl_bench.speed import samples
from bicrcl_bench.speed.discovery import EAGER, NO_GPU, lacking
from bicrcl_bench.speed.engines import Baseline, Engine, open_bundle, open_run
from bicrcl_bench.speed.latency import BATCH_SIZES, WarmEngine, time_engines
from bicrcl_bench.speed.samples import bench_folder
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
BUNDLES: dict[str, dict[str, str]] = {
    "ONNX Runtime CPU": {"device": "cpu", "precision": "int8"},
    "ONNX Runtime CUDA": {"device": "cuda", "precision": "fp16"},
    "TensorRT fp16": {"device": "cuda", "precision": "fp16", "target": "tensorrt"},
    "TensorRT int8": {"device": "cuda", "precision": "int8", "target": "tensorrt"},
}
TRITON = "Triton, from files over HTTP"
OPTIONAL = ("compiled", "tensorrt", "triton")


def check_gpu(
    device: str, backbone: str | None, triton: Path | None, skip: Collection[str]
) -> dict[str, Any]:
    """A latency report, with each path's verdict under `checks`."""
    for name in skip:
        if name not in OPTIONAL:
            raise BicrclError(f"--skip: no path {name!r}; {suggestion(name, OPTIONAL)}")
    device = Compute.choose(device, "fp32", training=False).device.type
    with bench_folder() as folder, contextlib.ExitStack() as stack:
        return GpuCheck(folder, stack, device, triton, skip).run(backbone)


class GpuCheck:
    def __init__(
        self,
        folder: Path,
        stack: contextlib.ExitStack,
        device: str,
        triton: Path | None,
        skip: Collection[str],
    ) -> None:
        self.folder, self.stack, self.device, self.skip = folder, stack, device, skip
        self.triton, self.trained = find_triton(triton), folder / "run"
        self.ready_by = time.monotonic() + READY_SECONDS
        self.files = samples.write_images(folder / "test", 2, seed=0)
        self.checks: dict[str, dict[str, str]] = {}
        self.warmed: list[WarmEngine] = []

    @property
    def deadline(self) -> float:
        return max(self.ready_by, time.monotonic() + LATE_SECONDS)

    def run(self, backbone: str | None) -> dict[str, Any]:
        model = self._train(backbone or str(samples.write_backbone(self.folder / "backbone")))
        self.operations = operations_per_image(model.network)
        self.expected = answers(model, self.files, model.batch_size)
        lacks = {name: self._lacks(name) for name in [*BUNDLES, TRITON]}
        wanted = [self._served() if n == TRITON else n for n in lacks if not lacks[n]]
        # Exports and builds are most of the time, and go on while PyTorch's paths start.
        with ThreadPoolExecutor(max(cores() // 4, 1)) as pool:
            bundles = {name: pool.submit(self._export, name) for name in dict.fromkeys(wanted)}
            self._start_pytorch(model)
        for name, reason in lacks.items():
            if reason:
                self._record(name, "skipped", reason)
            else:
                with self._path(name):
                    self._start_bundle(name, bundles[self._served() if name == TRITON else name])
        for warm in self.warmed:
            warm.worker.deadline, warm.gpu_bytes = None, None  # they started side by side
        sizes, rounds = BATCH_SIZES[self.device], ROUNDS[self.device]
        report = time_engines(
            self.warmed, self.files, None, sizes, rounds, self.device, decoded=True
        )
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
            self.trained = self.folder / f"run-{device}"
            with self._path(name := f"training on {device}"):
                self._apart(
                    bicrcl.train, data, self.trained, backbone=backbone, tasks=2, device=device
                )
                model = Model.open(self.trained, "cpu")
                right = [
                    r["label"] == Path(str(r["path"])).parent.name
                    for r in model.predict(self.files)
                ]
                detail = (
                    f"the CPU labels {sum(right)} of {len(right)} new images rightly with its run"
                )
                if 100 * np.mean(right) < LEAST_ACCURACY:
                    raise CheckFailed(detail)
                self._record(name, "passed", detail)
                return model
        raise CheckFailed(
            f"nothing can be checked, as training failed: {self.checks[name]['detail']}"
        )

    def _start_pytorch(self, model: Model) -> None:
        gpu = self.device == "cuda"
        precision = "fp16" if gpu else "fp32"
        proof = Proof(model, precision)
        baseline = Baseline.like(model, self.device)
        with self._path(EAGER):
            engine = Engine(EAGER, baseline.in_pytorch, self.device, "fp32", baseline.operations())
            self.warmed.append(self._start(engine))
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

    def _start_bundle(self, name: str, exporting: Future[Path]) -> None:
        bundle = exporting.result()
        precision, proof = BUNDLES[bundle.name]["precision"], None
        opener: Callable[[], Predictor] = partial(open_bundle, str(bundle), self.device)
        if name == TRITON:
            from bicrcl_export.service.serve.server import Address, serving

            # It starts only if it passes the proof.
            server = self.stack.enter_context(serving(bundle, Address.free(), self.triton))
            opener = partial(bicrcl.load, server.url)
        else:
            proof = Proof(open_bundle(str(bundle), "cpu"), precision)
        self._check(name, opener, precision, proof)

    def _check(
        self, name: str, opener: Callable[[], Predictor], precision: str, proof: Proof | None
    ) -> None:
        warm = self._start(Engine(name, opener, self.device, precision, self.operations))
        if proof is not None:
            proof.run(partial(warm.worker.ask, answer_of), self.device)
        worst = 0.0
        for size in CHECKED_BATCHES:
            found = warm.worker.ask(answers, self.files, size)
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
        self.warmed.append(warm)

    def _lacks(self, name: str) -> str | None:
        if (flag := name.replace(",", " ").split()[0].lower()) in self.skip:
            return f"--skip {flag}"
        if name == "ONNX Runtime CPU":
            return None if self.device == "cpu" else "it is for --device cpu"
        if name != TRITON:
            return lacking(BUNDLES[name], self.device)
        if self.triton is None or (self.device == "cuda" and not self.triton.gpus):
            return f"no Triton for {self.device} is installed; --triton FOLDER names one"
        needed = ("tritonclient", "httptools", "uvloop")
        missing = [package for package in needed if not importlib.util.find_spec(package)]
        return f"needs {', '.join(missing)}" if missing else None

    def _served(self) -> str:
        if self.device == "cpu":
            return "ONNX Runtime CPU"
        engines = not self._lacks("TensorRT fp16") and TensorRT().find_builder() == "tensorrt"
        return "TensorRT fp16" if engines else "ONNX Runtime CUDA"

    def _export(self, name: str) -> Path:
        self._apart(export, self.trained, self.folder / name, learners="both", **BUNDLES[name])
        return self.folder / name

    def _apart(self, function: Callable[..., Any], *arguments: object, **options: object) -> None:
        with contextlib.closing(
            Worker(partial(function, *arguments, **options), self.deadline)
        ) as worker:
            worker.ask(bool)

    def _start(self, engine: Engine) -> WarmEngine:
        return WarmEngine(engine, self.stack, self.files, BATCH_SIZES[self.device], self.deadline)

    @contextlib.contextmanager
    def _path(self, name: str) -> Iterator[None]:
        log.info("Checking %s", name)
        try:
            yield
        except Exception as error:  # whatever stops one path, the others are still checked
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
