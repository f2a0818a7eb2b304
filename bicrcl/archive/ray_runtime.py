"""Starting Ray, or joining it, so that it contacts nothing but the cluster that was named.

Left to itself, Ray listens on every interface, finds its address by way of a public DNS server's,
and asks three clouds' metadata services where it runs, even with its usage statistics off.
"""

import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from bicrcl.errors import BicrclError
from bicrcl.utils.blame import blaming
from bicrcl.utils.hardware import cores
from bicrcl.utils.storage import remove_abandoned, scratch_folder

LOCAL = "local"
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    # In spite of its name, this keeps a node on the loopback address on any system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
OWN_CLUSTER = {
    # Other users of this machine can reach a loopback port, and Ray runs whatever it is sent.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_worker_niceness": "0",  # or on a busy machine the workers would hardly run
}
STORE_BYTES = 256 * 2**20  # for paths and rows; Ray would set aside a third of the memory
LONGEST_FOLDER = 16  # letters: Ray's sockets lie below it, and a socket's path is short


@contextmanager
def privately(**variables: str) -> Iterator[Any]:
    """The module `ray`. A node that it starts within this block stays on this machine."""
    with ExitStack() as undo:
        undo.callback(os.environ.update, dict(os.environ))
        undo.callback(os.environ.clear)
        os.environ.update(PRIVATE | variables)
        try:
            import ray
            import ray.data
        except ModuleNotFoundError as error:
            raise BicrclError("--ray needs Ray Data: pip install 'bicrcl[ray]'") from error
        # PRIVATE API OF RAY, which has no setting for either. If one is gone, nothing may start.
        with blaming(f"--ray: Ray {ray.__version__} cannot be kept private", AttributeError):
            for owner, name, value in (
                # The program may have imported Ray before `PRIVATE` was set.
                (ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
                # Every head starts this process, even with no dashboard, and it asks the clouds.
                (ray._private.node.Node, "start_api_server", lambda *_, **__: None),
            ):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        yield ray


@contextmanager
def node_options(cpus: int, model_bytes: int = 0) -> Iterator[tuple[dict[str, Any], str]]:
    """Those of a node on this machine, and a folder for its logs and sockets."""
    parent = Path(tempfile.gettempdir())
    parent = parent if len(str(parent)) <= LONGEST_FOLDER else Path("/tmp")
    remove_abandoned("bicrcl-ray-*", parent)
    with scratch_folder("bicrcl-ray-", parent=parent) as folder:
        options = {"num_cpus": cpus, "object_store_memory": STORE_BYTES + model_bytes}
        # Of a TPU, Ray would ask a metadata service.
        yield options | {"include_dashboard": False, "resources": {"TPU": 0}}, str(folder)


@contextmanager
def connected(address: str, model_bytes: int) -> Iterator[Any]:
    with ExitStack() as stack:
        ray = stack.enter_context(privately(**OWN_CLUSTER if address == LOCAL else {}))
        # Or it would print a warning about Ray Data's own actors. `privately` undoes this.
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
        if ray.is_initialized():
            if address != "auto":
                raise BicrclError('this program has already started Ray; ray="auto" uses that one')
            yield ray
            return
        options: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
        if address == LOCAL:
            own, folder = stack.enter_context(node_options(cores(), model_bytes))
            options |= own | {"_temp_dir": folder}
        elif address != "auto":
            _check_reachable(address)
        stack.callback(ray.shutdown)
        failures = OSError, RuntimeError, ValueError, ray.exceptions.RayError
        with blaming(f"--ray {address}", *failures):
            ray.init(address, **options)
        stack.callback(logging.getLogger("ray.data").setLevel, logging.getLogger("ray.data").level)
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        yield ray


def _check_reachable(address: str) -> None:
    """Ray would go on trying for minutes."""
    try:
        if "://" in address or not (found := urlsplit(f"//{address}")).hostname or not found.port:
            raise ValueError
        with blaming(f"--ray {address}: cannot be reached"):
            socket.create_connection((found.hostname, found.port), timeout=10).close()
    except ValueError:
        raise BicrclError(
            f"--ray takes local, auto or the head's HOST:PORT, not {address!r}; run the command on "
            "one of the cluster's nodes"
        ) from None
