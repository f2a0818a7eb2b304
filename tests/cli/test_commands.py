"""The commands."""

import json
import os
import re

import pytest

from support import CLASSES, command, json_lines, write_classes


def test_a_study_then_a_new_class(data, backbone, tmp_path):
    (tmp_path / "c.toml").write_text("projection = 64\nseed = 5\n")
    flags = ["--backbone", backbone, "--depth", 2, "--image-size", 16, "--epochs", 1, "--seed", 7]
    flags += ["--config", tmp_path / "c.toml", "--tasks", 4, "--class-order", ",".join(CLASSES)]
    done = command("bicrcl-train", data, "--out", tmp_path / "a", *flags)
    metrics = json.loads((tmp_path / "a" / "metrics.json").read_text())
    assert f"Acc_Last {metrics['acc_last']:.2f}" in done.stdout
    assert [len(task["new_classes"]) for task in metrics["tasks"]] == [2, 2, 1, 1]

    new = write_classes(tmp_path / "new", ["bee", "gnu"], 5, "later")
    done = command("bicrcl-train", new, "--from", tmp_path / "a", "--out", tmp_path / "b")
    assert "New: gnu. Known: bee." in done.stderr
    run = json.loads((tmp_path / "b" / "run.json").read_text())
    assert run["classes"] == [*CLASSES, "gnu"]
    assert [run["config"][key] for key in ("seed", "projection", "depth")] == [7, 64, 2]


def test_predict_reports_a_bad_image_and_does_the_rest(bundle, data, files, tmp_path):
    (tmp_path / "bad.jpg").touch()
    paths = [files[-1], tmp_path / "bad.jpg", data / "test"]
    lines = json_lines(command("bicrcl-predict", bundle, *paths, "--json", status=1))
    assert [line["path"] for line in lines] == [files[-1], str(paths[1]), *files]
    assert lines[1] == {"path": str(paths[1]), "error": "empty file", "version": 1}
    keys = ["path", "label", "confidence", "probabilities", "disagreement", "radical_ran"]
    assert list(lines[0]) == [*keys, "learners_differ", "unfamiliar", "unfamiliarity", "version"]
    assert lines[0]["confidence"] == lines[0]["probabilities"][lines[0]["label"]]


def test_eval_of_run_and_bundle_match_training(paper_run, paper_bundle, data):
    by_run, by_bundle = (
        json_lines(command("bicrcl-eval", m, data, "--json"))[0] for m in (paper_run, paper_bundle)
    )
    assert by_run["confusion"] == by_bundle["confusion"]
    assert by_run["ece"] == pytest.approx(by_bundle["ece"], abs=1e-4)
    stored = json.loads((paper_run / "metrics.json").read_text())["tasks"][-1]["evaluation"]
    assert stored.pop("robustness")["images"] == 8
    assert stored == {key: by_run[key] for key in stored}
    assert by_run["accuracy"] == json.loads((paper_run / "metrics.json").read_text())["acc_last"]
    assert (by_run["images"], by_run["classes"]) == (24, CLASSES)
    assert [sum(row) for row in by_run["confusion"]] == [4] * 6


def test_eval_says_what_it_left_out(bundle, tmp_path):
    write_classes(tmp_path, ["ant", "gnu"], 2, "unlearnt")
    (tmp_path / "ant" / "bad.png").touch()
    done = command("bicrcl-eval", bundle, tmp_path, "--json", status=1)
    (result,) = json_lines(done)
    assert (result["images"], result["unknown_classes"]) == (2, {"gnu": 2})
    assert "gnu" in done.stderr
    assert "bad.png: empty file" in done.stderr


@pytest.mark.parametrize("name", ["bicrcl-predict", "bicrcl-eval"])
def test_a_bundle_never_imports_torch(name, bundle, data):
    done = command(name, bundle, data, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert re.search(r"\| +onnxruntime$", done.stderr, re.M)
    assert not re.search(r"\| +torch$", done.stderr, re.M)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bicrcl-train absent --out run", "absent: no such file"),
        ("bicrcl-train {data} --out run --task-sizes 2,x", "--task-sizes"),
        ("bicrcl-train {data} --out run --epochs -1", "epochs must be"),
        ("bicrcl-train {data} --out run --from {bundle}", "not a run"),
        ("bicrcl-train {data} --out run --from a --from {run}", "--from takes one value"),
        ("bicrcl-predict {data} {data}", "not a run or a bundle"),
        ("bicrcl-predict {bundle} absent.png", "absent.png: no such file"),
        ("bicrcl-export {run} --out {bundle}", "already exists"),
        ("bicrcl-export {run} --out new --name ../up", "--name"),
        ("bicrcl-serve {run}", "not a bundle"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(arguments, cause, data, run, bundle, tmp_path):
    words = arguments.format(data=data, run=run, bundle=bundle).split()
    done = command(*words, status=2, cwd=tmp_path)
    assert cause in done.stderr
    assert not done.stdout
    assert not list(tmp_path.iterdir())
