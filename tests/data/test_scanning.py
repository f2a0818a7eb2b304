"""What training finds out about its images before it starts."""

import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import bicrcl
from bicrcl import BicrclError
from bicrcl.data.datasets import read_dataset
from bicrcl.data.holdout import hold_out
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import decode_ahead, pixel_batches
from bicrcl.data.sample import Sample
from bicrcl.data.scanning import scan_images, scanned
from dicoms import PATIENT, dicom
from support import CLASSES, command, contents, json_lines, picture, probabilities, write_classes


@given(st.integers(0, 999), st.integers(1, 4))
def test_a_hold_out_is_stratified_and_splits_no_group(seed, per_group):
    random = np.random.default_rng(seed)
    labels = ["common"] * 400 + ["rare"] * 60 + ["single"]
    patients = np.arange(len(labels)) // per_group
    copies = np.arange(len(labels))
    copies[random.integers(460, size=10)] = random.integers(460, size=10)
    train, test = hold_out(ImageSet(range(len(labels)), labels), 0.25, seed, patients, copies)
    assert sorted([*train.samples, *test.samples]) == list(range(len(labels)))
    for ties in (patients, copies):
        assert not set(ties[train.samples]) & set(ties[test.samples])
    held = Counter(test.labels)
    assert abs(held["common"] - 100) <= 20 and abs(held["rare"] - 15) <= 4 and not held["single"]


def test_dicom_with_no_extension_is_held_out_by_patient_and_leaves_no_trace(backbone, tmp_path):
    rows = ["image_id,dx,lesion_id"]
    for label, i in [(label, i) for label in CLASSES[:2] for i in range(15)]:
        (tmp_path / f"MRN{label}{i}").write_bytes(dicom(picture(label, i)))
        rows.append(f"MRN{label}{i},{label},LESION{label}{i // 3}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    flags = [
        "--backbone",
        backbone,
        "--epochs",
        1,
        "--group-by",
        "lesion_id",
        "--out",
        tmp_path / "run",
    ]
    done = command("bicrcl-train", tmp_path / "labels.csv", *flags)
    model = bicrcl.load(tmp_path / "run")
    assert model.metrics["tasks"][0]["test_images"] == 6 and model.metrics["acc_last"] == 100
    everything = (
        b"".join(contents(tmp_path / "run").values()) + (done.stdout + done.stderr).encode()
    )
    assert not [word for word in (PATIENT, "MRNant", "LESION") if word.encode() in everything]


def test_a_frame_reaches_the_decoder(bundle, tmp_path):
    (tmp_path / "bee").mkdir()
    (tmp_path / "bee" / "clip").write_bytes(dicom(picture("ant", 0), picture("bee", 0)))
    assert "2 frames" in command("bicrcl-predict", bundle, tmp_path, status=1).stderr
    assert "\tbee\t" in command("bicrcl-predict", bundle, tmp_path, "--frame", 1).stdout
    assert (
        json_lines(command("bicrcl-eval", bundle, tmp_path, "--frame", 1, "--json"))[0]["accuracy"]
        == 100
    )


def test_unreadable_images_are_skipped_only_when_asked(train, data, files, tmp_path, caplog):
    folder = shutil.copytree(data, tmp_path / "data")
    (folder / "train" / "ant" / "zz.jpg").write_text("hello")
    (folder / "test" / "bee" / "gone.png").symlink_to("nowhere")
    with pytest.raises(BicrclError, match=r"(?s)2 images.*--skip-unreadable.*zz\.jpg.*gone\.png"):
        train(folder)
    assert train(folder, skip_unreadable=True).predict(files) == train(data).predict(files)
    assert "zz.jpg: not an image" in caplog.text


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "IMG_1"])
def test_a_phones_photo_is_not_passed_over(train, tmp_path, name):
    folder = write_classes(tmp_path, CLASSES[:2], 2)
    (folder / "ant" / name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(BicrclError, match=f"{name}: HEIC is not supported"):
        train(folder)


def test_blank_and_transparent_images_get_a_warning_but_not_in_every_epoch(tmp_path, caplog):
    plain = picture("ant", 0)
    blank, faint, framed = plain // 64, np.dstack([plain, plain[..., 0] // 4]), plain.copy()
    blank[0, 0], framed[8:] = 255, 0
    images = {"blank": blank, "faint": faint, "plain": plain, "framed": framed}
    files = [str(tmp_path / f"{name}.png") for name in images]
    for file, image in zip(files, images.values(), strict=True):
        Image.fromarray(image).save(file)
    assert len(scan_images([ImageSet.of_files(map(str, files), ["ant"] * 4)], False)[0]) == 4
    list(pixel_batches([files], 8))
    list(decode_ahead(files, 8, 1))
    transparent = f"{files[1]}: most of it is transparent, and is read as white"
    assert caplog.messages == [
        "2 images may not be read as you meant:\n"
        f"  {files[0]}: it decodes to nearly one colour\n  {transparent}",
        transparent,
    ]


def test_identical_files_are_reported_by_kind(train, tmp_path, caplog):
    first = write_classes(tmp_path / "train", CLASSES[:2], 12) / "ant"
    write_classes(tmp_path / "test", CLASSES[:2], 1, "test")
    for number, copy in enumerate(
        ("train/ant/twice.png", "train/bee/clash.png", "test/ant/leak.png")
    ):
        shutil.copy(first / f"train00{number}.png", tmp_path / copy)
    shutil.copy(tmp_path / "test/bee/test000.png", tmp_path / "test/bee/again.png")
    assert train(tmp_path, epochs=0).tasks[0].images == {"ant": 11, "bee": 12}
    expected = {"different labels": "clash", "within the test images": "again"}
    assert "twice" not in caplog.text and caplog.text.count("identical images") == 1
    for kind, name in expected.items():
        assert any(kind in message and name in message for message in caplog.messages)


def test_scanned_gives_keys_and_leaves_the_rest_as_they_are(files, caplog):
    samples = [Sample("gone.png"), Sample(files[0]), Sample(files[1], key=b"own")]
    gone, read, kept = scanned(samples)
    assert (gone.key, len(read.key), kept.key, caplog.text) == (b"", 16, b"own", "")


def test_an_image_set_is_learnt_as_it_stands(train, files, tmp_path):
    groups = [f"g{row // 2}" for row in range(8)]
    images = ImageSet.of_files(files[:8], ["unsure"] * 4 + ["a|b"] * 4, groups)
    assert read_dataset(images, group_by="word", frame="all").part("train") is images
    model = train(images, epochs=0, receipts=(receipts := tmp_path / "r.csv"))
    assert model.tasks[0].images == {"unsure": 4, "a|b": 4}
    assert sorted(row.split(",")[1] for row in receipts.read_text().splitlines()[1:]) == groups


def test_other_sizes_and_a_rare_class_get_warnings(run, data, tmp_path, caplog):
    model = bicrcl.load(run, device="cpu")
    (tmp_path / "new" / "gnu").mkdir(parents=True)
    Image.fromarray(picture("gnu", 0)).resize((200, 100)).save(tmp_path / "new" / "gnu" / "a.png")
    model.learn(tmp_path / "new")
    assert (
        "gnu (1)" in caplog.text and "200 x 100, unlike the earlier tasks' 48 x 40" in caplog.text
    )


def test_a_later_task_cannot_respell_a_class(run, tmp_path):
    with pytest.raises(BicrclError, match="'ant' and 'Ant' differ only"):
        bicrcl.load(run).learn(write_classes(tmp_path, ["Ant"], 2))


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("copies", [1, 12])
def test_one_image_or_only_copies_still_give_a_finite_head(train, tmp_path, preset, copies):
    for file in list(write_classes(tmp_path, CLASSES[:3], 1).rglob("*.png")):
        for number in range(1, copies):
            shutil.copy(file, file.with_stem(str(number)))
    results = train(tmp_path, preset=preset, tasks=3).predict(
        [picture(c, "train0") for c in CLASSES[:3]]
    )
    assert np.isfinite(probabilities(results)).all()
