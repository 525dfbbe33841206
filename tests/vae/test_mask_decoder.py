"""AsymmetricAutoencoderKL, whose decoder blends in the features of a masked image."""

import pytest
import torch

from avkernels import accelerate
from tests.assertions import assert_relative_error_within, assert_same_bits, compute_relative_error
from tests.vae.models import diffusers

pytestmark = pytest.mark.filterwarnings("ignore:avkernels")
DECODER = "diffusers.models.autoencoders.vae.MaskConditionDecoder", "forward"


def build_vae(device, dtype):
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    channels = dict.fromkeys(("down_block_out_channels", "up_block_out_channels"), (32, 64))
    vae = diffusers.AsymmetricAutoencoderKL(**blocks, **channels, norm_num_groups=8).eval().requires_grad_(False)
    return torch.nn.Module.to(vae.bfloat16(), device, dtype)


def make_inputs(device, dtype, has_mask=True):
    generator = torch.Generator().manual_seed(1)
    z, image, mask = (torch.randn(2, *shape, generator=generator) for shape in ((4, 9, 12), (3, 18, 24), (1, 18, 24)))
    inputs = {"z": z, "image": image, "mask": mask > 0} if has_mask else {"z": z}
    return {name: tensor.bfloat16().to(device, dtype) for name, tensor in inputs.items()}


def decode_latents(vae, z, **conditions):
    return vae.decode(z, **conditions).sample


@pytest.mark.parametrize("has_mask", [False, True])
def test_fused_and_replayed_calls_match_the_original(has_mask, fused_methods):
    vae, inputs = build_vae("cpu", torch.float32), make_inputs("cpu", torch.float32, has_mask)
    others = {name: tensor.flip(0) for name, tensor in inputs.items()}
    expected = [decode_latents(vae, **each) for each in (inputs, inputs, others)]
    accelerate(vae)
    for each, result in zip((inputs, inputs, others), expected, strict=True):
        assert_relative_error_within(decode_latents(vae, **each), result, 1e-5)
    assert fused_methods.count(DECODER) == 2


@pytest.mark.parametrize("name", ["image", "mask", "condition encoder"])
def test_the_conditions_keep_their_gradients(name):
    vae, inputs = build_vae("cpu", torch.float32), make_inputs("cpu", torch.float32)
    tensor = inputs.get(name, vae.decoder.condition_encoder.layers[0].weight).requires_grad_()
    (expected,) = torch.autograd.grad(decode_latents(vae, **inputs).square().sum(), tensor)
    accelerate(vae)
    assert_same_bits(torch.autograd.grad(decode_latents(vae, **inputs).square().sum(), tensor)[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("has_mask", [False, True])
def test_the_kernels_are_as_accurate_as_stock(has_mask, default_backend, device, fused_methods):
    expected = decode_latents(build_vae(device, torch.float64), **make_inputs(device, torch.float64, has_mask))
    vae, inputs = build_vae(device, torch.bfloat16), make_inputs(device, torch.bfloat16, has_mask)
    stock_error = compute_relative_error(decode_latents(vae, **inputs), expected)
    accelerate(vae)
    for _ in range(3):
        assert_relative_error_within(decode_latents(vae, **inputs), expected, 1.1 * stock_error)
    assert DECODER in fused_methods
