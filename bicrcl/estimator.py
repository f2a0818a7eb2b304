"""A model as a scikit-learn classifier. It only translates: X to images, and y to names."""

from collections.abc import Sequence
from dataclasses import make_dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted

from bicrcl.api import train
from bicrcl.data.imageset import ImageSet
from bicrcl.data.options import TableOptions
from bicrcl.data.sample import Sample
from bicrcl.data.sources.objects import samples_of
from bicrcl.data.targets import ABSENT, PRESENT, UNKNOWN, Findings, Targets
from bicrcl.decisions import rules
from bicrcl.errors import BicrclError
from bicrcl.run.options import SettingOptions
from bicrcl.runtime.pictures import Pictures
from bicrcl.utils.names import composed
from bicrcl.utils.validation import PathLike

FOR_EVERY_FIT = ["holdout", "skip_unreadable"]
FOR_THE_FIRST = [*SettingOptions.model_fields, "config", "device", "from_run"]
FOR_THE_FIRST += ["tasks", "task_sizes", "class_order"]

if TYPE_CHECKING:
    Parameters = Any
else:  # scikit-learn finds an estimator's parameters in the signature of its `__init__`
    _names = [*FOR_THE_FIRST, *FOR_EVERY_FIT, *TableOptions.model_fields, "frame"]
    Parameters = make_dataclass(
        "Parameters", [(name, Any, None) for name in _names], kw_only=True, eq=False, repr=False
    )


class WrongInput(BicrclError, ValueError):
    """scikit-learn's callers expect the second."""


class BiCRCLClassifier(ClassifierMixin, BaseEstimator, Parameters):
    """Its parameters are keywords of `bicrcl.train`, and None leaves one as the preset has it.

    X has a path, an array or a PIL image for each row. y has a label for each row, or a column of
    1, 0 and NaN for each finding. `model_` is the model that `bicrcl.train` would have given.
    """

    classes_: np.ndarray

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Learn from the start. `groups` has each image's patient, for calibration."""
        for name in "model_", "classes_":
            self.__dict__.pop(name, None)
        return self.partial_fit(X, y, groups=groups)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, groups: Any = None) -> Self:
        """Learn one more task, which may bring new classes. So `classes` is never needed."""
        if y is None:
            raise WrongInput("fitting requires y to be passed, but the target y is None")
        model, samples = getattr(self, "model_", None), self._samples(X)
        earlier = [self.classes_] if model else []
        several = self.multi_label or (np.asarray(y).shape[1:] or (1,))[0] > 1
        if model.multi_label if model else several:
            labels, columns = _findings(y)
            known = _in_turn(*earlier, columns)
        else:
            check_classification_targets(y := column_or_1d(y, warn=True))
            labels = [*map(_name, y.tolist())]
            known = unique_labels(*earlier, y, *([] if classes is None else [classes]))
        check_consistent_length(range(len(samples)), labels, groups)
        data = ImageSet(samples, labels, groups=None if groups is None else [*map(str, groups)])
        options = self._parameters(FOR_EVERY_FIT)
        if model:
            model.learn(data, **options)
        else:
            options |= self._parameters(FOR_THE_FIRST) | {"multi_label": data.multi_label}
            model = train(data, **options)
            known = _with_inherited(known, model.classes, model.multi_label)
        self.model_, self.classes_ = model, known
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """[N, classes], in the order of `classes_`. An unreadable image is an error."""
        check_is_fitted(self)
        return self._arranged(self.model_.predict_proba(self._samples(X)))

    def predict(self, X: Any) -> np.ndarray:
        """A label for each row; or [N, findings] of 0 and 1, by each finding's own threshold."""
        check_is_fitted(self)
        found = self.model_.predict_proba(self._samples(X))
        if self.model_.multi_label:
            return self._arranged(rules.answered(found, self.model_.thresholds)).astype(int)
        return self.classes_[self._arranged(found).argmax(1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy. With findings, a row is right if all its known ones are, found by title."""
        check_is_fitted(self)
        if not self.model_.multi_label:
            return super().score(X, y, sample_weight)
        names, (labels, columns) = [*map(_name, self.classes_.tolist())], _findings(y)
        if others := {*map(_name, columns.tolist())} - {*names}:
            raise WrongInput(f"y has a column {min(others)!r}, but the findings are {names}")
        check_consistent_length(found := self.predict(X), labels, sample_weight)
        truth = Targets.of(labels, names).values
        right, counts = (truth != 1 - found).all(1), (truth != UNKNOWN).any(1)
        weights = counts if sample_weight is None else counts * np.asarray(sample_weight)
        return float(np.average(right, weights=weights))

    def save(self, out: PathLike) -> None:
        """Write a run, which `bicrcl.load` and every command can open."""
        check_is_fitted(self)
        self.model_.save(out)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False  # a row of features is no image
        tags.input_tags.one_d_array = tags.input_tags.three_d_array = tags.input_tags.string = True
        tags.classifier_tags.multi_label = True
        return tags

    def _parameters(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def _samples(self, X: Any) -> list[Sample]:
        X = X.to_frame() if hasattr(X, "to_frame") else X
        rows = X if hasattr(X, "columns") else _rows(X)
        table = self._parameters([*TableOptions.model_fields])
        if len(pictures := [*Pictures(rows, self.frame, **table)]) != len(rows):
            raise WrongInput("each row of X must be one image, not a folder or all a file's frames")
        return samples_of(pictures)

    def _arranged(self, values: np.ndarray) -> np.ndarray:
        """The model has its classes in the order that it learnt them. One that it lacks gets 0."""
        places = {name: place for place, name in enumerate(self.model_.classes)}
        columns = [places.get(_name(label), -1) for label in self.classes_.tolist()]
        return np.pad(values, ((0, 0), (0, 1)))[:, columns]


def _rows(X: Any) -> list[Any]:
    """Here three dimensions are many grey images, where `predict` would see one in colour."""
    if isinstance(X, np.ndarray) and X.dtype.kind in "OU" and X.shape[1:] == (1,):
        X = X[:, 0]
    flat = getattr(X, "ndim", 1) == 2 or hasattr(X, "toarray")
    if flat or isinstance(X, str) or not hasattr(X, "__len__"):
        raise WrongInput(
            "X must have a path, a PIL image or an array for each row; sparse or flattened images "
            "need the shape [N, height, width] or [N, height, width, 3]"
        )
    return [*X]


def _name(label: Any) -> str:
    whole = isinstance(label, float) and label.is_integer()
    return composed(str(int(label) if whole else label))


def _findings(y: Any) -> tuple[list[str], np.ndarray]:
    """Each row's label, and what the columns are called."""
    marks = check_array(y, accept_sparse=True, dtype=float, ensure_all_finite="allow-nan")
    marks = np.nan_to_num(marks.toarray() if hasattr(marks, "toarray") else marks, nan=UNKNOWN)
    columns = np.asarray(getattr(y, "columns", range(marks.shape[1])))
    names = [*map(_name, columns.tolist())]
    if not np.isin(marks, (PRESENT, ABSENT, UNKNOWN)).all() or len(set(names)) < len(names):
        raise WrongInput("y must have one column for each finding, of 1, 0, and NaN for unknown")
    return [Findings.of(row, names) for row in marks], columns


def _in_turn(*columns: np.ndarray) -> np.ndarray:
    """Findings stay in the order of y's columns, which is what a scorer compares them with."""
    unique_labels(*columns)  # it refuses numbered columns after named ones
    return np.array([*dict.fromkeys(np.concatenate(columns).tolist())])


def _with_inherited(labels: np.ndarray, classes: list[str], multi_label: bool) -> np.ndarray:
    """With the other classes of `from_run`, in the labels' own type."""
    names = {*map(_name, labels.tolist())}
    if not (others := [name for name in classes if name not in names]):
        return labels
    numbered = labels.dtype.kind not in "OU"
    if numbered and not all(name.removeprefix("-").isdecimal() for name in others):
        raise WrongInput(f"from_run has classes such as {others[0]!r}, so y must have names too")
    inherited = np.array(others, labels.dtype if numbered else None)
    return (_in_turn if multi_label else unique_labels)(labels, inherited)
