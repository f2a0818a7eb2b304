"""How a model is opened, what one call to it asks for, and the rule by which that call decides."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, NamedTuple

from bicrcl.data.options import FrameOption, TableOptions
from bicrcl.decisions.options import BatchSizeOption, ReferralOptions
from bicrcl.errors import BicrclError
from bicrcl.utils.hardware import Device, Precision
from bicrcl.utils.validation import Flag, Options, PathLike, Text, option

if TYPE_CHECKING:
    from bicrcl.decisions.answers import Batch
    from bicrcl.decisions.screening import Aggregate

DeviceOption = Annotated[Device, option("Where to compute.")]
BackboneOption = Annotated[
    PathLike | None, option("Where a run's backbone has moved to.", "NAME_OR_FOLDER")
]


class LoadOptions(Options):
    device: DeviceOption = "auto"
    precision: Precision = option("For a run. auto: fp32 on a CPU, mixed on a GPU.", default="auto")
    backbone: BackboneOption = None

    @property
    def needs_a_run(self) -> bool:
        return self.precision != "auto" or self.backbone is not None


class Rule(NamedTuple):
    positive: list[str]
    pooling: "Aggregate"
    blank: "Batch"  # it has no rows, but says what answers, and with which threshold


class AnswerOptions(TableOptions, ReferralOptions):
    """The flags of `bicrcl-predict` that every way of asking takes."""

    batch_size: BatchSizeOption = None
    frame: FrameOption = None

    def rule(self, model: "Batch", aggregate: str | None = None, grouped: bool = False) -> Rule:
        """`model` is a batch with no rows. Groups may be ranked by classes with no threshold."""
        # It imports NumPy, which --help does without.
        from bicrcl.decisions.screening import Aggregate, chosen_screening, positive_classes

        own, several = model.screening, model.scores.multi_label
        positive = own.positive if own else []
        if self.positive is not None:
            positive = positive_classes(self.positive, model.classes, several)
        findings = model.classes if several else []
        screening = chosen_screening(own, positive, self.threshold, aggregate, findings)
        if positive and screening is None and (own or not grouped):
            raise BicrclError("--positive needs --threshold P; bicrcl-eval --sensitivity finds one")
        pooling = Aggregate.parse(aggregate or (screening and screening.aggregate) or None, several)
        blank = replace(model, screening=screening, by_frame=self.frame == "all")
        return Rule(positive, pooling, blank)

    def sets_screening(self, multi_label: bool) -> bool:
        """Findings have thresholds already, so naming some is enough."""
        return self.threshold is not None or (multi_label and self.positive is not None)


class PredictionOptions(AnswerOptions):
    gather: PathLike | None = option("Copy the unfamiliar images here, to label.", "FOLDER")
    explain: PathLike | None = option("Write a heat map over each image here.", "FOLDER")
    target: Text | None = option("The finding or class to explain; else those answered.", "NAME")
    pass_over: Flag = False  # objects with no picture get no answer even if they are named


class ReportOptions(PredictionOptions):
    """Only the answers for groups become reports."""

    dicom_sr: PathLike | None = option("Write a DICOM report of each series or group.", "FOLDER")
    codes: Mapping[str, str] | Sequence[str] | None = option(
        "A class's standard code in those.", "CLASS=SCHEME:VALUE", flag="--code", repeated=True
    )

    def model_post_init(self, _: object) -> None:
        if self.codes is not None and self.dicom_sr is None:
            raise BicrclError("--code needs --dicom-sr FOLDER")
