"""What accelerate() and restore() guarantee for any model, shown on Parakeet."""

import copy
import gc
import inspect
import io
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from avkernels import accelerate, restore
from tests.asr import models
from tests.asr.models import ENCODERS, make_features, valid_frames
from tests.assertions import assert_relative_error_within, assert_same_bits, compute_relative_error

pytestmark = pytest.mark.usefixtures("conv_modules_only")


def run_encoder(model, dtype=torch.float32):
    torch.manual_seed(0)
    with torch.no_grad():
        return ENCODERS["parakeet"].call(model, make_features(dtype=dtype), valid_frames())


@pytest.fixture
def stock():
    return ENCODERS["parakeet"].build()


@pytest.fixture
def model(stock):
    model = copy.deepcopy(stock)
    accelerate(model)
    return model


def test_other_instances_are_untouched(model, stock, fused_calls):
    run_encoder(stock)
    run_encoder(ENCODERS["parakeet"].build())
    assert not fused_calls


def test_the_model_looks_the_same(model, stock):
    conv, original = model.layers[0].conv, stock.layers[0].conv
    assert repr(model) == repr(stock)
    assert isinstance(conv, type(original))
    assert inspect.signature(conv.forward) == inspect.signature(original.forward)


def test_one_restore_undoes_any_number_of_calls(model, stock, fused_calls):
    assert len(accelerate(model).replaced) == 2
    restore(model)
    restore(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in stock.modules()]
    assert_same_bits(run_encoder(model), run_encoder(stock))
    assert not fused_calls


def test_report(stock):
    stock.layers[1].conv.norm.train().momentum = None
    assert str(accelerate(stock.bfloat16())).splitlines() == [
        "ParakeetEncoder: 1 replaced, 1 left",
        "  replaced 1 x ParakeetEncoderConvolutionModule (layers.0.conv)",
        "  left 1 x ParakeetEncoderConvolutionModule (layers.1.conv): "
        "norm trains without an exponential average of its statistics",
    ]


def test_an_unknown_model_is_reported():
    with pytest.warns(UserWarning, match="found nothing"):
        assert accelerate(nn.Linear(2, 2)).replaced == ()


def test_wrong_arguments(stock):
    with pytest.raises(TypeError, match="model must be"):
        accelerate("nvidia/parakeet-ctc-0.6b")
    with pytest.raises(ValueError, match="dtype must be"):
        accelerate(stock, dtype="bf16")


def _save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _save_and_load])
def test_a_copy_is_accelerated_and_independent(duplicate, model, stock, fused_calls):
    model_copy = duplicate(model)
    restore(model)
    model.layers[0].conv.pointwise_conv2.weight.data.zero_()
    assert_relative_error_within(run_encoder(model_copy), run_encoder(stock), 1e-4)
    assert len(fused_calls) == 2
    restore(model_copy)
    assert_same_bits(run_encoder(model_copy), run_encoder(stock))


def test_save_pretrained_gives_a_stock_checkpoint(model, stock, tmp_path):
    model.save_pretrained(tmp_path)
    assert_same_bits(run_encoder(type(stock).from_pretrained(tmp_path)), run_encoder(stock))


def test_weights_are_freed_without_the_cycle_collector():
    module = models.build_parakeet()
    accelerate(module)
    module(make_features())
    gc.collect()
    weight = weakref.ref(module.pointwise_conv1.weight)
    del module
    assert weight() is None


CHANGES = {
    "data": lambda model: model.layers[0].conv.depthwise_conv.weight.data.mul_(2),
    "statistics": lambda model: model.layers[0].conv.norm.running_mean.data.add_(1),
    "assigned state": lambda model: model.load_state_dict(
        {key: value * 2 if ".conv." in key else value for key, value in model.state_dict().items()}, assign=True
    ),
    "new layer": lambda model: setattr(model.layers[0].conv, "activation", nn.SiLU()),
    "to": lambda model: model.to(torch.bfloat16).to(torch.float32),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_used(change, model, stock, fused_calls):
    run_encoder(model)
    CHANGES[change](model)
    CHANGES[change](stock)
    assert_relative_error_within(run_encoder(model), run_encoder(stock), 1e-4)
    assert len(fused_calls) == 4


def _apply_to_convs(change):
    return lambda model: [change(layer.conv) for layer in model.layers]


def _add_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["pointwise_conv2"], init_lora_weights=False), model)


def _quantize_conv(conv):
    conv.pointwise_conv1.qconfig = torch.ao.quantization.default_dynamic_qconfig
    conv.pointwise_conv1 = torch.ao.nn.quantized.dynamic.Conv1d.from_float(conv.pointwise_conv1)


def _add_weight_norm(conv):
    nn.utils.parametrizations.weight_norm(conv.pointwise_conv1)
    conv.pointwise_conv1.parametrizations.weight.original0.data.mul_(2)


UNSUPPORTED_CHANGES = {
    "hook": (
        _apply_to_convs(lambda conv: conv.norm.register_forward_hook(lambda m, args, y: y * 2)),
        "norm has a hook",
    ),
    "pre-hook": (
        _apply_to_convs(lambda conv: conv.activation.register_forward_pre_hook(lambda m, args: -args[0])),
        "activation has a hook",
    ),
    "lora": (_add_lora, "pointwise_conv2 is a peft"),
    "quantised": (_apply_to_convs(_quantize_conv), "pointwise_conv1 is a torch.ao"),
    "weight norm": (_apply_to_convs(_add_weight_norm), "ParametrizedConv1d"),
    "offload": (lambda model: pytest.importorskip("accelerate").cpu_offload(model, "cpu"), "offloaded"),
}


@pytest.mark.filterwarnings("ignore:.*quantized")
@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("change", UNSUPPORTED_CHANGES)
def test_an_unsupported_change_keeps_the_original_code(change, first, stock, fused_calls):
    (add, reason), model = UNSUPPORTED_CHANGES[change], copy.deepcopy(stock)
    add(stock)
    if first:
        add(model)
        assert [reason in entry.reason for entry in accelerate(model).left] == [True, True]
    else:
        accelerate(model)
        add(model)
    assert_same_bits(run_encoder(model), run_encoder(stock))
    assert not fused_calls


def test_dropout_alone_is_applied(fused_calls):
    module = models.build_wav2vec2("wav2vec2_bert", "Wav2Vec2Bert", conformer_conv_dropout=0.5)
    accelerate(module)
    module.dropout.train()
    assert (module(make_features()) == 0).float().mean() > 0.4


def test_a_global_hook_sees_every_layer(model):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: seen.append(module)):
        run_encoder(model)
    assert model.layers[0].conv.norm in seen


def test_the_op_runs_again_when_offloading_ends(model, fused_calls):
    library = pytest.importorskip("accelerate")
    library.hooks.remove_hook_from_submodules(library.cpu_offload(model, "cpu"))
    run_encoder(model)
    assert len(fused_calls) == 2


def _offload_as_a_whole(model):
    pytest.importorskip("accelerate").cpu_offload(
        model, "cpu", preload_module_classes=["ParakeetEncoderConvolutionModule"]
    )


def _add_diffusers_hook(conv):
    hooks = pytest.importorskip("diffusers.hooks")
    hooks.HookRegistry.check_if_exists_or_initialize(conv).register_hook(hooks.ModelHook(), "plain")


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    "wrap", [_offload_as_a_whole, _apply_to_convs(_add_diffusers_hook)], ids=["accelerate", "diffusers"]
)
def test_a_wrapper_around_the_module_stays_around_the_op(wrap, first, stock, fused_calls):
    expected = run_encoder(stock)
    for step in (wrap, accelerate) if first else (accelerate, wrap):
        step(stock)
    assert_relative_error_within(run_encoder(stock), expected, 1e-4)
    restore(stock)
    assert_same_bits(run_encoder(stock), expected)
    assert len(fused_calls) == 2


def test_a_forward_of_the_users_own_is_left(fused_calls):
    base = type(models.build_parakeet())

    class Renamed(base):
        pass

    class Doubled(base):
        def forward(self, x):
            return 2 * super().forward(x)

    renamed, doubled, overwritten = modules = nn.ModuleList(models.build_parakeet() for _ in range(3))
    renamed.__class__, doubled.__class__, overwritten.forward = Renamed, Doubled, torch.neg
    report = accelerate(modules)
    assert [entry.reason for entry in report.left] == [
        "Doubled.forward is not the library's own function",
        "forward is replaced on the instance",
    ]
    assert_relative_error_within(doubled(make_features()), 2 * renamed(make_features()), 1e-5)
    assert len(fused_calls) == 1


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_a_parametrisation_of_the_module_itself_can_be_removed(first, fused_calls):
    module = models.build_gemma3n()
    original, expected = type(module), module(make_features())

    def add(module):
        parametrize.register_parametrization(module, "gradient_clipping", nn.Identity())

    for step in (add, accelerate) if first else (accelerate, add):
        step(module)
    restore(module)
    assert_same_bits(module(make_features()), expected)
    parametrize.remove_parametrizations(module, "gradient_clipping")
    assert (type(module), fused_calls) == (original, [])


def test_gradients_match(model, stock, fused_calls):
    for each in (model, stock):
        (each(make_features())[0] * make_features()[:, :11]).sum().backward()
    assert len(fused_calls) == 2
    for weight, stock_weight in zip(model.layers[0].conv.parameters(), stock.layers[0].conv.parameters(), strict=True):
        assert_relative_error_within(weight.grad, stock_weight.grad, 1e-3, axes=())


@pytest.mark.parametrize("build", [models.build_parakeet, models.build_gemma3n])
def test_autocast_gives_the_original_dtype(build, fused_calls):
    module = build()
    with torch.autocast("cpu", torch.bfloat16):
        expected = module(make_features())
        accelerate(module)
        actual = module(make_features())
    assert (actual.dtype, len(fused_calls)) == (expected.dtype, 1)
    assert compute_relative_error(actual, expected) < 2e-2


def test_float32_is_kept_and_the_opt_in_is_named(stock, fused_calls):
    with pytest.warns(UserWarning, match=r"dtype=torch\.bfloat16") as warnings:
        assert "its original code" in str(accelerate(stock))
    run_encoder(stock)
    assert (len(warnings), fused_calls[0].dtype) == (1, torch.float32)


@pytest.mark.parametrize("build", [models.build_parakeet, models.build_gemma3n])
def test_dtype_lowers_only_the_arithmetic(build, fused_calls):
    module = build()
    expected = module(make_features())
    accelerate(module, dtype=torch.bfloat16)
    actual = copy.deepcopy(module)(make_features())
    assert fused_calls[0].dtype == torch.bfloat16
    assert {actual.dtype, *(weight.dtype for weight in module.parameters())} == {torch.float32}
    assert_relative_error_within(actual, expected, 1e-2)
    accelerate(module)
    assert_relative_error_within(module(make_features()), expected, 1e-5)


def test_a_compiled_module_follows_later_changes():
    module, stock = models.build_parakeet(), models.build_parakeet()
    torch.compiler.reset()
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    compiled(make_features())
    assert len(accelerate(compiled, dtype=torch.bfloat16).replaced) == 1
    assert 1e-4 < compute_relative_error(compiled(make_features()), stock(make_features())) < 1e-2
    assert compute_relative_error(compiled.train()(make_features()), stock.train()(make_features())) < 1e-2
    restore(compiled)
    assert_same_bits(compiled(make_features()), stock(make_features()))


def test_no_model_library_is_imported():
    script = (
        "import sys, torch, avkernels; avkernels.accelerate(torch.nn.Linear(1, 1));"
        "assert not {'transformers', 'diffusers', 'torchaudio', 'accelerate'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)
