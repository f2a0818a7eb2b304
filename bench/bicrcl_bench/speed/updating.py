"""Time a few of many updates, each by the command, as a scheduled job would run it.

The others are made first, in one process. A bundle with its runs is kept from before each timed
one, so that the timing can wait for a quiet machine, and can be repeated.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import bicrcl
import bicrcl_export
from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.history.records import total_images
from bicrcl.runtime.versions import Version
from bicrcl.utils.hardware import cpu_name, reuse_freed_memory
from bicrcl.utils.storage import atomic_folder, read_json, writable_folder, write_json
from bicrcl_bench.speed.options import UpdatingOptions
from bicrcl_bench.speed.samples import bench_folder

SHOWN = (1, 50, 100, 300)  # and the last


def measure_updates(data: Path, asked: UpdatingOptions) -> dict[str, Any]:
    """Each goes live whatever the gate says, so that the run grows as planned."""
    if asked.prepare and not asked.folder:
        raise BicrclError("--prepare needs --folder, to keep the work in")
    if (asked.between or 0) > asked.lesson:
        raise BicrclError("--between must not be more than --lesson")
    images = read_dataset(data).part("train").shuffled(np.random.RandomState(0))
    needed = asked.reference + asked.learnt + asked.lesson * asked.updates
    if len(images) < needed or not all(sample.is_file for sample in images.samples):
        raise BicrclError(f"{data}: this takes {needed:,} training images, each in a file")
    plan = vars(asked) | {"data": str(data.resolve())}
    plan = {key: plan[key] for key in plan.keys() - {"updates", "folder", "prepare"}}
    shown = sorted({*(number for number in SHOWN if number < asked.updates), asked.updates})
    with nullcontext(asked.folder) if asked.folder else bench_folder() as given:
        folder = given / "updates"
        if not (file := folder / "plan.json").exists():
            write_json(writable_folder(folder) / file.name, plan)
        if read_json(file) != plan:
            raise BicrclError(f"{given}: was begun with other data or flags; see {file}")
        series = Series(folder, images, asked)
        # Apart from this process, whose peak of memory the timed commands would inherit.
        with ProcessPoolExecutor(1, get_context("spawn"), reuse_freed_memory) as worker:
            worker.submit(series.prepare, shown).result()
        rows = [] if asked.prepare else [*map(series.timed, shown)]
    return {"hardware": cpu_name(), "results": rows}


class Series:
    """A site is a folder with a first `run`, its `bundle`, and the `work` of its updates."""

    def __init__(self, folder: Path, images: ImageSet, asked: UpdatingOptions) -> None:
        self.folder, self.asked = folder, asked
        self.reference = images.take(range(asked.reference))
        self.first = images.take(range(asked.reference, asked.reference + asked.learnt))
        self.later = images.take(range(asked.reference + asked.learnt, len(images)))

    def prepare(self, shown: list[int]) -> None:
        """The update before a shown one learns whatever images `between` has left out."""
        asked, site = self.asked, self.folder / "site"
        if not site.exists():
            with atomic_folder(site) as draft:
                table = _table(self.first, self.folder / "lesson.csv")
                bicrcl.train(table, draft / "run", preset=asked.preset, backbone=asked.backbone)
                bicrcl_export.export(draft / "run", draft / "bundle")
        size = asked.between or asked.lesson
        start = size * _updates(site)
        for number in (n for n in shown if not self._before(n).exists()):
            if _updates(site) > max(number - 2, 0):
                raise BicrclError(f"{self.folder}: is past update {number}; name a new folder")
            while _updates(site) < number - 2:
                self._update(site, range(start, start := start + size), self.reference.per_class(1))
            with atomic_folder(self._before(number)) as draft:
                _copy(site, draft)
                if number > 1:
                    self._update(draft, range(start, (number - 1) * asked.lesson), self.reference)

    def timed(self, number: int) -> dict[str, Any]:
        shutil.rmtree(site := self.folder / "timed", ignore_errors=True)
        _copy(self._before(number), site)
        rows = range((number - 1) * self.asked.lesson, number * self.asked.lesson)
        lesson, places = self._call(site, rows, self.reference)
        flags = [f"--{name}={path}" for name, path in places.items()]
        bundle = site / "bundle"
        cost, _ = _command("bicrcl_export.cli.update", bundle, lesson, *flags, "--force", "--json")
        listing, text = _command("bicrcl_export.cli.release", bundle, "list", "--json")
        live = next(row for row in json.loads(text) if row["state"] == "live")
        cost |= {"disk_bytes": _disk(site / "work", bundle), "list_seconds": listing["seconds"]}
        cost["live_bytes"] = _disk(Path(live["run"])) + live["bytes"]
        images = total_images(Version.find(bundle).manifest.tasks)
        return {"update": _updates(site), "images": images} | cost

    def _before(self, number: int) -> Path:
        return self.folder / f"before-{number}"

    def _update(self, site: Path, rows: range, reference: ImageSet) -> None:
        lesson, places = self._call(site, rows, reference)
        bicrcl_export.update(site / "bundle", lesson, **places, force=True)

    def _call(self, site: Path, rows: range, reference: ImageSet) -> tuple[Path, dict[str, Any]]:
        table = _table(reference, self.folder / "reference.csv")
        places = {"run": site / "run", "work": site / "work", "reference": table}
        return _table(self.later.take(rows), self.folder / "lesson.csv"), places


def _updates(site: Path) -> int:
    return len(Version.find(site / "bundle").manifest.tasks) - 1


def _copy(site: Path, target: Path) -> None:
    """An update replaces files and never writes into one, so links will do."""
    shutil.copytree(site, target, copy_function=os.link, dirs_exist_ok=True)


def _table(images: ImageSet, file: Path) -> Path:
    paths = (Path(str(sample)).absolute() for sample in images.samples)
    with file.open("w", newline="", encoding="utf-8") as text:
        csv.writer(text).writerows([("path", "label"), *zip(paths, images.labels, strict=True)])
    return file


def _command(module: str, *words: object) -> tuple[dict[str, Any], str]:
    """What it cost, and what it printed last."""
    line = [sys.executable, "-c", f"from {module} import app; app()", *map(str, words)]
    start = time.perf_counter()
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        printed = process.stdout.read().decode(errors="replace").strip()
        _, status, used = os.wait4(process.pid, 0)
    if status:
        raise CheckFailed(f"{module} failed:\n{printed}")
    cost = {"seconds": time.perf_counter() - start, "cpu_seconds": used.ru_utime + used.ru_stime}
    unit = 1 if sys.platform == "darwin" else 1024
    return cost | {"peak_memory_bytes": unit * used.ru_maxrss}, printed.rpartition("\n")[2]


def _disk(*folders: Path) -> int:
    """A file with several names counts once."""
    files = (path.stat() for folder in folders for path in folder.rglob("*") if path.is_file())
    return sum({file.st_ino: file.st_size for file in files}.values())
