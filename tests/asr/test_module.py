"""avkernels.nn.ConformerConvModule."""

import pytest
import torch
import torch.nn.functional as F

from avkernels import ConformerOptions
from avkernels.nn import ConformerConvModule
from tests.asr.models import LENGTHS, WIDTH, make_features, randomize_weights, valid_frames
from tests.assertions import assert_relative_error_within

OPTIONS = [
    ConformerOptions(),
    ConformerOptions("rms", "causal", "rms", 0.1, "gelu"),
    ConformerOptions("none", (2, 4), "layer", 0.1, "silu", False),
    ConformerOptions("layer", "causal", "none", activation="swoosh_r"),
]


def build_module(options=OPTIONS[0]):
    return randomize_weights(
        ConformerConvModule(WIDTH, 7, inner_channels=48, depthwise_bias=True, eps=0.2, options=options)
    )


def add_hook(module):
    module.depthwise_conv.register_forward_hook(lambda *args: None)
    return module


def call_layers(module, x):
    h = F.glu(module.pointwise_conv1(module.pre_norm(x).mT), dim=1)
    return x + module.pointwise_conv2(F.silu(module.mid_norm(module.depthwise_conv(F.pad(h, (3, 3)))))).mT


@pytest.mark.parametrize("training", [False, True])
def test_output_statistics_and_gradients_are_those_of_its_layers(training, fused_calls):
    module, reference = build_module().train(training), build_module().train(training)
    actual, expected = module(make_features()), call_layers(reference, make_features())
    assert len(fused_calls) == 1
    assert_relative_error_within(actual, expected, 1e-5)
    assert_relative_error_within(module.mid_norm.running_mean, reference.mid_norm.running_mean, 1e-5)
    for y in (actual, expected):
        y.square().sum().backward()
    assert_relative_error_within(module.pointwise_conv1.weight.grad, reference.pointwise_conv1.weight.grad, 1e-4)


def test_a_batch_norm_without_running_statistics_takes_the_batch_s():
    module = build_module()
    module.mid_norm = torch.nn.BatchNorm1d(48, track_running_stats=False).eval()
    assert_relative_error_within(module(make_features()), call_layers(module, make_features()), 1e-5)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("frames", [{}, {"lengths": torch.tensor(LENGTHS)}, {"mask": valid_frames().flip(1)}])
def test_both_paths_agree(options, frames, fused_calls):
    assert_relative_error_within(
        build_module(options)(make_features(), **frames),
        add_hook(build_module(options))(make_features(), **frames),
        1e-5,
    )
    assert len(fused_calls) == 1


@pytest.mark.parametrize("prepare", [lambda module: module, add_hook], ids=["fused", "layers"])
def test_chunks_match_the_whole(prepare):
    module, x = prepare(build_module(OPTIONS[1])), make_features()
    cache, chunks = module.new_cache(x), []
    for chunk in x.split([1, 2, 18], dim=1):
        y, cache = module(chunk, cache=cache)
        chunks.append(y)
    assert_relative_error_within(torch.cat(chunks, dim=1), module(x), 1e-5)


def test_compiles_without_a_graph_break():
    module = build_module()
    assert_relative_error_within(
        torch.compile(module, fullgraph=True, backend="eager")(make_features()), module(make_features()), 1e-5
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernel_size": 8}, "even number of taps"),
        ({"inner_channels": 0}, "inner_channels"),
        ({"options": ConformerOptions(mid_norm="group")}, "mid_norm"),
        ({"options": ConformerOptions(activation="relu")}, "activation"),
    ],
)
def test_wrong_construction(arguments, message):
    with pytest.raises(ValueError, match=message):
        ConformerConvModule(WIDTH, **arguments)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "frames", [{"lengths": torch.tensor([3])}, {"mask": valid_frames()[:1]}, {"cache": torch.zeros(3, 6, 48)}]
)
def test_wrong_call(training, frames):
    with pytest.raises(ValueError, match=next(iter(frames))):
        build_module().train(training)(make_features(), **frames)
