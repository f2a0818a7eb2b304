import numpy as np
import pytest

import bicrcl
from bicrcl import BicrclError


@pytest.mark.parametrize(
    ("verb", "options", "cause"),
    [
        ("train", {"taks": 2}, "did you mean 'tasks'"),
        ("train", {"learning_rat": 1}, "did you mean 'learning_rate'"),
        ("train", {"holdout": 1}, "holdout must be a share between 0 and 1"),
        ("train", {"out": 3}, "out must be a path, not 3"),
        ("train", {"from_run": ["a", "b"]}, "from_run must be a path"),
        ("train", {"config": {"epochs": 1}}, "config must be a path"),
        ("train", {"resume": "no"}, "resume must be True or False"),
        ("train", {"device": 0}, "device must be 'auto', 'cpu' or 'cuda', not 0"),
        ("train", {"rename": [("a", "b")]}, "rename must be"),
        ("train", {"epochs": {(1, 2): 3}}, "epochs must be"),
        ("load", {}, "missing a required argument: 'path'"),
        ("load", {"path": None}, "path must be a path"),
        ("load", {"path": "run", "devise": "cpu"}, "did you mean 'device'"),
        ("load", {"path": "run", "precision": 16}, "precision must be"),
        ("learn", {"data": "new", "epochs": 1}, "unknown option 'epochs'"),
        ("save", {"out": None}, "out must be a path"),
        ("save", {"out": "run", "overwrite": True}, "unknown option 'overwrite'"),
        ("relabel", {"retire": 3}, "retire must be"),
        ("relabel", {"rename": {"ant": None}}, "rename must be"),
        ("relabel", {"merge": "ant"}, "unknown option 'merge'"),
    ],
)
def test_a_wrong_call_is_a_bicrcl_error(run, verb, options, cause):
    owner = bicrcl if verb in ("train", "load") else bicrcl.load(run)
    with pytest.raises(BicrclError, match=cause):
        getattr(owner, verb)(**options)


@pytest.mark.parametrize("kind", [iter, np.array, set])
def test_names_may_come_in_any_collection(run, kind):
    model = bicrcl.train(from_run=run, retire=kind(["ant", "bee"]))
    assert model.classes == ["cat", "dog", "eel", "fox"]
