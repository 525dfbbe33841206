"""The configs and changes with which parts of a whole encoder keep their original code."""

import sys

import pytest
import torch
from torch import nn

from avkernels import accelerate
from avkernels.integrations.speech.attention import AttentionLayout
from tests.asr import models
from tests.asr.fused_encoders import FAMILIES
from tests.asr.models import FRAMES, make_features, valid_frames
from tests.asr.test_encoders import TOLERANCE, compare_with_stock
from tests.assertions import (
    assert_relative_error_within,
)
from tests.integrations.mutations import wrap_attribute, wrap_function

pytestmark = pytest.mark.usefixtures("no_grad")


FUSED_CONFIGS = [
    ("parakeet", {"attention_bias": False, "scale_input": False, "hidden_act": "gelu"}),
    ("parakeet", {"subsampling_factor": 2}),
    ("parakeet", {"subsampling_factor": 8}),
    ("nemotron", {"sliding_window": 4, "default_num_lookahead_tokens": 0}),
    ("wav2vec2-bert", {"position_embeddings_type": "relative"}),
    ("wav2vec2-bert", {"num_attention_heads": 16}),
    ("seamless-v2", {"speech_encoder_chunk_size": 4, "speech_encoder_left_chunk_num": 1}),
    ("seamless-v2", {"speech_encoder_chunk_size": 4, "speech_encoder_left_chunk_num": -1}),
    ("nemo", {"use_pytorch_sdpa": True, "untie_biases": False}),
    ("nemo", {"causal_downsampling": True, "subsampling_factor": 8}),
    ("nemo", {"subsampling": "striding"}),
    ("nemo", {"att_context_size": [3, 1]}),
    ("nemo", {"self_attention_model": "rel_pos_local_attn", "att_context_size": [2, 2]}),
    ("nemo", {"att_context_size": [-1, 0]}),
    ("nemo", {"att_context_size": [4, 1], "att_context_style": "chunked_limited"}),
    ("nemo", {"att_context_size": [-1, 2], "att_context_style": "chunked_limited"}),
    ("nemo", {"att_context_size": [4, 2, 2], "att_context_style": "chunked_limited_with_rc"}),
    ("nemo", {"reduction": "pooling", "reduction_factor": 2, "reduction_position": 0}),
]
ORIGINAL_CONFIGS = [
    ("parakeet", {"hidden_size": 272}),
    ("wav2vec2-bert", {"attn_implementation": "eager"}),
    ("wav2vec2-bert", {"position_embeddings_type": "rotary"}),
    ("wav2vec2-conformer", {"position_embeddings_type": None}),
    ("seamless-v2", {"speech_encoder_chunk_size": 4, "speech_encoder_left_chunk_num": 1}),
    ("nemo", {"att_context_size": [3, 2, 1], "att_context_style": "chunked_limited_with_rc"}),
    ("nemo", {"self_attention_model": "abs_pos"}),
    ("nemo", {"self_attention_model": "rel_pos_local_attn", "att_context_size": [3, 2]}),
]


@pytest.mark.parametrize(("name", "config"), FUSED_CONFIGS, ids=str)
def test_fused_config(name, config, fused_layers):
    compare_with_stock(name, FAMILIES[name].build(**config), "no mask" if name == "seamless-v2" else "prefix")
    assert len(fused_layers) == 2


@pytest.mark.parametrize(("name", "config"), ORIGINAL_CONFIGS, ids=str)
def test_config_that_keeps_the_original_layers(name, config, fused_layers):
    compare_with_stock(name, FAMILIES[name].build(**config))
    assert not fused_layers


def test_an_adapter_that_reads_padded_frames_matches_stock(fused_layers):
    sizes = {"feature_projection_input_dim": models.WIDTH, "output_hidden_size": models.WIDTH}
    model = models.build_wav2vec2("wav2vec2_bert", "Wav2Vec2Bert", "Model", add_adapter=True, **sizes)
    compare_with_stock("wav2vec2-bert", model)
    assert len(fused_layers) == 2


def test_hidden_states_keep_the_fused_attention(fused_layers):
    sizes = {"feature_projection_input_dim": models.WIDTH}
    model = models.build_wav2vec2("wav2vec2_bert", "Wav2Vec2Bert", "Model", **sizes)
    expected = model(make_features(), valid_frames(), output_hidden_states=True).hidden_states
    accelerate(model)
    actual = model(make_features(), valid_frames(), output_hidden_states=True).hidden_states
    assert_relative_error_within(torch.cat(actual), torch.cat(expected), TOLERANCE)
    assert len(fused_layers) == 2


def test_attention_weights_are_the_originals(fused_layers):
    model = FAMILIES["parakeet"].build(attn_implementation="eager")
    expected = model(make_features(), output_attentions=True).attentions
    accelerate(model)
    actual = model(make_features(), output_attentions=True).attentions
    assert_relative_error_within(torch.cat(actual), torch.cat(expected), TOLERANCE)
    assert not fused_layers


def _hide_first_key(kwargs):
    name = next(name for name in ("attention_mask", "att_mask", "mask") if name in kwargs)
    mask = kwargs[name].clone()
    mask[..., 1:, 0] = name != "attention_mask"  # NeMo's masks are True on hidden keys
    return kwargs | {name: mask}


def _add_mask_hook(module):
    module.register_forward_pre_hook(lambda _, args, kwargs: (args, _hide_first_key(kwargs)), with_kwargs=True)


def _wrap_forward(module):
    module.forward = lambda *args, **kwargs: type(module).forward(module, *args, **_hide_first_key(kwargs))


@pytest.mark.parametrize("change", [_add_mask_hook, _wrap_forward])
@pytest.mark.parametrize("path", ["layers.1", "layers.1.self_attn"])
@pytest.mark.parametrize("name", ["parakeet", "wav2vec2-bert", "nemo"])
def test_a_mask_changed_inside_the_encoder_is_used(name, path, change, fused_layers):
    model = FAMILIES[name].build()
    change(model.get_submodule(path))
    compare_with_stock(name, model)
    assert len(fused_layers) == 1


def _add_lora(model, path):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=[path], init_lora_weights=False), model)


def _add_hook(model, path):
    model.get_submodule(path).register_forward_hook(lambda module, args, y: y * 2)


def _enable_training(model, path):
    model.get_submodule(path).train()


LAYER_CHANGES = [
    ("parakeet", _add_lora, "layers.0.self_attn.q_proj", 2),
    ("parakeet", _add_lora, "layers.0.self_attn.relative_k_proj", 1),
    ("parakeet", _add_hook, "layers.0", 2),
    ("parakeet", _add_lora, "layers.1.feed_forward2.linear2", 2),
    ("parakeet", _add_hook, "layers.0.conv", 2),
    ("parakeet", _add_hook, "layers.0.norm_conv", 1),
    ("parakeet", _add_hook, "subsampling", 2),
    ("parakeet", _enable_training, "layers.0.self_attn", 1),
    ("parakeet", _enable_training, "layers.1.conv.norm", 2),
    ("wav2vec2-bert", _add_hook, "layers.0.self_attn.linear_k", 2),
    ("wav2vec2-bert", _add_hook, "layers.0.self_attn.distance_embedding", 1),
    ("seamless", _add_lora, "layers.0.self_attn.linear_pos", 2),
    ("seamless", _enable_training, "", 0),
    ("nemo", _enable_training, "layers.0.self_attn.dropout", 1),
]


@pytest.mark.parametrize(("name", "change", "path", "fused_count"), LAYER_CHANGES)
def test_layers_that_stay_fused_after_a_change(name, change, path, fused_count, fused_layers):
    model = FAMILIES[name].build()
    change(model, path)
    compare_with_stock(name, model)
    assert len(fused_layers) == fused_count


def _replace_attention_entry(monkeypatch):
    registry = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    monkeypatch.setitem(registry._local_mapping, "sdpa", wrap_function(registry["sdpa"]))


def _replace_mask_entry(monkeypatch):
    registry = sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS
    make_mask = registry["sdpa"]
    monkeypatch.setitem(registry._local_mapping, "sdpa", lambda **kwargs: make_mask(**kwargs).tril())


def _replace_bias_helper(monkeypatch):
    code = sys.modules["transformers.integrations.sdpa_attention"]
    monkeypatch.setattr(code, "create_position_bias_mask", wrap_function(code.create_position_bias_mask))


def _replace_functional(monkeypatch):
    function = wrap_function(nn.functional.scaled_dot_product_attention)
    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", function)


@pytest.mark.parametrize(
    "change", [_replace_attention_entry, _replace_mask_entry, _replace_bias_helper, _replace_functional]
)
def test_a_replaced_sdpa_function_runs(change, monkeypatch, fused_layers):
    model = FAMILIES["wav2vec2-bert"].build()
    change(monkeypatch)
    compare_with_stock("wav2vec2-bert", model)
    assert not fused_layers


def test_a_layer_called_outside_its_encoder_runs_the_original(fused_layers):
    model, mask = FAMILIES["wav2vec2-bert"].build(), torch.ones(FRAMES, FRAMES, dtype=torch.bool).tril()[None, None]
    expected = model.layers[0](make_features(), mask)
    accelerate(model)
    assert_relative_error_within(model.layers[0](make_features(), mask), expected, TOLERANCE)
    assert not fused_layers


def test_a_change_to_a_late_layer_wastes_one_call_at_most(fused_layers):
    def list_layer_kinds():
        fused_layers.clear()
        model(make_features(), valid_frames())
        return ["replay" if call is None else "padded" if call.offsets is None else "packed" for call in fused_layers]

    model = FAMILIES["parakeet"].build(3)
    accelerate(model)
    with model.layers[2].self_attn.o_proj.register_forward_hook(lambda *args: None):
        assert list_layer_kinds() == ["packed", "replay", "padded", "replay", "padded"]
        assert list_layer_kinds() == ["replay", "replay", "padded"]  # the first layer's recording is cached
    assert list_layer_kinds() == ["packed", "replay", "replay"]


@pytest.mark.parametrize("error_type", [TypeError, ValueError])
@pytest.mark.parametrize("name", ["parakeet", "nemotron"])
def test_an_error_in_fused_code_raises(name, error_type, monkeypatch):
    def raise_error(*args, **kwargs):
        raise error_type("injected")

    model = FAMILIES[name].build()
    accelerate(model)
    FAMILIES[name].call(model, make_features(), valid_frames())
    monkeypatch.setattr(AttentionLayout, "run_module", raise_error)
    with pytest.raises(error_type, match="injected"):
        FAMILIES[name].call(model, make_features(), valid_frames())


def test_the_report_names_the_encoder_and_its_original_blocks():
    model = FAMILIES["parakeet"].build()
    _add_hook(model, "layers.1.norm_out")
    entry = accelerate(model).replaced[0]
    assert (entry.kind, entry.reason) == (
        "ParakeetEncoder",
        "original code in 1 of its blocks: layers.1.norm_out has a hook",
    )


@pytest.mark.parametrize("name", ["parakeet", "wav2vec2-bert"])
def test_an_encoder_compiles_to_one_graph_and_follows_later_changes(name):
    family, graphs = FAMILIES[name], []
    stock, model = family.build(1), family.build(1)
    accelerate(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph.code) or graph)

    def compare_outputs():
        actual, expected = (family.call(each, make_features(), valid_frames()) for each in (compiled, stock))
        assert_relative_error_within(actual, expected, TOLERANCE)

    compare_outputs()
    for each in (model, stock):
        _add_mask_hook(each.layers[0])
    with wrap_attribute(nn.functional, "scaled_dot_product_attention"):
        compare_outputs()
    assert ["avkernels.relative_position_attention" in code for code in graphs] == [True, False]
