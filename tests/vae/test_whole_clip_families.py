"""What AutoencoderKL, Qwen-Image 2.1, LTX, CogVideoX and Mochi have beyond the tests of every video family."""

import copy

import pytest
import torch

from avkernels import StreamingDecoder, accelerate, restore
from avkernels.integrations.hosts.diffusers import mochi
from perf.vae import randomize_norms
from tests.assertions import assert_relative_error_within, compute_relative_error, measure_peak_bytes
from tests.vae.compiled_decoder import assert_decoder_compiles_to_one_graph
from tests.vae.models import (
    GPU_CASES,
    IMAGE_CONFIGS,
    build_vae,
    decode,
    diffusers,
    encode,
    make_input,
    make_latents,
    make_video,
)

pytestmark = pytest.mark.filterwarnings("ignore:avkernels. little is gained")
each_action = pytest.mark.parametrize("action", [decode, encode])
TOLERANCE = 2e-5


@pytest.fixture
def check_call(op_calls, fused_methods):
    """Return a function that compares `run(model)` before and after `accelerate`, which must leave no block."""

    @torch.no_grad()
    def compare_results(model, run):
        torch.manual_seed(1)
        expected = run(model)
        report = accelerate(model)
        assert not report.left and "original code" not in str(report)
        torch.manual_seed(1)
        actual = run(model)
        assert op_calls
        assert actual.is_contiguous() or not expected.is_contiguous()
        assert_relative_error_within(actual, expected, TOLERANCE)
        return {name for _, name in fused_methods}

    return compare_results


@each_action
@pytest.mark.parametrize("family", IMAGE_CONFIGS)
def test_images(family, action, check_call):
    check_call(build_vae(family), lambda vae: action(vae, make_input(family, action, batch=2)))


def build_minimax_encoder(width=8):
    torch.manual_seed(0)
    module = diffusers.models.autoencoders.autoencoder_kl_minimax_h3
    encoder = module.MiniMaxH3VideoEncoder3d(3, 8, (width, 2 * width, 2 * width), 1, (2, 2, 1), (1, 2, 1), 4).eval()
    randomize_norms(encoder)
    return encoder.bfloat16().float()


@pytest.mark.parametrize("shape", [(1, 3, 1, 8, 12), (2, 3, 4, 11, 14), (1, 3, 5, 10, 9)], ids=str)
def test_minimax_encoder(shape, check_call):
    check_call(build_minimax_encoder(), lambda encoder: encoder(torch.randn(shape)))


def test_a_refiner_runs_its_original_code_on_several_frames(op_calls):
    vae, z = build_vae("refiner"), make_latents(2)
    expected = decode(vae, z)
    accelerate(vae)
    assert torch.equal(decode(vae, z), expected) and not op_calls


def test_image_of_odd_size_without_attention(check_call):
    vae = build_vae("kl", mid_block_add_attention=False)
    check_call(vae, lambda vae: encode(vae, make_input("kl", encode)[..., :9, :11]))


@each_action
@pytest.mark.parametrize("family", ["kl", "flux2", "qwen21", "ltx", "ltx2", "cogvideox", "mochi"])
def test_tiling_and_slicing(family, action, check_call):
    vae, x = build_vae(family), make_input(family, action, 6, 6, batch=2)
    if family in ("kl", "flux2"):
        vae.enable_tiling()
    elif family == "cogvideox":
        vae.enable_tiling(32, 32, 0.25, 0.25)
    else:
        ratio = 16 if "ltx" in family else 4
        vae.spatial_compression_ratio = ratio  # which LTX-2 does not derive rightly from this config
        vae.enable_tiling(4 * ratio, 4 * ratio, tile_sample_stride_height=2 * ratio, tile_sample_stride_width=2 * ratio)
    vae.enable_slicing()
    names = check_call(vae, lambda vae: action(vae, x))
    assert (f"tiled_{action.__name__}" if family == "qwen21" else "blend_v") in names


def test_tiled_refiner_decode(check_call):
    vae = build_vae("refiner")
    vae.enable_tiling(32, 32)
    assert "blend_v" in check_call(vae, lambda vae: decode(vae, make_latents(1, 6, 6)))


def test_ltx_tiling_in_time(check_call):
    vae = build_vae("ltx2")
    vae.use_framewise_decoding, vae.temporal_compression_ratio = True, 8
    assert "blend_t" in check_call(vae, lambda vae: decode(vae, make_latents(4)))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(("family", "changes"), [("ltx", {}), ("ltx2", {"decoder_causal": False})])
def test_ltx_with_a_timestep_and_noise(family, changes, batch, check_call):
    if family == "ltx2":
        changes = changes | {"decoder_inject_noise": (True, False, True, False)}
    else:
        changes = changes | {"decoder_inject_noise": (True, False, True, False, True)}
    vae = build_vae(family, timestep_conditioning=True, **changes)
    for name, parameter in vae.named_parameters():
        if "per_channel_scale" in name:
            parameter.data.normal_()
    check_call(vae, lambda vae: vae.decode(make_latents(2, batch=batch), torch.tensor([0.05, 0.02][:batch])).sample)


@each_action
@pytest.mark.parametrize("is_causal", [False, True])
def test_first_ltx_release_with_shortcut_norms_and_strided_convs(action, is_causal, check_call):
    widths = dict.fromkeys(("block_out_channels", "decoder_block_out_channels"), (8, 16, 24, 24))
    vae = build_vae("ltx", encoder_causal=is_causal, decoder_causal=is_causal, **widths)
    check_call(vae, lambda vae: action(vae, make_input("ltx", action, 2, 3)))


@pytest.mark.parametrize(
    "options",
    [{}, {"temporal_upsample": True}, {"spatial_upsample": False, "temporal_upsample": True}],
    ids=["space", "both", "time"],
)
@pytest.mark.parametrize("class_name", ["LTXLatentUpsamplerModel", "LTX2LatentUpsamplerModel"])
def test_latent_upsamplers(class_name, options, check_call):
    check_call(getattr(diffusers, class_name)(4, 32, 2, **options).eval(), lambda model: model(make_latents(batch=2)))


@torch.no_grad()
def test_a_rational_latent_upsampler_calls_its_blur(op_calls):
    model = diffusers.LTX2LatentUpsamplerModel(4, 32, 1, rational_spatial_scale=1.5).eval()
    expected = model(make_latents())
    accelerate(model)
    assert_relative_error_within(model(make_latents()), expected, TOLERANCE)
    assert op_calls


@torch.no_grad()
@pytest.mark.parametrize("name", ["decoder", "encoder"])
def test_a_cogvideox_cache_may_pass_between_this_code_and_the_original(name):
    stock = getattr(build_vae("cogvideox"), name)
    accelerate(fast := copy.deepcopy(stock))
    x = make_latents(7) if name == "decoder" else make_video("cogvideox", 7)

    def stream_chunks(*coders):
        outputs, cache = [], None
        for coder, chunk in zip(coders, x.split([1, 1, 3, 2], 2), strict=True):
            y, cache = coder(chunk, conv_cache=cache)
            outputs.append(y)
        return torch.cat(outputs, 2)

    expected = stream_chunks(*[stock] * 4)
    assert_relative_error_within(stream_chunks(fast, stock, fast, fast), expected, TOLERANCE)
    assert_relative_error_within(stream_chunks(stock, fast, fast, stock), expected, TOLERANCE)


def test_mochi_computes_its_fourier_features_before_rounding_the_input():
    vae, x = build_vae("mochi"), torch.rand(1, 3, 7, 8, 8, generator=torch.Generator().manual_seed(0))
    expected = encode(vae, x)
    accelerate(vae, dtype=torch.bfloat16)
    assert compute_relative_error(encode(vae, x), expected) < 3e-2


@pytest.mark.parametrize("shape", [(1, 3, 1, 8, 8), (2, 3, 4, 11, 9), (1, 3, 37, 12, 16)], ids=str)
def test_mochi_encodes_any_size_without_calling_its_attention(shape, check_call):
    vae = build_vae("mochi")
    check_call(vae, lambda vae: encode(vae, torch.randn(shape)))
    with torch.profiler.profile() as profile:
        encode(vae, torch.randn(shape))
    assert "aten::scaled_dot_product_attention" not in {event.name for event in profile.events()}


@torch.no_grad()
@pytest.mark.parametrize("frames", [7, 8, 13])
def test_mochi_splits_a_large_clip_as_its_strided_conv_does(frames, monkeypatch):
    """The clip reports 2**20 times its channel count, from which the original derives its size."""

    class LargeClip(torch.Tensor):
        shape = property(lambda self: (self.size(0), self.size(1) * 2**20, *self.size()[2:]))

    conv, x = build_vae("mochi").encoder.down_blocks[1].conv_in.conv, torch.randn(1, 32, frames, 2, 4)
    expected = conv(x[:, :, [0, 0, *range(frames)]].as_subclass(LargeClip)).as_subclass(torch.Tensor)
    monkeypatch.setattr(mochi, "_MAX_ELEMENTS_PER_CONV", 2**10)
    assert_relative_error_within(mochi._downsample_clip((conv.weight, conv.bias), x), expected, TOLERANCE)


def test_qwen_image_21_takes_only_one_frame():
    accelerate(vae := build_vae("qwen21"))
    with pytest.raises(RuntimeError, match="input to conv2d"):
        decode(vae, make_latents(2))
    with pytest.raises(ValueError, match="cannot be streamed"):
        StreamingDecoder(vae)


@each_action
@pytest.mark.parametrize("family", IMAGE_CONFIGS)
def test_bfloat16_images_are_as_accurate_as_stock(family, action):
    x = make_input(family, action, 8, 9)
    exact, vae = action(build_vae(family, torch.float64), x.double()), build_vae(family, torch.bfloat16)
    stock_error = compute_relative_error(action(vae, x.bfloat16()), exact)
    accelerate(vae)
    assert compute_relative_error(action(vae, x.bfloat16()), exact) <= 1.1 * stock_error


@pytest.mark.parametrize("family", ["kl", "ltx2", "cogvideox", "mochi"])
def test_torch_compile_makes_one_graph(family):
    vae, z = build_vae(family), make_input(family, decode, 2, 3)
    assert_decoder_compiles_to_one_graph(vae, lambda: decode(vae, z), TOLERANCE)


@torch.no_grad()
@pytest.mark.parametrize("name", ["mochi", "ltx2", "upsampler"])
def test_torch_compile_makes_one_graph_of_an_encoder_or_upsampler(name):
    if name == "upsampler":
        model, x = diffusers.LTX2LatentUpsamplerModel(4, 32, 1).eval(), make_latents()
    else:
        model, x = build_vae(name).encoder, make_input(name, encode, 2, 3)
    expected, graphs = model(x)[0], []
    accelerate(model)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph.code) or graph)
    assert_relative_error_within(model(x)[0], expected, TOLERANCE)
    assert len(graphs) == 1 and "avkernels" in graphs[0]


def check_half_precision(model, run, x, dtype):
    exact = run(torch.nn.Module.to(model, torch.float64), x.double())
    stock_error = compute_relative_error(run(torch.nn.Module.to(model, dtype), x.to(dtype)), exact)
    accelerate(model)
    assert compute_relative_error(run(model, x.to(dtype)), exact) <= 1.1 * stock_error
    restore(model)
    return exact


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype"), [*((family, torch.bfloat16) for family in GPU_CASES), ("kl", torch.float16)], ids=str
)
def test_kernels_are_as_accurate_as_stock(family, dtype, device):
    config, shape = GPU_CASES[family]
    vae = build_vae(family, dtype, device, **config)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    moments = check_half_precision(vae, encode, x, dtype)
    check_half_precision(
        vae, decode, moments[:, : vae.config.get("z_dim") or vae.config.latent_channels].to(dtype), dtype
    )


@pytest.mark.gpu
@torch.no_grad()
def test_a_minimax_encoder_on_the_kernels_is_as_accurate_as_stock(device):
    x = torch.randn(2, 3, 5, 26, 30).to(device, torch.bfloat16)
    check_half_precision(build_minimax_encoder(32).to(device), lambda model, x: model(x), x, torch.bfloat16)


@pytest.mark.hopper
@torch.no_grad()
@pytest.mark.parametrize("size", [(4, 13, 15), (19, 16, 24)], ids=str)
def test_a_latent_upsampler_needs_no_more_memory_than_stock(size, device):
    model = torch.nn.Module.to(diffusers.LTX2LatentUpsamplerModel(128, 1024, 1).eval(), device, torch.bfloat16)
    x = torch.randn(1, 128, *size).to(device, torch.bfloat16)
    expected, stock_bytes = model(x), measure_peak_bytes(lambda: model(x))
    accelerate(model)
    assert compute_relative_error(model(x), expected) < 2e-2
    assert measure_peak_bytes(lambda: model(x)) <= stock_bytes


@pytest.mark.gpu
@torch.no_grad()
def test_a_latent_upsampler_on_the_kernels_is_as_accurate_as_stock(device):
    torch.manual_seed(0)
    model = torch.nn.Module.to(diffusers.LTX2LatentUpsamplerModel(32, 128, 1).eval(), device, torch.bfloat16)
    x = torch.randn(2, 32, 3, 7, 9).to(device, torch.bfloat16)
    check_half_precision(model, lambda model, x: model(x), x, torch.bfloat16)
