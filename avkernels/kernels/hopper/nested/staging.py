"""The filter and input passes' copies: asynchronous loads into shared memory, and stores of fp16 operands."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from avkernels.kernels.hopper.common.conversions import pack_pair
from avkernels.kernels.hopper.common.copies import store_if, store_vector
from avkernels.kernels.hopper.nested.config import ELEMENT_BYTES, WARP_CHANNELS


def allocate_shared(*sizes: int) -> list[Int32]:
    allocator = cutlass.memory.SmemAllocator()
    return [Int32(allocator.allocate(size, 16).toint()) for size in sizes]


def wait_for_previous_kernel() -> None:
    """The next kernel may then start as this one's last blocks finish."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


def start_copy(target: Int32, source: Int64, predicate: Any) -> None:
    """Copy 16 bytes to shared memory, or write zeros if `predicate` is false."""
    code = "cp.async.cg.shared.global [{$r0}], [{$r1}], 16, {$r2};"
    cute.arch.inline_ptx(code, read_only_args=[target, source, Int32(cutlass.Boolean(predicate)) * 16])


def copy_voxels(source: Int64, exists: Any, warp: Int32, channels: int, target: Int32, pitch: int, count: int) -> Int32:
    """Copy a warp's channels of the voxels that its first `count` lanes have located, with eight lanes for each.

    Return the mask of `exists`. Other voxels, and channels past the last, are zeros.
    """
    lane, mask = cute.arch.lane_idx(), Int32(cute.arch.vote_ballot_sync(exists))
    channel = warp * WARP_CHANNELS + 8 * (lane & 7)
    offset = Int64(ELEMENT_BYTES * cutlass.min(channel, channels - 8))
    for first in range(0, count, 4):
        voxel = first + (lane >> 3)
        predicate = (mask >> voxel & 1 != 0) & (channels % WARP_CHANNELS == 0 or channel < channels)
        address = Int64(cute.arch.shuffle_sync(source, voxel)) + offset
        start_copy(target + voxel * pitch + 16 * (lane & 7), address, predicate)
    return mask


def wait_for_copies() -> None:
    """Commit this thread's pending cp.async copies, wait for them, and synchronize the warp."""
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
    cute.arch.sync_warp()


def store_pair(predicate: Any, address: Int64, pair: Any) -> None:
    """Store two channels as fp16."""
    words = [pack_pair(pair[0], pair[1], cutlass.Float16)]
    if predicate is True:
        store_vector(address, words)
    else:
        store_if(predicate, address, words)
