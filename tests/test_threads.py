"""Ops run in threads that have no current CUDA context."""

import enum
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from avkernels.dispatch import cuda_context
from tests.assertions import assert_same_bits
from tests.fresh_process import run_python
from tests.op_calls import OP_CALLS


def run_in_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


class FakeDriver:
    """Records the contexts that are set. `current_device` is that of the context that every new thread starts with."""

    CUresult = enum.IntEnum("CUresult", {"CUDA_SUCCESS": 0, "CUDA_ERROR_INVALID_CONTEXT": 201})
    CUdevice = int

    def __init__(self):
        self.current_device, self.set_status, self.contexts = None, self.CUresult.CUDA_SUCCESS, []

    def cuDeviceGet(self, index):
        return 0, index

    def cuCtxGetDevice(self):
        return 201 if self.current_device is None else 0, self.current_device

    def cuDevicePrimaryCtxRetain(self, device):
        return 0, f"primary {device}"

    def cuCtxSetCurrent(self, context):
        self.contexts.append(context)
        return (self.set_status,)


@pytest.fixture
def driver(monkeypatch):
    fake_driver = FakeDriver()
    monkeypatch.setitem(sys.modules, "cuda", types.ModuleType("cuda"))
    monkeypatch.setitem(sys.modules, "cuda.bindings", types.SimpleNamespace(driver=fake_driver))
    monkeypatch.setattr(cuda_context, "_retain_primary_context", cuda_context._retain_primary_context.__wrapped__)
    return fake_driver


def test_context_is_set_once_per_thread_and_device_change(driver):
    for _ in range(2):
        run_in_new_thread(lambda: [cuda_context.make_context_current(index) for index in (0, 0, 1, 1)])
    assert driver.contexts == ["primary 0", "primary 1"] * 2


def test_current_context_of_the_same_device_is_kept(driver):
    driver.current_device = 1
    for index in (1, 0):
        run_in_new_thread(cuda_context.make_context_current, index)
    assert driver.contexts == ["primary 0"]


def test_driver_error_raises(driver):
    driver.set_status = driver.CUresult.CUDA_ERROR_INVALID_CONTEXT
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_CONTEXT"):
        run_in_new_thread(cuda_context.make_context_current, 0)


@torch.no_grad()
def check_ops_in_new_threads():
    """Each call follows one whose outputs were freed, so that the allocator makes no CUDA runtime call."""
    from avkernels.cli.samples import SAMPLES, TensorFactory
    from avkernels.ops.operator import clear_launcher_cache

    for index in range(min(torch.cuda.device_count(), 2)):
        device = torch.device("cuda", index)
        calls = [(call.run_op, call.make_inputs(torch.bfloat16, device)) for call in OP_CALLS.values()]
        # These sizes select the kernels that encode TMA descriptors.
        for name, shape in (("layout", (1, 64, 8, 96, 96)), ("conformer", (2, 400, 256, 15))):
            calls.append(SAMPLES[name].build(TensorFactory(torch.bfloat16, device), *shape))
        for function, inputs in calls:
            torch.compiler.reset()
            compiled = torch.compile(function, fullgraph=True, backend="eager")
            run_compiled = torch.no_grad()(compiled)
            expected = function(*inputs)
            for variant, is_cold in ((function, False), (run_compiled, False), (function, True)):
                variant(*inputs)
                if is_cold:
                    clear_launcher_cache()
                for pair in zip(run_in_new_thread(variant, *inputs), expected, strict=True):
                    assert_same_bits(*pair)
    print("all ops matched")


@pytest.mark.hopper
def test_every_op_runs_in_a_new_thread():
    """In a subprocess, since a launch without a context can abort the process."""
    assert "all ops matched" in run_python("import tests.test_threads as test; test.check_ops_in_new_threads()")
