"""A float32 VAE runs on the Hopper kernels while PyTorch's flags allow TF32 in convs, with stock's accuracy."""

import pytest
import torch
import torch.nn.functional as F

from avkernels import StreamingDecoder, accelerate
from avkernels.dispatch.explain import record_calls
from avkernels.integrations.vae import layers, precision
from avkernels.integrations.vae.frame_cache import FrameCache, StreamState
from perf import vae as benchmark
from tests.assertions import assert_same_bits, compute_relative_error
from tests.vae.models import GPU_CASES, build_vae, decode, diffusers, encode, make_latents, make_video

pytestmark = [pytest.mark.usefixtures("allow_tf32"), pytest.mark.filterwarnings("ignore:avkernels. little is gained")]
each_family = pytest.mark.parametrize("family", ["wan21", "wan22", "hunyuan", "hunyuan15"])
each_action = pytest.mark.parametrize("action", [decode, encode])
MAX_ERROR = 4e-3  # of a whole coder with 11-bit operands; bfloat16 gives over 1e-2


@pytest.fixture
def tf32_device(device, monkeypatch):
    """Without a Hopper GPU, the same steps run on the PyTorch backend."""
    monkeypatch.setattr(precision, "_has_hopper_kernels", lambda _: True)
    return device


def make_input(family, action, device):
    return (make_latents() if action is decode else make_video(family)).to(device)


def list_conv_specs(vae):
    with record_calls("H100") as explanations:
        decode(vae, make_latents(height=40, width=40).to("meta"))
    return [spec for each in explanations for spec in each.kernels if hasattr(spec, "tile")]


@torch.no_grad()
@pytest.mark.parametrize("name", ["Wan 2.1", "HunyuanVideo", "LTX"])
def test_only_wan_uses_winograd_in_float32(name, default_backend):
    """With a bfloat16 checkpoint, which TF32 holds exactly, it gave LTX-Video 1.5 times stock's error."""
    job, meta = benchmark.Job(name, "decode", 256, 256, 9), torch.device("meta")
    accelerate(vae := benchmark.build_model(benchmark.MODELS[name], meta))
    with record_calls("H100") as explanations:
        benchmark.run_model(vae, job, benchmark.make_input(job, meta).float())
    assert {each.algorithm for each in explanations} - {""} == {"direct", *["winograd"] * (name == "Wan 2.1")}


@pytest.mark.parametrize("has_cache", [False, True])
def test_a_conv_that_splits_its_input_does_not_round_it_to_tf32(has_cache, tf32_device):
    """The weights are exact in TF32."""
    torch.manual_seed(0)
    x, weight = torch.randn(1, 16, 4, 9, 11).to(tf32_device), torch.randn(32, 16, 3, 3, 3).bfloat16().to(tf32_device)
    cache = FrameCache(StreamState([None], [0])) if has_cache else None
    conv = layers.Conv((weight.float(), None), cache=cache, splits_input=True)
    actual = torch.cat([conv(chunk) for chunk in x.split([1, 3] if has_cache else 4, 2)], 2)
    expected = F.conv3d(F.pad(x.double(), (1, 1, 1, 1, 2, 0)), weight.double())
    assert compute_relative_error(actual, expected) < 2e-5


def test_an_image_decoders_first_conv_has_the_bits_of_stock(tf32_device, fused_methods):
    """With TF32 there, a trained decoder has 1.8 times stock's error."""
    vae, z = build_vae("kl", device=tf32_device), make_latents(1)[:, :, 0].to(tf32_device) / 3
    inputs = []
    vae.decoder.mid_block.register_forward_pre_hook(lambda block, args: inputs.append(args[0].clone()))
    decode(vae, z)
    accelerate(vae)
    decode(vae, z)
    assert fused_methods and torch.equal(*inputs)


@each_family
@each_action
def test_float32_coder_has_the_accuracy_of_tf32(family, action, tf32_device):
    vae, x = build_vae(family, device=tf32_device), make_input(family, action, tf32_device)
    expected = action(build_vae(family, torch.float64, tf32_device), x.double())
    accelerate(vae)
    y = action(vae, x)
    assert y.dtype == torch.float32
    assert 1e-5 < compute_relative_error(y, expected) < MAX_ERROR


@pytest.mark.parametrize("family", ["kl", "qwen21", "ltx2", "cogvideox", "mochi"])
def test_float32_whole_clip_coders_have_the_accuracy_of_tf32(family, tf32_device):
    config, shape = GPU_CASES[family]
    exact, vae = (build_vae(family, dtype, tf32_device, **config) for dtype in (torch.float64, torch.float32))
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(tf32_device)
    moments = encode(exact, x.double())
    z = moments.chunk(2, 1)[0]
    accelerate(vae)
    assert compute_relative_error(encode(vae, x), moments) < MAX_ERROR
    assert compute_relative_error(decode(vae, z.float()), decode(exact, z)) < MAX_ERROR


@torch.no_grad()
def test_float32_latent_upsampler_has_the_accuracy_of_tf32(tf32_device):
    torch.manual_seed(0)
    model, x = diffusers.LTX2LatentUpsamplerModel(32, 128, 1).eval().to(tf32_device), torch.randn(2, 32, 3, 7, 9)
    expected = model.double()(x.to(tf32_device).double())
    accelerate(model.float())
    assert compute_relative_error(model(x.to(tf32_device)), expected) < MAX_ERROR


@pytest.mark.parametrize("family", ["wan21", "wan22", "hunyuan", "hunyuan15", "mochi"])
def test_convs_behind_a_norm_take_float16_operands(family, default_backend):
    vae = build_vae(family).to("meta")
    accelerate(vae)
    assert {(spec.dtype, spec.is_scaled) for spec in list_conv_specs(vae)} == {
        ("float16", True),
        *[("float32", False)] * (family != "mochi"),
    }
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        assert not list_conv_specs(vae)


@pytest.mark.gpu
def test_original_code_runs_without_tf32():
    vae, z = build_vae("wan21", device="cuda"), make_latents().cuda()
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        expected = decode(vae, z)
        accelerate(vae)
        assert_same_bits(decode(vae, z), expected)


def test_compiled_decoder_follows_the_flag(tf32_device):
    vae, z = build_vae("hunyuan", device=tf32_device), make_latents().to(tf32_device)
    expected = decode(build_vae("hunyuan", torch.float64, tf32_device), z.double())
    accelerate(vae)
    torch.compiler.reset()
    vae.decoder.compile(backend="eager")
    for is_allowed in (True, False):
        with torch.backends.cudnn.flags(True, allow_tf32=is_allowed):
            assert (compute_relative_error(decode(vae, z), expected) > 2e-5) == is_allowed


@torch.no_grad()
def test_stream_refuses_a_change_of_the_flag(tf32_device):
    vae, z = build_vae("wan21", device=tf32_device), make_latents().to(tf32_device)
    accelerate(vae)
    stream = StreamingDecoder(vae)
    stream(z[:, :, :1])
    with torch.backends.cudnn.flags(True, allow_tf32=False), pytest.raises(RuntimeError, match="TF32 flag"):
        stream(z[:, :, 1:])
