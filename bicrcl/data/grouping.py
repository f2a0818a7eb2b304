"""What `--group-by` means: the patient, series or site of an image, for every command."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from bicrcl.data.sample import Sample, as_sample
from bicrcl.errors import BicrclError, listing
from bicrcl.images import dicom_tag
from bicrcl.utils.blame import blaming

NAMED = "group"  # the bracket (?P<group>...)
SHOWN = 3  # images, in a refusal
FIXED = r"(?:[^\\.^$*+?{}\[\]|()]|\\\W)*"  # a pattern that can find only one text


@dataclass(frozen=True)
class Grouping:
    """A DICOM keyword, or a pattern in the path. A table's column is read with its table.

    An image's group depends on its own file alone. No message may quote a DICOM value.
    """

    rule: str

    @cached_property
    def keyword(self) -> str | None:
        if not (self.rule.isalnum() and self.rule[0].isupper()):
            return None
        from pydicom.datadict import keyword_dict  # slow to import

        return self.rule if self.rule in keyword_dict else None

    @property
    def is_word(self) -> bool:
        """Then it can only be the title of a column."""
        return bool(re.fullmatch(r"[\w -]+", self.rule)) and not self.keyword

    def file_of(self, image: object) -> str:
        """A tile has its slide's group, and a frame its file's."""
        if isinstance(sample := as_sample(image), Sample) and (sample.is_file or sample.slide):
            return str(sample.slide or sample)
        raise BicrclError(
            f"--group-by '{self.rule}': finds groups only in paths and files; give each image's "
            "group instead, as a table's column does"
        )

    def of_all(
        self, paths: Sequence[str], classes: Collection[str] = (), mixed: bool = False
    ) -> list[str]:
        """Each file's group, where every file must have one. The rest is for `check_spread`."""
        self.check(files := [*dict.fromkeys(paths)])
        names = dict(zip(files, self.find(files), strict=True))
        lacking = [path for path, name in names.items() if name is None]
        if lacking and self.keyword:
            raise BicrclError(
                f"--group-by {self.rule}: {len(lacking)} images have no such DICOM attribute; "
                "remove them, or group by a table's column or a pattern in the path:"
                + listing(lacking, 5)
            )
        if lacking:
            raise self._refusal(
                f"does not match {len(lacking)} of the {len(files)} paths; remove those images, or "
                "give a regular expression that finds the patient in each path",
                lacking,
            )
        self.check_spread(files, classes, mixed)
        return [str(names[path]) for path in paths]

    def find(self, paths: Sequence[str]) -> list[str | None]:
        """Each file's group, or None. A path in which it could be either of two is refused."""
        if self.keyword:
            return [dicom_tag(path, self.keyword) for path in paths]
        found = {path: self._texts(path) for path in paths}
        if unclear := [path for path, texts in found.items() if len(texts) > 1]:
            raise self._refusal(
                "finds different texts in one path; add what stands around the one that you mean, "
                r"as '(case\d+)/[^/]*$' does for an image's own folder, and '(case\d+)[^/]*$' for "
                "its file name",
                unclear,
            )
        return [next(iter(found[path]), None) for path in paths]

    def check(self, examples: Iterable[str]) -> None:
        """Refuse a pattern that is wrong for any images. Only a refusal reads the examples."""
        if self.keyword:
            return
        if len(self._brackets) > 1:
            raise self._refusal(
                f"has several brackets; write the group's as (?P<{NAMED}>...), or the others as "
                "(?:...)",
                examples,
            )
        opening = rf"\?P<{NAMED}>" if NAMED in self._pattern.groupindex else ""
        if re.search(rf"^{FIXED}$|(?<!\\)\({opening}{FIXED}\)(?![*+{{])", self.rule):
            raise self._refusal(
                "finds one fixed text, so it would make one patient of all images; give a table's "
                r"column, a DICOM keyword, or a regular expression such as 'patient\d+'",
                examples,
            )

    def check_spread(
        self, paths: Iterable[str], classes: Collection[str], mixed: bool = False
    ) -> None:
        """Refuse a pattern that finds only the name of a data set, in the folder that all share.

        One patient's folder looks the same, so there must be a sign of a data set: labels that
        are `mixed`, or folders of several of these `classes`. A named bracket is taken as meant.
        """
        if self.keyword or NAMED in self._pattern.groupindex:
            return
        names, kinds, examples = set[str](), set[frozenset[str]](), list[str]()
        shared, place = "", 0
        for path in map(_whole, paths):
            if not (texts := self._texts(path)):
                continue
            names.update(texts)
            if len(names) > 1:
                return
            shared = os.path.commonprefix([shared or path, path])  # noqa: RUF071 (cut below)
            place = min(place or len(path), path.rfind(texts[0]) + len(texts[0]))
            kinds.add(frozenset(path.split("/")[:-1]).intersection(classes))
            examples += [path] * (len(examples) < SHOWN)
        if names and place <= shared.rfind("/") + 1 and (mixed or len(kinds - {frozenset()}) > 1):
            raise self._refusal(
                "puts the images of all classes in one group, by a folder that they share; find "
                f"the patient further down, or write (?P<{NAMED}>...) if they are one patient's",
                examples,
            )

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        with blaming(f"--group-by '{self.rule}': not a regular expression", re.error):
            return re.compile(self.rule)

    @cached_property
    def _brackets(self) -> Sequence[int]:
        """Those that could hold the group's name. 0 is the whole pattern."""
        if NAMED in self._pattern.groupindex:
            return [self._pattern.groupindex[NAMED]]
        return range(1, self._pattern.groups + 1) or [0]

    def _texts(self, path: str) -> list[str]:
        """All that it finds in the path, whichever folder that might be written from."""
        whole = _whole(path)
        starts = [0, *(slash.end() for slash in re.finditer("/", whole))]
        matches = (match for at in starts for match in self._pattern.finditer(whole[at:]))
        texts = (match[bracket] for match in matches for bracket in self._brackets)
        return [*dict.fromkeys(filter(None, texts))]

    def _refusal(self, cause: str, paths: Iterable[str]) -> BicrclError:
        lines = [
            f"{_whole(path)}: {' or '.join(map(repr, self._texts(path)[:5])) or 'no match'}"
            for path in islice(paths, SHOWN)
        ]
        return BicrclError(f"--group-by '{self.rule}': {cause}{listing(lines)}")


@dataclass(frozen=True)
class ListedGroups(Grouping):
    """A table's column, for an archive, whose rows come back in any order and by path alone."""

    names: Mapping[str, str]

    @classmethod
    def of(cls, column: str, paths: Iterable[str], groups: Iterable[str]) -> "ListedGroups":
        names: dict[str, str] = {}
        for path, group in zip(paths, groups, strict=True):
            if names.setdefault(_whole(path), group) != group:
                raise BicrclError(f"{path}: is in two groups, but --out gives a file one row")
        return cls(column, names)

    def find(self, paths: Sequence[str]) -> list[str | None]:
        return [self.names.get(_whole(path)) for path in paths]


def _whole(path: str) -> str:
    """Links are not followed: a data set of links has its patients in the links' names."""
    return Path(os.path.abspath(path)).as_posix()  # noqa: PTH100 (it drops "..")
