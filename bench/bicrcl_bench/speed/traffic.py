"""The load generator: prepared requests on kept connections, from one event loop.

A general HTTP client takes several times the CPU for a request, and would give out before a GPU.
"""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httptools

from bicrcl.errors import BicrclError
from bicrcl.runtime.client import Client, Refused, error_in, headers, infer_body

GRACE_SECONDS = 60  # for a request that is still open when a run's time is up
PAUSE_SECONDS = 0.05  # after an error, so that refusals do not use up the server's cores
OUTCOMES = ("answered", "refused", "closed", "unanswered")
FULL = "refused: the queue is full"
Failure = tuple[str, str]  # one of the OUTCOMES, and its cause
Send = Callable[[Any], Awaitable[Failure | None]]  # takes a prepared request


@dataclass
class Traffic:
    latencies: list[float] = field(default_factory=list)  # of the requests that were answered
    errors: Counter[str] = field(default_factory=Counter)  # by cause
    outcomes: Counter[str] = field(default_factory=Counter)
    longest_wait: float = 0  # of any request, whatever its outcome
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
    client: Client,
    batches: list[list[bytes]],
    clients: int,
    seconds: float,
    requests: int,
    grpc_port: int | None = None,
) -> Traffic:
    """Each client sends the next of the `batches` of files as soon as it has an answer.

    Over HTTP each has a connection of its own. With `grpc_port`, they all share one channel.
    """
    ready = [prepared(client, batch, bool(grpc_port)) for batch in batches]
    supply = itertools.islice(itertools.cycle(ready), requests)
    traffic, start, cpu = Traffic(), time.perf_counter(), time.process_time()

    async def run() -> None:
        async with contextlib.AsyncExitStack() as stack:
            connections = [sender(client, grpc_port) for _ in range(1 if grpc_port else clients)]
            opened = [await stack.enter_async_context(each) for each in connections]
            senders = itertools.islice(itertools.cycle(opened), clients)
            await asyncio.gather(*(_call(s, supply, start + seconds, traffic) for s in senders))

    asyncio.run(run())
    traffic.seconds, traffic.cpu_seconds = time.perf_counter() - start, time.process_time() - cpu
    return traffic


def prepared(client: Client, files: list[bytes], for_grpc: bool) -> bytes:
    return _grpc_request(client, files) if for_grpc else _request(client, files)


def sender(client: Client, grpc_port: int | None) -> contextlib.AbstractAsyncContextManager[Send]:
    return _over_grpc(client, grpc_port) if grpc_port else _over_http(client)


async def _call(send: Send, supply: Iterator[Any], until: float, traffic: Traffic) -> None:
    def record(outcome: str, cause: str | None = None) -> None:
        waited = time.perf_counter() - sent
        traffic.outcomes[outcome] += 1
        traffic.longest_wait = max(traffic.longest_wait, waited)
        if cause is None:
            traffic.latencies.append(waited)
        else:
            traffic.errors[cause] += 1

    try:
        async with asyncio.timeout(until + GRACE_SECONDS - time.perf_counter()):
            while (sent := time.perf_counter()) < until and (request := next(supply, None)):
                if failure := await send(request):
                    record(*failure)
                    await asyncio.sleep(PAUSE_SECONDS)
                else:
                    record("answered")
    except TimeoutError:
        record("unanswered", f"no answer within {GRACE_SECONDS} s of the run's end")


def _request(client: Client, files: list[bytes]) -> bytes:
    url, (body, json_length) = urlsplit(client.url), infer_body(files)
    fields = {"Host": url.netloc, "Content-Length": len(body), **headers(json_length)}
    lines = [f"POST {url.path}/v2/models/{client.model}/infer HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in fields.items()]
    return "\r\n".join([*lines, "", ""]).encode() + body


@contextlib.asynccontextmanager
async def _over_http(client: Client) -> AsyncIterator[Send]:
    url, connection = urlsplit(client.url), None
    secure = url.scheme == "https"
    address: Any = url.hostname, url.port or (443 if secure else 80)

    async def send(request: bytes) -> Failure | None:
        nonlocal connection
        try:
            if connection is None or connection.transport.is_closing():
                connect = asyncio.get_running_loop().create_connection
                _, connection = await connect(_Connection, *address, ssl=secure)
            status, body = await connection.send(request)
        except OSError as error:
            if connection is not None:
                connection.transport.abort()
            return "closed", f"{client.url}: cannot be reached: {error}"
        if status == 200:
            return None
        refusal = Refused(client.url, status, error_in(body, "no cause was given"))
        return "refused", FULL if refusal.overloaded else str(refusal)

    try:
        yield send
    finally:
        if connection is not None:
            connection.transport.abort()


def _grpc_request(client: Client, files: list[bytes]) -> bytes:
    try:
        from tritonclient.grpc import service_pb2
    except (ImportError, RuntimeError) as error:  # the second is tritonclient's own
        raise BicrclError("--protocol grpc needs pip install 'bicrcl[client]'") from error
    body, json_length = infer_body(files)
    request = service_pb2.ModelInferRequest(
        model_name=client.model, raw_input_contents=[body[json_length:]]
    )
    request.inputs.add(name="image", datatype="BYTES", shape=[len(files), 1])
    return request.SerializeToString()


@contextlib.asynccontextmanager
async def _over_grpc(client: Client, port: int) -> AsyncIterator[Send]:
    import grpc

    url, options = urlsplit(client.url), [("grpc.enable_http_proxy", 0)]
    target = f"[{url.hostname}]:{port}" if ":" in str(url.hostname) else f"{url.hostname}:{port}"
    metadata = [(name.lower(), value) for name, value in headers(None).items()]
    if url.scheme == "https":
        channel = grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(), options)
    else:
        channel = grpc.aio.insecure_channel(target, options)
    infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

    async def send(request: bytes) -> Failure | None:
        try:
            await infer(request, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            if "maximum queue size" in (cause := str(error.details())):
                return "refused", FULL
            lost = error.code() == grpc.StatusCode.UNAVAILABLE
            return "closed" if lost else "refused", f"{target}: {error.code().name}: {cause}"
        return None

    async with channel:
        yield send
