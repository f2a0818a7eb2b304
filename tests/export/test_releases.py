import contextlib
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

import bicrcl
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.versions import Version
from bicrcl_export import export, releases
from support import command, contents, json_lines


def release(bundle, *arguments, **options):
    return command("bicrcl-release", bundle, *arguments, **options)


def states(bundle):
    return {row["version"]: row["state"] for row in releases.list_versions(bundle)}


def in_repository(bundle):
    return {int(path.name.rpartition("_v")[2]) for path in (bundle / "triton").glob("*_v*")}


def test_stage_evaluate_promote_roll_back_and_prune(staged, data):
    assert (states(staged), in_repository(staged)) == ({1: "live", 2: "staged"}, {1})
    assert "gnu" not in bicrcl.load(staged).classes
    (scores,) = json_lines(command("bicrcl-eval", f"{staged}@2", data, "--json"))
    assert "gnu" in scores["classes"]
    assert release(staged, "prune", "--keep", 0).stdout == "Removed versions: none\n"

    assert release(staged, "promote").stdout == "Version 2 is live\n"
    assert "gnu" in bicrcl.load(staged).classes
    for entry in ("bicrcl", "bicrcl_pixels"):
        assert "_v1" not in (staged / "triton" / entry / "config.pbtxt").read_text()
    assert "no staged version" in release(staged, "promote", status=2).stderr
    assert releases.prune(staged, keep=1) == []

    assert "version 1 does not know gnu" in release(staged, "rollback").stderr
    assert "_v2" not in (staged / "triton" / "bicrcl" / "config.pbtxt").read_text()
    assert "no earlier" in release(staged, "rollback", status=2).stderr
    assert release(staged, "list").stdout.splitlines()[2].split()[:4] == ["2", "old", "7", "int8"]

    assert release(staged, "prune").stdout == "Removed versions: 2\n"
    assert not [path for path in staged.rglob("*") if "v2" in path.name or path.stem == "2"]
    with pytest.raises(BicrclError, match="has no version 2; it has 1"):
        bicrcl.load(f"{staged}@2")


def test_an_update_inherits_options_and_never_reuses_a_number(staged, run):
    releases.promote(Version.find(f"{staged}@2"))
    releases.roll_back(staged)
    releases.prune(staged, 0)
    made = export(run, staged, update=True, learners="conservative")
    assert (made["version"], made["precision"], made["learners"]) == (3, "fp32", "conservative")
    assert (states(staged), in_repository(staged)) == ({1: "old", 3: "live"}, {1, 3})
    assert releases.prune(staged, 0) == [1]
    assert in_repository(staged) == {3}


@pytest.mark.parametrize(
    "victim", ["encoder/1/model.onnx", "labels/1/settings.json", "heads/config.pbtxt"]
)
def test_a_damaged_version_cannot_be_promoted(staged, victim):
    version, (step, _, name) = Version.find(f"{staged}@2"), victim.partition("/")
    path = version.folder(step) / name
    if path.suffix == ".pbtxt":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-9] + b"damaged!!")
    before = contents(staged / "triton")
    with pytest.raises(CheckFailed, match=f"nothing was changed.*{path.name}"):
        releases.promote(version)
    assert (contents(staged / "triton"), Version.find(staged).number) == (before, 1)


def test_a_damaged_live_version_can_be_rolled_back(staged):
    releases.promote(version := Version.find(f"{staged}@2"))
    version.manifest.write_text("{")
    assert "error" in releases.list_versions(staged)[1]
    assert releases.roll_back(staged).number == 1
    assert in_repository(staged) == {1}


def test_a_failed_update_leaves_nothing(staged, run, monkeypatch):
    before = contents(staged)
    full = Mock(side_effect=OSError(28, "No space left on device"))
    monkeypatch.setattr("bicrcl_export.choice.write_encoder", full)
    with pytest.raises(BicrclError, match="cannot be written: No space"):
        export(run, staged, update=True)
    assert contents(staged) == before


def test_a_promotion_that_is_cut_short_anywhere_leaves_a_whole_version(
    staged, tmp_path, files, monkeypatch
):
    def until(moves, move):
        def limited(*paths):
            if not moves:
                raise KeyboardInterrupt
            moves.pop()
            return move(*paths)

        return limited

    for moves in range(100):
        bundle, left = shutil.copytree(staged, tmp_path / str(moves)), [None] * moves
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            for name in ("rename", "replace"):
                patch.setattr(Path, name, until(left, getattr(Path, name)))
            releases.promote(Version.find(f"{bundle}@2"))
            break
        assert "label" in bicrcl.load(bundle).predict(files[0])[0]
        config = (bundle / "triton" / "bicrcl" / "config.pbtxt").read_text()
        named = [line.split('"')[1] for line in config.splitlines() if "model_name" in line]
        assert all((bundle / "triton" / step).is_dir() for step in named)
        releases.promote(Version.find(f"{bundle}@2"))
        assert json.loads((bundle / "bundle.json").read_text())["history"] == [1]
    assert 5 < moves < 99


def test_one_writer_at_a_time_and_no_accidental_overwrite(staged, run):
    with releases.writing(staged):
        assert "another command" in release(staged, "promote", status=2).stderr
    with pytest.raises(BicrclError, match="--update adds a version"):
        export(run, staged)
    with pytest.raises(BicrclError, match="cannot rename"):
        export(run, staged, update=True, name="other")
