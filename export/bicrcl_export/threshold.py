"""A new version's threshold: the one that is given, or the one that reaches a sensitivity."""

from dataclasses import replace
from typing import Any, NamedTuple

from bicrcl.data.imageset import ImageSet
from bicrcl.decisions.screening import Aggregate, Screening, positive_classes
from bicrcl.errors import BicrclError
from bicrcl.evaluation.comparison import check_same_kind
from bicrcl.evaluation.scoring import Scorer, run_over
from bicrcl.evaluation.screening import assess_screening, thresholds_for
from bicrcl.history.lineage import successors
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.manifest import Manifest, ThresholdBasis
from bicrcl.runtime.versions import Version
from bicrcl.utils.progress import log
from bicrcl_export.options import Request

BASIS = ("positives", "negatives", "sensitivity", "specificity")


class Threshold(NamedTuple):
    screening: Screening  # with a `sensitivity`, its threshold stands at 0 until `measure` sets it
    sensitivity: float | None = None
    group_by: str | None = None

    def measure(self, bundle: Bundle, images: ImageSet) -> Manifest:
        """The bundle's manifest, with the threshold that its own answers on these images give."""
        assert self.sensitivity
        scored, positive = run_over(bundle, images, None), self.screening.positive
        manifest, findings = bundle.version.manifest, {}
        if self.group_by is not None:
            scored = scored.by_group(self.screening.pooling, positive)[0]
        if bundle.multi_label:
            thresholds = thresholds_for(scored, positive, self.sensitivity)
            scored, manifest = scored.at(thresholds), replace(manifest, thresholds=thresholds)
            rows = scored.summary()["per_class"]
            findings = {x: {key: rows[x][key] for key in ("threshold", *BASIS)} for x in positive}
        found = assess_screening(scored, self.screening, self.sensitivity)
        figures: dict[str, Any] = {key: found[key] for key in BASIS} | {"findings": findings}
        return replace(
            manifest,
            screening=replace(self.screening, threshold=found["threshold"]),
            threshold_basis=ThresholdBasis(self.sensitivity, self.group_by, **figures),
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
    if old and not has_level and (basis or old.threshold is not None):  # else each run has its own
        again = "--check DATA" if basis else "--sensitivity 95 --check DATA"
        level = "thresholds for a sensitivity" if old.threshold is None else old.threshold
        raise BicrclError(
            f"{live}: refers {', '.join(old.positive)} from {level}, and a new version "
            f"needs its own threshold. Pass {again} to set it, or --threshold; or pass "
            "--no-threshold, to stop answering `refer`"
        )
    if live and not old and live.manifest.thresholds is None:  # before an update begins to learn
        _check_both_given(asked)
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


def _check_both_given(asked: Request) -> None:
    if (asked.threshold is None and asked.sensitivity is None) != (asked.positive is None):
        raise BicrclError("--positive goes together with --sensitivity, or with --threshold")


def threshold_for(model: Scorer, asked: Request, live: Manifest | None) -> Threshold | None:
    """`asked` has been `completed`. Findings have thresholds already, so they need no level."""
    several, old = model.multi_label, live.screening if live and not asked.no_threshold else None
    if live:
        check_same_kind(live.thresholds is not None, several)
    has_level, positive = (asked.threshold, asked.sensitivity) != (None, None), asked.positive
    if not (old or several):
        _check_both_given(asked)
    if not (old or has_level or positive is not None):
        return None
    if positive is None and live and old:
        names = successors(live, model)
        # Its images were unfamiliar, and so referred. Learning them must not clear them unasked.
        if new := [name for name in model.classes if name not in names.values()]:
            log.info("Referring the new %s too; --positive says otherwise", ", ".join(new))
        kept = [names[name] for name in old.positive]
        positive = [name for name in model.classes if name in (*kept, *new)]
    positive = positive_classes(
        model.classes if positive is None else positive, model.classes, several
    )
    pooling = Aggregate.parse(asked.aggregate, several)
    if several:
        screening = Screening(positive, asked.threshold)
    else:
        aggregate = str(pooling) if asked.aggregate or asked.group_by else None
        screening = Screening(positive, asked.threshold or 0, aggregate)
    return Threshold(screening, asked.sensitivity, asked.group_by)
