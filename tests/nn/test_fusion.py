"""Eq. 9-12 on values worked by hand. With τ = 0.1, logits of 0.1 ln p give probabilities p."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bicrcl.nn.fusion import Fusion, fuse, gate_threshold, symmetric_kl


def logits(*probabilities):
    return 0.1 * torch.tensor([probabilities]).log()


C, R = logits(0.8, 0.2), logits(0.4, 0.6)
# KL(C‖R) = 0.8 ln 2 + 0.2 ln ⅓ and KL(R‖C) = 0.4 ln ½ + 0.6 ln 3; their mean is 0.2 ln 6.
DISAGREEMENT = 0.2 * math.log(6)


def fusion(threshold):
    module = Fusion(0.1)
    module.threshold.fill_(threshold)
    return module


def test_eq_9():
    assert symmetric_kl(C, R, 0.1).item() == pytest.approx(DISAGREEMENT)


def test_eq_10():
    # The mean is 5 and the standard deviation 2.
    assert gate_threshold(torch.tensor([2.0, 4, 4, 4, 5, 5, 7, 9]), 0.5).item() == pytest.approx(6)


def test_eq_11_closed_gate_takes_the_more_confident_learner():
    closed = torch.tensor([[False]])
    assert torch.equal(fuse(C, R, closed, 0.1), C)
    assert torch.equal(fuse(R, C, closed, 0.1), C)


def test_eq_11_open_gate_weighs_by_confidence():
    # Confidences of 0.8 and 0.6 make weights of 4/7 and 3/7.
    torch.testing.assert_close(fuse(C, R, torch.tensor([[True]]), 0.1), 4 / 7 * C + 3 / 7 * R)


def test_eq_12_the_gate_can_change_the_label():
    # The conservative learner is surer (0.6) of class 0, but the blend favours class 1:
    # 0.6^(12/23) 0.01^(11/23) = 0.085, against 0.39^(12/23) 0.55^(11/23) = 0.460.
    both = torch.stack([logits(0.6, 0.39, 0.01), logits(0.01, 0.55, 0.44)], 1)
    assert fusion(math.inf)(both)[0].argmax().item() == 0
    assert fusion(0)(both)[0].argmax().item() == 1


def test_gate_opens_only_above_the_threshold():
    both = torch.stack([C, R], 1)
    exact = symmetric_kl(C, R, 0.1).item()
    assert fusion(exact)(both)[0][0].tolist() == pytest.approx([0.8, 0.2])
    assert fusion(exact - 1e-3)(both)[0][0, 0] < 0.7


def test_confidences_that_both_round_to_one_are_still_told_apart():
    sure, surer = torch.tensor([[2.0, 0]]), torch.tensor([[0, 3.0]])
    assert torch.equal(fuse(sure, surer, torch.tensor([[False]]), 0.1), surer)


@given(st.integers(0, 999), st.integers(1, 9), st.sampled_from([0.01, 1, 100]))
def test_fusion_is_finite_symmetric_and_independent_of_the_batch(seed, classes, scale):
    both = scale * torch.randn(5, 2, classes, generator=torch.Generator().manual_seed(seed))
    probabilities, disagreement = fusion(0.3)(both)
    assert (disagreement >= 0).all()
    torch.testing.assert_close(probabilities.sum(1), torch.ones(5))
    torch.testing.assert_close(fusion(0.3)(both.flip(1))[1], disagreement)
    torch.testing.assert_close(fusion(0.3)(both[2:3])[0], probabilities[2:3])
    alone, none = fusion(0.3)(both[:, :1])
    torch.testing.assert_close(alone, (both[:, 0] / 0.1).softmax(1))
    assert not none.any()
