"""Which engines this machine can time for the given models, and why not the others."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from bicrcl.compute import Compute
from bicrcl.errors import BicrclError, suggestion
from bicrcl.model import Model
from bicrcl.operations import operations_per_image
from bicrcl.progress import log
from bicrcl.sessions import has_cuda
from bicrcl.storage import RUN_MANIFEST
from bicrcl.versions import Version
from bicrcl_bench.engines import Baseline, Engine, open_bundle, open_run
from bicrcl_bench.paper_model import is_paper_model, stock_export, stock_int8
from bicrcl_export import export, releases
from bicrcl_export.builder import builds_for_this_gpu, find_builder

EAGER = "eager PyTorch fp32"
OPTIONAL = ("compiled", "stock", "stock-int8", "run")
EXPORTS = {
    "ONNX Runtime CPU": {"device": "cpu"},
    "ONNX Runtime CUDA": {"device": "cuda"},
    "ONNX Runtime CUDA, cascade": {"device": "cuda", "learners": "cascade"},
    "TensorRT fp16": {"target": "tensorrt", "precision": "fp16"},
    "TensorRT fp16, cascade": {"target": "tensorrt", "precision": "fp16", "learners": "cascade"},
    "TensorRT int8": {"target": "tensorrt", "precision": "int8"},
}
NO_GPU = "no CUDA GPU is in use"


def lacking(options: dict[str, str], device: str) -> str | None:
    """What a bundle with these options would need, and this machine has not got."""
    if options.get("device") == "cpu":
        return None
    if device != "cuda":
        return NO_GPU
    if options.get("target") != "tensorrt":
        return None if has_cuda() else "needs onnxruntime-gpu"
    if builds_for_this_gpu():
        return None
    return (
        "tensorrt-rtx cannot build for this GPU; " * bool(find_builder(None))
        + "needs bicrcl[tensorrt]"
    )


@dataclass
class Lineup:
    """`folder` takes the graphs and bundles that are made on the way."""

    folder: Path
    device: str
    backbone: str | None
    skip: Collection[str]
    engines: list[Engine] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def fill(self, models: Sequence[str]) -> Baseline:
        for name in self.skip:
            if name not in OPTIONAL:
                raise BicrclError(f"--skip: no engine {name!r}; {suggestion(name, OPTIONAL)}")
        self.device = Compute.choose(self.device, "fp32", training=False).device.type
        baselines = [
            self._add_run(Path(path))
            if Path(path, RUN_MANIFEST).is_file()
            else self._add_bundle(path)
            for path in dict.fromkeys(models)
        ]
        if len({(b.backbone, b.image_size) for b in baselines}) > 1:
            raise BicrclError(
                "the models differ in backbone or image size, so no baseline suits all"
            )
        baseline = next((b for b in baselines if b.run), baselines[0])
        ours, self.engines = self.engines, []
        self._add_baselines(baseline)
        self.engines += ours
        for runtime, options in (
            ("ONNX Runtime CUDA", {"device": "cuda"}),
            ("TensorRT", {"target": "tensorrt"}),
        ):
            if not any(runtime in name for name in [*self.skipped, *(e.name for e in ours)]):
                self.skipped[runtime] = (
                    lacking(options, self.device) or "no run or such bundle was given"
                )
        return baseline

    def _add_baselines(self, baseline: Baseline) -> None:
        log.info("Building the baselines")
        model, gpu = baseline.model(), self.device == "cuda"
        operations = baseline.operations(model)

        def add(name: str, opener: Callable, precision: str, device: str = self.device) -> None:
            self.engines.append(
                Engine(name, opener, device, precision, operations, bool(baseline.run))
            )

        add(EAGER, baseline.in_pytorch, "fp32")
        if self._wanted("eager PyTorch fp16", None, None if gpu else NO_GPU):
            add("eager PyTorch fp16", partial(baseline.in_pytorch, mixed=True), "fp16")
        precision = "fp16" if gpu else "fp32"
        if self._wanted(name := f"compiled PyTorch {precision}", "compiled"):
            add(name, partial(baseline.in_pytorch, mixed=gpu, compiled=True), precision)
        graph, rounded = self.folder / "stock.onnx", self.folder / "stock-int8.onnx"
        if not {"stock", "stock-int8"} <= set(self.skip):
            stock_export(model, baseline.image_size, graph)
        if self._wanted("stock ONNX export", "stock"):
            device = "cpu" if lacking({"device": "cuda"}, self.device) else "cuda"
            add(
                "stock ONNX export",
                partial(baseline.in_onnx_runtime, graph, device),
                "fp32",
                device,
            )
        if self._wanted(name := "stock ONNX export, dynamic int8", "stock-int8"):
            stock_int8(graph, rounded)
            add(name, partial(baseline.in_onnx_runtime, rounded, "cpu"), "int8", "cpu")

    def _add_run(self, run: Path) -> Baseline:
        model = Model.open(run, "cpu", backbone=self.backbone)
        operations = operations_per_image(model.learners)
        dtype = Compute.choose(self.device, "auto", training=False).dtype
        precision = "fp32" if dtype == torch.float32 else "fp16"
        for compiled in (False, True) if self.device == "cuda" else (False,):
            if self._wanted(name := f"{run}: PyTorch{', compiled' * compiled}", "run"):
                opener = partial(open_run, run, self.device, self.backbone, "compiled" * compiled)
                self.engines.append(Engine(name, opener, self.device, precision, operations))
        for runtime, options in EXPORTS.items():
            if self._wanted(name := f"{run}: {runtime}", None, lacking(options, self.device)):
                bundle = self.folder / f"bundle{len(self.engines)}"
                try:
                    export(model, bundle, **options)  # type: ignore[arg-type]
                    self._add_bundle(str(bundle), str(run))
                except BicrclError as error:
                    self.skipped[name] = str(error)
        trained = run if is_paper_model(model.learners) else None
        return Baseline(
            model.config.backbone,
            model.image_size,
            model.resize,
            model.classes,
            self.device,
            trained,
        )

    def _add_bundle(self, path: str, source: str | None = None) -> Baseline:
        version = Version.find(path)
        made = version.describe()
        runtime = {"cpu": "ONNX Runtime CPU", "cuda": "ONNX Runtime CUDA"}[made["device"]]
        runtime = "TensorRT" if made["target"] == "tensorrt" else runtime
        name = f"{source or path}: {runtime}, {made['precision']}, {made['learners']}"
        if self._wanted(name, None, lacking(made, self.device)):
            one, both = made["operations"]
            operations = [one, 2 * one if made["learners"] == "cascade" else both]
            details = {"bytes": releases.size(version), "engines": made["engines"]}
            opener = partial(open_bundle, path, made["device"])
            self.engines.append(
                Engine(name, opener, made["device"], made["precision"], operations, details=details)
            )
        backbone = self.backbone or made["backbone"]
        return Baseline(
            backbone, made["image_size"], made["resize"], made["classes"], self.device, None
        )

    def _wanted(self, name: str, flag: str | None, lacks: str | None = None) -> bool:
        if reason := lacks or (f"--skip {flag}" if flag in self.skip else None):
            self.skipped[name] = reason
        return not reason
