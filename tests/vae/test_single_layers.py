"""Autoencoders that have their convolutions and norms replaced one by one."""

import pickle

import pytest
import torch
from torch import nn

from avkernels import accelerate
from avkernels.integrations.hosts.diffusers import single_layers, single_norms
from tests.assertions import assert_relative_error_within, assert_same_bits
from tests.vae.models import build_vae, decode, diffusers, encode, make_latents
from tests.vae.mutation_subjects import AutoencoderMixin

pytestmark = pytest.mark.filterwarnings("ignore:avkernels")


class Autoencoder(nn.Sequential, AutoencoderMixin):
    pass


@pytest.fixture
def replace_small_layers(monkeypatch):
    for name in ("MIN_CONV_PRODUCTS", "MIN_CROPPED_PRODUCTS", "MIN_CROPPED_VOXELS"):
        monkeypatch.setattr(single_layers, name, 0)
    monkeypatch.setattr(single_norms, "MIN_NORM_ELEMENTS", 0)


def build_magvit():
    """Its coders keep their original code, since they end in an activation that the kernels do not have."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ("SpatialDownBlock3D",) * 2, "up_block_types": ("SpatialUpBlock3D",) * 2}
    vae = diffusers.AutoencoderKLMagvit(
        latent_channels=4, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=2, **blocks
    ).eval()
    vae.encoder.conv_act = vae.decoder.conv_act = nn.Tanh()
    return vae


@torch.no_grad()
@pytest.mark.parametrize(
    ("kernel_size", "padding", "mode"),
    [
        ((3, 3), 1, "zeros"),
        ((3, 3), 1, "reflect"),
        ((1, 3, 3), (0, 1, 1), "replicate"),
        ((3, 3, 3), 0, "reflect"),
        ((3, 3, 3), 1, "zeros"),
        ((3, 3, 3), 1, "replicate"),
        ((3, 3, 3), (1, 0, 0), "replicate"),
        ((3, 3, 3), (0, 1, 1), "reflect"),
    ],
)
def test_each_padding(kernel_size, padding, mode, device, replace_small_layers, op_calls):
    torch.manual_seed(0)
    conv = (nn.Conv2d if len(kernel_size) == 2 else nn.Conv3d)(16, 16, kernel_size, padding=padding, padding_mode=mode)
    dtype, tolerance = (torch.float16, 2e-3) if device.type == "cuda" else (torch.float32, 2e-6)
    x = torch.randn(2, 16, *(5, 9, 10)[-len(kernel_size) :], dtype=dtype)
    expected = conv.to(dtype).double()(x.double())
    accelerate(model := Autoencoder(conv).to(device, dtype))
    actual = model(x.to(device))
    assert op_calls and actual.is_contiguous()
    assert_relative_error_within(actual.cpu(), expected, tolerance)


LAYERS = {
    "conv": lambda: nn.Conv2d(16, 16, 3, padding=1),
    "group_norm": lambda: nn.GroupNorm(2, 16),
    "rms_norm": lambda: diffusers.models.normalization.RMSNorm(16, 0.25, bias=True),
}


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "order"),
    [("conv", (0, 2, 3, 1)), ("conv", (1, 0, 2, 3)), ("group_norm", (1, 0, 2, 3))]
    + [("rms_norm", order) for order in ((0, 1, 2, 3), (0, 3, 1, 2))],
    ids=str,
)
def test_permuted_inputs_give_the_strides_of_stock(name, order, device, replace_small_layers, op_calls):
    """`order` lists the axes from the outermost in memory."""
    torch.manual_seed(0)
    dtype, tolerance = (torch.float16, 2e-3) if device.type == "cuda" else (torch.float32, 2e-6)
    model = Autoencoder(LAYERS[name]()).to(device, dtype)
    for parameter in model.parameters():
        parameter.normal_(0, 0.5)
    x = torch.empty_permuted((2, 16, 9, 16), order, device=device, dtype=dtype).normal_()
    expected = model(x)
    accelerate(model)
    actual = model(x)
    assert op_calls and actual.stride() == expected.stride()
    assert_relative_error_within(actual, expected, tolerance)


@pytest.mark.hopper
@pytest.mark.usefixtures("allow_tf32", "replace_small_layers")
@torch.no_grad()
def test_float32_layers_have_the_accuracy_of_tf32(device, fused_methods):
    torch.manual_seed(0)
    model = Autoencoder(nn.Conv3d(16, 16, 3), nn.GroupNorm(2, 16)).to(device, torch.float64)
    x = torch.randn(2, 16, 5, 9, 10, device=device)
    expected = model(x.double())
    accelerate(model.float())
    assert_relative_error_within(model(x), expected, 2e-3)
    assert {name for _, name in fused_methods} == {"_conv_forward", "forward"}


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": (1, 0, 1)}, {"padding": 2}, {"padding": "same"}]
    + [{"padding": 1, "padding_mode": mode} for mode in ("reflect", "circular")],
    ids=str,
)
def test_other_convs_keep_their_class(options):
    model = Autoencoder(nn.Conv3d(4, 4, 3, **options))
    assert not accelerate(model).replaced and type(model[0]) is nn.Conv3d


def test_layers_outside_other_autoencoders_keep_their_class():
    model = nn.ModuleList([nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4), build_vae("kl")])
    accelerate(model)
    assert {type(layer) for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.GroupNorm)} == {
        nn.Conv2d,
        nn.GroupNorm,
    }


def test_a_whole_model_also_after_pickling(replace_small_layers, fused_methods):
    vae, z = build_magvit(), make_latents(3, 4, 5)
    video = decode(vae, z)
    moments = encode(vae, video)
    assert {entry.kind for entry in accelerate(vae).replaced} >= {"EasyAnimateCausalConv3d", "GroupNorm"}
    vae = pickle.loads(pickle.dumps(vae))
    assert_relative_error_within(decode(vae, z), video, 2e-5)
    assert_relative_error_within(encode(vae, video), moments, 2e-5)
    assert {name for _, name in fused_methods} == {"encode", "decode", "forward"}


def test_small_layers_run_their_original_code(op_calls):
    vae, z = build_magvit(), make_latents()
    expected = decode(vae, z)
    accelerate(vae)
    assert_same_bits(decode(vae, z), expected)
    assert not op_calls
