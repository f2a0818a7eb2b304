from itertools import islice

import pytest

from fuzz import PARSERS, fuzz


@pytest.mark.parametrize("parser", PARSERS)
def test_damaged_files_are_accepted_or_refused_by_name(parser, tmp_path):
    assert set(islice(fuzz(parser, tmp_path), 200)) == {False, True}
