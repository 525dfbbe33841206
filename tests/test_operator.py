"""Operator: the schema, the launcher cache, overrides, the backward hook and call recording."""

import itertools
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import avkernels
from avkernels.dispatch import compile_cache, cuda_context
from avkernels.dispatch.backend import BackendSelection
from avkernels.dispatch.explain import record_calls
from avkernels.dispatch.overrides import Overridable
from avkernels.dispatch.plan import Plan
from avkernels.kernels.problems.tensor import get_layout
from avkernels.ops import operator
from avkernels.ops.operator import Backward, Operator, override_config
from tests.assertions import VIEWS
from tests.op_calls import OP_CALLS
from tests.test_threads import run_in_new_thread
from tests.test_torch_compat import load_fallbacks

_operator_ids = itertools.count()


class ExpArguments(NamedTuple):
    x: Tensor
    gain: Tensor | None
    unused: Tensor | None
    offset: int


@Overridable
def select_sign():
    return 1


def run_reference(arguments):
    return (arguments.x + arguments.offset).exp() * (1 if arguments.gain is None else arguments.gain)


def make_operator(name=None, kernels=(), **options):
    """Return an op for exp(x + offset) * gain, whose every plan has a new launcher."""

    def make_plan(arguments, gpu):
        sign, offset = select_sign(), arguments.offset

        def launch_exp(*tensors):
            return sign * run_reference(ExpArguments(*tensors, offset))

        return Plan(BackendSelection("torch", "test"), lambda: launch_exp, kernels=kernels)

    name = name or f"test_exp{next(_operator_ids)}"
    return Operator(name, ExpArguments, plan=make_plan, fake=run_reference, reference=run_reference, **options)


@pytest.fixture(params=["private", "public"])
def get_launcher(request, monkeypatch):
    """Runs a test on PyTorch's private helpers, and on their public fallbacks."""
    if request.param == "public":
        for name in ("make_tensor_guard", "is_lazy", "is_autocast_enabled", "is_jit_tracing", "get_current_device"):
            monkeypatch.setattr(operator, name, getattr(load_fallbacks(), name))
    exp = make_operator(typed=True)
    return lambda x, gain=None, unused=None, offset=0: exp.get_launcher((x, gain, unused), (offset,))


def test_schema_comes_from_the_argument_fields():
    make_operator("test_schema")
    expected = "avkernels::test_schema(Tensor x, Tensor? gain, Tensor? unused, SymInt offset) -> Tensor"
    assert str(torch.ops.avkernels.test_schema.default._schema) == expected
    reversed_arguments = NamedTuple("Reversed", [("offset", int), ("x", Tensor)])  # noqa: UP014
    with pytest.raises(TypeError, match="Reversed must start with its tensor fields"):
        Operator("test_reversed", reversed_arguments, plan=None, fake=None, reference=None)


def test_only_calls_with_equal_metadata_share_a_launcher(get_launcher, device):
    x, weight = torch.ones(4, 6, device=device), torch.ones(8, 8, device=device)
    views = (VIEWS[name](weight) for name in ("offset-1", "cropped", "transposed"))
    calls = [(x, other) for other in (weight, weight.half(), weight[:4], weight.to("meta"), None, *views)]
    calls += [(x, None, weight), (x.mT.contiguous().mT, weight), (x[:2], weight), (x, x)]
    calls += [(x, weight, None, offset) for offset in (1, 1.0, True)]
    launchers = [get_launcher(*call) for call in calls]
    assert None not in launchers and len(set(launchers)) == len(calls)
    assert [get_launcher(*call) for call in calls] == launchers
    assert get_launcher(x.clone(), weight.clone()) is launchers[0]


def test_forced_backend_gets_its_own_launcher(get_launcher, device, monkeypatch):
    x = torch.ones(4, device=device)
    launchers = [get_launcher(x)]
    with avkernels.use_backend("torch"):
        launchers.append(get_launcher(x))
    monkeypatch.setenv("AVKERNELS_BACKEND", "triton")
    assert len({*launchers, get_launcher(x)}) == 3


def test_no_launcher_for_a_call_that_needs_the_dispatcher(get_launcher, device):
    x, weight = torch.ones(4, device=device), torch.nn.Parameter(torch.ones(4, device=device), requires_grad=False)
    assert get_launcher(x, weight) and get_launcher(x, x.clone())
    with torch.autocast(device.type):
        assert get_launcher(x, weight) is None
    weight.requires_grad_()
    with torch.no_grad():
        assert get_launcher(x, weight)
    for other in (weight, x.to_sparse(), torch._neg_view(x), torch._efficientzerotensor(4, device=x.device)):
        assert get_launcher(x, other) is None
    assert get_launcher(x, offset=[]) is None


def test_a_repeated_call_with_gradients_is_validated_once_and_recorded_each_time(device):
    validated = []
    exp = make_operator(validate=lambda arguments: validated.append(None) or arguments)
    x = torch.ones(4, device=device, requires_grad=True)
    exp((x, None, None), (0,))
    count = len(validated)
    assert torch.equal(torch.autograd.grad(exp((x, None, None), (0,)).sum(), x)[0], x.exp())
    assert len(validated) == count and exp.get_launcher((x, None, None), (0,)) is None
    with torch.no_grad():
        assert not exp((x, None, None), (0,)).requires_grad


def test_ops_run_without_the_private_dispatch_mode_query(monkeypatch, device):
    for name in ("has_dispatch_modes", "disable_autocast"):
        monkeypatch.setattr(operator, name, getattr(load_fallbacks(), name))
    x = torch.ones(4, device=device)
    with torch.autocast(device.type):
        assert torch.equal(make_operator()((x, None, None), (1,)), (x + 1).exp())


@pytest.mark.parametrize("path", ["eager", "autograd", "registered"])
def test_context_is_made_current_in_a_new_thread_with_a_cached_launcher(path, monkeypatch, device):
    name, calls = f"test_context_{path}", []
    monkeypatch.setattr(compile_cache, "load_kernels", lambda specs: None)
    monkeypatch.setattr(operator, "make_context_current", calls.append)
    monkeypatch.setattr(type(cuda_context.thread_state), "device_index", None)  # a CPU tensor's index is the default
    exp, x = make_operator(name, kernels=("spec",)), torch.ones(4, device=device, requires_grad=path == "autograd")

    def run_op():
        if path == "registered":
            return getattr(torch.ops.avkernels, f"{name}_no_grad")(x, None, None, 0)
        return exp((x, None, None), (0,))

    run_op()
    run_in_new_thread(run_op)
    assert len(calls) == 2


def test_override_config_applies_only_inside_the_block():
    exp, call = make_operator(), ((torch.zeros(()), None, None), (0,))
    assert exp(*call) == 1
    with pytest.raises(KeyError), override_config(select_sign, lambda: -1):
        assert exp(*call) == -1
        raise KeyError
    assert exp(*call) == 1


@pytest.fixture
def exp_with_backward():
    """Returns the op, and the `names` of each call of its hook, which computes only the gradient of x."""
    requests = []

    def compute_grads(arguments, saved_tensors, grad_outputs, names):
        requests.append(names)
        return {"x": grad_outputs[0] * saved_tensors[0]}

    exp = make_operator(backward=Backward(compute_grads, lambda arguments, output: [output]))
    return lambda x, gain: exp((x, gain, None), (1,)), requests


def make_leaves(count):
    return [torch.linspace(index, 2, 3, dtype=torch.float64, requires_grad=True) for index in range(count)]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_backward_hook_uses_saved_tensors_and_the_reference_supplies_the_rest(exp_with_backward, is_compiled):
    (exp, requests), (x, gain) = exp_with_backward, make_leaves(2)
    function = torch.compile(exp, fullgraph=True, backend="aot_eager") if is_compiled else exp
    expected = torch.autograd.grad(((x + 1).exp() * gain).sum(), (x, gain))
    torch.testing.assert_close(torch.autograd.grad(function(x, gain).sum(), (x, gain)), expected)
    assert requests == [["x", "gain"]]


def test_second_derivatives_and_repeated_tensors_with_a_backward_hook(exp_with_backward):
    (exp, _), (x, gain) = exp_with_backward, make_leaves(2)
    assert torch.autograd.gradgradcheck(exp, (x, gain))
    assert torch.autograd.gradcheck(lambda x: exp(x, x), (x,))


@pytest.mark.parametrize("name", OP_CALLS)
def test_record_calls_explains_each_call_on_meta_tensors(name):
    call = OP_CALLS[name]
    inputs = call.make_inputs(torch.bfloat16, "meta")
    with record_calls("A100") as explanations:
        outputs = [*call.run_op(*inputs), *call.run_op(*inputs)]
        run_in_new_thread(call.run_op, *inputs)
    call.run_op(*inputs)
    assert all(output.is_meta for output in outputs)
    assert len(explanations) == 2 and explanations[0] == explanations[1]
    assert "A100" in explanations[0].reason or "no Hopper kernel" in explanations[0].reason


def test_record_calls_agrees_with_explain_and_sees_cached_calls():
    x = torch.ones(1, 8, 2, 4, 8)
    expected = avkernels.to_ndhwc(x)
    with record_calls("H100") as explanations:
        assert torch.equal(avkernels.to_ndhwc(x), expected)
        explanation = avkernels.explain(avkernels.to_ndhwc, x, target="H100")
    assert explanations == [explanation]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
def test_layout_agrees_with_pytorch_on_contiguity(memory_format):
    for shape, order in itertools.product(itertools.product((0, 1, 2), repeat=5), [(0, 1, 2, 3, 4), (0, 4, 1, 2, 3)]):
        for tensor in (torch.empty(shape).permute(order), torch.empty(*shape, 2)[..., 0].permute(order)):
            assert get_layout(tensor).is_contiguous(memory_format) == tensor.is_contiguous(memory_format=memory_format)
