"""Run the shell blocks of a page as a reader would."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from serving import TRITON_FLAGS
from support import ROOT, free_ports


def shell_blocks(page, first=1):
    """Usually all but the first, which installs."""
    return re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / page).read_text())[first:]


def run_script(script, folder, *path, **variables):
    """On free ports in place of the default ones. Returns stdout."""
    ports = free_ports(3)
    flags = "--http-port {} --grpc-port {} --metrics-port {}".format(*ports)
    script = script.replace("bicrcl-serve ", f"bicrcl-serve {flags} {shlex.join(TRITON_FLAGS)} ")
    script = script.replace(":8000", f":{ports[0]}")
    path = [*path, Path(sys.executable).parent, os.environ["PATH"]]
    environment = os.environ | variables | {"PATH": os.pathsep.join(map(str, path))}
    output = folder.with_suffix(".log")
    with output.open("w") as log:
        process = subprocess.Popen(
            ["bash", "-ec", script],
            cwd=folder,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            assert process.wait(600) == 0, output.read_text()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
    return output.read_text()
