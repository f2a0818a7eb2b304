"""What this machine offers, found without PyTorch."""

import ctypes
import platform
from functools import cache
from pathlib import Path
from typing import Literal, get_args

from bicrcl.errors import BicrclError, suggestion

Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


def check_device(device: str) -> None:
    if device not in get_args(Device):
        raise BicrclError(f"unknown device {device!r}; {suggestion(device, get_args(Device))}")


@cache
def cores() -> int:
    """Those that this process may use, within a container's quota."""
    import joblib  # it is slow to import

    return joblib.cpu_count()


def cache_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("bicrcl")


def reuse_freed_memory() -> None:
    """Make glibc keep freed activations, which it would hand back and fault in for every layer.

    This affects the whole process, so the commands call it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 32 * 2**20)


def return_freed_memory() -> None:
    """To the system, before a peak. The gaps that glibc keeps are too small for large tensors."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cpu_name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def cpu_flags() -> set[str]:
    return set(_cpuinfo("flags").split())


def _cpuinfo(field: str) -> str:
    path = Path("/proc/cpuinfo")
    for line in path.read_text().splitlines() if path.exists() else []:
        name, _, value = line.partition(":")
        if name.strip() == field:
            return value.strip()
    return ""
