"""Reading a job's folder, and lists of any length."""

import pyarrow.parquet as pq
import pytest


def rows_of(folder):
    """By path and frame, neither of which may come twice."""
    rows = pq.read_table(folder).to_pylist()
    found = {(row["path"], row.get("frame")): row for row in rows}
    assert len(found) == len(rows)
    return found


def assert_same(row, answer):
    """A row has a null where an answer has no key."""
    assert set(answer) <= set(row)
    for key, value in row.items():
        if key != "model":
            assert value == pytest.approx(answer.get(key), abs=1e-5), key


def long_list(folder, files, length):
    """Of distinct paths, which are links to `files`."""
    (folder / "links").mkdir()
    paths = [folder / "links" / f"{index}.png" for index in range(length)]
    for index, path in enumerate(paths):
        path.symlink_to(files[index % len(files)])
    (folder / "list.txt").write_text("".join(f"{path}\n" for path in paths))
    return folder / "list.txt"
