"""The smallest kernel that can go through the compile cache, and the targets of processes that use it."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import cutlass
import cutlass.cute as cute
import pytest
import torch

from avkernels.dispatch import compile_cache
from avkernels.kernels.hopper import compiler
from avkernels.kernels.hopper.spec import KernelSpec


@cute.kernel
def _fill_kernel(target: cute.Tensor, value: cutlass.Constexpr):
    target[cute.arch.thread_idx()[0]] = cutlass.Int32(value)


@dataclass(frozen=True)
class FillSpec(KernelSpec):
    value: int

    def get_entry(self):
        return self.launch, (cute.runtime.make_fake_compact_tensor(cutlass.Int32, (32,)),)

    @cute.jit
    def launch(self, target: cute.Tensor, stream):
        _fill_kernel(target, self.value).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)


@dataclass(frozen=True)
class InvalidSpec(KernelSpec):
    def get_entry(self):
        raise ArithmeticError("invalid tile")


def run_kernel(cache_directory, value=7):
    """Load the kernel as a new process would, and run it on a Hopper GPU. Return the number of compiles."""
    with (
        mock.patch.dict(os.environ, AVKERNELS_CACHE_DIR=str(cache_directory)),
        mock.patch.multiple(compile_cache, _loaded_kernels={}, _unsaved_object_code={}),
        mock.patch.object(compiler, "compile_object_code", wraps=compiler.compile_object_code) as compile_mock,
    ):
        kernel = compile_cache.load_kernel(FillSpec(value))
        if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
            target = torch.zeros(32, dtype=torch.int32, device="cuda")
            kernel(target)
            assert target.tolist() == [value] * 32
        else:
            with pytest.raises(TypeError, match="Expects 1 parameters"):  # it loads, and validates its arguments
                kernel()
    return compile_mock.call_count


def run_kernel_after_barrier(cache_directory, barrier):
    barrier.wait()
    run_kernel(cache_directory)


def run_kernel_without_compiling(cache_directory):
    assert run_kernel(cache_directory) == 0


def kill_process_before_rename(cache_directory):
    with mock.patch.object(Path, "replace", lambda *paths: signal.raise_signal(signal.SIGKILL)):
        run_kernel(cache_directory)


def compile_in_parallel(cache_directory):
    """Compile three kernels, two of them in workers, and check that each loads without another compile."""
    with (
        mock.patch.dict(os.environ, AVKERNELS_CACHE_DIR=str(cache_directory)),
        mock.patch.multiple(compile_cache, _loaded_kernels={}, _unsaved_object_code={}),
        mock.patch("avkernels.dispatch.worker_pool.count_cpus", return_value=2),
        mock.patch.object(compiler, "compile_object_code", wraps=compiler.compile_object_code) as compile_mock,
    ):
        kernels = compile_cache.load_kernels([FillSpec(value) for value in (1, 2, 3, 1)])
    assert compile_mock.call_count == 1
    assert len(set(map(id, kernels))) == 3
