"""Run Triton on a bundle, from start-up, through new versions, to a clean stop."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.runtime.client import Client
from bicrcl.runtime.versions import Version, read_index, split_version, stamp
from bicrcl.utils.blame import blaming
from bicrcl.utils.checksums import BUNDLE_MANIFEST
from bicrcl.utils.progress import log
from bicrcl.utils.storage import remove_abandoned, scratch_folder
from bicrcl.utils.validation import PathLike
from bicrcl_export.bundle.locking import recover_if_possible
from bicrcl_export.service.following import successor
from bicrcl_export.service.serve.install import Triton, ensure_triton, installed_triton
from bicrcl_export.service.serve.repository_manager import (
    LOAD_SECONDS,
    POLL_SECONDS,
    RepositoryManager,
    polling,
)
from bicrcl_export.service.serve.uploads import MAX_REQUEST_MB, MB
from bicrcl_export.service.serve.watchdog import Watchdog

STOP_SECONDS = 10
WATCH_SECONDS = 0.25
PR_SET_PDEATHSIG = 1
PREFIX = "bicrcl-serve-"
SHARED_MEMORY = Path("/dev/shm")
RELAY = "bicrcl_export.service.serve.relay"
RELAYED = ("http", "grpc")
# The Triton from PyPI has no backend for a GPU, but would warn at length that it finds none.
QUIET = ("--allow-gpu-metrics=false", "--allow-vertex-ai=false", "--log-warning=false")


@dataclass(frozen=True)
class Address:
    host: str
    ports: dict[str, int]  # for "http", "grpc" and "metrics"

    @classmethod
    def free(cls) -> "Address":
        """Three unused ports on loopback."""
        with contextlib.ExitStack() as stack:
            held = {
                service: stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                for service in ("http", "grpc", "metrics")
            }
            return cls("127.0.0.1", {service: s.getsockname()[1] for service, s in held.items()})

    def of(self, service: str) -> str:
        """Where a client on this machine finds the service."""
        return f"{'127.0.0.1' if self.host == '0.0.0.0' else self.host}:{self.ports[service]}"


class Server:
    """Triton, on `private` ports of loopback, and the relay that holds the public ones.

    It can be started again, on the same ports.
    """

    process: subprocess.Popen[bytes]
    relay: subprocess.Popen[bytes]

    def __init__(
        self,
        triton: Triton,
        manager: RepositoryManager,
        address: Address,
        private: Address,
        limit: int,
    ) -> None:
        self.triton, self.manager, self.limit = triton, manager, limit
        self.address, self.private = address, private
        self._running = contextlib.ExitStack()

    @property
    def live(self) -> Version:
        assert self.manager.live is not None
        return self.manager.live

    @property
    def url(self) -> str:
        return f"http://{self.address.of('http')}/v2/models/{self.live.name}"

    def start(self, version: Version) -> None:
        """Until the version has passed the proof, the HTTP and gRPC ports are shut."""
        manager = self.manager
        manager.withdraw(version)
        environment = self.triton.environment | {"BICRCL_SERVE_ROOT": str(manager.root)}
        command = _command(self.triton, manager, self.address, self.private)
        self.process = _spawn(command, env=environment)
        self._running.callback(_free_shared_memory, manager.root)
        self._running.callback(_stop, self.process)
        proof = manager.prepare_proof(version)
        _wait_until_up(self.process, manager.client, version)
        manager.admit(version, proof)
        with _listen(self.address, "http") as http, _listen(self.address, "grpc") as grpc:
            public = [http.fileno(), grpc.fileno()]
            arguments = map(str, [self.limit, *public, *map(self.private.ports.get, RELAYED)])
            self.relay = _spawn([sys.executable, "-P", "-m", RELAY, *arguments], pass_fds=public)
        self._running.callback(_stop, self.relay)
        self._watchdog = Watchdog(self.process, self.relay, manager)
        self._watchdog.start()
        self._running.callback(self._watchdog.close)

    def close(self) -> None:
        self._running.close()

    def follow(self, path: PathLike) -> Iterator[Version]:
        """Serve whichever version `path` names, until Triton stops. Yields each new one."""
        index, seen = split_version(path)[0] / BUNDLE_MANIFEST, None
        while self.process.poll() is None or self._watchdog.tripped:
            if self._watchdog.tripped:
                self.close()
                self.start(self.live)
                log.info("Triton answers again")
                seen = None  # the stop may have cut a swap short
            with contextlib.suppress(OSError, BicrclError):  # the next round tries again
                self.manager.retire_idle()
            # A version that failed is tried again only when it is promoted again.
            if (now := stamp(index)) != seen:
                seen = now
                try:
                    checksum = self.manager.copy_of(self.live).manifest.digest
                    if wanted := successor(path, self.live.number, checksum):
                        self.manager.swap(wanted)
                        yield wanted
                except (OSError, BicrclError) as error:
                    log.warning("still serving version %d. %s", self.live.number, error)
            time.sleep(WATCH_SECONDS)


@contextlib.contextmanager
def serving(
    path: PathLike,
    address: Address,
    home: Path | Triton | None = None,
    decoders: int | None = None,
    max_request_mb: int = MAX_REQUEST_MB,
) -> Iterator[Server]:
    """Yield a server that has passed the proof. `home` names an installed Triton.

    If the live version cannot be served, the one before it is: a restart must not end a service.
    """
    wanted, (bundle, pinned) = Version.find(path), split_version(path)
    earlier = [] if pinned else read_index(bundle).history[-1:]
    _check_ports(address)
    allow_many_connections()
    remove_abandoned(f"{PREFIX}*", first=_free_shared_memory)
    recover_if_possible(bundle)
    triton = installed_triton(home) if isinstance(home, Path) else home or ensure_triton()
    start = partial(_started, triton, address, decoders, max_request_mb * MB)
    with contextlib.ExitStack() as stack:
        try:
            server = stack.enter_context(start(wanted))
        except BicrclError as error:
            if not earlier:
                raise
            log.warning("going back to version %d. %s", earlier[0], error)
            server = stack.enter_context(start(wanted.sibling(earlier[0])))
        yield server


@contextlib.contextmanager
def _started(
    triton: Triton, address: Address, decoders: int | None, limit: int, version: Version
) -> Iterator[Server]:
    with scratch_folder(PREFIX) as root:
        private = Address.free()
        while set(private.ports.values()) & set(address.ports.values()):
            private = Address.free()
        client = Client(f"http://{private.of('http')}/v2/models/{version.name}")
        manager = RepositoryManager(root, client, triton.gpus, decoders, triton.stand_in)
        manager.place(version)
        if not triton.gpus:
            log.info(
                "Starting Triton on the CPU; its messages about a missing CUDA driver do no harm"
            )
        with contextlib.closing(Server(triton, manager, address, private, limit)) as server:
            server.start(version)
            yield server


def allow_many_connections() -> None:
    """Each is an open file, of which a process may often have only 1,024 unless it asks."""
    if sys.platform == "linux":
        import resource  # Windows has none, and may still measure a server elsewhere

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _spawn(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    prctl = ctypes.CDLL(None).prctl  # looked up here: after a fork, another thread may hold a lock
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=sys.__stderr__,
        start_new_session=True,
        # Stop with this process, even if it is killed outright.
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
        **options,
    )


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS + 5)
    finally:  # a second Ctrl-C cuts the wait short
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _free_shared_memory(root: Path) -> None:
    """That of the Python steps, which outlives a Triton that is killed."""
    for region in SHARED_MEMORY.glob(f"{root.name}-*"):
        region.unlink(missing_ok=True)


def _command(
    triton: Triton, manager: RepositoryManager, address: Address, private: Address
) -> list[str]:
    command = [
        str(triton.home / "bin" / "tritonserver"),
        f"--model-repository={manager.repository}",
        f"--backend-directory={triton.home / 'backends'}",
        # In this mode Triton refuses every request to load or unload a model.
        "--model-control-mode=poll",
        f"--repository-poll-secs={POLL_SECONDS}",
        "--strict-readiness=false",  # a version that is still loading must not mark us unready
        f"--exit-timeout-secs={STOP_SECONDS}",
        "--backend-config=python,shm-default-byte-size=4194304",
        f"--backend-config=shm-region-prefix-name={manager.root.name}-",
        "--disable-auto-complete-config",
        "--log-info=false",
        *QUIET * triton.stand_in,
    ]
    if not manager.gpu_pool:
        # With no pool, what passes between steps lies in pinned memory. From the GPU's, a CPU step
        # would copy it on the null stream, which waits for the encoder and holds up its next batch.
        command += [f"--cuda-memory-pool-byte-size={gpu}:0" for gpu in range(triton.gpus)]
    for service in address.ports:
        at = private if service in RELAYED else address
        command += [f"--{service}-address={at.host}", f"--{service}-port={at.ports[service]}"]
    return command


def _check_ports(address: Address) -> None:
    if len(set(address.ports.values())) < len(address.ports):
        raise BicrclError("the HTTP, gRPC and metrics ports must differ")
    for service in address.ports:
        _listen(address, service).close()


def _listen(address: Address, service: str) -> socket.socket:
    port, advice = address.ports[service], f"choose another --{service}-port or --host"
    with blaming(f"cannot listen on {address.host}:{port}", advice=advice):
        return socket.create_server((address.host, port), backlog=socket.SOMAXCONN)


def _wait_until_up(process: subprocess.Popen[bytes], client: Client, version: Version) -> None:
    """Triton opens its ports once it has loaded the whole repository, and stops if it cannot."""
    for _ in polling(LOAD_SECONDS):
        if process.poll() is not None:
            raise CheckFailed(f"{version}: Triton stopped while loading it; its messages are above")
        with contextlib.suppress(BicrclError):
            client.call("")
            return
    raise CheckFailed(f"Triton did not answer within {LOAD_SECONDS} s")
