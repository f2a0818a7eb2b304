import re

import pytest

from scripts import run_script, shell_blocks
from serving import needs_triton
from support import FINDINGS, findings_table


@pytest.mark.slow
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


@pytest.mark.slow
@needs_triton
def test_the_guide_to_findings_runs_as_written(backbone, tmp_path):
    *old, new = FINDINGS
    work = tmp_path / "work"
    findings_table(work, old, 80)
    findings_table(work, FINDINGS, 80, "reference")
    rows = [line.split(",") for line in findings_table(work, key="clinic").read_text().split("\n")]
    (work / "clinic.csv").write_text("\n".join(",".join(row[::2]) for row in rows))
    labelled = [f"{image},{int(new in found)},{who}" for image, found, who in rows[1:-1]]
    (work / "nodules.csv").write_text("\n".join([f"image,{new},patient", *labelled]))
    script = "".join(shell_blocks("docs/guides/findings.md", 0))
    tiny = f"--preset fast --backbone {backbone} --depth all"
    output = run_script(script.replace("--preset fast", tiny), work)
    assert re.search(r"(?m)^group,findings,.*refer", output) and "Version 2 is live" in output
    said = dict(re.findall(r"(?m)^\S*(clinic\d+\.png)\t([^\t\n]*)", output))
    right = [(new in said[image]) == (new in found) for image, found, _ in rows[1:-1]]
    assert sum(right) > 0.85 * len(right)
