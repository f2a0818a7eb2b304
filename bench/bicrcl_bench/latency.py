"""Time every engine beside the paper's model, in one run."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bicrcl.datasets import ImageSet
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.evaluation import evaluate
from bicrcl.progress import log, progress_bar
from bicrcl_bench import hardware
from bicrcl_bench.engines import Engine
from bicrcl_bench.lineup import EAGER, Lineup
from bicrcl_bench.workers import Worker, peak_memory, timed, timed_from_pixels

SETTLE_SECONDS = 0.1  # idle threads spin for a while, and would slow the next engine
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
) -> dict[str, Any]:
    """Time on `files`, and give each trained engine's accuracy on `scored`."""
    with (
        tempfile.TemporaryDirectory(prefix="bicrcl-bench-") as folder,
        contextlib.ExitStack() as stack,
    ):
        lineup = Lineup(Path(folder), device, backbone, skip)
        baseline = lineup.fill(models)
        sizes = batch_sizes or BATCH_SIZES[lineup.device]
        racers = []
        for engine in lineup.engines:
            log.info("Starting %s", engine.name)
            try:
                racers.append(Racer(engine, stack, files, sizes))
            except CheckFailed as error:
                if engine.name == EAGER:
                    raise BicrclError(f"the baseline cannot run: {error}") from error
                lineup.skipped[engine.name] = str(error)
        job = timed_from_pixels if decoded else timed
        clocks = {r.engine.name: lambda batch, r=r: r.worker.ask(job, batch) for r in racers}
        results = [row for n in sizes for row in take_turns(clocks, files, n, rounds)]  # type: ignore[arg-type]
        kinds = sorted({(r.engine.device, r.engine.precision) for r in racers})
        peaks = {kind: hardware.matrix_peak(*kind) for kind in kinds}
        by_name = {racer.engine.name: racer.engine for racer in racers}
        for row in results:
            engine = by_name[row["engine"]]
            operations = float(np.interp(row["radical_share"], (0, 1), engine.operations))
            peak = peaks[engine.device, engine.precision]
            row["share_of_peak"] = operations * row["images_per_second"] / peak
        return {
            "hardware": hardware.describe(lineup.device),
            "versions": hardware.versions(),
            "peak_operations_per_second": {" ".join(kind): peak for kind, peak in peaks.items()},
            "timed": "pixels to probabilities" if decoded else "file to label",
            "image_size": baseline.image_size,
            "rounds": rounds,
            "engines": [racer.summary(scored) for racer in racers],
            "results": results,
            "skipped": lineup.skipped,
        }


class Racer:
    """An engine that has started, and has been warmed up at every batch size."""

    def __init__(
        self,
        engine: Engine,
        stack: contextlib.ExitStack,
        files: Sequence[Any],
        sizes: Sequence[int],
    ) -> None:
        self.engine, free = engine, _free_gpu_memory(engine.device)
        start = time.perf_counter()
        self.worker = stack.enter_context(contextlib.closing(Worker(engine.open)))
        self.worker.ask(timed, files[:1])
        self.start_seconds = time.perf_counter() - start
        for size in sizes:
            self.worker.ask(timed, next(_batches(files, size)))
        self.gpu_bytes = free - _free_gpu_memory(engine.device) if free else None

    def summary(self, scored: ImageSet | None) -> dict[str, Any]:
        engine = self.engine
        row = {
            "engine": engine.name,
            "device": engine.device,
            "start_seconds": self.start_seconds,
            "peak_memory_bytes": self.worker.ask(peak_memory),
            "gpu_memory_bytes": self.gpu_bytes,
            **engine.details,
        }
        scores: dict[str, Any] = {}
        if scored and engine.trained:
            log.info("Scoring %s on %d images", engine.name, len(scored))
            scores = self.worker.ask(evaluate, scored, "DATA").summary()
        return row | {key: scores.get(key) for key in ("images", "accuracy", "balanced_accuracy")}


def take_turns(
    clocks: dict[str, Callable[[list[Any]], tuple[float, int]]],
    files: Sequence[Any],
    batch_size: int,
    rounds: int,
) -> list[dict[str, Any]]:
    """Every engine runs each batch in turn, so a slow spell of the machine falls on all alike.

    Small batches are quick and their tails matter most, so they get up to four times the rounds.
    """
    rounds *= max(4 // batch_size, 1)
    found: dict[str, list[tuple[float, int]]] = {name: [] for name in clocks}
    with progress_bar(f"batch {batch_size}", rounds, "round") as bar:
        for batch in itertools.islice(_batches(files, batch_size), rounds):
            for name, clock in clocks.items():
                time.sleep(SETTLE_SECONDS)
                found[name].append(clock(batch))
            bar.update()
    rows = []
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
                "speedup": sum(turn[0] for turn in found[EAGER]) / float(seconds.sum()),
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
