"""Where nested Winograd is chosen, its slabs, and its arithmetic. None of this needs a GPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avkernels import RMSNorm, explain, norm_causal_conv3d, use_backend
from avkernels.dispatch.conv import nested
from avkernels.kernels.hopper.nested import winograd

WIDE = (512, 512, 4, 176, 320)


def explain_call(shape, dtype=torch.bfloat16, layout=torch.channels_last_3d, target="H100", **options):
    pytest.importorskip("cutlass.cute")
    channels, out_channels, frames, height, width = shape
    x, cache = (
        torch.empty(1, channels, length, height, width, dtype=dtype, device="meta", memory_format=layout)
        for length in (frames, 2)
    )
    weight = x.new_empty(out_channels, channels, 3, 3, 3)
    return explain(norm_causal_conv3d, x, RMSNorm(), weight, cache=cache, target=target, **options)


@pytest.mark.parametrize(
    ("shape", "saving"),
    [(WIDE, 6), ((1024, 1024, 4, 88, 160), 6), ((256, 256, 2, 352, 640), 3.375), ((384, 384, 4, 60, 104), 3.375)],
    ids=str,
)
def test_wide_layers_select_nested_winograd(shape, saving):
    found = explain_call(shape)
    assert (found.backend, found.algorithm) == ("hopper", "nested")
    assert 0.92 * saving < 54 * torch.Size(shape).numel() / found.executed_flops <= saving


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((96, 96, 4, 480, 832), {}),
        ((512, 512, 1, 176, 320), {}),
        ((512, 512, 2, 16, 16), {}),
        ((512, 12, 4, 176, 320), {}),
        ((516, 512, 4, 176, 320), {"algorithm": "nested"}),
        (WIDE, {"layout": torch.contiguous_format}),
        (WIDE, {"dtype": torch.float16}),
        (WIDE, {"algorithm": "direct"}),
        (WIDE, {"algorithm": "winograd"}),
        (WIDE, {"target": "A100"}),
    ],
    ids=str,
)
def test_other_calls_do_not_select_nested_winograd(shape, options):
    assert explain_call(shape, **options).algorithm in ("direct", "winograd")


def test_a_forced_backend_is_respected():
    with use_backend("triton"):
        assert explain_call(WIDE).backend == "triton"


_WIDTHS, _SIDES = st.integers(16, 256).map(lambda n: 8 * n), st.integers(16, 900)


@given(st.tuples(st.integers(1, 3), _WIDTHS, _WIDTHS, st.integers(2, 33), st.integers(0, 2), _SIDES, _SIDES))
def test_slabs_cover_the_clips_within_the_workspace_limit(sizes):
    batch, channels, out_channels, frames, cached, height, width = sizes
    slabs = nested.select_slabs(nested.Layer(*sizes, 132, can_tile=True))
    if slabs is not None:
        ends = [0, *(first + count for first, count in slabs.list_spans())]
        assert ends[:-1] == [first for first, _ in slabs.list_spans()]
        assert ends[-1] == batch * -(-frames // 2) * -(
            -(width if slabs.swaps_axes else height) // (4 if slabs.is_tiled else 6)
        )
        input_bytes = 2 * batch * channels * (frames + cached) * height * width
        assert sum(slabs.count_buffer_bytes(slabs.segments)) <= max(
            2 * input_bytes, 2**27, 2**9 * channels * out_channels
        )


@given(
    st.tuples(st.integers(1, 3), _WIDTHS, _WIDTHS, st.integers(2, 33), st.just(0), _SIDES, _SIDES), st.integers(22, 30)
)
def test_parts_cover_the_output_channels_within_max_workspace_bytes(sizes, exponent):
    for slabs in nested.list_candidates(nested.Layer(*sizes, 132, can_tile=True, max_workspace_bytes=2**exponent)):
        assert slabs.part_count * slabs.layer.out_channels == sizes[2]
        assert slabs.count_filter_bytes() + sum(slabs.count_buffer_bytes(slabs.segments)) <= 2**exponent


each_size = pytest.mark.parametrize("size", [winograd.ROWS, winograd.TILE_SIZE])


@each_size
def test_the_transforms_make_a_convolution(size):
    rows, taps = torch.randn(size + 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).split(size + 2)
    products = [
        a * b for a, b in zip(winograd.transform_inputs(rows), winograd.transform_filter(taps, size), strict=True)
    ]
    torch.testing.assert_close(torch.stack(winograd.transform_outputs(products)), rows.unfold(0, 3, 1) @ taps)


@each_size
def test_assumptions_of_the_overflow_bound(size):
    """No point amplifies by more than 1 in all, and the operands behind any norm fit fp16."""
    inputs = torch.stack(winograd.transform_inputs(torch.eye(size + 2).double().unbind())).abs().sum(1)
    filters = torch.stack(winograd.transform_filter(torch.eye(3).double().unbind(), size)).norm(dim=1)
    assert (inputs * filters).max() <= 1 + 1e-12
    axis_count = 2 if size == winograd.TILE_SIZE else 1
    for length in (2.0**power for power in range(20)):
        assert 2 * inputs.max() ** axis_count * winograd.get_headroom(length) * length < torch.finfo(torch.float16).max
