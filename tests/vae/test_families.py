"""Each accelerated VAE against the class it came from."""

import copy
import math
import weakref
from unittest import mock

import pytest
import torch

from avkernels import accelerate, restore
from avkernels.integrations.vae import chunks, layers, steps, wan_resampling
from tests.assertions import (
    assert_relative_error_within,
    assert_same_bits,
    call_with_poisoned_memory,
    compute_relative_error,
    measure_peak_bytes,
)
from tests.vae.models import CONFIGS, FUSED, build_vae, decode, encode, make_input, make_latents, make_video

pytestmark = pytest.mark.filterwarnings("ignore:avkernels. little is gained")
every_family = pytest.mark.parametrize("family", CONFIGS)
TOLERANCE = 2e-5


def check_against_stock(vae, action, x, op_calls):
    expected = torch.cat([action(vae, clip) for clip in x.split(1)])  # stock HunyuanVideo 1.5 fails on a batch
    accelerate(vae)
    actual = call_with_poisoned_memory(action, vae, x)
    assert op_calls
    assert_relative_error_within(actual, expected, TOLERANCE)
    return actual


@every_family
@pytest.mark.parametrize(("frames", "batch"), [(1, 1), (2, 2), (6, 1)])
def test_decode(family, frames, batch, op_calls):
    video = check_against_stock(build_vae(family), decode, make_latents(frames, batch=batch), op_calls)
    assert video.is_contiguous() or family == "mochi"  # whose decode drops the first frames by a view


@every_family
@pytest.mark.parametrize(("frames", "batch"), [(1, 1), (9, 2), (25, 1)])
def test_encode(family, frames, batch, op_calls):
    check_against_stock(build_vae(family), encode, make_video(family, frames, batch=batch), op_calls)


@pytest.mark.parametrize("family", ["wan21", "hunyuan"])
def test_encode_of_sizes_that_do_not_divide(family, op_calls):
    check_against_stock(build_vae(family), encode, make_video(family, 8, 3, 4)[..., :21, :27], op_calls)


@pytest.mark.parametrize("family", FUSED)
@pytest.mark.parametrize("action", [decode, encode])
def test_tiling_and_slicing(family, action, op_calls):
    vae, ratio = build_vae(family), CONFIGS[family][2]
    if family == "hunyuan15":
        vae.enable_tiling(4 * ratio, 4 * ratio, 4, 4, 0.5)
    else:
        vae.enable_tiling(3 * ratio, 4 * ratio, tile_sample_stride_height=2 * ratio, tile_sample_stride_width=3 * ratio)
    vae.enable_slicing()
    x = make_latents(2, 5, 5, batch=2) if action is decode else make_video(family, 5, 7, 5, batch=2)
    check_against_stock(vae, action, x, op_calls)


@pytest.mark.parametrize("family", ["wan21", "wan22"])
def test_upsamplers_as_matrix_products(family, op_calls, monkeypatch):
    monkeypatch.setattr(wan_resampling, "MIN_WIDE_CHANNELS", 0)
    monkeypatch.setattr(wan_resampling, "upsampling_conv", spy := mock.Mock(wraps=wan_resampling.upsampling_conv))
    check_against_stock(build_vae(family).double(), decode, make_latents(6, batch=2).double(), op_calls)
    assert spy.called


@pytest.mark.parametrize("family", ["wan21", "wan22", "hunyuan", "hunyuan15"])
@pytest.mark.parametrize("action", [decode, encode])
def test_the_smaller_pieces_that_large_clips_go_in(family, action, op_calls, monkeypatch):
    monkeypatch.setattr(chunks, "LARGE_FRAME_BYTES", 0)
    monkeypatch.setattr(chunks, "LARGE_OUTER_FRAME_BYTES", 0)
    check_against_stock(
        build_vae(family), action, make_latents(5, batch=2) if action is decode else make_video(family, 17), op_calls
    )


@pytest.mark.parametrize("action", [decode, encode])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("wan21", {"dim_mult": [1, 2, 3], "temperal_downsample": [True, False], "num_res_blocks": 2}),
        ("wan22", {"dim_mult": [1, 4, 2, 2], "temperal_downsample": [True, False, True]}),
        ("hunyuan", {"mid_block_add_attention": False, "spatial_compression_ratio": 8, "layers_per_block": 2}),
        ("hunyuan15", {"downsample_match_channel": False, "upsample_match_channel": False}),
    ],
)
def test_other_configs(family, changes, action, op_calls):
    check_against_stock(
        build_vae(family, **changes), action, make_latents() if action is decode else make_video(family), op_calls
    )


@pytest.mark.parametrize("family", FUSED)
def test_every_norm_behind_a_conv_is_handed_to_it(family, op_calls):
    vae = build_vae(family)
    accelerate(vae)
    decode(vae, make_latents(1))
    # Left over: the norm after attention, and in HunyuanVideo 1.5 those after its three rearrangements.
    assert op_calls.count("norm_silu") == (4 if family == "hunyuan15" else 1)


@pytest.fixture
def every_layer_is_wide(monkeypatch):
    monkeypatch.setattr(layers, "_MIN_HARMONIC_MEAN_CHANNELS", 0)
    monkeypatch.setattr(layers, "_MIN_PRODUCTS_PER_TAP", 0)


@pytest.mark.parametrize("family", ["wan21", "wan22", "hunyuan15"])
@pytest.mark.parametrize("action", [decode, encode])
@pytest.mark.parametrize("min_products", [0, 2e4], ids=["all", "some"])
@pytest.mark.usefixtures("every_layer_is_wide")
def test_wide_layers_apply_their_own_norm(family, action, min_products, op_calls, monkeypatch):
    monkeypatch.setattr(layers, "can_tile_channels", lambda in_channels, out_channels: in_channels == out_channels)
    monkeypatch.setattr(layers, "_MIN_PRODUCTS_PER_TAP", min_products)
    vae = build_vae(family, torch.bfloat16)
    x = (make_latents(6) if action is decode else make_video(family, 21)).bfloat16()
    accelerate(vae)
    actual = action(vae, x)
    assert "norm_conv3d_norm" in op_calls
    monkeypatch.setattr(layers, "_MIN_PRODUCTS_PER_TAP", math.inf)
    assert_same_bits(actual, action(vae, x))


@pytest.mark.parametrize("family", ["kl", "hunyuan"])
@pytest.mark.parametrize("action", [decode, encode])
@pytest.mark.parametrize("min_voxels", [0, 40], ids=["all", "some"])
def test_group_norm_coefficients_pass_from_producer_to_consumer(family, action, min_voxels, op_calls, monkeypatch):
    def should_fuse_input_norm(self, norm, frames, voxels_per_frame):
        return norm is not None and voxels_per_frame >= min_voxels

    monkeypatch.setattr(steps, "has_hopper_kernels", lambda _: True)
    monkeypatch.setattr(layers.Conv, "should_fuse_input_norm", should_fuse_input_norm)
    check_against_stock(build_vae(family), action, make_input(family, action), op_calls)
    assert "norm_conv3d_norm" in op_calls


def test_a_compiled_decoder_keeps_the_frames_from_before_its_norms(every_layer_is_wide):
    vae, z = build_vae("wan21", torch.bfloat16, dim_mult=[1], temperal_downsample=[]), make_latents(3).bfloat16()
    accelerate(vae)
    expected, targets = decode(vae, z), []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    vae.decoder = torch.compile(vae.decoder, backend=backend)
    assert_same_bits(decode(vae, z), expected)
    assert any("norm_conv3d_norm" in target for target in targets)


@torch.no_grad()
def test_a_cache_that_the_caller_holds_keeps_activated_frames(op_calls, every_layer_is_wide):
    vae, cache = build_vae("wan21", torch.bfloat16), [None] * 64
    accelerate(vae)
    for z in make_latents(3).bfloat16().split(1, 2):
        vae.decoder(z, feat_cache=cache, feat_idx=[0])
    assert op_calls and "norm_conv3d_norm" not in op_calls


@every_family
def test_clips_do_not_affect_each_other_and_restore_undoes_everything(family, op_calls):
    vae, a, b = build_vae(family), make_latents(), make_latents(2, 3, 2, seed=1)
    stock, keys = decode(vae, a), list(vae.state_dict())
    accelerate(vae)
    first = decode(vae, a)
    decode(vae, b)
    assert_same_bits(decode(vae, a), first)
    assert list(vae.state_dict()) == keys
    restore(vae)
    op_calls.clear()
    assert_same_bits(decode(vae, a), stock)
    assert not op_calls


@pytest.mark.parametrize("family", ["wan21", "wan22"])
@torch.no_grad()
def test_a_stream_may_pass_between_this_code_and_the_original(family):
    stock, z = build_vae(family), make_latents(5)
    fast = copy.deepcopy(stock)
    accelerate(fast)

    def stream(*vaes):
        cache, buffer = [None] * 64, torch.empty_like(z[:, :, :1])
        return torch.cat(
            [
                vae.decoder(buffer.copy_(z[:, :, t : t + 1]), feat_cache=cache, feat_idx=[0], first_chunk=t == 0)
                for t, vae in enumerate(vaes)
            ],
            2,
        )

    expected = stream(*[stock] * 5)
    assert_relative_error_within(stream(fast, stock, fast, fast, stock), expected, TOLERANCE)
    assert_relative_error_within(stream(stock, fast, fast, stock, fast), expected, TOLERANCE)


@pytest.mark.parametrize("family", ["wan21", "wan22", "hunyuan", "hunyuan15", "cogvideox", "ltx", "ltx2", "mochi"])
@pytest.mark.parametrize("action", [decode, encode])
def test_bfloat16_is_as_accurate_as_stock(family, action, device):
    if device.type == "cuda" and family not in ("wan21", "hunyuan"):
        pytest.skip("on a GPU each width compiles its own kernels; perf/vae.py reports the full-size models' errors")
    x = (make_latents(3, 4, 5) if action is decode else make_video(family, 9, 4, 5)).to(device)
    exact = action(build_vae(family, torch.float64, device), x.double())
    vae = build_vae(family, torch.bfloat16, device)
    stock_error = compute_relative_error(action(vae, x.bfloat16()), exact)
    accelerate(vae)
    assert compute_relative_error(action(vae, x.bfloat16()), exact) <= 1.1 * stock_error


@pytest.mark.gpu
def test_memory_grows_only_by_the_output(device):
    vae = build_vae("wan21", torch.bfloat16, device)
    accelerate(vae)
    short, long = (make_latents(frames, 32, 32).to(device, torch.bfloat16) for frames in (13, 45))
    decode(vae, short)
    growth = measure_peak_bytes(lambda: decode(vae, long)) - measure_peak_bytes(lambda: decode(vae, short))
    assert growth <= 1.1 * 3 * (45 - 13) * 4 * 256 * 256 * 2


@pytest.mark.hopper
def test_a_small_decode_takes_no_more_memory_than_stock(device):
    vae = build_vae("wan21", torch.bfloat16, device, base_dim=96, num_res_blocks=2)
    z = make_latents(5, 32, 32).to(device, torch.bfloat16)
    stock_bytes = measure_peak_bytes(lambda: decode(vae, z))
    accelerate(vae)
    assert measure_peak_bytes(lambda: decode(vae, z)) <= stock_bytes


def test_a_skip_input_is_freed_before_the_next_chunk_runs():
    references = []

    def copy_frames(x):
        assert all(reference() is None for reference in references)
        references.append(weakref.ref(y := x.clone()))
        return y

    first = chunks.Stage([steps.Step(copy_frames), steps.Step(torch.neg, save_count=1)], 1)
    second = chunks.Stage([steps.Step(torch.neg, skip=steps.return_input)], 1)
    assert len(chunks.run_decoder_stages([first, second], torch.ones(1, 2, 12, 2, 2))) == len(references) == 3


@pytest.mark.parametrize("family", ["wan21", "hunyuan"])
def test_inflated_filters_keep_each_frame_of_a_fading_clip_accurate(family, device):
    """Time taps 0 and 1 are zero, so Winograd would cancel the terms of bright frames in the dark ones."""

    def build_inflated(dtype):
        vae = build_vae(family, dtype, device)
        for weight in vae.parameters():
            if weight.shape[2:] == (3, 3, 3):
                weight.data[:, :, :2] = 0
        return vae

    gains = torch.tensor([1, 1, 2**-7, 0]).view(4, 1, 1)
    z, vae = (make_latents(4, 4, 5) * gains).to(device), build_inflated(torch.bfloat16)
    expected, stock = decode(build_inflated(torch.float64), z.double()), decode(vae, z.bfloat16())
    accelerate(vae)
    for frame, stock_frame, reference in zip(
        *(y.unbind(2) for y in (decode(vae, z.bfloat16()), stock, expected)), strict=True
    ):
        assert compute_relative_error(frame, reference) <= 1.5 * compute_relative_error(stock_frame, reference)


@pytest.mark.parametrize("family", ["wan21", "hunyuan"])
def test_only_convs_behind_a_norm_declare_a_normalized_input(family, monkeypatch):
    flags, vae = [], build_vae(family)
    for name in ("causal_conv3d", "causal_conv3d_norm"):
        op = getattr(layers, name)
        monkeypatch.setattr(
            layers, name, lambda *args, op=op, **kwargs: flags.append(kwargs["normalized_input"]) or op(*args, **kwargs)
        )
    accelerate(vae)
    decode(vae, make_latents(1))
    assert flags.count(False) == 4 and flags[-1] and not flags[0]  # conv_in and the three upsamplers have no norm
