"""What one huge request, and many uploads that stall, do to the memory of a server of our own."""

import asyncio
import contextlib
from collections import Counter
from typing import Any

from bicrcl.runtime.client import Client
from bicrcl_bench.speed.load import processes_of
from bicrcl_bench.speed.traffic import Failure, prepared, sender
from bicrcl_export.service.serve.server import RELAYED, Server
from bicrcl_export.service.serve.uploads import MB

# The number of requests, the megabytes of each, and those after which each stalls.
TRIALS = {"a body of 1 GB": (1, 1000, 2000), "20 uploads that stall at 50 MB": (20, 51, 50)}
SAMPLE_SECONDS = 0.02


def measure_memory(server: Server, file: bytes) -> list[dict[str, Any]]:
    """`file` is an image, which is asked about all the while."""
    return [
        {"trial": name, "protocol": protocol} | asyncio.run(_trial(server, file, protocol, *sizes))
        for protocol in RELAYED
        for name, sizes in TRIALS.items()
    ]


async def _trial(
    server: Server, file: bytes, protocol: str, count: int, size: int, stall: int
) -> dict[str, Any]:
    processes = processes_of(server)
    client, port, is_grpc = Client(server.url), server.address.ports[protocol], protocol == "grpc"
    small, large = (prepared(client, [data], is_grpc) for data in (file, bytes(size * MB)))
    memory, others = list[int](), Counter[str]()

    async def send(request: bytes) -> Failure | None:
        """On a connection of its own."""
        async with await _stalling_proxy(port, stall * MB) as proxy:
            near = proxy.sockets[0].getsockname()[1]
            there = Client(f"http://127.0.0.1:{near}/v2/models/{client.model}")
            async with sender(there, near if is_grpc else None) as send:
                return await send(request)

    async def sample() -> None:
        while True:
            memory.append(sum(process.memory_info().rss for process in processes))
            await asyncio.sleep(SAMPLE_SECONDS)

    await send(small)
    sampling = asyncio.create_task(sample())
    uploads = asyncio.gather(*(send(large) for _ in range(count)))
    while not uploads.done():
        others["failed" if await send(small) else "answered"] += 1
        await asyncio.sleep(1)
    sampling.cancel()
    return {
        "peak_mb": round((max(memory) - memory[0]) / MB),
        "after_mb": round((memory[-1] - memory[0]) / MB),
        "refused": sum(failure is not None for failure in uploads.result()),
        "others_answered": others["answered"],
        "others_failed": others["failed"],
    }


async def _stalling_proxy(port: int, most: int) -> asyncio.Server:
    """On loopback. It passes on so many bytes of a connection, and drops the rest."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        left = most
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(MB):
                writer.write(data[:left])
                left = max(left - len(data), 0)
                await writer.drain()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        replies, requests = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.suppress(asyncio.CancelledError):  # the trial is over
            await asyncio.gather(copy(reader, requests), copy(replies, writer))

    return await asyncio.start_server(connect, "127.0.0.1", 0)
