"""Time every engine beside the paper's model, in one run."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet
from bicrcl.data.scanning import check_readable
from bicrcl.errors import BicrclError
from bicrcl.evaluation.scoring import evaluate
from bicrcl.utils.progress import log
from bicrcl.utils.storage import atomic_folder, write_json
from bicrcl_bench.speed import hardware
from bicrcl_bench.speed.discovery import EAGER, Discovery
from bicrcl_bench.speed.engines import Engine
from bicrcl_bench.speed.options import LatencyOptions
from bicrcl_bench.speed.samples import bench_folder, sample_files
from bicrcl_bench.speed.timing import batches, percentiles, step_times, take_turns, time_batch
from bicrcl_bench.speed.workers import Worker, peak_memory

SAMPLE = 1024  # files to draw for timing
SETTLE_SECONDS = 0.1  # idle threads spin for a while, and would slow the next engine
PROFILED = 32  # images, one at a time
BATCH_SIZES = {"cpu": (1, 8), "cuda": (1, 8, 32, 64)}
Row = dict[str, Any]


def measure_latency(models: Sequence[str], asked: LatencyOptions) -> Row:
    test, train = None, None
    if asked.data:
        dataset, random = read_dataset(asked.data, **asked.reading()), np.random.RandomState(0)
        test = dataset.part("test").shuffled(random)
        test = test.take(range(min(asked.scored, len(test))))
        train = dataset.part("train").shuffled(random) if "train" in dataset.parts else None
        check_readable(test.samples)
    files = test.samples if test else sample_files(asked.images, SAMPLE)
    with bench_folder() as folder, contextlib.ExitStack() as stack:
        found = Discovery(models, asked, folder, files, train, test)
        race = Race(stack, files, found.device, asked.batch_sizes, bool(asked.decoded))
        for engine in found.engines:
            log.info("Starting %s", engine.name)
            try:
                race.start(engine)
            except BicrclError as error:
                if engine.name == EAGER:
                    raise BicrclError(f"the baseline cannot run: {error}") from error
                found.skipped[engine.name] = str(error)
        report = race.run(asked.rounds, test)
    report["images"] = str(asked.data or asked.images or "generated")
    return report | {"image_size": found.image_size, "skipped": found.skipped | report["skipped"]}


class Race:
    """Engines on the same `files`, each in a process that lasts as long as the `stack`."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        files: Sequence[Any],
        device: str,
        sizes: Sequence[int] = (),
        decoded: bool = False,
    ) -> None:
        self.stack, self.files, self.device, self.decoded = stack, files, device, decoded
        self.sizes = sizes or BATCH_SIZES[device]
        self.entries: dict[str, tuple[Engine, Worker, Row]] = {}  # with what its start cost

    def start(self, engine: Engine, deadline: float | None = None) -> Worker:
        """And warm it up at every batch size."""
        free = _free_gpu_memory(engine.device)
        worker = self.stack.enter_context(Worker(engine.open, deadline))
        worker.ask(time_batch, self.files[:1])
        cost: Row = {"start_seconds": worker.age}
        for size in self.sizes:
            worker.ask(time_batch, next(batches(self.files, size, 1)))
        cost["gpu_memory_bytes"] = free - _free_gpu_memory(engine.device) if free else None
        self.entries[engine.name] = engine, worker, cost
        return worker

    def run(self, rounds: int, scored: ImageSet | None = None) -> Row:
        """The report. Each trained engine gets its accuracy on `scored`."""
        clocks = {name: partial(self._clock, entry[1]) for name, entry in self.entries.items()}
        results, failed = list[Row](), dict[str, str]()
        for size in self.sizes:
            # Small batches are quick and their tails matter most, so they get more rounds.
            work = [(batch,) for batch in batches(self.files, size, rounds * max(4 // size, 1))]
            results += speeds(take_turns(clocks, work, failed), size)
        results = [row for row in results if row["engine"] not in failed]
        engines = {name: entry[0] for name, entry in self.entries.items() if name not in failed}
        kinds = sorted({(engine.device, engine.precision) for engine in engines.values()})
        peaks = {kind: hardware.matrix_peak(*kind) for kind in kinds}
        for row in results:
            engine = engines[row["engine"]]
            operations = float(np.interp(row["radical_share"], (0, 1), engine.operations))
            peak = peaks[engine.device, engine.precision]
            row["share_of_peak"] = operations * row["images_per_second"] / peak
        return hardware.describe(self.device) | {
            "peak_operations_per_second": {" ".join(kind): peak for kind, peak in peaks.items()},
            "timed": "pixels to probabilities" if self.decoded else "file to label",
            "rounds": rounds,
            "engines": [self._summary(name, scored) for name in engines],
            "results": results,
            "skipped": failed,
        }

    def _clock(self, worker: Worker, batch: list[Any]) -> tuple[float, int]:
        if self.device == "cuda":
            worker.ask(time_batch, batch, self.decoded)  # an idle GPU lowers its clocks
        else:
            time.sleep(SETTLE_SECONDS)
        return worker.ask(time_batch, batch, self.decoded)

    def _summary(self, name: str, scored: ImageSet | None) -> Row:
        engine, worker, cost = self.entries[name]
        row = {"engine": name, "device": engine.device, **cost}
        row["peak_memory_bytes"] = worker.ask(peak_memory)
        row["step_ms"] = worker.ask(step_times, self.files[:PROFILED])
        scores: Row = {}
        if scored and engine.trained:
            log.info("Scoring %s on %d images", name, len(scored))
            scores = worker.ask(evaluate, scored, "DATA").summary()
        return row | {key: scores.get(key) for key in ("images", "accuracy", "balanced_accuracy")}


def speeds(turns: dict[str, list[tuple[float, int]]], batch_size: int) -> Iterator[Row]:
    """From each engine's seconds for a batch, and the images on which its radical learner ran."""
    eager = sum(seconds for seconds, _ in turns.get(EAGER, []))
    for name, own in turns.items():
        seconds, radical = zip(*own, strict=True)
        yield {
            "engine": name,
            "batch_size": batch_size,
            "rounds": len(own),
            **percentiles(seconds),
            # From the total time: a median would hide the images that a cascade runs twice.
            "images_per_second": batch_size / fmean(seconds),
            "speedup": eager / sum(seconds) if eager else None,
            "radical_share": fmean(radical) / batch_size,
        }


def _free_gpu_memory(device: str) -> int:
    return torch.cuda.mem_get_info()[0] if device == "cuda" else 0


def write_report(out: Path, report: Row, text: str) -> None:
    with atomic_folder(out) as draft:
        write_json(draft / "latency.json", report)
        (draft / "latency.txt").write_text(f"{text}\n", "utf-8")
        _plot(report).savefig(draft / "latency.png", dpi=120)
    log.info("The report is in %s", out)


def _plot(report: Row) -> Figure:
    """Accuracy against the best throughput. An engine with no accuracy is a vertical line."""
    figure = Figure((9, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, row in enumerate(report["engines"]):
        name = row["engine"]
        speed = max(r["images_per_second"] for r in report["results"] if r["engine"] == name)
        style: Row = {"color": f"C{index}", "label": name.replace("$", r"\$")}
        if row["accuracy"] is None:
            axes.axvline(speed, linestyle=":", **style)
        else:
            axes.scatter(speed, row["accuracy"], marker="os^"[index // 10 % 3], **style)
    axes.set(xlabel="images a second, at the best batch size", ylabel="accuracy, %", xlim=(0, None))
    if all(row["accuracy"] is None for row in report["engines"]):
        axes.set(ylabel="accuracy was not measured", yticks=[])
    axes.set_title(report["hardware"], fontsize="small")
    figure.legend(loc="outside right upper", fontsize="small")
    return figure
