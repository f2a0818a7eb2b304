"""The order of the review queue, on features whose classes are known."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bicrcl.decisions.ranking import ENOUGH, PATIENCE, Pool, sought
from bicrcl.decisions.scores import Scores

CLASSES = ["a", "b"]


def pool_of(kinds, confidence, unfamiliarity=None, batch=16):
    """Each kind of image has a look of its own. An image's name is its number."""
    random, count = np.random.default_rng(0), len(kinds)
    features = (random.normal(size=(9, 64))[kinds] + random.normal(size=(count, 64))).astype("f")
    probabilities = np.column_stack([confidence, 1 - np.array(confidence)])
    flags = np.zeros(count) if unfamiliarity is None else np.array(unfamiliarity)
    pool = Pool(CLASSES, None)
    for start in range(0, count, batch):
        rows, zero = slice(start, start + batch), np.zeros(0)
        scores = Scores(probabilities[rows], zero, zero, zero, flags[rows], zero, features[rows])
        pool.add([*map(str, range(count))][rows], scores)
    return pool


def review(pool, label_of, count):
    waiting, seen = dict.fromkeys(pool.names), []
    for _ in range(count):
        del waiting[name := pool.next(waiting, seen)]
        seen.append((name, label_of(int(name))))
    return [int(name) for name, _ in seen]


def test_doubt_and_unfamiliarity_each_bring_a_case_forward():
    assert pool_of([0] * 3, [0.9, 0.6, 0.8]).next("012", []) == "1"
    assert pool_of([0] * 3, [0.9] * 3, [0.1, 0.2, 3]).next("012", []) == "2"


def test_the_queue_does_not_dwell_on_one_kind_of_doubtful_image():
    kinds = np.arange(300) % 6
    confidence = np.where(kinds == 0, 0.5, np.where(kinds == 1, 0.6, 0.99))
    assert {0, 1} <= {*kinds[review(pool_of(kinds, confidence), lambda _: "a", 3)]}


def test_one_example_finds_a_new_class_of_which_the_model_is_sure():
    kinds = np.where(np.arange(600) % 30, np.arange(600) % 4, 8)
    confidence = np.random.default_rng(1).uniform(0.6, 1, 600)
    confidence[0] = 0.5
    pool = pool_of(kinds, confidence)
    assert (kinds[review(pool, lambda row: "new" if kinds[row] == 8 else "a", 12)] == 8).sum() >= 10
    assert (kinds[review(pool, lambda _: "a", 12)] == 8).sum() <= 2
    for seen in ([], [("0", "a")], [("0", "new")]):
        found = pool.similar("0", pool.names, seen, 12)
        assert "0" not in found and {*kinds[[*map(int, found)]]} == {8}


def test_the_search_ends_with_enough_examples_or_none_for_long():
    assert sought([("0", "new"), ("1", None)] + [("2", "a")] * (PATIENCE - 1), CLASSES) == "new"
    assert sought([("0", "new")] + [("2", "a")] * PATIENCE, CLASSES) is None
    assert sought([("0", "rare")] + [("1", "new")] * ENOUGH, CLASSES) == "rare"


@given(st.lists(st.sampled_from(["a", "new", None]), min_size=1, max_size=20), st.integers(1, 8))
def test_every_image_comes_once_whatever_its_batch(labels, batch):
    kinds, confidence = np.arange(len(labels)) % 3, np.linspace(0.5, 1, len(labels))
    pool = pool_of(kinds, confidence, batch=batch)
    assert sorted(review(pool, labels.__getitem__, len(labels))) == [*range(len(labels))]
    assert pool.next(["unscored"], []) is None
    assert pool.answer("0") == ({"a": 0.5, "b": 0.5}, 0)
