import re

import pytest

from scripts import run_script, shell_blocks
from serving import needs_triton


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
