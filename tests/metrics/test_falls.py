import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bicrcl.metrics.falls import FALSE_ALARMS, Bar, Fall


def harms(bar, lost, gained, cases):
    return bar.is_harm(Fall.of(lost, gained, cases), cases)


def test_by_hand():
    bar = Bar(5, 9)  # z is 2.29
    assert not harms(bar, 5, 0, 18) and harms(bar, 6, 0, 18) and not harms(bar, 8, 2, 18)
    assert not harms(bar, 50, 0, 1000) and harms(bar, 51, 0, 1000)
    assert not harms(bar, 2, 0, 4) and harms(bar, 3, 0, 4)
    assert bar.least_harm(18, 0) == pytest.approx(100 / 3)
    assert Bar(100, 9).least_harm(18, 0) is None


@pytest.mark.parametrize(("classes", "cases"), [(2, 18), (8, 18), (8, 100), (50, 30)])
def test_equally_good_models_seldom_fail(classes, cases):
    draws = np.random.default_rng(0).multinomial(cases, [0.1, 0.1, 0.8], (400, classes))
    bar = Bar(0, classes)
    failed = [any(harms(bar, lost, gained, cases) for lost, gained, _ in draw) for draw in draws]
    assert 0 < np.mean(failed) < 1.3 * FALSE_ALARMS


@given(st.integers(6, 60), st.floats(0, 0.2), st.integers(2, 40))
def test_the_cases_that_are_asked_for_would_show_the_fall(points, gaining, figures):
    bar = Bar(5, figures)
    cases = bar.cases_to_show(points, gaining)
    assert bar.least_harm(cases, round(gaining * cases)) <= points


def test_falls_add_up_until_the_figure_is_back_at_its_best():
    whole = None
    for version, (lost, gained) in enumerate([(2, 0), (0, 3), (2, 0), (3, 1)], 1):
        whole = Fall.of(lost, gained, 20, version).after(whole)
    assert whole == Fall(5, 1, 20, since=3)
