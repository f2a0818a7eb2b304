"""One answer for each series or study, from rows that lie in any order in any part."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from bicrcl.archive.backlog import scratch_database
from bicrcl.archive.parts import Parts
from bicrcl.data.sample import Sample
from bicrcl.decisions.answers import Batch
from bicrcl.decisions.scores import FIGURES, Scores


def grouped_rows(parts: Parts, model: Batch) -> Iterator[tuple[str, Batch]]:
    """Each group's name and answers. They are sorted on disk, so only one group is in memory.

    `model` is a batch with no rows, which says what answered.
    """
    with scratch_database() as database:
        database.execute("CREATE TABLE rows (name, path, frame, error, role, scores)")
        for path in parts.paths():
            rows = _flat(parts.read(path).table)
            database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", rows)
        ordered = database.execute("SELECT * FROM rows WHERE name NOT NULL ORDER BY 1, 2, 3")
        for name, members in itertools.groupby(ordered, itemgetter(0)):
            _, paths, frames, causes, roles, scores = zip(*members, strict=True)
            errors = {row: cause for row, cause in enumerate(causes) if cause is not None}
            table = np.frombuffer(b"".join(scores), np.float32).reshape(len(paths), -1)
            read = Scores.from_table(
                np.delete(table, list(errors), axis=0), model.scores.thresholds
            )
            images = [*map(Sample, paths, frames)]
            yield name, replace(model, images=images, errors=errors, scores=read, roles=roles)


def _flat(table: Any) -> Iterator[tuple[Any, ...]]:
    columns = [*table["probabilities"].flatten(), *(table[name] for name in FIGURES)]
    scores = np.column_stack([column.cast("float32").fill_null(0) for column in columns])
    frames = table["frame"].to_pylist() if "frame" in table.column_names else [None] * len(table)
    names, paths, *rest = (table[name].to_pylist() for name in ("group", "path", "error", "role"))
    return zip(names, paths, frames, *rest, map(np.ndarray.tobytes, scores), strict=True)
