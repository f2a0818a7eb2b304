"""The reviewer's decisions, and the names that they may type."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bicrcl.data.sample import Sample
from bicrcl_export.service.review.naming import close_to
from bicrcl_export.service.review.store import Case, Conflict, Store

CASES = [Case.of(Sample(f"{n}.png", key=bytes([n])), f"P{n % 2}") for n in range(4)]
CLASSES = ["melanoma", "NV", "basal cell carcinoma", "neutrophil", "ig", "grade 1", "黑色素瘤"]


def state(store):
    return {c.id: (c.label, c.skipped) for c in store.cases.values() if not c.is_open}


@given(
    st.lists(st.tuples(st.sets(st.integers(0, 3), min_size=1), st.sampled_from(["a", "b", None])))
)
def test_undo_retraces_every_step_even_after_a_restart(steps):
    with tempfile.TemporaryDirectory() as folder:
        store, states, last = Store(file := Path(folder) / "db"), [], None
        for rows, label in steps[:6]:
            before = state(store)
            with contextlib.suppress(Conflict):  # a skip of a labelled image
                shown = [store.cases.get(CASES[row].id, CASES[row]) for row in rows]
                last = store.decide(shown, label, last)
                states.append(before)
        cases = store.cases
        store.close()
        store = Store(file)
        assert store.cases == cases
        for before in reversed(states):
            store.undo(action := store.action(last))
            assert state(store) == before and store.action(last) is None
            last = action.previous
        store.close()


def test_a_decision_on_many_images_is_saved_whole_or_not_at_all(tmp_path):
    store = Store(tmp_path / "db")
    store.decide(CASES[3:], "a")
    with pytest.raises(Conflict, match=r"3\.png was labelled as a"):
        store.decide(CASES, "b")
    assert state(store) == state(Store(tmp_path / "db")) == {CASES[3].id: ("a", False)}
    store.decide(CASES, "a")  # two tabs that agree lose nothing


def test_a_withdrawal_erases_the_diagnosis_from_the_file(tmp_path):
    store = Store(file := tmp_path / "db")
    store.decide(CASES[:1], "first-diagnosis")
    action = store.decide([store.cases[CASES[0].id]], "second-diagnosis")
    store.note_taught("task", store.cases.values())
    assert b"-diagnosis" in file.read_bytes() and file.stat().st_mode & 0o077 == 0
    store.withdraw(CASES[:1], "P0")
    assert b"-diagnosis" not in file.read_bytes() and store.action(action) is None
    store.keep_out(CASES)
    assert [*store.cases] == [CASES[0].id, CASES[2].id]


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
