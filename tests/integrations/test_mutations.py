"""Whatever a user changes, before or after `accelerate`, the result is that of the stock model with the same change."""

import importlib
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from avkernels import accelerate, restore
from avkernels.integrations.registry import load_patches
from avkernels.nn.layer_check import get_class_path
from avkernels.ops.operator import recording_cache
from tests.integrations.mutations import find_mutations
from tests.integrations.subject import is_installed

pytestmark = pytest.mark.filterwarnings("ignore:avkernels")
SUBJECTS = {
    name: subject
    for path in sorted(Path(__file__).parents[1].glob("*/mutation_subjects.py"))
    for name, subject in importlib.import_module(f"tests.{path.parent.name}.mutation_subjects").SUBJECTS.items()
}


@pytest.fixture(autouse=True)
def disable_mkldnn(monkeypatch):
    """Its setup costs more than these tiny convolutions."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def flatten_result(result):
    if isinstance(result, Mapping):
        return flatten_result([result[key] for key in sorted(result)])
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in flatten_result(item)]
    return [] if result is None or isinstance(result, str) else [torch.as_tensor(result).detach().cpu()]


def find_mismatch(actual, expected, tolerance):
    actual, expected = flatten_result(actual), flatten_result(expected)
    if [(y.shape, y.dtype) for y in actual] != [(y.shape, y.dtype) for y in expected]:
        return "other shapes or dtypes"
    for y, reference in zip(actual, expected, strict=True):
        bound = tolerance * float(reference.double().nan_to_num().abs().max()) if reference.numel() else 0
        if not torch.allclose(y.double(), reference.double(), rtol=0, atol=bound, equal_nan=True):
            return f"error {(y.double() - reference.double()).abs().max():.2g} exceeds {bound:.2g}"
    return None


@torch.no_grad()
def run_subject(subject, model):
    """Buffers are reset, since a BatchNorm in training mode changes them and a position embedding replaces them."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in (model.modules() if isinstance(model, nn.Module) else ())
        for name, buffer in module.named_buffers(recurse=False)
    ]
    torch.default_generator.manual_seed(0)
    try:
        return subject.run(model)
    finally:
        for module, name, buffer, previous in buffers:
            module._buffers[name] = buffer.copy_(previous)


def test_every_registered_method_has_a_subject(fused_methods):
    untested_modules = set()
    for subject in sorted(SUBJECTS.values(), key=lambda subject: subject.forward is not None):
        model = subject.build()
        paths = [entry.path for entry in accelerate(model).replaced]
        run_subject(subject, model)
        if isinstance(model, nn.Module):
            classes = {type(model.get_submodule(path)).__name__ for path in paths}
            untested_modules = untested_modules - classes if subject.forward else untested_modules | classes
    assert not untested_modules, "no subject of these classes has a `forward` for the derivative tests"
    installed = [patch for patch in load_patches().values() if is_installed(patch.target.rpartition(".")[0])]
    registered_calls = {call for call in fused_methods if call[0] in load_patches()}
    assert {(patch.target, name) for patch in installed for name in patch.methods} == registered_calls


@pytest.mark.parametrize("name", SUBJECTS)
def test_mutated_model_matches_mutated_stock(name, fused_methods):
    subject, failures, effective_count = SUBJECTS[name], [], 0
    stock, accelerated = subject.build(), subject.build()
    accelerate(accelerated)
    fused_methods.clear()  # of the comparison with untested source
    unmutated = run_subject(subject, stock)
    assert not find_mismatch(run_subject(subject, accelerated), unmutated, subject.tolerance)
    unmutated_calls = list(fused_methods)
    assert unmutated_calls
    run_subject(subject, accelerated)  # a VAE records its second call, and each mutation must invalidate that
    recordings = dict(recording_cache)

    def compare_result(model, expected, label):
        try:
            mismatch = find_mismatch(run_subject(subject, model), expected, subject.tolerance)
        except Exception as error:
            mismatch = repr(error)
        if mismatch:
            failures.append(f"{label}: {mismatch}")

    for mutation in find_mutations(subject):
        with mutation.apply(stock):
            try:
                expected = run_subject(subject, stock)
            except Exception:  # no result is defined
                continue
            if find_mismatch(expected, unmutated, subject.tolerance):
                effective_count += 1
                accelerate(stock)
                compare_result(stock, expected, f"{mutation.description}, before accelerate")
                restore(stock)
        recording_cache.update(recordings)
        with mutation.apply(accelerated):
            compare_result(accelerated, expected, f"{mutation.description}, after accelerate")
    assert not failures, "\n".join(failures)
    assert effective_count >= 3
    fused_methods.clear()
    recording_cache.clear()
    run_subject(subject, accelerated)
    assert fused_methods == unmutated_calls


def differentiate_input(forward, model, x):
    return torch.autograd.grad(forward(model, x.requires_grad_()).square().sum(), x)


def differentiate_weights(forward, model, x):
    forward(model.requires_grad_(), x).square().sum().backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def differentiate_plain_tensor_weights(forward, model, x):
    """Each kind of layer in turn gets `weight = base + delta`, as a hypernetwork or a merged adapter sets it."""
    parameters, gradients = {}, []
    differentiate_weights(forward, model, x)
    for module in model.requires_grad_(False).modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.grad is not None:
                parameters.setdefault(
                    (get_class_path(type(module)), name, parameter.shape[2:]), (module, name, parameter)
                )
    for module, name, base in parameters.values():
        delta = torch.zeros_like(base, requires_grad=True)
        delattr(module, name)
        setattr(module, name, base + delta)
        y = forward(model, x)
        gradients += torch.autograd.grad(y.square().sum(), delta) if y.requires_grad else [torch.zeros_like(delta)]
        setattr(module, name, base)
    return torch.cat([gradient.flatten() for gradient in gradients])


def differentiate_functional_call(forward, model, x):
    wrapper = nn.ModuleList([model])
    wrapper.forward = lambda: forward(model, x).square().sum()
    weights = {name: (1.25 * weight).requires_grad_() for name, weight in wrapper.named_parameters()}
    loss = torch.func.functional_call(wrapper, weights, ())
    gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


@torch.no_grad()
def run_dual_level(forward, model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward(model, forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "input": differentiate_input,
    "weights": differentiate_weights,
    "plain tensor weights": differentiate_plain_tensor_weights,
    "functional_call": differentiate_functional_call,
    "dual level": run_dual_level,
    "jvp": lambda forward, model, x: torch.func.jvp(lambda x: forward(model, x), (x,), (x.cos(),)),
    "vmap": lambda forward, model, x: torch.vmap(lambda x: forward(model, x), randomness="same")(
        torch.stack([x, x.cos()])
    ),
    "grad": lambda forward, model, x: torch.func.grad(lambda x: forward(model, x).square().sum())(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", [name for name, subject in SUBJECTS.items() if subject.forward])
def test_derivatives_and_transforms_match_stock(name, transform):
    subject = SUBJECTS[name]
    stock, accelerated = (subject.build().requires_grad_(False) for _ in range(2))
    accelerate(accelerated)
    if transform == "vmap" and not subject.supports_vmap:
        for model in (stock, accelerated):
            with pytest.raises(RuntimeError, match="vmap: inplace arithmetic"):
                TRANSFORMS[transform](subject.forward, model, subject.make_input())
        return
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # the only one with forward-mode support
        expected, actual = (
            TRANSFORMS[transform](subject.forward, model, subject.make_input()) for model in (stock, accelerated)
        )
    assert all(tensor.any() for tensor in flatten_result(expected))
    assert not find_mismatch(actual, expected, subject.tolerance)
