"""`bicrcl-export --sensitivity`, and what an update keeps of a threshold."""

import json
import shutil

import onnxruntime
import pytest

import bicrcl
from bicrcl.errors import BicrclError
from bicrcl_export import export
from support import CLASSES, command, findings_table


def test_it_is_set_on_the_version_as_it_will_run(run, data, tmp_path):
    flags = ["--positive", "ant,cat", "--sensitivity", 85, "--check", data, "--max-drop", 100]
    flags += ["--precision", "int8", "--same-labels", 0]
    done = command("bicrcl-export", run, "--out", out := tmp_path / "bundle", *flags)
    assert "set for a sensitivity of 85, on 8 positive and 16 negative images" in done.stdout
    bundle = bicrcl.load(out)
    assert (
        bundle.screening.threshold
        == (bundle.evaluate(data, sensitivity=85)["screening"]["threshold"])
    )
    reached, basis = bundle.evaluate(data)["screening"], bundle.manifest.threshold_basis
    assert (reached["sensitivity"], reached["specificity"]) == (
        basis.sensitivity,
        basis.specificity,
    )
    assert basis.sensitivity >= 85
    assert "set for a sensitivity of 85%" in (out / "MODEL_CARD.md").read_text()
    (settings,) = out.glob("triton/*labels*/1/settings.json")
    assert json.loads(settings.read_text())["screening"]["threshold"] == reached["threshold"]


@pytest.mark.slow
def test_a_single_file_gets_it_too(run, data, tmp_path):
    options = {"positive": "ant", "sensitivity": 75, "check": data, "precision": "fp32"}
    made = export(run, out := tmp_path / "model.onnx", single=True, **options)
    stated = onnxruntime.InferenceSession(out).get_modelmeta().custom_metadata_map
    assert float(stated["threshold"]) == made["screening"]["threshold"] > 0


def test_a_threshold_for_groups_stays_one(run, bundle, data, tmp_path):
    live = shutil.copytree(bundle, tmp_path / "bundle")
    table = tmp_path / "cases.csv"
    files = sorted((data / "test").rglob("*.png"))
    rows = [f"{file},{file.parent.name},p{number // 2}" for number, file in enumerate(files)]
    table.write_text("\n".join(["image,label,patient", *rows]))
    options = {"positive": "ant,cat", "sensitivity": 75, "group_by": "patient"}
    first = export(run, live, update=True, check=table, **options)
    assert (first["screening"]["aggregate"], first["threshold_basis"]["positives"]) == ("mean", 4)
    with pytest.raises(BicrclError, match=r"by their mean\. Pass --aggregate mean"):
        export(run, live, update=True, positive="ant,cat", threshold=0.4)
    with pytest.raises(BicrclError, match="Pass --check DATA to set it"):
        export(run, live, update=True)
    again = export(run, live, update=True, check=table)
    assert [again[key] for key in ("screening", "threshold_basis")] == [
        first[key] for key in ("screening", "threshold_basis")
    ]


def test_no_learnt_image_checks_a_bundle_or_sets_its_threshold(run, data, tmp_path):
    with pytest.raises(BicrclError, match="has learnt them all"):
        export(run, tmp_path / "bundle", check=data / "train")
    mixed = shutil.copytree(data / "test", tmp_path / "mixed")
    shutil.copytree(data / "train", mixed, dirs_exist_ok=True)
    made = export(run, tmp_path / "bundle", check=mixed, precision="fp32")
    assert made["check"]["data"]["images"] == 24


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positive": "ant", "sensitivity": 95}, "needs --check"),
        ({"sensitivity": 95, "check": "data"}, "--positive goes together"),
        ({"positive": "ant", "sensitivity": 0.95, "check": "data"}, "percentage"),
        ({"positive": "ant", "sensitivity": 95, "threshold": 0.5}, "leave out --threshold"),
        ({"positive": "ant", "sensitivity": 95, "check": "data", "aggregate": "mean"}, "group-by"),
        ({"group_by": "patient"}, "need --threshold or --sensitivity"),
        ({"target": "tensorrt", "precision": "int8"}, "needs --check DATA"),
    ],
)
def test_wrong_calls_are_refused(options, message, run, tmp_path):
    with pytest.raises(BicrclError, match=message):
        export(run, tmp_path / "bundle", **options)


def test_each_finding_gets_its_own_and_an_update_sets_them_again(findings_run, findings, tmp_path):
    table, out = findings / "test.csv", tmp_path / "bundle"
    flags = ["--out", out, "--check", table, "--precision", "fp32", "--sensitivity"]
    assert "takes 19 images" in command("bicrcl-export", findings_run, *flags, 95, status=2).stderr
    assert "75 in each finding" in command("bicrcl-export", findings_run, *flags, 75).stdout
    bundle, run = bicrcl.load(out), bicrcl.load(findings_run)
    assert bundle.thresholds != run.thresholds and bundle.screening.positive == run.classes
    reached = bundle.evaluate(table)["per_class"]
    for name, row in bundle.manifest.threshold_basis.findings.items():
        assert row == {key: reached[name][key] for key in row} and row["sensitivity"] >= 75
    assert "75% in each finding" in (out / "MODEL_CARD.md").read_text()

    five = CLASSES[:5]
    run.learn(findings_table(tmp_path / "more", five, 40, "more"))
    with pytest.raises(BicrclError, match="Pass --check DATA to set it"):
        export(run, out, update=True)
    with pytest.raises(BicrclError, match=r"(?s)eel: 0 with it.*--positive ant,bee,cat,dog"):
        export(run, out, update=True, check=table)
    table = findings_table(tmp_path / "more", five, 40, "check")
    made = export(run, out, update=True, stage=True, check=table)
    assert [*made["threshold_basis"]["findings"]] == made["screening"]["positive"] == five
    gate = command("bicrcl-eval", f"{out}@2", table, "--against", out).stdout
    assert "New class eel" in gate and "refer: sensitivity" in gate and "Passed" in gate


def test_findings_can_be_referred_at_the_runs_thresholds(findings_run, run, tmp_path):
    out, model = tmp_path / "bundle", bicrcl.load(findings_run)
    export(model, out, positive="cat", precision="fp32")
    made = export(model, out, update=True)
    assert (made["screening"]["positive"], made["thresholds"]) == (["cat"], model.thresholds)
    with pytest.raises(BicrclError, match="cannot be compared"):
        export(run, out, update=True)
