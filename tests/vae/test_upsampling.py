"""The upsampling conv as a matrix product equals the conv's formula, plus Wan 2.2's shortcut."""

import pytest
import torch

from avkernels.kernels.reference.vae_layers import spread_channels
from avkernels.kernels.upsampling import arrange_weights
from avkernels.ops.upsampling import upsampling_conv
from tests.assertions import assert_relative_error_within, assert_same_bits, call_with_poisoned_memory
from tests.conv3d.calls import make_call
from tests.conv3d.oracle import compute_expected
from tests.cross_compile import compile_launches

TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-3}


def run_conv(x, weight, bias=None, shortcut=None, time_factor=1):
    arguments = x.movedim(1, -1), arrange_weights(weight), bias, shortcut, time_factor
    return call_with_poisoned_memory(upsampling_conv, *arguments).movedim(-1, 1)


def check_conv(call, shortcut=None, time_factor=1):
    y, residual = run_conv(**call, shortcut=shortcut, time_factor=time_factor), None
    if shortcut is not None:
        residual = spread_channels(shortcut, y.shape[1], time_factor)[:, -y.shape[2] :].movedim(-1, 1)
    assert_relative_error_within(y, compute_expected(**call, residual=residual, upsample="space"), TOLERANCES[y.dtype])


@pytest.mark.parametrize("is_float32", [False, True], ids=["16-bit", "float32"])
@pytest.mark.parametrize(
    ("shortcut_channels", "time_factor", "frames"),
    [(0, 1, 2), (24, 2, 3), (48, 1, 2), (48, 2, 3), (48, 2, 2), (12, 2, 2)],
)
def test_matches_with_each_shortcut(backend, device, half, is_float32, shortcut_channels, time_factor, frames):
    dtype = torch.float32 if is_float32 else half
    call = make_call((2, 40, 24, frames, 2, 3), dtype, device, channels_last=True, depth=1, bias=shortcut_channels > 0)
    shortcut = torch.randn(2, -(-frames // time_factor), 2, 3, shortcut_channels).to(device, dtype)
    check_conv(call, shortcut if shortcut_channels else None, time_factor)


@pytest.mark.parametrize("size", [(1, 1), (1, 3), (2, 1)], ids=str)
def test_one_frame_at_a_time_with_several_blocks_of_channels(backend, device, half, size, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("avkernels.kernels.triton.upsampling"), "MAX_PRODUCT_BYTES", 1)
    call = make_call((2, 16, 136, 3, *size), half, device, depth=1)
    check_conv(call, torch.randn(2, 2, *size, 272).to(device, half), 2)


def test_float32_keeps_its_range(backend, device):
    call = make_call((1, 40, 24, 3, 3, 3), torch.float32, device, depth=1, bias=False)
    input_gains = torch.logspace(-9, 9, 40, device=device)[:, None, None, None]
    call["x"] *= input_gains * torch.tensor([1e-8, 1, 1e8], device=device)[:, None, None]
    call["weight"] *= torch.logspace(-6, 6, 24, device=device)[:, None, None, None, None] / input_gains
    y, expected = run_conv(**call), compute_expected(**call, upsample="space")
    assert ((y - expected).norm(dim=(3, 4)) / expected.norm(dim=(3, 4))).max() < TOLERANCES[torch.float32]


@pytest.mark.parametrize("outlier", ["x", "weight"])
@pytest.mark.parametrize("gain", [1e7, 1e12])
def test_an_outlier_channel_leaves_outputs_that_do_not_read_it_accurate(backend, device, outlier, gain):
    """Beside the outlier, the other channels of a pixel or of a filter are below float16's range."""
    call = make_call((2, 6, 8, 1, 2, 3), torch.float32, device, depth=1)
    if outlier == "x":
        call["x"][1, 3] *= gain
        call["weight"][1:, 3] = 0
    else:
        call["x"][:, 3] = 0
        call["weight"][1:, [0, 1, 2, 4, 5]] /= gain
        call["bias"] /= gain
    y, expected = run_conv(**call), compute_expected(**call, upsample="space")
    assert ((y - expected).norm(dim=(3, 4)) / expected.norm(dim=(3, 4))).max() < TOLERANCES[torch.float32]


@pytest.mark.gpu
@pytest.mark.parametrize("out_channels", [192, 1024])
def test_a_wide_layer_with_some_outlier_pixels(out_channels):
    call = make_call((2, 384, out_channels, 2, 9, 11), torch.float32, "cuda", depth=1)
    call["x"][:, 3, :, ::4, ::5] = 1e12
    call["weight"][1:, 3] = 0
    shortcut = torch.randn(2, 1, 9, 11, 2 * out_channels, device="cuda")
    residual = spread_channels(shortcut, out_channels, 2).movedim(-1, 1)
    expected = compute_expected(**call, residual=residual, upsample="space")
    y = run_conv(**call, shortcut=shortcut, time_factor=2)
    assert_relative_error_within(y[:, 1:], expected[:, 1:], TOLERANCES[torch.float32])


def test_float32_products_of_one_sign_do_not_overflow(backend, device):
    check_conv(
        {
            "x": torch.full((1, 255, 1, 2, 2), 1.999).to(device),
            "weight": torch.full((8, 255, 1, 3, 3), 1.999).to(device),
        }
    )


@pytest.mark.filterwarnings("ignore:.*(invalid value|overflow)")
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("value", [1e30, torch.inf, torch.nan])
def test_an_outlier_changes_only_the_outputs_that_read_it(backend, device, value):
    call = make_call((1, 40, 24, 2, 4, 4), torch.float32, device, depth=1)
    expected = run_conv(**call)
    call["x"][0, 3, 1, 2, 2] = value
    y = run_conv(**call)
    assert not (y[0, :, 1, 3:7, 3:7].abs() < 1e20).any()
    y[0, :, 1, 3:7, 3:7] = expected[0, :, 1, 3:7, 3:7]
    assert_same_bits(y, expected)


@pytest.mark.gpu
def test_float32_ignores_the_flag_for_float16_accumulation(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    check_conv(make_call((1, 4096, 24, 1, 16, 16), torch.float32, "cuda", depth=1))


def launch_each_form(architecture):
    kernels = pytest.importorskip("avkernels.kernels.triton.upsampling")
    for dtype, shortcut_channels in (torch.bfloat16, 256), (torch.float32, 128):
        x, weight, bias = (torch.zeros(shape, dtype=dtype) for shape in [(1, 2, 3, 3, 128), (128, 128, 3, 3), (128,)])
        kernels.run_upsampling_conv(x, *arrange_weights(weight), bias, x.new_zeros(1, 1, 3, 3, shortcut_channels), 2)


def test_the_passes_compile_to_vector_accesses():
    launches = compile_launches(launch_each_form, 90)
    assert len(launches) == 3
    stores = "st.global.v2", "st.global.v4", "st.global.v4"  # a thread sums four channels: 8 bytes in bfloat16
    for compiled, store in zip(launches, stores, strict=True):
        assert "ld.global.v4" in compiled.ptx and store in compiled.ptx
