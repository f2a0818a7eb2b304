"""The package as a whole: its help, and what it needs of a machine."""

import os
import re
import subprocess
import sys

import pytest

import bicrcl
from support import COMMANDS, command


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_imports_nothing_heavy(name):
    done = command(name, "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert f"Example: {name} " in done.stdout
    assert not re.search(r"\| +(numpy|torch|onnxruntime|matplotlib)$", done.stderr, re.M)
    assert command(name, "--version").stdout == f"bicrcl {bicrcl.__version__}\n"


def test_predicting_needs_no_module_that_only_unix_has(bundle, files):
    unix = ["fcntl", "grp", "pwd", "resource", "termios", "pty", "syslog"]
    script = f"""import os, sys
sys.modules.update(dict.fromkeys({unix}))
del os.sched_getaffinity
import bicrcl, bicrcl.runtime.remote
from bicrcl.cli.predict import app
app()"""
    done = subprocess.run([sys.executable, "-c", script, bundle, files[0]], capture_output=True)
    assert b"\tant\t" in done.stdout, done.stderr


def test_threads_keep_to_the_cores_that_joblib_counts():
    """That count is within a container's quota, and within this variable."""
    script = "import torch; from bicrcl.nn.compute import Compute; torch.set_num_threads(4); "
    script += "Compute.choose('cpu', 'auto', training=True); assert torch.get_num_threads() == 1"
    environment = os.environ | {"LOKY_MAX_CPU_COUNT": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
