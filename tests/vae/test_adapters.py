"""LoRA, offloading and layerwise casting cost at most the layers that they change."""

import functools

import pytest
import torch

from avkernels import StreamingDecoder, accelerate, restore
from avkernels.integrations.vae import layers, weight_hooks
from tests.assertions import assert_relative_error_within
from tests.vae.models import build_vae, decode, diffusers, encode, make_input

pytestmark = pytest.mark.filterwarnings("ignore:avkernels")
hooks = pytest.importorskip("accelerate")
TOLERANCE = 2e-5
FAMILIES = ["wan22", "hunyuan", "kl", "ltx2", "cogvideox", "mochi"]


def offload_groups(vae, device, offload_type="leaf_level", **options):
    diffusers.hooks.apply_group_offloading(
        vae, device, offload_type=offload_type, exclude_kwargs=["feat_cache", "feat_idx"], **options
    )


def offload_blocks(vae, device):
    for child in vae.children():
        offload_groups(child, device, "block_level", num_blocks_per_group=2)


def cast_layerwise(vae, device):
    vae.enable_layerwise_casting(torch.float8_e4m3fn, vae.dtype)


def offload_sequentially(vae, device):
    if weight_hooks.compute_source_digest(hooks.hooks.AlignDevicesHook) not in weight_hooks.TESTED_DIGESTS:
        pytest.skip(f"the hooks of accelerate {hooks.__version__} are untested, so they keep the original code")
    hooks.cpu_offload(vae, device)


WEIGHT_HOOKS = {
    "leaves": offload_groups,
    "blocks": offload_blocks,
    "sequential": offload_sequentially,
    "casting": cast_layerwise,
    "casting and leaves": lambda vae, device: (cast_layerwise(vae, device), offload_groups(vae, device)),
}


def add_lora(vae, *suffixes):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=list(suffixes), init_lora_weights=False), vae)
    return vae.eval()


@pytest.fixture
def count_fused_convs(monkeypatch):
    """Return a function that gives a call's result, and the number of distinct layers that ran as fused convs."""
    prepare_options = layers.Conv._prepare_options

    def run_and_count(action, vae, x):
        addresses = set()

        def record_conv(conv, x, residual):
            addresses.update([] if x.is_meta else [conv.weights[0].data_ptr()])
            return prepare_options(conv, x, residual)

        monkeypatch.setattr(layers.Conv, "_prepare_options", record_conv)
        return action(vae, x), len(addresses)

    return run_and_count


@pytest.mark.parametrize(
    ("family", "suffixes", "conv_count"),
    [
        ("kl", ["decoder.conv_in", "up_blocks.1.resnets.0.conv1", "conv_shortcut", "to_q", "to_out.0"], 2),
        ("hunyuan", ["decoder.conv_out.conv", "conv_shortcut.conv", "to_v"], 1),
        ("hunyuan15", ["decoder.mid_block.resnets.1.conv2.conv", "to_k"], 1),
        ("ltx2", ["decoder.mid_block.resnets.0.conv2.conv"], 1),
        ("cogvideox", ["decoder.mid_block.resnets.0.conv1.conv"], 1),
        ("mochi", ["proj", "decoder.proj_out"], 0),
        ("wan21", ["to_qkv", "up_blocks.1.upsamplers.0.resample.1"], 1),
    ],
)
def test_lora_costs_only_its_layers(family, suffixes, conv_count, count_fused_convs):
    vae, z = build_vae(family), make_input(family, decode, 2, 3)
    accelerate(vae)
    plain, all_convs = count_fused_convs(decode, vae, z)
    actual, fused_convs = count_fused_convs(decode, add_lora(vae, *suffixes), z)
    assert_relative_error_within(actual, decode(add_lora(build_vae(family), *suffixes), z), TOLERANCE)
    assert not torch.allclose(actual, plain, atol=1e-3)
    assert fused_convs == all_convs - conv_count


def test_a_hook_on_a_wan_conv_sees_the_original_arguments(count_fused_convs):
    def record_arguments(vae):
        calls = []
        with vae.decoder.mid_block.resnets[0].conv2.register_forward_pre_hook(lambda module, args: calls.append(args)):
            return calls, count_fused_convs(decode, vae, z)[1]

    vae, z = build_vae("wan21"), make_input("wan21", decode, 2, 3)
    expected, _ = record_arguments(vae)
    accelerate(vae)
    actual, fused_convs = record_arguments(vae)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert fused_convs == count_fused_convs(decode, vae, z)[1] - 1


@pytest.mark.parametrize("kind", WEIGHT_HOOKS)
@pytest.mark.parametrize("family", FAMILIES)
def test_weight_hooks_keep_every_conv_fused(family, kind, count_fused_convs):
    plain, vae = build_vae(family), build_vae(family)
    WEIGHT_HOOKS[kind](vae, torch.device("cpu"))
    accelerate(plain)
    for action in (decode, encode):
        x = make_input(family, action, 2, 3)
        restore(vae)
        expected = action(vae, x)
        storage = [(weight.device, weight.dtype) for weight in vae.parameters()]
        accelerate(vae)
        actual, fused_convs = count_fused_convs(action, vae, x)
        assert_relative_error_within(actual, expected, TOLERANCE)
        assert [(weight.device, weight.dtype) for weight in vae.parameters()] == storage
        assert fused_convs == count_fused_convs(action, plain, x)[1]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*WEIGHT_HOOKS, "stream", "prefetch", "blocks and lora"])
def test_offloaded_weights_reach_the_gpu(kind, default_backend, count_fused_convs):
    install_hooks = WEIGHT_HOOKS | {
        "stream": functools.partial(offload_groups, use_stream=True),
        "prefetch": functools.partial(
            offload_groups, offload_type="block_level", num_blocks_per_group=1, use_stream=True
        ),
        "blocks and lora": lambda vae, device: offload_blocks(add_lora(vae, "up_blocks.1.resnets.0.conv1"), device),
    }
    vae = build_vae("kl", torch.bfloat16, "cuda" if kind == "casting" else "cpu")
    z = make_input("kl", decode).to("cuda", torch.bfloat16)
    install_hooks[kind](vae, torch.device("cuda", 0))
    expected = decode(vae, z)
    accelerate(vae)
    for _ in range(2):
        actual, fused_convs = count_fused_convs(decode, vae, z)
        assert_relative_error_within(actual, expected, 4e-2, axes=())
        assert fused_convs >= (4 if kind in ("prefetch", "blocks and lora") else 15)


@torch.no_grad()
def test_a_stream_of_a_cast_model_is_fused(op_calls):
    vae, z = build_vae("wan21"), make_input("wan21", decode, 2, 3)
    cast_layerwise(vae, None)
    stream = StreamingDecoder(vae)
    assert_relative_error_within(torch.cat([stream(chunk) for chunk in z.split(1, 2)], 2), decode(vae, z), TOLERANCE)
    assert op_calls


def add_own_hook(layer, monkeypatch):
    class DoubleOutput(diffusers.hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    layer._diffusers_hook.register_hook(DoubleOutput(), "double")


def wrap_hooked_forward(layer, monkeypatch):
    forward = layer.forward
    layer.forward = functools.wraps(forward)(lambda x: 2 * forward(x))


def replace_inner_forward(layer, monkeypatch):
    reference = layer._diffusers_hook._fn_refs[0]
    reference.forward = lambda x, forward=reference.forward: 2 * forward(x)


def replace_post_forward(layer, monkeypatch):
    layer._diffusers_hook._fn_refs[0].post_forward = lambda module, output: 2 * output


def clear_tested_digests(layer, monkeypatch):
    monkeypatch.setattr(weight_hooks, "TESTED_DIGESTS", frozenset())


@pytest.mark.parametrize(
    "change", [add_own_hook, wrap_hooked_forward, replace_inner_forward, replace_post_forward, clear_tested_digests]
)
def test_any_other_hook_still_runs(change, monkeypatch):
    vae, z = build_vae("kl"), make_input("kl", decode)
    offload_groups(vae, torch.device("cpu"))
    change(vae.decoder.conv_in, monkeypatch)
    expected = decode(vae, z)
    assert "forward is replaced" in str(accelerate(vae))
    assert_relative_error_within(decode(vae, z), expected, TOLERANCE)


def test_a_fallback_layer_makes_the_hooks_of_blocks_run():
    vae = add_lora(build_vae("kl"), "up_blocks.1.resnets.0.conv1")
    offload_blocks(vae, torch.device("cpu"))
    assert "up_blocks.0.forward is replaced" in str(accelerate(vae))
