"""Changes that users really make, hooks, tracers, compiled graphs and devices: each gives the stock result."""

import contextlib
import copy
import functools
import io
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avkernels import accelerate, restore, use_backend
from avkernels.integrations import patch as patch_module
from avkernels.integrations.registry import index_patches, load_patches
from avkernels.nn import ConformerConvModule
from tests.asr import models as speech
from tests.asr.mutation_subjects import SUBJECTS as SPEECH_SUBJECTS
from tests.assertions import assert_relative_error_within, assert_same_bits
from tests.integrations.mutations import find_mutations, set_attribute, wrap_attribute
from tests.integrations.subject import Subject
from tests.vae.conftest import op_calls  # noqa: F401 (a fixture)
from tests.vae.models import build_vae, decode, make_latents
from tests.vae.mutation_subjects import build_subject_vae, build_tiled_vae

pytestmark = pytest.mark.filterwarnings("ignore:avkernels")
WAN = pytest.importorskip("diffusers.models.autoencoders.autoencoder_kl_wan")
TOLERANCE = 2e-5


def build_pair(build_model):
    stock, accelerated = build_model(), build_model()
    accelerate(accelerated)
    return stock, accelerated


def test_seamless_texture_convs_run_and_are_reported():
    def run_circular_conv(conv, x, weight, bias):
        x = torch.cat([x[..., -2:-1], x[..., 1:-1], x[..., 1:2]], -1) if weight.shape[-1] == 3 else x
        return F.conv3d(x, weight, bias, conv.stride)

    stock, accelerated = build_pair(lambda: build_vae("qwen"))
    unchanged = decode(stock, make_latents(1))
    for vae in (stock, accelerated):
        for conv in filter(lambda module: isinstance(module, nn.Conv3d), vae.decoder.modules()):
            conv._conv_forward = functools.partial(run_circular_conv, conv)
    assert not torch.allclose(decode(stock, make_latents(1)), unchanged)
    assert_relative_error_within(decode(accelerated, make_latents(1)), decode(stock, make_latents(1)), TOLERANCE)
    reasons = {entry.path: entry.reason for entry in accelerate(accelerated).replaced}
    assert "_conv_forward is replaced" in reasons["decoder"] and "original code" not in reasons["encoder"]


def test_a_patch_removed_after_the_first_accelerate_no_longer_runs(fused_methods):
    expected = decode(build_subject_vae("wan21"), make_latents())
    with wrap_attribute(WAN.WanDecoder3d, "forward"):
        vae = build_subject_vae("wan21")
        accelerate(vae, dtype=torch.float32)  # a subclass that no other test has cached
    assert_relative_error_within(decode(vae, make_latents()), expected, TOLERANCE)
    assert fused_methods
    with torch.autograd.forward_ad.dual_level():  # the original path
        actual, stock = (decode(each, make_latents()) for each in (vae, build_subject_vae("wan21")))
    assert_same_bits(actual, stock)


def test_a_function_whose_code_is_replaced_in_place_runs(monkeypatch):
    stock, accelerated = build_pair(lambda: build_subject_vae("wan21"))
    decode(accelerated, make_latents())
    monkeypatch.setattr(WAN.WanRMS_norm.forward, "__code__", (lambda self, x: x * self.gamma).__code__)
    assert_same_bits(decode(accelerated, make_latents()), decode(stock, make_latents()))


@pytest.mark.parametrize("family", ["wan21", "qwen", "hunyuan"])
@pytest.mark.parametrize(
    "path", ["decoder", "post_quant_conv", "decoder.up_blocks.1", "decoder.mid_block.resnets.1.conv1"]
)
def test_a_hook_sees_the_stock_calls_and_the_rest_stays_fused(family, path, op_calls):  # noqa: F811
    def record_hook_calls(vae):
        calls = []
        vae.get_submodule(path).register_forward_pre_hook(
            lambda module, args, kwargs: calls.append((args[0].clone(), len(args), sorted(kwargs))), with_kwargs=True
        )
        return decode(vae, make_latents(5, 5, 5)), calls

    (expected, stock_calls), (actual, calls) = map(record_hook_calls, build_pair(lambda: build_tiled_vae(family)))
    assert op_calls
    assert_relative_error_within(actual, expected, TOLERANCE)
    for call, stock_call in zip(calls, stock_calls, strict=True):
        assert call[1:] == stock_call[1:]
        assert_relative_error_within(call[0], stock_call[0], TOLERANCE, axes=())


@pytest.mark.parametrize("family", ["wan22", "hunyuan15"])
def test_a_fallback_block_gets_the_models_dtype(family):
    vae, dtypes = build_subject_vae(family), set()
    expected = decode(vae, make_latents())
    accelerate(vae, dtype=torch.bfloat16)
    vae.decoder.mid_block.resnets[0].register_forward_pre_hook(lambda module, args: dtypes.add(args[0].dtype))
    assert_relative_error_within(decode(vae, make_latents()), expected, 5e-2, axes=())
    assert dtypes == {torch.float32}


def test_a_trainable_tensor_in_a_hook_gets_its_gradient():
    def compute_gradient(vae):
        delta = torch.zeros((), requires_grad=True)
        vae.requires_grad_(False).decoder.mid_block.register_forward_hook(lambda module, args, y: y + delta)
        return torch.autograd.grad(vae.decode(make_latents()).sample.square().sum(), delta)[0]

    expected, actual = map(compute_gradient, build_pair(lambda: build_subject_vae("wan21")))
    assert_relative_error_within(actual, expected, TOLERANCE)


def test_a_global_backward_hook_sees_every_layer():
    def record_backward_calls(module):
        names = []
        with nn.modules.module.register_module_full_backward_hook(lambda layer, *_: names.append(type(layer).__name__)):
            module(speech.make_features().requires_grad_()).sum().backward()
        return names

    expected, actual = map(record_backward_calls, build_pair(speech.build_parakeet))
    assert actual == expected and "BatchNorm1d" in actual


@pytest.mark.parametrize("family", ["wan21", "hunyuan", "hunyuan15"])
def test_replaced_attention_costs_only_its_block(family, op_calls):  # noqa: F811
    stock, accelerated = build_pair(lambda: build_subject_vae(family))
    with wrap_attribute(F, "scaled_dot_product_attention"):
        assert_relative_error_within(decode(accelerated, make_latents()), decode(stock, make_latents()), TOLERANCE)
        assert "original code in 1 of its blocks" in str(accelerate(accelerated))
    assert op_calls


def test_unknown_arguments_raise_the_originals_error():
    module = build_pair(speech.build_parakeet)[1]
    with pytest.raises(TypeError, match=r"ConvolutionModule\.forward\(\) got an unexpected keyword argument 'scale'"):
        module(speech.make_features(), scale=2)
    with pytest.raises(TypeError, match=r"ConvolutionModule\.forward\(\) missing"):
        module(attention_mask=None)


@pytest.mark.parametrize("name", speech.CONV_MODULES)
@torch.no_grad()
def test_unusual_speech_inputs_match_stock(name):
    class TensorSubclass(torch.Tensor):
        pass

    stock, accelerated = build_pair(speech.CONV_MODULES[name].build)
    for x in (
        speech.make_features().as_subclass(TensorSubclass),
        speech.make_features()[:0],
        speech.make_features()[:, :1],
    ):
        actual, expected = accelerated(x), stock(x)
        assert type(actual) is type(expected)
        torch.testing.assert_close(actual, expected)


def trace_with_jit(module, x):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    return [node.kind() for node in torch.jit.trace(module, (x,)).inlined_graph.nodes()]


def export_to_onnx(module, x):
    pytest.importorskip("onnx")
    file = io.BytesIO()
    torch.onnx.export(module, (x,), file, dynamo=False)
    return file.getvalue()


TRACERS = {
    "fx": lambda module, x: torch.fx.symbolic_trace(module).code,
    "jit": trace_with_jit,
    "export": lambda module, x: [
        str(node.target) for node in torch.export.export(module, (x,), strict=False).graph.nodes
    ],
    "onnx": export_to_onnx,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", ["wav2vec2-conformer", "torchaudio"])
def test_tracers_record_the_stock_graph(name, tracer):
    expected, actual = (
        TRACERS[tracer](module, speech.make_features()) for module in build_pair(speech.CONV_MODULES[name].build)
    )
    assert actual == expected


COMPILED_CHANGES = {
    "attribute": lambda conv: set_attribute(conv, "padding_mode", "circular"),
    "instance method": lambda conv: wrap_attribute(conv, "_conv_forward"),
    "class method": lambda conv: wrap_attribute(type(conv), "forward"),
    "base class method": lambda conv: wrap_attribute(
        nn.Conv1d if conv.weight.dim() == 3 else nn.Conv3d, "_conv_forward"
    ),
    "functional": lambda conv: wrap_attribute(F, f"conv{conv.weight.dim() - 2}d"),
}


def compile_and_count(function):
    graphs = []
    return torch.compile(function, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph), graphs


@pytest.mark.parametrize("change", COMPILED_CHANGES)
@torch.no_grad()
def test_a_compiled_module_follows_later_changes(change):
    stock, accelerated = build_pair(speech.build_parakeet)
    with COMPILED_CHANGES[change](stock.depthwise_conv):
        expected = stock(speech.make_features())
    torch.compiler.reset()
    compiled, graphs = compile_and_count(accelerated)
    compiled(speech.make_features())
    with COMPILED_CHANGES[change](accelerated.depthwise_conv):
        assert_relative_error_within(compiled(speech.make_features()), expected, TOLERANCE)
    assert ["avkernels" in code for code in graphs] == [True, False]


@pytest.mark.parametrize("family", ["wan22", "hunyuan"])
@torch.no_grad()
def test_a_whole_decode_is_one_graph_and_follows_later_changes(family):
    stock, accelerated = build_pair(lambda: build_subject_vae(family))
    torch.compiler.reset()
    compiled, graphs = compile_and_count(lambda z: accelerated.decode(z).sample)
    assert_relative_error_within(compiled(make_latents(2)), decode(stock, make_latents(2)), TOLERANCE)
    with wrap_attribute(type(stock.decoder.mid_block.resnets[0]), "forward"):
        assert_relative_error_within(compiled(make_latents(2)), decode(stock, make_latents(2)), TOLERANCE)
    assert ["avkernels" in code for code in graphs] == [True, True]


def test_a_cpu_runs_the_original_code_unless_a_backend_is_forced(default_backend, fused_methods):
    stock, accelerated = build_pair(lambda: build_vae("wan21", torch.bfloat16))
    z = make_latents(1).bfloat16()
    assert_same_bits(decode(accelerated, z), decode(stock, z))
    build_pair(speech.build_parakeet)[1](speech.make_features())
    assert not fused_methods
    with use_backend("torch"):
        decode(accelerated, z)
    decode(accelerated.to("meta"), z.to("meta"))
    assert len(fused_methods) == 2


@pytest.mark.parametrize("use_tiling", [False, True])
def test_a_wan_decode_is_not_checked_for_each_chunk_or_tile(use_tiling, monkeypatch):
    vae, names, inspect_instance = build_pair(lambda: build_tiled_vae("wan21"))[1], [], patch_module.inspect_instance
    vae.use_tiling = use_tiling
    monkeypatch.setattr(
        patch_module, "inspect_instance", lambda *args: names.append(args[2]) or inspect_instance(*args)
    )
    decode(vae, make_latents(10, 7, 7))
    assert names == ["_decode", "tiled_decode"][: 1 + use_tiling]


def test_a_restored_decoder_runs_its_original_code(op_calls):  # noqa: F811
    vae = build_pair(lambda: build_subject_vae("wan21"))[1]
    restore(vae.decoder)
    decode(vae, make_latents())
    assert not op_calls


@torch.no_grad()
def test_conformer_conv_module_keeps_the_same_rule():
    """A hook that changes nothing makes the module call its layers, which is the reference."""
    module = speech.randomize_weights(ConformerConvModule(speech.WIDTH, 7))
    reference = copy.deepcopy(module)
    reference.pre_norm.register_forward_hook(lambda *args: None)
    compared_count = 0
    for mutation in find_mutations(Subject(lambda: reference, lambda model: model(speech.make_features()))):
        expected = None
        with mutation.apply(reference), contextlib.suppress(RuntimeError, ValueError):
            expected = reference(speech.make_features())
        if expected is not None and not re.search("_call_layers|_check_frames", mutation.description):
            with mutation.apply(module):
                torch.testing.assert_close(
                    module(speech.make_features()), expected, atol=1e-4, rtol=0, msg=mutation.description
                )
            compared_count += 1
    assert compared_count > 40


def test_duplicate_targets_raise():
    patch = next(iter(load_patches().values()))
    with pytest.raises(ValueError, match=patch.target):
        index_patches([patch, copy.copy(patch)])


def test_a_class_of_the_same_name_in_another_module_is_not_patched():
    assert not accelerate(type("WanDecoder3d", (nn.Module,), {"__module__": "diffusers.other"})()).replaced


@torch.no_grad()
def test_a_later_layer_is_compared_in_attributes_that_only_its_parent_reads():
    """The conv module pads by its depthwise layer's `kernel_size`, so stock raises where that is not the weight's."""
    subject = SPEECH_SUBJECTS["wav2vec2-bert-encoder"]
    accelerate(encoder := subject.build())
    encoder.layers[-1].conv_module.depthwise_conv.kernel_size = (2,)
    with pytest.raises(RuntimeError, match="must match the size"):
        subject.run(encoder)


@torch.no_grad()
def test_a_replaced_getattr_applies_to_a_fused_layers_own_tensors(monkeypatch):
    subject = SPEECH_SUBJECTS["gemma3n-layer"]
    stock, accelerated = build_pair(subject.build)
    cls = next(type(module) for module in stock.modules() if type(module).__name__.endswith("ConformerBlock"))

    def get_lower_limit(layer, name):
        return torch.tensor(0.125) if name == "gradient_clipping" else nn.Module.__getattr__(layer, name)

    monkeypatch.setattr(cls, "__getattr__", get_lower_limit)
    assert_relative_error_within(subject.run(accelerated), subject.run(stock), TOLERANCE)
