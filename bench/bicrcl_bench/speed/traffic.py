"""The load generator: prepared requests on kept connections, from one event loop.

A general HTTP client takes several times the CPU for a request, and would give out before a GPU.
"""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httptools

from bicrcl.runtime.client import Client, Refused, error_in, headers, infer_body

GRACE_SECONDS = 60  # for a request that is still open when a run's time is up
PAUSE_SECONDS = 0.05  # after an error, so that refusals do not use up the server's cores


@dataclass
class Traffic:
    latencies: list[float] = field(default_factory=list)  # of the requests that were answered
    errors: Counter[str] = field(default_factory=Counter)  # by cause
    seconds: float = 0
    cpu_seconds: float = 0  # the generator's own


class _Connection(asyncio.Protocol):
    """One request at a time. httptools calls the `on_` methods."""

    transport: Any

    def __init__(self) -> None:
        self._parser, self._body = httptools.HttpResponseParser(self), b""
        self._answer: asyncio.Future[tuple[int, bytes]] = asyncio.Future()
        self._answer.cancel()

    def send(self, request: bytes) -> asyncio.Future[tuple[int, bytes]]:
        """The answer's status and body."""
        self._answer, self._body = asyncio.Future(), b""
        self.transport.write(request)
        return self._answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._answer.done():
            self._answer.set_exception(exc or ConnectionError("it closed the connection"))

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.connection_lost(ConnectionError("its answer is not HTTP"))

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if not self._parser.should_keep_alive():
            self.transport.close()
        if not self._answer.done():
            self._answer.set_result((self._parser.get_status_code(), self._body))


def send_traffic(
    client: Client, batches: list[list[bytes]], clients: int, seconds: float, requests: int
) -> Traffic:
    """Each client sends the next of the `batches` of files as soon as it has an answer."""
    supply = itertools.islice(itertools.cycle([_request(client, b) for b in batches]), requests)
    traffic, start, cpu = Traffic(), time.perf_counter(), time.process_time()

    async def run() -> None:
        await asyncio.gather(
            *(_call(client, supply, start + seconds, traffic) for _ in range(clients))
        )

    asyncio.run(run())
    traffic.seconds, traffic.cpu_seconds = time.perf_counter() - start, time.process_time() - cpu
    return traffic


def _request(client: Client, files: list[bytes]) -> bytes:
    url, (body, json_length) = urlsplit(client.url), infer_body(files)
    fields = {"Host": url.netloc, "Content-Length": len(body), **headers(json_length)}
    lines = [f"POST {url.path}/v2/models/{client.model}/infer HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in fields.items()]
    return "\r\n".join([*lines, "", ""]).encode() + body


async def _call(client: Client, supply: Iterator[bytes], until: float, traffic: Traffic) -> None:
    url, connection = urlsplit(client.url), None
    secure, loop = url.scheme == "https", asyncio.get_running_loop()
    address: Any = url.hostname, url.port or (443 if secure else 80)
    try:
        async with asyncio.timeout(until + GRACE_SECONDS - time.perf_counter()):
            while (sent := time.perf_counter()) < until and (request := next(supply, None)):
                try:
                    if connection is None or connection.transport.is_closing():
                        _, connection = await loop.create_connection(
                            _Connection, *address, ssl=secure
                        )
                    status, body = await connection.send(request)
                except OSError as error:
                    cause = f"{client.url}: cannot be reached: {error}"
                    if connection is not None:
                        connection.transport.abort()
                else:
                    if status == 200:
                        traffic.latencies.append(time.perf_counter() - sent)
                        continue
                    refusal = Refused(client.url, status, error_in(body, "no cause was given"))
                    cause = "refused: the queue is full" if refusal.overloaded else str(refusal)
                traffic.errors[cause] += 1
                await asyncio.sleep(PAUSE_SECONDS)
    except TimeoutError:
        traffic.errors[f"no answer within {GRACE_SECONDS} s of the run's end"] += 1
    finally:
        if connection is not None:
            connection.transport.abort()
