"""Triton step: scores → the label (Eq. 12) or the findings, and the flags."""

import json
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import rules  # bicrcl/decisions/rules.py, copied beside this file
import triton_python_backend_utils as pb_utils
from counters import Counters  # these three too
from drift import Profile
from sites import Seen, site_of

VARYING = ("confidence", "findings", "probabilities", "disagreement", "unfamiliarity", "error")
WIPED = ("label", "confidence", "findings", "probabilities", "unfamiliar")  # text times 0 is empty


def _strings(texts: Any) -> np.ndarray:
    return np.array([text.encode(errors="replace") for text in texts], object)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        settings = json.loads(Path(__file__).with_name("settings.json").read_text())
        self.classes, self.version = _strings(settings["classes"]), settings["version"]
        self.thresholds = settings["thresholds"] and np.array(settings["thresholds"], np.float64)
        self.declared = [output["name"] for output in json.loads(args["model_config"])["output"]]
        self.made: dict[tuple[str, object], Any] = {}
        self.screening = screening = settings["screening"]
        if screening:
            self.positive = rules.positive_mask(settings["classes"], screening["positive"])
            self.reasons, self.stated = _strings(rules.REASONS), json.dumps(screening).encode()
        stored = Path(__file__).parents[1] / "1" / "profile.npz"  # a mended step is in folder 2
        profile = Profile(**np.load(stored)) if stored.exists() else None
        self.counters = Counters(settings, profile)

    def finalize(self) -> None:
        self.counters.close()

    def execute(self, requests: list[Any]) -> list[Any]:
        """Label the dynamic batch as one, then give each request its own rows."""
        parts = [self._inputs(request) for request in requests]
        batch = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        outputs = self._outputs(batch)
        scored = finite = np.isfinite(batch["probabilities"]).all(1)
        if self.screening:
            outputs |= self._referrals(outputs, batch["cause"])
            scored = finite & (batch["cause"][:, 0] == b"")
        named = zip(map(site_of, requests), parts, strict=True)
        sites = [site for site, part in named for _ in part["logits"]]
        flags, pixels = outputs["unfamiliar"][:, 0], batch["size"].prod(1).tolist()
        seen = [*compress(map(Seen, sites, batch["features"][:, 0], flags, pixels), scored)]
        self.counters.note(seen, batch["probabilities"][scored], int(outputs["refer"].sum()))
        responses, end = [], 0
        for part in parts:
            rows = slice(end, end := end + len(part["logits"]))
            if all(finite[rows]):
                tensors = [self._tensor(name, outputs[name][rows]) for name in self.declared]
                responses.append(pb_utils.InferenceResponse(tensors))
            else:
                error = pb_utils.TritonError("the model gave NaN")
                responses.append(pb_utils.InferenceResponse(error=error))
        return responses

    def _inputs(self, request: Any) -> dict[str, np.ndarray]:
        inputs = {t.name().removeprefix("raw_"): t.as_numpy() for t in request.inputs()}
        # A client that sends pixels has read its images itself.
        inputs.setdefault("size", np.zeros((len(inputs["logits"]), 2), np.int32))
        if self.screening:
            inputs.setdefault("cause", np.full((len(inputs["logits"]), 1), b"", object))
        return inputs

    def _tensor(self, name: str, values: np.ndarray) -> Any:
        """Making one is most of this step's work, and for a single image they hardly vary."""
        if len(values) > 1 or name in VARYING:
            return pb_utils.Tensor(name, values)
        if (key := (name, values.item(0))) not in self.made:
            self.made[key] = pb_utils.Tensor(name, values)
        return self.made[key]

    def _outputs(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        logits, count = batch["logits"], len(batch["logits"])
        unfamiliarity = batch.get("unfamiliarity", np.zeros((count, 1), np.float32))
        if multi_label := self.thresholds is not None:
            findings = rules.found(batch["probabilities"], self.thresholds)
            verdict = {"findings": findings, "thresholds": self.thresholds[None].repeat(count, 0)}
        else:
            label, confidence, _ = rules.decide(batch["probabilities"], unfamiliarity[:, 0])
            verdict = {"label": self.classes[label][:, None], "confidence": confidence[:, None]}
        return verdict | {
            "probabilities": batch["probabilities"],
            "disagreement": batch["disagreement"],
            "unfamiliarity": unfamiliarity,
            "finding_names" if multi_label else "classes": self.classes[None].repeat(count, 0),
            "version": np.full((count, 1), self.version, np.int32),
            "radical_ran": batch.get("radical_ran", np.full((count, 1), logits.shape[1] > 1)),
            "unfamiliar": rules.is_unfamiliar(unfamiliarity),
            "learners_differ": rules.learners_differ(logits, multi_label)[:, None],
            "refer": np.zeros((count, 1), bool),
        }

    def _referrals(
        self, outputs: dict[str, np.ndarray], cause: np.ndarray
    ) -> dict[str, np.ndarray]:
        """A blank image stood in for each unreadable one, and its scores are wiped here."""
        read = cause == b""
        risks = rules.risk(outputs["probabilities"], self.positive, self.thresholds)[:, None]
        reason = rules.referral(risks, outputs["unfamiliar"], self.screening["threshold"])
        reason = np.where(read, reason, rules.UNREADABLE)
        return {
            **{name: outputs[name] * read for name in WIPED if name in outputs},
            "refer": reason != rules.CLEARED,
            "refer_reason": self.reasons[reason],
            "error": cause,
            "screening": np.full(cause.shape, self.stated, object),
        }
