"""Shapes, options and strides against the oracle."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from avkernels import causal_conv3d, explain
from perf.ops.conv import HEADLINE_SHAPES
from tests.assertions import VIEWS, assert_relative_error_within, make_cropped_view
from tests.conv3d.calls import (
    CHANNELS_LAST,
    OPTION_SETS,
    SMALL,
    assert_close,
    check_conv,
    each_algorithm,
    each_layout,
    make_call,
)
from tests.conv3d.oracle import compute_expected

DEEP_OPTION_SETS = [name for name, options in OPTION_SETS.items() if "depth" not in options]


def test_oracle_is_the_padded_convolution():
    call = make_call((2, 3, 4, 3, 4, 5), torch.float64, "cpu")
    expected = F.conv3d(F.pad(call["x"], (1, 1, 1, 1, 2, 0)), call["weight"], call["bias"])
    assert_relative_error_within(compute_expected(**call), expected, 1e-13)


@pytest.mark.parametrize(
    "shape", [(1, 32, 32, 5, 16, 16), (1, 48, 32, 7, 24, 20), (2, 16, 24, 4, 17, 23), (1, 64, 64, 3, 32, 32)], ids=str
)
def test_correctness_shapes(shape, half, device):
    check_conv(make_call(shape, half, device))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", HEADLINE_SHAPES, ids=str)
def test_headline_shapes(shape, device):
    check_conv(make_call(shape, torch.bfloat16, device))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ((1, 192, 192, 4, 121, 209), "wan-block"),
        ((1, 384, 384, 1, 60, 104), "wan-block"),
        ((1, 192, 96, 2, 61, 105), "wan-upsampler"),
        ((1, 256, 256, 3, 45, 64), "hunyuan-upsampler"),
        ((3, 72, 160, 5, 101, 150), "hunyuan"),
    ],
    ids=str,
)
def test_several_waves_of_large_tiles(shape, name, device):
    check_conv(make_call(shape, torch.bfloat16, device, **OPTION_SETS[name]))


@each_algorithm
@pytest.mark.parametrize("name", DEEP_OPTION_SETS)
def test_options(name, algorithm, half, device):
    for frames in (1, 2, 5):
        check_conv(make_call((2, 32, 32, frames, 5, 7), half, device, **OPTION_SETS[name]), algorithm)


@pytest.mark.parametrize("name", [name for name in OPTION_SETS if name not in DEEP_OPTION_SETS])
def test_depth_one(name, half, device):
    check_conv(make_call((2, 32, 32, 2, 9, 15), half, device, **OPTION_SETS[name]))


@pytest.mark.parametrize(("channels", "out_channels"), [(3, 96), (96, 3), (20, 136), (72, 200)])
def test_thin_and_ragged_channels(channels, out_channels, half, device):
    check_conv(
        make_call((1, channels, out_channels, 2, 9, 15), half, device, channels_last=out_channels < 100, cached=2)
    )


@each_layout
def test_size_one_axes_and_empties(channels_last, half, device):
    for shape in [(1, 16, 24, 1, 1, 1), (2, 1, 24, 3, 5, 1)]:
        check_conv(make_call(shape, half, device, channels_last=channels_last))
    for axis in (0, 2, 3, 4, 5):
        shape = (*SMALL[:axis], 0, *SMALL[axis + 1 :])
        y = causal_conv3d(**make_call(shape, half, device, channels_last=channels_last))
        assert (y.shape, y.dtype) == ((shape[0], *shape[2:]), half)
    check_conv(make_call(SMALL, half, device, channels_last=channels_last))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["wan-block", "wan-second-chunk"])
def test_each_argument_as_a_view(name, view, half, device):
    call = make_call((2, 32, 32, 2, 4, 8), half, device, **OPTION_SETS[name])
    for argument, tensor in call.items():
        check_conv(call | {argument: VIEWS[view](tensor)})


@pytest.mark.parametrize("name", ["wan-block", "wan-second-chunk"])
def test_slices_expansions_and_mixed_layouts(name, half, device):
    call = make_call((2, 32, 32, 2, 4, 8), half, device, **OPTION_SETS[name])
    x, cache = call["x"], call["cache"]
    clip = torch.cat([cache, x], 2)
    other_format = CHANNELS_LAST if x.is_contiguous() else torch.contiguous_format
    for changes in (
        {"x": clip[:, :, -2:], "cache": clip[:, :, :-2]},
        {"x": make_cropped_view(x, axes=[1])},
        {"x": x[:1].expand_as(x), "cache": cache[:, :, :1].expand_as(cache)},
        {"x": x[..., :1].expand_as(x), "residual": call["residual"][:, :1].expand_as(x)},
        {"weight": call["weight"].contiguous(memory_format=CHANNELS_LAST)},
        {"weight": call["weight"][:1].expand(32, -1, -1, -1, -1)},
        {argument: call[argument].contiguous(memory_format=other_format) for argument in ("cache", "residual")},
        {"residual": x},
    ):
        check_conv(call | changes)


@pytest.mark.parametrize("chunks", [[1, 4, 4], [1, 1, 7], [1] * 9], ids=str)
def test_streaming_matches_the_whole_clip(chunks, half, device):
    call = make_call((1, 32, 32, 9, 17, 23), half, device)
    x, start, pieces = call["x"], 0, []
    for frames in chunks:
        cache = x[:, :, max(start - 2, 0) : start] if start else None
        pieces.append(causal_conv3d(**call | {"x": x[:, :, start : start + frames], "cache": cache}))
        start += frames
    assert_close(torch.cat(pieces, 2), compute_expected(**call))


def test_pad_modes_on_ones(half, device):
    x, weight = (torch.ones(shape, dtype=half, device=device) for shape in [(1, 8, 3, 5, 5), (8, 8, 3, 3, 3)])
    assert (causal_conv3d(x, weight, time_pad="replicate", space_pad="replicate") == 216).all()
    zero_padded = causal_conv3d(x, weight)
    assert (zero_padded[0, :, 0, ::4, ::4] == 32).all()
    assert (zero_padded[0, :, 2, 1:-1, 1:-1] == 216).all()


any_options = st.fixed_dictionaries(
    {
        "channels_last": st.booleans(),
        "depth": st.sampled_from([3, 1]),
        "cached": st.integers(0, 2),
        "bias": st.booleans(),
        "residual": st.booleans(),
        "time_pad": st.sampled_from(["zeros", "replicate"]),
        "space_pad": st.sampled_from(["zeros", "replicate", "reflect"]),
        "causal": st.booleans(),
        "upsample": st.sampled_from([None, "space", "space_time"]),
    }
).filter(lambda options: not (options["cached"] and options["upsample"] == "space_time"))


@each_algorithm
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_random_shapes_strides_and_options(data, backend, algorithm, half, device):
    if device.type == "cuda" and backend != "torch":  # every new combination would be a compile
        names = DEEP_OPTION_SETS if algorithm == "winograd" else list(OPTION_SETS)
        channels, options, longest = (32, 32), OPTION_SETS[data.draw(st.sampled_from(names))], 70
    else:
        channels, options, longest = data.draw(st.tuples(*[st.integers(1, 40)] * 2)), data.draw(any_options), 9
    side = st.integers(2 if options.get("space_pad") == "reflect" else 1, longest)
    batch, *volume = data.draw(st.tuples(st.integers(1, 2), st.integers(1, 4), side, side))
    call = make_call((batch, *channels, *volume), half, device, **options)
    for argument in [name for name, value in call.items() if isinstance(value, torch.Tensor)]:
        if view := data.draw(st.sampled_from([None, None, *VIEWS]), label=argument):
            call[argument] = VIEWS[view](call[argument])
    check_conv(call, algorithm)


@pytest.mark.hopper
@pytest.mark.filterwarnings("error")
@each_layout
def test_many_small_frames_run_in_cudnn_without_a_warning(channels_last, device):
    call = make_call((200, 128, 128, 3, 3, 2), torch.bfloat16, device, channels_last=channels_last, cached=2)
    assert explain(causal_conv3d, **call).backend == "torch"
    check_conv(call)
