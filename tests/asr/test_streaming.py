"""Convolution modules that carry a cache between chunks, against their real classes."""

import copy

import pytest
import torch

from avkernels import accelerate, restore
from tests.asr import models
from tests.asr.models import CHUNK_SIZES, STREAMS, make_features, valid_frames
from tests.assertions import assert_relative_error_within, assert_same_bits
from tests.integrations.mutations import set_attribute, wrap_attribute

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("name", STREAMS)
def test_stream_in_16_bits(name, backend, device, half, fused_calls):
    family = STREAMS[name]
    module, x, valid = family.build().to(device, half), make_features(device, half), valid_frames(device)
    expected = family.call(copy.deepcopy(module).cpu().double(), x.cpu().double(), valid.cpu())
    accelerate(module)
    assert_relative_error_within(family.call(module, x, valid), expected, 1e-2)
    assert len(fused_calls) == len(CHUNK_SIZES)


@pytest.mark.parametrize("uses_autocast", [False, True], ids=["dtype", "autocast"])
@pytest.mark.parametrize("name", STREAMS)
def test_lower_precision_keeps_the_original_dtypes(name, uses_autocast, fused_calls):
    family = STREAMS[name]
    module = family.build()
    with torch.autocast("cpu", enabled=uses_autocast):
        expected = family.call(module, make_features(), valid_frames())
        accelerate(module, dtype=None if uses_autocast else torch.bfloat16)
        actual = family.call(module, make_features(), valid_frames())
    assert (actual.dtype, len(fused_calls)) == (expected.dtype, len(CHUNK_SIZES))
    assert_relative_error_within(actual, expected, 2e-2)


@pytest.mark.parametrize("name", STREAMS)
def test_gradients_flow_through_the_cache(name, fused_calls):
    @torch.enable_grad()
    def compute_gradient():
        x = make_features().requires_grad_()
        return torch.autograd.grad(STREAMS[name].call(module, x, valid_frames()).square().sum(), x)[0]

    module = STREAMS[name].build()
    expected = compute_gradient()
    accelerate(module)
    assert_relative_error_within(compute_gradient(), expected, 1e-4, axes=())
    assert len(fused_calls) == len(CHUNK_SIZES)


@pytest.mark.parametrize("name", STREAMS)
def test_stream_compiles_without_a_graph_break(name):
    family, graphs = STREAMS[name], []
    module = family.build()
    expected = family.call(module, make_features(), valid_frames())
    accelerate(module)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_relative_error_within(family.call(compiled, make_features(), valid_frames()), expected, 1e-5)
    assert {"avkernels.conformer_conv_module_streaming" in graph.code for graph in graphs} == {True}


def test_nemotron_encoder_alternates_between_fused_and_original_chunks(fused_calls):
    def run_stream(prepare_chunk):
        caches, outputs = {}, []
        for index, chunk in enumerate(make_features().split([9, 4, 4, 4], 1)):
            prepare_chunk(index)
            result = model(chunk, use_cache=True, num_lookahead_tokens=1, **caches)
            caches = {name: result[name] for name in ("cache", "past_key_values", "padding_cache") if name in result}
            outputs.append(result.last_hidden_state)
        return torch.cat(outputs, 1)

    model = models.build_nemotron("", subsampling_factor=2)
    expected = run_stream(lambda index: None)
    actual = run_stream(lambda index: restore(model) if index == 1 else accelerate(model))
    assert_relative_error_within(actual, expected, 1e-4)
    assert len(fused_calls) == 6


def test_nemotron_cache_keeps_its_address():
    module, cache = models.build_nemotron(), models.make_nemotron_cache()
    accelerate(module)
    module(make_features(), padding_cache=cache)
    (layer,) = cache.layers.values()
    address = layer.cache.data_ptr()
    module(make_features(), padding_cache=cache)
    assert layer.cache.data_ptr() == address


CACHE_CHANGES = {
    "cache class": lambda cache, layer: wrap_attribute(type(cache), "update"),
    "cache instance": lambda cache, layer: wrap_attribute(cache, "update"),
    "layer class": lambda cache, layer: wrap_attribute(type(layer), "update"),
    "layer instance": lambda cache, layer: wrap_attribute(layer, "update"),
    "reset layer": lambda cache, layer: set_attribute(layer, "is_initialized", False),
    "layer padding": lambda cache, layer: set_attribute(layer, "left_pad", 1),
}


@pytest.mark.parametrize("change", CACHE_CHANGES)
def test_a_changed_nemotron_cache_is_left_to_the_original(change, fused_calls):
    def run_second_chunk(cache):
        with CACHE_CHANGES[change](cache, *cache.layers.values()):
            return module(make_features(), padding_cache=cache)

    module, cache = models.build_nemotron(), models.make_nemotron_cache()
    module(make_features(), padding_cache=cache)
    expected = run_second_chunk(copy.deepcopy(cache))
    accelerate(module)
    assert_same_bits(run_second_chunk(cache), expected)
    assert not fused_calls


@pytest.mark.parametrize(
    "options", [{"conv_context_size": [8, 0], "cache_drop_size": 2}, {"conv_context_size": [6, 2]}], ids=str
)
def test_a_nemo_cache_with_lookahead_is_left_to_the_original(options, fused_calls):
    module, cache = models.build_nemo(**options), make_features()[:, : options["conv_context_size"][0]].mT
    expected = module(make_features(), cache=cache)
    accelerate(module)
    for actual, reference in zip(module(make_features(), cache=cache), expected, strict=True):
        assert_same_bits(actual, reference)
    assert not fused_calls


def test_cache_aware_nemo_encoder(fused_calls):
    def run_stream():
        caches, outputs = model.get_initial_cache_state(batch_size=3), []
        for chunk in make_features()[:, :20].split(10, 1):
            y, _, *caches = model.cache_aware_stream_step(chunk.mT, torch.tensor([10, 10, 7]), *caches)
            outputs += [y, *caches[:2]]
        return outputs

    model = models.build_nemo_encoder(
        att_context_size=[4, 1],
        att_context_style="chunked_limited",
        conv_context_size="causal",
        conv_norm_type="layer_norm",
        causal_downsampling=True,
    )
    expected = run_stream()
    accelerate(model)
    torch.testing.assert_close(run_stream(), expected, rtol=0, atol=1e-4)
    assert len(fused_calls) == 4
