"""Layers that their encoder's original code calls one by one, against their real classes."""

import copy

import pytest
import torch
from torch import nn

from avkernels import accelerate
from avkernels.dispatch.plan import Plan
from avkernels.ops.operator import clear_launcher_cache
from avkernels.ops.replay import LaunchRecording
from avkernels.ops.rowwise import transform_rows
from perf.asr import Float64Mode
from perf.timing import capture_graph
from tests.asr.fused_encoders import FAMILIES, LAYER_FAMILIES
from tests.asr.test_encoders import SyncCounter, make_long_inputs
from tests.assertions import assert_relative_error_within, call_with_poisoned_memory, compute_relative_error

pytestmark = pytest.mark.usefixtures("no_grad")
TOLERANCE = 1e-4
REPLAYED = ["fused", "replayed", "replayed"]


def make_inputs(device="cpu", dtype=torch.float32):
    """The frames fill no whole number of blocks, and some blocks hold only padding."""
    x, valid = make_long_inputs(device, dtype)
    return x[:, :77], valid[:, :77]


def list_layers(model):
    return next(child for child in model.children() if isinstance(child, nn.ModuleList))


def compare_with_stock(family, model):
    expected = family.call(model, *make_inputs())
    accelerate(model)
    assert_relative_error_within(family.call(model, *make_inputs()), expected, TOLERANCE)


@pytest.mark.parametrize("name", [*LAYER_FAMILIES, "wav2vec2-conformer", "seamless"])
def test_later_layers_replay_the_first(name, layer_calls):
    family = (FAMILIES | LAYER_FAMILIES)[name]
    compare_with_stock(family, family.build(3))
    has_other_first_layer = name.startswith(("granite5-subsampling", "torchaudio"))  # in its stride, or its input's
    assert layer_calls == (["fused", "fused", "replayed"] if has_other_first_layer else REPLAYED)


def _scale_weights(model):
    for weight in model.parameters():
        weight.data.mul_(1.5)


def _change_list_in_place(model):
    list_layers(model)[0].conv_residual_weights[1] = 0.25


def _change_config(model):
    model.config.attention_invalid_logits_value = 1.0


@pytest.mark.parametrize(
    ("name", "change", "is_replayed"),
    [
        ("torchaudio", _scale_weights, True),
        ("lasr", _change_list_in_place, False),
        ("gemma4", _change_config, False),
    ],
)
def test_a_later_call_replays_the_first_layer_unless_a_setting_has_changed(name, change, is_replayed, monkeypatch):
    def record_and_count(recording, function):
        recordings.append(recording)
        return record_calls(recording, function)

    family, recordings, record_calls = LAYER_FAMILIES[name], [], LaunchRecording.record_calls
    stock, model = family.build(1), family.build(1)
    for each in (stock, model) if name == "lasr" else ():
        list_layers(each)[0].conv_residual_weights = [2.0, 1.0]  # as a config that is read from JSON gives them
    accelerate(model)
    family.call(model, *make_inputs())
    monkeypatch.setattr(LaunchRecording, "record_calls", record_and_count)
    for each in (stock, model):
        change(each)
    x, valid = (tensor.flip(0) for tensor in make_inputs())
    family.call(model, *make_inputs())
    assert len(recordings) == (not is_replayed)
    assert_relative_error_within(family.call(model, x, valid), family.call(stock, x, valid), TOLERANCE)


def measure_errors(name, device, dtype):
    """Return the errors of the original and of fused code."""
    family, (x, valid) = LAYER_FAMILIES[name], make_inputs(device, dtype)
    model = family.build(3).to(device, dtype)
    exact_model = copy.deepcopy(model).to("cpu", torch.float64)
    with Float64Mode():
        expected = family.call(exact_model, x.to("cpu", torch.float64), valid.cpu())
    stock = family.call(model, x, valid)
    accelerate(model)
    actual = call_with_poisoned_memory(family.call, model, x, valid)
    # On a GPU, the original's own result for a block of padding can differ from the CPU's.
    assert actual.dtype == stock.dtype and compute_relative_error(actual, stock) < 0.03
    return [compute_relative_error(y.cpu(), expected) for y in (stock, actual)]


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYER_FAMILIES)
def test_layers_in_16_bits(name, backend, device, half, layer_calls):
    stock_error, error = measure_errors(name, device, half)
    assert error <= 1.1 * stock_error and layer_calls[-1] == "replayed"


@pytest.mark.hopper
@pytest.mark.parametrize("name", LAYER_FAMILIES)
def test_layers_in_float32(name, default_backend, device, layer_calls):
    stock_error, error = measure_errors(name, device, torch.float32)
    assert error <= 1.25 * stock_error and layer_calls[-1] == "replayed"  # both are a few ulps at this width


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", LAYER_FAMILIES)
def test_replayed_layers_give_the_bits_of_recorded_ones(name, dtype, default_backend, device, monkeypatch, layer_calls):
    family, (x, valid) = LAYER_FAMILIES[name], make_inputs(device, dtype)
    accelerate(model := family.build(4).to(device, dtype))
    family.call(model, x.neg(), valid.flip(0))
    actual = call_with_poisoned_memory(family.call, model, x, valid)
    assert layer_calls[-1] == "replayed"
    monkeypatch.setattr(LaunchRecording, "replay_calls", lambda *arguments: None)
    assert_relative_error_within(actual, family.call(model, x, valid), 0)


@pytest.mark.parametrize("uses_autocast", [False, True])
@pytest.mark.parametrize("name", LAYER_FAMILIES)
def test_lower_precision_keeps_the_original_dtype(name, uses_autocast, device, layer_calls):
    family, inputs = LAYER_FAMILIES[name], make_inputs(device)
    model = family.build(1).to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=uses_autocast):
        expected = family.call(model, *inputs)
        accelerate(model, dtype=None if uses_autocast else torch.bfloat16)
        actual = family.call(model, *inputs)
    assert (actual.dtype, layer_calls) == (expected.dtype, ["fused"])
    assert 1e-4 < compute_relative_error(actual, expected) < 3e-2


def _change_epsilon(layer):
    norm = [module for module in layer.modules() if "Norm" in type(module).__name__][-1]
    norm.eps = norm.variance_epsilon = 0.5


def _hook_linear(layer):
    next(module for module in layer.modules() if isinstance(module, nn.Linear)).register_forward_hook(
        lambda module, inputs, output: 2 * output
    )


def _hook_layer(layer):
    layer.register_forward_hook(lambda module, inputs, output: output.flip(1))


def _transpose_weight(layer):
    weight = next(weight for weight in layer.parameters() if weight.dim() == 2)
    weight.data = weight.data.T.contiguous().T


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("change", [_change_epsilon, _hook_linear, _hook_layer, _transpose_weight])
@pytest.mark.parametrize("name", ["granite", "gemma3n"])
def test_a_layer_that_differs_is_not_replayed(name, change, index, layer_calls):
    model = LAYER_FAMILIES[name].build(3)
    change(list_layers(model)[index])
    compare_with_stock(LAYER_FAMILIES[name], model)
    assert layer_calls.count("replayed") <= 1


def test_ops_that_a_compile_runs_are_not_recorded(layer_calls, monkeypatch):
    def warm_up_and_load(plan):
        if not is_nested:
            is_nested.append(True)
            transform_rows(torch.ones(1, 1, 8))
            is_nested.clear()
        return load_launcher(plan)

    is_nested, load_launcher = [], Plan.load_launcher
    monkeypatch.setattr(Plan, "load_launcher", warm_up_and_load)
    clear_launcher_cache()
    compare_with_stock(LAYER_FAMILIES["lasr"], LAYER_FAMILIES["lasr"].build(3))
    assert layer_calls == REPLAYED


def test_each_layer_has_its_own_local_mask(layer_calls):
    model = LAYER_FAMILIES["gemma3n"].build(3)
    model.conformer[2].attention.attn.local_causal_valid_mask.data[:, 1] = False
    compare_with_stock(LAYER_FAMILIES["gemma3n"], model)
    assert layer_calls == REPLAYED


def test_a_mask_changed_between_layers_is_used(layer_calls):
    model = LAYER_FAMILIES["phi4"].build(3)
    model.encoders[1].register_forward_pre_hook(lambda module, inputs: (inputs[0], inputs[1].mul_(30)))
    compare_with_stock(LAYER_FAMILIES["phi4"], model)
    assert layer_calls == ["fused"] * 3


@pytest.mark.parametrize("name", ["granite", "granite5", "gemma3n", "gemma4-clipped", "torchaudio", "fastspeech2"])
def test_no_host_sync_is_added(name, layer_calls):
    family, counts = LAYER_FAMILIES[name], []
    model = family.build(2)
    for _ in range(2):
        family.call(model, *make_inputs())
        with SyncCounter() as counter:
            family.call(model, *make_inputs())
        counts.append(counter.count)
        accelerate(model)
    assert counts[1] <= counts[0] and layer_calls


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["granite", "granite5", "gemma3n"])
def test_a_cuda_graph_reads_changed_inputs_and_weights(name, default_backend, device):
    family, (x, valid) = LAYER_FAMILIES[name], make_inputs(device, torch.bfloat16)
    accelerate(model := family.build(3).to(device, torch.bfloat16))
    replay_graph = capture_graph(lambda: family.call(model, x, valid))
    for tensor in (x, next(weight for weight in list_layers(model)[2].parameters() if weight.dim() == 2)):
        tensor.data.neg_()
    assert_relative_error_within(replay_graph(), family.call(model, x, valid), 0)


@pytest.mark.parametrize("name", [name for name in LAYER_FAMILIES if not name.startswith(("granite5", "granite-"))])
def test_a_layer_compiles_to_one_graph(name):
    family, graphs, calls = LAYER_FAMILIES[name], [], []
    (layer,) = list_layers(model := family.build(1))
    handle = layer.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    family.call(model, *make_inputs())
    (args, kwargs, expected), _ = calls[0], handle.remove()
    accelerate(model)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    actual = compiled(*args, **kwargs)
    assert_relative_error_within(*[y[0] if type(expected) is tuple else y for y in (actual, expected)], TOLERANCE)
    assert graphs[0].code.count("avkernels.linear") >= (3 if name.startswith("fastspeech2") else 6)
