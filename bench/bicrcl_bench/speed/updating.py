"""Update a bundle again and again, each time by the command, as a scheduled job would."""

import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.utils.hardware import cpu_name
from bicrcl.utils.progress import log
from bicrcl_bench.speed.options import UpdatingOptions
from bicrcl_bench.speed.samples import bench_folder

SHOWN = (1, 50, 100, 300)  # and the last


def measure_updates(data: Path, asked: UpdatingOptions) -> dict[str, Any]:
    """Each goes live whatever the gate says, so that the run grows as planned."""
    images = read_dataset(data).part("train").shuffled(np.random.RandomState(0))
    ends = np.cumsum([asked.reference, asked.learnt, *[asked.lesson] * asked.updates])
    if len(images) < ends[-1] or not all(sample.is_file for sample in images.samples):
        raise BicrclError(f"{data}: this takes {ends[-1]:,} training images, each in a file")
    reference, base, *lessons = map(images.take, map(range, [0, *ends], ends))
    settings = ["--preset", asked.preset, *["--backbone", asked.backbone] * bool(asked.backbone)]
    with bench_folder() as folder:
        run, bundle, work, rows = folder / "run", folder / "bundle", folder / "work", []
        _command("bicrcl.cli.train", _table(base, folder / "base.csv"), "--out", run, *settings)
        _command("bicrcl_export.cli.export", run, "--out", bundle)
        same = ["--run", run, "--work", work, "--reference", _table(reference, folder / "ref.csv")]
        for number, lesson in enumerate(lessons, 1):
            words = bundle, _table(lesson, folder / "lesson.csv"), *same, "--force", "--json"
            cost, _ = _command("bicrcl_export.cli.update", *words)
            log.info("Update %d took %.1f s", number, cost["seconds"])
            if number in (*SHOWN, len(lessons)):
                listing, text = _command("bicrcl_export.cli.release", bundle, "list", "--json")
                live = next(row for row in json.loads(text) if row["state"] == "live")
                cost |= {"disk_bytes": _disk(work, bundle), "list_seconds": listing["seconds"]}
                cost["live_bytes"] = _disk(Path(live["run"])) + live["bytes"]
                rows.append({"update": number, "images": int(ends[number + 1] - ends[0])} | cost)
    return {"hardware": cpu_name(), "results": rows}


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
