import shutil
from collections import Counter

import numpy as np
import pandas
import pytest
import torch
from cryptography.exceptions import InvalidTag
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import bicrcl
from bicrcl.corrections.learnt_rows import are_in
from bicrcl.data.imageset import ImageSet
from bicrcl.data.scanning import read_whole
from bicrcl.data.targets import Targets
from bicrcl.history.holdings import id_of
from bicrcl.learning.features import FeatureExtractor
from bicrcl.learning.ledger import pages
from bicrcl.learning.statistics import Statistics
from dicoms import dicom
from support import CLASSES, ROOT, command, contents, picture, probabilities, write_classes

SLOW = pytest.mark.slow


def images(labels, key):
    return [(picture(label, f"{key}{i}"), label) for i, label in enumerate(labels)]


def assert_same_model(found, expected, tolerance=1e-3):
    assert sorted(found.classes) == sorted(expected.classes)
    probes = [picture(label, "probe") for label in CLASSES]
    logits = [
        model.network.heads.project(torch.tensor(model.embed(probes)))
        @ model.network.heads.weights[..., np.argsort(model.classes)]
        for model in (found, expected)
    ]
    torch.testing.assert_close(*logits, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("wrong", "projection", "symmetry"),
    [
        (["ant", "cat", "cat", "dog", "bee"], 3000, "mirror"),
        pytest.param(["dog"] * 2 + ["cat"] * 7, 96, "all", marks=SLOW),
        pytest.param(["dog"], 96, "auto", marks=SLOW),
    ],
)
def test_with_no_training_the_heads_are_those_of_a_run_that_never_saw_them(
    train, one_by_one, wrong, projection, symmetry
):
    bad = [(picture("fox", f"bad{i}"), label) for i, label in enumerate(wrong)]
    second = images(["cat"] * 20 + ["dog"] * 14 + ["ant"] * 15, "second")
    models = []
    for extra in ([], bad):
        first = images(CLASSES[:2] * 15, "first")
        model = train(first, epochs=0, projection=projection, symmetry=symmetry)
        models.append(model.learn(second + extra).learn(images(["eel"] * 8, "third")))
    never, forgot = models[0], models[1].forget(bad)
    assert_same_model(forgot, never, 1e-5)
    assert [+Counter(t.images) for t in forgot.tasks] == [t.images for t in never.tasks]
    assert forgot.tasks[-1].ridge == pytest.approx(never.tasks[-1].ridge, rel=1e-3)
    assert [t.forgotten for t in forgot.tasks] == [0, len(bad), 0]


@pytest.mark.parametrize("mode", ["own", "shared", "transferred"])
def test_images_go_with_the_adapters_that_summed_them(train, mode, any_settings):
    options = {
        "preset": "paper",
        "radical_statistics": mode,
        "learning_rate": 0.2,
        "ema_decay": 0.5,
    }
    model = train(images(CLASSES[:2] * 6, "first"), **options)
    before = model.state.statistics["conservative"]
    second, third = images(CLASSES[2:4] * 6, "second"), images(CLASSES[4:] * 6, "third")
    model.learn(second).learn(third).forget(second + third)
    assert sorted(model.classes) == CLASSES[:2]
    for packed in model.state.statistics.values():
        for name, tensor in packed.items():
            torch.testing.assert_close(tensor, before[name], atol=1e-2, rtol=1e-3)


def test_one_call_corrects_labels_and_the_history_says_so(train, data, tmp_path, caplog):
    wrong = tmp_path / "wrong"
    shutil.copytree(write_classes(tmp_path / "right", ["bee"], 5, "new") / "bee", wrong / "ant")
    train(data, tmp_path / "0", epochs=0).learn(wrong).save(tmp_path / "1")
    before = contents(tmp_path / "1")
    arguments = ["right", "--from", 1, "--out", 2, "--forget", "wrong"]
    done = command("bicrcl-train", *arguments, cwd=tmp_path)
    assert "Forgot 5 images" in done.stderr and "count twice" not in done.stderr
    assert contents(tmp_path / "1") == before
    assert "5 of its images were forgotten" in (tmp_path / "2" / "report.html").read_text()
    expected = bicrcl.load(tmp_path / "0").learn(tmp_path / "right")
    assert_same_model(bicrcl.load(tmp_path / "2"), expected)
    command("bicrcl-train", *arguments, "--resume", cwd=tmp_path)
    for count in (4, 5):
        other = write_classes(tmp_path / f"other{count}", ["ant"], count)
        done = command("bicrcl-train", *arguments[:-1], other, "--resume", cwd=tmp_path, status=2)
        assert "other --forget" in done.stderr


def test_an_image_that_it_does_not_hold_is_refused_by_name(train, data, files, tmp_path):
    model = train(data, epochs=0)
    gone, kept, retired = (str(data / "train" / c / "train000.png") for c in CLASSES[:3])
    model.forget([(gone, "ant")]).relabel(retire="cat")
    before = probabilities(model.predict(files))
    for image, label, cause in [
        (gone, "ant", "never learnt, or is forgotten already"),
        (files[0], "ant", "never learnt"),
        (kept, "dog", "learnt as bee, not as dog"),
        (retired, "cat", "retired"),
    ]:
        with pytest.raises(bicrcl.BicrclError, match=f"{image}: .*{cause}"):
            model.forget([(kept.replace("000", "001"), "bee"), (image, label)])
    np.testing.assert_array_equal(probabilities(model.predict(files)), before)


def test_either_name_of_a_renamed_class_will_do(train, data):
    model = train(data, epochs=0).relabel({"ant": "bee"})
    ants = sorted((data / "train" / "ant").iterdir())
    model.forget([(ants[0], "ant"), (ants[1], "bee"), (ants[2], "bee")])
    assert model.tasks[0].images["bee"] == 21


def test_an_image_that_comes_again_counts_once_or_is_refused(train, data, tmp_path):
    train(data, tmp_path / "run", epochs=0)
    again = write_classes(tmp_path / "again", ["ant"], 14)
    shutil.copy(again / "ant" / "train013.png", again / "ant" / "copy.png")
    done = command("bicrcl-train", "again", "--from", "run", "--out", "more", cwd=tmp_path)
    assert "13 images have come before" in done.stderr
    assert bicrcl.load(tmp_path / "more").tasks[-1].images == {"ant": 2}
    for _ in range(2):
        command(
            "bicrcl-train", "again", "--from", "more", "--out", "same", "--resume", cwd=tmp_path
        )
    assert len(bicrcl.load(tmp_path / "same").tasks) == 2
    (again / "ant").rename(again / "bee")
    done = command("bicrcl-train", "again", "--from", "run", "--out", "no", cwd=tmp_path, status=2)
    assert "--forget" in done.stderr and "train003.png: was learnt as ant, not bee" in done.stderr
    assert not (tmp_path / "no").exists()


def test_a_whole_class_of_a_run_with_no_ledger_counts_once(tmp_path):
    folder = ROOT / "tests" / "fixtures" / "format2"
    model = bicrcl.load(folder / "run", backbone=folder / "backbone")
    model.learn(write_classes(tmp_path, ["ant", "gnu"], 12))
    assert model.tasks[-1].images == {"gnu": 12}


def test_an_image_is_known_by_its_pixels(train, data, tmp_path):
    pixels = picture("ant", "scan")
    (scan := tmp_path / "scan.dcm").write_bytes(dicom(pixels, PatientName="Roe^Jane"))
    model = train(data, epochs=0).learn([(scan, "ant")])
    scan.write_bytes(dicom(pixels, PatientName="Anonymous"))
    Image.open(data / "train" / "bee" / "train000.png").save(saved := tmp_path / "saved.bmp")
    model.forget([(scan, "ant"), (saved, "bee")])
    assert [task.forgotten for task in model.tasks] == [1, 1]


@pytest.mark.parametrize("projection", [96, 3000], ids=["dense", "factored"])
@pytest.mark.parametrize(
    ("learnt_in", "forgotten_in"), [("bf16", "fp32"), pytest.param("fp32", "bf16", marks=SLOW)]
)
def test_forgetting_is_exact_in_any_precision_by_image_or_receipt(
    train, files, tmp_path, one_by_one, projection, learnt_in, forgotten_in
):
    options = {"epochs": 0, "precision": learnt_in, "projection": projection, "symmetry": "none"}
    train(images(CLASSES[:3] * 12, "first"), tmp_path / "base", **options)
    staying, going = images(CLASSES[2:5] * 12, "stay"), images(CLASSES[3:] * 4, "go")
    receipts = tmp_path / "receipts.csv"
    bicrcl.train(staying + going, tmp_path / "run", from_run=tmp_path / "base", receipts=receipts)
    header, *rows = receipts.read_text().splitlines()
    assert header == "path,group,label,token" and len(rows) == 48

    def by_receipt(start, end):
        (file := tmp_path / f"{start}-{end}.csv").write_text("\n".join([header, *rows[start:end]]))
        return file

    never = bicrcl.train(staying, from_run=tmp_path / "base")
    for first, *then in (
        [going],
        [by_receipt(36, 48)],
        [going[:5], by_receipt(41, 48)],
        [by_receipt(41, 48), going[:5]],
    ):
        model = bicrcl.train(from_run=tmp_path / "run", forget=first, precision=forgotten_in)
        for data in then:
            model.forget(data)
        found, expected = (probabilities(m.predict(files)) for m in (model, never))
        np.testing.assert_allclose(found, expected, atol=1e-6, rtol=0)


@pytest.fixture(scope="module")
def base(train, tmp_path_factory):
    out = tmp_path_factory.mktemp("base") / "run"
    train(images(CLASSES[:2] * 25, "base"), out, epochs=0, symmetry="none", precision="fp32")
    return out


@pytest.mark.parametrize(
    "steps",
    [
        [("forget", 0), ("rename", 0), ("merge", 9), ("learn", 43), ("learn", 40), ("forget", 20)],
        [("merge", 14), ("forget", 3), ("rename", 0), ("learn", 0), ("forget", 5)],
        pytest.param([("rename", 1), ("merge", 7), ("merge", 33), ("forget", 1)], marks=SLOW),
        pytest.param([("learn", 4), ("forget", 0), ("forget", 2), ("merge", 28)], marks=SLOW),
    ],
)
def test_any_order_of_steps_gives_the_model_of_the_images_that_are_left(
    base, files, tmp_path_factory, one_by_one, steps
):
    folder, run, held = tmp_path_factory.mktemp("steps"), base, []
    names = {label: label for label in CLASSES}

    def named(pairs):
        return [(image, names[label]) for image, label in pairs]

    def new(key, number):
        """Enough of a class that its hashes put some in each fold."""
        return images([CLASSES[number % 6]] * 30, f"{key}-")

    for at, (step, number) in enumerate(steps):
        options = {}
        if step in ("learn", "merge"):
            options["data"] = named(added := new(at, number))
            held += added
        if step == "merge":
            bicrcl.train(from_run=run, **options).save(folder / f"{at}a", report=False)
            held += (added := new(f"other{at}", number // 6))
            bicrcl.train(named(added), from_run=run).save(folder / f"{at}b", report=False)
            run, options = folder / f"{at}a", {"merge": folder / f"{at}b"}
        elif step == "rename":
            old = names[label := CLASSES[number % 2]]
            names[label], options = f"{old}x", {"rename": {old: f"{old}x"}}
        elif step == "forget" and held:
            options["forget"] = named(held[number % 7 :: 7])
            del held[number % 7 :: 7]
        if options:
            bicrcl.train(from_run=run, **options).save(folder / str(at), report=False)
            run = folder / str(at)
    renamed = {old: name for old, name in names.items() if name != old}
    expected = bicrcl.load(base).relabel(renamed)
    expected = expected.learn(named(held)) if held else expected
    found, expected = (probabilities(m.predict(files)) for m in (bicrcl.load(run), expected))
    np.testing.assert_allclose(found, expected, atol=1e-6, rtol=0)


def test_no_file_confirms_an_image_once_it_is_forgotten(base, tmp_path):
    (file,) = write_classes(tmp_path / "one", ["gnu"], 1).rglob("*.png")
    bicrcl.train([(file, "gnu")], tmp_path / "with", from_run=base)
    bicrcl.train(out=tmp_path / "without", from_run=tmp_path / "with", forget=[(file, "gnu")])
    scanned = read_whole(ImageSet.of_files([str(file)], ["gnu"]))
    (sample,), fingerprint = scanned.samples, bytes.fromhex(scanned.fingerprint())

    def found(run):
        stored = b"".join(contents(tmp_path / run).values())
        marks = id_of(sample.key), sample.key, sample.file_hash, fingerprint
        return [mark in stored or mark.hex().encode() in stored for mark in marks]

    assert found("with") == [True, False, False, False] and not any(found("without"))


def test_a_sealed_row_opens_only_with_its_own_key(base):
    (page,) = pages(bicrcl.load(base).state).values()
    with pytest.raises(InvalidTag):
        page.unseal([0], [page.ids[0].numpy().tobytes()])


def test_receipts_are_kept_safe_and_read_however_they_are_saved(base, tmp_path):
    new, file = write_classes(tmp_path / "new", ["=gnu"], 12), tmp_path / "receipts.csv"
    call = {"from_run": base, "receipts": file, "group_by": r"(\d)\.png", "holdout": 0}
    bicrcl.train(new, tmp_path / "run", **call)
    header, *rows = (text := file.read_text()).splitlines()
    assert ",3,'=gnu,bicrcl-" in rows[3] and file.stat().st_mode & 0o77 == 0
    with pytest.raises(bicrcl.BicrclError, match="already exists, with other rows"):
        bicrcl.train(images(["hen"] * 3, ""), from_run=base, receipts=file)
    with pytest.raises(bicrcl.BicrclError, match="lies inside"):
        bicrcl.train(new, tmp_path / "out", **call | {"receipts": tmp_path / "out" / "r.csv"})
    assert file.read_text() == text
    shutil.rmtree(new)
    for lines, encoding in [
        (rows[:2], "utf-8"),
        (["Consent withdrawn", f"{header},Date", rows[0], header, rows[1]], "cp1252"),
        (["sep=;", header.replace(",", ";"), *(r.replace(",", ";") for r in rows[:2])], "utf-16"),
        ([header, rows[0], rows[1], rows[1], ",,,"], "utf-8-sig"),
    ]:
        file.write_text("\r\n".join(lines), encoding)
        assert bicrcl.load(tmp_path / "run").forget(file).tasks[-1].forgotten == 2
    assert bicrcl.load(tmp_path / "run").forget(pandas.read_csv(file)).tasks[-1].forgotten == 2
    for lines, cause in [
        ([header, rows[0], rows[1][:-1]], r"no whole token:\n.*line 3"),
        ([header, rows[0][:-4] + "0000"], "line 2: was never learnt"),
        ([header], "holds no receipts"),
    ]:
        file.write_text("\n".join(lines))
        with pytest.raises(bicrcl.BicrclError, match=cause):
            bicrcl.load(tmp_path / "run").forget(file)


def test_format_3_forgets_only_in_the_precision_that_the_sums_bear_out(tmp_path, monkeypatch):
    folder = ROOT / "tests" / "fixtures" / "format3"
    model = bicrcl.load(folder / "run", precision="bf16", backbone=folder / "backbone")
    dogs = [(path, "dog") for path in sorted(write_classes(tmp_path, ["dog"], 12).rglob("*.png"))]
    before = model.network.heads.weights
    with monkeypatch.context() as patch:  # as on a machine that cannot repeat the run's rounding
        patch.setattr(
            model,
            "_spares",
            lambda: [FeatureExtractor(model.network.copy().encoder, model.decoding, model.compute)],
        )
        with pytest.raises(bicrcl.BicrclError, match=r"nothing was changed.*all the images of"):
            model.forget(dogs[:3])
    assert model.network.heads.weights is before
    assert model.forget(dogs[:3]).tasks[-1].forgotten == 3
    model.forget(dogs[3:]).learn(dogs[1:]).forget(dogs[1:2])
    assert model.tasks[-1].images == {"dog": 10}


@given(st.integers(0, 999), st.sampled_from(["factor", "float32", "float64"]))
def test_rows_from_another_precision_are_never_taken_for_those_in_the_sums(seed, form):
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(40, 400, generator=generator).abs().double()
    index = torch.arange(40)
    classes, weights, folds = (index % 2, torch.ones(40).double(), (index % 5 == 1).byte())
    sums = Statistics.empty(400, torch.device("cpu"), compact=form == "factor")
    sums.grow(2)
    sums.add(hidden, Targets(classes.numpy()), weights, folds)
    if form == "float32":
        bands = {name: t.float().double() for name, t in sums.pack().items() if "band" in name}
        sums = Statistics.unpack(sums.pack() | bands, "cpu")
    for noise, shown in ((1e-6, True), (0.01, False)):
        again = hidden * (1 + noise * torch.randn(hidden.shape, generator=generator))
        for some in (slice(3), slice(0, None, 2)):
            rows = (column[some] for column in (again, classes, weights, folds))
            assert are_in(sums, *rows, form != "float64") == shown


def test_an_old_run_says_that_it_cannot_but_forgets_what_it_learns_now():
    folder = ROOT / "tests" / "fixtures" / "format2"
    model, new = bicrcl.load(folder / "run", backbone=folder / "backbone"), images(["gnu"] * 6, "")
    with pytest.raises(bicrcl.BicrclError, match=r"did not record; go back"):
        model.forget(new)
    assert "gnu" not in model.learn(new).forget(new).classes


def test_mislabelled_images_lead_the_list_of_suspects(train, data, tmp_path):
    shutil.copytree(data / "train", tmp_path / "data")
    for name in ("train000.png", "train001.png"):
        (tmp_path / "data" / "ant" / name).rename(tmp_path / "data" / "bee" / f"ant-{name}")
    train(tmp_path / "data", tmp_path / "run", tasks=2, symmetry="mirror")
    command("bicrcl-eval", "run", "data", "--suspects", "list.csv", cwd=tmp_path)
    header, *rows = (tmp_path / "list.csv").read_text().splitlines()
    assert len(rows) == 72 and all("ant-train" in r and ",bee,ant," in r for r in rows[:2])
    (tmp_path / "list.csv").write_text("\n".join([header, *rows[:2]]))
    command("bicrcl-train", "--from", "run", "--out", "run2", "--forget", "list.csv", cwd=tmp_path)
    assert sum(task.forgotten for task in bicrcl.load(tmp_path / "run2").tasks) == 2
