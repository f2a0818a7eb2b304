"""A new version's threshold: the one that is given, or the one that reaches a sensitivity."""

from dataclasses import replace
from typing import Any, NamedTuple

from bicrcl.data.imageset import ImageSet
from bicrcl.decisions.screening import Screening, positive_classes
from bicrcl.errors import BicrclError
from bicrcl.evaluation.scoring import run_over
from bicrcl.evaluation.screening import assess_screening
from bicrcl.history.lineage import Classifier, successors
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.manifest import Manifest, ThresholdBasis
from bicrcl.runtime.versions import Version
from bicrcl.utils.progress import log
from bicrcl_export.options import Request


class Threshold(NamedTuple):
    screening: Screening  # with a `sensitivity`, its threshold stands at 0 until `measure` sets it
    sensitivity: float | None = None
    group_by: str | None = None

    def measure(self, bundle: Bundle, images: ImageSet) -> Manifest:
        """The bundle's manifest, with the threshold that its own answers on these images give."""
        scored = replace(run_over(bundle, images, None), grouped=self.group_by is not None)
        found = assess_screening(scored, self.screening, self.sensitivity)
        figures = (found[name] for name in ("positives", "negatives", "sensitivity", "specificity"))
        return replace(
            bundle.version.manifest,
            screening=replace(self.screening, threshold=found["threshold"]),
            threshold_basis=ThresholdBasis(found["wanted_sensitivity"], self.group_by, *figures),
        )


def completed(asked: Request, live: Version | None) -> Request:
    """With what an update keeps of how the live version's threshold was set. It reads no image."""
    old, basis = None, None
    if live and not asked.no_threshold:
        old, basis = live.manifest.screening, live.manifest.threshold_basis
    if basis and old and asked.threshold is None and asked.check is not None:
        kept: dict[str, Any] = {"sensitivity": asked.sensitivity or basis.wanted}
        if asked.group_by is None and basis.group_by:
            kept |= {"group_by": basis.group_by, "aggregate": asked.aggregate or old.aggregate}
        asked = asked.model_copy(update=kept)
    has_level = asked.threshold is not None or asked.sensitivity is not None
    if old and not has_level:
        again = "--check DATA" if basis else "--sensitivity 95 --check DATA"
        raise BicrclError(
            f"{live}: refers {', '.join(old.positive)} from {old.threshold}, and a new version "
            f"needs its own threshold. Pass {again} to set it, or --threshold; or pass "
            "--no-threshold, to stop answering `refer`"
        )
    if not old and has_level != (asked.positive is not None):
        raise BicrclError("--positive goes together with --sensitivity, or with --threshold")
    if not has_level and (asked.aggregate, asked.group_by) != (None, None):
        raise BicrclError(
            "--aggregate and --group-by say what groups a threshold is set on, so they need "
            "--threshold or --sensitivity"
        )
    if old and old.aggregate and asked.aggregate is None:
        if asked.group_by is None:
            how = "--group-by" if asked.sensitivity else f"--aggregate {old.aggregate}"
            raise BicrclError(
                f"{live}: its threshold was set on groups, by their {old.aggregate}. Pass {how} "
                "for such a threshold, or --aggregate max for one that is set on single images"
            )
        asked = asked.model_copy(update={"aggregate": old.aggregate})
    if asked.sensitivity and asked.group_by is None and asked.aggregate not in (None, "max"):
        raise BicrclError(
            "the threshold is for groups, so --group-by must find those in the images"
        )
    return asked


def threshold_for(model: Classifier, asked: Request, live: Manifest | None) -> Threshold | None:
    """`asked` has been `completed`."""
    if asked.threshold is None and asked.sensitivity is None:
        return None
    if (positive := asked.positive) is None:
        assert live and live.screening
        names = successors(live, model)
        # Its images were unfamiliar, and so referred. Learning them must not clear them unasked.
        if new := [name for name in model.classes if name not in names.values()]:
            log.info("Referring the new %s too; --positive says otherwise", ", ".join(new))
        kept = [names[name] for name in live.screening.positive]
        positive = [name for name in model.classes if name in (*kept, *new)]
    aggregate = asked.aggregate or ("mean" if asked.group_by else None)
    screening = Screening(
        positive_classes(positive, model.classes), asked.threshold or 0, aggregate
    )
    return Threshold(screening, asked.sensitivity, asked.group_by)
