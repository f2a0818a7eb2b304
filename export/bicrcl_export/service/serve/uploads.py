"""How large a request may be, how long it may take to arrive, and how many bytes all may hold.

The relay's HTTP and gRPC connections share one `Room`. A request takes its place there before it is
read, at the size that its header states, and keeps it until it is answered.
"""

import asyncio
import math
import time
import zlib
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

MB = 10**6
MAX_REQUEST_MB = 100  # unless set: 64 images of 1.5 MB, or a 16-bit mammogram in base64
LEAST_ROOM = 200 * MB
SMALL, SPARE = MB, 40 * MB  # small requests have some more room, which large ones cannot fill
IDLE_SECONDS = 30  # that an upload may be silent, or wait for room
YIELD_SECONDS = 5  # after which a silent upload gives way to one that needs its room
WATCH_SECONDS = 0.25


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, cause: str) -> None:
        self.status, self.cause = status, cause


FULL = Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "Exceeds maximum queue size")  # Triton's own words
STALLED = Refusal(HTTPStatus.REQUEST_TIMEOUT, "the request stopped arriving; send it again")


class Upload:
    """One request's bytes. `resume` ends its wait for room. `refuse` must also release it."""

    def __init__(
        self, room: "Room", resume: Callable[[], None], refuse: Callable[[Refusal], None]
    ) -> None:
        self.room, self.resume, self.refuse = room, resume, refuse
        self.heard = time.monotonic()
        self._sent = self._inflated = 0  # bytes so far
        self.first = b""  # its first byte that is not white space
        self._stated: int | None = 0
        self._inflater: Any = None

    def expect(self, length: int | None, compressed: bool) -> None:
        """What its header says."""
        self.room.check(length or 0)
        self._stated = length
        if compressed:
            self._inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # gzip or deflate

    def count(self, data: bytes) -> None:
        """Triton would inflate it whatever the size, so that is tried here, and nothing kept."""
        self._sent += len(data)
        self.room.check(self._sent)
        if self._inflater is None:
            return self._add(data)
        try:
            while not self._inflater.eof and (piece := self._inflater.decompress(data, MB)):
                self._add(piece)
                data = self._inflater.unconsumed_tail
        except zlib.error:
            raise Refusal(HTTPStatus.BAD_REQUEST, "the request cannot be decompressed") from None

    @property
    def size(self) -> int:
        return max(self._sent, self._inflated)

    @property
    def need(self) -> int:
        if self._stated is not None:
            return self._stated
        return SMALL if self.size <= SMALL else self.room.limit

    @property
    def silence(self) -> float:
        return time.monotonic() - self.heard

    def _add(self, data: bytes) -> None:
        self.first = self.first or data.lstrip()[:1]
        self._inflated += len(data)
        self.room.check(self._inflated)


class Room:
    def __init__(self, limit: int) -> None:
        self.limit, self._free = limit, max(2 * limit, LEAST_ROOM)
        self._held: dict[Upload, int] = {}
        self._waiting: set[Upload] = set()

    def check(self, size: int) -> None:
        if size > self.limit:
            raise Refusal(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"the request is over this server's limit of {self.limit // MB} MB; send fewer "
                "images at a time, or raise the limit with bicrcl-serve --max-request-mb",
            )

    def admit(self, upload: Upload) -> bool:
        """Whether the rest of it may come now. If not, it must stay with the client and wait."""
        more = upload.need - self._held.get(upload, 0)
        lacking = more - self._free - SPARE * (upload.need <= SMALL)
        if more > 0 and lacking > 0 and not self._close_stalled(lacking):
            self._waiting.add(upload)
            return False
        self._hold(upload, upload.need)
        return True

    def finish(self, upload: Upload) -> None:
        """It is whole, so it cannot stall."""
        upload.heard = math.inf
        self._hold(upload, upload.size)

    def release(self, upload: Upload) -> None:
        self._hold(upload, 0)
        del self._held[upload]
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._admit_waiting)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            self._admit_waiting()
            for upload in {*self._held, *self._waiting}:
                if upload.silence > IDLE_SECONDS:
                    upload.refuse(FULL if upload in self._waiting else STALLED)

    def _hold(self, upload: Upload, size: int) -> None:
        self._free -= size - self._held.get(upload, 0)
        self._held[upload] = size
        self._waiting.discard(upload)

    def _admit_waiting(self) -> None:
        """The smallest first, so that an image need not wait behind a crowd of larger uploads."""
        for upload in sorted(self._waiting, key=lambda upload: (upload.need, upload.heard)):
            if not self.admit(upload):
                break
            upload.heard = time.monotonic()
            upload.resume()

    def _close_stalled(self, lacking: int) -> bool:
        """The longest silent first, and none unless that makes enough room."""
        stalled = [u for u in self._held if u.silence > YIELD_SECONDS and u not in self._waiting]
        if sum(self._held[upload] for upload in stalled) < lacking:
            return False
        for upload in sorted(stalled, key=lambda upload: upload.heard):
            if lacking > 0:
                lacking -= self._held[upload]
                upload.refuse(STALLED)
        return True
