"""A lesson's labels, judged by the model that they are taught to."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bicrcl
from bicrcl.history.lineage import contradictions
from bicrcl.learning.contradiction import _blamed, log_odds
from support import CLASSES, picture, write_classes


@pytest.fixture(scope="module")
def base(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    train(write_classes(folder / "data", CLASSES[:4], 30), folder / "run", epochs=0)
    return folder / "run"


def lesson(**labels):
    """Fifteen pictures of each class, under the label that it is given."""
    return [(picture(kind, f"new{n}"), label) for kind, label in labels.items() for n in range(15)]


def contradicted(base, images, **options):
    model = bicrcl.load(base, device="cpu").learn(images, **options)
    return {found.label: found.taken_for for found in model.tasks[-1].contradicted}


@given(st.integers(0, 2**31), st.integers(2, 9))
def test_the_odds_are_fair_to_labels_that_follow_the_probabilities(seed, classes):
    """Then their mean is 1 at the most, so by Markov's inequality they are seldom large."""
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(classes))
    odds = np.exp(log_odds(np.tile(probabilities, (classes, 1)), np.arange(classes)))
    assert probabilities @ odds <= 1 / 0.95


def test_wrong_labels_are_named_and_right_ones_are_not(base, caplog):
    assert contradicted(base, lesson(ant="ant", bee="bee")) == {}
    assert "contradict" not in caplog.text
    assert [*contradicted(base, lesson(ant="bee"))["bee"]] == ["ant"]
    assert "the 15 images labelled bee contradict the model" in caplog.text


def test_two_swapped_classes_are_found_among_more_right_labels(base):
    right = [(picture(kind, f"more{n}"), kind) for kind in ("cat", "dog") for n in range(40)]
    swapped = lesson(ant="bee", bee="ant")[::2]  # under ten of each
    assert {*contradicted(base, right + swapped)} == {"ant", "bee"}


def test_one_unlikely_label_is_not_blamed_beside_wrong_ones():
    most = log_odds(np.eye(8)[[0, 0]], np.array([1, 0]))[0]
    assert _blamed(np.array([30, most, -2]), np.array([26, 1, 1])).tolist() == [0]
    assert _blamed(np.array([1.2, 1.2, 1.2, -0.1]), np.full(4, 3)).tolist() == [0, 1, 2]


def test_a_new_class_a_new_site_and_a_few_images_are_not_judged(base):
    assert contradicted(base, lesson(ant="gnu")) == {}
    elsewhere = [(255 - image, label) for image, label in lesson(ant="ant", bee="bee", cat="cat")]
    answers = bicrcl.load(base).predict([image for image, _ in elsewhere])
    assert (
        np.mean([x["label"] == label for x, (_, label) in zip(answers, elsewhere, strict=True)])
        < 0.4
    )
    assert contradicted(base, elsewhere) == {}
    assert contradicted(base, lesson(ant="bee")[:3]) == {}


def test_it_lapses_once_those_images_are_forgotten_and_follows_a_renaming(base):
    old = bicrcl.load(base, device="cpu")
    new = bicrcl.load(base, device="cpu").learn(wrong := lesson(ant="bee"))
    assert contradictions(new.tasks, new.tasks) == []
    assert len(contradictions(old.tasks, new.forget(wrong[:2]).relabel({"bee": "wasp"}).tasks)) == 1
    assert contradictions(old.tasks, new.forget(wrong[2:]).tasks) == []
