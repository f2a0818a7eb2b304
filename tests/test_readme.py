import shutil
import subprocess
import sys
import zipfile

import pytest

from scripts import run_script, shell_blocks
from serving import needs_triton
from support import CLASSES, ROOT, write_classes

PACKAGES = ["bicrcl", "bicrcl_export", "bicrcl_bench"]


@needs_triton
@pytest.mark.slow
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
