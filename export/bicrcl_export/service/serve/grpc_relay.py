"""The public gRPC port. Triton has no setting for a message's size, and takes up to 2 GB.

HTTP/2's frames (RFC 9113) pass through with their headers unread. The relay reads only the length
that leads each message, and does the flow control of requests itself: a client may send a message
once there is room for it, and Triton gets it once it is whole. To refuse one, the relay resets the
stream at Triton and answers the client.
"""

import asyncio
import struct
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple

from bicrcl_export.service.serve.uploads import Refusal, Room, Upload

DATA, HEADERS, RST_STREAM, SETTINGS, GOAWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 7, 8, 9
ACK, END_STREAM, END_HEADERS, PADDED = 1, 1, 4, 8  # flags
NO_ERROR, CANCEL = struct.pack(">I", 0), struct.pack(">I", 8)
INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE = 4, 5  # settings
FIRST_WINDOW, FRAME_BYTES = 2**16 - 1, 2**14  # their values until they are set
PREFACE_BYTES, HEAD_BYTES, PREFIX_BYTES = 24, 9, 5  # before the frames, a payload, and a message
WINDOW = 2**18  # what a client may send of a message before it has room
CONNECTION_WINDOW = 2**29  # the streams' windows are what limits a client
GRPC_STATUS = {
    HTTPStatus.BAD_REQUEST: 3,  # INVALID_ARGUMENT
    HTTPStatus.REQUEST_TIMEOUT: 4,  # DEADLINE_EXCEEDED
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: 8,  # RESOURCE_EXHAUSTED
    HTTPStatus.SERVICE_UNAVAILABLE: 14,  # UNAVAILABLE
}


class Frame(NamedTuple):
    kind: int
    flags: int
    stream: int
    payload: bytes

    def __bytes__(self) -> bytes:
        head = struct.pack(">IBI", len(self.payload) << 8 | self.kind, self.flags, self.stream)
        return head + self.payload


class Frames:
    """Cuts one direction of a connection into frames."""

    def __init__(self) -> None:
        self.unread = bytearray()
        self._block: list[Frame] = []

    def __iter__(self) -> Iterator[Frame]:
        """Those of one header block come together, since nothing may be sent between them."""
        while len(self.unread) >= HEAD_BYTES:
            first, flags, stream = struct.unpack_from(">IBI", self.unread)
            kind, end = first & 0xFF, HEAD_BYTES + (first >> 8)
            if len(self.unread) < end:
                return
            self._block.append(Frame(kind, flags, stream, bytes(self.unread[HEAD_BYTES:end])))
            del self.unread[:end]
            if kind not in (HEADERS, CONTINUATION) or flags & END_HEADERS:
                block, self._block = self._block, []
                yield from block

    @property
    def held(self) -> int:
        return len(self.unread) + sum(HEAD_BYTES + len(frame.payload) for frame in self._block)


@dataclass
class Call:
    """A stream, and how far its latest message has come."""

    upload: Upload | None = None
    message: bytearray = field(default_factory=bytearray)  # so far, with its prefix
    left: int = 0
    has_reply: bool = False
    credit: int = WINDOW  # what the client may still send
    allowed: int = 0  # what Triton will still take, beside its initial window
    queued: bytearray = field(default_factory=bytearray)  # for Triton
    has_ended: bool = False  # the client has sent all


class Channel(asyncio.Protocol):
    """A client's connection, which has one of its own to Triton. `channels` holds the open ones."""

    transport: Any

    def __init__(self, room: Room, port: int, channels: set["Channel"]) -> None:
        self._room, self._port, self._channels = room, port, channels
        self.calls: dict[int, Call] = {}
        self._behind: set[int] = set()  # streams that may have something to pass on
        self._credit, self._allowed = FIRST_WINDOW, FIRST_WINDOW  # as a call's
        self._initial_window = FIRST_WINDOW  # Triton's
        self._offered: deque[dict[int, int]] = deque()  # its settings, which hold once acknowledged
        self._requests, self._preface, self._last_stream = Frames(), PREFACE_BYTES, 0
        self._triton: Any = None  # once it has sent its settings, which must reach the client first
        self._outgoing = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport
        self._channels.add(self)
        self._connecting = asyncio.create_task(self._connect())

    def connection_lost(self, exc: Exception | None) -> None:
        self._channels.remove(self)
        self._connecting.cancel()
        for stream in list(self.calls):
            self._end(stream)

    def data_received(self, data: bytes) -> None:
        self._outgoing += (preface := data[: self._preface])
        self._preface -= len(preface)
        self._requests.unread += data[len(preface) :]
        if self._triton is None:
            return self.transport.pause_reading()
        for frame in self._requests:
            try:
                self._follow(frame)
            except Refusal as refusal:
                self._refuse(frame.stream, refusal)
        self._pass_on()
        if self._requests.held > WINDOW:
            self.transport.abort()

    def replies_received(self, triton: Any, frames: list[Frame]) -> None:
        if self.transport.is_closing() or not frames:
            return
        self.transport.write(b"".join(map(self._for_client, frames)))
        if self._triton is None:
            self._triton = triton
            self.transport.resume_reading()
        self.data_received(b"")

    def stop_new_calls(self) -> None:
        self._tell(Frame(GOAWAY, 0, 0, self._last_stream.to_bytes(4) + NO_ERROR))

    async def _connect(self) -> None:
        """Either connection ends the other."""
        connect = asyncio.get_running_loop().create_connection
        try:
            triton, _ = await connect(partial(Replies, self), "127.0.0.1", self._port)
        except OSError:
            return self.transport.abort()
        try:
            await asyncio.Future()
        finally:
            triton.abort()

    def _for_client(self, frame: Frame) -> bytes:
        """One of Triton's. What it says of flow control is for the relay alone."""
        kind, flags, stream, payload = frame
        call = self.calls.get(stream)
        if kind == WINDOW_UPDATE:
            if call:
                call.allowed += int.from_bytes(payload)
            elif stream == 0:
                self._allowed += int.from_bytes(payload)
            return b""
        if kind == SETTINGS and not flags & ACK:
            self._offered.append(dict(struct.iter_unpack(">HI", payload)))
            settings = self._offered[-1] | {
                INITIAL_WINDOW_SIZE: WINDOW,
                MAX_FRAME_SIZE: FRAME_BYTES,
            }
            payload = b"".join(struct.pack(">HI", *pair) for pair in settings.items())
        elif kind == RST_STREAM or (kind == HEADERS and flags & END_STREAM):
            self._end(stream)
        elif call:
            call.has_reply = True
            if not call.left:
                self._release(call)
        return bytes(Frame(kind, flags, stream, payload))

    def _follow(self, frame: Frame) -> None:
        """One of the client's."""
        kind, flags, stream, data = frame
        if kind == HEADERS and stream > self._last_stream:
            self.calls[stream], self._last_stream = Call(), stream
        elif kind == RST_STREAM:
            self._end(stream)
        elif kind == SETTINGS and flags & ACK and self._offered:
            settings = self._offered.popleft()
            self._initial_window = settings.get(INITIAL_WINDOW_SIZE, self._initial_window)
        if kind != DATA:
            self._outgoing += bytes(frame)
            return
        self._credit -= len(data)
        if call := self.calls.get(stream):
            call.credit, call.has_ended = call.credit - len(data), bool(flags & END_STREAM)
            if call.credit < 0:
                raise Refusal(HTTPStatus.BAD_REQUEST, "the client ignored flow control")
            if flags & PADDED and data:
                data = data[1 : len(data) - data[0]]
            self._behind.add(stream)
            while data:
                data = self._read(stream, data)

    def _read(self, stream: int, data: bytes) -> bytes:
        """Up to the end of a message. Returns the rest."""
        call = self.calls[stream]
        if call.upload is None or not call.left:
            wanted = PREFIX_BYTES - len(call.message)
            call.message, data = call.message + data[:wanted], data[wanted:]
            if len(call.message) < PREFIX_BYTES:
                return data
            self._release(call)
            compressed, call.left = struct.unpack(">?I", call.message)
            resume, refuse = partial(self._resume, stream), partial(self._refuse, stream)
            call.upload = Upload(self._room, resume, refuse)
            call.upload.expect(call.left, compressed)
        part, data = data[: call.left], data[call.left :]
        call.upload.heard, call.left = time.monotonic(), call.left - len(part)
        call.upload.count(part)
        call.message += part
        if not call.left:
            self._room.finish(call.upload)
            call.queued = call.queued + call.message if call.queued else call.message
            call.message = bytearray()
        return data

    def _pass_on(self) -> None:
        """Give Triton what it will take, and let the client send more where that was all."""
        for stream in sorted(self._behind):
            if call := self.calls.get(stream):  # making room for an earlier one may have ended it
                self._send_data(stream, call)
                if not call.queued:
                    self._behind.remove(stream)
                    self._give_credit(stream, call)
        if self._credit < CONNECTION_WINDOW // 2:
            self._update_window(0, CONNECTION_WINDOW)
            self._credit += CONNECTION_WINDOW
        self._flush()

    def _send_data(self, stream: int, call: Call) -> None:
        while True:
            window = min(self._allowed, self._initial_window + call.allowed, FRAME_BYTES)
            data = bytes(call.queued[: max(window, 0)])
            del call.queued[: len(data)]
            self._allowed, call.allowed = self._allowed - len(data), call.allowed - len(data)
            is_last = call.has_ended and not call.queued
            if data or is_last:
                self._outgoing += bytes(Frame(DATA, END_STREAM * is_last, stream, data))
            if is_last or not data:
                return

    def _give_credit(self, stream: int, call: Call) -> None:
        if call.has_ended or (call.upload and call.left and not self._room.admit(call.upload)):
            return
        if call.credit < max(call.left, WINDOW // 2):
            self._update_window(stream, call.left + WINDOW - call.credit)
            call.credit = call.left + WINDOW

    def _update_window(self, stream: int, more: int) -> None:
        self._tell(Frame(WINDOW_UPDATE, 0, stream, more.to_bytes(4)))

    def _tell(self, frame: Frame) -> None:
        if not self.transport.is_closing():
            self.transport.write(bytes(frame))

    def _resume(self, stream: int) -> None:
        self._give_credit(stream, self.calls[stream])

    def _refuse(self, stream: int, refusal: Refusal) -> None:
        fields = {"grpc-status": str(GRPC_STATUS[refusal.status]), "grpc-message": refusal.cause}
        if not self.calls[stream].has_reply:
            fields = {":status": "200", "content-type": "application/grpc"} | fields
        block = b"".join(b"\0" + _literal(name) + _literal(text) for name, text in fields.items())
        self._tell(Frame(HEADERS, END_STREAM | END_HEADERS, stream, block))
        self._tell(Frame(RST_STREAM, 0, stream, NO_ERROR))
        self._outgoing += bytes(Frame(RST_STREAM, 0, stream, CANCEL))
        self._flush()
        self._end(stream)

    def _flush(self) -> None:
        outgoing, self._outgoing = self._outgoing, bytearray()
        if outgoing and not self._triton.is_closing():
            self._triton.write(outgoing)

    def _end(self, stream: int) -> None:
        self._behind.discard(stream)
        if call := self.calls.pop(stream, None):
            self._release(call)

    def _release(self, call: Call) -> None:
        if call.upload is not None:
            self._room.release(call.upload)
            call.upload = None


class Replies(asyncio.Protocol):
    """A channel's connection to Triton."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._frames = channel, Frames()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self._channel.transport.close()

    def data_received(self, data: bytes) -> None:
        self._frames.unread += data
        self._channel.replies_received(self._transport, list(self._frames))


def _literal(text: str) -> bytes:
    """Up to 254 letters, in the form of HPACK (RFC 7541) that leaves its shared table as it is."""
    length = [len(text)] if len(text) < 127 else [127, len(text) - 127]
    return bytes(length) + text.encode()
