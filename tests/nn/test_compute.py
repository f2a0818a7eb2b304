import copy

import pytest
import torch

import bicrcl
from bicrcl.images import Decoding
from bicrcl.learning.features import FeatureExtractor
from bicrcl.nn.compute import Compute, _explain_the_cpu
from support import some_pixels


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


def test_a_gpu_runs_passes_with_no_gradient_in_fp16_and_without_tf32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert Compute.choose("auto", "fp32", training=False).dtype == torch.float32
    assert not torch.backends.cudnn.allow_tf32
    assert Compute.choose("auto", "auto", training=False).dtype == torch.float16
    training = Compute.choose("auto", "auto", training=True)
    assert training.dtype == torch.bfloat16
    assert [way.dtype for way in training.without_gradient] == [torch.float16, torch.bfloat16]


def test_a_pass_that_overflows_in_fp16_is_done_again_in_a_wider_type(run):
    encoder = copy.deepcopy(bicrcl.load(run, device="cpu").network.encoder)
    encoder.blocks[encoder.first_adapted].mlp.fc2.bias.data[0] = 1e5
    pixels, cpu = torch.from_numpy(some_pixels(2)), torch.device("cpu")

    def features(*arguments, **options):
        compute = Compute(cpu, *arguments, **options)
        return FeatureExtractor(encoder, Decoding("pillow"), compute).encode(pixels, [0])

    assert not features(torch.float16).isfinite().all()
    assert torch.equal(features(torch.float16, on_overflow=torch.float32), features(torch.float32))


def test_a_driver_that_is_too_old_is_named(monkeypatch, caplog):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr("bicrcl.nn.compute._driver_version", lambda: 12040)
    _explain_the_cpu.cache_clear()
    assert Compute.choose("auto", "auto", training=True).device.type == "cpu"
    assert "driver goes up to CUDA 12.4 and this PyTorch needs 13.0" in caplog.text
    with pytest.raises(bicrcl.BicrclError, match="update the driver"):
        Compute.choose("cuda", "auto", training=True)
