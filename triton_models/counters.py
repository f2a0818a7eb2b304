"""What a version has answered, as counters on Triton's metrics port."""

import os
import threading
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import rules  # this and the last two are copied beside this file
import triton_python_backend_utils as pb_utils
from drift import Profile
from sites import Seen, Sites

EDGES = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99]  # of confidence
NO_FINDING = "(none)"
SECONDS = 1
FAMILIES = {
    "labels_total": ("COUNTER", "Images, by the label or each finding that they were given"),
    "referrals_total": ("COUNTER", "Images that were referred"),
    "unfamiliar_total": ("COUNTER", "Images that were flagged unfamiliar"),
    "confidence": ("HISTOGRAM", "Images, by their highest probability"),
}


class Counters:
    """Each increment is a call to Triton's process, so a thread makes them and no request waits."""

    def __init__(self, settings: dict[str, Any], profile: Profile | None) -> None:
        self._families = {
            name: pb_utils.MetricFamily(
                name=f"bicrcl_{name}", description=text, kind=getattr(pb_utils.MetricFamily, kind)
            )
            for name, (kind, text) in FAMILIES.items()
        }
        version, self._thresholds = settings["version"], settings["thresholds"]
        labels = {"model": settings["name"], "version": str(version)}

        def counter(name: str, **more: str) -> Any:
            return self._families[name].Metric(labels=labels | more)

        self._counters = [counter("labels_total", label=name) for name in settings["classes"]]
        if self._thresholds:
            self._counters.append(counter("labels_total", label=NO_FINDING))
        self._counters += [counter("referrals_total"), counter("unfamiliar_total")]
        self._confidence = self._families["confidence"].Metric(labels=labels, buckets=EDGES)
        # bicrcl-serve keeps this file while it sends its probes, which would look like drift.
        root = os.environ.get("BICRCL_SERVE_ROOT")
        self._proving = Path(root, f"proving-{version}") if root else None
        self._waiting: deque[tuple[list[Seen], np.ndarray, int]] = deque()
        self._sites = Sites(labels, profile)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def note(self, seen: list[Seen], probabilities: np.ndarray, referrals: int) -> None:
        """An unreadable image is in neither of the first two, and counts only as a referral."""
        if not (self._proving and self._proving.exists()):
            self._waiting.append((seen, probabilities, referrals))

    def close(self) -> None:
        """Triton wants the metrics gone before their families."""
        self._closed.set()
        self._thread.join()
        self._sites.close()
        del self._confidence
        self._counters.clear()
        self._families.clear()

    def _run(self) -> None:
        """The histogram comes last, so an image that it counts is in every other metric too."""
        while not self._closed.wait(SECONDS):
            batches = [self._waiting.popleft() for _ in range(len(self._waiting))]
            images = [image for seen, *_ in batches for image in seen]
            # With a single pixel, our client only asks for the classes.
            self._sites.add([image for image in images if image.pixels != 1])
            if batches:
                _, parts, referrals = zip(*batches, strict=True)
                answered = rules.answered(probabilities := np.concatenate(parts), self._thresholds)
                amounts = [*answered.sum(0), *[sum(~answered.any(1))] * bool(self._thresholds)]
                amounts += [sum(referrals), sum(image.unfamiliar for image in images)]
                for counter, amount in zip(self._counters, amounts, strict=True):
                    if amount:
                        counter.increment(float(amount))
                for value in probabilities.max(1).tolist():
                    self._confidence.observe(value)
