"""A real Triton server, on loopback, and its clients."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

from support import executable, free_ports

needs_triton = pytest.mark.skipif(
    sys.platform != "linux" or sys.version_info >= (3, 13),
    reason="Triton from PyPI needs Linux and Python 3.11 or 3.12",
)
CLIENTS = {"http": tritonclient.http, "grpc": tritonclient.grpc}


@contextlib.contextmanager
def serve(bundle, *extra, **options):
    ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
    flags = [f"--{service}-port={port}" for service, port in ports.items()]
    arguments = [executable("bicrcl-serve"), bundle, *flags, *map(str, extra)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            assert process.stdout.readline().startswith("Ready")
            yield process, ports
        finally:
            process.terminate()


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
