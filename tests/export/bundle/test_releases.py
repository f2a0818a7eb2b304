import contextlib
import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

import bicrcl
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.runtime.versions import Version
from bicrcl_export import export
from bicrcl_export.bundle import locking, publishing, releases
from bicrcl_export.bundle.releases import states
from support import command, contents, json_lines


def release(bundle, *arguments, **options):
    return command("bicrcl-release", bundle, *arguments, **options)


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

    assert "will no longer know gnu" in release(staged, "rollback").stderr
    assert "_v2" not in (staged / "triton" / "bicrcl" / "config.pbtxt").read_text()
    assert "no earlier" in release(staged, "rollback", status=2).stderr
    listed = release(staged, "list").stdout
    assert re.search(r"\n2 +old +2\d{3}-\d\d-\d\d \d\d:\d\d +7 +int8", listed)
    assert "2: from a run that is not on record; learnt 84 images: " in listed

    assert release(staged, "prune").stdout == "Removed versions: 2\n"
    assert not [path for path in staged.rglob("*") if "v2" in path.name or path.stem == "2"]
    with pytest.raises(BicrclError, match="has no version 2; it has 1"):
        bicrcl.load(f"{staged}@2")


def test_an_update_inherits_options_and_never_reuses_a_number(staged, run):
    releases.promote(f"{staged}@2")
    releases.rollback(staged)
    releases.prune(staged, 0)
    made = export(run, staged, update=True, learners="conservative")
    assert (made["version"], made["precision"], made["learners"]) == (3, "int8", "conservative")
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
        releases.promote(version.bundle, version.number)
    assert (contents(staged / "triton"), Version.find(staged).number) == (before, 1)


def test_a_damaged_live_version_can_be_rolled_back(staged):
    version = Version.find(f"{staged}@2")
    releases.promote(version.bundle, version.number)
    version.manifest_path.write_text("{")
    assert "error" in releases.list_versions(staged)[1]
    assert releases.rollback(staged) == 1
    assert in_repository(staged) == {1}


def test_a_failed_update_leaves_nothing(staged, run, monkeypatch):
    before = contents(staged)
    full = Mock(side_effect=OSError(28, "No space left on device"))
    monkeypatch.setattr("bicrcl_export.selection.write_encoder", full)
    with pytest.raises(BicrclError, match="cannot be written: No space"):
        export(run, staged, update=True)
    assert contents(staged) == before


class Killed(BaseException):
    pass


@pytest.mark.parametrize("action", ["promote", "update", "rollback"])
@pytest.mark.slow
def test_a_kill_anywhere_is_mended_by_the_next_command(
    staged, versions, tmp_path, files, monkeypatch, action
):
    def until(moves, move):
        def limited(*paths, **options):
            if not moves:  # from here on nothing is tidied either, as after a real kill
                raise Killed
            moves.pop()
            return move(*paths, **options)

        return limited

    def act(bundle):
        if action == "promote":
            return releases.promote(f"{bundle}@2")
        if action == "rollback":
            return releases.rollback(bundle, force=True)
        with releases.new_version(bundle, "bicrcl", update=True) as (version, scratch):
            shutil.copytree(versions / "versions", scratch / "versions")
            releases.adopt(Version(scratch, "bicrcl", 2), version)
            publishing.make_live(version)

    if action == "rollback":
        releases.promote(f"{staged}@2")
    elif action == "update":
        shutil.rmtree(staged / "versions" / "2")
        (staged / "versions" / "2.json").unlink()
    before = Version.find(staged).number
    for moves in range(100):
        bundle, left = shutil.copytree(staged, tmp_path / str(moves)), [None] * moves
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            for name in ("rename", "replace", "unlink"):
                patch.setattr(Path, name, until(left, getattr(Path, name)))
            patch.setattr(shutil, "rmtree", until(left, shutil.rmtree))
            act(bundle)
            break
        assert "label" in bicrcl.load(bundle).predict(files[0])[0]
        assert all((bundle / "triton" / step).is_dir() for step in named_steps(bundle))
        locking.recover_if_possible(bundle)
        live = Version.find(bundle).number
        assert {step[-3:] for step in named_steps(bundle)} == {f"_v{live}"}
        assert f"version {live}" in (bundle / "MODEL_CARD.md").read_text()
        assert not [*bundle.rglob("*.partial"), *bundle.rglob("*.draft")]
        assert {int(p.name) for p in bundle.glob("versions/*/")} == set(states(bundle))
        if live == before and action != "update":
            act(bundle)
            history = json.loads((bundle / "bundle.json").read_text())["history"]
            assert history == ([1] if action == "promote" else [])
    assert 5 < moves < 99


def named_steps(bundle):
    configs = [bundle / "triton" / entry / "config.pbtxt" for entry in ("bicrcl", "bicrcl_pixels")]
    return re.findall(r'model_name: "(.*)"', "".join(path.read_text() for path in configs))


def test_list_mends_ensembles_that_disagree_and_keeps_those_that_were_tuned(staged):
    image, pixels = (staged / "triton" / e / "config.pbtxt" for e in ("bicrcl", "bicrcl_pixels"))
    pixels.write_text(tuned := pixels.read_text() + "# tuned\n")
    assert not release(staged, "list").stderr and pixels.read_text() == tuned
    shutil.copy(staged / "versions" / "2" / "image.pbtxt", image)
    assert "cut short; version 1 is live" in release(staged, "list").stderr
    assert {step[-3:] for step in named_steps(staged)} == {"_v1"}


def test_one_writer_at_a_time_and_no_accidental_overwrite(staged, run):
    with locking.writing(staged):
        assert "another command" in release(staged, "promote", status=2).stderr
    with pytest.raises(BicrclError, match="--update adds a version"):
        export(run, staged)
    with pytest.raises(BicrclError, match="cannot rename"):
        export(run, staged, update=True, name="other")
