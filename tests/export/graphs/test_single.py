import json
import re
import shutil
import subprocess
import sys
from itertools import compress

import numpy as np
import onnx
import onnxruntime
import pytest

import bicrcl
import bicrcl_export
from bicrcl.images import decode
from support import SIZE, command


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("int8", 0.15)])
def test_one_file_answers_as_the_run_does(paper_run, files, tmp_path, precision, tolerance):
    flags = ["--precision", precision, "--positive", "cat", "--threshold", 0.4]
    command(
        "bicrcl-export", paper_run, "--single", "--out", file := tmp_path / "model.onnx", *flags
    )
    assert list(tmp_path.iterdir()) == [file]
    onnx.checker.check_model(file)
    model, session = bicrcl.load(paper_run), onnxruntime.InferenceSession(file)
    facts = session.get_modelmeta().custom_metadata_map
    assert [tensor.name for tensor in session.get_inputs()] == ["pixels"]
    assert json.loads(facts["classes"]) == model.classes
    pixels = np.stack([decode(path, SIZE) for path in files])
    found, refer = session.run(["probabilities", "refer"], {"pixels": pixels})
    np.testing.assert_allclose(found, model.predict_proba(files), atol=tolerance)
    (scores,) = session.run(["unfamiliarity"], {"pixels": pixels})
    assert refer[:, 0].tolist() == ((found[:, 2] >= 0.4) | (scores[:, 0] > 1)).tolist()
    familiar = np.flatnonzero(scores[:, 0] <= 1)
    sure = familiar[found[familiar, 2].argsort()[[-1, 0]]]
    odd = np.concatenate([pixels[sure], np.full((1, SIZE, SIZE, 3), (0, 255, 0), np.uint8)])
    refer, reasons = session.run(["refer", "refer_reason"], {"pixels": odd})
    words = [json.loads(facts["refer_reasons"])[reason] for reason in reasons[:, 0]]
    assert words == ["threshold", "", "unfamiliar"]
    assert refer[:, 0].tolist() == [True, False, True]

    (lines,) = re.findall(r"```python\n(.*?)```", facts["model_card"], re.S)
    shutil.copy(files[-1], tmp_path / "image.png")
    done = subprocess.run(
        [sys.executable, "-c", lines], cwd=tmp_path, capture_output=True, text=True
    )
    assert sum(map(bool, lines.splitlines())) == 5 and done.stdout == "fox\n", done.stderr
    assert (
        "already exists"
        in command("bicrcl-export", paper_run, "--single", "--out", file, status=2).stderr
    )


def test_one_file_answers_findings_and_refers_on_the_positive_ones(
    findings_run, findings, tmp_path
):
    asked, file = {"positive": "bee,dog", "threshold": 0.4}, tmp_path / "model.onnx"
    bicrcl_export.export(findings_run, file, single=True, precision="fp32", **asked)
    onnx.checker.check_model(file)
    model, session = bicrcl.load(findings_run), onnxruntime.InferenceSession(file)
    facts = session.get_modelmeta().custom_metadata_map
    ant, _, cat, _ = model.thresholds
    assert json.loads(facts["thresholds"]) == [ant, 0.4, cat, 0.4]
    answers = model.predict(sorted(findings.glob("test*.png")), **asked)
    pixels = np.stack([decode(answer["path"], SIZE) for answer in answers])
    found, reasons = session.run(["findings", "refer_reason"], {"pixels": pixels})
    assert [[*compress(model.classes, row)] for row in found] == [a["findings"] for a in answers]
    words = [json.loads(facts["refer_reasons"])[reason] or None for reason in reasons[:, 0]]
    assert words == [a["refer_reason"] for a in answers] and {None, "threshold"} <= {*words}
