import torch
from hypothesis import given
from hypothesis import strategies as st

from bicrcl.nn.encoder import LUMA, smoothing_chroma


@given(st.integers(0, 999), st.sampled_from([8, 14, 16]))
def test_smoothed_filters_miss_fine_colour_and_nothing_else(seed, side):
    generator = torch.Generator().manual_seed(seed)
    filters = torch.randn(5, 3, side, side, generator=generator)
    smoothed = smoothing_chroma(filters, 0.2)
    grey = torch.rand(side, side, generator=generator).expand(3, -1, -1)
    flat = torch.rand(3, 1, 1, generator=generator).expand(-1, side, side)
    for patch in (grey, flat):
        torch.testing.assert_close(
            *((f * patch).sum((1, 2, 3)) for f in (smoothed, filters)), atol=1e-3, rtol=0
        )
    ripple = torch.cos(torch.pi * (side - 1) * (torch.arange(side) + 0.5) / side)
    fine = torch.tensor([LUMA[1], -LUMA[0], 0])[:, None, None] * ripple  # of even brightness
    assert (
        (smoothed * fine).sum((1, 2, 3)).abs().max() < 1e-3 < (filters * fine).sum((1, 2, 3)).norm()
    )
