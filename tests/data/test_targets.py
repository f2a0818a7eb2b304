import numpy as np

from bicrcl.data.targets import ABSENT, PRESENT, UNKNOWN, Targets


def test_one_class_an_image_is_a_finding_that_rules_out_the_others():
    one = Targets.of(["bee", "ant", "bee"], ["ant", "bee", "cat"])
    several = Targets(np.where(one.matrix(3), PRESENT, ABSENT))
    assert one.indices.tolist() == [1, 0, 1]
    for targets in (one, several):
        assert targets.matrix(3).tolist() == [[0, 1, 0], [1, 0, 0], [0, 1, 0]]
        assert np.array(targets.take(slice(1, 3)).present()).tolist() == [[0, 1], [0, 1]]


def test_an_unknown_finding_is_never_taken_for_an_absent_one():
    targets = Targets(np.array([[PRESENT, PRESENT], [ABSENT, ABSENT], [UNKNOWN, PRESENT]]))
    assert np.array(targets.present()).tolist() == [[0, 0, 2], [0, 1, 1]]
    nan = np.nan  # the third finding came after these images
    np.testing.assert_array_equal(targets.matrix(3), [[1, 1, nan], [0, 0, nan], [nan, 1, nan]])
