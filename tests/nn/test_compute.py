import pytest
import torch

from bicrcl.nn.compute import Compute


@pytest.mark.parametrize(
    ("device", "dtype", "tokens", "images"),
    [
        ("cpu", torch.bfloat16, 17, 92),
        ("cpu", torch.bfloat16, 197, 8),
        ("cpu", torch.bfloat16, 1370, 8),
        ("cpu", torch.float32, 17, 8),
        ("cuda", torch.bfloat16, 17, 128),
    ],
)
def test_only_a_cpu_in_16_bits_takes_more_small_images_a_pass(device, dtype, tokens, images):
    assert Compute(torch.device(device), dtype).for_tokens(tokens).batch_size == images
