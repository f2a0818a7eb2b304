"""Time the real `bicrcl-review` over HTTP: the first case, the next one, and a lesson."""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import numpy as np

import bicrcl
from bicrcl.data.imageset import ImageSet
from bicrcl.errors import CheckFailed
from bicrcl.utils.progress import log
from bicrcl_bench.speed.samples import bench_folder
from bicrcl_bench.speed.timing import describe_cpu, timed
from bicrcl_export.api import export

PER_CLASS = 60  # images that the model learns, and at most as many reference images
LABELS = 30
COMMAND = [sys.executable, "-c", "from bicrcl_export.cli.review import app; app()", "bundle"]
COMMAND += ["incoming", "--run=run", "--reference=reference", "--work=work", "--port=0"]
TAB = "1"  # the number by which the page knows whose action Undo takes back
CHECKING = "3"  # the step of a lesson that scores the reference images


class Reviewer:
    """It asks for what a browser would, and knows each file's true label."""

    def __init__(self, client: httpx.Client, truth: dict[str, str]) -> None:
        self.client, self.truth, self.page = client, truth, ""

    def show(self, response: httpx.Response) -> bool:
        """Whether that is a case. If so, its picture is fetched too."""
        self.page = response.raise_for_status().text
        if picture := re.search(r'id="picture" src="([^"]+)"', self.page):
            self.client.get(response.url.join(picture[1])).raise_for_status()
        return bool(picture)

    def find(self, pattern: str) -> str:
        if not (found := re.search(pattern, self.page)):
            raise CheckFailed("the page has run out of cases; give more images")
        return found[1]

    def label(self) -> float:
        """Milliseconds until the next case has come."""
        form = {"case": self.find(r'name="case" value="([^"]+)"'), "new": "yes"}
        form["label"] = self.truth[self.find(r"<h1[^>]*>([^<]+)")]
        form["tab"] = TAB
        return 1000 * timed(lambda: self.show(self.client.post("decide", data=form)))[0]

    def undo(self) -> None:
        form = {"action": self.find(r'name="action" value="(\d+)'), "tab": TAB}
        self.show(self.client.post("undo", data=form))

    def status(self, key: str) -> str:
        return re.findall(f'data-{key}="([^"]*)"', self.client.get("status").text)[0]


def measure_page(
    train: ImageSet, test: ImageSet, held_back: str, count: int, settings: dict[str, Any]
) -> dict[str, Any]:
    """The model learns a few of `train`, but for one class. Up to `count` of the rest come in."""
    train = train.shuffled(np.random.RandomState(0))
    learnt = (train.ranks() < PER_CLASS) & (np.array(train.labels) != held_back)
    known = train.take(np.flatnonzero(learnt))
    incoming = train.take(np.flatnonzero(~learnt)[:count])
    reference = test.per_class(PER_CLASS)
    with bench_folder() as folder:
        bicrcl.train(([*map(str, known.samples)], known.labels), folder / "run", **settings)
        precision = export(folder / "run", folder / "bundle")["precision"]
        truth = _link(incoming, folder / "incoming")
        for label in reference.classes:
            _link(reference.of([label]), folder / "reference" / label)
        log.info("Starting the page with %d incoming images", len(incoming))
        start = time.perf_counter()
        with subprocess.Popen(COMMAND, stdout=subprocess.PIPE, text=True, cwd=folder) as process:
            try:
                assert process.stdout is not None
                if not (line := process.stdout.readline()):
                    raise CheckFailed("bicrcl-review did not start")
                report = {"start_seconds": time.perf_counter() - start}
                options: dict[str, Any] = {"follow_redirects": True, "trust_env": False}
                with httpx.Client(base_url=line.split()[-1], timeout=120, **options) as client:
                    report |= _timed(Reviewer(client, truth))
            finally:
                process.terminate()
    sizes = {"incoming": len(incoming), "reference": len(reference), "labels": LABELS}
    return {"hardware": describe_cpu(), "precision": precision} | sizes | report


def _timed(reviewer: Reviewer) -> dict[str, Any]:
    client = reviewer.client
    first = _until(lambda: reviewer.show(client.get("")), 0.1)
    start, busy = time.perf_counter(), [reviewer.label() for _ in range(LABELS)]
    for _ in range(LABELS):
        reviewer.undo()
    _until(lambda: reviewer.status("unread") == "0", 1)
    scored = first + time.perf_counter() - start
    reviewer.show(client.get(""))
    idle = [reviewer.label() for _ in range(LABELS)]

    start = time.perf_counter()
    client.post("teach").raise_for_status()
    _until(lambda: reviewer.status("step") in (CHECKING, "None"), 0.25)
    checking = _until(lambda: reviewer.status("step") == "None", 0.25)
    client.post("lessons/1/promote", data={"accept": "yes"})
    teaching = time.perf_counter() - start - checking
    return {
        "first_case_seconds": first,
        "next_while_scoring_ms": {"median": float(np.median(busy)), "slowest": max(busy)},
        "next_ms": {"median": float(np.median(idle)), "slowest": max(idle)},
        "all_scored_seconds": scored,
        "teach_seconds": teaching,
        "check_seconds": checking,
        "went_live": reviewer.status("live") == "2",
    }


def _until(done: Callable[[], bool], pause: float) -> float:
    start = time.perf_counter()
    while not done():
        time.sleep(pause)
    return time.perf_counter() - start


def _link(images: ImageSet, folder: Path) -> dict[str, str]:
    """Returns the label of each link's name."""
    folder.mkdir(parents=True)
    truth = {}
    for number, (sample, label) in enumerate(zip(images.samples, images.labels, strict=True)):
        file = Path(str(sample)).absolute()
        (link := folder / f"case{number}{file.suffix}").symlink_to(file)
        truth[link.name] = label
    return truth
