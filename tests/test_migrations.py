"""What the stored runs of tests/fixtures do not hold."""

import numpy as np

from bicrcl.data.views import FLIPS, MIRROR, UPSIDE_DOWN, as_text
from bicrcl.history.lineage import still_held
from bicrcl.history.records import record_from_json
from bicrcl.migrations import upgraded_ledger, upgraded_run


def test_the_bits_of_format_4_become_named_views_in_the_order_of_their_rows():
    ledger = upgraded_ledger({"format": 4}, {"task.views": np.array([1, 255, 15], np.uint8)})
    expected = [[()], FLIPS, [(), (MIRROR,), (MIRROR, UPSIDE_DOWN), (UPSIDE_DOWN,)]]
    assert ledger["task.views"].tobytes() == b"".join(map(as_text, expected))


def test_images_that_were_only_counted_as_forgotten_are_still_missed():
    def history(**forgetting):
        task = {"new_classes": ["ant"], "images": {"ant": 9}, **forgetting}
        return [*map(record_from_json, upgraded_run({"format": 4, "tasks": [task]})["tasks"])]

    counted, later = history(forgotten=2), history(forgotten=3, forgotten_places=[0])
    assert [still_held(later, other) for other in (history(), counted, later)] == [3, 1, 0]
    assert still_held(counted, later) == 0
