"""Set up NVIDIA's Triton server from PyPI, once, in the user's cache.

The `nvidia-pytriton` wheel holds a real `tritonserver`. Its Python backend needs NumPy 1, so the
server gets a small environment of its own.
"""

import contextlib
import ctypes
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import filelock

from bicrcl.errors import BicrclError
from bicrcl.images import simd
from bicrcl.utils.blame import blaming
from bicrcl.utils.hardware import cache_folder
from bicrcl.utils.progress import log
from bicrcl.utils.storage import replace_file
from bicrcl_export.bundle.steps import triton_models

SERVER_WHEEL = "nvidia-pytriton==0.7.0"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
NEWEST_PYTHON = (3, 12)  # NumPy 1 has no wheel for a later one
IN_CONTAINER = Path("/opt/tritonserver")
INTERPRETER = Path("env", "bin", "python")


@dataclass(frozen=True)
class Triton:
    home: Path  # holds bin/ and backends/
    environment: dict[str, str]
    gpus: int = 0  # that it can use
    stand_in: bool = False  # whether its ONNX Runtime backend is ours, in Python


def installed_triton(home: Path) -> Triton:
    """A full build, such as /opt/tritonserver in NVIDIA's container."""
    if not os.access(home / "bin" / "tritonserver", os.X_OK):
        raise BicrclError(f"{home}: holds no bin/tritonserver; --triton names Triton's own folder")
    return Triton(home.resolve(), dict(os.environ), _count_gpus())


def _count_gpus() -> int:
    """From the driver itself: Triton can use a GPU with none of NVIDIA's Python packages."""
    count = ctypes.c_int()
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def _environment(root: Path) -> dict[str, str]:
    """The Python backend takes its packages from the first `python` on PATH."""
    variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
    libraries = sysconfig.get_config_var("LIBDIR")
    for name, first in (("PATH", (root / INTERPRETER).parent), ("LD_LIBRARY_PATH", libraries)):
        variables[name] = os.pathsep.join(filter(None, [str(first), variables.get(name)]))
    # With the weights in huge pages, the CPU spends less time on finding their addresses.
    variables.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    # The steps multiply only small matrices, after which BLAS's other threads would spin.
    return variables | {"OPENBLAS_NUM_THREADS": "1"}


def find_triton(home: Path | None) -> Triton | None:
    """The one named, the container's, or the one from PyPI if that needs no network."""
    if home is not None or IN_CONTAINER.is_dir():
        return installed_triton(home or IN_CONTAINER)
    try:
        return ensure_triton(install=False)
    except (BicrclError, ImportError):
        return None


def ensure_triton(install: bool = True) -> Triton:
    """The one from PyPI."""
    if sys.platform != "linux" or sys.version_info[:2] > NEWEST_PYTHON:
        raise BicrclError(
            f"bicrcl-serve needs Linux and Python 3.11 or 3.12, not {platform.system()} and "
            f"{PYTHON}; or run it in NVIDIA's container with --triton"
        )
    # The same versions as here, so that the server decodes to the very same pixels.
    packages = ["pillow", "pydicom", *[simd.PACKAGE] * simd.available()]
    pins = [f"{package}=={importlib.metadata.version(package)}" for package in packages]
    cache = cache_folder()
    name = "-".join([SERVER_WHEEL, f"python{platform.python_version()}", *pins]).replace("==", "")
    root = cache.resolve() / name
    triton = Triton(root / "server" / "pytriton" / "tritonserver", _environment(root), 0, True)
    if not install and not (root / "complete").exists():
        raise BicrclError("no Triton is installed")
    with blaming(f"{cache}: cannot set up Triton", advice="set XDG_CACHE_HOME"):
        cache.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache / f"{name}.lock"):
            if not ((root / "complete").exists() and (root / INTERPRETER).exists()):
                _install(root, triton, pins)
            _install_backend(triton)
    return triton


def _install(root: Path, triton: Triton, pins: list[str]) -> None:
    log.info("First use: installing Triton into %s", root)
    shutil.rmtree(root, ignore_errors=True)
    pip = [str(root / INTERPRETER), "-m", "pip", "install"]
    for command in (
        [sys.executable, "-m", "venv", str(root / "env")],
        [*pip, "numpy<2", "onnxruntime", "imagecodecs", "tifffile", *pins],
        [*pip, "--no-deps", "--target", str(root / "server"), SERVER_WHEEL],
    ):
        done = subprocess.run(command, capture_output=True, text=True, env=triton.environment)
        if done.returncode:
            raise BicrclError(
                f"setting up Triton failed; it needs PyPI once. `{' '.join(command)}` said:\n"
                + (done.stderr or done.stdout)[-2000:]
            )
    stub = triton.home / "python_backend_stubs" / PYTHON / "triton_python_backend_stub"
    Path(shutil.copy(stub, triton.home / "backends" / "python")).chmod(0o755)
    (triton.home / "bin" / "tritonserver").chmod(0o755)
    # Serving must not write into the bundle, and the backend ignores PYTHONDONTWRITEBYTECODE.
    packages = root / "env" / "lib" / f"python{PYTHON}" / "site-packages"
    (packages / "no_bytecode.pth").write_text("import sys; sys.dont_write_bytecode = True\n")
    (root / "complete").touch()


def _install_backend(triton: Triton) -> None:
    """At every start, since it changes with this package and not with the server."""
    folder = triton.home / "backends" / "onnxruntime"
    folder.mkdir(exist_ok=True)
    source = triton_models() / "onnxruntime_backend.py"
    replace_file(folder / "model.py", source.read_bytes(), folder)
