"""The package as a whole: its help, its installs, and the documented commands."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import bicrcl
from serving import TRITON_FLAGS, needs_triton
from support import CLASSES, COMMANDS, ROOT, command, free_ports, write_classes

PACKAGES = {"bicrcl": ROOT, "bicrcl_export": ROOT / "export", "bicrcl_bench": ROOT / "bench"}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_imports_nothing_heavy(name):
    done = command(name, "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert f"Example: {name} " in done.stdout
    assert not re.search(r"\| +(numpy|torch|onnxruntime|matplotlib)$", done.stderr, re.M)
    assert command(name, "--version").stdout == f"bicrcl {bicrcl.__version__}\n"


def shell_blocks(page):
    """All but the first, which installs."""
    return re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / page).read_text())[1:]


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


@needs_triton
def test_the_small_install_predicts_and_serves_and_names_what_it_lacks(
    run, bundle, files, tmp_path
):
    (line,) = re.findall(r"pip install \./triton_models", (ROOT / "README.md").read_text())
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", env := tmp_path / "env"], check=True
    )
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", env / "bin" / "python"]
    subprocess.run([*pip, *line.split()[1:], "--no-compile"], cwd=ROOT, check=True)
    size = sum(file.stat().st_size for file in env.rglob("*") if file.is_file())
    assert size < 340e6  # pip itself and the bytecode add 60 MB
    (work := tmp_path / "work").mkdir()
    script = f"""
        bicrcl-predict {bundle} {files[0]}
        bicrcl-serve {bundle} > serve.log &
        until grep -q Ready serve.log; do kill -0 $!; sleep 0.2; done
        bicrcl-predict http://127.0.0.1:8000 {files[0]}
        bicrcl-predict {run} {files[0]} || echo status $?
        bicrcl-export {run} --out bundle || echo status $?
    """
    output = run_script(script, work, env / "bin")
    assert output.count(f"\t{CLASSES[0]}\t") == 2
    assert len(re.findall(r"error: this needs \w+, .*pip install \..*\nstatus 2", output)) == 2


def test_the_small_install_asks_for_the_same_versions():
    whole, small = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "triton_models")
    )
    assert set(small["dependencies"]) < set(whole["dependencies"])
    assert small["scripts"] == whole["scripts"]


@needs_triton
def test_the_readme_runs_from_a_wheel_outside_the_checkout(backbone, data, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    alone = ["--no-deps", "--no-index"]
    subprocess.run(
        [*pip, "wheel", *alone, "--no-build-isolation", "-w", tmp_path, ROOT], check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert {f"{name}/py.typed" for name in PACKAGES} <= set(zipfile.ZipFile(wheel).namelist())
    subprocess.run([*pip, "install", *alone, "--target", site, wheel], check=True)
    shutil.copytree(data, (work := tmp_path / "work") / "blood")
    write_classes(work / "new_cells", ["gnu"], 12)
    shutil.copy(next((data / "test" / CLASSES[0]).iterdir()), work / "cell.jpg")
    script = shell_blocks("README.md")[0].replace("--tasks 4", f"--tasks 4 --backbone {backbone}")
    script, serve = script.rstrip().rsplit("\n", 1)
    script += f"""
        python -c 'from bicrcl_export.bundle import steps as r; print(r.triton_models())'
        {serve.partition("#")[0]} > serve.log &
        until grep -q Ready serve.log; do kill -0 $!; sleep 0.2; done
        {shell_blocks("README.md")[1]}
        until grep -q "Serving version 2" serve.log; do kill -0 $!; sleep 0.2; done
    """
    output = run_script(script, work, site / "bin", PYTHONPATH=str(site), HF_HUB_OFFLINE="1")
    assert f"{site}/bicrcl_triton_models" in output
    assert output.count(f"cell.jpg\t{CLASSES[0]}") == 2


@needs_triton
def test_the_tutorial_runs_as_written(real_data, tmp_path):
    (work := tmp_path / "work").mkdir()
    output = run_script("".join(shell_blocks("docs/tutorial.md")), work)
    assert "Passed: no tested class fell" in output
    flagged = [int(n) for n in re.findall(r"(\d+) of \d+ images are unfamiliar", output)]
    assert flagged[0] > 2 * flagged[1]
    assert "version 3 is refused" in output and "labelled 5 contradict the model" in output
    assert "Version 2 is live again" in output and "Version 5 forgot 1 images" in output
    assert "9.png\t9\t" in output and "44.png\t7\t" in output
