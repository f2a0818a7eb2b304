"""A real Triton server, on loopback, and its clients."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

from bicrcl.errors import BicrclError
from bicrcl.runtime.client import Client
from bicrcl_export.serve.install import ensure_triton, installed_triton
from support import executable, free_ports

TRITON = Path(home) if (home := os.environ.get("BICRCL_TEST_TRITON")) else None
TRITON_FLAGS = [f"--triton={TRITON}"] if TRITON else []
needs_triton = pytest.mark.skipif(
    not TRITON and (sys.platform != "linux" or sys.version_info >= (3, 13)),
    reason="Triton from PyPI needs Linux and Python 3.11 or 3.12",
)
CLIENTS = {"http": tritonclient.http, "grpc": tritonclient.grpc}


@contextlib.contextmanager
def serve(bundle, *extra, **options):
    ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
    flags = [f"--{service}-port={port}" for service, port in ports.items()]
    arguments = [executable("bicrcl-serve"), bundle, *flags, *TRITON_FLAGS, *map(str, extra)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            assert process.stdout.readline().startswith("Ready")
            yield process, ports
        finally:
            process.terminate()


@contextlib.contextmanager
def plain_triton(repository):
    """`tritonserver` as its user starts it, but for the addresses. Yields the ports, and why each
    model that it refused was refused."""
    triton = installed_triton(TRITON) if TRITON else ensure_triton()
    ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
    arguments = [triton.home / "bin" / "tritonserver", f"--model-repository={repository}"]
    arguments += [f"--backend-directory={triton.home / 'backends'}", "--exit-on-error=false"]
    arguments += ["--log-info=false", "--exit-timeout-secs=1"]
    if not TRITON:  # a Python backend would need a second process for each model to do that
        arguments += ["--disable-auto-complete-config"]
    for service, port in ports.items():
        arguments += [f"--{service}-address=127.0.0.1", f"--{service}-port={port}"]
    with subprocess.Popen(arguments, env=triton.environment) as process:
        try:
            client = Client(f"http://127.0.0.1:{ports['http']}")
            index = eventually(lambda: client.call("repository/index", b"{}"))
            yield ports, {m["name"]: m.get("reason") for m in index if m.get("state") != "READY"}
        finally:
            process.terminate()


def eventually(check, seconds=120):
    """What `check` returns, once that is true and no error. The limit only ends a hang."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(BicrclError):
            if found := check():
                return found
        time.sleep(0.1)
    raise TimeoutError


def infer(ports, protocol, images):
    module = CLIENTS[protocol]
    tensor = module.InferInput("image", [len(images), 1], "BYTES")
    data = [image if isinstance(image, bytes) else Path(image).read_bytes() for image in images]
    tensor.set_data_from_numpy(np.array(data, object)[:, None])
    with module.InferenceServerClient(f"127.0.0.1:{ports[protocol]}") as client:
        return client.infer("bicrcl", [tensor])


def assert_same_answers(response, expected, version=1):
    def column(name):
        return response.as_numpy(name).tolist()

    assert column("label") == [[r["label"].encode()] for r in expected]
    assert column("classes") == [[name.encode() for name in r["probabilities"]] for r in expected]
    assert column("version") == [[version]] * len(expected)
    for name in ("radical_ran", "learners_differ", "unfamiliar"):
        assert column(name) == [[r[name]] for r in expected]
    rows = [list(r["probabilities"].values()) for r in expected]
    np.testing.assert_allclose(column("probabilities"), rows, atol=1e-4)
    for name in ("confidence", "disagreement", "unfamiliarity"):
        np.testing.assert_allclose(column(name), [[r[name] or 0] for r in expected], 1e-3, 1e-3)
