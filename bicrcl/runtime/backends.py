"""The backends that run a bundle's encoder and heads. To add one, add its class to `BACKENDS`.

Every bundle holds ONNX graphs, which ONNX Runtime on a CPU can run, whatever they were made for.
`--help` reads this table, so each method imports what it needs when it is called.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from bicrcl.errors import BicrclError, suggestion
from bicrcl.utils.hardware import cores

if TYPE_CHECKING:
    import numpy as np


class Graph(Protocol):
    def run(self, inputs: dict[str, "np.ndarray"]) -> list["np.ndarray"]: ...


class Builder(NamedTuple):
    """A package that builds engines."""

    name: str
    file: str  # of a step's engine. It ends in .plan
    platform: str | None  # Triton's name for its engines. With None, Triton runs the ONNX graphs


@dataclass(frozen=True)
class EngineRecord:
    builder: str
    version: str
    gpu: str | None  # the one on which they were checked, as is the error of their features
    sm: int
    feature_error: float | None
    sha256: dict[str, str]


class Backend:
    """ONNX Runtime on a CPU. Every other backend says how it differs from this one."""

    target = "onnx"  # as `--target` names it. Backends that share a target share their graphs
    device = "cpu"
    runtime = "ONNX Runtime"
    triton_backend = "onnxruntime"
    precisions: tuple[str, ...] = ("fp32", "fp16", "int8")
    fast: tuple[str, ...] = ("int8",)  # those that may beat fp32 here, the likeliest first
    own_attention = True  # whether it takes ONNX Runtime's operator, or only the standard ones
    # ONNX Runtime's integer operators, whose error a run measures; or Q/DQ pairs, and no measure.
    int8: Literal["integer", "qdq"] = "integer"
    needs = "needs onnxruntime"  # what to say if it is not installed
    needs_to_start = ""  # and if it is, but fails on its first image

    @property
    def name(self) -> str:
        several = len(backends_of(self.target)) > 1
        return f"{self.runtime} {self.device.upper()}" if several else self.runtime

    def is_installed(self) -> bool:
        return True

    def lacks(self) -> str | None:
        """Why a new bundle could not be run with it on this machine."""
        return None if self.is_installed() else self.needs

    def open(self, step: str, graph: PathLike[str] | bytes) -> Graph:
        from bicrcl.runtime.sessions import Session

        return Session(graph, cores(), split=step == "encoder")


class OnnxCuda(Backend):
    device = "cuda"
    precisions = ("fp32", "fp16")
    fast = ("fp16",)
    needs = "needs onnxruntime-gpu, installed in place of onnxruntime"
    needs_to_start = (
        "it needs the libraries from pip install 'onnxruntime-gpu[cuda,cudnn]', "
        "and a driver as new as they are"
    )

    def is_installed(self) -> bool:
        from bicrcl.runtime.sessions import has_cuda

        return has_cuda()

    def lacks(self) -> str | None:
        from bicrcl.runtime.cuda import find_gpu

        return super().lacks() or (None if find_gpu() else "needs an NVIDIA GPU")

    def open(self, step: str, graph: PathLike[str] | bytes) -> Graph:
        from bicrcl.runtime.sessions import Session

        return Session(graph, cores(), gpu=True)


class EngineBackend(Backend, ABC):
    """It runs engines, which are built from the graphs for one kind of machine."""

    builders: tuple[Builder, ...]
    needs_to_build: str

    @abstractmethod
    def can_build(self) -> bool:
        """For this machine, or for another if this one has no such device."""

    @abstractmethod
    def plan(self, builder: str | None, sm: int | None) -> EngineRecord:
        """What would build, and for which GPU. It names that GPU only if it is here."""

    @abstractmethod
    def build(self, planned: EngineRecord, graph: Path, learners: int) -> bytes: ...

    @abstractmethod
    def misfit(self, built: EngineRecord | None, rebuild: str) -> str | None:
        """Why these engines cannot run here. `rebuild` says how to get others."""

    @abstractmethod
    def load(self, built: EngineRecord, path: Path, engine: bytes) -> Graph: ...


class TensorRT(EngineBackend):
    target, device, runtime = "tensorrt", "cuda", "TensorRT"
    fast = ("fp16", "int8")
    own_attention = False
    int8 = "qdq"
    builders: tuple[Builder, ...] = (
        Builder("tensorrt", "model.plan", "tensorrt_plan"),
        Builder("tensorrt-rtx", "{step}.rtx.plan", None),
    )
    needs = "needs bicrcl[tensorrt]"
    needs_to_build = "tensorrt and a GPU, or a tensorrt-rtx that knows the GPU"
    usual_sm = 80  # an A100's

    def find_builder(self, asked: str | None = None) -> str | None:
        """The first that can build here. Only tensorrt-rtx can without a GPU."""
        from bicrcl.runtime import cuda, engines

        usable = [b.name for b in self.builders if b.name != "tensorrt" or cuda.find_gpu()]
        return next((b for b in usable if asked in (None, b) and engines.import_builder(b)), None)

    def is_installed(self) -> bool:
        return self.find_builder() is not None

    def lacks(self) -> str | None:
        from bicrcl.runtime import cuda, engines

        if not (gpu := cuda.find_gpu()):
            return "needs an NVIDIA GPU"
        if not (builder := self.find_builder()):
            return self.needs
        knows = engines.knows(engines.import_builder(builder), gpu.sm)
        return None if knows else f"{builder} cannot build for this GPU; {self.needs}"

    def can_build(self) -> bool:
        from bicrcl.runtime import cuda

        return not self.lacks() if cuda.find_gpu() else self.is_installed()

    def plan(self, builder: str | None, sm: int | None) -> EngineRecord:
        from bicrcl.runtime import cuda, engines

        gpu, wanted = cuda.find_gpu(), builder or "tensorrt"
        if (chosen := self.find_builder(builder)) is None:
            installed = engines.import_builder(wanted)
            missing = "an NVIDIA GPU" if installed else f"pip install 'bicrcl[{wanted}]'"
            raise BicrclError(
                f"building engines needs {missing}; only tensorrt-rtx builds with no GPU"
            )
        sm = sm or (gpu.sm if gpu else self.usual_sm)
        here = gpu.name if gpu and gpu.sm == sm else None
        if chosen == "tensorrt" and not here:
            raise BicrclError(f"tensorrt builds only for the GPU that it runs on, not for SM{sm}")
        return EngineRecord(chosen, engines.import_builder(chosen).__version__, here, sm, None, {})

    def build(self, planned: EngineRecord, graph: Path, learners: int) -> bytes:
        from bicrcl.runtime import engines

        return engines.build(engines.import_builder(planned.builder), graph, learners, planned.sm)

    def misfit(self, built: EngineRecord | None, rebuild: str) -> str | None:
        from bicrcl.runtime import cuda, engines

        if (gpu := cuda.find_gpu()) is None:
            return "needs an NVIDIA GPU, and none was found; --device cpu runs its ONNX graphs"
        if not built:
            return f"has no engines yet; {rebuild}"
        known = built.builder in [builder.name for builder in self.builders]
        if not (trt := known and engines.import_builder(built.builder)):
            return f"needs {built.builder}; pip install 'bicrcl[{built.builder}]'"
        if (built.version, built.sm) != (trt.__version__, gpu.sm):
            return (
                f"was built by {built.builder} {built.version} for SM{built.sm}, but this is "
                f"{trt.__version__} on {gpu.name} (SM{gpu.sm}); {rebuild}"
            )
        return None

    def load(self, built: EngineRecord, path: Path, engine: bytes) -> Graph:
        from bicrcl.runtime import engines

        return engines.Engine(engines.import_builder(built.builder), path, engine)


REFERENCE = Backend()  # what every other is checked against, and falls back to
BACKENDS = [REFERENCE, OnnxCuda(), TensorRT()]  # of one target, that for the CPU comes first


def targets() -> list[str]:
    return list(dict.fromkeys(backend.target for backend in BACKENDS))


def builders() -> dict[str, Builder]:
    return {b.name: b for e in BACKENDS if isinstance(e, EngineBackend) for b in e.builders}


def builder_of(name: str) -> Builder:
    if name not in (known := builders()):
        raise BicrclError(f"unknown builder {name!r}; {suggestion(name, known)}")
    return known[name]


def backends_of(target: str) -> dict[str, Backend]:
    """By their devices."""
    if not (found := {b.device: b for b in BACKENDS if b.target == target}):
        raise BicrclError(f"unknown target {target!r}; {suggestion(target, targets())}")
    return found


def backend_for(
    target: str, device: str = "auto", precision: str = "auto", gpu_here: bool = False
) -> Backend:
    """The one to export for. An open device is settled by the precision, or else by `gpu_here`."""
    own = backends_of(target)
    if device == "auto":
        suited = [d for d, backend in own.items() if precision in backend.fast] or list(own)
        device = suited[-1 if gpu_here else 0]
    if device not in own:
        raise BicrclError(f"--target {target} needs --device {' or '.join(own)}, not {device}")
    if precision not in ("auto", *(backend := own[device]).precisions):
        able = [b.target for b in BACKENDS if b.device == device and precision in b.precisions]
        way = f"needs --target {' or '.join(able)}" if able else "has no backend"
        place, usual = "a CPU" if device == "cpu" else "a GPU", (*backend.fast, "fp32")[0]
        raise BicrclError(f"{precision} on {place} {way}; or choose --precision {usual}")
    return backend


def backend_to_run(target: str, device: str) -> Backend:
    """The one to try first on a bundle: a GPU's unless `device` is the CPU."""
    own = backends_of(target)
    if device == "auto":
        return list(own.values())[-1]
    if device != "cpu" and device not in own:
        raise BicrclError(f"--device {device}: a bundle for {target} cannot run there")
    return own.get(device, REFERENCE)
