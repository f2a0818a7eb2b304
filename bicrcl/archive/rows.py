"""A job's rows: what shapes them, and the form in which they travel and are stored."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import pyarrow as pa

from bicrcl.archive.sources import Frames, as_text, from_text
from bicrcl.data.grouping import Grouping
from bicrcl.decisions.drift import Sums
from bicrcl.decisions.screening import Screening

# Of each row's `File`, and its role in a series. A part keeps them out of its columns.
HIDDEN = ["frames", "stamp", "role"]


@dataclass(frozen=True)
class Settings:
    """All that a row depends on, apart from its file. A folder has one set of them."""

    model: str  # its checksum
    frame: int | Literal["all"] | None
    group_by: str | None
    positive: list[str] | None
    threshold: float | None

    @property
    def grouping(self) -> Grouping | None:
        return None if self.group_by is None else Grouping(self.group_by)

    @property
    def pattern(self) -> Grouping | None:
        """A grouping that needs only the rows' paths, so a job can go on with another."""
        return None if (found := self.grouping) is None or found.keyword else found

    def with_pattern_of(self, other: "Settings") -> "Settings":
        return replace(self, group_by=other.group_by) if self.pattern and other.pattern else self

    @property
    def screening(self) -> Screening | None:
        return Screening(self.positive, self.threshold) if self.positive else None

    def schema(self, classes: list[str], multi_label: bool, numbered: bool) -> pa.Schema:
        """The keys of `bicrcl-predict --json`. `numbered` is for a bundle, which has versions."""
        text, number, flag, whole = pa.string(), pa.float32(), pa.bool_(), pa.int32()
        columns = [("path", text)]
        columns += [("frame", whole)] * (self.frame == "all")
        columns += [("group", text)] * (self.group_by is not None)
        label = [("label", text), ("confidence", number)]
        columns += [("findings", pa.list_(text))] if multi_label else label
        columns += [("probabilities", pa.struct([(name, number) for name in classes]))]
        columns += [("disagreement", number), ("radical_ran", flag), ("learners_differ", flag)]
        columns += [("unfamiliar", flag), ("unfamiliarity", number), ("error", text)]
        columns += [("refer", flag), ("refer_reason", text)] * (self.screening is not None)
        columns += [("version", whole)] * numbered
        return pa.schema([*columns, ("model", text), *((name, pa.int64()) for name in HIDDEN)])


@dataclass
class Rows:
    """For some files and frames."""

    table: pa.Table
    sums: Sums = field(default_factory=Sums)  # for the summary, which needs more than the rows
    passed_over: dict[str, int] = field(default_factory=dict)  # objects with no picture: stamps
    # These are not stored.
    files: int = 0
    not_images: int = 0
    warnings: list[str] = field(default_factory=list)
    rest: list[Frames] = field(default_factory=list)  # what their chunk has left to do
    group_by: str | None = None  # what a part was written with

    @classmethod
    def join(cls, several: Sequence["Rows"]) -> "Rows":
        return cls(
            pa.concat_tables(rows.table for rows in several).combine_chunks(),
            sum((rows.sums for rows in several), Sums()),
            {path: stamp for rows in several for path, stamp in rows.passed_over.items()},
            sum(rows.files for rows in several),
            sum(rows.not_images for rows in several),
            [warning for rows in several for warning in rows.warnings],
            [frames for rows in several for frames in rows.rest],
        )

    def paths(self, base: str) -> list[str]:
        """Of the rows' files. Relative ones start from `base`."""
        return [os.path.join(base, from_text(p)) for p in self.table["path"].to_pylist()]  # noqa: PTH118

    def grouped(self, pattern: Grouping | None, base: str, keep: bool = False) -> "Rows":
        """A file in which the pattern finds nothing is in no group, and must not stop the job.

        With `keep`, it stays in the group that it has.
        """
        if pattern is None:
            return self
        names = [name and as_text(name) for name in pattern.find(self.paths(base))]
        if keep:
            names = [a or b for a, b in zip(names, self.table["group"].to_pylist(), strict=True)]
        column, values = self.table.column_names.index("group"), pa.array(names, pa.string())
        return replace(self, table=self.table.set_column(column, "group", values))

    def failures(self) -> list[dict[str, Any]]:
        if not self.sums.failed:
            return []
        return self.table.filter(self.table["error"].is_valid()).to_pylist()

    def without(self, paths: Collection[str], failures: bool) -> "Rows":
        """The residuals of single images are not kept, so their sum only shrinks in proportion."""
        rows = self.table.to_pylist()
        rows = [r for r in rows if not (r["path"] in paths or (failures and r["error"]))]
        read = [row for row in rows if row["error"] is None]
        share = len(read) / max(self.sums.images, 1)
        sums = Sums(
            images=len(read),
            failed=len(rows) - len(read),
            unfamiliar=sum(bool(row["unfamiliar"]) for row in read),
            referred=sum(row.get("refer", False) for row in rows),
            labels=Counter(
                x for r in read for x in (r["findings"] if "findings" in r else [r["label"]])
            ),
            confidence=sum(row.get("confidence", 0) for row in read),
            energy=self.sums.energy * share**2,
            total=self.sums.total * share,
            elsewhere=round(self.sums.elsewhere * share),
            unfamiliar_elsewhere=round(self.sums.unfamiliar_elsewhere * share),
        )
        passed_over = {path: s for path, s in self.passed_over.items() if path not in paths}
        return Rows(pa.Table.from_pylist(rows, self.table.schema), sums, passed_over)
