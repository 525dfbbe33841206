"""Inputs for the conv tests, and their tolerances.

Channel counts, dtype, layout and options are compiled in, so the tests use only a few combinations of them.
"""

import pytest
import torch

from avkernels import causal_conv3d
from tests.assertions import assert_relative_error_within, call_with_poisoned_memory, compute_relative_error
from tests.conv3d.oracle import compute_expected

CHANNELS_LAST = torch.channels_last_3d
SMALL = (1, 32, 32, 3, 5, 7)

# The tolerance for each slice, and the tighter one for a whole tensor that is large enough to average over.
TOLERANCES = {
    torch.bfloat16: (1e-2, 5e-3),
    torch.float16: (2e-3, 1e-3),
    torch.float32: (1e-5, 1e-5),
    torch.float64: (1e-13, 1e-13),
}

OPTION_SETS = {
    "plain": {},
    "channels-last": {"channels_last": True},
    "wan-block": {"channels_last": True, "cached": 2, "residual": True},
    "wan-second-chunk": {"cached": 1, "residual": True, "bias": False},
    "hunyuan": {"time_pad": "replicate", "space_pad": "replicate"},
    "cogvideox": {"channels_last": True, "time_pad": "replicate", "cached": 1},
    "ltx": {"channels_last": True, "causal": False, "time_pad": "replicate", "space_pad": "reflect"},
    "centred": {"causal": False, "cached": 2},
    "image": {"depth": 1, "space_pad": "reflect"},
    "wan-upsampler": {"channels_last": True, "depth": 1, "upsample": "space", "residual": True},
    "upsampled-stream": {"upsample": "space", "cached": 2, "space_pad": "reflect"},
    "hunyuan-upsampler": {
        "channels_last": True,
        "upsample": "space_time",
        "time_pad": "replicate",
        "space_pad": "replicate",
    },
}

STRIDED_OPTIONS = {
    "wan": {"depth": 1, "leading_padding": 0},
    "hunyuan": {"time_pad": "replicate", "space_pad": "replicate", "time_stride": 2},
    "ltx": {"time_pad": "replicate", "causal": False, "time_stride": 2},
    "reflected": {"space_pad": "reflect", "bias": False},
    "zero-padded": {"time_stride": 2, "leading_padding": 0},
}

each_layout = pytest.mark.parametrize("channels_last", [False, True], ids=["ncdhw", "channels-last"])
each_algorithm = pytest.mark.parametrize(
    ("backend", "algorithm"),
    [
        pytest.param("hopper", "direct", marks=pytest.mark.hopper),
        pytest.param("hopper", "winograd", marks=pytest.mark.hopper),
        ("triton", "auto"),
        ("torch", "auto"),
    ],
    indirect=["backend"],
)


def make_call(shape, dtype, device, *, channels_last=False, depth=3, cached=0, bias=True, residual=False, **options):
    """The keyword arguments of a call on seeded random data. `shape` is (B, Cin, Cout, T, H, W)."""
    batch, channels, out_channels, frames, height, width = shape
    generator = torch.Generator(device).manual_seed(sum(shape))

    def make_normal_tensor(*size, scale=1.0):
        return torch.empty(size, dtype=dtype, device=device).normal_(0, scale, generator=generator)

    def make_clip(*size):
        return (
            make_normal_tensor(size[0], *size[2:], size[1]).movedim(-1, 1)
            if channels_last
            else make_normal_tensor(*size)
        )

    call = {
        "x": make_clip(batch, channels, frames, height, width),
        "weight": make_normal_tensor(out_channels, channels, depth, 3, 3, scale=(9 * depth * channels) ** -0.5),
    }
    if bias:
        call["bias"] = make_normal_tensor(out_channels, scale=0.1)
    if cached:
        call["cache"] = make_clip(batch, channels, cached, height, width)
    if residual:
        scale = 2 if options.get("upsample") else 1
        out_frames = 2 * frames - 1 if options.get("upsample") == "space_time" else frames
        call["residual"] = make_clip(batch, out_channels, out_frames, scale * height, scale * width)
    return call | options


def assert_close(y, expected):
    slice_tolerance, whole_tolerance = TOLERANCES[y.dtype]
    assert_relative_error_within(y, expected, slice_tolerance)
    assert y.numel() < 1000 or compute_relative_error(y, expected) <= whole_tolerance


def check_conv(call, algorithm="auto"):
    """Run the call, and check its values, dtype and strides."""
    x, y = call["x"], call_with_poisoned_memory(causal_conv3d, **call, algorithm=algorithm)
    channels_last = x.is_contiguous(memory_format=CHANNELS_LAST) and not x.is_contiguous()
    assert y.is_contiguous(memory_format=CHANNELS_LAST if channels_last else torch.contiguous_format)
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert_close(y, compute_expected(**call))
    return y
