"""A real Triton server, on loopback, and its clients."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from bicrcl.errors import BicrclError
from bicrcl.runtime.client import Client
from bicrcl_export.service.serve.install import ensure_triton, installed_triton
from bicrcl_export.service.serve.server import allow_many_connections
from support import executable, free_ports, some_pixels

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
def plain_triton(*repositories):
    """`tritonserver` as its user starts it, but for the addresses. Yields the ports, and why each
    model that it refused was refused."""
    triton = installed_triton(TRITON) if TRITON else ensure_triton()
    ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
    arguments = [triton.home / "bin" / "tritonserver"]
    arguments += [f"--model-repository={repository}" for repository in repositories]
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


@contextlib.contextmanager
def relay_before(behind, files=4096, limit=3_000_000, **constants):
    """A relay before these ports. Yields its process and its own ports."""
    allow_many_connections()
    script = f"""
import resource, sys, uvloop
resource.setrlimit(resource.RLIMIT_NOFILE, ({files}, {files}))
from bicrcl_export.service.serve import relay, uploads
for module in (relay, uploads):
    vars(module).update({ {"WAIT_SECONDS": 60} | constants })
uvloop.run(relay.run({limit}, *map(int, sys.argv[1:])))
"""
    with contextlib.ExitStack() as stack:
        own = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
            for _ in CLIENTS
        ]
        descriptors = [port.fileno() for port in own]
        arguments = map(str, [*descriptors, behind["http"], behind["grpc"]])
        process = subprocess.Popen([sys.executable, "-c", script, *arguments], pass_fds=descriptors)
        stack.enter_context(process)
        stack.callback(process.kill)
        yield process, dict(zip(CLIENTS, (port.getsockname()[1] for port in own), strict=True))


def eventually(check, seconds=120):
    """What `check` returns, once that is true and no error. The limit only ends a hang."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(BicrclError):
            if found := check():
                return found
        time.sleep(0.1)
    raise TimeoutError


def infer(ports, protocol, images, model="bicrcl", outputs=None, **options):
    """`images` are files, or an array of pixels."""
    module = CLIENTS[protocol]
    if isinstance(images, np.ndarray):
        tensor, model = module.InferInput("pixels", images.shape, "UINT8"), f"{model}_pixels"
    else:
        tensor = module.InferInput("image", [len(images), 1], "BYTES")
        data = [image if isinstance(image, bytes) else Path(image).read_bytes() for image in images]
        images = np.array(data, object)[:, None]
    tensor.set_data_from_numpy(images)
    outputs = outputs and [*map(module.InferRequestedOutput, outputs)]
    with module.InferenceServerClient(f"127.0.0.1:{ports[protocol]}") as client:
        return client.infer(model, [tensor], outputs=outputs, **options)


def stated(response):
    """The standard `model_version` of a response, and the names of its outputs."""
    found = response.get_response()
    found = found if isinstance(found, dict) else response.get_response(as_json=True)
    return found["model_version"], [output["name"] for output in found["outputs"]]


def assert_takes_standard_calls(ports, files, version=1, model="bicrcl"):
    """Any of the outputs can be asked for, and the version is stated and can be pinned."""
    client = Client(f"http://127.0.0.1:{ports['http']}")
    entries = [client.call(f"models/{name}") for name in (model, f"{model}_pixels")]
    assert [entry["versions"] for entry in entries] == [[str(version)]] * 2
    names = [output["name"] for output in entries[0]["outputs"]]
    subsets = [[name] for name in names] + [names[::2], names[1::3]]
    pixels = some_pixels(2, entries[1]["inputs"][0]["shape"][1])
    for protocol, images in itertools.product(CLIENTS, (files[:2], pixels)):
        ask = partial(infer, ports, protocol, images, model)
        whole = ask(model_version=str(version))
        for subset in subsets:
            number, given = stated(part := ask(subset))
            assert (number, sorted(given)) == (str(version), sorted(subset))
            for name in subset:
                found, expected = part.as_numpy(name), whole.as_numpy(name)
                if expected.dtype.kind == "f":  # other clients may have shared the batch
                    np.testing.assert_allclose(found, expected, 1e-3, 1e-3)
                else:
                    assert found.tolist() == expected.tolist()
        with pytest.raises(InferenceServerException, match="version"):
            ask(model_version="2" if version == 1 else "1")


def assert_same_answers(response, expected, version=1):
    def column(name):
        return response.as_numpy(name).tolist()

    assert column("label") == [[r["label"].encode()] for r in expected]
    assert column("classes") == [[name.encode() for name in r["probabilities"]] for r in expected]
    assert column("version") == [[version]] * len(expected)
    assert stated(response)[0] == str(version)
    for name in ("radical_ran", "learners_differ", "unfamiliar"):
        assert column(name) == [[bool(r[name])] for r in expected]
    rows = [list(r["probabilities"].values()) for r in expected]
    np.testing.assert_allclose(column("probabilities"), rows, atol=1e-4)
    for name in ("confidence", "disagreement", "unfamiliarity"):
        np.testing.assert_allclose(column(name), [[r[name] or 0] for r in expected], 1e-3, 1e-3)
