"""From its third call with equal metadata, a coder replays its launches. The mutation tests cover changed modules."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
import torch
from torch import nn

from avkernels import StreamingDecoder, StreamingEncoder, accelerate, restore, use_backend
from avkernels.dispatch.norm import select_threads_per_group
from avkernels.ops.operator import clear_launcher_cache, override_config
from avkernels.ops.tracing import TracedRecording
from tests.vae import models, rule_models
from tests.vae.models import decode, encode
from tests.vae.mutation_subjects import SUBJECTS

pytestmark = pytest.mark.filterwarnings("ignore:avkernels")


@pytest.fixture
def replays(monkeypatch):
    """The recording of each replay that gave a result."""
    recordings, replay_calls = [], TracedRecording.replay_calls

    def replay_and_log(recording, inputs):
        if (result := replay_calls(recording, inputs)) is not None:
            recordings.append(recording)
        return result

    monkeypatch.setattr(TracedRecording, "replay_calls", replay_and_log)
    return recordings


def build_recorded_vae(family, action, x, **changes):
    vae = models.build_vae(family, x.dtype, x.device, **changes)
    accelerate(vae)
    for _ in range(2):
        action(vae, x)
    return vae


def assert_replay_is_exact(vae, action, x, replays):
    for weight in vae.parameters():
        weight.data.mul_(0.75)
    replays.clear()
    replayed = action(vae, x.cos())
    assert replays
    clear_launcher_cache()
    torch.testing.assert_close(replayed, action(vae, x.cos()), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("action", [decode, encode])
@pytest.mark.parametrize("family", models.CONFIGS | models.IMAGE_CONFIGS)
def test_a_replay_reads_the_present_input_and_weights(family, action, replays):
    x = models.make_input(family, action, 2, 3).contiguous()
    assert_replay_is_exact(build_recorded_vae(family, action, x), action, x, replays)


@torch.no_grad()
@pytest.mark.parametrize("family", ["dc-ae", "hunyuan-image", "cosmos", "kvae", "vidtok"])
def test_both_coders_of_a_rule_family_are_replayed(family, device, replays):
    def run_coders(vae, x):
        return rule_models.decode(vae, rule_models.encode(vae, x)[:, :4])

    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    accelerate(vae := rule_models.build_vae(family, dtype).to(device))
    x = rule_models.make_pixels(*rule_models.CASES[family].shape).to(device, dtype)
    for _ in range(2):
        run_coders(vae, x)
    assert_replay_is_exact(vae, run_coders, x, replays)
    assert len(set(replays)) == 2


def test_an_image_encoder_is_replayed_whatever_its_time_factor(replays):
    x, changes = torch.randn(1, 3, 1, 16, 16), {"dim_mult": [1] * 4, "temperal_downsample": [True] * 3}
    vae = build_recorded_vae("qwen21", encode, x, **changes)
    assert_replay_is_exact(vae, encode, x, replays)
    replayed = encode(vae, x)
    restore(vae)
    torch.testing.assert_close(replayed, encode(vae, x))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("family", ["kl", "taesd", "cogvideox", "mochi"])
def test_a_gpu_replay_is_exact_in_a_new_thread_and_in_a_graph(family, dtype, replays, default_backend, allow_tf32):
    changes, shape = models.GPU_CASES[family]
    x = torch.rand(shape, device="cuda", dtype=dtype)
    vae = build_recorded_vae(family, encode, x, **changes)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = encode(vae, x)
    x.neg_()
    graph.replay()
    with ThreadPoolExecutor(1) as pool:
        replays.clear()
        assert torch.equal(pool.submit(copy_context().run, encode, vae, x).result(), captured) and replays
    assert_replay_is_exact(vae, encode, x, replays)


@pytest.mark.parametrize("action", [decode, encode])
def test_equal_tiles_of_one_call_are_replayed(action, replays):
    vae, x = models.build_vae("wan21"), models.make_input("wan21", action, 3, 11)
    vae.enable_tiling(24, 24, 16, 16)
    expected = action(vae, x)
    accelerate(vae)
    torch.testing.assert_close(action(vae, x), expected, rtol=1e-4, atol=1e-4)
    assert len(replays) == 6  # in each of two rows, five tiles of equal size


@torch.no_grad()
@pytest.mark.parametrize("family", ["wan21", "wan22"])
def test_a_stream_replays_its_steady_state(family, replays):
    vae, z, x = models.build_vae(family), models.make_latents(9), models.make_video(family, 33)
    decoder, encoder = StreamingDecoder(vae), StreamingEncoder(vae, return_moments=True)
    for stream, chunks, expected in (
        (decoder, z.split(1, 2), decode(vae, z)),
        (encoder, x.split([1] + [4] * 8, 2), encode(vae, x)),
    ):
        replays.clear()
        actual = torch.cat([stream(chunk.contiguous()) for chunk in chunks], 2)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        assert len(replays) >= 4


def test_a_model_is_replayed_until_its_config_changes(replays):
    model, x = SUBJECTS["ltx-upsampler"].build(), SUBJECTS["ltx-upsampler"].make_input()
    accelerate(model)
    with torch.no_grad():
        assert all(torch.equal(model(x), model(x)) for _ in range(2)) and len(replays) == 2
        model.config.dims = 2
        model(x)
    assert len(replays) == 2


@torch.no_grad()
def test_a_called_submodule_is_replayed_only_while_its_code_is_the_librarys(replays, monkeypatch):
    subject = SUBJECTS["ltx-conditioned"]
    model, stock = subject.build(), subject.build()
    accelerate(model)

    def compare_results():
        with torch.random.fork_rng(devices=[]):
            expected = subject.run(stock)
        torch.testing.assert_close(subject.run(model), expected, rtol=1e-3, atol=1e-3)

    for _ in range(3):
        compare_results()
    assert len(replays) == 2  # of the encoder and the decoder
    embedder_class = type(next(layer for name, layer in model.named_modules() if name.endswith("time_embedder")))
    forward, gains = embedder_class.forward, []
    monkeypatch.setattr(embedder_class, "forward", lambda *args, **kwargs: gains[-1] * forward(*args, **kwargs))
    for gain in range(4):
        gains.append(gain)
        compare_results()
    assert replays[2:] == replays[:1] * 4


def test_a_replay_under_autocast_is_exact(replays):
    x = models.make_input("wan21", decode, 2, 3)
    with torch.autocast("cpu"):
        assert_replay_is_exact(build_recorded_vae("wan21", decode, x), decode, x, replays)


@pytest.mark.parametrize(
    "make_context",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.backends.cudnn.flags(True, allow_tf32=True),
        lambda: override_config(select_threads_per_group, lambda problem: 0),
    ],
    ids=["inference mode", "autocast", "TF32", "override"],
)
def test_other_global_settings_are_not_replayed(make_context, replays):
    z = models.make_input("kl", decode, 2, 2)
    vae = build_recorded_vae("kl", decode, z)
    with make_context():
        decode(vae, z)
    assert not replays


def test_a_forced_backend_does_not_replay_the_launchers_of_another():
    z = models.make_input("kl", decode, 2, 2)
    vae = build_recorded_vae("kl", decode, z)
    with use_backend("triton"), pytest.raises(RuntimeError, match="was forced but cannot run"):
        decode(vae, z)


def test_weights_that_start_to_require_gradients_get_them(replays):
    vae, z = models.build_vae("kl").requires_grad_(False), models.make_input("kl", decode)
    accelerate(vae)
    for _ in range(3):
        vae.decode(z)
    assert len(replays) == 1
    weight = vae.decoder.conv_out.weight.requires_grad_()
    for _ in range(3):
        assert torch.autograd.grad(vae.decode(z).sample.sum(), weight)[0].any()


def replace_weight(decoder):
    decoder.conv_out.weight = nn.Parameter(decoder.conv_out.weight.flip(0).to(memory_format=torch.channels_last))


def swap_blocks(decoder):
    resnets = decoder.mid_block.resnets
    resnets[0], resnets[1] = resnets[1], resnets[0]


@pytest.mark.parametrize(
    "change_decoder",
    [
        replace_weight,
        swap_blocks,
        lambda decoder: setattr(decoder.conv_out, "bias", None),
        lambda decoder: setattr(decoder.conv_norm_out, "eps", 0.5),
        lambda decoder: setattr(decoder, "conv_act", nn.Tanh()),
        lambda decoder: decoder.register_buffer("unused", torch.eye(2).to_sparse()),
        lambda decoder: decoder.conv_in.register_forward_pre_hook(lambda layer, args: -args[0]),
        lambda decoder: decoder.mid_block.attentions[0].set_processor(lambda layer, x, **kwargs: 2 * x),
    ],
)
def test_a_change_after_the_recording_is_followed(change_decoder):
    z = models.make_input("kl", decode)
    vae, stock = build_recorded_vae("kl", decode, z), models.build_vae("kl")
    for model in (vae, stock):
        change_decoder(model.decoder)
    for _ in range(3):
        torch.testing.assert_close(decode(vae, z), decode(stock, z), rtol=1e-4, atol=1e-4)


def test_a_recording_keeps_no_module_and_no_tensor_alive(replays):
    z = models.make_input("kl", decode)
    vae = build_recorded_vae("kl", decode, z)
    references = list(map(weakref.ref, (z, decode(vae, z), *vae.modules(), *vae.parameters())))
    del vae, z
    gc.collect()
    assert replays and not any(reference() is not None for reference in references)
