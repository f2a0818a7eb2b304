"""Set up NVIDIA's Triton server from PyPI, once, in the user's cache.

The `nvidia-pytriton` wheel holds a real `tritonserver`. Its Python backend needs NumPy 1, so the
server gets a small environment of its own.
"""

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
from bicrcl.progress import log
from bicrcl_export.repository import triton_models

SERVER_WHEEL = "nvidia-pytriton==0.7.0"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
NEWEST_PYTHON = (3, 12)  # NumPy 1 has no wheel for a later one


@dataclass(frozen=True)
class Triton:
    root: Path

    @property
    def home(self) -> Path:
        return self.root / "server" / "pytriton" / "tritonserver"

    @property
    def binary(self) -> Path:
        return self.home / "bin" / "tritonserver"

    @property
    def backends(self) -> Path:
        return self.home / "backends"

    @property
    def python(self) -> Path:
        return self.root / "env" / "bin" / "python"

    def environment(self) -> dict[str, str]:
        """The Python backend takes its packages from the first `python` on PATH."""
        variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
        libraries = sysconfig.get_config_var("LIBDIR")
        for name, first in (("PATH", self.python.parent), ("LD_LIBRARY_PATH", libraries)):
            variables[name] = os.pathsep.join(filter(None, [str(first), variables.get(name)]))
        return variables


def ensure_triton() -> Triton:
    if sys.platform != "linux" or sys.version_info[:2] > NEWEST_PYTHON:
        raise BicrclError(
            f"bicrcl-serve needs Linux and Python 3.11 or 3.12, not {platform.system()} and "
            f"{PYTHON}; NVIDIA's Triton container can serve the bundle's triton/ folder"
        )
    # The same Pillow as here, so that the server decodes to the very same pixels.
    pillow = importlib.metadata.version("pillow")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bicrcl"
    name = f"{SERVER_WHEEL.replace('==', '-')}-python{platform.python_version()}-pillow{pillow}"
    triton = Triton(cache.resolve() / name)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache / f"{name}.lock"):
            if not ((triton.root / "complete").exists() and triton.python.exists()):
                _install(triton, pillow)
            _install_backend(triton)
    except OSError as error:
        raise BicrclError(f"{cache}: cannot set up Triton: {error}; set XDG_CACHE_HOME") from error
    return triton


def _install(triton: Triton, pillow: str) -> None:
    log.info("First use: installing Triton into %s", triton.root)
    shutil.rmtree(triton.root, ignore_errors=True)
    pip = [str(triton.python), "-m", "pip", "install"]
    for command in (
        [sys.executable, "-m", "venv", str(triton.root / "env")],
        [*pip, "numpy<2", "onnxruntime", f"pillow=={pillow}"],
        [*pip, "--no-deps", "--target", str(triton.root / "server"), SERVER_WHEEL],
    ):
        done = subprocess.run(command, capture_output=True, text=True, env=triton.environment())
        if done.returncode:
            raise BicrclError(
                f"setting up Triton failed; it needs PyPI once. `{' '.join(command)}` said:\n"
                + (done.stderr or done.stdout)[-2000:]
            )
    stub = triton.home / "python_backend_stubs" / PYTHON / "triton_python_backend_stub"
    Path(shutil.copy(stub, triton.backends / "python")).chmod(0o755)
    triton.binary.chmod(0o755)
    # Serving must not write into the bundle, and the backend ignores PYTHONDONTWRITEBYTECODE.
    packages = triton.root / "env" / "lib" / f"python{PYTHON}" / "site-packages"
    (packages / "no_bytecode.pth").write_text("import sys; sys.dont_write_bytecode = True\n")
    (triton.root / "complete").touch()


def _install_backend(triton: Triton) -> None:
    """At every start, since it changes with this package and not with the server."""
    folder = triton.backends / "onnxruntime"
    folder.mkdir(exist_ok=True)
    draft = shutil.copyfile(triton_models() / "onnxruntime_backend.py", folder / "draft")
    draft.replace(folder / "model.py")
