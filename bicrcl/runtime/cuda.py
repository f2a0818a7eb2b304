"""The little of CUDA that TensorRT engines need, through NVIDIA's bindings and with no PyTorch."""

import contextlib
import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from bicrcl.errors import BicrclError

NON_BLOCKING = 1  # a stream that neither waits for the null stream nor holds it up


class Gpu(NamedTuple):
    name: str
    sm: int  # the compute capability; an A100's is 80


@cache
def driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise BicrclError(
            "cuda-bindings is not installed; it comes with bicrcl[tensorrt]"
        ) from error
    return driver


def call(name: str, *arguments: object) -> Any:
    """A function of the driver's API. Returns its one result, if it has any."""
    status, *results = getattr(driver(), name)(*arguments)
    if int(status):
        raise BicrclError(f"CUDA's {name} failed with {getattr(status, 'name', status)}")
    return results[0] if results else None


def find_gpu() -> Gpu | None:
    """The first GPU that CUDA_VISIBLE_DEVICES leaves."""
    try:
        call("cuInit", 0)
        device = call("cuDeviceGet", 0)
    except (BicrclError, RuntimeError, OSError):  # no bindings, no driver or no device
        return None
    attributes = driver().CUdevice_attribute
    major, minor = (
        call("cuDeviceGetAttribute", attribute, device)
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = call("cuDeviceGetName", 128, device).partition(b"\0")[0].decode()
    return Gpu(name, 10 * major + minor)


def enter_context() -> None:
    """Give this thread the GPU's primary context, which every other library uses too."""
    call("cuCtxSetCurrent", _context())


@cache
def _context() -> object:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0))


class Buffer(NamedTuple):
    """A block on the device, and its twin in pinned memory, which is copied with no staging."""

    pinned: np.ndarray
    address: int

    def view(self, shape: Sequence[int]) -> np.ndarray:
        return self.pinned[: math.prod(shape)].reshape(tuple(shape))


class Stream:
    """A queue of work for the GPU. The memory and the graphs that it makes last as long as it."""

    def __init__(self) -> None:
        self.handle = int(call("cuStreamCreate", NON_BLOCKING))
        self._held: list[tuple[str, object]] = [("cuStreamDestroy", self.handle)]
        weakref.finalize(self, _release, self._held).atexit = False

    def allocate(self, size: int) -> int:
        self._held.append(("cuMemFree", address := int(call("cuMemAlloc", max(size, 1)))))
        return address

    def buffer(self, count: int, dtype: Any) -> Buffer:
        size = count * np.dtype(dtype).itemsize
        self._held.append(("cuMemFreeHost", start := int(call("cuMemHostAlloc", size, 0))))
        pinned = np.frombuffer((ctypes.c_byte * size).from_address(start), dtype)
        pinned[:] = 0
        return Buffer(pinned, self.allocate(size))

    def upload(self, buffer: Buffer, shape: Sequence[int]) -> None:
        part = buffer.view(shape)
        call("cuMemcpyHtoDAsync", buffer.address, part.ctypes.data, part.nbytes, self.handle)

    def download(self, buffer: Buffer, shape: Sequence[int]) -> None:
        part = buffer.view(shape)
        call("cuMemcpyDtoHAsync", part.ctypes.data, buffer.address, part.nbytes, self.handle)

    def wait(self) -> None:
        call("cuStreamSynchronize", self.handle)

    def capture(self, launch: Callable[[], None]) -> Callable[[], object]:
        """Record what `launch` puts on this stream. Returns what replays it, in one call."""
        mode = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", self.handle, mode)
        try:
            launch()
        finally:
            graph = call("cuStreamEndCapture", self.handle)
        self._held.append(("cuGraphDestroy", graph))
        self._held.append(("cuGraphExecDestroy", ready := call("cuGraphInstantiate", graph, 0)))
        return partial(call, "cuGraphLaunch", ready, self.handle)


def _release(held: list[tuple[str, object]]) -> None:
    with contextlib.suppress(BicrclError):  # after a fault on the device, every call fails
        enter_context()
        for function, handle in reversed(held):
            call(function, handle)
