"""The options that say who is referred, which predicting, scoring and exporting share."""

from typing import Annotated

from pydantic import Field

from bicrcl.data.options import GroupByOption
from bicrcl.errors import BicrclError
from bicrcl.utils.validation import BatchSize, Names, Number, Options, Text, expected, option

Sensitivity = Annotated[float, Field(gt=1, le=100), expected("a percentage, such as 95")]
SensitivityOption = Annotated[
    Sensitivity | None, option("Set the threshold to refer this % of positives.", "95")
]
PositiveOption = Annotated[
    Names | None, option("The classes or findings for which a patient is referred.", "A,B")
]
BatchSizeOption = Annotated[BatchSize | None, option("Images per pass.", "N")]


class ReferralOptions(Options):
    positive: PositiveOption = None
    threshold: Number | None = option(
        "Refer where their probabilities sum to this, or where one finding's reaches it.", "P"
    )


class GroupOptions(Options):
    group_by: GroupByOption = None
    aggregate: Text | None = option(
        "How a group's images are pooled. With --threshold: that was set on such groups.",
        "mean|max|top-K",
    )

    def check_groups(self) -> None:
        if self.aggregate is not None and self.group_by is None:
            raise BicrclError("--aggregate needs --group-by")


class ThresholdOptions(GroupOptions, ReferralOptions):
    sensitivity: SensitivityOption = None

    def check_level(self) -> None:
        if self.sensitivity is not None and self.threshold is not None:
            raise BicrclError("--sensitivity chooses a threshold, so leave out --threshold")
