"""Transposition through registers, with adjacent threads on adjacent voxels.

An item is a few channels of one voxel. To NCDHW, a thread copies two items by element, and L1 coalesces its reads. To
NDHWC, it reads one item and stores it as vectors. Without shared memory or a barrier this has the lowest latency, which
dominates on a small tensor. Items are indexed across images, so small images leave no thread idle.
"""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import delinearize_index, make_fast_divmod
from avkernels.kernels.hopper.common.conversions import get_bits_dtype, pack_words
from avkernels.kernels.hopper.common.copies import load_if, store_if
from avkernels.kernels.hopper.layout.config import DirectTranspose, TransposeJob
from avkernels.kernels.hopper.layout.tiling import allow_overlap, make_fake_arguments
from avkernels.kernels.hopper.spec import VECTOR_BYTES
from avkernels.kernels.integers import ceil_div
from avkernels.kernels.problems.transposition import Transposition

_VALUES_PER_THREAD = 8


class _ItemSpace(NamedTuple):
    """`voxels` (per image) and `channel_groups` (per voxel) are FastDivmod divisors."""

    item_count: Int32
    voxels: Any
    channel_groups: Any


class DirectKernel:
    def __init__(self, spec: DirectTranspose) -> None:
        self.spec = spec
        self.bits = get_bits_dtype(spec.dtype)
        self.element_bytes = self.bits.width // 8
        self.items_per_thread = _VALUES_PER_THREAD // spec.channels
        self.copy_items = self.copy_to_ndhwc if spec.to_ndhwc else self.copy_to_ncdhw

    @cute.jit
    def launch_kernel(self, source: cute.Tensor, target: Int64, job: TransposeJob, stream: Any) -> None:
        problem, tile, can_overlap = job
        voxels, channel_groups = self.spec.get_item_extents(problem)
        items = _ItemSpace(
            problem.batch * voxels * channel_groups, make_fast_divmod(voxels), make_fast_divmod(channel_groups)
        )
        threads = tile.rows * tile.columns // _VALUES_PER_THREAD
        self.run_cta(source.iterator.toint(), target, problem, items).launch(
            grid=(ceil_div(items.item_count, threads * self.items_per_thread), 1, 1),
            block=(threads, 1, 1),
            max_number_threads=(1024, 1, 1),
            use_pdl=can_overlap,
            stream=stream,
        )

    @cute.kernel
    def run_cta(self, source: Int64, target: Int64, problem: Transposition, items: _ItemSpace) -> None:
        allow_overlap()
        self.copy_items(source, target, problem, items)

    def locate_item(self, items: _ItemSpace, item_index: int) -> tuple[Any, Int64, Int32, Int32]:
        """Return (is_in_bounds, image, first channel, voxel) of this thread's item `item_index`."""
        first_item = (cute.arch.block_idx()[0] * self.items_per_thread + item_index) * cute.arch.block_dim()[0]
        item = first_item + cute.arch.thread_idx()[0]
        voxel, channel_group, image = delinearize_index(item, (items.voxels, items.channel_groups))
        return item < items.item_count, Int64(image), channel_group * self.spec.channels, voxel

    def copy_to_ncdhw(self, source: Int64, target: Int64, problem: Transposition, items: _ItemSpace) -> None:
        stores, element_bytes = [], self.element_bytes
        for item_index in range(self.items_per_thread):
            is_in_bounds, image, channel, voxel = self.locate_item(items, item_index)
            source_offset = (image * problem.batch_stride + voxel * problem.row_stride + channel) * element_bytes
            target_offset = ((image * problem.columns + channel) * problem.length + voxel) * element_bytes
            source_address, target_address = source + source_offset, target + target_offset
            for i in range(self.spec.channels):
                predicate = is_in_bounds & (channel + i < problem.columns)
                value = load_if(predicate, source_address + i * self.element_bytes, self.bits)
                stores.append((predicate, target_address + i * self.element_bytes * Int64(problem.length), value))
        for store in stores:
            store_if(*store)

    def copy_to_ndhwc(self, source: Int64, target: Int64, problem: Transposition, items: _ItemSpace) -> None:
        is_in_bounds, image, channel, voxel = self.locate_item(items, 0)
        source += (image * problem.batch_stride + channel * problem.row_stride + voxel) * self.element_bytes
        values = []
        for i in range(self.spec.channels):
            values += load_if(is_in_bounds & (channel + i < problem.rows), source, self.bits)
            source += problem.row_stride * self.element_bytes
        target += ((image * problem.columns + voxel) * problem.length + channel) * self.element_bytes
        words = pack_words(values)
        for index in range(len(words) // 4):
            store_if(is_in_bounds, target + index * VECTOR_BYTES, words[4 * index : 4 * index + 4])


def make_entry(spec: DirectTranspose) -> tuple[Any, tuple[Any, ...]]:
    return DirectKernel(spec).launch_kernel, make_fake_arguments(spec.dtype)
