"""float32 convs: TF32 where PyTorch's flags allow it, and scaled activations behind a norm."""

import dataclasses
import itertools

import pytest
import torch

from avkernels import causal_conv3d, explain
from avkernels.dispatch.conv.heuristics import list_tf32_tile_configs, list_tile_configs
from avkernels.dispatch.explain import record_calls
from avkernels.kernels.scaling import get_radius, unscale_activations
from avkernels.ops.scaled import can_scale_norm, scaled_conv3d, scaled_norm_silu
from avkernels.ops.strided_conv3d import strided_conv3d
from tests.assembly import compile_to_assembly
from tests.assertions import assert_relative_error_within, call_with_poisoned_memory, compute_relative_error
from tests.conv3d.calls import OPTION_SETS, STRIDED_OPTIONS, make_call
from tests.conv3d.oracle import compute_expected, compute_expected_strided
from tests.conv3d.variants import override_tile_config
from tests.norm.oracle import compute_expected_norm, make_random_norm

pytestmark = pytest.mark.usefixtures("allow_tf32")
RAGGED = (2, 72, 40, 5, 13, 17)
# Rounding both operands to 11 bits gives 2.9e-4, and truncating them 7.7e-4. Winograd rounds the pixels twice.
MAX_ERRORS = {"direct": 3.3e-4, "winograd": 5e-4}


def assert_tf32_close(y, expected, algorithm):
    assert y.dtype == torch.float32
    assert compute_relative_error(y, expected) <= MAX_ERRORS[algorithm]
    assert_relative_error_within(y, expected, 3 * MAX_ERRORS[algorithm])


def unscale_result(activated, norm):
    assert activated.dtype == torch.float16
    return unscale_activations(activated, get_radius(getattr(norm, "groups", 0)), norm.scale, norm.shift)


def check_scaled_conv(call, input_norm, output_norm=None, algorithm="winograd"):
    clips = {name: call[name] for name in ("x", "cache") if name in call}
    expected = compute_expected(**call | {name: compute_expected_norm(x, input_norm) for name, x in clips.items()})
    call = call | {name: scaled_norm_silu(x, input_norm) for name, x in clips.items()}
    norms = {"input_norm": input_norm, "output_norm": output_norm}
    activated, raw = scaled_conv3d(**{"bias": None} | call, **norms, keep_raw=True, algorithm=algorithm)
    assert_tf32_close(raw, expected, algorithm)
    if output_norm is not None:
        assert_tf32_close(unscale_result(activated, output_norm), compute_expected_norm(raw, output_norm), "direct")
    return raw, expected


@pytest.mark.parametrize(("channels", "groups"), [(96, 0), (192, 0), (384, 0), (128, 32)])
def test_scaled_conv_between_two_norms(channels, groups, device):
    options = {"space_pad": "replicate"} if groups else {"cached": 2}
    shape = 1 + bool(groups), channels, channels, 3, 37, 21
    call = make_call(shape, torch.float32, device, channels_last=True, residual=True, **options)
    norm = make_random_norm(groups, channels, device, torch.float32)
    check_scaled_conv(call, norm, dataclasses.replace(norm, scale=3 * norm.scale))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("options", "algorithm"),
    [
        ("plain", "winograd"),
        ("wan-upsampler", "direct"),
        ("wan-block", "winograd"),
        ("wan-second-chunk", "direct"),
        ("hunyuan-upsampler", "winograd"),
    ],
)
def test_tf32_conv_matches(options, algorithm):
    call = make_call(RAGGED, torch.float32, "cuda", **OPTION_SETS[options])
    assert explain(causal_conv3d, **call, algorithm=algorithm).backend == "hopper"
    y = call_with_poisoned_memory(causal_conv3d, **call, algorithm=algorithm)
    assert_tf32_close(y, compute_expected(**call), algorithm)


def list_float32_variants():
    """Each channels-last tile shape of stride 1 once. The operand type and the options rotate."""
    tiles = [tile for tile in list_tile_configs() if not tile.is_channels_first]
    options = itertools.cycle(["wan-block", "hunyuan-upsampler", "ltx"])
    for index, pair in enumerate(zip(tiles, list_tf32_tile_configs(), strict=True)):
        if (tile := pair[index % 2]).stride == 1:
            name = "wan-block" if tile.stacks_columns else next(options)
            name = "wan-upsampler" if tile.is_ping_pong and not tile.is_winograd else name
            yield pytest.param(tile, name, id=f"{tile.method} {tile} {tile.element_bytes}".replace(" ", "-"))


@pytest.mark.hopper
@pytest.mark.parametrize(("tile", "options"), list(list_float32_variants()))
def test_tile_matches(tile, options):
    shape = 2, 40, 3 if tile.stacks_columns else tile.tile_n + 8, 11 if tile.is_stacked else 5, 69, 43
    call = make_call(shape, torch.float32, "cuda", **OPTION_SETS[options])
    algorithm = "winograd" if tile.is_winograd else "direct"
    with override_tile_config(tile):
        if tile.element_bytes == 2:
            # With zero-mean activations the error of a few output channels hardly depends on their weights.
            norm = dataclasses.replace(make_random_norm(0, 40, "cuda", torch.float32), shift=None, silu=False)
            check_scaled_conv(call, norm, algorithm=algorithm)
        else:
            y = call_with_poisoned_memory(causal_conv3d, **call, algorithm=algorithm)
            assert_tf32_close(y, compute_expected(**call), algorithm)


@pytest.mark.hopper
@pytest.mark.parametrize("tile", [tile for tile in list_tf32_tile_configs() if tile.stride == 2], ids=str)
def test_strided_tile_matches(tile):
    shape = 2, 40, tile.tile_n + 8, 5, 69, 43
    call = make_call(shape, torch.float32, "cuda", channels_last=True, **STRIDED_OPTIONS["hunyuan"])
    with override_tile_config(tile):
        y = call_with_poisoned_memory(strided_conv3d, **call)
    assert_tf32_close(y, compute_expected_strided(**call), "direct")


@pytest.mark.parametrize("is_scaled", [True, False])
def test_wan_layer_uses_wgmma_and_does_not_spill(is_scaled):
    x = torch.empty(1, 4, 480, 832, 96, device="meta").movedim(-1, 1)
    weight, norm = x.new_empty(96, 96, 3, 3, 3), make_random_norm(0, 96, "meta", torch.float32, shift=None)
    with record_calls("H100") as explanations:
        if is_scaled:
            scaled_conv3d(x.half(), weight, None, norm, norm, keep_raw=True, residual=x, algorithm="winograd")
        else:
            scaled_conv3d(x, weight[:, :, :1], None, None, norm, keep_raw=True, upsample="space")
    (spec,) = explanations[0].kernels
    assembly = compile_to_assembly(spec)
    assert spec.rms and assembly.uses_wgmma and assembly.spill_count == 0
    assert ("TF32" in assembly.sass) != is_scaled


@pytest.mark.hopper
def test_tf32_flag_is_read_on_every_call():
    call = make_call(RAGGED, torch.float32, "cuda")
    expected = compute_expected(**call)
    for is_allowed in (True, False, True):
        with torch.backends.cudnn.flags(True, allow_tf32=is_allowed):
            error = compute_relative_error(causal_conv3d(**call, algorithm="winograd"), expected)
        assert (error > 1e-5) == is_allowed


@pytest.mark.parametrize("is_allowed", [True, False])
def test_plan_follows_the_tf32_flag(is_allowed):
    x, weight = torch.empty(1, 64, 5, 64, 64, device="meta"), torch.empty(64, 64, 3, 3, 3, device="meta")
    with torch.backends.cudnn.flags(True, allow_tf32=is_allowed):
        assert explain(causal_conv3d, x, weight, target="H100").backend == ("hopper" if is_allowed else "torch")


@pytest.mark.parametrize("magnitude", [1e-12, 1e12])
def test_channels_of_any_magnitude_keep_their_precision(magnitude, device):
    call = make_call(RAGGED, torch.float32, device, channels_last=True, bias=False)
    norm = make_random_norm(0, RAGGED[1], device, torch.float32)
    for vector in (norm.scale, norm.shift):
        vector[::3] *= magnitude
    call["weight"][:, ::3] /= magnitude
    call["weight"][::2] *= magnitude
    raw, expected = check_scaled_conv(call, norm)
    for parity in range(2):
        assert_tf32_close(raw[:, parity::2], expected[:, parity::2], "winograd")


def test_largest_normalized_value_does_not_overflow(device):
    call = make_call(RAGGED, torch.float32, device, channels_last=True, bias=False)
    call["x"][:, 5] = 1e15
    check_scaled_conv(call, make_random_norm(0, RAGGED[1], device, torch.float32))


def test_norm_without_a_proven_range_is_not_scaled():
    norm = make_random_norm(32, 128, "cpu", torch.float32)
    assert can_scale_norm(norm, 128, 2**26) and not can_scale_norm(norm, 128, 2**26 + 1)
    assert not can_scale_norm(dataclasses.replace(norm, scale=norm.scale.double()), 128, 1)
