import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bicrcl.config import Config
from bicrcl.data.targets import Targets
from bicrcl.learning.statistics import Statistics
from bicrcl.migrations import upgraded_sums
from bicrcl.nn.gram import BAND, DenseGram, FactoredGram
from bicrcl.nn.heads import AnalyticHeads

CPU = torch.device("cpu")


@pytest.fixture(autouse=True, scope="module")
def narrow_bands():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bicrcl.nn.gram.BAND", 7)
        patch.setattr("bicrcl.nn.gram.RECENT", 12)
        yield


def ridge(h, y, weights, beta):
    """Eq. 7 as a least-squares problem, with no Gram matrix."""
    root = np.sqrt(weights)[:, None]
    rows = np.vstack([h * root, np.sqrt(beta) * np.eye(h.shape[1])])
    return np.linalg.lstsq(rows, np.vstack([y * root, np.zeros((h.shape[1], y.shape[1]))]))[0]


def as_rows(h, targets, weights, folds):
    return torch.tensor(h), Targets(targets), torch.tensor(weights), torch.tensor(folds)


def summed(h, targets, weights, folds, cuts=(), compact=False):
    statistics = Statistics.empty(h.shape[1], CPU, compact)
    for rows in np.split(np.arange(len(h)), cuts):
        statistics.grow(max(statistics.cross.shape[-1], targets[rows].max(initial=0) + 1))
        statistics.make_room(len(rows))
        statistics.add(*as_rows(*(a[rows] for a in (h, targets, weights, folds))))
        statistics = Statistics.unpack(statistics.pack(), CPU)
    return statistics


@given(st.integers(0, 999), st.lists(st.integers(0, 40), max_size=4), st.floats(0.01, 100))
def test_any_division_into_tasks_gives_the_ridge_solution(seed, cuts, beta):
    random = np.random.default_rng(seed)
    h, targets = random.normal(size=(40, 25)), np.sort(random.integers(0, 5, 40))
    weights, folds = random.uniform(0.1, 1, 40), random.integers(0, 2, 40)
    stored = summed(h, targets, weights, folds, sorted(cuts))
    expected = ridge(h, np.eye(targets.max() + 1)[targets], weights, beta)
    np.testing.assert_allclose(stored.solve(beta), expected, atol=1e-8)


@given(st.integers(0, 999), st.lists(st.integers(0, 40), max_size=4), st.sampled_from([60, 160]))
def test_compact_sums_give_the_same_heads_as_a_factor_or_a_matrix(seed, cuts, width):
    random = np.random.default_rng(seed)
    h, targets = random.normal(size=(40, width)), np.sort(random.integers(0, 5, 40))
    images = h, targets, random.uniform(0.1, 1, 40), random.integers(0, 2, 40), sorted(cuts)
    compact, full = summed(*images, compact=True), summed(*images)
    assert compact.factored == (width == 160)
    tolerance = {"atol": 1e-9 if compact.factored else 1e-4, "rtol": 0}
    torch.testing.assert_close(compact.solve(3.0), full.solve(3.0), **tolerance)
    torch.testing.assert_close(compact.trial_head(3.0), full.trial_head(3.0), atol=1e-4, rtol=0)
    for sums in (compact, full):
        sums.remove_means(torch.arange(targets.max() + 1) == 0)
    torch.testing.assert_close(compact.solve(3.0), full.solve(3.0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", [DenseGram.zeros, FactoredGram])
def test_copies_with_other_recent_rows_share_one_factorisation(form, monkeypatch):
    rows = torch.randn(44, 30, generator=torch.Generator().manual_seed(0)).double()
    base, other, made = form(rows[:0]), form(rows[:0]), []
    base.add(rows[:20])
    other.add(rows[20:35])
    kind, factorise = type(base), type(base)._solver
    monkeypatch.setattr(kind, "_solver", lambda *given: made.append(1) or factorise(*given))
    for new in (rows[35:40], rows[40:], rows[:0]):
        (gram := base.copy()).add(new)
        every = torch.cat([rows[:35], new])
        expected = torch.linalg.solve(every.T @ every + 2 * torch.eye(30), rows.T)
        torch.testing.assert_close(gram.solve(rows.T, 2.0, other), expected)
    assert len(made) == 1
    gram.remove(rows[:5])
    other.add(rows[:15])
    for ours, held in ((gram, rows[5:35]), (base, rows[:35])):
        every = torch.cat([held, rows[:15]])
        expected = torch.linalg.solve(every.T @ every + 2 * torch.eye(30), rows.T)
        torch.testing.assert_close(ours.solve(rows.T, 2.0, other), expected)


def test_a_triangle_of_an_earlier_format_becomes_bands():
    rows = torch.randn(2, 9, 800, generator=torch.Generator().manual_seed(0)).double()
    matrices, lower = rows.mT @ rows, torch.ones(800, 800).tril().bool()
    old = {".gram": matrices[:, lower], ".cross": rows.mT, ".mass": rows, ".total": rows}
    sums = Statistics.unpack({name[1:]: t for name, t in upgraded_sums(old).items()}, CPU)
    assert [len(band) for band in sums.gram[0].bands] == [BAND, BAND, 800 - 2 * BAND]
    torch.testing.assert_close(torch.stack([g @ torch.eye(800) for g in sums.gram]), matrices)


def test_a_stored_factor_depends_on_the_sums_alone_and_not_on_single_images():
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(6, 30, generator=generator).double()
    mixed = torch.linalg.qr(torch.randn(6, 6, generator=generator).double()).Q @ rows
    torch.testing.assert_close(*(FactoredGram(r).pack().abs() for r in (rows, mixed)))


@pytest.mark.parametrize("noise", [0.3, 2, 6])
@pytest.mark.parametrize("offset", [0, 300])
def test_beta_from_the_sums_is_as_good_as_a_search_on_the_images(noise, offset):
    random = np.random.default_rng(0)
    targets, folds = np.arange(150) % 3, (np.arange(150) % 5 == 1).astype(int)
    h = offset + random.normal(size=(3, 100))[targets] + noise * random.normal(size=(150, 100))
    y, fit = np.eye(3)[targets], folds == 0

    def error(beta):
        return np.square(h[~fit] @ ridge(h[fit], y[fit], np.ones(120), beta) - y[~fit]).sum()

    beta, head = summed(h, targets, np.ones(150), folds).cross_validate()
    assert error(beta) < 1.1 * min(map(error, np.logspace(-3, 8, 45)))
    np.testing.assert_allclose(head, ridge(h[fit], y[fit], np.ones(120), beta), atol=1e-3)


def test_eq_6():
    heads = AnalyticHeads(2, 2, Config(projection=3), torch.Generator())
    heads.projection = torch.tensor([[1.0, -1, 2], [1, 0, -3]])
    assert heads.project(torch.tensor([2.0, 1])).tolist() == [3, 0, 1]


@pytest.mark.parametrize("weights", ["normal", "signs"])
def test_direct_features_stand_for_the_same_kernel_as_relu(weights):
    features = torch.randn(6, 60, generator=torch.Generator().manual_seed(0))
    kernels = []
    for direct, kind in ((False, "normal"), (True, weights)):
        generator = torch.Generator().manual_seed(1)
        config = Config(projection=200_000, direct_features=direct, projection_weights=kind)
        h = AnalyticHeads(60, 60, config, generator).project(features)
        kernels.append(h @ h.T / 200_000)
    torch.testing.assert_close(*kernels, rtol=0.03, atol=0.2)


@given(st.integers(0, 999), st.floats(0.1, 100))
def test_balancing_equals_ridge_with_the_class_means_weighed_alike(seed, beta):
    random = np.random.default_rng(seed)
    targets = np.repeat([0, 1, 2], [25, 9, 2])
    h = random.normal(size=(36, 12)) + random.normal(size=(3, 12))[targets]
    sums = summed(h, targets, np.ones(36), random.integers(0, 2, 36))
    means = np.stack([h[targets == c].mean(0) for c in range(3)])
    rows, y = np.vstack([h - means[targets], means]), np.vstack([np.zeros((36, 3)), np.eye(3)])
    head = sums.solve(beta)
    expected = ridge(rows, y, np.r_[np.ones(36), [12] * 3], beta)
    np.testing.assert_allclose(head @ sums.balancing(head), expected, atol=1e-8)


@given(st.integers(0, 999), st.sampled_from([20, 200]), st.booleans())
def test_removing_and_absorbing_undo_each_other(seed, width, compact):
    random = np.random.default_rng(seed)
    images = random.normal(size=(40, width)), np.arange(40) % 3, random.uniform(0.1, 1, 40)
    images += (random.integers(0, 2, 40),)
    images[0][-1] = images[0][0]  # a copy, of which one stays
    whole, first, second = (
        summed(*(a[rows] for a in images), compact=compact)
        for rows in (slice(None), slice(30), slice(30, None))
    )
    expected = whole.solve(3.0)
    whole.remove(*as_rows(*(a[30:] for a in images)))
    torch.testing.assert_close(whole.solve(3.0), first.solve(3.0), atol=1e-4, rtol=0)
    first.absorb(second)
    torch.testing.assert_close(first.solve(3.0), expected, atol=1e-4, rtol=0)


def test_a_row_that_comes_back_slightly_changed_leaves_nothing_in_a_factor():
    rows = torch.randn(6, 300, generator=torch.Generator().manual_seed(0)).double()
    gram = FactoredGram(FactoredGram(rows).pack())
    gram.remove(rows[:1].bfloat16().double())
    assert len(gram.rows) == 5
    torch.testing.assert_close(gram.rows.T @ gram.rows, rows[1:].T @ rows[1:], atol=0.02, rtol=0)


def test_one_factorisation_in_float32_solves_exactly_for_the_nearby_betas(monkeypatch):
    rows = torch.randn(300, 2400, generator=torch.Generator().manual_seed(0)).double() + 1
    gram, made, factorise = DenseGram.zeros(rows), [], DenseGram._solver
    monkeypatch.setattr(DenseGram, "_solver", lambda *a: made.append(a[-1]) or factorise(*a))
    gram.add(rows[:280])
    gram.add(rows[280:])
    for beta in (800.0, 200.0, 3200.0, 1e-3):
        expected = rows.T @ torch.linalg.inv(rows @ rows.T + beta * torch.eye(300).double())[:, :3]
        for solve, error in ((gram.solve_roughly, 1e-3), (gram.solve, 1e-7 if beta > 1 else 1e-5)):
            assert (solve(rows[:3].T, beta) - expected).norm() < error * expected.norm()
    assert made == [torch.float32, torch.float64]


def test_a_stored_factor_takes_more_rows_as_if_it_had_got_them_all_at_once():
    rows = torch.randn(170, 400, generator=torch.Generator().manual_seed(0)).double()
    gram = FactoredGram(FactoredGram(rows[:150]).pack())
    gram.add(rows[150:])
    torch.testing.assert_close(gram.pack().abs(), FactoredGram(rows).pack().abs())
