"""Put a server under load, and read Triton's own account of where the time went."""

import itertools
import re
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from bicrcl.client import Client, Refused
from bicrcl.errors import BicrclError
from bicrcl.images import decode
from bicrcl.progress import log

GRACE_SECONDS = 60  # for a request that is still open when a run's time is up
PAUSE_SECONDS = 0.05  # after an error, so that refusals do not use up the server's cores
COMPUTE = ("compute_input", "compute_infer", "compute_output")


def sweep(
    url: str,
    files: list[bytes],
    clients: Sequence[int],
    batch_size: int,
    seconds: float,
    requests: int,
) -> dict[str, Any]:
    client = Client(url, GRACE_SECONDS)
    for count in (1, batch_size):
        client.infer(list(itertools.islice(itertools.cycle(files), count)))
    size = client.call(f"models/{client.model}_pixels")["inputs"][0]["shape"][1]
    return {
        "batch_size": batch_size,
        "triton": client.call("")["version"],
        "decoded_per_second_per_core": _decoding_rate(files, size),
        "results": [_run(client, files, n, batch_size, seconds, requests) for n in clients],
    }


def _run(
    client: Client, files: list[bytes], clients: int, batch_size: int, seconds: float, requests: int
) -> dict[str, Any]:
    """Each client sends its next request as soon as it has an answer."""
    log.info("%d at a time", clients)
    tickets, stop = itertools.count(), threading.Event()
    latencies: list[float] = []
    errors: list[str] = []

    def work() -> None:
        while (n := next(tickets)) < requests and not stop.is_set():
            if (sent := time.perf_counter()) > start + seconds:
                return
            try:
                client.infer([files[(n * batch_size + i) % len(files)] for i in range(batch_size)])
                latencies.append(time.perf_counter() - sent)
            except BicrclError as error:
                busy = isinstance(error, Refused) and error.overloaded
                errors.append("refused: the queue is full" if busy else str(error))
                time.sleep(PAUSE_SECONDS)

    before, start = _step_totals(client), time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        try:
            for worker in [pool.submit(work) for _ in range(clients)]:
                worker.result()
        finally:
            stop.set()
    elapsed = time.perf_counter() - start
    steps = {}
    for step, totals in _step_totals(client).items():
        count, queue, compute, images, batches = totals - before.get(step, 0)
        if count > 0:
            steps[step] = {
                "queue_ms": queue / count / 1e6,
                "compute_ms": compute / count / 1e6,
                "mean_batch": images / max(batches, 1),
            }
    return {
        "concurrency": clients,
        "requests": len(latencies) + len(errors),
        "images_per_second": batch_size * len(latencies) / elapsed,
        **{
            f"p{p}_ms": 1000 * np.percentile(latencies, p) if latencies else None
            for p in (50, 95, 99)
        },
        "errors": len(errors),
        "causes": dict(Counter(errors)),
        "steps": steps,
    }


def _step_totals(client: Client) -> dict[str, np.ndarray]:
    """Requests, nanoseconds queued and computing, images and batches, over a step's versions."""
    totals: dict[str, np.ndarray] = {}
    for model in client.call("models/stats")["model_stats"]:
        if step := re.fullmatch(rf"{re.escape(client.model)}_([a-z]+)_v\d+", model["name"]):
            spent = model["inference_stats"]
            times = spent["queue"]["ns"], sum(spent[part]["ns"] for part in COMPUTE)
            row = (
                spent["success"]["count"],
                *times,
                model["inference_count"],
                model["execution_count"],
            )
            totals[step[1]] = totals.get(step[1], 0) + np.array(row, float)
    return totals


def _decoding_rate(files: list[bytes], size: int) -> float:
    """On one core of this machine, which need not be the server's."""
    start = time.perf_counter()
    for count, file in enumerate(itertools.cycle(files), 1):
        decode(file, size)
        if (elapsed := time.perf_counter() - start) > 1:
            return count / elapsed
    raise BicrclError("there are no images to decode")
