"""Which engines this machine can time for the given models, and why not the others."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bicrcl.data.imageset import ImageSet
from bicrcl.errors import BicrclError, suggestion
from bicrcl.nn.compute import Compute
from bicrcl.nn.network import operations_per_image
from bicrcl.run.model import Model
from bicrcl.runtime.backends import backend_for
from bicrcl.runtime.versions import Version
from bicrcl.utils.checksums import RUN_MANIFEST
from bicrcl.utils.progress import log
from bicrcl_bench.speed import openvino_peer, resnet_peer
from bicrcl_bench.speed.engines import Baseline, Engine, open_bundle, open_run
from bicrcl_bench.speed.paper_model import is_paper_model, stock_export, stock_int8
from bicrcl_export import export
from bicrcl_export.bundle import releases

EAGER = "eager PyTorch fp32"
OPTIONAL = ("compiled", "stock", "stock-int8", "run", "openvino", "resnet")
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
    return backend_for(options.get("target", "onnx"), device).lacks()


def discover_engines(
    models: Sequence[str],
    files: Sequence[Any],
    folder: Path,
    device: str,
    backbone: str | None,
    skip: Collection[str],
    train: ImageSet | None = None,
) -> tuple["Discovery", Baseline]:
    for name in skip:
        if name not in OPTIONAL:
            raise BicrclError(f"--skip: no engine {name!r}; {suggestion(name, OPTIONAL)}")
    found = Discovery(
        folder, Compute.choose(device, "fp32", training=False).device.type, backbone, skip
    )
    baselines = [
        found.add_run(Path(path), files)
        if Path(path, RUN_MANIFEST).is_file()
        else found.add_bundle(path)
        for path in dict.fromkeys(models)
    ]
    baselines = [baseline.as_in_the_paper() for baseline in baselines]
    if len({(b.backbone, b.image_size) for b in baselines}) > 1:
        raise BicrclError("the models differ in backbone or image size, so no baseline suits all")
    baseline = next((b for b in baselines if b.run), baselines[0])
    ours, found.engines = found.engines, []
    found.add_baselines(baseline)
    found.add_resnet(files, baseline.classes, train)
    found.engines += ours
    for runtime, options in (
        ("ONNX Runtime CUDA", {"device": "cuda"}),
        ("TensorRT", {"target": "tensorrt"}),
    ):
        if not any(runtime in name for name in [*found.skipped, *(e.name for e in ours)]):
            found.skipped[runtime] = (
                lacking(options, found.device) or "no run or such bundle was given"
            )
    return found, baseline


@dataclass
class Discovery:
    """`folder` takes the graphs and bundles that are made on the way."""

    folder: Path
    device: str
    backbone: str | None
    skip: Collection[str]
    engines: list[Engine] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def add_baselines(self, baseline: Baseline) -> None:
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

    def add_resnet(self, files: Sequence[Any], classes: list[str], train: ImageSet | None) -> None:
        """With `train`, its head is fitted, and its accuracy means something."""
        name, graph = resnet_peer.NAME, self.folder / "resnet.onnx"
        if self._wanted(
            name, "resnet", None if resnet_peer.is_installed() else "needs bicrcl[demo]"
        ):
            try:
                resnet_peer.write_graph(train.samples if train else files, graph)
            except BicrclError as error:
                self.skipped[name] = str(error)
                return
            classes = resnet_peer.fit_head(graph, train) if train else classes
            opener, work = partial(resnet_peer.ResNet, graph, classes), [resnet_peer.OPERATIONS] * 2
            self.engines.append(Engine(name, opener, "cpu", "int8", work, bool(train)))

    def add_run(self, run: Path, files: Sequence[Any]) -> Baseline:
        model = Model.open(run, "cpu", backbone=self.backbone)
        operations = operations_per_image(model.network)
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
                    export(model, bundle, **options)
                    self.add_bundle(str(bundle), str(run))
                    if options.get("device") == "cpu":
                        self._add_openvino(f"{run}: OpenVINO, int8", model, bundle, files)
                except BicrclError as error:
                    self.skipped[name] = str(error)
        trained = run if is_paper_model(model.network, model.config.backbone) else None
        return Baseline.like(model, self.device, trained)

    def _add_openvino(self, name: str, model: Model, bundle: Path, files: Sequence[Any]) -> None:
        """The bundle gives the heads."""
        lacks = None if openvino_peer.is_installed() else "needs bicrcl[openvino]"
        if Version.find(bundle).manifest.learners == "cascade":
            lacks = lacks or "its graph runs both learners, and this bundle is a cascade"
        if self._wanted(name, "openvino", lacks):
            log.info("Quantising for OpenVINO")
            openvino_peer.write_graph(model, files, graph := bundle.with_suffix(".xml"))
            opener = partial(openvino_peer.open_on_openvino, bundle, graph)
            operations = operations_per_image(model.network)
            self.engines.append(Engine(name, opener, "cpu", "int8", operations))

    def add_bundle(self, path: str, source: str | None = None) -> Baseline:
        version = Version.find(path)
        made = version.manifest
        runtime = {"cpu": "ONNX Runtime CPU", "cuda": "ONNX Runtime CUDA"}[made.device]
        runtime = "TensorRT" if made.target == "tensorrt" else runtime
        name = f"{source or path}: {runtime}, {made.precision}, {made.learners}"
        if self._wanted(name, None, lacking(vars(made), self.device)):
            one, both = made.operations
            operations = [one, 2 * one if made.learners == "cascade" else both]
            details = {"bytes": releases.size(version), "engines": asdict(made)["engines"]}
            opener = partial(open_bundle, path, made.device)
            self.engines.append(
                Engine(name, opener, made.device, made.precision, operations, details=details)
            )
        backbone = self.backbone or made.backbone
        return Baseline(backbone, made.image_size, made.resize, made.classes, self.device, None)

    def _wanted(self, name: str, flag: str | None, lacks: str | None = None) -> bool:
        if reason := lacks or (f"--skip {flag}" if flag in self.skip else None):
            self.skipped[name] = reason
        return not reason
