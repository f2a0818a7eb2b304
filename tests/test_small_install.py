"""`pip install ./triton_models`."""

import re
import subprocess
import sys
import tomllib

import pytest

from scripts import run_script
from serving import needs_triton
from support import CLASSES, ROOT


@pytest.mark.slow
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
