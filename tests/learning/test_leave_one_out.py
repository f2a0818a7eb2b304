"""The shortcuts that score an image as if it had not been learnt."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from bicrcl.data.targets import Targets
from bicrcl.learning.leave_one_out import learning_curves, left_out
from bicrcl.learning.statistics import Statistics


def draw(seed, count):
    generator = torch.Generator().manual_seed(seed)
    targets, centres = torch.arange(count) % 3, torch.randn(3, 10, generator=generator)
    hidden = centres[targets] + 1.5 * torch.randn(count, 10, generator=generator)
    return hidden.double(), targets, torch.rand(count, generator=generator).double() + 0.1


def head(h, targets, weights):
    weighted = h.T * weights
    y = torch.eye(3).double()[targets]
    return torch.linalg.solve(weighted @ h + 2 * torch.eye(10), weighted @ y)


@given(st.integers(0, 999))
def test_leaving_out_all_of_an_images_rows_needs_no_new_head(seed):
    (h, targets, weights), owners = draw(seed, 18), torch.arange(18) % 9
    influence = h @ torch.linalg.solve((h.T * weights) @ h + 2 * torch.eye(10), h.T) * weights
    y = torch.eye(3).double()[targets]
    found = left_out(influence, h @ head(h, targets, weights), y, owners)
    for rest in (owners != owner for owner in range(9)):
        expected = h[~rest] @ head(h[rest], targets[rest], weights[rest])
        torch.testing.assert_close(found[~rest], expected)


@given(st.integers(0, 999))
def test_a_curve_equals_solving_the_heads_again_on_top_of_earlier_tasks(seed):
    h, targets, weights = draw(seed, 36)
    earlier, new = Statistics.empty(10, torch.device("cpu")), torch.arange(12, 36)
    earlier.grow(3)
    earlier.add(h[:12], Targets(targets[:12].numpy()), weights[:12], torch.arange(12) % 2)
    curves = learning_curves(earlier, h[new], Targets(targets[new].numpy()), weights[new], 2.0)

    def right(row, learnt):
        rows = torch.cat([torch.arange(12), learnt])
        return (h[row] @ head(h[rows], targets[rows], weights[rows])).argmax() == targets[row]

    half = new // 3 % 2
    for index, curve in curves.items():
        own = new[targets[new] == index]
        by_halves = sum(right(row, new[half != row // 3 % 2]) for row in own)
        by_one = sum(right(row, new[new != row]) for row in own)
        assert curve[-2:] == [[4, 12.5 * by_halves], [7, 12.5 * by_one]]
