"""Each family against its real class. Padded frames are compared too: a model's own masking is kept exactly."""

import copy

import pytest
import torch
from torch import nn

from avkernels import accelerate
from avkernels.integrations.hosts.transformers import speech_feed_forward
from tests.asr import models
from tests.asr.fused_encoders import FEED_FORWARD_MODULES
from tests.asr.models import CONV_MODULES, ENCODERS, make_features, make_pairwise_mask, valid_frames
from tests.assertions import assert_relative_error_within, assert_same_bits

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("name", CONV_MODULES)
def test_conv_module_in_16_bits(name, backend, device, half, fused_calls):
    family = CONV_MODULES[name]
    if name.startswith("gemma4") and half == torch.float16:
        pytest.skip("Gemma 4 clamps at the float16 maximum")
    module, x, valid = family.build().to(device, half), make_features(device, half), valid_frames(device)
    expected = family.call(copy.deepcopy(module).cpu().double(), x.cpu().double(), valid.cpu())
    assert len(accelerate(module).replaced) == 1
    actual = family.call(module, x, valid)
    assert (len(fused_calls), actual.dtype) == (1, half)
    assert_relative_error_within(actual, expected, 1e-2)


@pytest.mark.parametrize("name", ENCODERS)
def test_conv_modules_of_a_whole_encoder(name, conv_modules_only, fused_calls):
    family = ENCODERS[name]
    model = family.build()
    expected, keys = family.call(model, make_features(), valid_frames()), list(model.state_dict())
    report = accelerate(model)
    assert (len(report.replaced), report.left, list(model.state_dict())) == (2, (), keys)
    assert_relative_error_within(family.call(model, make_features(), valid_frames()), expected, 1e-4)
    assert len(fused_calls) == 2


@pytest.mark.parametrize("name", FEED_FORWARD_MODULES)
def test_feed_forward_module_in_16_bits(name, backend, device, half, fused_methods):
    module, x = FEED_FORWARD_MODULES[name].build().to(device, half), make_features(device, half)
    expected = copy.deepcopy(module).double()(x.double())
    accelerate(module)
    actual = module(x)
    assert fused_methods and actual.dtype == half
    assert_relative_error_within(actual, expected, 1e-2)


def test_fastspeech2_feed_forward_module_on_many_frames(backend, device, half, monkeypatch, fused_methods):
    monkeypatch.setattr(speech_feed_forward, "_MAX_UNFOLDED_ELEMENTS", 0)
    test_feed_forward_module_in_16_bits("fastspeech2", backend, device, half, fused_methods)


@pytest.mark.parametrize("name", CONV_MODULES)
def test_compiles_without_a_graph_break(name):
    family, graphs = CONV_MODULES[name], []
    module = family.build()
    expected = family.call(module, make_features(), valid_frames())
    accelerate(module)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_relative_error_within(family.call(compiled, make_features(), valid_frames()), expected, 1e-5)
    # Gemma 3n's clamp limit is in a buffer, whose value a graph cannot test.
    assert ("avkernels.conformer_" in graphs[0].code) == (name != "gemma3n")


@pytest.mark.parametrize("name", ["eps", "variance_epsilon"])
def test_either_name_for_an_rms_norm_s_epsilon(name):
    family = CONV_MODULES["gemma3n"]
    module = family.build()
    expected = module(make_features())
    for norm in (module.pre_layer_norm, module.conv_norm):
        vars(norm)[name] = vars(norm).pop("eps" if "eps" in vars(norm) else "variance_epsilon")
    accelerate(module)
    assert_relative_error_within(module(make_features()), expected, 1e-5)


def _make_scattered_mask():
    return torch.rand(3, 1, 21, 21, generator=torch.Generator().manual_seed(0)) < 0.05


def _build_bert(**config):
    return models.build_wav2vec2("wav2vec2_bert", "Wav2Vec2Bert", **config)


VARIANTS = {
    "parakeet without biases": (
        lambda: models.build_parakeet(convolution_bias=False),
        make_pairwise_mask(valid_frames()),
    ),
    "parakeet without a mask": (models.build_parakeet, None),
    "parakeet, additive mask": (models.build_parakeet, torch.where(make_pairwise_mask(valid_frames()), 0, -torch.inf)),
    "parakeet, asymmetric mask": (models.build_parakeet, _make_scattered_mask()),
    "parakeet, key mask": (models.build_parakeet, valid_frames()[:, None, None]),
    "bert, left padding": (_build_bert, valid_frames().flip(1)),
    "bert, float mask with holes": (_build_bert, _make_scattered_mask().any(2)[:, 0].float()),
    "bert without a mask": (lambda: _build_bert(hidden_act="gelu"), None),
    "granite5 without a mask": (models.build_granite5, None),
    "phi4, one tap": (lambda: models.build_phi4(kernel_size=1, conv_activation="gelu"), None),
    "gemma4, gelu": (lambda: models.build_gemma4(hidden_act="gelu"), None),
    "nemo, asymmetric padding": (lambda: models.build_nemo(conv_context_size=[6, 2], use_bias=False), ~valid_frames()),
    "granite, even kernel": (lambda: models.build_granite(conv_kernel_size=8), None),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name, fused_calls):
    build, mask = VARIANTS[name]
    module, args = build(), (make_features(),) if mask is None else (make_features(), mask)
    expected = module(*args)
    accelerate(module)
    assert_relative_error_within(module(*args), expected, 1e-5)
    assert len(fused_calls) == 1


def test_a_mask_that_broadcasts_is_left_to_the_original(fused_calls):
    module, mask = _build_bert(), valid_frames()[1:2]
    expected = module(make_features(), mask)
    accelerate(module)
    assert_same_bits(module(make_features(), mask), expected)
    assert not fused_calls


@pytest.mark.parametrize("uses_autocast", [False, True])
def test_gemma4_in_float16_is_left_to_the_original(uses_autocast, fused_calls):
    dtype = torch.float32 if uses_autocast else torch.float16
    module, x = models.build_gemma4().to(dtype), make_features(dtype=dtype)
    with torch.autocast("cpu", torch.float16, enabled=uses_autocast):
        expected = module(x)
        accelerate(module)
        assert_same_bits(module(x), expected)
    assert not fused_calls


def _replace_layers(module, **layers):
    for name, layer in layers.items():
        setattr(module, name, layer.eval())
    return module


UNSUPPORTED = {
    "activation is a": lambda: _build_bert(hidden_act="gelu_new"),
    "pointwise_conv1 has a bias": lambda: _replace_layers(_build_bert(), pointwise_conv1=nn.Conv1d(64, 128, 1)),
    "pointwise_conv2 is not pointwise": lambda: _replace_layers(
        _build_bert(), pointwise_conv2=nn.Conv1d(64, 64, 3, padding=1)
    ),
    "padding_mode is not": lambda: _replace_layers(
        models.build_parakeet(), depthwise_conv=nn.Conv1d(64, 64, 9, padding=4, groups=64, padding_mode="reflect")
    ),
    "keep the length": lambda: models.build_parakeet(conv_kernel_size=8),
    "no running statistics": lambda: _replace_layers(
        models.build_parakeet(), norm=nn.BatchNorm1d(64, track_running_stats=False)
    ),
    "gradient_clipping": lambda: models.build_gemma3n(gradient_clipping=0.1),
    "glu_act is a": lambda: models.build_phi4(conv_glu_type="gelu"),
    "low enough to clamp": lambda: models.build_gemma4(gradient_clipping=0.1),
    "stride is not": lambda: type(models.build_granite5())(models.build_granite5("GraniteSpeech5Encoder").config, 2),
    "InstanceNorm1d": lambda: models.build_nemo(norm_type="instance_norm"),
    "pointwise_activation is not": lambda: models.build_nemo(pointwise_activation="relu"),
    "GroupNorm": lambda: models.torchaudio_conformer(use_group_norm=True).conformer_layers[0].conv_module,
}


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_what_the_op_cannot_reproduce_is_left(reason, fused_calls):
    module = UNSUPPORTED[reason]()
    expected = module(make_features())
    (entry,) = accelerate(module).left
    assert reason in entry.reason
    assert_same_bits(module(make_features()), expected)
    assert not fused_calls
