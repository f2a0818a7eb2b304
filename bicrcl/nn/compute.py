"""Where PyTorch computes, and in what precision."""

from dataclasses import dataclass, replace
from typing import get_args

import torch

from bicrcl.errors import BicrclError, suggestion
from bicrcl.utils.hardware import Precision, check_device, cores, cpu_flags

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PASS_TOKENS = 8 * 197  # as in eight images of 224 px


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype
    cpu_batch_size: int = 8

    @classmethod
    def choose(cls, device: str, precision: str, *, training: bool) -> "Compute":
        """ "auto" is mixed precision on a GPU; on a CPU it is bf16 only to train, if native."""
        check_device(device)
        if precision not in get_args(Precision):
            choices = suggestion(precision, get_args(Precision))
            raise BicrclError(f"unknown precision {precision!r}; {choices}")
        if device == "cuda" and not torch.cuda.is_available():
            raise BicrclError("--device cuda: PyTorch finds no CUDA GPU; use --device cpu")
        # PyTorch counts the machine's cores, whatever a container's quota allows.
        torch.set_num_threads(min(torch.get_num_threads(), cores()))
        gpu = device != "cpu" and torch.cuda.is_available()
        if precision == "auto" and gpu:
            precision = (
                "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
            )
        elif precision == "auto":
            precision = "bf16" if training and cpu_flags() & {"avx512_bf16", "amx_bf16"} else "fp32"
        return cls(torch.device("cuda" if gpu else "cpu"), DTYPES[precision])

    def __str__(self) -> str:
        return f"{self.device.type} in {str(self.dtype).removeprefix('torch.')}"

    @property
    def batch_size(self) -> int:
        """Images per pass. A CPU is fastest while the activations fit its cache."""
        return 128 if self.device.type == "cuda" else self.cpu_batch_size

    def for_tokens(self, tokens: int) -> "Compute":
        """In 16 bits, a CPU's pass over a few small images would mostly be spent on the weights."""
        fitting = max(self.cpu_batch_size, PASS_TOKENS // tokens)
        return self if self.dtype == torch.float32 else replace(self, cpu_batch_size=fitting)

    @property
    def accelerate(self) -> bool:
        """Whether passes with no gradient go through `CudaGraphRunner`. A CPU gains nothing."""
        return self.device.type == "cuda"

    def autocast(self) -> torch.autocast:
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if mixed else None, enabled=mixed)
