"""Write each candidate bundle, and take the fastest that passes its checks."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl import __version__, cuda
from bicrcl.bundle import Bundle
from bicrcl.cascade import MARGIN
from bicrcl.datasets import ImageSet
from bicrcl.errors import CheckFailed, listing
from bicrcl.loading import chunks, pixel_batches
from bicrcl.model import Model
from bicrcl.operations import operations_per_image
from bicrcl.progress import log
from bicrcl.sessions import has_cuda
from bicrcl.storage import BUNDLE_FORMAT
from bicrcl.versions import Version
from bicrcl_export.builder import build_engines, find_builder
from bicrcl_export.check import GraphCheck
from bicrcl_export.graphs import write_encoder, write_heads
from bicrcl_export.options import Candidate, Options
from bicrcl_export.recall import compare, losses, score_all
from bicrcl_export.repository import write_version
from bicrcl_export.rounding import allow_for_rounding

TIMED_BATCHES = 4
CLEAR_WIN = 1.05  # a smaller lead is noise, and the order of preference stands


class Chooser:
    """Each precision gets a bundle of its own under `scratch`."""

    def __init__(self, model: Model, options: Options, scratch: Path, number: int) -> None:
        self.model, self.options, self.scratch, self.number = model, options, scratch, number
        self.graph_check = GraphCheck(model)
        self.operations = operations_per_image(model.learners)
        self.checked: dict[str, dict[str, Any] | CheckFailed] = {}
        self.engines: dict[str, dict[str, Any]] = {}
        if options.target == "tensorrt":
            self.runs_here = cuda.find_gpu() is not None and find_builder(None) is not None
        else:
            self.runs_here = options.device == "cpu" or (has_cuda() and bool(cuda.find_gpu()))

    def choose(self, images: ImageSet | None, max_drop: float) -> Version:
        measured = images is not None and self.runs_here
        one, both = self.operations
        radical_cost = both / one - 1 if len(self.model.learners.distinct()) > 1 else None
        order = self.options.candidates(radical_cost, measured)
        speeds: dict[Candidate, float] = {}
        if images is not None and measured and len(order) > 1:
            speeds = self._speeds(order, images)
            preference = {candidate: CLEAR_WIN**-rank for rank, candidate in enumerate(order)}
            order.sort(key=lambda c: -speeds.get(c, 0) * preference[c])
        run = None if images is None else score_all(self.model, images, "scoring the run")
        refused: dict[Candidate, str] = {}
        for candidate in order:
            try:
                bundle = self._open(candidate)
                data = None if run is None or images is None else compare(run, bundle, images)
                if data and (problems := losses(data, max_drop)):
                    raise CheckFailed(f"{'; '.join(problems)} (--max-drop is {max_drop:g})")
            except CheckFailed as cause:
                log.info("Refused %s: %s", candidate, cause)
                refused[candidate] = str(cause)
                continue
            tried = [
                {**c._asdict(), "images_per_second": speeds.get(c), "refused": refused.get(c)}
                for c in order
                if c in speeds or c in refused or c == candidate
            ]
            check = {"data": data, "max_drop": max_drop, "candidates": tried}
            return self._write(candidate, self._graphs(candidate) | check)
        causes = [f"{candidate}: {cause}" for candidate, cause in refused.items()]
        raise CheckFailed(f"no bundle was written, as none passed its check:{listing(causes)}")

    def _speeds(self, candidates: list[Candidate], images: ImageSet) -> dict[Candidate, float]:
        """Images a second. The candidates take turns on the same batches, after a warm-up."""
        bundles = {}
        for candidate in candidates:
            try:
                bundles[candidate] = self._open(candidate)
            except CheckFailed:
                continue  # `choose` reports it
        log.info("Timing %d candidates", len(bundles))
        size = min((bundle.batch_size for bundle in bundles.values()), default=1)
        sample = images.shuffled(np.random.RandomState(0)).sources[: TIMED_BATCHES * size]
        batches = list(pixel_batches(list(chunks(sample, size)), self.model.image_size))
        seconds = dict.fromkeys(bundles, 0.0)
        for bundle in bundles.values():
            for rows in (1, size):
                bundle.scores(batches[0][:rows])
        for pixels in batches:
            for candidate, bundle in bundles.items():
                start = time.perf_counter()
                bundle.scores(pixels)
                seconds[candidate] += time.perf_counter() - start
        return {candidate: len(sample) / spent for candidate, spent in seconds.items()}

    def _open(self, candidate: Candidate) -> Bundle:
        self._graphs(candidate)
        return Bundle(self._write(candidate), self.options.device if self.runs_here else "cpu")

    def _graphs(self, candidate: Candidate) -> dict[str, Any]:
        """Write and check its graphs, once for each precision. Returns what the check found."""
        precision = candidate.precision
        if precision not in self.checked:
            version, check, learners = (
                self._version(precision),
                self.graph_check,
                self.model.learners,
            )
            write_encoder(learners, version, precision, self.options.target)
            heads = learners.heads
            if precision == "int8":
                (rounded,) = check.encode(version, [len(check.pixels)])
                heads = allow_for_rounding(heads, check.features[:, 0], rounded[:, 0])
            write_heads(heads, learners.fusion, version, precision, self.options.target)
            try:
                self.checked[precision] = check(Bundle(self._write(candidate), "cpu"), heads)
                if self.options.target == "tensorrt" and self.runs_here:
                    self.engines[precision] = build_engines(version)
            except CheckFailed as cause:
                self.checked[precision] = cause
        if isinstance(found := self.checked[precision], CheckFailed):
            raise found
        return found

    def _version(self, precision: str) -> Version:
        return Version(self.scratch / precision, self.options.name, self.number)

    def _write(self, candidate: Candidate, check: dict[str, Any] | None = None) -> Version:
        model, options = self.model, self.options
        description = {
            "format": BUNDLE_FORMAT,
            "bicrcl": __version__,
            "classes": model.classes,
            "image_size": model.image_size,
            "feature_width": model.learners.encoder.width,
            **candidate._asdict(),
            "margin": MARGIN,
            "target": options.target,
            "device": options.device,
            "options": asdict(options),
            "backbone": model.config.backbone,
            "backbone_sha256": model.backbone_sha256,
            "backbone_licence": model.backbone_licence,
            # Without what could tie the bundle to a set of files.
            "tasks": [asdict(replace(t, fingerprints={}, evaluation=None)) for t in model.tasks],
            "calibrated": bool(model.learners.heads.familiarity.sensitivity),
            "depth": model.config.depth,
            "operations": self.operations,
            "engines": self.engines.get(candidate.precision),
            "check": check,
        }
        write_version(version := self._version(candidate.precision), description)
        return version
