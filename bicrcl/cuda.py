"""The little of CUDA that TensorRT engines need, through NVIDIA's bindings and with no PyTorch."""

from functools import cache
from typing import Any, NamedTuple

from bicrcl.errors import BicrclError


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
