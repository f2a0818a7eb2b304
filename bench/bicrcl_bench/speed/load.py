"""Put a server under load, and read Triton's own account of where the time went."""

import contextlib
import itertools
import re
import time
from typing import Any

import numpy as np
import psutil

from bicrcl.data.loading import settled_resize
from bicrcl.errors import BicrclError
from bicrcl.images import Decoding, decode, read_file
from bicrcl.runtime.bundle import Bundle
from bicrcl.runtime.client import Client
from bicrcl.utils.progress import log
from bicrcl_bench.speed.hollow import hollow_copy
from bicrcl_bench.speed.options import LoadOptions
from bicrcl_bench.speed.samples import bench_folder, sample_files
from bicrcl_bench.speed.timing import batches, percentiles, timed
from bicrcl_bench.speed.traffic import GRACE_SECONDS, OUTCOMES, Traffic, send_traffic
from bicrcl_export.service.serve.server import (
    RELAY,
    Address,
    Server,
    allow_many_connections,
    serving,
)

SAMPLE = 256  # files to send
COMPUTE = ("compute_input", "compute_infer", "compute_output")


def measure_load(model: str, asked: LoadOptions) -> dict[str, Any]:
    """`model` is a URL, or a bundle to serve. HTTP gives each step's figures, whatever the load."""
    files = [read_file(file) for file in sample_files(asked.images, SAMPLE)]
    work = list(batches(files, asked.batch_size, -(-len(files) // asked.batch_size)))
    server, local, grpc_port, results = None, None, asked.grpc_port, []
    decoding = Decoding(settled_resize("auto"))
    allow_many_connections()
    with contextlib.ExitStack() as stack:
        if "://" not in model:
            if asked.pipeline_only:
                model = hollow_copy(model, stack.enter_context(bench_folder()) / "bundle")
            started = serving(model, Address.free(), asked.triton, asked.decoders)
            server = stack.enter_context(started)
            decoding, grpc_port = server.live.manifest.decoding, server.address.ports["grpc"]
            local = None if asked.pipeline_only else Bundle(server.live)
        elif asked.triton or asked.decoders or asked.pipeline_only:
            raise BicrclError("--triton, --decoders and --pipeline-only need a bundle, not a URL")
        client = Client(server.url if server else model, GRACE_SECONDS)
        for batch in (files[:1], work[0]):
            client.infer(batch)
        size = client.call(f"models/{client.model}_pixels")["inputs"][0]["shape"][1]
        port = grpc_port if asked.protocol == "grpc" else None
        for clients in asked.concurrency:
            log.info("%d at a time", clients)
            before, used = _step_totals(client), _cpu_seconds(server, {})
            traffic = send_traffic(client, work, clients, asked.seconds, asked.requests, port)
            figures = _figures(traffic, asked.batch_size, _cpu_seconds(server, used))
            results.append({"concurrency": clients, **figures, "steps": _steps(client, before)})
            if local and traffic.latencies:
                results[-1] |= _beside_python(local, work, clients == 1, traffic)
        return {
            "batch_size": asked.batch_size,
            "protocol": asked.protocol,
            "triton": client.call("")["version"],
            "decoded_per_second_per_core": _decoding_rate(files, size, decoding),
            "results": results,
        }


def _figures(traffic: Traffic, batch_size: int, server_cpu: dict[str, float]) -> dict[str, Any]:
    images = batch_size * len(traffic.latencies)
    spent = {name: 1000 * seconds / images for name, seconds in server_cpu.items() if images}
    return {
        "requests": traffic.outcomes.total(),
        "images_per_second": images / traffic.seconds,
        **percentiles(traffic.latencies),
        "server_cpu_ms_per_image": sum(spent.values()) or None,
        "cpu_ms_per_image_by_process": spent,
        "client_cpu_ms_per_image": 1000 * traffic.cpu_seconds / images if images else None,
        "errors": traffic.errors.total(),
        **{outcome: traffic.outcomes[outcome] for outcome in OUTCOMES},
        "longest_wait_seconds": traffic.longest_wait,
        "causes": dict(traffic.errors),
    }


def _beside_python(
    local: Bundle, work: list[list[bytes]], lone: bool, traffic: Traffic
) -> dict[str, float]:
    """The same files in this process, while the server is idle: a request a call, or all in one."""
    requests = [*itertools.islice(itertools.cycle(work), len(traffic.latencies))]
    files = [*itertools.chain.from_iterable(requests)]
    local.predict(requests[0] if lone else files[: local.batch_size])  # its sessions open now
    if lone:
        usual = np.median([timed(local.predict, request)[0] for request in requests])
        return {"times_python_latency": float(np.median(traffic.latencies) / usual)}
    return {"percent_of_python_rate": 100 * timed(local.predict, files)[0] / traffic.seconds}


def processes_of(server: Server) -> list[psutil.Process]:
    """Triton, its Python steps and the relay."""
    parents = [psutil.Process(process.pid) for process in (server.process, server.relay)]
    return parents + [child for parent in parents for child in parent.children(recursive=True)]


def _cpu_seconds(server: Server | None, before: dict[str, float]) -> dict[str, float]:
    """Of Triton, the relay and each Python step, whose folder is among its arguments."""
    spent: dict[str, float] = {}
    for process in processes_of(server) if server else ():
        step = re.search(r"_([a-z]+)_v\d+\b", " ".join(process.cmdline()))
        name = step[1] if step else "relay" if RELAY in process.cmdline() else "triton"
        spent[name] = spent.get(name, -before.get(name, 0)) + sum(process.cpu_times()[:2])
    return spent


def _steps(client: Client, before: dict[str, np.ndarray]) -> dict[str, dict[str, float]]:
    """The means since the totals were as `before`."""
    means = {}
    for step, totals in _step_totals(client).items():
        count, queue, compute, images, passes = totals - before.get(step, 0)
        if count > 0:
            means[step] = {"queue_ms": queue / count / 1e6, "compute_ms": compute / count / 1e6}
            means[step]["mean_batch"] = images / max(passes, 1)
    return means


def _step_totals(client: Client) -> dict[str, np.ndarray]:
    """Requests, nanoseconds queued and computing, images and batches, over a step's versions."""
    totals: dict[str, np.ndarray] = {}
    for model in client.call("models/stats")["model_stats"]:
        if step := re.fullmatch(rf"{re.escape(client.model)}_([a-z]+)_v\d+", model["name"]):
            spent = model["inference_stats"]
            times = spent["queue"]["ns"], sum(spent[part]["ns"] for part in COMPUTE)
            counts = model["inference_count"], model["execution_count"]
            row = np.array([spent["success"]["count"], *times, *counts], float)
            totals[step[1]] = totals.get(step[1], 0) + row
    return totals


def _decoding_rate(files: list[bytes], size: int, decoding: Decoding) -> float:
    """On one core of this machine, which need not be the server's."""
    supply, count = itertools.cycle(files), 0
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 1:
        decode(next(supply), size, decoding)
        count += 1
    return count / elapsed
