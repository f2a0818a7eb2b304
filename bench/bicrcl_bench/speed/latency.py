"""Time every engine beside the paper's model, in one run."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from bicrcl.data.imageset import ImageSet
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.evaluation.scoring import evaluate
from bicrcl.utils.progress import log, progress_bar
from bicrcl_bench.speed import hardware
from bicrcl_bench.speed.discovery import EAGER, discover_engines
from bicrcl_bench.speed.engines import Engine
from bicrcl_bench.speed.samples import bench_folder
from bicrcl_bench.speed.steps import step_times
from bicrcl_bench.speed.workers import Worker, peak_memory, timed, timed_from_pixels

SETTLE_SECONDS = 0.1  # idle threads spin for a while, and would slow the next engine
PROFILED = 32  # images, one at a time
BATCH_SIZES = {"cpu": (1, 8), "cuda": (1, 8, 32, 64)}


def measure_latency(
    models: Sequence[str],
    files: Sequence[Any],
    scored: ImageSet | None,
    batch_sizes: Sequence[int] | None,
    rounds: int,
    device: str = "auto",
    backbone: str | None = None,
    skip: Collection[str] = (),
    decoded: bool = False,
    train: ImageSet | None = None,
) -> dict[str, Any]:
    """Time on `files`, and give each trained engine's accuracy on `scored`.

    A peer that has no classes of its own learns those of `train`.
    """
    with bench_folder() as folder, contextlib.ExitStack() as stack:
        found, baseline = discover_engines(models, files, folder, device, backbone, skip, train)
        sizes = batch_sizes or BATCH_SIZES[found.device]
        warmed = []
        for engine in found.engines:
            log.info("Starting %s", engine.name)
            try:
                warmed.append(WarmEngine(engine, stack, files, sizes))
            except CheckFailed as error:
                if engine.name == EAGER:
                    raise BicrclError(f"the baseline cannot run: {error}") from error
                found.skipped[engine.name] = str(error)
        report = time_engines(warmed, files, scored, sizes, rounds, found.device, decoded)
        skipped = found.skipped | report["skipped"]
        return report | {"image_size": baseline.image_size, "skipped": skipped}


def time_engines(
    warmed: list["WarmEngine"],
    files: Sequence[Any],
    scored: ImageSet | None,
    sizes: Sequence[int],
    rounds: int,
    device: str,
    decoded: bool,
) -> dict[str, Any]:
    """The report on engines that have started. One that fails on the way is left out."""
    job = timed_from_pixels if decoded else timed
    failed: dict[str, str] = {}

    def clock(warm: WarmEngine, batch: list[Any]) -> tuple[float, int]:
        try:
            return warm.worker.ask(job, batch)
        except CheckFailed as error:
            failed.setdefault(warm.engine.name, str(error))
            return math.nan, 0

    clocks = {warm.engine.name: partial(clock, warm) for warm in warmed}
    results = [row for n in sizes for row in take_turns(clocks, files, n, rounds, device)]
    results = [row for row in results if row["engine"] not in failed]
    engines = {r.engine.name: r.engine for r in warmed if r.engine.name not in failed}
    kinds = sorted({(engine.device, engine.precision) for engine in engines.values()})
    peaks = {kind: hardware.matrix_peak(*kind) for kind in kinds}
    for row in results:
        engine = engines[row["engine"]]
        operations = float(np.interp(row["radical_share"], (0, 1), engine.operations))
        peak = peaks[engine.device, engine.precision]
        row["share_of_peak"] = operations * row["images_per_second"] / peak
    return {
        "hardware": hardware.describe(device),
        "versions": hardware.versions(),
        "peak_operations_per_second": {" ".join(kind): peak for kind, peak in peaks.items()},
        "timed": "pixels to probabilities" if decoded else "file to label",
        "rounds": rounds,
        "engines": [warm.summary(scored, files) for warm in warmed if warm.engine.name in engines],
        "results": results,
        "skipped": failed,
    }


class WarmEngine:
    """An engine that has started, and has been warmed up at every batch size."""

    def __init__(
        self,
        engine: Engine,
        stack: contextlib.ExitStack,
        files: Sequence[Any],
        sizes: Sequence[int],
        deadline: float | None = None,
    ) -> None:
        self.engine, free = engine, _free_gpu_memory(engine.device)
        start = time.perf_counter()
        self.worker = stack.enter_context(contextlib.closing(Worker(engine.open, deadline)))
        self.worker.ask(timed, files[:1])
        self.start_seconds = time.perf_counter() - start
        for size in sizes:
            self.worker.ask(timed, next(_batches(files, size)))
        self.gpu_bytes = free - _free_gpu_memory(engine.device) if free else None

    def summary(self, scored: ImageSet | None, files: Sequence[Any]) -> dict[str, Any]:
        engine = self.engine
        row = {
            "engine": engine.name,
            "device": engine.device,
            "start_seconds": self.start_seconds,
            "peak_memory_bytes": self.worker.ask(peak_memory),
            "gpu_memory_bytes": self.gpu_bytes,
            "step_ms": self.worker.ask(step_times, files[:PROFILED]),
            **engine.details,
        }
        scores: dict[str, Any] = {}
        if scored and engine.trained:
            log.info("Scoring %s on %d images", engine.name, len(scored))
            scores = self.worker.ask(evaluate, scored, "DATA").summary()
        return row | {key: scores.get(key) for key in ("images", "accuracy", "balanced_accuracy")}


def take_turns(
    clocks: Mapping[str, Callable[[list[Any]], tuple[float, int]]],
    files: Sequence[Any],
    batch_size: int,
    rounds: int,
    device: str = "cpu",
) -> list[dict[str, Any]]:
    """Every engine runs each batch in turn, so a slow spell of the machine falls on all alike.

    Small batches are quick and their tails matter most, so they get up to four times the rounds.
    """
    rounds *= max(4 // batch_size, 1)
    found: dict[str, list[tuple[float, int]]] = {name: [] for name in clocks}
    with progress_bar(f"batch {batch_size}", rounds, "round") as bar:
        for batch in itertools.islice(_batches(files, batch_size), rounds):
            for name, clock in clocks.items():
                if device == "cuda":
                    clock(batch)  # an idle GPU lowers its clocks
                else:
                    time.sleep(SETTLE_SECONDS)
                found[name].append(clock(batch))
            bar.update()
    rows, eager = [], sum(turn[0] for turn in found.get(EAGER, []))
    for name, turns in found.items():
        seconds, radical = np.array(turns).T
        rows.append(
            {
                "engine": name,
                "batch_size": batch_size,
                "rounds": rounds,
                **{f"p{p}_ms": 1000 * float(np.percentile(seconds, p)) for p in (50, 95, 99)},
                # From the total time: a median would hide the images that a cascade runs twice.
                "images_per_second": batch_size / float(seconds.mean()),
                "speedup": eager / float(seconds.sum()) if eager > 0 else None,
                "radical_share": float(radical.mean()) / batch_size,
            }
        )
    return rows


def _batches(files: Sequence[Any], size: int) -> Iterator[list[Any]]:
    supply = itertools.cycle(files)
    while True:
        yield list(itertools.islice(supply, size))


def _free_gpu_memory(device: str) -> int:
    return torch.cuda.mem_get_info()[0] if device == "cuda" else 0
