"""The reviewer's decisions, and the names that they may type."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bicrcl.data.sample import Sample
from bicrcl_export.service.review.naming import close_to
from bicrcl_export.service.review.store import Case, Conflict, Store

CASES = [Case.of(Sample(f"{n}.png", key=bytes([n])), f"P{n % 2}") for n in range(4)]
TAB = 7
CLASSES = ["melanoma", "NV", "basal cell carcinoma", "neutrophil", "ig", "grade 1", "黑色素瘤"]


def opened(file):
    return Store(file, lambda keys, out: None)


def state(store):
    return {c.id: (c.label, c.skipped) for c in store.cases.values() if not c.is_open}


@given(
    st.lists(st.tuples(st.sets(st.integers(0, 3), min_size=1), st.sampled_from(["a", "b", None])))
)
def test_undo_retraces_every_step_even_after_a_restart(steps):
    with tempfile.TemporaryDirectory() as folder:
        store, states = opened(file := Path(folder) / "db"), []
        for rows, label in steps[:6]:
            states.append(state(store))
            store.decide([store.cases.get(CASES[row].id, CASES[row]) for row in rows], label, TAB)
        cases = store.cases
        store.close()
        store = opened(file)
        assert store.cases == cases
        for before in reversed(states):
            assert store.last_action(TAB + 1) is None
            store.undo(store.last_action(TAB))
            assert state(store) == before
        assert store.last_action(TAB) is None
        store.close()


def test_a_decision_on_many_images_is_saved_whole_or_not_at_all(tmp_path):
    store = opened(tmp_path / "db")
    store.decide(CASES[3:], "a")
    with pytest.raises(Conflict, match=r"3\.png was labelled as a"):
        store.decide(CASES, "b")
    assert state(store) == state(opened(tmp_path / "db")) == {CASES[3].id: ("a", False)}
    store.decide(CASES, "a")  # two tabs that agree lose nothing


def test_a_withdrawal_erases_the_diagnosis_from_the_file(tmp_path):
    store, case = opened(file := tmp_path / "db"), CASES[0]._replace(path="old-diagnosis/0.png")
    store.decide([case], "first-diagnosis", TAB)
    store.decide([store.cases[case.id]], "second-diagnosis", TAB)
    assert b"-diagnosis" in file.read_bytes() and file.stat().st_mode & 0o077 == 0
    store.withdraw([case], "P0")
    assert b"-diagnosis" not in file.read_bytes() and store.last_action(TAB) is None


def test_a_class_keeps_its_key_and_a_number_is_its_own(tmp_path):
    def keys(names):
        return {name: each.digit for name, each in opened(tmp_path / "db").classes(names).items()}

    assert keys(["m", "1", "z"]) == {"1": "1", "m": "2", "z": "3"}
    assert keys(["a", "z", "m", "1"]) == {"1": "1", "m": "2", "z": "3", "a": "4"}
    assert keys(["z", "a"]) == {"z": "3", "a": "4"}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *(("Melanoma", "melanoma"), ("melonoma", "melanoma"), ("MEL", "melanoma")),
        *(("nodular melanoma", "melanoma"), ("BCC", "basal cell carcinoma"), ("nv", "NV")),
        *(("neutrofil", "neutrophil"), ("grade 2", "grade 1"), ("黑色素瘤。", "黑色素瘤")),
        *(("basophil", None), ("dermatofibroma", None), ("pigmented", None), ("+", None)),
    ],
)
def test_a_name_that_is_close_to_a_class_is_found(typed, meant):
    assert close_to(typed, CLASSES) == [meant] * bool(meant)
