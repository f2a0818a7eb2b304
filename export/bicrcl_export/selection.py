"""Write each candidate bundle, and take the fastest that passes its checks."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl import __version__
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import pixel_batches
from bicrcl.decisions.rules import MARGIN
from bicrcl.decisions.screening import Screening
from bicrcl.errors import CheckFailed, listing
from bicrcl.history.records import for_bundle
from bicrcl.migrations import FORMAT
from bicrcl.nn.heads import AnalyticHeads
from bicrcl.nn.network import operations_per_image
from bicrcl.run.model import Model
from bicrcl.runtime.backends import REFERENCE, EngineBackend, backend_for
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.manifest import ALWAYS_RUN, Manifest
from bicrcl.runtime.versions import Version
from bicrcl.utils.hardware import cores
from bicrcl.utils.iterators import chunks
from bicrcl.utils.progress import log
from bicrcl.utils.validation import validated
from bicrcl_export.bundle.builder import build_engines
from bicrcl_export.bundle.repository import write_version
from bicrcl_export.graphs.quantise import allow_for_rounding
from bicrcl_export.graphs.tracing import copy_graphs, write_encoder, write_heads
from bicrcl_export.int8_plan import UNMEASURED, plan_int8
from bicrcl_export.options import Candidate, Options
from bicrcl_export.verify import GraphCheck, compare, losses, score_all

TIMED_BATCHES = 4
CLEAR_WIN = 1.05  # a smaller lead is noise, and the order of preference stands


class Selector:
    """Each candidate gets a bundle of its own under `scratch`."""

    def __init__(
        self,
        model: Model,
        options: Options,
        scratch: Path,
        number: int,
        screening: Screening | None,
        live: Manifest | None = None,
    ) -> None:
        self.screening, self.profile = screening, model.profile
        self.model, self.options, self.scratch, self.number = model, options, scratch, number
        self.backend = backend_for(options.target, options.device)
        self.runs_here = not self.backend.lacks()
        self.graph_check = GraphCheck(model)
        self.int8 = UNMEASURED
        if self.backend.int8 == "integer":
            old = (live and live.check and live.check.get("int8")) or {}
            earlier = [*old.get("float_layers", ()), *old.get("class_rows", ())]
            self.int8 = plan_int8(model.network, model.state, options.same_labels, earlier)
        self.operations = operations_per_image(model.network)
        self.heads: dict[str, AnalyticHeads] = {}  # by precision, as is the next
        self.checked: dict[str, dict[str, Any]] = {}
        self.written: dict[Candidate, Version | CheckFailed] = {}

    def choose(self, images: ImageSet | None, max_drop: float, kept: Candidate) -> Bundle:
        measured = images is not None and self.runs_here
        one, both = self.operations
        radical_cost = both / one - 1 if len(self.model.running) > 1 else None
        order = self.options.candidates(radical_cost, measured, kept)
        unasked = (self.options.precision, self.options.device) == ("auto", "cpu") and not images
        objection = self.int8.objection() if unasked and order[0].precision == "int8" else None
        if objection:
            log.warning("taking fp32, as %s; --check DATA tries int8 on real images", objection)
            order = [candidate for candidate in order if candidate.precision != "int8"]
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
            check: dict[str, Any] = {"data": data, "max_drop": max_drop, "candidates": tried}
            check["int8"] = self.int8._asdict() if candidate.precision == "int8" else None
            check["not_int8"] = objection
            check = self.checked[candidate.precision] | check
            bundle.version.save_manifest(replace(bundle.version.manifest, check=check))
            return bundle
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
        sample = images.shuffled(np.random.RandomState(0)).samples[: TIMED_BATCHES * size]
        parts = list(chunks(sample, size))
        batches = list(pixel_batches(parts, self.model.image_size, self.model.decoding))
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
        if candidate not in self.written:
            try:
                self.written[candidate] = self._write(candidate)
            except CheckFailed as cause:
                self.written[candidate] = cause
        if isinstance(version := self.written[candidate], CheckFailed):
            raise version
        backend = self.backend if self.runs_here else REFERENCE
        return Bundle(version, backend.device, backend)

    def _write(self, candidate: Candidate) -> Version:
        """Write it, check its graphs, and build its engines if they can be timed here."""
        traced, heads = self._trace(candidate.precision)
        version = self._version("-".join(candidate))
        cascade = candidate.learners == "cascade"
        copy_graphs(traced, version, None if cascade else ALWAYS_RUN[candidate.learners])
        write_version(version, self._describe(candidate), self.profile)
        if candidate.precision not in self.checked:
            self.checked[candidate.precision] = self.graph_check(
                Bundle(version, backend=REFERENCE), heads, self.int8.spared
            )
        if isinstance(self.backend, EngineBackend) and self.runs_here:
            build_engines(version)
        return version

    def _trace(self, precision: str) -> tuple[Version, AnalyticHeads]:
        """Once for each precision. Returns where its graphs are, and the heads that they hold."""
        version, network, int8 = self._version(precision), self.model.network, self.int8
        if precision not in self.heads:
            ranges = self.model.state.ranges
            write_encoder(network, ranges, int8.spared, version, precision, self.backend)
            heads = network.heads
            if precision == "int8":
                heads = allow_for_rounding(heads, int8.variance)
            write_heads(heads, network.fusion, version, precision, self.backend)
            self.heads[precision] = heads
        return version, self.heads[precision]

    def _version(self, folder: str) -> Version:
        return Version(self.scratch / folder, self.options.name, self.number)

    def _describe(self, candidate: Candidate) -> Manifest:
        model, options, thresholds = self.model, self.options, self.model.thresholds
        if thresholds and self.screening:
            thresholds = self.screening.thresholds(model.classes, thresholds)
        facts = {
            "format": FORMAT,
            "bicrcl": __version__,
            "classes": model.classes,
            "thresholds": thresholds,
            "tile_microns": model.tile_microns,
            "feature_width": model.network.encoder.width,
            "margin": MARGIN,
            "cores": cores(),
            "options": vars(options),
            "backbone_sha256": model.run.origin.sha256,
            "backbone_licence": model.run.backbone_licence,
            "tasks": [asdict(task) for task in for_bundle(model.tasks)],
            "calibrated": bool(model.network.heads.familiarity.sensitivity),
            "operations": self.operations,
            "screening": self.screening and asdict(self.screening),
        }
        # It takes the settings and the options that it has a field for.
        return validated(
            Manifest, asdict(model.config) | vars(options) | candidate._asdict() | facts
        )
