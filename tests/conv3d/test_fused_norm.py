"""causal_conv3d_norm, whose norm a Hopper kernel may fuse into its epilogue."""

import pytest
import torch

from avkernels import RMSNorm, causal_conv3d_norm
from tests.assertions import assert_relative_error_within, assert_same_bits, call_with_poisoned_memory
from tests.conv3d.calls import CHANNELS_LAST, OPTION_SETS, TOLERANCES, assert_close, each_algorithm, make_call
from tests.conv3d.oracle import compute_expected
from tests.norm.oracle import compute_expected_norm, make_random_norm

pytestmark = each_algorithm
WAN = OPTION_SETS["wan-block"]
HUNYUAN = OPTION_SETS["hunyuan"] | {"channels_last": True}


def get_volume_shape(device):
    """Odd sizes; on a GPU, enough tiles for dispatch to select the fusion."""
    return (3, 75, 91) if device.type == "cuda" else (3, 5, 7)


def check_fused(call, norm, algorithm, keep_raw=True):
    activated, raw = call_with_poisoned_memory(
        causal_conv3d_norm, **call, norm=norm, keep_raw=keep_raw, algorithm=algorithm
    )
    exact = compute_expected(**call)
    assert activated.is_contiguous(memory_format=CHANNELS_LAST)
    # SiLU makes some channels almost zero, so channels are not checked separately.
    assert_relative_error_within(
        activated, compute_expected_norm(exact, norm), TOLERANCES[activated.dtype][0], axes=(0, 2, 3, 4)
    )
    if keep_raw:
        assert_close(raw, exact)
    else:
        assert raw is None


@pytest.mark.parametrize(
    ("channels", "groups", "options", "keep_raw"),
    [(96, 0, WAN, True), (184, 0, {"channels_last": True}, False), (128, 32, HUNYUAN, True)],
    ids=["rms", "ragged-rms", "group"],
)
def test_matches(channels, groups, options, keep_raw, algorithm, half, device):
    call = make_call((2, 32, channels, *get_volume_shape(device)), half, device, **options)
    call["bias"] += 1
    call["x"][1] *= 3
    check_fused(call, make_random_norm(groups, channels, device, half), algorithm, keep_raw)


@pytest.mark.parametrize("exponent", [0.8, -0.8])
def test_very_large_and_very_small_gains(exponent, algorithm, half, device):
    call = make_call((1, 32, 96, *get_volume_shape(device)), half, device, **WAN)
    norm = make_random_norm(0, 96, device, half)
    gain = torch.finfo(half).max ** exponent
    check_fused(call, RMSNorm(norm.scale * gain, norm.shift * gain, eps=0.0, min_norm=1e-12), algorithm)


def test_changing_a_frame_does_not_change_earlier_outputs(algorithm, half, device):
    call = make_call((1, 32, 96, *get_volume_shape(device)), half, device, **WAN, algorithm=algorithm)
    call |= {"norm": make_random_norm(0, 96, device, half), "keep_raw": True}
    before = causal_conv3d_norm(**call)
    call["x"][:, :, 2] = torch.nan
    for changed, original in zip(causal_conv3d_norm(**call), before, strict=True):
        assert_same_bits(changed[:, :, :2], original[:, :, :2])
        assert changed[:, :, 2].isnan().all()
