"""The guarantees of every op on a GPU, checked on the calls that the benchmarks make."""

import gc
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves

from avkernels.ops.operator import clear_launcher_cache
from perf.ops import get_benchmarks
from tests.assertions import assert_same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("op", get_benchmarks())]
each_kernel_backend = pytest.mark.parametrize(
    "backend", [pytest.param("hopper", marks=pytest.mark.hopper), "triton"], indirect=True
)


def build_case(op, suite, index=0):
    return get_benchmarks()[op].build(get_benchmarks()[op].suites[suite][index], torch.device("cuda"))


def list_cuda_tensors(output):
    leaves = tree_leaves(dict(output) if isinstance(output, Mapping) else output)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_cuda]


def assert_same_outputs(actual, expected):
    for pair in zip(list_cuda_tensors(actual), list_cuda_tensors(expected), strict=True):
        assert_same_bits(*pair)


@each_kernel_backend
@pytest.mark.parametrize(("suite", "index"), [("headline", 0), ("tiny", -1)])
def test_repeated_calls_are_bitwise_equal_with_a_concurrent_stream(op, suite, index, backend):
    case = build_case(op, suite, index)
    first = list_cuda_tensors(case())
    side_stream, matrix = torch.cuda.Stream(), torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    has_mismatch = torch.zeros((), dtype=torch.bool, device="cuda")
    for _ in range(1000):
        side_stream.wait_stream(torch.cuda.current_stream())  # or the side stream would finish early and be idle
        with torch.cuda.stream(side_stream):
            torch.mm(matrix, matrix).mul_(2)
        for output, expected in zip(list_cuda_tensors(case()), first, strict=True):
            has_mismatch |= (output != expected).any()
    torch.cuda.synchronize()
    assert first and not has_mismatch


def test_two_threads_on_two_streams(op):
    cases = [build_case(op, "tiny") for _ in range(2)]
    expected = [case() for case in cases]
    torch.cuda.synchronize()

    def run_repeatedly(case):
        with torch.cuda.stream(torch.cuda.Stream()):
            outputs = [case() for _ in range(20)]
            torch.cuda.current_stream().synchronize()
        return outputs

    with ThreadPoolExecutor(2) as pool:
        for outputs, serial_output in zip(pool.map(run_repeatedly, cases), expected, strict=True):
            for output in outputs:
                assert_same_outputs(output, serial_output)


@each_kernel_backend
def test_cuda_graph_replays_on_new_input(op, backend):
    case = build_case(op, "tiny", -1)
    initial_output = case()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # capture also fails on any host sync
        captured = case()
    case.args[0].copy_(case.args[0].flip(-2, -1))
    graph.replay()
    assert not torch.equal(list_cuda_tensors(captured)[0], list_cuda_tensors(initial_output)[0])
    assert_same_outputs(captured, case())


@each_kernel_backend
@torch.no_grad()
def test_cached_launcher_holds_no_tensor_references(op, backend):
    first, second = (build_case(op, "tiny", -1) for _ in range(2))
    if first.config is not None:
        pytest.skip("Dynamo does not trace torch.autograd.grad")
    torch.compiler.reset()
    compiled = torch.compile(first.op, fullgraph=True, backend="aot_eager")
    compiled(*second.args, **second.kwargs)
    clear_launcher_cache()  # the graph has seen `second`, and the launchers will see `first`
    assert_same_outputs(compiled(*first.args, **first.kwargs), first())
    assert not torch.equal(list_cuda_tensors(first())[0], list_cuda_tensors(second())[0])
    assert_same_outputs(compiled(*second.args, **second.kwargs), second())
    inputs = [weakref.ref(tensor) for tensor in list_cuda_tensors([first.args, first.kwargs])]
    del first
    gc.collect()
    assert inputs and not any(reference() is not None for reference in inputs)


def test_caught_out_of_memory_error_leaks_nothing(op):
    large, small = build_case(op, "headline"), build_case(op, "tiny")
    expected = small()
    torch.cuda.empty_cache()
    allocated_bytes = torch.cuda.memory_allocated()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        # Autograd's own thread may release its tensors after this one has caught the error.
        with pytest.raises(torch.OutOfMemoryError), torch.autograd.set_multithreading_enabled(False):
            _ = [large() for _ in range(64)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_allocated() <= allocated_bytes
    assert_same_outputs(small(), expected)
