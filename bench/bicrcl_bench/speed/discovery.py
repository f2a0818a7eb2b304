"""Which engines this machine can time for the given models, and why not the others."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import bicrcl
from bicrcl.data.imageset import ImageSet
from bicrcl.errors import BicrclError
from bicrcl.nn.compute import Compute
from bicrcl.nn.network import operations_per_image
from bicrcl.run.model import Model
from bicrcl.runtime.backends import BACKENDS, REFERENCE, Backend, backend_for
from bicrcl.runtime.versions import Version
from bicrcl.utils.checksums import RUN_MANIFEST
from bicrcl.utils.progress import log
from bicrcl_bench.speed import hardware, openvino_peer, resnet_peer
from bicrcl_bench.speed.engines import Engine, open_run
from bicrcl_bench.speed.options import LatencyOptions
from bicrcl_bench.speed.paper_model import Baseline, is_paper_model, stock_export, stock_int8
from bicrcl_export import export

EAGER = "eager PyTorch fp32"
NO_GPU = "no CUDA GPU is in use"


def lacking(backend: Backend, device: str) -> str | None:
    return backend.lacks() if backend.device in ("cpu", device) else NO_GPU


def exports(check: object) -> Iterator[tuple[str, Backend, dict[str, Any]]]:
    """A name and export's options, for each backend in each of its fast precisions.

    Export asks for images to `check` an int8 that no run has measured. It is timed all the same.
    """
    for backend in BACKENDS:
        for precision in backend.fast:
            name, options = backend.name, {"target": backend.target, "device": backend.device}
            if len(backend.fast) > 1:
                name, options["precision"] = f"{name} {precision}", precision
            measured = {"check": check, "max_drop": 100, "learners": "both"}
            unmeasured = (precision, backend.int8) == ("int8", "qdq")
            yield name, backend, options | measured if unmeasured else options


class Discovery:
    """`folder` takes the graphs and bundles that are made on the way.

    A peer takes its ranges from `files`. One that has no classes learns those of `train`.
    """

    def __init__(
        self,
        models: Sequence[str],
        asked: LatencyOptions,
        folder: Path,
        files: Sequence[Any],
        train: ImageSet | None,
        test: ImageSet | None,
    ) -> None:
        self.folder, self.files, self.test, self.skip = folder, files, test, asked.skip
        self.device = hardware.device_type(asked.device)
        self.backbone = None if asked.backbone is None else str(asked.backbone)
        self.engines, self.skipped = list[Engine](), dict[str, str]()
        baselines = []
        for path in dict.fromkeys(models):
            add = self._add_run if Path(path, RUN_MANIFEST).is_file() else self._add_bundle
            baselines.append(add(path).as_in_the_paper())
        if len({(b.backbone, b.image_size) for b in baselines}) > 1:
            raise BicrclError("the models differ in backbone or image size; no baseline suits all")
        baseline = next((b for b in baselines if b.run), baselines[0])
        self.image_size, ours, self.engines = baseline.image_size, self.engines, []
        self._add_baselines(baseline)
        self._add_resnet(baseline.classes, train)
        self.engines += ours
        for backend in BACKENDS:
            if not any(backend.name in name for name in [*self.skipped, *(e.name for e in ours)]):
                reason = lacking(backend, self.device) or "no run or such bundle was given"
                self.skipped[backend.name] = reason

    def _add_baselines(self, baseline: Baseline) -> None:
        log.info("Building the baselines")
        model, gpu = baseline.model(), self.device == "cuda"
        operations = baseline.operations(model)

        def add(name: str, opener: Any, precision: str, device: str = self.device) -> None:
            engine = Engine(name, opener, device, precision, operations, bool(baseline.run))
            self.engines.append(engine)

        add(EAGER, baseline.in_pytorch, "fp32")
        if self._wanted(name := "eager PyTorch fp16", None, None if gpu else NO_GPU):
            add(name, partial(baseline.in_pytorch, mixed=True), "fp16")
        precision = "fp16" if gpu else "fp32"
        if self._wanted(name := f"compiled PyTorch {precision}", "compiled"):
            add(name, partial(baseline.in_pytorch, mixed=gpu, compiled=True), precision)
        graph, rounded = self.folder / "stock.onnx", self.folder / "stock-int8.onnx"
        if not {"stock", "stock-int8"} <= set(self.skip):
            stock_export(model, baseline.image_size, graph)
        if self._wanted(name := "stock ONNX export", "stock"):
            device = "cpu" if lacking(backend_for("onnx", "cuda"), self.device) else "cuda"
            add(name, baseline.stock_opener(graph, device), "fp32", device)
        if self._wanted(name := "stock ONNX export, dynamic int8", "stock-int8"):
            stock_int8(graph, rounded)
            add(name, baseline.stock_opener(rounded, "cpu"), "int8", "cpu")

    def _add_resnet(self, classes: list[str], train: ImageSet | None) -> None:
        name, graph = resnet_peer.NAME, self.folder / "resnet.onnx"
        if self._wanted(name, "resnet", None if find_spec("sklearn") else "needs bicrcl[demo]"):
            try:
                resnet_peer.write_graph(train.samples if train else self.files, graph)
            except BicrclError as error:
                self.skipped[name] = str(error)
                return
            head = resnet_peer.fit_head(graph, train) if train else (classes,)
            opener, work = partial(resnet_peer.ResNet, graph, *head), [resnet_peer.OPERATIONS] * 2
            self.engines.append(Engine(name, opener, "cpu", "int8", work, bool(train)))

    def _add_run(self, path: str) -> Baseline:
        model = Model.open(run := Path(path), "cpu", backbone=self.backbone)
        operations = operations_per_image(model.network)
        dtype = Compute.choose(self.device, "auto", training=False).dtype
        precision = "fp32" if dtype == torch.float32 else "fp16"
        for compiled in (False, True) if self.device == "cuda" else (False,):
            if self._wanted(name := f"{run}: PyTorch{', compiled' * compiled}", "run"):
                opener = partial(open_run, run, self.device, self.backbone, "compiled" * compiled)
                self.engines.append(Engine(name, opener, self.device, precision, operations))
        for name, backend, options in exports(self.test):
            self._add_export(f"{run}: {name}", run, model, backend, options)
            if backend.device != "cpu" and "learners" not in options:  # a CPU's choice is export's
                cascade = options | {"learners": "cascade"}
                self._add_export(f"{run}: {name}, cascade", run, model, backend, cascade)
        trained = run if is_paper_model(model.network, model.config.backbone) else None
        return Baseline.like(model, self.device, trained)

    def _add_export(
        self, name: str, run: Path, model: Model, backend: Backend, options: dict[str, Any]
    ) -> None:
        lacks = "needs --data" if "check" in options and not self.test else None
        if self._wanted(name, None, lacking(backend, self.device) or lacks):
            try:
                export(model, bundle := self.folder / f"bundle{len(self.engines)}", **options)
                self._add_bundle(str(bundle), run)
                if backend is REFERENCE:
                    self._add_openvino(f"{run}: OpenVINO, int8", model, bundle)
            except BicrclError as error:
                self.skipped[name] = str(error)

    def _add_openvino(self, name: str, model: Model, bundle: Path) -> None:
        """The bundle gives the heads."""
        lacks = None if find_spec("openvino") and find_spec("nncf") else "needs bicrcl[openvino]"
        if Version.find(bundle).manifest.learners == "cascade":
            lacks = lacks or "its graph runs both learners, and this bundle is a cascade"
        if self._wanted(name, "openvino", lacks):
            log.info("Quantising for OpenVINO")
            openvino_peer.write_graph(model, self.files, graph := bundle.with_suffix(".xml"))
            opener = partial(openvino_peer.open_on_openvino, bundle, graph)
            operations = operations_per_image(model.network)
            self.engines.append(Engine(name, opener, "cpu", "int8", operations))

    def _add_bundle(self, path: str, run: Path | None = None) -> Baseline:
        made = Version.find(path).manifest
        name = f"{run or path}: {made.backend.name}, {made.precision}, {made.learners}"
        if self._wanted(name, None, lacking(made.backend, self.device)):
            one, both = made.operations
            work = [one, 2 * one if made.learners == "cascade" else both]
            opener = partial(bicrcl.load, path, device=made.device)
            self.engines.append(Engine(name, opener, made.device, made.precision, work))
        backbone = self.backbone or made.backbone
        return Baseline(backbone, made.image_size, made.decoding, made.classes, self.device, None)

    def _wanted(self, name: str, flag: str | None, lacks: str | None = None) -> bool:
        if reason := lacks or (f"--skip {flag}" if flag in self.skip else None):
            self.skipped[name] = reason
        return not reason
