"""Wan as the original classes, in DiffSynth and in ComfyUI."""

import copy
import importlib
import pickle
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from avkernels import StreamingDecoder, StreamingEncoder, accelerate, restore
from tests.assertions import assert_relative_error_within, assert_same_bits
from tests.integrations.mutations import wrap_function
from tests.vae import wan_hosts
from tests.vae.mutation_subjects import make_tensor
from tests.vae.wan_hosts import HOSTS, INSTALLED, build_vae, decode_latents, encode_video

pytestmark = pytest.mark.filterwarnings("ignore:avkernels")
TOLERANCE = 2e-5


def parametrize_hosts(names):
    marks = {name: pytest.mark.skipif(name not in INSTALLED, reason="the host is not installed") for name in names}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=mark) for name, mark in marks.items()])


all_hosts = parametrize_hosts(HOSTS)
comfyui_hosts = parametrize_hosts(name for name in HOSTS if "comfyui" in name)
streaming_hosts = parametrize_hosts(name for name in HOSTS if "comfyui" not in name)


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def build_pair(name, **options):
    stock, vae = build_vae(name), build_vae(name)
    report = accelerate(vae, **options)
    assert report.replaced and not report.left
    return stock, vae


@all_hosts
@pytest.mark.parametrize(("latent_count", "frame_count"), [(1, 1), (2, 4), (7, 23)])
def test_clips_match_stock(name, latent_count, frame_count, fused_methods):
    stock, vae = build_pair(name)
    fused_methods.clear()
    for run, shape in ((decode_latents, (2, 4, latent_count, 2, 3)), (encode_video, (2, 3, frame_count, 32, 16))):
        assert_relative_error_within(run(vae, make_tensor(*shape)), run(stock, make_tensor(*shape)), TOLERANCE)
    assert [method for _, method in fused_methods] == ["decode", "encode"]
    restore(vae)
    assert [type(module) for module in vae.modules()] == [type(module) for module in stock.modules()]


@all_hosts
@pytest.mark.parametrize("mode", ["weights", "autocast", "dtype"])
def test_bfloat16_is_as_accurate_as_stock(name, mode, op_calls):
    stock, vae = build_pair(name, dtype=torch.bfloat16 if mode == "dtype" else None)
    for run, x in ((decode_latents, make_tensor(1, 4, 3, 3, 3)), (encode_video, make_tensor(1, 3, 9, 64, 64))):
        expected, dtype = run(stock, x), torch.bfloat16 if mode == "weights" else torch.float32
        baseline = run(copy.deepcopy(stock).bfloat16(), x.bfloat16())
        op_calls.clear()
        with torch.autocast("cpu", enabled=mode == "autocast"):
            actual = run(vae.to(dtype), x.to(dtype))
            assert actual.dtype == run(copy.deepcopy(stock).to(dtype), x.to(dtype)).dtype
        assert op_calls
        assert (actual - expected).norm() < 1.5 * (baseline - expected).norm()


@streaming_hosts
def test_a_hook_on_the_decoder_keeps_the_hosts_loop_around_the_kernels(name, fused_methods):
    (stock, vae), z, lengths = build_pair(name), make_tensor(1, 4, 3, 2, 2), []
    vae.decoder.register_forward_pre_hook(lambda module, args: lengths.append(args[0].shape[2]))
    fused_methods.clear()
    assert_relative_error_within(decode_latents(vae, z), decode_latents(stock, z), TOLERANCE)
    assert lengths == [1] * 3 and [method for _, method in fused_methods] == ["forward"] * 3


@all_hosts
@pytest.mark.parametrize("is_fused", [True, False])
def test_streams_match_whole_clips(name, is_fused, op_calls):
    if "comfyui" in name and not is_fused:
        pytest.skip("ComfyUI's streams run only as fused code")
    vae, scale = build_vae(name), [] if "comfyui" in name else [[torch.zeros(4), torch.ones(4)]]
    z, x = make_tensor(1, 4, 5, 2, 2), make_tensor(1, 3, 10, 16, 32)
    for stream, clip, lengths, expected in (
        (StreamingDecoder(vae), z, [2, 0, 3], vae.decode(z, *scale).clamp(-1, 1)),
        (StreamingEncoder(vae), x, [3, 1, 6], vae.encode(x, *scale)),
    ):
        stream(clip[:, :, :1])  # runs the comparison, whose ops would be recorded
        stream.reset()
        op_calls.clear()
        with torch.set_grad_enabled(not is_fused):
            actual = torch.cat([stream(chunk) for chunk in clip.split(lengths, 2)], 2)
        assert_relative_error_within(actual.detach(), expected, TOLERANCE)
        assert bool(op_calls) == is_fused


@pytest.mark.gpu
@all_hosts
@torch.no_grad()
def test_clips_and_streams_on_the_kernels(name, op_calls):
    stock, vae = build_vae(name).cuda(), build_vae(name).cuda().half()
    z, x = make_tensor(1, 4, 5, 3, 4).cuda(), make_tensor(1, 3, 9, 32, 48).cuda()
    accelerate(vae)
    assert_relative_error_within(decode_latents(vae, z.half()), decode_latents(stock, z), 1e-2)
    assert_relative_error_within(encode_video(vae, x.half()), encode_video(stock, x), 1e-2)
    assert op_calls
    stream, scale = StreamingDecoder(vae), [] if "comfyui" in name else [[z.new_zeros(4), z.new_ones(4)]]
    actual = torch.cat([stream(chunk) for chunk in z.half().split([2, 3], 2)], 2)
    assert_relative_error_within(actual, stock.decode(z, *scale).clamp(-1, 1), 1e-2)


@all_hosts
def test_pickles_and_copies_stay_accelerated(name, fused_methods):
    (stock, vae), z = build_pair(name), make_tensor(1, 4, 2, 2, 2)
    for duplicate in (pickle.loads(pickle.dumps(vae)), copy.deepcopy(vae)):
        fused_methods.clear()
        assert_relative_error_within(decode_latents(duplicate, z), decode_latents(stock, z), TOLERANCE)
        assert [method for _, method in fused_methods] == ["decode"]


@pytest.fixture
def load_copy(tmp_path):
    """Return a function that imports the stand-in as a module of the `tests` package, with one edit to its source."""

    def load_module(pattern, replacement):
        source, count = re.subn(pattern, replacement, wan_hosts.STAND_IN_PATH.read_text())
        assert count
        (path := tmp_path / "copy.py").write_text(source)
        return wan_hosts.load_stand_in("tests.vendored_wan", path)

    yield load_module
    del sys.modules["tests.vendored_wan"]


@pytest.mark.parametrize(
    ("pattern", "replacement", "expected_methods"),
    [
        (r"return x \+ map_frames", "return 1 * x + map_frames", {"decode"}),
        (r"return x \+ map_frames", "return 0.99 * x + map_frames", set()),
        (r'"Rep"\n', '"Rep"\n            x = x.flip(3)\n', set()),
        (r"\.mT, video\)", ".mT, video).clamp(-1, 1)", {"forward"}),
        (r"\.mT, video\)", ".mT, video).float()", {"forward"}),
        (r"z / inverse_std \+ mean", "(z / inverse_std + mean).to(z)", {"forward"}),
        (r"self.clear_cache\(\)  # after decoding", "pass", {"forward"}),
        (r"self.clear_cache\(\)  # before decoding", "pass", {"forward"}),
    ],
    ids=[
        "equivalent",
        "arithmetic",
        "first-frame",
        "clamp",
        "output-cast",
        "scale-cast",
        "leaves-cache",
        "reads-cache",
    ],
)
def test_an_edited_copy_keeps_the_methods_that_differ(load_copy, fused_methods, pattern, replacement, expected_methods):
    module, z = load_copy(pattern, replacement), make_tensor(1, 4, 3, 2, 2)
    stock, vae = (wan_hosts.build_from_class(module.WanVAE_) for _ in range(2))
    accelerate(vae)
    fused_methods.clear()
    for model in (stock, vae):
        model.clear_cache()
    assert_relative_error_within(decode_latents(vae, z), decode_latents(stock, z), TOLERANCE)
    assert {method for _, method in fused_methods} == expected_methods


def test_a_wrapper_from_the_package_of_the_copy_is_not_the_librarys_code(load_copy, monkeypatch):
    vae, z = (
        wan_hosts.build_from_class(load_copy("import torch\n", "import torch\n").WanVAE_),
        make_tensor(1, 4, 2, 2, 2),
    )
    assert len(accelerate(vae).replaced) == 3
    monkeypatch.setattr(nn.functional, "normalize", wrap_function(nn.functional.normalize))
    actual = decode_latents(vae, z)
    restore(vae)
    assert_same_bits(actual, decode_latents(vae, z))


class Decoder3d(nn.Module):
    """Has the name of Wan's decoder, in a module without its other classes."""


def test_an_unrelated_class_of_the_same_name_is_not_changed():
    model = nn.Sequential(Decoder3d())
    report = accelerate(model)
    assert type(model[0]) is Decoder3d and not report.replaced and not report.left


@parametrize_hosts(["diffsynth-2.1"])
def test_diffsynths_tiled_wrapper(name, fused_methods):
    wrappers = [importlib.import_module(HOSTS[name].module_name).WanVideoVAE() for _ in range(2)]
    for wrapper in wrappers:
        wrapper.model = build_vae(name, z_dim=16)
    accelerate(wrappers[1])
    fused_methods.clear()
    for method, x in (("decode", make_tensor(1, 16, 2, 5, 3)), ("encode", make_tensor(1, 3, 5, 40, 24))):
        expected, actual = (getattr(wrapper, method)(x, "cpu", True, (3, 3), (2, 2)) for wrapper in wrappers)
        assert_relative_error_within(actual, expected, TOLERANCE)
    assert [method for _, method in fused_methods] == ["decode"] * 2 + ["encode"] * 2


@comfyui_hosts
def test_comfyuis_weight_patches_and_attention_functions_apply(name, fused_methods):
    models, z = build_pair(name), make_tensor(1, 4, 2, 2, 2)
    for attribute, value, is_fused in (
        ("optimized_attention", lambda query, key, value: query * value, True),
        ("weight_function", [lambda weight: 2 * weight], False),
    ):
        for model in models:
            setattr(model.decoder.middle[1] if is_fused else model.decoder.conv1, attribute, value)
        fused_methods.clear()
        assert_relative_error_within(decode_latents(models[1], z), decode_latents(models[0], z), TOLERANCE)
        assert bool(fused_methods) == is_fused


@comfyui_hosts
def test_comfyuis_cancellation_raises(name):
    vae, management = build_pair(name)[1], importlib.import_module("comfy.model_management")
    management.interrupt_current_processing()
    with pytest.raises(management.InterruptProcessingException):
        decode_latents(vae, make_tensor(1, 4, 2, 2, 2))


@parametrize_hosts(["comfyui-2.1"])
def test_the_comfyui_node(name, tmp_path, monkeypatch, fused_methods):
    from safetensors.torch import save_file

    weights = build_vae(name, z_dim=16, dim_mult=[1, 2, 4, 4], num_res_blocks=2).state_dict()
    save_file(weights, tmp_path / "wan.safetensors")
    paths = importlib.import_module("folder_paths").folder_names_and_paths
    monkeypatch.setitem(paths, "vae", ([str(tmp_path)], {".safetensors"}))
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "comfyui_node.py"))
    loaders = example["nodes"].VAELoader, example["NODE_CLASS_MAPPINGS"]["AvkernelsVAELoader"]
    stock, vae = (loader().load_vae("wan.safetensors")[0] for loader in loaders)
    fused_methods.clear()
    z, frames = make_tensor(1, 16, 3, 2, 2), make_tensor(5, 16, 16, 3).abs() / 1.5
    assert (vae.decode(z) - stock.decode(z)).abs().max() < TOLERANCE
    assert_relative_error_within(vae.encode(frames), stock.encode(frames), TOLERANCE)
    assert [method for _, method in fused_methods] == ["decode", "encode"]
