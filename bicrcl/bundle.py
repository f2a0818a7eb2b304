"""A bundle's layout, and its runtime on ONNX Runtime. Nothing here imports PyTorch."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from bicrcl.errors import BicrclError
from bicrcl.machine import check_device, cores
from bicrcl.predictor import Predictor, Scores
from bicrcl.progress import log
from bicrcl.storage import BUNDLE_FORMAT, BUNDLE_MANIFEST, manifest

GRAPHS = ("encoder", "heads", "fusion")
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


@dataclass(frozen=True)
class Version:
    """One version of a bundle. Its files never change once written."""

    bundle: Path
    name: str
    number: int

    @classmethod
    def live(cls, bundle: Path) -> "Version":
        if not (bundle / BUNDLE_MANIFEST).is_file():
            raise BicrclError(f"{bundle}: not a bundle; bicrcl-export makes one from a run")
        with manifest(bundle / BUNDLE_MANIFEST, BUNDLE_FORMAT) as content:
            return cls(bundle, content["name"], content["live"])

    @property
    def repository(self) -> Path:
        return self.bundle / "triton"

    @property
    def manifest(self) -> Path:
        return self.bundle / "versions" / f"{self.number}.json"

    def step(self, step: str) -> str:
        """A Triton model's name. It holds the version, so that versions can never mix."""
        return f"{self.name}_{step}_v{self.number}"

    def files(self, step: str) -> Path:
        return self.repository / self.step(step) / "1"

    def graph(self, step: str) -> Path:
        return self.files(step) / "model.onnx"


class Bundle(Predictor):
    def __init__(self, version: Version, device: str = "auto") -> None:
        with manifest(version.manifest, BUNDLE_FORMAT) as content:
            self.classes = content["classes"]
            self.image_size = content["image_size"]
            self.backbone = content["backbone"]
            self._learners = np.array(content["learners"], np.int32)
        for path in map(version.graph, GRAPHS):
            if not path.is_file():
                raise BicrclError(f"{path}: is missing from the bundle")
        self._version, self._asked = version, device
        self._sessions: dict[tuple[str, int], onnxruntime.InferenceSession] = {}
        self._lock = threading.Lock()
        self.device = "cuda" if CUDA in self._session("heads", cores()).get_providers() else "cpu"
        self.batch_size = 64 if self.device == "cuda" else 4 * cores()

    def scores(self, pixels: np.ndarray, split: bool = True) -> Scores:
        """With `split`, a CPU gives each core its own images, if there are enough to go round.

        That is faster than one pass on all cores, which wait for each other at every layer.
        """
        learner = np.tile(self._learners, (len(pixels), 1))
        if split and self.device == "cpu" and len(pixels) >= cores():
            session = self._session("encoder", 1)
            rows = [{"pixels": image[None], "learner": learner[:1]} for image in pixels]
            with ThreadPoolExecutor(cores()) as pool:
                features = np.concatenate(list(pool.map(lambda r: session.run(None, r)[0], rows)))
        else:
            (features,) = self.run("encoder", pixels=pixels, learner=learner)
        (logits,) = self.run("heads", features=features, learner=learner)
        probabilities, disagreement = self.run("fusion", logits=logits)
        return Scores(logits, probabilities, disagreement[:, 0])

    def run(self, graph: str, **inputs: np.ndarray) -> list[Any]:
        return self._session(graph, cores()).run(None, inputs)

    def _session(self, graph: str, threads: int) -> onnxruntime.InferenceSession:
        """Opened on first use, since each holds a copy of its graph's weights."""
        with self._lock:
            if (graph, threads) not in self._sessions:
                path = self._version.graph(graph)
                self._sessions[graph, threads] = open_session(path, self._asked, threads)
            return self._sessions[graph, threads]


def open_session(path: Path, device: str, threads: int) -> onnxruntime.InferenceSession:
    check_device(device)
    gpu = device != "cpu" and CUDA in onnxruntime.get_available_providers()
    if device == "cuda" and not gpu:
        raise BicrclError("--device cuda needs onnxruntime-gpu, installed in place of onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Each graph has its own threads: one that has finished must not spin against the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers: list[Any] = [CPU]
    if gpu:
        onnxruntime.preload_dlls()
        providers.insert(0, (CUDA, {"use_tf32": 0}))  # TF32 would not match the run in fp32
    try:
        session = onnxruntime.InferenceSession(path, options, providers)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise BicrclError(f"{path}: cannot be loaded; export the run again ({error})") from error
    if gpu and CUDA not in session.get_providers():
        if device == "cuda":
            raise BicrclError("--device cuda: ONNX Runtime could not start CUDA")
        log.warning("%s: ONNX Runtime could not start CUDA, and runs it on the CPU", path)
    return session
