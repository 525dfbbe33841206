"""`StreamingDecoder` and `StreamingEncoder` against one call of the stock model."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from avkernels import StreamingDecoder, StreamingEncoder, accelerate
from avkernels.integrations import streaming
from avkernels.integrations.vae import layers
from tests.assertions import assert_relative_error_within, assert_same_bits
from tests.vae.models import build_vae, decode, encode, make_latents, make_video

pytestmark = pytest.mark.filterwarnings("ignore:avkernels")
TOLERANCE = 2e-5
each_family = pytest.mark.parametrize("family", ["wan21", "wan22", "qwen"])
each_path = pytest.mark.parametrize("path", ["stock", "accelerated", "hooked"])


def prepare_vae(vae, path):
    if path != "stock":
        accelerate(vae)
    if path == "hooked":
        for coder in (vae.encoder, vae.decoder):
            coder.mid_block.register_forward_hook(lambda *args: None)
    return vae


@torch.no_grad()
def run_stream(stream, clip, lengths):
    return torch.cat([stream(chunk) for chunk in clip.split(lengths, 2)], 2)


@each_family
@each_path
@pytest.mark.parametrize("lengths", [[1] * 4, [3, 0, 6]], ids=str)
def test_decoded_chunks_match_the_whole_clip(family, path, lengths, op_calls):
    vae, z = build_vae(family), make_latents(sum(lengths), batch=2)
    expected = decode(vae, z)
    assert_relative_error_within(run_stream(StreamingDecoder(prepare_vae(vae, path)), z, lengths), expected, TOLERANCE)
    assert op_calls


@each_family
@each_path
def test_encoded_chunks_match_the_whole_clip(family, path):
    vae, x, lengths = build_vae(family), make_video(family, 31, 1, 2), [3, 1, 0, 1, 23, 3]
    expected = encode(vae, x)
    stream = StreamingEncoder(prepare_vae(vae, path), return_moments=True)
    with torch.no_grad():
        outputs = [stream(chunk) for chunk in x.split(lengths, 2)]
    assert [output.shape[2] for output in outputs] == [1, 0, 0, 1, 5, 1]
    assert_relative_error_within(torch.cat(outputs, 2), expected, TOLERANCE)
    assert_relative_error_within(run_stream(StreamingEncoder(vae), x[:, :, :5], [5]), expected[:, :4, :2], TOLERANCE)


def test_caches_from_before_the_norm(monkeypatch, op_calls):
    vae, z = build_vae("wan21"), make_latents(5)
    expected = decode(vae, z)
    monkeypatch.setattr(layers.Conv, "should_fuse_input_norm", lambda self, norm, *sizes: norm is not None)
    assert_relative_error_within(run_stream(StreamingDecoder(vae), z, [2, 1, 2]), expected, TOLERANCE)
    assert "norm_conv3d_norm" in op_calls


@pytest.mark.parametrize("stream_type", [StreamingDecoder, StreamingEncoder])
def test_the_caller_may_overwrite_inputs_and_outputs(stream_type):
    vae, outputs = build_vae("wan21"), []
    clip = make_latents(4) if stream_type is StreamingDecoder else make_video("wan21", 10)
    stream = stream_type(vae)
    with torch.no_grad():
        for chunk in clip.clone().split(2, 2):
            outputs.append((y := stream(chunk)).clone())
            y.fill_(torch.nan), chunk.fill_(torch.nan)
    assert_same_bits(torch.cat(outputs, 2), run_stream(stream_type(vae), clip, 2))


def test_uint8_frames_are_rounded_and_packed_for_a_video_encoder():
    vae, z = build_vae("wan22"), make_latents(3)
    stream = StreamingDecoder(vae, output_dtype=torch.uint8)
    frames = stream(z)  # with gradients enabled
    assert frames.dtype == torch.uint8 and frames.movedim(1, -1).is_contiguous()
    assert ((decode(vae, z) + 1) * 127.5 - frames).abs().max() <= 0.501


def test_threads_share_one_vae():
    vae, clips = prepare_vae(build_vae("wan21"), "accelerated"), [make_latents(4, seed=seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(lambda z: run_stream(StreamingDecoder(vae), z, 1), clips))
    for frames, z in zip(actual, clips, strict=True):
        assert_relative_error_within(frames, decode(vae, z), TOLERANCE)


@each_path
def test_a_failed_call_leaves_the_stream_as_it_was(path, monkeypatch):
    vae, z = prepare_vae(build_vae("wan21"), path), make_latents(8)
    stream, run_conv, call_count = StreamingDecoder(vae), layers.causal_conv3d, 0

    def fail_on_a_late_call(*args, **kwargs):
        nonlocal call_count
        if (call_count := call_count + 1) == 3:
            raise torch.OutOfMemoryError
        return run_conv(*args, **kwargs)

    first = run_stream(stream, z[:, :, :2], 2)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(layers, "causal_conv3d", fail_on_a_late_call)
        run_stream(stream, z[:, :, 2:], 6)
    actual = torch.cat([first, run_stream(stream, z[:, :, 2:], 6)], 2)
    assert_same_bits(actual, run_stream(StreamingDecoder(vae), z, [2, 6]))


def test_gradients_cross_the_chunks():
    vae, z = build_vae("wan21"), make_latents(3).requires_grad_()
    stream = StreamingDecoder(vae)
    last_frames = [stream(chunk) for chunk in z.split([2, 1], 2)][-1]
    (actual,), (expected,) = (torch.autograd.grad(y.sum(), z) for y in (last_frames, vae.decode(z).sample[:, :, 5:]))
    assert_relative_error_within(actual, expected, TOLERANCE, axes=())


@torch.no_grad()
def test_invalid_chunks_raise_and_reset_starts_a_new_clip():
    vae, z = build_vae("wan21"), make_latents(2)
    stream = StreamingDecoder(vae)
    with pytest.raises(ValueError, match=r"latents must have shape \(B, 4, T, H, W\); got \(1, 3, 2, 2, 3\)"):
        stream(z[:, :3])
    with pytest.raises(ValueError, match="first latents must not be empty"):
        stream(z[:, :, :0])
    stream(z)
    with pytest.raises(ValueError, match=r"must be \(1, 4, T, 2, 3\) of torch.float32.*got \(1, 4, T, 2, 2\)"):
        stream(z[..., :2])
    with pytest.raises(ValueError, match="of torch.float32.*got.*of torch.float16"):
        stream(z.half())
    vae.decoder.conv_in.register_forward_hook(lambda module, args, y: -y)
    with pytest.raises(RuntimeError, match="hooks, layers or process_group have changed"):
        stream(z)
    stream.reset()
    assert_relative_error_within(stream(z[..., :2]), decode(vae, z[..., :2]), TOLERANCE)


def test_another_compute_dtype_raises():
    vae, z = build_vae("wan21"), make_latents(2)
    accelerate(vae, dtype=torch.bfloat16)
    run_stream(stream := StreamingDecoder(vae), z, 2)
    accelerate(vae)
    with pytest.raises(RuntimeError, match="are for fused code in torch.bfloat16.*needs fused code in torch.float32"):
        run_stream(stream, z, 2)


@pytest.mark.parametrize("name", ["decode", "_decode"])
@pytest.mark.parametrize("is_on_class", [False, True])
def test_an_overridden_decode_is_refused(name, is_on_class, monkeypatch):
    vae = build_vae("wan21")
    stream = StreamingDecoder(vae)
    monkeypatch.setattr(type(vae) if is_on_class else vae, name, lambda *args: None)
    with pytest.raises(ValueError, match=f"cannot match this vae's decode: .*{name} is "):
        stream(make_latents())


def test_a_captured_encoder_refuses_a_partial_latent_frame(monkeypatch):
    vae, x = build_vae("wan21"), make_video("wan21", 17)
    stream = StreamingEncoder(vae, return_moments=True)
    run_stream(stream, x[:, :, :9], 9)
    with monkeypatch.context() as patch:
        patch.setattr(streaming, "_is_capturing", lambda x: True)
        run_stream(stream, x[:, :, 9:13], 4)
    with pytest.raises(ValueError, match="only whole latent frames, of 4 frames each; got 3 frames"):
        run_stream(stream, x[:, :, 13:16], 3)
    assert_relative_error_within(run_stream(stream, x[:, :, 13:], 4), encode(vae, x)[:, :, 4:], TOLERANCE)


@pytest.mark.parametrize(
    ("family", "changes"), [("hunyuan15", {}), ("ltx", {"decoder_causal": True}), ("ltx2", {}), ("mochi", {})]
)
def test_decoders_without_a_cache_of_their_own(family, changes):
    vae, z = build_vae(family, **changes), make_latents(8, 2, 2, batch=1 + (family != "hunyuan15"))
    stream, expected = StreamingDecoder(vae), decode(vae, z)
    assert_relative_error_within(run_stream(stream, z, [1, 1, 0, 6]), expected, TOLERANCE)
    stream.reset()
    assert_relative_error_within(run_stream(stream, z[:, :, :4], [3, 1]), decode(vae, z[:, :, :4]), TOLERANCE)


@pytest.mark.parametrize("family", ["hunyuan15", "ltx", "ltx2"])
def test_encoders_without_a_cache_of_their_own(family):
    vae, x = build_vae(family), make_video(family, 41, 2, 2)
    actual = run_stream(StreamingEncoder(vae, return_moments=True), x, [3, 6, 1, 0, 24, 7])
    assert_relative_error_within(actual, encode(vae, x), TOLERANCE)


def test_a_stream_without_host_code_raises_where_fused_code_cannot_run():
    vae, z = build_vae("ltx2"), make_latents(2)
    first = run_stream(stream := StreamingDecoder(vae), z[:, :, :1], 1)
    with pytest.raises(RuntimeError, match=r"no streaming code of its own.*torch\.no_grad"):
        stream(z[:, :, 1:])
    with vae.decoder.mid_block.register_forward_hook(lambda *args: None), pytest.raises(RuntimeError, match="no hook"):
        run_stream(stream, z[:, :, 1:], 1)
    assert_relative_error_within(torch.cat([first, run_stream(stream, z[:, :, 1:], 1)], 2), decode(vae, z), TOLERANCE)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"decoder_causal": False}, "convs are not causal"),
        ({"timestep_conditioning": True}, "takes a timestep"),
        ({"decoder_inject_noise": (True,) * 4}, "injects noise"),
    ],
)
def test_an_ltx_decoder_whose_chunks_would_differ_is_refused(changes, reason):
    with pytest.raises(ValueError, match=f"decoder cannot be streamed: .*{reason}"):
        StreamingDecoder(build_vae("ltx2", **changes))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["wan22", "hunyuan15", "ltx2", "mochi"])
def test_decoded_chunks_on_the_kernels(family):
    vae, z = build_vae(family, torch.float16, "cuda"), make_latents(5, 3, 4).cuda()
    expected = decode(build_vae(family, device="cuda"), z)
    assert_relative_error_within(run_stream(StreamingDecoder(vae), z.half(), [2, 1, 2]), expected, 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["wan21", "wan22", "hunyuan15", "ltx", "ltx2"])
def test_encoded_chunks_on_the_kernels(family):
    x, stream = (
        make_video(family, 17).cuda(),
        StreamingEncoder(build_vae(family, torch.float16, "cuda"), return_moments=True),
    )
    expected = encode(build_vae(family, device="cuda"), x)
    assert_relative_error_within(run_stream(stream, x.half(), [3, 6, 8]), expected, 1e-2)


@pytest.mark.parametrize("family", ["hunyuan", "cogvideox", "mochi"])
def test_other_families_are_refused(family):
    with pytest.raises(ValueError, match="AutoencoderKL.* cannot be streamed"):
        StreamingEncoder(build_vae(family))


def test_the_state_does_not_grow():
    stream, sizes = StreamingDecoder(build_vae("wan21")), []
    for _ in range(7):
        run_stream(stream, make_latents(1), 1)
        sizes.append(sum(e.untyped_storage().nbytes() for e in stream._progress.entries if isinstance(e, torch.Tensor)))
    assert len(set(sizes[2:])) == 1


@each_family
def test_a_captured_stream_keeps_its_addresses_also_after_reset(family, monkeypatch):
    def list_addresses():
        return [entry.data_ptr() for entry in stream._progress.entries if isinstance(entry, torch.Tensor)]

    def capture_chunk(chunk):
        with monkeypatch.context() as patch:
            patch.setattr(streaming, "_is_capturing", lambda x: True)
            return run_stream(stream, chunk, 1)

    vae, z = build_vae(family), make_latents(6)
    stream, expected = StreamingDecoder(vae), decode(vae, z)
    with pytest.raises(RuntimeError, match="only in its steady state"):
        capture_chunk(z[:, :, :1])
    outputs, addresses = [run_stream(stream, z[:, :, :3], 3)], list_addresses()
    outputs += [capture_chunk(z[:, :, 3:4]), run_stream(stream, z[:, :, 4:], 1)]
    assert_relative_error_within(torch.cat(outputs, 2), expected, TOLERANCE)
    assert list_addresses() == addresses
    stream.reset()
    assert_relative_error_within(run_stream(stream, z, [3, 3]), expected, TOLERANCE)
    assert list_addresses() == addresses


@pytest.mark.gpu
@torch.no_grad()
def test_memory_is_flat_over_1000_chunks():
    vae, z = build_vae("wan21", torch.bfloat16, "cuda"), make_latents(1, 4, 6).to("cuda", torch.bfloat16)
    stream, allocated_bytes = StreamingDecoder(vae, output_dtype=torch.uint8), []
    for _ in range(1000):
        stream(z)
        allocated_bytes.append(torch.cuda.memory_stats()["requested_bytes.all.current"])
    assert max(allocated_bytes[10:]) <= allocated_bytes[9]


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_replays_the_steady_state():
    vae, z = build_vae("wan21", torch.bfloat16, "cuda"), make_latents(8, 4, 6).to("cuda", torch.bfloat16)
    expected, stream = run_stream(StreamingDecoder(vae), z, 1), StreamingDecoder(vae)
    outputs, chunk = [run_stream(stream, z[:, :, :4], 1)], z[:, :, :1].clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        frames = stream(chunk)
    for index in range(4, 7):
        chunk.copy_(z[:, :, index : index + 1])
        graph.replay()
        outputs.append(frames.clone())
    assert_relative_error_within(torch.cat([*outputs, stream(z[:, :, 7:])], 2), expected, 1e-2)
