"""A bundle's runtime, on ONNX Runtime or TensorRT. Nothing here imports PyTorch."""

from typing import Protocol

import numpy as np

from bicrcl.cascade import cascade
from bicrcl.errors import BicrclError
from bicrcl.loading import settled_resize
from bicrcl.machine import check_device, cores
from bicrcl.metrics import Task
from bicrcl.predictor import Scorer, Scores
from bicrcl.progress import log
from bicrcl.sessions import LoadError, Session, has_cuda
from bicrcl.versions import ALWAYS_RUN, ENGINES, GRAPHS, MAX_BATCH_SIZE, Version


class Graph(Protocol):
    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]: ...


class Bundle(Scorer):
    """Made by `bicrcl.load`. On the CPU, even a bundle for TensorRT runs its ONNX graphs."""

    def __init__(self, version: Version, device: str = "auto") -> None:
        check_device(device)
        self.version, self.description = version, version.describe()
        version.verify()
        self.classes, self.image_size = self.description["classes"], self.description["image_size"]
        self.resize = settled_resize(self.description["resize"])
        self.learners = self.description["learners"]
        self.tasks = [Task(**task) for task in self.description["tasks"]]
        self.graphs: dict[str, Graph] = {
            step: Session(version.graph(step), cores(), split=step == "encoder") for step in GRAPHS
        }
        self.device, self.runtime = "cpu", "ONNX Runtime"
        if device != "cpu" and self.description["target"] == "tensorrt":
            from bicrcl.engines import open_engines

            self.graphs |= open_engines(version)
            self.device, self.runtime = "cuda", "TensorRT"
        elif device != "cpu":
            self._try_cuda(insist=device == "cuda")
        if isinstance(heads := self.graphs["heads"], Session):
            heads.open_meanwhile()  # it takes as long to load as the encoder
        self.batch_size = MAX_BATCH_SIZE if self.device == "cuda" else 4 * cores()

    def scores(self, pixels: np.ndarray) -> Scores:
        logits, unfamiliarity = self.heads(pixels, ALWAYS_RUN[self.learners])
        radical_ran = np.full(len(pixels), self.learners == "both")
        if self.learners == "cascade":
            logits, radical_ran = cascade(
                logits, lambda rows: self.heads(pixels[rows], [1])[0], self.description["margin"]
            )
        probabilities, disagreement = self.run("fusion", logits=logits)
        return Scores(logits, probabilities, disagreement[:, 0], radical_ran, unfamiliarity[:, 0])

    def heads(self, pixels: np.ndarray, learners: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Logits and unfamiliarity. The graphs of format 1 give only the first."""
        learner = np.tile(np.array(learners, np.int32), (len(pixels), 1))
        (features,) = self.run("encoder", pixels=pixels, learner=learner)
        logits, *more = self.run("heads", features=features, learner=learner)
        return logits, more[0] if more else np.zeros((len(pixels), 1), np.float32)

    def run(self, step: str, **inputs: np.ndarray) -> list[np.ndarray]:
        try:
            return self.graphs[step].run(inputs)
        except LoadError as error:
            raise BicrclError(f"{self.version.graph(step)}: cannot be loaded: {error}") from error

    def _try_cuda(self, insist: bool) -> None:
        if (self.description["precision"], self.description["target"]) == ("int8", "onnx"):
            if insist:
                raise BicrclError(
                    f"{self.version}: its int8 is for a CPU; export for --device cuda"
                )
            return
        problem = "needs onnxruntime-gpu, installed in place of onnxruntime"
        if has_cuda():
            sessions = {s: Session(self.version.graph(s), cores(), gpu=True) for s in ENGINES}
            problem = "ONNX Runtime could not start CUDA"
            try:
                if all(session.on_gpu for session in sessions.values()):
                    self.graphs |= sessions
                    self.device = "cuda"
                    return
            except LoadError as error:
                problem += f": {error}"
        if insist:
            raise BicrclError(f"--device cuda: {problem}")
        if has_cuda() or self.description["device"] == "cuda":
            log.warning("%s runs on the CPU. For a GPU: %s", self.version, problem)
