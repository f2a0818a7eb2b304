"""Run Triton on a bundle, from start-up to a clean stop."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass

from bicrcl.bundle import Version
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.progress import log
from bicrcl_export.triton_install import Triton, ensure_triton

START_SECONDS = 300
STOP_SECONDS = 10
PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Address:
    host: str
    ports: dict[str, int]  # for "http", "grpc" and "metrics"

    def of(self, service: str) -> str:
        """Where a client on this machine finds the service."""
        return f"{'127.0.0.1' if self.host == '0.0.0.0' else self.host}:{self.ports[service]}"


@contextlib.contextmanager
def serving(version: Version, address: Address) -> Iterator[subprocess.Popen[bytes]]:
    """Yield the server's process once it has answered a real request."""
    _check_ports(address)
    triton = ensure_triton()
    log.info("Starting Triton on the CPU; its messages about a missing CUDA driver do no harm")
    server = subprocess.Popen(
        _command(triton, version, address),
        env=triton.environment(),
        stdin=subprocess.DEVNULL,
        stdout=sys.__stderr__,
        start_new_session=True,
        # Stop with this process, even if it is killed outright.
        preexec_fn=lambda: ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
    )
    try:
        _wait_for_answer(server, version, address)
        yield server
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(STOP_SECONDS + 5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _command(triton: Triton, version: Version, address: Address) -> list[str]:
    command = [
        str(triton.binary),
        f"--model-repository={version.repository.resolve()}",
        f"--backend-directory={triton.backends}",
        f"--exit-timeout-secs={STOP_SECONDS}",
        "--backend-config=python,shm-default-byte-size=4194304",
        "--disable-auto-complete-config",
        "--allow-gpu-metrics=false",
        "--allow-vertex-ai=false",
        "--log-info=false",
        "--log-warning=false",  # it warns at length that there is no GPU
    ]
    for service, port in address.ports.items():
        command += [f"--{service}-address={address.host}", f"--{service}-port={port}"]
    return command


def _check_ports(address: Address) -> None:
    if len(set(address.ports.values())) < len(address.ports):
        raise BicrclError("the HTTP, gRPC and metrics ports must differ")
    for service, port in address.ports.items():
        try:
            socket.create_server((address.host, port)).close()
        except OSError as error:
            raise BicrclError(
                f"cannot listen on {address.host}:{port}: {error.strerror}; "
                f"choose another --{service}-port or --host"
            ) from error


def _wait_for_answer(server: subprocess.Popen[bytes], version: Version, address: Address) -> None:
    """Triton can call itself ready with a Python step that dies on its first request."""
    pixel = "P3 1 1 255 128 128 128\n"  # a whole PPM image, in text that JSON can carry
    body = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1, 1], "data": [pixel]}]}
    url = f"http://{address.of('http')}/v2/models/{version.name}/infer"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None:
        try:
            direct.open(url, json.dumps(body).encode(), timeout=START_SECONDS).close()
            return
        except urllib.error.HTTPError as error:
            cause = error.read().decode(errors="replace")
            raise CheckFailed(
                f"{version.bundle}: Triton cannot answer a request: {cause}"
            ) from error
        except OSError as error:
            if time.monotonic() > deadline:
                raise CheckFailed(f"Triton did not answer within {START_SECONDS} s") from error
            time.sleep(0.2)
    raise CheckFailed(f"{version.bundle}: Triton stopped while loading it; its messages are above")
