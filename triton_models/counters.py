"""What a version has answered, as counters on Triton's metrics port."""

import os
import threading
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from drift import Profile  # these two are copied beside this file
from sites import Seen, Sites

EDGES = [0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99]  # of confidence
SECONDS = 1
FAMILIES = {
    "labels_total": ("COUNTER", "Images, by the label that they were given"),
    "referrals_total": ("COUNTER", "Images that were referred"),
    "unfamiliar_total": ("COUNTER", "Images that were flagged unfamiliar"),
    "confidence": ("HISTOGRAM", "Images, by the confidence of their label"),
}


class Counters:
    """Each increment is a call to Triton's process, so a thread makes them and no request waits."""

    def __init__(
        self, model: str, version: int, classes: list[str], profile: Profile | None
    ) -> None:
        self._families = {
            name: pb_utils.MetricFamily(
                name=f"bicrcl_{name}", description=text, kind=getattr(pb_utils.MetricFamily, kind)
            )
            for name, (kind, text) in FAMILIES.items()
        }
        labels = {"model": model, "version": str(version)}

        def counter(name: str, **more: str) -> Any:
            return self._families[name].Metric(labels=labels | more)

        self._classes = len(classes)
        self._counters = [counter("labels_total", label=name) for name in classes]
        self._counters += [counter("referrals_total"), counter("unfamiliar_total")]
        self._confidence = self._families["confidence"].Metric(labels=labels, buckets=EDGES)
        # bicrcl-serve keeps this file while it sends its probes, which would look like drift.
        root = os.environ.get("BICRCL_SERVE_ROOT")
        self._proving = Path(root, f"proving-{version}") if root else None
        self._waiting: deque[tuple[Any, ...]] = deque()
        self._sites = Sites(labels, profile)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def note(
        self, probabilities: np.ndarray, unfamiliar: np.ndarray, refer: np.ndarray, seen: list[Seen]
    ) -> None:
        """An unreadable image has no probabilities, and counts only as a referral."""
        if not (self._proving and self._proving.exists()):
            self._waiting.append((seen, probabilities, unfamiliar, refer))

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
            self._sites.add([image for seen, *_ in batches for image in seen])
            if batches:
                _, *columns = zip(*batches, strict=True)
                probabilities, unfamiliar, refer = map(np.concatenate, columns)
                labels, confidence = probabilities.argmax(1), probabilities.max(1)
                scored = confidence > 0  # which NaN is not
                by_label = np.bincount(labels[scored], minlength=self._classes)
                amounts = [*by_label, refer.sum(), unfamiliar.sum()]
                for counter, amount in zip(self._counters, amounts, strict=True):
                    if amount:
                        counter.increment(float(amount))
                for value in confidence[scored].tolist():
                    self._confidence.observe(value)
