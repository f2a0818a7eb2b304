"""The drift of each site's latest images, as gauges on Triton's metrics port."""

import json
import time
from collections import defaultdict, deque
from typing import Any, NamedTuple

import numpy as np
import triton_python_backend_utils as pb_utils
from drift import Profile, Sums  # bicrcl/decisions/drift.py, copied beside this file

MOST_SITES, LONGEST_NAME = 32, 64
UNNAMED, OTHERS = "", "(others)"
BLOCK, BLOCKS = 16, 8  # a window drops its oldest images a block at a time
SILENT_SECONDS = 24 * 3600  # after which a site gives up its gauges, and its place
GAUGES = {
    "images": "How many of the site's latest images the other gauges describe",
    "shift": "How far they differ from the training images in a way that they share",
    "shift_limit": "The shift above which they raise the alarm",
    "unfamiliar_ratio": "The share of them that were flagged unfamiliar",
    "shift_alarm": "1 while their shift is above its limit",
    "unfamiliar_alarm": "1 while too many of them are unfamiliar",
    "pixels": "Their median width times height, as they were sent",
}


class Seen(NamedTuple):
    """An image that was answered."""

    site: str
    features: np.ndarray
    unfamiliar: bool
    pixels: int  # 0 if the client decoded it


def site_of(request: Any) -> str:
    """Its parameter `site`. No name may fail a request, or the others in its batch."""
    try:
        name = str(json.loads(request.parameters() or "{}").get("site", UNNAMED))
    except ValueError:  # not UTF-8
        return OTHERS
    return "".join(c if c.isprintable() else "?" for c in name[:LONGEST_NAME])


class Window:
    """One site's latest images."""

    def __init__(self, profile: Profile | None) -> None:
        self._profile, self.heard = profile, time.monotonic()
        self._blocks = deque([Sums()], BLOCKS)
        self._pixels: deque[int] = deque(maxlen=BLOCK * BLOCKS)

    def add(self, images: list[Seen]) -> None:
        self.heard, images = time.monotonic(), images[-BLOCK * BLOCKS :]
        self._pixels.extend(image.pixels for image in images if image.pixels)
        while images:
            if self._blocks[-1].images == BLOCK:
                self._blocks.append(Sums())
            room = BLOCK - self._blocks[-1].images
            _, features, flags, _ = zip(*images[:room], strict=True)
            self._blocks[-1] += Sums.for_alarms(np.array(features), np.array(flags), self._profile)
            images = images[room:]

    def figures(self) -> dict[str, float]:
        """Those of `GAUGES` that are known. `images` is last, so that it never runs ahead."""
        sums = sum(self._blocks, Sums())
        figures = {"unfamiliar_ratio": sums.unfamiliar / sums.images}
        alarms = sums.alarms(self._profile)
        figures |= {f"{kind}_alarm": kind in alarms for kind in ("shift", "unfamiliar")}
        if measured := sums.shift(self._profile):
            figures["shift"], figures["shift_limit"] = measured
        if self._pixels:
            figures["pixels"] = float(np.median(self._pixels))
        return figures | {"images": sums.images}


class Sites:
    def __init__(self, labels: dict[str, str], profile: Profile | None) -> None:
        self._labels, self._profile = labels, profile
        self._windows: dict[str, Window] = {}
        self._gauges: dict[str, dict[str, Any]] = defaultdict(dict)  # by site, then by name
        self._families = {
            name: pb_utils.MetricFamily(
                name=f"bicrcl_site_{name}", description=text, kind=pb_utils.MetricFamily.GAUGE
            )
            for name, text in GAUGES.items()
        }

    def add(self, images: list[Seen]) -> None:
        for site, window in list(self._windows.items()):
            if time.monotonic() - window.heard > SILENT_SECONDS:
                del self._windows[site], self._gauges[site]
        by_site = defaultdict(list)
        for image in images:
            by_site[self._place(image.site)].append(image)
        for site, own in by_site.items():
            self._windows[site].add(own)
            gauges, labels = self._gauges[site], self._labels | {"site": site}
            for name, value in self._windows[site].figures().items():
                if name not in gauges:
                    gauges[name] = self._families[name].Metric(labels=labels)
                gauges[name].set(float(value))

    def close(self) -> None:
        """Triton wants the metrics gone before their families."""
        self._gauges.clear()
        self._families.clear()

    def _place(self, site: str) -> str:
        """Clients choose the names, and each costs memory here and in Prometheus."""
        named = self._windows.keys() - {UNNAMED, OTHERS}
        if site != UNNAMED and site not in named and len(named) >= MOST_SITES:
            site = OTHERS
        if site not in self._windows:
            self._windows[site] = Window(self._profile)
        return site
