"""Triton step: scores → the label (Eq. 12) and its flags, with this version's class names."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import rules  # bicrcl/decisions/rules.py, copied beside this file
import triton_python_backend_utils as pb_utils
from counters import Counters  # these three too
from drift import Profile
from sites import Seen, site_of

VARYING = ("confidence", "probabilities", "disagreement", "unfamiliarity", "error")


def _strings(texts: Any) -> np.ndarray:
    return np.array([text.encode(errors="replace") for text in texts], object)


def _seen(
    sites: list[str], batch: dict[str, np.ndarray], outputs: dict[str, np.ndarray]
) -> list[Seen]:
    """Not the unreadable ones, nor the single pixel with which our client asks for the classes."""
    pixels = batch["size"].prod(1).tolist()
    images = map(Seen, sites, batch["features"][:, 0], outputs["unfamiliar"][:, 0], pixels)
    scored = (outputs["confidence"][:, 0] > 0).tolist()  # which NaN is not
    return [image for image, ok in zip(images, scored, strict=True) if ok and image.pixels != 1]


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        settings = json.loads(Path(__file__).with_name("settings.json").read_text())
        self.classes, self.version = _strings(settings["classes"]), settings["version"]
        self.declared = [output["name"] for output in json.loads(args["model_config"])["output"]]
        self.made: dict[tuple[str, object], Any] = {}
        self.screening = screening = settings["screening"]
        if screening:
            self.positive = rules.positive_mask(settings["classes"], screening["positive"])
            self.reasons, self.stated = _strings(rules.REASONS), json.dumps(screening).encode()
        stored = Path(__file__).parents[1] / "1" / "profile.npz"  # a mended step is in folder 2
        profile = Profile(**np.load(stored)) if stored.exists() else None
        self.counters = Counters(settings["name"], self.version, settings["classes"], profile)

    def finalize(self) -> None:
        self.counters.close()

    def execute(self, requests: list[Any]) -> list[Any]:
        """Label the dynamic batch as one, then give each request its own rows."""
        parts = [self._inputs(request) for request in requests]
        batch = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        outputs = self._outputs(batch)
        if self.screening:
            outputs |= self._referrals(outputs, batch["cause"])
        finite = np.isfinite(batch["probabilities"]).all(1).tolist()
        named = zip(map(site_of, requests), parts, strict=True)
        sites = [site for site, part in named for _ in part["logits"]]
        seen = _seen(sites, batch, outputs)
        self.counters.note(outputs["probabilities"], outputs["unfamiliar"], outputs["refer"], seen)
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
        decisions = rules.decide(batch["probabilities"], unfamiliarity[:, 0])
        return {
            "probabilities": batch["probabilities"],
            "disagreement": batch["disagreement"],
            "unfamiliarity": unfamiliarity,
            "label": self.classes[decisions.label][:, None],
            "confidence": decisions.confidence[:, None],
            "classes": self.classes[None].repeat(count, 0),
            "version": np.full((count, 1), self.version, np.int32),
            "radical_ran": batch.get("radical_ran", np.full((count, 1), logits.shape[1] > 1)),
            "unfamiliar": decisions.unfamiliar[:, None],
            "learners_differ": rules.learners_differ(logits)[:, None],
            "refer": np.zeros((count, 1), bool),
        }

    def _referrals(
        self, outputs: dict[str, np.ndarray], cause: np.ndarray
    ) -> dict[str, np.ndarray]:
        """A blank image stood in for each unreadable one, and its scores are wiped here."""
        read, risks = cause == b"", rules.risk(outputs["probabilities"], self.positive)[:, None]
        reason = rules.referral(risks, outputs["unfamiliar"], self.screening["threshold"])
        reason = np.where(read, reason, rules.UNREADABLE)
        return {
            **{
                name: outputs[name] * read for name in ("probabilities", "confidence", "unfamiliar")
            },
            "label": np.where(read, outputs["label"], b""),
            "refer": reason != rules.CLEARED,
            "refer_reason": self.reasons[reason],
            "error": cause,
            "screening": np.full(cause.shape, self.stated, object),
        }
