"""Properties of the choice of tile config, for a GPU that need not be present."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from avkernels import RMSNorm, causal_conv3d, causal_conv3d_norm, explain, use_backend
from avkernels.kernels.hopper.conv.config import StoreMode
from avkernels.kernels.hopper.spec import SHARED_MEMORY_BYTES

pytest.importorskip("cutlass.cute")

channels = st.integers(1, 2048)
shapes = st.tuples(
    st.integers(1, 4), channels, channels, st.integers(1, 130), st.integers(2, 800), st.integers(2, 1300)
)
options = st.fixed_dictionaries(
    {
        "channels_last": st.booleans(),
        "cached": st.integers(0, 2),
        "causal": st.booleans(),
        "time_pad": st.sampled_from(["zeros", "replicate"]),
        "space_pad": st.sampled_from(["zeros", "replicate", "reflect"]),
        "upsample": st.sampled_from([None, "space"]),
    }
)


def explain_call(shape, channels_last=False, cached=0, norm=None, **options):
    batch, in_channels, out_channels, frames, height, width = shape
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format

    def make_clip(length):
        size = batch, in_channels, length, height, width
        return torch.empty(size, dtype=torch.bfloat16, device="meta", memory_format=layout)

    weight = torch.empty(out_channels, in_channels, 3, 3, 3, dtype=torch.bfloat16, device="meta")
    op, norms = (causal_conv3d_norm, [norm]) if norm else (causal_conv3d, [])
    return explain(
        op,
        make_clip(frames),
        weight,
        None,
        *norms,
        cache=make_clip(cached) if cached else None,
        target="H100",
        **options,
    )


@settings(max_examples=150)
@given(shapes, options, st.sampled_from(["auto", "direct", "winograd"]))
def test_every_call_gets_a_config_that_fits_and_obeys_the_algorithm(shape, options, algorithm):
    batch, in_channels, _, frames, height, width = shape
    needs_no_copy = options["channels_last"] and in_channels % 8 == 0
    padded_copy = batch * (in_channels + 15) * frames * height * (width + 15)
    assume(needs_no_copy or padded_copy < 2**34 - 2**20)
    explanation = explain_call(shape, **options, algorithm=algorithm)
    if explanation.backend == "torch":
        assert algorithm == "auto" and height * width <= 512
        with use_backend("hopper"):
            explanation = explain_call(shape, **options, algorithm=algorithm)
    spec = explanation.kernels[0]
    assert explanation.backend == "hopper"
    assert algorithm in ("auto", explanation.algorithm)
    assert 3 <= spec.weight_stages <= SHARED_MEMORY_BYTES // spec.weight_stage_bytes
    assert spec.tile.accumulator_count + 32 <= spec.consumer_registers


@pytest.mark.parametrize(
    ("frames", "cached", "algorithm", "products"),
    [(1, 0, "direct", 1), (5, 0, "direct", 12), (5, 2, "direct", 15), (5, 0, "winograd", 9), (4, 2, "winograd", 8)],
)
def test_executed_flops_exclude_skipped_passes(frames, cached, algorithm, products):
    explanation = explain_call((1, 128, 128, frames, 64, 64), cached=cached, algorithm=algorithm)
    assert explanation.executed_flops == products * 2 * 9 * 128 * 128 * 64 * 64


@pytest.mark.parametrize("width", [96, 128, 192, 256, 384, 512, 1024])
def test_decoder_widths_get_winograd_and_waste_no_columns(width):
    tile = explain_call((1, width, width, 4, 240, 416), channels_last=True, cached=2).kernels[0].tile
    assert tile.is_winograd and width % tile.tile_n == 0


def test_a_single_frame_is_direct_and_a_thin_output_stacked():
    assert explain_call((1, 128, 128, 1, 240, 416), channels_last=True, cached=2).algorithm == "direct"
    assert explain_call((1, 96, 3, 4, 480, 832), channels_last=True, cached=2).kernels[0].tile.is_stacked


def test_an_rms_norm_is_fused_only_where_a_tile_holds_every_channel():
    narrow, wide = (explain_call((1, c, c, 4, 240, 416), channels_last=True, norm=RMSNorm()) for c in (192, 384))
    assert len(narrow.kernels) == 1 and narrow.kernels[0].rms
    assert len(wide.kernels) == 2 and not wide.kernels[0].rms


def test_fifty_video_sizes_need_few_kernels():
    sizes = [(1 + 4 * (n % 9), 32 + 8 * n, 48 + 24 * (n * 7 % 50)) for n in range(50)]
    assert len({explain_call((1, 128, 128, *size), channels_last=True).kernels for size in sizes}) <= 5


def test_sizes_past_the_kernels_coordinates_go_to_another_backend():
    for shape in ((2**31, 8, 8, 1, 2, 2), (4, 1024, 8, 129, 201, 201)):
        explanation = explain_call(shape)
        assert explanation.backend != "hopper" and "exceeds the Hopper conv limit" in explanation.reason


def test_element_limit_does_not_apply_to_inputs_read_without_a_copy():
    whole, ragged = (explain_call((4, width, 8, 129, 201, 201), channels_last=True) for width in (1024, 1023))
    assert whole.backend == "hopper"
    assert ragged.backend == "triton" and "copied_input_vector_count" in ragged.reason


def test_many_small_frames_use_cudnn_unless_an_algorithm_is_requested():
    many, few = (60, 512, 512, 7, 2, 2), (1, 384, 384, 4, 12, 8)
    assert explain_call(many).backend == "torch" and "small frames" in explain_call(many).reason
    assert explain_call(few).backend == explain_call(many, algorithm="winograd").backend == "hopper"
    with use_backend("hopper"):
        assert explain_call(many).backend == "hopper"


def test_other_gpus_leave_the_widest_layers_to_cudnn_unless_the_clip_is_short_or_huge():
    weight = torch.empty(512, 512, 3, 3, 3, dtype=torch.bfloat16, device="meta")
    clips = (weight.new_empty(1, 512, frames, 64, 96) for frames in (5, 2, 500))
    assert [explain(causal_conv3d, x, weight, target="A100").backend for x in clips] == ["torch", "triton", "triton"]
    wider = weight.new_empty(1, 608, 2, 16, 240), weight.new_empty(608, 608, 3, 3, 3)
    assert explain(causal_conv3d, *wider, target="A100").backend == "torch"


def test_other_gpus_leave_small_wide_frames_to_cudnn():
    weight = torch.empty(416, 416, 3, 3, 3, dtype=torch.bfloat16, device="meta")
    smaller, small, large = (weight.new_empty(2, 18, height, 24, 416).movedim(-1, 1) for height in (16, 32, 160))
    clips = small, large, small.contiguous(), smaller.contiguous()
    backends = [explain(causal_conv3d, x, weight, target="A100").backend for x in clips]
    assert backends == ["torch", "triton", "triton", "torch"]


def test_an_odd_width_is_copied_in_the_layout_that_wastes_less():
    wide, narrow = (explain_call((1, 128, 128, 9, *frame)).kernels for frame in ((125, 187), (1000, 7)))
    assert [[spec.store_mode for spec in specs] for specs in (wide, narrow)] == [
        [StoreMode.NCDHW_UNALIGNED],
        [StoreMode.SCALAR],
    ]
