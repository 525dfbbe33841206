"""Every op compiles and exports as one graph, and no way of tracing it loses a derivative."""

import pytest
import torch
from torch.autograd import forward_ad

from tests.assertions import assert_relative_error_within
from tests.op_calls import OP_CALLS

each_op = pytest.mark.parametrize("name", OP_CALLS)
pytestmark = pytest.mark.filterwarnings("ignore:avkernels is using")


def make_unary_call(name, device):
    """Return the op as a function of its first tensor, and a value for that tensor."""
    torch.compiler.reset()
    call = OP_CALLS[name]
    x, *others = call.make_inputs(torch.float32, device)
    return lambda x: call.run_op(x, *others)[0], x


def compute_gradient(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x).square().sum(), x)[0]


def list_op_names(graph_module):
    targets = [str(node.target) for node in graph_module.graph.nodes]
    return [target.split(".")[1] for target in targets if target.startswith("avkernels.")]


def test_every_registered_op_has_a_sample_call():
    """The ops of backward passes run in the tests of their forward ops."""
    names = {name.removesuffix("_no_grad") for name in torch.ops.avkernels if not name.startswith("test_")}
    assert {name for name in names if not name.endswith(("_backward", "_grad"))} == {*OP_CALLS}


@each_op
def test_compiled_graph_has_a_backward_only_when_gradients_are_enabled(name, device):
    (function, x), graphs = make_unary_call(name, device), []
    compiled = torch.compile(function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        assert_relative_error_within(compiled(x), function(x), 0)
    compiled(x)
    assert [list_op_names(graph) for graph in graphs] == [[f"{name}_no_grad"], [name]]


@each_op
def test_graph_first_compiled_without_gradients_computes_them_later(name, device):
    function, x = make_unary_call(name, device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        compiled(x)
    assert_relative_error_within(compute_gradient(compiled, x), compute_gradient(function, x), 1e-5)


@each_op
def test_compiles_under_autocast(name, device):
    function, x = make_unary_call(name, device)
    with torch.autocast(device.type, torch.bfloat16):
        actual, expected = torch.compile(function, fullgraph=True, backend="eager")(x), function(x)
    assert actual.dtype == expected.dtype
    assert_relative_error_within(actual, expected, 0)


@each_op
@pytest.mark.parametrize("strict", [False, True])
def test_graph_exported_without_gradients_computes_them_later(name, strict, device):
    call = OP_CALLS[name]
    x, *others = call.make_inputs(torch.float32, device)

    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return call.run_op(*inputs)[0]

    with torch.no_grad():
        program = torch.export.export(Layer(), (x, *others), strict=strict)
    assert list_op_names(program.graph_module) == [name]
    actual, expected = (compute_gradient(lambda x, f=f: f(x, *others), x) for f in (program.module(), Layer()))
    assert_relative_error_within(actual, expected, 1e-5)


# PyTorch's fused attention has no forward-mode derivative.
@pytest.mark.parametrize("name", [name for name in OP_CALLS if name != "frame_attention"])
def test_tangents_pass_through_a_compiled_graph(name, device):
    function, x = make_unary_call(name, device)
    tangent = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(device)

    def compute_jvp(x):
        return torch.func.jvp(function, (x,), (tangent,))[1]

    expected = compute_jvp(x)
    assert expected.any()
    assert_relative_error_within(torch.compile(compute_jvp, fullgraph=True, backend="aot_eager")(x), expected, 1e-4)
    compiled = torch.compile(function, backend="eager")  # recent PyTorch breaks the graph at a dual input
    compiled(x)
    with forward_ad.dual_level():
        assert_relative_error_within(
            forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, tangent))).tangent, expected, 1e-4
        )


@each_op
def test_backward_on_meta_tensors(name):
    function, x = make_unary_call(name, torch.device("meta"))
    assert compute_gradient(function, x).shape == x.shape
