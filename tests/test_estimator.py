"""The model as a scikit-learn classifier."""

import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.utils.estimator_checks import estimator_checks_generator
from sklearn.utils.validation import validate_data

import bicrcl
from bicrcl import BiCRCLClassifier, BicrclError
from support import CLASSES, FINDINGS, ROOT, findings_picture, picture, write_classes

GUIDE = (ROOT / "docs" / "guides" / "scikit-learn.md").read_text()
RULED_OUT = set(re.findall(r"`(check_\w+)`", GUIDE))
SMALL = {"preset": "fast", "depth": "all", "device": "cpu", "precision": "fp32", "epochs": 0}
SMALL |= {"projection": 64, "adapter_width": 4, "symmetry": "none", "changed_views": 0}


@pytest.fixture
def model(backbone):
    return BiCRCLClassifier(backbone=backbone, **SMALL)


def some(labels, count=8, key="train"):
    y = np.repeat(labels, count)
    return np.stack([picture(str(label), f"{key}{i}") for i, label in enumerate(y)]), y


def some_findings(count=60, seed=0):
    y = (np.random.default_rng(seed).random((count, len(FINDINGS))) < 0.4).astype(int)
    present = [np.array(FINDINGS)[row > 0].tolist() for row in y]
    return np.stack([findings_picture(x, f"{seed}-{i}") for i, x in enumerate(present)]), y


class Checked(BiCRCLClassifier):
    """The checks pass over an estimator that takes no matrix."""

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = True
        tags.input_tags.one_d_array = tags.input_tags.three_d_array = False
        return tags


class Drawn(Checked):
    """It draws each row of numbers as an image. All else is the estimator's own."""

    def _samples(self, X):
        fitting = not hasattr(self, "model_")
        rows = validate_data(self, X, reset=fitting, dtype=float)
        waves = np.random.default_rng(0).normal(size=(rows.shape[1], 48)) * np.geomspace(
            0.02, 1, 48
        )
        pixels = (128 + 100 * np.sin(rows @ waves)).astype(np.uint8).reshape(-1, 4, 4, 3)
        pixels = pixels.repeat(8, 1).repeat(8, 2)
        if fitting:  # the checks give equal rows different labels, and equal images would clash
            pixels[:, 0, 0, 0], pixels[:, 0, 0, 1] = divmod(np.arange(len(rows)), 256)
        elif len(rows) <= 20:  # one check wants nine digits, which depend on the place in a batch
            self.model_.batch_size = 1
        return super()._samples(pixels)


CHECKS = [check for _, check in estimator_checks_generator(Drawn())]


def name_of(check):
    return name_of(check.func) if hasattr(check, "func") else check.__name__


@pytest.mark.parametrize("check", [c for c in CHECKS if name_of(c) not in RULED_OUT], ids=name_of)
def test_scikit_learns_own_checks(check, backbone):
    kind = Checked if "sparse" in name_of(check) else Drawn
    check(kind(backbone=backbone, **SMALL))


def test_the_guide_rules_out_only_checks_that_exist():
    assert {*map(name_of, CHECKS)} > RULED_OUT


@pytest.mark.parametrize(
    "labels", [["fox", "cat", "unknown", "ant"], [10, 9, 2, -1], [3.0, 2.0, 1.0, 0.0]], ids=str
)
def test_classes_stay_sorted_in_their_own_type_when_new_ones_come(model, labels):
    model.fit(*some(labels[:2])).partial_fit(*some(labels[2:]))
    X, y = some(labels, 4, "test")
    assert model.classes_.tolist() == sorted(labels)
    assert model.classes_.dtype == model.predict(X).dtype == y.dtype
    assert len(model.model_.tasks) == 2
    assert model.score(X, y) > 0.9  # two columns in the wrong order would halve it
    assert roc_auc_score(y, model.predict_proba(X), multi_class="ovr") > 0.95
    with pytest.raises(ValueError, match="Mix of label"):
        model.partial_fit(*some([7] if isinstance(labels[0], str) else ["gnu"]))
    assert model.fit(*some([True, False])).classes_.tolist() == [False, True]


def test_a_class_that_is_only_announced_has_a_column_of_zeros(model):
    X, y = some(["ant", "cat"])
    found = model.partial_fit(X, y, classes=["cat", "bee", "ant"]).predict_proba(X)
    assert found.any(0).tolist() == [True, False, True]


def test_each_form_of_x_gives_the_same_model(model, tmp_path):
    X, y = some(CLASSES[:2], 6)
    paths = [tmp_path / f"{i}.png" for i in range(len(X))]
    for pixels, path in zip(X, paths, strict=True):
        Image.fromarray(pixels).save(path)
    expected = model.fit(X, y).predict_proba(X)
    frame = pandas.DataFrame({"scan": [*map(Image.fromarray, X)], "age": 1}, index=range(12, 0, -1))
    for form in paths, np.array(paths, str)[:, None], frame["scan"], frame:
        np.testing.assert_allclose(model.predict_proba(form), expected, atol=1e-6)
    ids = pandas.Series(range(len(X)), name="id")
    np.testing.assert_allclose(
        model.set_params(images=tmp_path).fit(ids, y).predict_proba(ids), expected, atol=1e-6
    )
    model.set_params(images=None)
    assert model.predict(X[..., 0]).shape == y.shape
    for wrong in X.reshape(len(X), -1), str(tmp_path), [tmp_path]:
        with pytest.raises(ValueError, match="each row"):
            model.predict(wrong)


def test_a_repeated_image_is_learnt_once_and_answered_each_time(model):
    X, y = some(CLASSES[:2])
    rows = [*range(len(X)), 0, 0, 9]
    assert model.fit(X[rows], y[rows]).model_.tasks[0].size == len(X)
    assert model.predict(X[rows]).tolist() == y[rows].tolist()
    assert len(model.partial_fit(X, y).model_.tasks) == 1


def test_searching_cloning_and_groups(model):
    X, y = some(CLASSES[:3])
    grid = {"projection": np.array([32, 64]), "tasks": [2]}
    groups = np.arange(len(X)) // 2
    search = GridSearchCV(model, grid, cv=2, error_score="raise").fit(X, y)
    best = search.best_estimator_
    assert best.model_.config.projection == search.best_params_["projection"]
    assert len(best.model_.tasks) == 2
    assert not hasattr(clone(best), "model_")
    assert min(cross_val_score(model, X, y, cv=2, params={"groups": groups})) == 1
    with pytest.raises(BicrclError, match="epochs"):
        model.set_params(epochs="many").fit(X, y)


def test_it_is_saved_pickled_and_goes_on_from_a_run(model, tmp_path):
    model.fit(*some([5, 20])).save(tmp_path / "run")
    X, y = some([5, 20, 3], 4, "test")
    np.testing.assert_array_equal(
        bicrcl.load(tmp_path / "run", device="cpu").predict_proba(list(X)), model.predict_proba(X)
    )
    later = BiCRCLClassifier(from_run=tmp_path / "run", device="cpu").fit(*some([3]))
    later = pickle.loads(pickle.dumps(later))
    assert later.classes_.tolist() == [3, 5, 20]
    assert later.score(X, y) == 1
    assert later.partial_fit(*some([4])).classes_.tolist() == [3, 4, 5, 20]


def test_a_matrix_of_findings(model):
    (X, y), (test, truth) = some_findings(), some_findings(30, 1)
    first = pandas.DataFrame(y[:, :1:-1], columns=FINDINGS[:1:-1]).astype(float)
    first.iloc[:5, 0] = np.nan
    model.fit(X, first).partial_fit(X, pandas.DataFrame(y[:, :2], columns=FINDINGS[:2]))
    order = [3, 2, 0, 1]
    assert model.classes_.tolist() == [FINDINGS[at] for at in order]
    assert min(roc_auc_score(truth[:, order], model.predict_proba(test), average=None)) > 0.9
    answers = [{*answer["findings"]} for answer in model.model_.predict(list(test))]
    assert [{*model.classes_[row > 0]} for row in model.predict(test)] == answers
    table = pandas.DataFrame(truth, columns=FINDINGS).astype(float)
    right = (model.predict(test) == truth[:, order]).all(1)
    assert model.score(test, table) == right.mean() > 0.3
    table.iloc[:10] = np.nan
    assert model.score(test, table) == right[10:].mean()
    with pytest.raises(ValueError, match="y has a column '0'"):
        model.score(test, truth)
    assert cross_val_predict(model, X, y, cv=2, method="predict_proba").shape == y.shape
    assert min(cross_val_score(model, X, y, cv=2, scoring="roc_auc")) > 0.8
    with pytest.raises(ValueError, match="one column for each finding"):
        model.fit(X, 2 * y)


def test_the_guide_runs(backbone, findings, tmp_path, monkeypatch):
    write_classes(tmp_path / "cells", CLASSES[:3], 6)
    shutil.copytree(findings, tmp_path / "xrays")
    table = pandas.read_csv(findings / "test.csv")
    for title, name in zip(["Effusion", "Mass"], FINDINGS, strict=False):
        table[title] = table["findings"].str.contains(name).astype(int)
    table.to_csv(tmp_path / "xrays" / "findings.csv")
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", GUIDE))
    small = {"SMALL": SMALL | {"backbone": backbone}}
    exec(code.replace('preset="fast"', "**SMALL"), small)
    assert small["model"].classes_.tolist() == ["Effusion", "Mass"]
    assert bicrcl.load("bundle").classes == bicrcl.load("run").classes == ["bee", "cat", "ant"]


def test_importing_the_package_needs_no_scikit_learn():
    script = "import sys; sys.modules['sklearn'] = None; import bicrcl; bicrcl.BiCRCLClassifier"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'bicrcl[sklearn]'" in done.stderr.splitlines()[-1]
