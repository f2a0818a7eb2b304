"""The gate. Is an update safe? Two models on the same images, class by class."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bicrcl.data.targets import ABSENT, PRESENT
from bicrcl.decisions.drift import many_are_flagged
from bicrcl.errors import BicrclError
from bicrcl.evaluation.scoring import Evaluation, Scorer, are_of
from bicrcl.evaluation.screening import Outcomes, referral_outcomes
from bicrcl.history.lineage import contradictions, news, successors
from bicrcl.metrics.classification import auroc_errors, aurocs, share
from bicrcl.metrics.falls import Bar, Fall
from bicrcl.metrics.intervals import Groups, Z, numbered, paired_interval, variance_of, wilson
from bicrcl.utils.formatting import tally

MARGIN, AUROC_MARGIN = 5.0, 2.0  # points; an AUROC has 100
RELABEL = "correct those labels, and teach the lesson again to the model from before it"
SUSPECTS = "`bicrcl-eval RUN DATA --suspects FILE.csv` lists the doubtful ones first"


@dataclass
class Gate:
    """One comparison. The update is safe if `problems` stays empty."""

    old: Scorer
    new: Scorer
    margin: float = MARGIN
    allow_missing: bool = False
    new_recall: float | None = None
    learnt: Mapping[str, int] = field(default_factory=dict)  # each class's images, left out

    figure: ClassVar = "recall"  # of each class
    overall: ClassVar = "accuracy"

    def __post_init__(self) -> None:
        self.names = successors(self.old, self.new)
        self.known = [*dict.fromkeys(filter(None, self.names.values()))]
        self.problems, self.advice = list[str](), list[str]()
        self.falls: dict[str, Fall] = {}
        falls = self.old.falls  # a bundle reads them from its verdicts
        self.earlier = {**falls} | {
            f"{self.figure} of {now}": fall
            for name, now in self.names.items()
            if now and (fall := falls.get(f"{self.figure} of {name}"))
        }
        figures = len(self.known) + 1 + 2 * bool(self.old.screening)
        self.bar = Bar(self.margin, figures)

    def compare(self, before: Evaluation, after: Evaluation) -> dict[str, Any]:
        """What `bicrcl-eval --json` prints under `against`."""
        for each in (contradicted := contradictions(self.old.tasks, self.new.tasks)):
            self._refuse(str(each), RELABEL)
        if before.batch.errors:
            self._refuse(f"the old model cannot read {len(before.batch.errors)} of the images")
        if after.batch.errors:
            self._refuse(
                f"{len(after.batch.errors)} of the images cannot be read", "mend or remove those"
            )
        found: dict[str, Any] = {
            "margin": self.margin,
            "figures": {"per_class": self.figure, "overall": self.overall},
            "contradicted": [*map(asdict, contradicted)],
            "new_classes": [name for name in after.classes if name not in self.known],
            "retired_classes": [name for name, now in self.names.items() if now is None],
            **self._classes(before, after),
        }
        compared = {name: row for name, row in found["per_class"].items() if row["images"]}
        if not compared and not self.learnt:
            self._refuse("no image is of a class that the old model knows, so nothing was compared")
        found["power"] = self._power(compared)
        if referrals := self._referrals(before, after):
            found["refer"] = referrals
        found["falls"] = {name: asdict(f) for name, f in self.falls.items() if f.points > 0}
        found["adding_up"] = [x for x in found["falls"] if self.falls[x].since != self.old.number]
        if self.problems and str(place := self.new.location).endswith(f"@{self.new.number}"):
            self.advice.append(
                f"to accept it as it is, run `bicrcl-release {place} promote --force`"
            )
        verdict = {"passed": not self.problems, "problems": self.problems}
        return verdict | {"advice": [*dict.fromkeys(self.advice)]} | found

    def _refuse(self, problem: str, *advice: str) -> None:
        self.problems.append(problem)
        self.advice += advice

    def _classes(self, before: Evaluation, after: Evaluation) -> dict[str, Any]:
        was = dict(zip(before.cases.samples, map(self.names.get, before.predicted), strict=True))
        outcomes: dict[str, Outcomes] = {name: [] for name in [*self.known, *after.classes]}
        now_wrong, cases = [], after.cases
        for case, label, now in zip(cases.samples, cases.labels, after.predicted, strict=True):
            if label in outcomes and (case in was or label not in self.known):
                outcomes[label].append(right := (was.get(case) == label, now == label))
                if right == (True, False):
                    now_wrong.append({"path": str(case), "label": label, "predicted": now})
        rows = {name: self._old_class(name, outcomes[name], now_wrong) for name in self.known}
        for name in after.classes:
            if name not in self.known:
                self._new_class(name, [now for _, now in outcomes[name]])
        return {"per_class": rows, "overall": self._overall(outcomes), "right_to_wrong": now_wrong}

    def _judge(self, figure: str, outcomes: Outcomes, bar: Bar) -> dict[str, Any]:
        row, cases = recall_change(outcomes), len(outcomes)
        fall = Fall.of(row["right_to_wrong"], row["wrong_to_right"], cases, self.old.number)
        harm = self._is_harm(figure, row, fall, bar)
        return row | {"harm": harm, "least_harm": bar.least_harm(cases, fall.gained)}

    def _is_harm(self, figure: str, row: dict[str, Any], fall: Fall, bar: Bar) -> bool:
        """A figure fails by this update's fall, or by the sum of several."""
        cases = row["images"]
        self.falls[figure] = whole = fall.after(self.earlier.get(figure))
        if harm := bar.is_harm(fall, cases):
            ends = f"from {row['before']:.2f} to {row['after']:.2f}"
            self._refuse(f"the {figure} fell {ends}, which is beyond chance and the margin")
        elif harm := bool(cases) and bar.is_harm(whole, cases):
            self._refuse(
                f"the {figure} has fallen by {whole.points:.1f} points since version "
                f"{whole.since}, in steps that together are beyond chance and the margin"
            )
        return harm

    def _is_lost(self, name: str) -> bool:
        if lost := name not in self.new.classes:
            self._refuse(
                f"the new model does not know {name}",
                "learn on from the old model's run with --from, and --retire a class that is to go",
            )
        return lost

    def _old_class(self, name: str, outcomes: Outcomes, now_wrong: list[Any]) -> dict[str, Any]:
        if self._is_lost(name):
            return recall_change(outcomes) | {"harm": True, "least_harm": None}
        if not outcomes:
            self._untested(name, f"{name} has no test image")
        row = self._judge(f"recall of {name}", outcomes, self.bar)
        if row["harm"]:
            rivals = Counter(case["predicted"] for case in now_wrong if case["label"] == name)
            if rivals:
                lost = f"{rivals.total()} of its {len(outcomes)} images"
                self.advice.append(f"{name} has lost {lost}, to {tally(rivals)}")
            self.advice.append(self._remedy(name, [*rivals]))
        return row

    def _new_class(self, name: str, right: list[bool]) -> None:
        recall = share(sum(right), len(right))
        if self.new_recall is None:
            return
        if recall is None:
            self._untested(name, f"the new class {name} has no test image")
        elif recall < self.new_recall - 1e-9:
            self._refuse(
                f"the new class {name} has a recall of {recall:.2f}, not {self.new_recall:g}",
                f"learn more images of {name}, or lower --new-recall",
            )

    def _untested(self, name: str, problem: str) -> None:
        if self.learnt.get(name):
            self._refuse(
                f"all {self.learnt[name]} images of {name} have been learnt, so they cannot judge",
                "judge on images that were never learnt, or take these out again with --forget",
            )
        elif not self.allow_missing:
            self._refuse(
                problem, f"add images of {name} to the reference set, or pass --allow-missing"
            )

    def _overall(self, by_class: dict[str, Outcomes]) -> dict[str, Any]:
        """Small falls in many classes add up. What a new class gains counts against them."""
        alone, outcomes = not self.problems, [each for some in by_class.values() for each in some]
        row = self._judge(self.overall, outcomes, Bar(self.margin / 2, self.bar.figures))
        if row["harm"] and alone:
            if untested := [x for x in by_class if x not in self.known and not by_class[x]]:
                names = ", ".join(untested)
                self.advice.append(f"add test images of {names}, whose gain is not counted without")
            self.advice.append(self._remedy("the old classes", self.new.classes))
        return row

    def _remedy(self, what: str, rivals: list[str]) -> str:
        """By what the new model has done since the old one, as far as their histories tell."""
        more = f"learn more images of {what}"
        if not (self.old.tasks and self.new.tasks):
            return more
        learnt, forgot = news(self.old.tasks, self.new.tasks)
        if suspect := {name: learnt[name] for name in rivals if name in learnt}:
            return (
                f"check the labels of the images just learnt as {tally(suspect)}: {SUSPECTS}. "
                f"If they are right, {more} beside them"
            )
        if forgot:
            return f"{more}, to make up for the {forgot} images that were forgotten"
        if not learnt and self.new.number is not None:
            return f"no image was learnt or forgotten, so try an export in fp32, or {more}"
        return more

    def _power(self, rows: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
        """The fall that the images could have shown in any class, and what would show half."""
        leasts = [row["least_harm"] for row in rows.values()]
        if not leasts or None in leasts:
            return None
        found: dict[str, Any] = {"points": max(leasts), "smaller": None, "more_images": {}}
        if (smaller := max(math.floor(max(leasts) / 2), math.floor(self.margin) + 1)) < max(leasts):
            for name, row in rows.items():
                if row["least_harm"] > smaller:
                    found["more_images"][name] = max(self._needed(row, smaller) - row["images"], 1)
            found["smaller"] = smaller
        return found

    def _needed(self, row: dict[str, Any], points: float) -> int:
        return self.bar.cases_to_show(points, row["wrong_to_right"] / row["images"])

    def _referrals(self, before: Evaluation, after: Evaluation) -> dict[str, Any]:
        """What each model refers by its own threshold. A run need have none."""
        old, new = before.batch.screening, after.batch.screening
        again = "export it again, with --positive, --sensitivity and --check to set its threshold"
        if old is None or new is None:
            if old and self.new.number is not None:
                self._refuse("the old model refers on a threshold, and the new one has none", again)
            return {}
        positive = [*filter(None, map(self.names.get, old.positive))]
        aim, rows = self.new.wanted_sensitivity, {}
        shown = referral_outcomes(before, after, positive, self.known)
        # Whether a healthy case is referred also turns on two thresholds that each version
        # estimates anew from a few images. Their luck is no harm, so it is allowed for.
        flags = after.scores.unfamiliar[are_of(after.cases, self.known)]
        if not many_are_flagged(flags.sum(), len(flags)):
            before, after = before.unflagged(), after.unflagged()
        lenient = referral_outcomes(before, after, positive, self.known, aim)
        judged = shown | {"specificity": lenient["specificity"]}
        for figure, outcomes in judged.items():
            row = self._judge(f"{figure} of `refer`", outcomes, self.bar)
            rows[figure] = row | recall_change(shown[figure])
            if row["harm"]:
                self.advice.append(self._remedy("every class", after.classes) if aim else again)
        return rows


@dataclass
class FindingsGate(Gate):
    """It judges how each finding is ranked, since every lesson moves the thresholds."""

    margin: float = AUROC_MARGIN

    figure: ClassVar = "AUROC"
    overall: ClassVar = "mean AUROC"

    def _classes(self, before: Evaluation, after: Evaluation) -> dict[str, Any]:
        places = {case: row for row, case in enumerate(before.cases.samples)}
        shared = [row for row, case in enumerate(after.cases.samples) if case in places]
        cases, new = after.cases.take(shared), after.scores.probabilities[shared]
        old = before.scores.probabilities[[places[case] for case in cases.samples]]
        groups, rows, changes = numbered(cases.groups), {}, []
        for name in self.known:
            truth = np.array([label.value(name) for label in cases.findings])
            lost = self._is_lost(name)
            rows[name] = recall_change([]) | {"harm": lost, "least_harm": None}
            if not lost and {PRESENT, ABSENT} <= {*truth}:
                was = old[:, [self.names[x] == name for x in before.classes]].max(1)
                changes.append(AurocChange.of(was, new[:, after.classes.index(name)], truth))
                rows[name] = self._rank(f"AUROC of {name}", changes[-1], groups, self.bar)
                if rows[name]["harm"]:
                    self.advice.append(self._remedy(name, after.classes))
            elif not lost:
                self._untested(name, f"{name} needs test images with it and without it")
        for at, name in enumerate(after.classes):
            if name not in self.known:
                has = after.cases.targets([name])[:, 0] == PRESENT
                self._new_class(name, after.scores.answered[has, at].tolist())
        overall = recall_change([]) | {"harm": False, "least_harm": None}
        if changes:
            alone, bar = not self.problems, Bar(self.margin / 2, self.bar.figures)
            mean = AurocChange(*(np.mean(part, 0) for part in zip(*changes, strict=True)))
            overall = self._rank(self.overall, mean._replace(cases=len(cases)), groups, bar)
            if overall["harm"] and alone:
                self.advice.append(self._remedy("the old findings", after.classes))
        return {"per_class": rows, "overall": overall}

    def _rank(self, figure: str, change: "AurocChange", groups: Groups, bar: Bar) -> dict[str, Any]:
        points, variance = change.before - change.after, variance_of(change.errors, groups)
        row: dict[str, Any] = {"images": int(change.cases), "change": -points}
        row |= {"before": change.before, "after": change.after}
        row["change_interval"] = [-points + z * math.sqrt(variance) for z in (-Z, Z)]
        # As in McNemar's test, chance is reckoned as if the true change were none. Otherwise two
        # positives that happen to fall alike would look like certainty.
        fall = Fall(0, 0, points, self.old.number, variance + points**2 / change.cases)
        room = 1 - bar.z**2 / change.cases  # with none, only a fall of over 50 points counts
        least = min(bar.z * math.sqrt(variance / room), 50) if room > 0 else 50
        harm = self._is_harm(figure, row, fall, bar)
        return row | {"harm": harm, "least_harm": max(bar.margin, least)}

    def _needed(self, row: dict[str, Any], points: float) -> int:
        return math.ceil(row["images"] * (row["least_harm"] / points) ** 2)


class AurocChange(NamedTuple):
    """In points."""

    before: float
    after: float
    errors: np.ndarray  # each case's part in the error of the change
    cases: int  # those with the finding, or those without if they are fewer

    @classmethod
    def of(cls, old: np.ndarray, new: np.ndarray, truth: np.ndarray) -> "AurocChange":
        before, after = (100 * (x or 0) for x in aurocs(np.c_[old, new], np.c_[truth, truth]))
        errors = 100 * (auroc_errors(new, truth) - auroc_errors(old, truth))
        return cls(before, after, errors, min((truth == PRESENT).sum(), (truth == ABSENT).sum()))


def check_same_kind(old: bool, new: bool) -> None:
    """Each is whether that model is `multi_label`."""
    if old != new:
        several, single = ("old", "new") if old else ("new", "old")
        raise BicrclError(
            f"the {several} model answers several findings an image and the {single} one a single "
            "label, so they cannot be compared. Score each by itself, and give each its own bundle"
        )


def gate_for(old: Scorer, new: Scorer, **options: Any) -> Gate:
    check_same_kind(old.multi_label, new.multi_label)
    return (FindingsGate if new.multi_label else Gate)(old, new, **options)


def recall_change(outcomes: Outcomes) -> dict[str, Any]:
    counts, total = Counter(outcomes), len(outcomes)
    kept, lost, gained = counts[True, True], counts[True, False], counts[False, True]
    row: dict[str, Any] = {"images": total, "right_to_wrong": lost, "wrong_to_right": gained}
    for key, hits in (("before", kept + lost), ("after", kept + gained), ("change", gained - lost)):
        row[key], row[f"{key}_interval"] = share(hits, total), None
        if total:
            ends = paired_interval(gained, lost, total) if key == "change" else wilson(hits, total)
            row[f"{key}_interval"] = np.multiply(100.0, ends).tolist()
    return row


def in_words(found: dict[str, Any], unit: str) -> list[str]:
    """What a comparison could have shown, what has been lost over time, and whether it passed."""
    lines, whole = [], found["overall"]["least_harm"]
    if power := found["power"]:
        lines.append(
            f"These {unit} could have shown a fall of {power['points']:.0f} points in any class"
            + (f", and of {whole:.1f} in the {found['figures']['overall']}." if whole else ".")
        )
        if found["figures"]["per_class"] == FindingsGate.figure:
            lines[-1] += " That holds for models as alike as these two."
        if more := power["more_images"]:
            lines.append(
                f"To show one of {power['smaller']} points in any class takes about "
                f"{sum(more.values())} more: {tally(more)}."
            )
    for figure in found["adding_up"]:
        fall = found["falls"][figure]
        lost = f"{fall['points']:.1f} points in all"
        lines.append(f"The {figure} has lost {lost} in the updates since version {fall['since']}.")
    if found["passed"]:
        margin = f"the margin of {found['margin']:g} points"
        lines.append(f"Passed: no tested class fell beyond both chance and {margin}.")
    return lines
