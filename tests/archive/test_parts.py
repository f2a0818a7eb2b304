"""Going on with a job whose files are long, slow, changed, or were missing."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image

import bicrcl
from archives import assert_same, rows_of
from bicrcl.archive.parts import NOTES, Parts
from dicoms import dicom, report
from support import picture

FRAMES = [picture(label, n) for label in ("ant", "cat") for n in range(20)]


@pytest.fixture(scope="module")
def model(screening_bundle):
    return bicrcl.load(screening_bundle)


def write_stack(path, frames):
    if path.suffix == ".dcm":
        path.write_bytes(dicom(*frames))
    else:
        first, *others = map(Image.fromarray, frames)
        first.save(path, save_all=True, append_images=others)


def assert_complete(model, paths, archive, **options):
    rows, answers = rows_of(archive.folder), model.predict(paths, **options)
    assert len(rows) == len(answers)
    for answer in answers:
        assert_same(rows[answer["path"], answer.get("frame")], answer)
    expected = model.summarise(paths, **options)
    for key in ("images", "failed", "passed_over", "labels", "confidence", "referred"):
        assert archive.summary[key] == pytest.approx(expected[key], abs=1e-5), key


@pytest.mark.parametrize("name", ["stack.dcm", "stack.tif"])
def test_a_job_that_stops_inside_a_file_keeps_its_frames(model, tmp_path, name, monkeypatch):
    write_stack(stack := tmp_path / name, FRAMES)
    out, add = tmp_path / "out", Parts.add

    def stopping(parts, rows):
        add(parts, rows)
        if len(rows.table):
            raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Parts, "add", stopping)
        bicrcl.label_archive(model, stack, out=out, frame="all")
    assert 0 < len(rows_of(out)) < len(FRAMES)
    before = (first := min(out.glob("*.parquet"))).read_bytes()
    for frames in (FRAMES, FRAMES[-3:]):
        archive = bicrcl.label_archive(model, stack, out=out, frame="all")
        assert_complete(model, stack, archive, frame="all")
        assert (first.read_bytes() == before) == (frames is FRAMES)
        write_stack(stack, FRAMES[-3:])


def test_a_slow_chunk_hands_back_what_it_has_not_reached(model, files, tmp_path, monkeypatch):
    sizes, add = [], Parts.add
    monkeypatch.setattr("bicrcl.archive.labeller.LONGEST_CHUNK", 0)
    monkeypatch.setattr(Parts, "add", lambda p, rows: (sizes.append(rows.files), add(p, rows)))
    paths = files[::8]
    assert_complete(model, paths, bicrcl.label_archive(model, paths, out=tmp_path / "out"))
    assert max(sizes) == 1


def test_a_file_that_has_changed_gets_a_new_row_in_place_of_its_old(model, files, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    replaced, damaged, removed = (Path(shutil.copy(files[0], scans / f"{n}.png")) for n in "abc")
    (grown := scans / "d.dcm").write_bytes(dicom(FRAMES[0])[:-99])
    (empty := scans / "e.dcm").write_bytes(report())
    bicrcl.label_archive(model, scans, out=tmp_path / "out")
    shutil.copy(files[-1], replaced)
    damaged.write_bytes(b"text")
    for file in (grown, empty):
        file.write_bytes(dicom(FRAMES[0]))
    removed.rename(tmp_path / "away")
    archive = bicrcl.label_archive(model, replaced, out=tmp_path / "out")
    (tmp_path / "away").rename(removed)
    assert_complete(model, scans, archive)


@pytest.mark.parametrize("retry", [False, True])
def test_the_error_of_a_folder_that_was_missing_clears(model, files, tmp_path, retry):
    paths, out = [files[0], late := tmp_path / "late"], tmp_path / "out"
    assert bicrcl.label_archive(model, paths, out=out).summary["failed"] == 1
    shutil.copytree(Path(files[-1]).parent, late)
    assert_complete(model, paths, bicrcl.label_archive(model, paths, out=out, retry=retry))


def test_it_clears_too_if_the_list_spells_it_otherwise(model, files, tmp_path):
    shutil.copy(files[0], first := tmp_path / "a.png")
    (listed := tmp_path / "list").write_text("late\\scans\na.png")
    job = {"list_file": listed, "out": tmp_path / "out", "retry": True}
    for _ in range(2):
        assert bicrcl.label_archive(model, **job).summary["failed"] == 1
    shutil.copytree(Path(files[-1]).parent, late := tmp_path / "late" / "scans")
    assert_complete(model, [first, late], bicrcl.label_archive(model, **job))


def test_a_job_whose_parts_have_no_stamps_goes_on(model, files, tmp_path):
    write_stack(stack := tmp_path / "stack.tif", FRAMES[:3])
    (none := tmp_path / "report.dcm").write_bytes(report())
    bicrcl.label_archive(model, [stack], out=(out := tmp_path / "out"), frame="all")
    bicrcl.label_archive(model, [none], out=out, frame="all")
    for part in out.glob("*.parquet"):
        notes = json.loads((table := pq.read_table(part)).schema.metadata[NOTES])
        del notes["hidden"]
        notes["passed_over"] = [*notes["passed_over"]]
        pq.write_table(table.replace_schema_metadata({NOTES: json.dumps(notes)}), part)
    archive = bicrcl.label_archive(model, paths := [stack, none, files[0]], out=out, frame="all")
    assert_complete(model, paths, archive, frame="all")


def test_a_slide_gets_one_row_which_names_the_command_for_slides(model, tmp_path):
    for path in (slides := [tmp_path / "a.svs", tmp_path / "b.tif"]):
        with tifffile.TiffWriter(path) as writer:
            for side in (64, 32):
                writer.write(np.zeros((side, side, 3), np.uint8), tile=(16, 16), metadata=None)
    rows = rows_of(bicrcl.label_archive(model, slides, out=tmp_path / "out", frame="all").folder)
    assert ["bicrcl-map" in row["error"] for row in rows.values()] == [True, True]
