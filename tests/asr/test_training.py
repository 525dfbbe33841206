"""Accelerated convolution modules in training mode, against their real classes."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

from avkernels import accelerate, use_backend
from tests.asr import models
from tests.asr.models import CONV_MODULES, ENCODERS, make_features, valid_frames
from tests.assertions import assert_relative_error_within, assert_same_bits, compute_relative_error

HALF = torch.bfloat16 if torch.cuda.is_available() else torch.float16


def run_step(call, module, x):
    """Return the output, the gradients and the buffers, by name."""
    torch.manual_seed(0)
    y = call(module, x.requires_grad_(), valid_frames(x.device))
    y.backward(make_features(x.device)[:, : y.shape[1]].flip(2).bfloat16().to(y.dtype))
    grads = {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None}
    return {"y": y, "x": x.grad} | grads | dict(module.named_buffers())


def assert_steps_match(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if value.double().abs().max() > 1e-3:  # a bias before a BatchNorm has a gradient of rounding errors
            assert_relative_error_within(actual[name], value, tolerance, axes=())


def build_training_module(name):
    module = CONV_MODULES[name].build().train()
    for layer in module.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.25
    return module


@pytest.mark.parametrize("name", CONV_MODULES)
def test_step_matches_stock_with_the_same_seed(name, fused_calls):
    call, module, stock = CONV_MODULES[name].call, build_training_module(name), build_training_module(name)
    assert len(accelerate(module).replaced) == 1
    assert_steps_match(run_step(call, module, make_features()), run_step(call, stock, make_features()), 1e-4)
    assert len(fused_calls) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["parakeet", "wav2vec2-bert", "torchaudio", "gemma4-clipped", "phi4"])
def test_error_under_autocast_is_within_that_of_eager(name, device, fused_calls):
    call, stock = CONV_MODULES[name].call, CONV_MODULES[name].build().train().to(device)
    for layer in stock.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    module, exact = copy.deepcopy(stock), run_step(call, copy.deepcopy(stock).double(), make_features(device).double())
    accelerate(module)
    with use_backend("triton"), torch.autocast("cuda", HALF):
        actual, eager = (run_step(call, each, make_features(device)) for each in (module, stock))
    assert (len(fused_calls), actual["y"].dtype) == (1, eager["y"].dtype)
    for key in [key for key in exact if exact[key].double().abs().max() > 1e-3]:
        errors = [compute_relative_error(step[key], exact[key]) for step in (actual, eager)]
        assert errors[0] <= 1.5 * errors[1], key


def test_kernels_drop_the_elements_that_stock_drops(device, fused_calls):
    module, x = build_training_module("wav2vec2-bert").to(device, HALF), make_features(device, HALF)
    expected = run_step(CONV_MODULES["wav2vec2-bert"].call, copy.deepcopy(module), x.clone())
    accelerate(module)
    with use_backend("triton"):
        actual = run_step(CONV_MODULES["wav2vec2-bert"].call, module, x)
    assert len(fused_calls) == 1 and torch.equal(actual["y"] == 0, expected["y"] == 0)
    assert_steps_match(actual, expected, 3e-2)


def test_whole_encoder_follows_the_loss_curve_of_stock(fused_calls):
    def train_encoder(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
        for _ in range(4):
            torch.manual_seed(0)
            loss = (
                ENCODERS["parakeet"].call(model, make_features(), valid_frames()) - make_features()[:, :11]
            ).square()
            optimizer.zero_grad()
            loss.mean().backward()
            optimizer.step()
            losses.append(loss.mean().detach())
        return torch.stack(losses)

    model, stock = (models.build_parakeet("ParakeetEncoder", **_ENCODER_CONFIG).train() for _ in range(2))
    for each in (model, stock):
        each.gradient_checkpointing_enable()
    accelerate(model)
    actual, expected = train_encoder(model), train_encoder(stock)
    assert_relative_error_within(actual, expected, 1e-4)
    assert expected[-1] < expected[0] and len(fused_calls) == 16


_ENCODER_CONFIG = {"num_mel_bins": models.WIDTH, "subsampling_factor": 2, "layerdrop": 0.0}


def _shard_module(module):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(module, mesh=distributed.device_mesh.init_device_mesh("cpu", (1,)))


WRAPPERS = {
    "checkpoint": lambda module: lambda x: checkpoint(module, x, use_reentrant=False),
    "compile": lambda module: torch.compile(module, backend="aot_eager", fullgraph=True),
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp2": _shard_module,
}


@pytest.fixture
def process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_module_matches_wrapped_stock(wrapper, process_group, fused_calls):
    steps, modules = [], [build_training_module("wav2vec2-conformer") for _ in range(2)]
    accelerate(modules[0])
    for module in modules:
        wrapped = WRAPPERS[wrapper](module)
        step = run_step(lambda module, x, valid, wrapped=wrapped: wrapped(x), module, make_features())
        steps.append({name: getattr(value, "full_tensor", value.detach)() for name, value in step.items()})
    assert_steps_match(*steps, 1e-4)
    assert fused_calls


@pytest.mark.gpu
def test_float32_trains_on_the_original_code(device, fused_calls):
    module, x = models.build_parakeet().train().to(device), make_features(device)
    expected = module(x)
    accelerate(module)
    assert_same_bits(module(x), expected)
    assert not fused_calls
