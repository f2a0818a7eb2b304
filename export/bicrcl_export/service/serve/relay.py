"""The public ports. They take any number of connections, within the limits of `uploads.py`.

Few HTTP requests go through to Triton at once. It hands each reply to its connection's thread
through a socket that holds 278 of them, and drops those that do not fit, so their clients wait for
ever. It has no setting for that, and more threads do not help, as connections that arrive one by
one all go to the first.

This file is a program of its own, so that it has a core's worth of Python to itself. httptools does
all the parsing of HTTP.
"""

import asyncio
import json
import resource
import signal
import socket
import sys
import time
from collections import deque
from http import HTTPStatus
from typing import Any, NamedTuple

import httptools
import uvloop

from bicrcl_export.service.serve.grpc_relay import Channel
from bicrcl_export.service.serve.uploads import FULL, Refusal, Room, Upload

# Connections to Triton, each with at most one reply on its way. Health checks and other reads have
# their own, so that they never wait behind images.
MOST_POSTS, MOST_READS = 256, 8
SPARE_FILES = MOST_POSTS + MOST_READS + 32
WAIT_SECONDS = 5  # for one of those connections
CLOSING_SECONDS = 10  # that a refused client may be silent, and gRPC calls may delay a stop
HEAD_BYTES = 2**20
COMPRESSED = (b"gzip", b"deflate")
JSON_LENGTH = b"inference-header-content-length"
SETTLED_HERE = (b"content-length", b"transfer-encoding", b"expect", b"upgrade", b"connection")
GONE = Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "Triton cannot be reached; try again")
MALFORMED = Refusal(HTTPStatus.BAD_REQUEST, "this is not an HTTP request that Triton takes")
WHAT_TO_SEND = (
    "send JSON with the file in base64, and not a form or a bare file: "
    '{"inputs":[{"name":"image","shape":[1,1],"datatype":"BYTES","data":["BASE64"]}]}'
)


class Request(NamedTuple):
    method: bytes
    parts: list[bytes | bytearray]  # the head and the body
    keep_alive: bool
    upload: Upload


def reply_to(refusal: Refusal) -> bytes:
    """In the form of Triton's own errors."""
    body, status = json.dumps({"error": refusal.cause}), refusal.status
    head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def as_the_last(reply: bytes) -> bytes:
    return reply.replace(b"\r\n", b"\r\nConnection: close\r\n", 1)


class Upstream(asyncio.Protocol):
    """A connection to Triton, for one request at a time. httptools calls the `on_` methods.

    Requests go in HTTP/1.1, in which Triton states the length of every reply.
    """

    transport: Any
    _reply: asyncio.Future[tuple[bytes, bool]]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self._parser = transport, httptools.HttpResponseParser(self)
        self._parts: list[bytes] = []
        self._reply = asyncio.Future()

    def send(self, request: Request) -> asyncio.Future[tuple[bytes, bool]]:
        """Triton's reply as it came, and whether it leaves the connection open."""
        self._reply = asyncio.Future()
        if self.transport.is_closing():
            self.connection_lost(None)
        else:
            self.transport.writelines(request.parts)
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._parts.append(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.transport.abort()

    def on_message_complete(self) -> None:
        if not (keep_alive := self._parser.should_keep_alive()):
            self.transport.close()
        self._reply.set_result((b"".join(self._parts), keep_alive))
        self._parts = []

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._reply.done():
            self._reply.set_result((reply_to(GONE), False))


class Pool:
    """At most `size` connections to Triton, which requests get in their order of arrival."""

    def __init__(self, port: int, size: int) -> None:
        self._port, self._turns, self._closed = port, asyncio.Semaphore(size), False
        self._idle: list[Upstream] = []

    async def ask(self, request: Request) -> tuple[bytes, bool]:
        try:
            async with asyncio.timeout(WAIT_SECONDS if self._turns.locked() else None):
                await self._turns.acquire()
        except TimeoutError:
            return reply_to(FULL), True
        try:
            upstream = await self._connection()
            reply = await upstream.send(request)
            self._idle.append(upstream)
            if self._closed:
                upstream.transport.close()
            return reply
        except OSError:
            return reply_to(GONE), False
        finally:
            self._turns.release()

    def close(self) -> None:
        """Triton does not stop while a connection to it is open."""
        self._closed = True
        for upstream in self._idle:
            upstream.transport.close()

    async def _connection(self) -> Upstream:
        while self._idle:
            if not (upstream := self._idle.pop()).transport.is_closing():
                return upstream
        connect = asyncio.get_running_loop().create_connection
        return (await connect(Upstream, "127.0.0.1", self._port))[1]


class Relay:
    """What the clients' connections share."""

    def __init__(self, port: int, room: Room) -> None:
        self.room = room
        self.posts, self.reads = Pool(port, MOST_POSTS), Pool(port, MOST_READS)
        self.quiet: dict[Caller, None] = {}  # with no whole request; the longest silent is first
        self.busy: dict[Caller, asyncio.Task[None]] = {}
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_callers = max(files - SPARE_FILES, files // 2)

    def admit(self, caller: "Caller") -> None:
        """Near the limit on open files, the connection that has been silent longest gives way."""
        self.quiet[caller] = None
        if len(self.quiet) + len(self.busy) > self._most_callers:
            del self.quiet[oldest := next(iter(self.quiet))]
            oldest.transport.abort()

    async def close(self) -> None:
        self.posts.close()
        self.reads.close()
        await asyncio.gather(*self.busy.values())


class Caller(asyncio.Protocol):
    """A client's HTTP connection. A request takes its turn only once it is whole, so slow senders
    and idle connections hold up no one."""

    transport: Any

    def __init__(self, relay: Relay) -> None:
        self._relay, self._parser = relay, httptools.HttpRequestParser(self)
        self._requests: deque[Request] = deque()
        self._upload: Upload | None = None  # the request that is arriving
        self._refusal: Refusal | None = None  # the last reply, after those that are owed
        self._closing: asyncio.TimerHandle | None = None
        self._since_body = 0  # bytes

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport
        self._relay.admit(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._relay.quiet.pop(self, None)
        self._drop_upload()

    def eof_received(self) -> bool:
        """A client may close its half of the connection, and still wait for the reply."""
        if self._requests and not self._refusal:
            self._requests[-1] = self._requests[-1]._replace(keep_alive=False)
        return bool(self._requests)

    def data_received(self, data: bytes) -> None:
        if self._refusal:
            return self._close_once_silent()
        if self in self._relay.quiet:
            self._relay.quiet[self] = self._relay.quiet.pop(self)
        self._since_body += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # The parser stops at an offer of HTTP/2, which we decline: it starts again without it.
            if self._parser.get_method() == b"CONNECT":
                return self._refuse(MALFORMED)
            head = self._head(self._parser.get_http_version(), b"upgrade")
            self._parser = httptools.HttpRequestParser(self)
            return self.data_received(head + b"\r\n" + data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            raised = error.__context__  # by an `on_` method
            return self._refuse(raised if isinstance(raised, Refusal) else MALFORMED)
        if self._since_body > HEAD_BYTES:
            self._refuse(MALFORMED)
        elif upload := self._upload:
            upload.heard = time.monotonic()
            if not self._relay.room.admit(upload):
                self.transport.pause_reading()

    def on_message_begin(self) -> None:
        self._drop_upload()
        self._upload = Upload(self._relay.room, self._resume, self._refuse)
        self._url, self._body = b"", bytearray()
        self._headers: list[tuple[bytes, bytes]] = []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._upload is not None
        fields = {name: value.strip() for name, value in reversed(self._headers)}  # as Triton does
        length = None if b"transfer-encoding" in fields else int(fields.get(b"content-length", 0))
        self._upload.expect(length, compressed=fields.get(b"content-encoding") in COMPRESSED)
        if b"expect" in fields and not self._requests:  # curl's, before a large body
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        assert self._upload is not None
        self._upload.count(body)
        self._body += body
        self._since_body = 0

    def on_message_complete(self) -> None:
        parser, relay, upload = self._parser, self._relay, self._upload
        if upload is None or parser.should_upgrade():
            return
        infers = parser.get_method() == b"POST" and self._url.endswith(b"/infer")
        # With this header, Triton itself knows which part of the body is JSON, if any.
        if infers and upload.first != b"{" and JSON_LENGTH not in dict(self._headers):
            raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, WHAT_TO_SEND)
        # In HTTP/1.0, Triton leaves out an empty reply's length, even if it then stays connected.
        keep_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        head = self._head("1.1", *SETTLED_HERE) + b"Content-Length: %d\r\n\r\n" % len(self._body)
        self._requests.append(Request(parser.get_method(), [head, self._body], keep_alive, upload))
        relay.room.finish(upload)
        self._upload, self._body, self._since_body = None, bytearray(), 0
        if self in relay.busy:
            self.transport.pause_reading()  # it sends ahead of its replies
        else:
            relay.quiet.pop(self, None)
            relay.busy[self] = asyncio.create_task(self._answer())

    def _head(self, version: str, *without: bytes) -> bytes:
        method = self._parser.get_method()
        lines = [b"%b: %b\r\n" % pair for pair in self._headers if pair[0] not in without]
        return b"%b %b HTTP/%b\r\n%b" % (method, self._url, version.encode(), b"".join(lines))

    async def _answer(self) -> None:
        """If the client leaves, its turn still lasts until Triton has replied."""
        relay, transport = self._relay, self.transport
        while self._requests and not transport.is_closing():
            pool = relay.posts if self._requests[0].method == b"POST" else relay.reads
            reply, keep_alive = await pool.ask(self._requests[0])
            relay.room.release((request := self._requests.popleft()).upload)
            if not transport.is_closing():
                transport.write(reply if request.keep_alive else as_the_last(reply))
            if not (request.keep_alive and keep_alive):
                transport.close()
        while self._requests:
            relay.room.release(self._requests.popleft().upload)
        del relay.busy[self]
        if not transport.is_closing():
            relay.quiet[self] = None
            transport.resume_reading()
            if self._refusal:
                self._refuse(self._refusal)

    def _refuse(self, refusal: Refusal) -> None:
        """What still comes is thrown away. To close on it would destroy the reply on its way."""
        self._refusal = refusal
        self._drop_upload()
        if not (self._requests or self.transport.is_closing()):
            self.transport.write(as_the_last(reply_to(refusal)))
            self.transport.write_eof()
            self.transport.resume_reading()
            self._close_once_silent()

    def _close_once_silent(self) -> None:
        if self._closing:
            self._closing.cancel()
        if not self._requests:
            loop = asyncio.get_running_loop()
            self._closing = loop.call_later(CLOSING_SECONDS, self.transport.abort)

    def _resume(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def _drop_upload(self) -> None:
        if self._upload is not None:
            self._relay.room.release(self._upload)
            self._upload, self._body = None, bytearray()


async def run(limit: int, http: int, grpc: int, triton_http: int, triton_grpc: int) -> None:
    """`http` and `grpc` are descriptors of listening sockets, and Triton's are its ports.

    It runs until SIGTERM, after which the requests that have arrived still get their replies.
    """
    loop, stopping, room = asyncio.get_running_loop(), asyncio.Event(), Room(limit)
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    relay, channels = Relay(triton_http, room), set[Channel]()
    ports = {http: lambda: Caller(relay), grpc: lambda: Channel(room, triton_grpc, channels)}
    servers = [
        await loop.create_server(new, sock=socket.socket(fileno=port), backlog=socket.SOMAXCONN)
        for port, new in ports.items()
    ]
    async with asyncio.TaskGroup() as tasks:  # a fault in the watch must end the program
        watching = tasks.create_task(room.watch())
        await stopping.wait()
        watching.cancel()
    for server in servers:
        server.close()
    for channel in channels:
        channel.stop_new_calls()
    deadline = time.monotonic() + CLOSING_SECONDS
    await relay.close()
    while any(channel.calls for channel in channels) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


if __name__ == "__main__":
    uvloop.run(run(*map(int, sys.argv[1:])))
