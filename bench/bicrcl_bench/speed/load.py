"""Put a server under load, and read Triton's own account of where the time went."""

import itertools
import re
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil

from bicrcl.data.loading import settled_resize
from bicrcl.errors import BicrclError
from bicrcl.images import decode
from bicrcl.runtime.client import Client
from bicrcl.utils.iterators import chunks
from bicrcl.utils.progress import log
from bicrcl_bench.speed.traffic import GRACE_SECONDS, OUTCOMES, send_traffic

COMPUTE = ("compute_input", "compute_infer", "compute_output")


def sweep(
    url: str,
    files: list[bytes],
    clients: Sequence[int],
    batch_size: int,
    seconds: float,
    requests: int,
    server: Sequence[int] = (),
    resize: str = "auto",
    grpc_port: int | None = None,
) -> dict[str, Any]:
    """`server` has the ids of its processes, if it runs on this machine. `url` is for HTTP,
    which gives the figures for each step even if the load goes to `grpc_port`."""
    client = Client(url, GRACE_SECONDS)
    whole = -(-len(files) // batch_size) * batch_size
    batches = list(chunks(itertools.islice(itertools.cycle(files), whole), batch_size))
    for batch in (files[:1], batches[0]):
        client.infer(batch)
    size = client.call(f"models/{client.model}_pixels")["inputs"][0]["shape"][1]
    return {
        "batch_size": batch_size,
        "protocol": "grpc" if grpc_port else "http",
        "triton": client.call("")["version"],
        "decoded_per_second_per_core": _decoding_rate(files, size, settled_resize(resize)),
        "results": [
            _run(client, batches, n, seconds, requests, server, grpc_port) for n in clients
        ],
    }


def _run(
    client: Client,
    batches: list[list[bytes]],
    clients: int,
    seconds: float,
    requests: int,
    server: Sequence[int],
    grpc_port: int | None,
) -> dict[str, Any]:
    log.info("%d at a time", clients)
    before, used = _step_totals(client), _cpu_seconds(server)
    traffic = send_traffic(client, batches, clients, seconds, requests, grpc_port)
    used, latencies = _cpu_seconds(server) - used, traffic.latencies
    answered = len(batches[0]) * len(latencies)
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
        "requests": len(latencies) + traffic.errors.total(),
        "images_per_second": answered / traffic.seconds,
        **{
            f"p{p}_ms": 1000 * np.percentile(latencies, p) if latencies else None
            for p in (50, 95, 99)
        },
        "server_cpu_ms_per_image": 1000 * used / answered if server and answered else None,
        "client_cpu_ms_per_image": 1000 * traffic.cpu_seconds / answered if answered else None,
        "errors": traffic.errors.total(),
        **{outcome: traffic.outcomes[outcome] for outcome in OUTCOMES},
        "longest_wait_seconds": traffic.longest_wait,
        "causes": dict(traffic.errors),
        "steps": steps,
    }


def processes_of(server: Sequence[int]) -> list[psutil.Process]:
    """Triton, its Python steps and the relay."""
    parents = [*map(psutil.Process, server)]
    return parents + [child for parent in parents for child in parent.children(recursive=True)]


def _cpu_seconds(server: Sequence[int]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes_of(server))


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


def _decoding_rate(files: list[bytes], size: int, resize: str) -> float:
    """On one core of this machine, which need not be the server's."""
    start = time.perf_counter()
    for count, file in enumerate(itertools.cycle(files), 1):
        decode(file, size, resize)
        if (elapsed := time.perf_counter() - start) > 1:
            return count / elapsed
    raise BicrclError("there are no images to decode")
