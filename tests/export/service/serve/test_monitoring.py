"""Referrals and drift metrics from a real Triton server, across an update."""

import re
import shutil
import urllib.request
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import yaml

import bicrcl
import bicrcl_export
from bicrcl.decisions.screening import Screening
from bicrcl.runtime.versions import Version
from serving import assert_takes_standard_calls, eventually, infer, needs_triton, serve
from support import CLASSES, ROOT, findings_table, probabilities, some_pixels

pytestmark = needs_triton


def counters(ports, version):
    with urllib.request.urlopen(f"http://127.0.0.1:{ports['metrics']}/metrics") as response:
        lines = re.findall(r"(?m)^(bicrcl_\w+)\{(.*)\} (\S+)$", response.read().decode())
    return {
        (name, *re.findall(r'\b(?:label|le)="(.*?)"', labels)): float(value)
        for name, labels, value in lines
        if f'version="{version}"' in labels
    }


def counters_after(ports, version, images):
    """Read anew, since even one reading takes the counters in turn. The histogram is set last."""
    eventually(lambda: counters(ports, version)["bicrcl_confidence_count",] >= images)
    return counters(ports, version)


def assert_refers_what_it_cannot_judge(ports, local, files):
    noise = some_pixels(8, local.image_size)
    images = [*files, *noise, b"junk"]
    expected = local.predict(images)
    assert {r["refer_reason"] for r in expected} == {None, "threshold", "unfamiliar", "unreadable"}
    found = bicrcl.load(f"http://127.0.0.1:{ports['http']}").predict(images)
    for key in ("label", "findings", "error", "refer", "refer_reason", "version"):
        assert [r.get(key) for r in found] == [r.get(key) for r in expected]
    reasons = infer(ports, "grpc", noise).as_numpy("refer_reason")
    assert [r.decode() or None for r in reasons.flat] == [
        r["refer_reason"] for r in local.predict(noise)
    ]


@pytest.mark.slow
def test_each_version_refers_and_counts_what_it_answered(run, data, files, tmp_path):
    """The first version is a released one, whose own steps would clear an unfamiliar image."""
    bundle = shutil.copytree(ROOT / "tests" / "fixtures" / "format3" / "bundle", tmp_path / "old")
    version = Version.find(bundle)
    version.save_manifest(replace(version.manifest, screening=Screening(["ant"], 0.5)))
    with serve(bundle) as (process, ports):
        url = f"http://127.0.0.1:{ports['http']}"
        assert_refers_what_it_cannot_judge(ports, bicrcl.load(bundle), files)
        assert_takes_standard_calls(ports, files)
        options = {"precision": "fp32", "positive": ["ant", "cat"], "threshold": 0.3}
        bicrcl_export.export(run, bundle, update=True, force=True, **options)
        assert any("Serving version 2" in line for line in process.stdout)
        served, local = bicrcl.load(url), bicrcl.load(bundle)
        expected = local.predict(files)
        before = counters_after(ports, 2, 1)  # the grey image with which `served` found the classes
        refer = infer(ports, "grpc", files).as_numpy("refer")
        assert refer.dtype == bool and refer.tolist() == [[r["refer"]] for r in expected]
        after = counters_after(ports, 2, 1 + len(files))
        added = {key: value - before.get(key, 0) for key, value in after.items()}
        assert_refers_what_it_cannot_judge(ports, local, files)
        assert_takes_standard_calls(ports, files, 2)
        remote = served.evaluate(data, positive="ant,cat")["screening"]
    assert remote["specificity"] == local.evaluate(data)["screening"]["specificity"]
    assert before["bicrcl_confidence_count",] == 1  # the proof's images are not counted
    for label, images in Counter(result["label"] for result in expected).items():
        assert added["bicrcl_labels_total", label] == images
    assert 0 < refer.sum() == added["bicrcl_referrals_total",]
    total = sum(result["confidence"] for result in expected)
    assert added["bicrcl_confidence_sum",] == pytest.approx(total, abs=0.01)
    assert added["bicrcl_confidence_bucket", "+Inf"] == len(files)
    groups = yaml.safe_load((ROOT / "triton_models" / "alerts.yaml").read_text())["groups"]
    used = re.findall(r"bicrcl_\w+", " ".join(r["expr"] for g in groups for r in g["rules"]))
    assert used and set(used) <= {name for name, *_ in after}


def assert_gives_and_counts_the_findings(ports, bundle, files):
    """For a version that has answered nothing yet."""
    served, local = bicrcl.load(f"http://127.0.0.1:{ports['http']}"), bicrcl.load(bundle)
    assert (served.classes, served.thresholds) == (local.classes, local.thresholds)
    before, expected = counters_after(ports, local.number, 1), local.predict(files)
    response = infer(ports, "grpc", files)
    after = counters_after(ports, local.number, 1 + len(files))
    masks = [[name in r["findings"] for name in local.classes] for r in expected]
    assert response.as_numpy("findings").tolist() == masks
    assert response.as_numpy("thresholds").tolist() == [local.thresholds] * len(files)
    assert response.as_numpy("label") is response.as_numpy("classes") is None
    counts = Counter(name for r in expected for name in r["findings"] or ["(none)"])
    assert counts["(none)"] and counts.total() > len(files)
    for name in [*local.classes, "(none)"]:
        key = "bicrcl_labels_total", name
        assert after[key] - before[key] == counts[name]
    summary = local.summarise(files)
    assert after["bicrcl_site_images",] == len(files)
    assert after["bicrcl_site_shift",] == pytest.approx(summary["shift"], abs=1e-3)
    found = served.predict(files)
    assert [*map(list, found)] == [*map(list, expected)]
    for key in ("findings", "radical_ran", "learners_differ", "unfamiliar", "version"):
        assert [r[key] for r in found] == [r[key] for r in expected]
    np.testing.assert_allclose(probabilities(found), probabilities(expected), atol=1e-4)
    assert_takes_standard_calls(ports, files, local.number)
    return served


@pytest.mark.slow
def test_findings_are_served_across_an_update_that_adds_one(
    findings, findings_run, findings_bundle, tmp_path
):
    files = sorted(findings.glob("test*.png"))
    version = Version.find(bundle := shutil.copytree(findings_bundle, tmp_path / "bundle"))
    version.save_manifest(replace(version.manifest, screening=Screening(["ant", "cat"])))
    with serve(bundle) as (process, ports):
        earlier = assert_gives_and_counts_the_findings(ports, bundle, files)
        assert_refers_what_it_cannot_judge(ports, bicrcl.load(bundle), files)
        mixed = infer(ports, "http", [b"junk", *files])
        assert not mixed.as_numpy("findings")[0].any() and mixed.as_numpy("findings").any()
        model = bicrcl.load(findings_run)
        model.learn(findings_table(tmp_path / "more", CLASSES[:5], key="more"))
        options = {
            "precision": "fp32",
            "learners": "cascade",
            "device": "cpu",
            "no_threshold": True,
        }
        bicrcl_export.export(model, bundle, update=True, force=True, **options)
        assert any("Serving version 2" in line for line in process.stdout)
        files += sorted((tmp_path / "more").glob("*.png"))[:24]
        served = assert_gives_and_counts_the_findings(ports, bundle, files)
        found = [r["findings"] for r in earlier.predict(files)]
        assert found == [r["findings"] for r in served.predict(files)]
        assert any("eel" in names for names in found)
