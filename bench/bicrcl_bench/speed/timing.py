"""Clocks, and the turns that rivals take on them. A worker imports this, so it stays light."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from bicrcl.data.loading import pixel_batches
from bicrcl.data.sample import as_sample
from bicrcl.errors import BicrclError
from bicrcl.runtime.predictor import LocalPredictor, Predictor
from bicrcl.utils.hardware import cores, cpu_flags, cpu_name
from bicrcl.utils.iterators import chunks
from bicrcl.utils.progress import progress_bar

T = TypeVar("T")
FEATURES = {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8"}


def describe_cpu() -> str:
    return ", ".join([cpu_name(), f"{cores()} cores", *sorted(cpu_flags() & FEATURES)])


def timed(work: Callable[..., T], *arguments: object) -> tuple[float, T]:
    """The seconds that it took, and its result."""
    start, result = time.perf_counter(), work(*arguments)
    return time.perf_counter() - start, result


def percentiles(seconds: Sequence[float]) -> dict[str, float | None]:
    return {
        f"p{p}_ms": 1000 * float(np.percentile(seconds, p)) if seconds else None
        for p in (50, 95, 99)
    }


def batches(files: Sequence[T], size: int, count: int) -> Iterator[list[T]]:
    """So many full ones. The files come round again."""
    return itertools.islice(chunks(itertools.cycle(files), size), count)


def take_turns(
    clocks: Mapping[str, Callable[..., T]], rounds: Sequence[tuple], failed: dict[str, str]
) -> dict[str, list[T]]:
    """Each rival does each round in turn, so a slow spell of the machine falls on all alike.

    A round is its arguments. One that fails is left out, and its cause goes into `failed`.
    """
    found: dict[str, list[T]] = {name: [] for name in clocks if name not in failed}
    with progress_bar("timing", len(rounds), "round") as bar:
        for arguments in rounds:
            for name in list(found):
                try:
                    found[name].append(clocks[name](*arguments))
                except BicrclError as error:
                    failed[name] = str(error)
                    del found[name]
            bar.update()
    return found


def time_batch(engine: Predictor, files: Sequence[Any], decoded: bool = False) -> tuple[float, int]:
    """Seconds until the labels are on the host, and how often the radical learner ran.

    `decoded` leaves out the decoding, which a GPU would wait for. A server decodes for itself.
    """
    if decoded and isinstance(engine, LocalPredictor):
        (pixels,) = pixel_batches([files], engine.image_size, engine.decoding)
        seconds, scores = timed(engine.scores, pixels)
        return seconds, int(scores.radical_ran.sum())
    seconds, results = timed(engine.predict, files, len(files))
    return seconds, sum(result["radical_ran"] for result in results)


def step_times(engine: Any, files: Sequence[Any]) -> dict[str, float] | None:
    """A bundle's median milliseconds in each step. Decoding is timed in a pass of its own."""
    if not hasattr(engine, "graphs"):
        return None

    def run(step: str, **inputs: np.ndarray) -> list[np.ndarray]:
        seconds, outputs = timed(engine.graphs[step].run, inputs)
        rows[-1][step] += seconds
        return outputs

    rows: list[dict[str, float]] = []
    watched = copy.copy(engine)
    watched.run = run
    for file in files:
        rows.append(row := dict.fromkeys(["decode", "encoder", "heads", "fusion", "rest"], 0.0))
        whole, _ = timed(watched.predict, [file])
        decoding = pixel_batches([[as_sample(file)]], engine.image_size, engine.decoding)
        row["decode"], _ = timed(list, decoding)
        row["rest"] = max(whole - sum(row.values()), 0)
    return {step: 1000 * float(np.median([row[step] for row in rows])) for step in rows[0]}
