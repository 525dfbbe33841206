"""The choice of backend and tile, and the split of the rows among clusters."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from avkernels import conformer_conv_module, explain
from avkernels.dispatch.conformer import split_into_ranges
from avkernels.kernels.hopper.conformer.config import MAX_TAPS, TILE_FRAMES, ConformerSpec


def explain_call(x, taps=31, target="H100", eps=1e-5):
    width = x.shape[2]
    w1, dw, w2 = x.new_empty(2 * width, width), x.new_empty(width, taps), x.new_empty(width, width)
    return explain(conformer_conv_module, x, None, None, w1, None, dw, None, None, w2, None, eps, target=target)


def make_meta_tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    "dtype, taps, target, backend",
    [
        (torch.bfloat16, 31, "H100", "hopper"),
        (torch.float16, MAX_TAPS, "H100", "hopper"),
        (torch.float16, MAX_TAPS + 2, "H100", "triton"),
        (torch.bfloat16, 31, "A100", "triton"),
        (torch.bfloat16, 31, "T4", "torch"),
        (torch.float32, 31, "H100", "hopper"),
        (torch.float32, 31, "A100", "torch"),
        (torch.float64, 31, "H100", "torch"),
    ],
)
def test_backend(dtype, taps, target, backend):
    assert explain_call(make_meta_tensor(2, 100, 144, dtype=dtype), taps, target).backend == backend


def test_lengths_and_epsilons_share_a_few_kernels():
    kernels = {explain_call(make_meta_tensor(8, frames, 512), eps=1 / frames).kernels for frames in range(1, 4000, 20)}
    assert len(kernels) <= len(TILE_FRAMES)


def test_small_calls_get_narrower_tiles():
    (small,), (large,) = (
        explain_call(make_meta_tensor(1, 375, 512)).kernels,
        explain_call(make_meta_tensor(48, 1500, 1024)).kernels,
    )
    assert small.tile_frames < large.tile_frames


def test_time_major_views_are_not_copied():
    assert "strided x" in explain_call(make_meta_tensor(375, 32, 512).transpose(0, 1)).config
    assert "x copied" in explain_call(make_meta_tensor(32, 512, 375).mT).config


@settings(max_examples=300)
@given(
    st.integers(1, 300_000), st.integers(1, 10_000), st.integers(1, 65), st.booleans(),
    st.sampled_from(TILE_FRAMES), st.sampled_from([16, 114, 132]),
)  # fmt: skip
def test_ranges_cover_the_rows_and_fit_the_gpu(rows, inner, taps, strided, tile, multiprocessors):
    spec = ConformerSpec("bfloat16", 512, inner, taps, -(-taps // 8) * 8, "silu", False, False, strided, tile)
    ranges, tiles, clusters = split_into_ranges(spec, rows, multiprocessors)
    ctas = clusters * spec.expand_cluster
    last_ctas, last_start = ctas - (ranges - 1) * spec.inner_tiles, (ranges - 1) * (tiles * tile - spec.overlap_rows)
    assert ctas <= multiprocessors and 0 < last_ctas <= spec.inner_tiles
    assert ranges == 1 or last_start + spec.history < rows
    assert -(-spec.inner_tiles // last_ctas) * -(-(rows - last_start) // tile) <= tiles
