"""A bundle's runtime, on any of the backends. Nothing here imports PyTorch."""

import io
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from bicrcl.config import MAX_BATCH_SIZE
from bicrcl.data.loading import settled_resize
from bicrcl.decisions.drift import Profile
from bicrcl.decisions.rules import cascade
from bicrcl.decisions.scores import Scores
from bicrcl.errors import BicrclError
from bicrcl.metrics.falls import Fall
from bicrcl.runtime.backends import REFERENCE, Backend, EngineBackend, Graph, backend_to_run
from bicrcl.runtime.manifest import ENGINES, GRAPHS, PROFILE
from bicrcl.runtime.predictor import LocalPredictor, Predictor
from bicrcl.runtime.sessions import LoadError, Session
from bicrcl.runtime.verdicts import falls_until, record_verdict
from bicrcl.runtime.versions import GRAPH_FILE, Version
from bicrcl.utils.checksums import read_verified, snapshot
from bicrcl.utils.hardware import check_device, cores
from bicrcl.utils.progress import log

if TYPE_CHECKING:
    from bicrcl.history.holdings import Holdings


class Bundle(LocalPredictor):
    """Made by `bicrcl.load`. On the CPU, even a bundle for TensorRT runs its ONNX graphs.

    Once made, it needs nothing from its folder: it answers as the version that it verified.
    """

    def __init__(
        self, version: Version, device: str = "auto", backend: Backend | None = None
    ) -> None:
        check_device(device)
        self.version, self.manifest = version, (manifest := version.manifest)
        self.classes, self.tasks = list(manifest.classes), manifest.tasks
        settled_resize(manifest.resize)  # which names a package that is missing
        self.image_size, self.decoding = manifest.image_size, manifest.decoding
        self.tile_microns, self.thresholds = manifest.tile_microns, manifest.thresholds
        backend = backend or backend_to_run(manifest.target, device)
        built = ENGINES if isinstance(backend, EngineBackend) else ()
        paths = {step: version.graph(step) for step in GRAPHS if step not in built}
        version.verify(manifest, but=paths.values())
        graphs = {s: snapshot(path, manifest.sha256[s][GRAPH_FILE]) for s, path in paths.items()}
        self.screening, self.backbone = manifest.screening, manifest.backbone
        self.checksum, self.number, self._profile = manifest.digest, version.number, None
        if expected := manifest.sha256["labels"].get(PROFILE):
            self._profile = read_verified(version.files("labels") / PROFILE, expected)
        self.graphs = {step: REFERENCE.open(step, graph) for step, graph in graphs.items()}
        if isinstance(backend, EngineBackend):
            self.graphs |= self._load_engines(backend)
        elif backend is not REFERENCE and not self._starts(backend, graphs, device == "cuda"):
            backend = REFERENCE
        self.device, self.runtime = backend.device, backend.runtime
        if isinstance(heads := self.graphs["heads"], Session):
            heads.open_meanwhile()  # it takes as long to load as the encoder
        self.thread_safe = self.device == "cpu"
        self.batch_size = MAX_BATCH_SIZE if self.device == "cuda" else 4 * cores()

    @property
    def profile(self) -> Profile | None:
        return Profile(**np.load(io.BytesIO(self._profile))) if self._profile else None

    @property
    def holdings(self) -> "Holdings | None":
        from bicrcl.runtime.provenance import run_of  # predicting starts sooner without

        return run.holdings if (run := self._is_in_place and run_of(self.version)) else None

    @property
    def falls(self) -> dict[str, Fall]:
        return falls_until(self.version) if self._is_in_place else {}

    @property
    def wanted_sensitivity(self) -> float | None:
        return basis.wanted if (basis := self.manifest.threshold_basis) else None

    @property
    def _is_in_place(self) -> bool:
        """Its folder may have been pruned or replaced since it was loaded."""
        return (found := self.version.sound_manifest) is not None and found.digest == self.checksum

    def scores(self, pixels: np.ndarray) -> Scores:
        (logits, unfamiliarity, features), ran = self.heads(pixels, self.manifest.always_run), None
        if self.manifest.learners == "cascade":
            rule = self.manifest.margin, self.multi_label
            logits, ran = cascade(logits, lambda rows: self.heads(pixels[rows], [1])[0], *rule)
        probabilities, disagreement = self.run("fusion", logits=logits)
        outputs = logits, probabilities, disagreement, unfamiliarity, ran, features
        return Scores.of(*outputs, thresholds=self.thresholds)

    def _note_comparison(self, old: Predictor, result: dict[str, Any]) -> None:
        record_verdict(self.version, self.manifest.digest, old, result)

    def heads(self, pixels: np.ndarray, learners: list[int]) -> tuple[np.ndarray, ...]:
        """Logits, unfamiliarity and features. The second is 0 if the heads do not give it."""
        learner = np.tile(np.array(learners, np.int32), (len(pixels), 1))
        (features,) = self.run("encoder", pixels=pixels, learner=learner)
        logits, *more = self.run("heads", features=features, learner=learner)
        return logits, more[0] if more else np.zeros((len(pixels), 1), np.float32), features

    def run(self, step: str, **inputs: np.ndarray) -> list[np.ndarray]:
        try:
            return self.graphs[step].run(inputs)
        except LoadError as error:
            raise BicrclError(f"{self.version.graph(step)}: cannot be loaded: {error}") from error

    def _load_engines(self, backend: EngineBackend) -> dict[str, Graph]:
        version, built = self.version, self.manifest.engines
        rebuild = f"run `bicrcl-release {version} build` on this machine"
        if (problem := backend.misfit(built, rebuild)) or not built:
            raise BicrclError(f"{version}: this {backend.runtime} bundle {problem}")
        paths = {step: version.engine(step, built.builder) for step in ENGINES}
        return {
            step: backend.load(built, path, read_verified(path, built.sha256[step]))
            for step, path in paths.items()
        }

    def _starts(
        self, backend: Backend, graphs: dict[str, PathLike[str] | bytes], insist: bool
    ) -> bool:
        """Move the encoder and the heads to `backend`, if it can answer for an image."""
        manifest, on_cpu, problem = self.manifest, self.graphs, backend.needs
        if manifest.precision not in backend.precisions:
            if insist:
                raise BicrclError(
                    f"{self.version}: its {manifest.precision} is for a CPU; "
                    f"export for --device {backend.device}"
                )
            return False
        if installed := backend.is_installed():
            try:
                self.graphs = on_cpu | {step: backend.open(step, graphs[step]) for step in ENGINES}
                # With no cuDNN a session opens all the same, and only an image shows it.
                blank = np.zeros((1, self.image_size, self.image_size, 3), np.uint8)
                self.heads(blank, manifest.always_run)
                return True
            except Exception as error:  # a runtime's errors share no narrower base
                self.graphs, cause = on_cpu, " ".join(str(error.__cause__ or error).split())
            start = f"{backend.runtime} could not start {backend.device.upper()} ({cause})"
            problem = "; ".join(filter(None, [start, backend.needs_to_start]))
        if insist:
            raise BicrclError(f"--device {backend.device}: {problem}")
        if installed or manifest.backend is backend:
            other = backend.runtime if backend.device == "cpu" else "a GPU"
            log.warning("%s runs on the CPU. For %s: %s", self.version, other, problem)
        return False
