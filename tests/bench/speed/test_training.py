import pytest

from bicrcl_bench.cli import text
from bicrcl_bench.speed.training import RECIPE
from support import command, json_lines


@pytest.mark.slow
def test_a_preset_is_timed_beside_the_recipe(backbone, data):
    flags = ["--tasks", 2, "--presets", "fast", "--backbone", backbone, "--json"]
    (report,) = json_lines(command("bicrcl-bench", "train", data, *flags))
    recipe, ours = report["results"]
    assert (recipe["method"], ours["method"]) == (RECIPE, "fast")
    assert text.training(report).splitlines()[1].endswith(" -")  # the recipe saves no run
    assert ours["speedup"] == recipe["seconds"] / ours["seconds"]
    assert min(recipe["accuracy"], ours["accuracy"]) > 80
    assert 0 < ours["bytes"] < ours["peak_memory_bytes"]


def test_a_wrong_preset_is_refused_before_anything_is_timed(data):
    done = command("bicrcl-bench", "train", data, "--presets", "default,fats", status=2)
    assert "'fast'" in done.stderr and "Timing" not in done.stderr
