"""The package as a whole: its imports, its help, and the documented commands."""

import ast
import contextlib
import graphlib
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
from support import CLASSES, ROOT, command, free_ports, write_classes

PACKAGES = {"bicrcl": ROOT, "bicrcl_export": ROOT / "export", "bicrcl_bench": ROOT / "bench"}
COMMANDS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]


def imports():
    """Each module with those of ours that it imports, at the top or later, but not for types."""
    files = {
        ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): file
        for package, root in PACKAGES.items()
        for file in (root / package).rglob("*.py")
    }
    for module, file in files.items():
        tree, found = ast.parse(file.read_text()), set()
        tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                named = (f"{node.module}.{alias.name}" for alias in node.names)
                found |= {name if name in files else node.module for name in named}
        yield module, found & files.keys()


def test_imports_run_one_way():
    graph, rank = dict(imports()), list(PACKAGES).index
    for module, used in graph.items():
        assert all(rank(u.split(".")[0]) <= rank(module.split(".")[0]) for u in used), module
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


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
        python -c 'from bicrcl_export.repository import triton_models; print(triton_models())'
        {serve.partition("#")[0]} > serve.log &
        until grep -q Ready serve.log; do kill -0 $!; sleep 0.2; done
        bicrcl-predict http://127.0.0.1:8000 cell.jpg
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
    assert "Version 1 is live again" in output
