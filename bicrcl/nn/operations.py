"""How much arithmetic a model does for one image."""

from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bicrcl.nn.network import Network


def count_operations(run: Callable[[], object]) -> int:
    """Multiplications and additions in matrix products. Fused attention would go uncounted."""
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def operations_per_image(network: Network) -> list[int]:
    """With one learner, and with both."""
    size, device = network.encoder.image_size, network.device
    pixels = torch.zeros(1, size, size, 3, dtype=torch.uint8, device=device)

    def count(running: int) -> int:
        learner = torch.arange(running, device=device)[None]
        return count_operations(lambda: network.heads(network.encoder(pixels, learner), learner))

    return [count(1), count(2)]
