"""A dense copy, in whole 16-byte vectors along one axis, of a tensor with any strides and alignment.

A thread loads a target vector by element. Adjacent threads read the same cache lines, so L1 coalesces the loads.
That needs no shared memory, so the conv runs these blocks in the launch that packs its weights.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import delinearize_index, make_fast_divmod, select_value
from avkernels.kernels.hopper.common.conversions import get_bits_dtype, pack_words
from avkernels.kernels.hopper.common.copies import load_if, store_if
from avkernels.kernels.hopper.common.placeholders import make_fake_5d_tensor
from avkernels.kernels.hopper.layout.config import Realign, Realignment
from avkernels.kernels.hopper.spec import VECTOR_BYTES
from avkernels.kernels.integers import ceil_div

THREADS = 128
_VECTORS_PER_THREAD = 4


class Job(NamedTuple):
    """A `Realignment` with its addresses, block count and FastDivmod divisors."""

    source: Int64
    target: Int64
    blocks: Int32
    plan: Realignment
    inner_divisors: tuple[Any, ...]
    outer_divisors: tuple[Any, ...]


def make_realign_job(plan: Realignment, source: Int64, target: Int64) -> Job:
    """Call this from a `cute.jit` launcher."""
    inner_divisors = tuple(map(make_fast_divmod, (plan.group, plan.sizes[0], ceil_div(plan.vectors, plan.group))))
    block_count = ceil_div(plan.items, THREADS * _VECTORS_PER_THREAD)
    return Job(source, target, block_count, plan, inner_divisors, tuple(map(make_fast_divmod, plan.sizes[1:])))


def make_fake_realignment() -> Realignment:
    return Realignment._make((*[Int32(0)] * 4, Int64(0), (Int32(0),) * 3, (Int64(0),) * 4))


def copy_block(job: Job, block: Int32, bits: Any) -> None:
    """`bits` is an integer type as wide as the elements."""
    first_item = block * (THREADS * _VECTORS_PER_THREAD) + cute.arch.thread_idx()[0]
    vectors = [_load_item(job, first_item + index * THREADS, bits) for index in range(_VECTORS_PER_THREAD)]
    for is_in_bounds, address, values in vectors:
        store_if(is_in_bounds, address, pack_words(values))


def _load_item(job: Job, item: Int32, bits: Any) -> tuple[Any, Int64, list[Any]]:
    plan, element_bytes = job.plan, bits.width // 8
    vector_length = VECTOR_BYTES // element_bytes
    index_in_group, inner, group, outer = delinearize_index(item, job.inner_divisors)
    vector, line = group * plan.group + index_in_group, (inner, *delinearize_index(outer, job.outer_divisors))
    is_in_bounds = (item < plan.items) & (vector < plan.vectors)
    remaining = select_value(is_in_bounds, plan.length - vector * vector_length, 0)
    offset = sum(Int64(index) * stride for index, stride in zip(line, plan.strides, strict=True))
    address, values = job.source + (offset + Int64(vector * vector_length) * plan.stride) * element_bytes, []
    for index in range(vector_length):
        values += load_if(remaining > index, address, bits)
        address += plan.stride * element_bytes
    vector_index = Int64((outer * plan.sizes[0] + inner) * plan.vectors + vector)
    return is_in_bounds, job.target + vector_index * VECTOR_BYTES, values


@dataclass(frozen=True)
class RealignKernel:
    dtype: str

    @cute.jit
    def launch_kernel(self, source: cute.Tensor, target: Int64, plan: Realignment, stream: Any) -> None:
        job = make_realign_job(plan, source.iterator.toint(), target)
        self.run_cta(job).launch(grid=(job.blocks, 1, 1), block=(THREADS, 1, 1), stream=stream)

    @cute.kernel
    def run_cta(self, job: Job) -> None:
        copy_block(job, cute.arch.block_idx()[0], get_bits_dtype(self.dtype))


def make_entry(spec: Realign) -> tuple[Any, tuple[Any, ...]]:
    return RealignKernel(spec.dtype).launch_kernel, (make_fake_5d_tensor(spec.dtype), Int64(0), make_fake_realignment())
