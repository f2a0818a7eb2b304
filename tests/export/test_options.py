"""What `export` takes, and what an update keeps."""

from dataclasses import replace

import pytest

import bicrcl
from bicrcl.runtime.versions import Version
from bicrcl_export import export, selection
from bicrcl_export.options import Options


def test_updates_keep_what_the_check_chose(paper_run, data, tmp_path, monkeypatch, caplog):
    def kind(**options):
        made = export(paper_run, tmp_path / "bundle", device="cpu", **options)
        return made["precision"], made["learners"]

    with monkeypatch.context() as patch:
        patch.setattr(selection.Selector, "_speeds", lambda *_: {})
        refusals = iter([["it loses"]] * 3 + [[]])
        patch.setattr(selection, "losses", lambda *_: next(refusals))
        assert kind(check=data / "test") == ("fp32", "both")
    assert kind(update=True, stage=True, precision="int8") == ("int8", "both")
    assert "int8, both is unchecked, and was refused for the live version: it loses" in caplog.text
    assert kind(update=True) == kind(update=True) == ("fp32", "both")
    monkeypatch.setattr(selection.Selector, "_speeds", lambda *_: {})
    assert kind(update=True, check=data / "test", max_drop=100) == ("int8", "cascade")


TENSORRT = {"device": "cuda", "target": "tensorrt"}


@pytest.mark.parametrize(
    ("live", "where", "refused", "asked", "expected"),
    [
        ("int8, both", {}, None, {}, ["int8, both", "fp32, both"]),
        ("fp32, cascade", {}, None, {}, ["fp32, cascade"]),
        ("int8, conservative", {}, None, {"precision": "int8"}, ["int8, cascade", "int8, both"]),
        ("fp32, conservative", {}, "int8", {}, ["fp32, both"]),
        ("fp32, both", {}, "int8", {"precision": "auto"}, ["int8, both", "fp32, both"]),
        ("int8, cascade", {}, None, {"precision": "fp32"}, ["fp32, both"]),
        ("int8, cascade", {}, None, {"device": "cuda"}, ["fp16, both", "fp32, both"]),
        ("fp32, both", {}, "int8", {"device": "cuda"}, ["fp32, both"]),
        ("int8, both", TENSORRT, None, {}, ["int8, both", "fp32, both"]),
        ("fp16, both", TENSORRT, "int8", {"device": "cpu", "target": "onnx"}, ["fp32, both"]),
    ],
)
def test_the_candidates_of_an_unchecked_update(bundle, live, where, refused, asked, expected):
    precision, learners = live.split(", ")
    tried = [{"precision": refused, "learners": learners, "refused": refused and "it loses"}]
    made = {"precision": precision, "learners": learners, "check": {"candidates": tried}}
    manifest = replace(Version.find(bundle).manifest, **made, **where)
    options = Options(**{"device": "cpu"} | where | asked)
    found = options.candidates(0.9, False, options.kept_from(manifest, asked))
    assert list(map(str, found)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precison": "int8"}, "did you mean 'precision'"),
        ({"out": None}, "out must be a path, not None"),
        ({"run": 3}, "run must be a run's folder or a model"),
        ({"check": ["a.png"]}, "--check is a path"),
        ({"max_drop": "1"}, "max_drop must be a number"),
        ({"frame": "0"}, "frame must be a whole number"),
        ({"label_column": 2}, "label_column must be a string"),
        ({"name": "a\n"}, "name must be a string of up to 64 letters"),
        ({"same_labels": 101}, "same_labels must be a percentage"),
        ({"name": 2}, "name must be a string"),
    ],
)
def test_a_wrong_call_is_explained(run, tmp_path, options, message):
    with pytest.raises(bicrcl.BicrclError, match=message):
        export(**{"run": run, "out": tmp_path / "bundle"} | options)
    assert not list(tmp_path.iterdir())
