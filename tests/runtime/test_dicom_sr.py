"""DICOM reports, as dicom3tools, DCMTK and a real Orthanc take them."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.data import get_testdata_file

import bicrcl
from bicrcl.errors import BicrclError
from bicrcl_export.service.serve.install import ensure_triton
from dicoms import dicom
from scripts import run_script, shell_blocks
from serving import TRITON, needs_triton
from support import CLASSES, command

SERIES = "SeriesInstanceUID"


def needs(*programs):
    """In CI, a program that is missing fails the test."""
    lacking = [p for p in programs if not shutil.which(p, path=f"{os.environ['PATH']}:/usr/sbin")]
    return pytest.mark.skipif(lacking != [] and "CI" not in os.environ, reason=f"needs {lacking}")


@pytest.fixture(scope="module")
def model(screening_bundle):
    return bicrcl.load(screening_bundle)


@pytest.fixture(scope="module")
def pictures(files):
    """Four of each class, in the order of the classes' names."""
    return [np.asarray(Image.open(file).convert("RGB")) for file in files]


def write_series(folder, pictures, series="1.2.5.1", **fields):
    folder.mkdir(parents=True, exist_ok=True)
    fields = {"PatientID": "SECRET1", "StudyInstanceUID": "1.2.5", "Modality": "OT"} | fields
    for number, picture in enumerate(pictures):
        frames = picture if isinstance(picture, list) else [picture]
        own = {SERIES: series, "SOPInstanceUID": f"{series}.{number}"}
        (folder / f"{series}-{number}.dcm").write_bytes(dicom(*frames, **own | fields))
    return sorted(folder.glob(f"{series}-*.dcm"))


def report_of(model, images, out, groups=SERIES, **options):
    (answer,) = model.predict_groups(images, groups, dicom_sr=out, **options)
    return answer, pydicom.dcmread(answer["report"])


def items(report, kind):
    """Those of the report's one group that are of this kind, each with its name."""
    (group,) = report.ContentSequence[-1].ContentSequence
    return [(i.ConceptNameCodeSequence[0], i) for i in group.ContentSequence if i.ValueType == kind]


def coded(report):
    return {n.CodeMeaning: i.ConceptCodeSequence[0].CodeMeaning for n, i in items(report, "CODE")}


def numbers(report):
    return {n.CodeMeaning: i.MeasuredValueSequence[0].NumericValue for n, i in items(report, "NUM")}


def texts(report):
    return [item.TextValue for _, item in items(report, "TEXT")]


def drivers(report):
    images = (item.ReferencedSOPSequence[0] for _, item in items(report, "IMAGE"))
    return [(i.ReferencedSOPInstanceUID, i.get("ReferencedFrameNumber")) for i in images]


def evidence(studies):
    series = (one for study in studies for one in study.ReferencedSeriesSequence)
    return {i.ReferencedSOPInstanceUID for one in series for i in one.ReferencedSOPSequence}


def assert_valid(path):
    verdict = subprocess.run(["dciodvfy", path], capture_output=True).stderr
    assert b"Comprehensive3DSR" in verdict and b"Error" not in verdict, verdict
    dump = subprocess.run(["dsrdump", path], capture_output=True, check=True)
    assert b"UNVERIFIED" in dump.stdout and b"E: " not in dump.stderr, dump.stderr


def test_each_series_gets_a_private_report_of_its_answer(screening_bundle, pictures, tmp_path):
    write_series(scans := tmp_path / "scans", pictures[:4], AccessionNumber="A7")
    write_series(scans, pictures[4:6], "1.2.6.1", StudyInstanceUID="1.2.6", PatientID="SECRET2")
    call = ["bicrcl-predict", screening_bundle, scans, "--json"]
    done = command(*call, "--dicom-sr", scans / "reports", "--code", "ant=SCT:4147007:Mass")
    first, second = answers = [*map(json.loads, done.stdout.splitlines())]
    plain = command(*call, "--group-by", SERIES)  # which passes over the reports
    assert [json.loads(line) | {"report": 0} for line in plain.stdout.splitlines()] == [
        answer | {"report": 0} for answer in answers
    ]
    assert "Passed over 2" in plain.stderr and "SECRET" not in done.stdout + done.stderr
    assert [first["refer"], second["refer"]] == [True, False]
    for answer, patient, study in (first, "SECRET1", "1.2.5"), (second, "SECRET2", "1.2.6"):
        report = pydicom.dcmread(path := Path(answer["report"]))
        assert (path.name, path.stat().st_mode & 0o777) == (f"{report.SOPInstanceUID}.dcm", 0o600)
        assert (report.PatientID, report.StudyInstanceUID) == (patient, study)
        assert report.SOPClassUID == uid.Comprehensive3DSRStorage
        assert report.VerificationFlag == "UNVERIFIED"
        assert "Not for clinical use" in report.SeriesDescription
        assert coded(report)["Label"] == answer["label"].replace("ant", "Mass")
        assert coded(report)["Referred"] == ("Yes" if answer["refer"] else "No")
        assert coded(report)["Unfamiliar"] == "No"
        for name, probability in answer["probabilities"].items():
            stated = numbers(report)[name.replace("ant", "Mass")]
            assert stated == pytest.approx(100 * probability, abs=0.006)
        named = [(pydicom.dcmread(file).SOPInstanceUID, None) for file in answer["drivers"]]
        assert drivers(report) == named != []
        assert len(evidence(report.CurrentRequestedProcedureEvidenceSequence)) == answer["images"]
        assert texts(report)[2].startswith("version 1, checksum ")
        assert "threshold 0.3 by max" in texts(report)
    schemes = {n.CodeMeaning: n.CodingSchemeDesignator for n, _ in items(report, "NUM")}
    assert (schemes["Mass"], schemes["bee"]) == ("SCT", "99BICRCL")


def test_a_retry_has_the_same_uids_and_any_other_question_has_others(
    model, bundle, paper_bundle, run, pictures, tmp_path
):
    def uids(model, images, **options):
        _, report = report_of(model, images, tmp_path / "reports", **options)
        return report.SOPInstanceUID, report.SeriesInstanceUID

    files = write_series(tmp_path / "scans", pictures[:4])
    first = uids(model, files)
    content = (path := tmp_path / "reports" / f"{first[0]}.dcm").read_bytes()
    moved = [shutil.copy(file, tmp_path / f"{9 - n}") for n, file in enumerate(files)]
    assert uids(model, moved[::-1], batch_size=1) == uids(model, files + moved) == first
    assert path.read_bytes() == content
    others = [
        uids(model, files[:3]),
        uids(model, write_series(tmp_path / "other", pictures[:4], "1.2.5.2")),
        uids(model, write_series(tmp_path / "corrected", pictures[:4], PatientID="SECRET2")),
        uids(model, files, threshold=0.31),
        uids(model, files, aggregate="max"),
        uids(model, files, codes={"bee": "SCT:4147007"}),
        *(uids(bicrcl.load(other), files) for other in (bundle, paper_bundle, run)),
    ]
    assert len({one for pair in [first, *others] for one in pair}) == 2 + 2 * len(others)


def test_models_that_state_no_checksum_are_told_apart_by_their_answers(
    run, paper_run, pictures, tmp_path
):
    files, found = write_series(tmp_path, pictures[:2]), []
    for model in map(bicrcl.load, (run, run, paper_run)):
        model.checksum = None
        found.append(report_of(model, files, tmp_path)[0])
    assert found[0]["report"] == found[1]["report"] != found[2]["report"]
    assert found[0]["label"] == found[2]["label"]


@pytest.mark.parametrize(
    "other",
    [
        {"PatientID": "SECRET2"},
        {"PatientID": ""},
        {"PatientName": "SECRET^OTHER"},
        {"PatientBirthDate": "19600101"},
    ],
)
def test_a_group_with_two_patients_is_refused_and_nothing_is_written(
    model, pictures, tmp_path, other
):
    files = write_series(tmp_path, pictures[:1], "1.2.5.0")
    files += write_series(tmp_path, pictures[:1], PatientBirthDate="19500101")
    files += write_series(tmp_path, pictures[:1], "1.2.5.2", **other)
    with pytest.raises(BicrclError, match=f"differ in {next(iter(other))}") as error:
        model.predict_groups(files, ["sound", "mixed", "mixed"], dicom_sr=tmp_path / "reports")
    assert str(files[2]) in str(error.value) and "SECRET" not in str(error.value)
    assert not (tmp_path / "reports").exists()


def test_a_patients_report_belongs_to_the_latest_study(model, pictures, tmp_path):
    write_series(tmp_path, pictures[:1], StudyDate="20240101", PatientName="secret^patient^^")
    older = {"StudyInstanceUID": "1.2.6", "StudyDate": "20200101", "PatientBirthDate": "19500101"}
    write_series(tmp_path, pictures[1:2], "1.2.6.1", **older)
    _, report = report_of(model, tmp_path, tmp_path / "reports", "PatientID")
    assert (report.StudyInstanceUID, report.StudyDate) == ("1.2.5", "20240101")
    assert evidence(report.CurrentRequestedProcedureEvidenceSequence) == {"1.2.5.1.0"}
    assert evidence(report.PertinentOtherEvidenceSequence) == {"1.2.6.1.0"}


def test_frames_are_named_from_one(model, pictures, tmp_path):
    files = write_series(tmp_path, [[pictures[4], pictures[0], pictures[5]]])  # bee, ant, bee
    for frame in "all", 1:
        _, report = report_of(model, files, tmp_path, frame=frame, aggregate="max")
        assert drivers(report) == [("1.2.5.1.0", 2)]
    single = write_series(tmp_path, pictures[:1], "1.2.5.2")
    assert drivers(report_of(model, single, tmp_path, frame=0)[1]) == [("1.2.5.2.0", None)]


def test_unreadable_images_are_counted_and_referred(model, bundle, pictures, tmp_path):
    files = write_series(tmp_path / "scans", pictures[4:6])
    whole, _ = report_of(model, files, out := tmp_path / "reports")
    files[0].write_bytes(files[0].read_bytes()[:-100])
    answer, report = report_of(model, files, out)
    assert answer["report"] != whole["report"] and numbers(report)["Unreadable images"] == 1
    assert coded(report)["Reason for the referral"] == "unreadable"
    _, report = report_of(model, files[:1], out)
    assert coded(report) == {"Referred": "Yes", "Reason for the referral": "unreadable"}
    done = command("bicrcl-predict", bundle, files[0], "--dicom-sr", out, "--json", status=1)
    assert json.loads(done.stdout)["report"] is None and len([*out.iterdir()]) == 3


@needs("dciodvfy", "dsrdump")
def test_several_findings_are_each_present_or_absent(findings_bundle, pictures, tmp_path):
    model, files = bicrcl.load(findings_bundle), write_series(tmp_path, pictures[:2])
    positive, paths = model.classes[model.predict_proba(files).max(0).argmin()], set()
    for threshold, stated in (0.0, "Present"), (1.0, "Absent"):
        answer, report = report_of(model, files, tmp_path, positive=positive, threshold=threshold)
        assert coded(report)[positive] == stated and "Label" not in coded(report)
        assert [name for name in model.classes if coded(report)[name] == "Present"] == (
            answer["findings"]
        )
        assert f"threshold {threshold:g} for {positive}" in texts(report)
        assert numbers(report).keys() > {*model.classes}
        assert_valid(answer["report"])
        paths.add(answer["report"])
    assert len(paths) == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--summary", "does not go with"),
        ("--out job", "does not go with"),
        ("--code ant", "takes CLASS=SCHEME:VALUE"),
        ("--code aunt=SCT:1", "did you mean 'ant'"),
        ("--code ant=SCT:1 --code ant=SCT:2", "more than once"),
        ("cell.png", "cell.png"),
        ("cell.png --group-by (scans|cell)\\W", "not DICOM"),
    ],
)
def test_a_wrong_call_writes_nothing(bundle, pictures, tmp_path, flags, cause):
    write_series(tmp_path / "scans", pictures[:1])
    Image.fromarray(pictures[0]).save(tmp_path / "cell.png")
    call = [bundle, "scans", *flags.split(), "--dicom-sr", "reports"]
    assert cause in command("bicrcl-predict", *call, status=2, cwd=tmp_path).stderr
    assert not (tmp_path / "reports").exists()


def test_what_is_lacking_is_named(model, pictures, tmp_path, monkeypatch):
    files = write_series(tmp_path, pictures[:1])
    with pytest.raises(BicrclError, match="--code needs --dicom-sr"):
        model.predict_groups(files, SERIES, codes={"ant": "SCT:1"})
    with pytest.raises(BicrclError, match="as paths"):
        model.predict_groups(pictures[:1], ["one"], dicom_sr=tmp_path)
    monkeypatch.setitem(sys.modules, "highdicom", None)
    monkeypatch.delitem(sys.modules, "bicrcl.runtime.dicom_sr", raising=False)
    with pytest.raises(BicrclError, match=r"pip install 'bicrcl\[dicom-sr\]'"):
        model.predict_groups(files, SERIES, dicom_sr=tmp_path)


@needs("dciodvfy", "dsrdump")
def test_the_standards_tools_take_the_reports(screening_bundle, pictures, tmp_path):
    names = {
        "ISO_IR 100": "Müller^Jörg",
        "ISO_IR 144": "Иванов^Пётр",
        "\\ISO 2022 IR 87": "Yamada^Tarou=山田^太郎",
    }
    for number, (characters, name) in enumerate(names.items()):  # none has a birth date
        fields = {"SpecificCharacterSet": characters, "PatientName": name}
        fields["SOPClassUID"] = uid.MultiFrameTrueColorSecondaryCaptureImageStorage
        write_series(tmp_path, [pictures[:2]], f"1.2.5.{number}", **fields)
    (broken,) = write_series(tmp_path, pictures[:1], "1.2.5.9")
    broken.write_bytes(broken.read_bytes()[:-100])
    images = [tmp_path, *map(get_testdata_file, ("CT_small.dcm", "MR_small.dcm", "rtdose.dcm"))]
    model = bicrcl.load(screening_bundle)
    long = {"bee": "肺炎" * 40 + " links", "dog": "肺炎" * 40 + " rechts", "elk": "a\\b"}
    model.classes = [long.get(name, name) for name in model.classes]
    options = {"dicom_sr": tmp_path / "reports", "frame": "all"}
    answers = model.predict_groups(images, SERIES, codes=["ant=SCT:" + "1" * 18], **options)
    reports = [pydicom.dcmread(answer["report"]) for answer in answers]
    assert [str(report.PatientName) for report in reports[:3]] == [*names.values()]
    assert len(numbers(reports[0])) == len(CLASSES) + 3 and len(reports) == 7
    for answer in answers:
        assert_valid(answer["report"])


@pytest.mark.slow
@needs_triton
@needs("Orthanc", "storescu", "curl", "ip", "unshare")
def test_the_guide_leaves_one_report_in_the_study(model, screening_bundle, pictures, tmp_path):
    """The model's server starts late, so the series must wait, and is whole when its turn comes."""
    TRITON or ensure_triton()  # the guide's shell has no network
    (work := tmp_path / "work").mkdir()
    (work / "bundle").symlink_to(screening_bundle)
    text = "$(touch run) '; touch run; '"
    files = write_series(work / "series", pictures[:3], PatientID=text, SeriesDescription=text)
    isolate, serve, orthanc, send, find = shell_blocks("docs/guides/pacs.md")
    shell, prepare = isolate.split("\n", 1)
    if "CI" not in os.environ and subprocess.run([*shell.split(), "-c", ":"]).returncode:
        pytest.skip("this system allows no network namespace")
    script = f"""
        logged() {{
          until [ $(grep -c "$1" orthanc.log) -ge $2 ]; do
            if grep 'NO REPORT' orthanc.log || [ $SECONDS -gt 300 ]; then cat *.log; exit 1; fi
            sleep 0.2
          done
        }}
        {prepare}
        {orthanc.replace('"StableAge": 60', '"StableAge": 1')}
        first=$!
        {send}
        logged 'curl: (7)' 1
        {serve}
        logged 'Stored the report' 1
        {send}
        logged 'Stored the report' 2
        kill $first  # a new one has no work left that could change the study while it is read
        wait $first
        mv orthanc.log first.log
        {orthanc}
        {find}
        mkdir study
        getscu -aet SCANNER -S -k QueryRetrieveLevel=STUDY -k StudyInstanceUID=1.2.5 \
          --output-directory study 127.0.0.1 4242
        kill $(jobs -p)
        wait
    """
    output = run_script(f"{shell} -ec {shlex.quote(script)}", work)
    assert output.count("bicrcl: Not for clinical use") == 1
    stored = [*map(pydicom.dcmread, (work / "study").iterdir())]
    assert sorted(file.Modality for file in stored) == ["OT", "OT", "OT", "SR"]
    (report,) = (file for file in stored if file.Modality == "SR")
    _, expected = report_of(model, files, tmp_path, frame="all")
    assert (report.SOPInstanceUID, report.PatientID) == (expected.SOPInstanceUID, text)
    assert not (work / "run").exists()
    assert "NO REPORT" not in (work / "first.log").read_text()  # as for a report's own series
