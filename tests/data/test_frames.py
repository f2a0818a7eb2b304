import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile

import bicrcl
from bicrcl import BicrclError
from bicrcl.data.datasets import read_dataset
from bicrcl.data.scanning import read_whole
from dicoms import dicom, report
from support import command, picture

FRAMES = 5


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    """Each class has three loops, a file of one frame and a report. One ends in black."""
    folder = tmp_path_factory.mktemp("loops")
    for number, label in enumerate(["ant", "bee"]):
        (folder / label).mkdir()
        for loop in range(4):
            frames = [picture(label, f"{loop} {frame}") for frame in range(FRAMES if loop else 1)]
            frames += [0 * frames[0]] * (loop == 3)
            content = dicom(*frames, SeriesInstanceUID=f"1.{number}.{loop // 2}")
            (folder / label / f"loop{loop}.dcm").write_bytes(content)
        (folder / label / "report").write_bytes(report())
    return folder


def test_every_frame_is_learnt_and_a_file_stays_on_one_side(train, loops, tmp_path):
    options = {"frame": "all", "epochs": 0, "holdout": 0.3, "receipts": tmp_path / "r.csv"}
    model = train(loops, tmp_path / "run", **options)
    paths = [row["path"] for row in csv.DictReader((tmp_path / "r.csv").read_text().splitlines())]
    assert all(paths.count(path) == (1 if "loop0" in path else FRAMES) for path in paths)
    assert len(paths) + model.tasks[0].test_images == 2 * (1 + 3 * FRAMES) > len(paths)
    table = tmp_path / "forget.csv"
    padded = next(Path(path) for path in paths if "loop3" in path)
    table.write_text(f"path,label\n{padded},{padded.parent.name}\n")
    assert bicrcl.load(tmp_path / "run").forget(table, frame="all").tasks[0].forgotten == FRAMES


def test_eval_scores_frames_or_their_series(run, loops):
    flags = [run, loops, "--frame", "all", "--json"]
    assert json.loads(command("bicrcl-eval", *flags).stdout)["images"] == 34
    done = command("bicrcl-eval", *flags, "--group-by", "SeriesInstanceUID")
    groups = {row["group"]: row["images"] for row in json.loads(done.stdout)["by_group"]}
    assert groups == {"1.0.0": 6, "1.0.1": 11, "1.1.0": 6, "1.1.1": 11}
    assert "2 DICOM objects with no picture" in done.stderr and "SECRET" not in done.stdout
    assert 'or "all"' in command("bicrcl-eval", run, loops, "--frame", "al", status=2).stderr


def test_a_frame_has_one_key_however_it_is_asked_for(tmp_path):
    (tmp_path / "ant").mkdir()
    tifffile.imwrite(tmp_path / "ant" / "a.tif", np.stack([picture("ant", n) for n in range(3)]))
    every, one = (read_whole(read_dataset(tmp_path, frame=f).part("train")) for f in ("all", 2))
    assert every.keys[2:] == one.keys and len({s.file_hash for s in every.samples}) == 3


def test_reports_are_counted_and_are_no_class(loops, tmp_path):
    assert "left out: 2 DICOM objects with no picture" in read_dataset(loops, frame=0).describe()
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.dcm").write_bytes((loops / "ant" / "report").read_bytes())
    with pytest.raises(BicrclError, match="only DICOM objects with no picture"):
        read_dataset(tmp_path)
