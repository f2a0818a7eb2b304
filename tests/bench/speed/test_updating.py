import pytest

from bicrcl_bench.cli import text
from support import CLASSES, command, json_lines, write_classes


@pytest.mark.slow
def test_the_first_and_the_last_update_are_measured(backbone, tmp_path):
    data = write_classes(tmp_path / "data", CLASSES[:2], 41)
    flags = ["--learnt", 30, "--lesson", 8, "--reference", 20, "--backbone", backbone, "--json"]
    flags += ["--updates", 4, "--between", 2, "--folder", tmp_path / "kept"]
    command("bicrcl-bench", "update", data, *flags, "--prepare")
    assert (
        "other data or flags"
        in command(
            "bicrcl-bench", "update", data, *flags[:2], *flags[4:], "--lesson", 7, status=2
        ).stderr
    )
    (report,) = json_lines(command("bicrcl-bench", "update", data, *flags))
    rows = report["results"]
    assert [(row["update"], row["images"]) for row in rows] == [(1, 38), (4, 62)]
    assert rows[1]["live_bytes"] < rows[1]["disk_bytes"] < 2.1 * rows[1]["live_bytes"]
    assert text.updates(report).startswith("update")


def test_too_few_images_are_refused_before_anything_is_learnt(data):
    assert "takes 740 training images" in command("bicrcl-bench", "update", data, status=2).stderr
