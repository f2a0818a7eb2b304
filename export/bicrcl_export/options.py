"""What an export is asked for, and the kinds of bundle that would answer it."""

from collections.abc import Container
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from pydantic import Field

from bicrcl.config import MODEL_NAME
from bicrcl.data.options import Data, ReadingOptions
from bicrcl.decisions.options import ThresholdOptions
from bicrcl.errors import BicrclError
from bicrcl.runtime.backends import backend_for, targets
from bicrcl.runtime.options import BackboneOption
from bicrcl.utils import validation
from bicrcl.utils.hardware import Device
from bicrcl.utils.validation import Flag, Ordinal, Percent, Points, Text, expected, option

if TYPE_CHECKING:
    from bicrcl.runtime.manifest import Manifest

BundlePrecision = Literal["auto", "fp32", "fp16", "int8"]
LearnersOption = Literal["auto", "both", "cascade", "conservative"]
ModelName = Annotated[
    str, Field(pattern=f"^{MODEL_NAME}$"), expected("a string of up to 64 letters, digits, _ and -")
]
Decoders = Annotated[int, Field(ge=1, le=256), expected("a whole number from 1 to 256")]
DecodersOption = Annotated[Decoders | None, option("Triton's processes that decode images.", "N")]
ForceOption = Annotated[Flag, option("Go live in spite of a refusal. The bundle records that.")]
RestoreOption = Annotated[Flag, option("Go live though it holds images since forgotten.")]
KeepOption = Annotated[Ordinal, option("The versions that pruning keeps for rolling back.", "N")]


class Candidate(NamedTuple):
    precision: str
    learners: str

    def __str__(self) -> str:
        return f"{self.precision}, {self.learners}"


UNDECIDED = Candidate("auto", "auto")


def refusals(manifest: "Manifest") -> dict[Candidate, str]:
    """The candidates that failed a check when this version was exported, and why."""
    tried = (manifest.check or {}).get("candidates", [])
    return {Candidate(c["precision"], c["learners"]): c["refused"] for c in tried if c["refused"]}


class Options(validation.Options):
    """A version stores these, and an update inherits each that it does not set."""

    precision: BundlePrecision = option(
        "Of the encoder. auto: int8 on a CPU, fp16 on a GPU.", default="auto"
    )
    target: Text = option("The runtime.", "|".join(targets()), "onnx")
    learners: LearnersOption = option("Which learners run.", default="auto")
    device: Device = option("Where the bundle will serve.", default="auto")
    decoders: DecodersOption = None
    name: ModelName = option("The Triton model's name.", "NAME", "bicrcl")
    same_labels: Percent = option("Of the run's labels, for int8 to keep.", "PERCENT", 99)

    def on(self, gpu_here: bool) -> "Options":
        """With the device settled: by the other options, or else by this machine."""
        backend = backend_for(self.target, self.device, self.precision, gpu_here)
        return self.model_copy(update={"device": backend.device})

    def kept_from(self, live: "Manifest", asked: Container[str]) -> Candidate:
        """What an update keeps of the choices that were made for `live`; "auto" for the rest.

        For another device or target, only an exact choice or a refusal still says anything.
        """
        precision: str = live.precision
        learners: str = live.learners
        if (self.device, self.target) != (live.device, live.target):
            unset = self.model_copy(update={"precision": "auto"})
            usual = unset.candidates(None, False)[0].precision
            refused = usual in {candidate.precision for candidate in refusals(live)}
            precision = "fp32" if precision == "fp32" or refused else "auto"
            learners = "both" if learners == "both" else "auto"
        elif learners == "conservative":  # never a choice: it was asked for, or the two were equal
            learners = "both" if precision == "fp32" else "auto"
        if (live.check or {}).get("not_int8"):
            precision = "auto"  # its run could not vouch for int8, and this one may
        return Candidate(
            "auto" if "precision" in asked else precision,
            "auto" if "learners" in asked else learners,
        )

    def candidates(
        self, radical_cost: float | None, measured: bool, kept: Candidate = UNDECIDED
    ) -> list[Candidate]:
        """In order of preference, for use where their speed is not `measured`.

        `radical_cost` is the second learner's work as a share of the first's, or None if the two
        are equal. A cascade repeats the whole pass for an unsure image, so it pays only when
        that share is large. On a GPU a second, small pass can cost more than it saves.
        """
        cpu = self.device == "cpu"
        if self.precision != "auto":
            precisions: list[str] = [self.precision]
        elif kept.precision != "auto":
            precisions = list(dict.fromkeys([kept.precision, "fp32"]))
        else:
            fast = backend_for(self.target, self.device).fast
            precisions = [*(fast if measured else fast[:1]), "fp32"]
        if radical_cost is None:
            learners = ["conservative"]
        elif self.learners != "auto":
            learners = [self.learners]
        elif self.precision == "fp32":  # whoever asks for it wants the run's exact answers
            learners = ["both"]
        elif kept.learners != "auto":
            learners = [kept.learners]
        elif cpu and radical_cost > 0.4:
            learners = ["cascade", "both"]
        else:
            learners = ["both", "cascade"] if measured else ["both"]
        return [Candidate(precision, kind) for precision in precisions for kind in learners]


class Request(ReadingOptions, ThresholdOptions, Options):
    """One call of `bicrcl-export`."""

    no_threshold: Flag = option("With --update: the new version does not refer.")
    check: Data = option("Take the fastest bundle that keeps its accuracy here.", "DATA")
    max_drop: Points = option("The accuracy that --check may give up.", "POINTS", 0.5)
    single: Flag = option("Write one .onnx file, from pixels to probabilities.")
    update: Flag = option("Add a version to BUNDLE, with the live one's options.")
    stage: Flag = option("With --update: wait for bicrcl-release promote.")
    force: ForceOption = None
    restore_withdrawn: RestoreOption = None
    backbone: BackboneOption = None

    def check_together(self) -> None:
        if self.stage and not self.update:
            raise BicrclError("--stage needs --update: a bundle's first version is always live")
        if (self.force or self.restore_withdrawn) and (self.stage or not self.update):
            flag = "--force" if self.force else "--restore-withdrawn"
            raise BicrclError(f"{flag} is for a version that goes live: --update, without --stage")
        if self.single and (self.update or self.target != "onnx" or self.learners == "cascade"):
            raise BicrclError("--single is one ONNX graph: it has no versions, engines or cascade")
        self.check_level()
        if self.sensitivity and self.check is None:
            raise BicrclError("--sensitivity needs --check DATA, on which to set the threshold")
        if self.no_threshold and (self.sensitivity, self.threshold, self.positive) != (None,) * 3:
            raise BicrclError("choose a threshold or --no-threshold, not both")
