"""What one call to a model asks for, and the rule by which that call then decides."""

from dataclasses import replace
from typing import NamedTuple

from bicrcl.data.options import Frames
from bicrcl.decisions.answers import Batch
from bicrcl.decisions.screening import Aggregate, chosen_screening, positive_classes
from bicrcl.errors import BicrclError
from bicrcl.utils.validation import BatchSize, Flag, Names, Number, Options, PathLike


class Rule(NamedTuple):
    positive: list[str]
    pooling: Aggregate
    blank: Batch  # it has no rows, but says what answers, and with which threshold


class AnswerOptions(Options):
    """The flags of `bicrcl-predict` that every way of asking takes."""

    batch_size: BatchSize | None = None
    frame: Frames | None = None  # which to take from a path that holds several
    positive: Names | None = None
    threshold: Number | None = None  # in place of the model's own

    def rule(self, model: Batch, aggregate: str | None = None, grouped: bool = False) -> Rule:
        """`model` is a batch with no rows. Groups may be ranked by classes with no threshold."""
        own = model.screening
        positive = own.positive if own else []
        if self.positive is not None:
            positive = positive_classes(self.positive, model.classes)
        screening = chosen_screening(own, positive, self.threshold, aggregate)
        if positive and screening is None and (own or not grouped):
            raise BicrclError("--positive needs --threshold P; bicrcl-eval --sensitivity finds one")
        pooling = Aggregate.parse(aggregate or (screening and screening.aggregate) or None)
        blank = replace(model, screening=screening, by_frame=self.frame == "all")
        return Rule(positive, pooling, blank)


class PredictionOptions(AnswerOptions):
    gather: PathLike | None = None  # a folder for copies of the unfamiliar images
    explain: PathLike | None = None  # a folder for heat maps
    pass_over: Flag = False  # objects with no picture get no answer even if they are named
