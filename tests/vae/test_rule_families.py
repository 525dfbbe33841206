"""DC-AE, HunyuanImage, Cosmos, Magvit, KVAE, Kandinsky 6 SR and VidTok, against their original code."""

import contextlib
import copy
import pickle
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode

from avkernels import accelerate, restore
from avkernels.integrations.hosts.diffusers import single_layers
from avkernels.integrations.vae import layers
from tests.assertions import assert_relative_error_within, assert_same_bits, compute_relative_error
from tests.vae.compiled_decoder import assert_decoder_compiles_to_one_graph
from tests.vae.rule_models import CASES, build_vae, decode, encode, make_pixels, reconstruct
from tests.vae.test_adapters import cast_layerwise, offload_groups, offload_sequentially

pytestmark = pytest.mark.filterwarnings("ignore:avkernels. little is gained")
each_family = pytest.mark.parametrize("family", CASES)
TOLERANCE = 3e-5


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def compare_coders(fused_methods):
    """Return a function that compares an encode and a decode before and after `accelerate`.

    It returns the number of coder calls that ran their original code, and the names of the fused methods.
    """

    def compare_results(vae, x, latent_frames=None):
        calls = []
        for coder in (vae.encoder, vae.decoder):
            coder.register_forward_pre_hook(lambda module, args: calls.append(module))
        moments = encode(vae, x)
        pixels = decode(vae, z := moments[:, :4, :latent_frames])
        call_count = len(calls)
        accelerate(vae)
        assert_relative_error_within(encode(vae, x), moments, TOLERANCE)
        assert_relative_error_within(decode(vae, z), pixels, TOLERANCE)
        names = [name for target, name in fused_methods]
        return call_count - names.count("forward"), set(names)

    return compare_results


@each_family
def test_whole_coders(family, compare_coders):
    vae = build_vae(family)
    assert compare_coders(vae, make_pixels(*CASES[family].shape))[0] == 0
    report = accelerate(vae)
    assert not report.left and "original code" not in str(report)


@pytest.mark.parametrize(
    ("family", "frames", "declined_count"),
    [("cosmos", 1, 0), ("cosmos", 5, 0), ("cosmos", 7, 1), ("magvit", 1, 0), ("vidtok", 4, 0)]
    + [(family, *case) for family in ("kvae-video", "kandinsky") for case in ((1, 0), (5, 0), (8, 1))],
)
def test_short_and_irregular_clips(family, frames, declined_count, compare_coders):
    assert compare_coders(build_vae(family), make_pixels(1, 3, frames, 16, 16))[0] == declined_count


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("dc-ae", {"encoder_layers_per_block": (0, 1), "decoder_layers_per_block": (0, 1)}),
        ("sana", {"encoder_layers_per_block": (0, 1), "decoder_layers_per_block": (0, 1)}),
        ("sana", {"encoder_out_shortcut": False, "decoder_in_shortcut": False, "decoder_conv_act_fn": "silu"}),
        ("sana", {"encoder_qkv_multiscales": ((), ()), "decoder_qkv_multiscales": ((), (3, 5))}),
        ("sana", {"decoder_norm_types": ("batch_norm", "rms_norm"), "decoder_act_fns": ("relu", "silu")}),
        ("hunyuan-image", {"block_out_channels": (32, 64, 64), "spatial_compression_ratio": 4}),
        ("cosmos", {"spatial_compression_ratio": 16, "temporal_compression_ratio": 8}),
        ("cosmos", {"patch_size": 2}),
        ("magvit", {"spatial_group_norm": False}),
        ("kvae-video", {"ch_mult": (1, 1, 2, 2)}),
    ],
    ids=str,
)
def test_other_configs(family, changes, compare_coders):
    shape = (*CASES[family].shape[:-2], 16, 32)
    assert compare_coders(build_vae(family, **changes), make_pixels(*shape))[0] == 0


def test_attention_on_fewer_tokens_than_a_head_has_channels(compare_coders):
    assert compare_coders(build_vae("sana"), make_pixels(1, 3, 2, 6))[0] == 0


@pytest.mark.parametrize("family", ["sana", "kvae", "magvit"])
def test_tiling_and_slicing(family, compare_coders):
    vae = build_vae(family)
    vae.enable_slicing()
    if family == "sana":
        vae.enable_tiling(8, 8, 6, 6)
    elif family == "magvit":
        vae.enable_tiling(16, 16, tile_sample_stride_height=12, tile_sample_stride_width=12)
    vae.use_tiling = True
    declined_count, names = compare_coders(
        vae, make_pixels(*CASES[family].shape[:-2], 16, 16 if family != "magvit" else 20)
    )
    assert declined_count == 0 and {"blend_v", "blend_h"} <= names


def test_tiled_hunyuan_image_decode(fused_methods):
    """The original's tiled encode raises for any image."""
    vae, z = build_vae("hunyuan-image"), make_pixels(1, 4, 8, 8)
    vae.enable_tiling()
    expected = decode(vae, z)
    accelerate(vae)
    assert_relative_error_within(decode(vae, z), expected, TOLERANCE)
    assert {name for _, name in fused_methods} == {"decode", "forward", "blend_v", "blend_h"}


def test_later_vidtok_chunks_read_the_caches_of_fused_code_and_of_its_replay(op_calls):
    vae, clips = build_vae("vidtok"), make_pixels(3, 1, 3, 20, 16, 16)
    vae.enable_tiling()
    results, has_op_calls = [encode(vae, x) for x in clips], []
    accelerate(vae)
    for x, expected in zip(clips, results, strict=True):
        op_calls.clear()
        assert_relative_error_within(encode(vae, x.clone()), expected, TOLERANCE)
        has_op_calls.append(bool(op_calls))
    assert has_op_calls == [True, True, False]


@pytest.mark.parametrize("family", ["magvit", "kandinsky"])
def test_an_old_cache_is_freed_before_the_last_layer_runs(family, monkeypatch):
    accelerate(vae := build_vae(family))
    z, is_alive = make_pixels(1, 4, 2, 2, 2), []
    caches = [vae.decoder.make_cache()] if family == "kandinsky" else []
    vae.decoder(z, *caches)
    reference = weakref.ref(caches[0]["conv_in"]["padding"] if caches else vae.decoder.conv_in.prev_features)
    conv = layers.causal_conv3d
    monkeypatch.setattr(
        layers, "causal_conv3d", lambda *a, **k: is_alive.append(reference() is not None) or conv(*a, **k)
    )
    vae.decoder(z, *caches)
    assert not is_alive[-1]


@pytest.mark.parametrize("name", ["encoder", "decoder"])
@pytest.mark.parametrize("family", ["magvit", "kvae-video", "kandinsky"])
def test_caches_may_pass_between_this_code_and_the_original(family, name):
    vae, step = build_vae(family), 8 if name == "encoder" else 2
    coder = getattr(vae, name)
    x = make_pixels(1, 3, 1 + 4 * step, 8, 8) if name == "encoder" else make_pixels(1, 4, 1 + 4 * step, 2, 2)

    def stream_chunks(*switches):
        outputs = []
        if family == "magvit":
            vae._clear_conv_cache()
            cache = ()
        else:
            cache = (coder.make_cache() if family == "kandinsky" else getattr(vae, f"_make_{name}_cache")(),)
        for switch, chunk in zip(switches, x.split([1 + step, step, step, step], 2), strict=True):
            switch(vae)
            outputs.append(coder(chunk, *cache))
        return torch.cat(outputs, 2)

    expected = stream_chunks(*[restore] * 4)
    assert_relative_error_within(stream_chunks(accelerate, restore, accelerate, accelerate), expected, TOLERANCE)
    assert_relative_error_within(stream_chunks(restore, accelerate, accelerate, restore), expected, TOLERANCE)


@pytest.mark.parametrize(
    ("family", "path"),
    [("sana", "up_blocks.1.0.attn.to_q"), ("hunyuan-image", "mid_block.attentions.0.to_k")]
    + [("cosmos", "mid_block.resnets.0.conv2.conv_t"), ("cosmos", "up_blocks.1.upsamplers.0"), ("magvit", "conv_in")],
)
def test_a_hook_costs_one_block(family, path, compare_coders):
    vae = build_vae(family)
    vae.decoder.get_submodule(path).register_forward_hook(lambda module, args, y: 0.5 * y)
    assert compare_coders(vae, make_pixels(*CASES[family].shape))[0] == 0


@pytest.mark.parametrize("add_hooks", [cast_layerwise, offload_groups, offload_sequentially])
@each_family
def test_casting_and_offloading(family, add_hooks, compare_coders):
    add_hooks(vae := build_vae(family), torch.device("cpu"))
    hooks_wavelets = family == "cosmos" and add_hooks is not cast_layerwise
    assert compare_coders(vae, make_pixels(1, *CASES[family].shape[1:]))[0] == (2 if hooks_wavelets else 0)


@each_family
def test_a_lower_dtype_keeps_that_of_the_result(family):
    vae, x = build_vae(family, **CASES[family].wide_config), make_pixels(1, *CASES[family].shape[1:])
    expected = decode(vae, z := encode(vae, x)[:, :4])
    accelerate(vae, dtype=torch.bfloat16)
    actual = decode(vae, z)
    assert actual.dtype == torch.float32 and 1e-4 < compute_relative_error(actual, expected) < 5e-2


@each_family
def test_repeated_calls_and_copies_give_the_same_bits(family):
    vae, x = build_vae(family), make_pixels(1, *CASES[family].shape[1:])
    accelerate(vae)
    expected = reconstruct(vae, x)
    for model in (vae, vae, pickle.loads(pickle.dumps(vae)), copy.deepcopy(vae)):
        assert_same_bits(reconstruct(model, x), expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, lambda: torch.autocast("cpu")], ids=["gradients", "autocast"])
def test_declined_calls_keep_single_layers(mode, monkeypatch, fused_methods):
    monkeypatch.setattr(single_layers, "MIN_CONV_PRODUCTS", 0)
    accelerate(vae := build_vae("hunyuan-image"))
    with mode():
        reconstruct(vae, make_pixels(1, 3, 4, 4))
    assert {name for _, name in fused_methods} == {"encode", "decode", "_conv_forward"}


@each_family
def test_torch_compile_makes_one_graph(family):
    vae = build_vae(family)
    z = encode(vae, make_pixels(1, *CASES[family].shape[1:]))[:, :4]
    z = z[:, :, :1] if z.dim() == 5 else z
    assert_decoder_compiles_to_one_graph(vae, lambda: decode(vae, z), TOLERANCE)


class Tf32ConvMode(TorchFunctionMode):
    """Round each conv's input to TF32, which cuDNN does not use on layers this small. The weights are exact in it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.conv1d, torch.conv2d, torch.conv3d):
            args = ((args[0].view(torch.int32) + 0x1000) & -0x2000).view(torch.float32), *args[1:]
        return function(*args, **kwargs or {})


def check_accuracy(vae, x, dtype):
    exact_moments = encode(vae, x.double())
    z = exact_moments[:, :4].to(dtype)
    exact_pixels = decode(vae, z.double())
    torch.nn.Module.to(vae, dtype)

    def measure_errors():
        moments, pixels = encode(vae, x.to(dtype)), decode(vae, z)
        return compute_relative_error(moments, exact_moments), compute_relative_error(pixels, exact_pixels)

    with Tf32ConvMode() if dtype == torch.float32 else contextlib.nullcontext():
        limits = [1.1 * error for error in measure_errors()]
    accelerate(vae)
    errors = measure_errors()
    assert all(error <= limit for error, limit in zip(errors, limits, strict=True)), (errors, limits)


@pytest.mark.parametrize("family", [name for name in CASES if name != "cosmos"])  # whose pooling needs a GPU
def test_bfloat16_is_as_accurate_as_stock(family):
    check_accuracy(
        build_vae(family, torch.float64, **CASES[family].wide_config), make_pixels(*CASES[family].shape), torch.bfloat16
    )


@pytest.mark.gpu
@pytest.mark.usefixtures("allow_tf32")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@each_family
def test_kernels_are_accurate_and_repeat_their_bits(family, dtype, device):
    *axes, height, width = CASES[family].shape
    vae = build_vae(family, torch.float64, device, **CASES[family].wide_config)
    check_accuracy(vae, x := make_pixels(*axes, 3 * height, 3 * width).to(device), dtype)
    first, *repeats = [reconstruct(vae, x.to(dtype)) for _ in range(4)]  # the last ones may be replays
    assert all(torch.equal(y, first) for y in repeats)
