"""What a bundle says of itself and of each version. docs/formats.md has the layout."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from bicrcl.config import MODEL_NAME
from bicrcl.data.loading import decoding_of
from bicrcl.decisions.screening import Screening
from bicrcl.history.lineage import run_digest, tag_of
from bicrcl.history.records import TaskRecord
from bicrcl.images import Decoding
from bicrcl.metrics.falls import Fall
from bicrcl.runtime.backends import Backend, EngineRecord, backends_of, builder_of

GRAPHS = ("encoder", "heads", "fusion")
PROFILE = "profile.npz"  # among the files of the step "labels"
ENGINES = ("encoder", "heads")  # the graphs that a backend runs
# The learners that run on every image.
ALWAYS_RUN = {"both": [0, 1], "cascade": [0], "conservative": [0]}


@dataclass(frozen=True)
class Verdict:
    """The gate's. It is of the two models that have these digests, and names no image."""

    passed: bool
    problems: list[str]
    margin: float
    images: int
    time: str
    sha256: str
    against: int | None  # None for a model that is no version of this bundle
    against_sha256: str | None
    falls: dict[str, Fall] = field(default_factory=dict)  # of each figure that is below its best

    def __str__(self) -> str:
        old = "another model" if self.against is None else f"version {self.against}"
        return f"{'passed' if self.passed else 'failed'} against {old} (margin {self.margin:g})"


@dataclass(frozen=True)
class Failure:
    """A version's failed verdict, which holds for other exports of its run too."""

    version: int
    run: str  # the digest of its history
    export: str  # `Manifest.export_digest`
    verdict: Verdict


@dataclass(frozen=True)
class Override:
    """A version went live in spite of these refusals."""

    version: int
    time: str
    refusals: list[str]


@dataclass(frozen=True)
class Index:
    """`bundle.json`."""

    name: str
    live: int
    history: list[int]  # the versions that were live before
    newest: int  # the highest that has been live; a later one is still staged
    forced: list[Override] = field(default_factory=list)
    pruned_failures: list[Failure] = field(default_factory=list)
    # By a task's tag: the places of the images that versions before the live one had forgotten.
    withdrawn: dict[str, list[int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not re.fullmatch(MODEL_NAME, self.name):
            raise TypeError("name")


@dataclass(frozen=True)
class Provenance:
    """When a version was made, and from what."""

    time: str
    learnt: dict[str, int]  # images of each class, beyond those of the version that was live
    forgot: int
    run: str | None = None  # its folder, from the bundle's. None if it had not been saved
    run_checksum: str | None = None
    by_update: bool = False


@dataclass(frozen=True)
class ThresholdBasis:
    """What a threshold was set for, and on. The shares are what it reached there."""

    wanted: float  # the sensitivity
    group_by: str | None
    positives: int
    negatives: int
    sensitivity: float | None
    specificity: float | None
    # With several findings, the last four are those of referring on any. These are each one's.
    findings: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """One version's."""

    format: int
    bicrcl: str
    classes: list[str]
    image_size: int
    resize: Literal["pillow", "simd"]
    reduce_large: bool = False
    window: tuple[float, float] | Literal["auto", "own"] = "own"
    measuring_luts: bool = True
    tile_microns: float | None = None  # the side of an image, if the run states it
    feature_width: int
    precision: Literal["fp32", "fp16", "int8"]
    learners: Literal["both", "cascade", "conservative"]
    margin: float
    target: str
    device: Literal["cpu", "cuda"]
    cores: int | None = None  # that its configs are sized for; None is this machine's
    options: dict[str, Any]
    backbone: str
    backbone_sha256: str
    backbone_licence: str | None = None
    tasks: list[TaskRecord] = field(default_factory=list)
    calibrated: bool = False
    depth: int
    operations: list[int]  # for one image: with one learner, and with both
    thresholds: list[float] | None = None  # of each finding; None for single labels
    screening: Screening | None = None
    threshold_basis: ThresholdBasis | None = None  # None if the threshold was given as a number
    provenance: Provenance | None = None
    has_unfamiliarity: bool = True  # whether its heads give that
    has_learner_step: bool = False
    engines: EngineRecord | None = None
    check: dict[str, Any] | None = None
    sha256: dict[str, dict[str, str]] = field(default_factory=dict)  # of each step's files

    @property
    def decoding(self) -> Decoding:
        return decoding_of(self, self.image_size)

    @property
    def backend(self) -> Backend:
        """The one that its graphs were made for."""
        own = backends_of(self.target)
        return own.get(self.device) or next(iter(own.values()))

    @property
    def triton_platform(self) -> str | None:
        """That of its engines. With None, Triton runs its ONNX graphs."""
        return builder_of(self.engines.builder).platform if self.engines else None

    @property
    def digest(self) -> str:
        """Of the graphs and Python steps together. Building engines or tuning configs keeps it."""
        return hashlib.sha256(json.dumps(self.sha256, sort_keys=True).encode()).hexdigest()

    @property
    def export_digest(self) -> str:
        """Of the run and the options that shape its answers, whatever the version's number."""
        options = self.precision, self.learners, self.target, self.screening
        return tag_of(run_digest(self.tasks), (*options, *(self.thresholds or ())))

    @property
    def always_run(self) -> list[int]:
        return ALWAYS_RUN[self.learners]

    @property
    def takes_learner(self) -> bool:
        """Whether its graphs must be told which learners to run. If so, a step tells them."""
        return self.learners == "cascade" or self.has_learner_step

    @property
    def steps(self) -> list[str]:
        chooser = "cascade" if self.learners == "cascade" else "learner"
        return ["decode", *[chooser] * self.takes_learner, *GRAPHS, "labels"]
