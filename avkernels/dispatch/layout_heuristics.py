"""Select the Hopper kernel and tile of a transposition."""

import math
from typing import NamedTuple

import torch

from avkernels.dispatch.backend import Gpu
from avkernels.dispatch.overrides import Overridable
from avkernels.kernels.hopper.layout.config import (
    MAX_EXTENT,
    MAX_TMA_BOX_EXTENT,
    BoxTranspose,
    DirectTranspose,
    GatherTranspose,
    Tile,
    Transpose,
)
from avkernels.kernels.hopper.spec import (
    SECTOR_BYTES,
    SHARED_MEMORY_BYTES,
    STREAMING_BYTES,
    VECTOR_BYTES,
    get_dtype_name,
)
from avkernels.kernels.integers import ceil_div, round_up
from avkernels.kernels.problems.transposition import Transposition

_RUN_BYTES = 256  # of one channel in a tile; shorter runs cost bandwidth
_RESIDENT_BYTES = 56 * 1024  # of tiles on a multiprocessor
# For tensors that fit in L2, from timings of every tile on random shapes.
_MAX_DIRECT_BYTES = 2**20  # and twice that for few channels
_MAX_FEW_CHANNELS = 16
_MAX_GATHER_BYTES = 7 * 2**20
_MAX_SHORT_RUN_TENSOR_BYTES = 3 * 2**20  # above this, runs are at least half of _RUN_BYTES
_MIN_TILE_COUNT = 200
_MIN_TILE_BYTES = 4096


Config = tuple[Transpose, Tile]


class Kernels(NamedTuple):
    """The eligible kernels. A field is None where that kernel does not support the problem's alignment or size."""

    box: BoxTranspose | None
    gather: GatherTranspose
    direct: DirectTranspose | None


@Overridable
def select_config(problem: Transposition, dtype: torch.dtype, is_aligned: bool, gpu: Gpu | None) -> Config:
    """`is_aligned` is whether the source starts on a 16-byte boundary."""
    (box, gather, direct), element_bytes = list_kernels(problem, dtype, is_aligned), dtype.itemsize
    channels, run_length = get_channel_tile(problem), _RUN_BYTES // element_bytes
    voxels = problem.columns if problem.rows_are_channels else problem.rows
    voxel_bytes = channels * element_bytes
    tensor_bytes = problem.batch * voxels * round_up(problem.rows * problem.columns // voxels, 8) * element_bytes
    if direct and tensor_bytes <= _MAX_DIRECT_BYTES * (2 if channels <= _MAX_FEW_CHANNELS else 1):
        return direct, make_tile(direct, problem, 128)
    if direct and _is_image_below_tile_size(direct, problem, tensor_bytes // problem.batch):
        return direct, make_tile(direct, problem, 256)
    # Tensor map latency dominates a short kernel, and 256 voxels of few channels make too small a TMA tile.
    has_few_channels = problem.rows_are_channels and voxel_bytes <= VECTOR_BYTES
    kernel = gather if box is None or tensor_bytes <= _MAX_GATHER_BYTES or has_few_channels else box
    is_gather = kernel is gather
    if tensor_bytes < STREAMING_BYTES:
        tile_bytes = min(max(tensor_bytes // _MIN_TILE_COUNT, _MIN_TILE_BYTES), 32768 if is_gather else 16384)
        min_length = run_length // 2 if tensor_bytes > _MAX_SHORT_RUN_TENSOR_BYTES else 0
        padded_image_voxels = 1 << max(voxels - 1, 15).bit_length()
        length = max(_count_tile_voxels(tile_bytes, voxel_bytes), min_length)
        max_length = min(padded_image_voxels, 1024 if is_gather else MAX_TMA_BOX_EXTENT)
        return kernel, make_tile(kernel, problem, min(length, max_length))
    if is_gather:
        length = run_length // 2 if channels > 128 else ceil_div(64, channels) * run_length
        return kernel, make_tile(kernel, problem, length if gpu and gpu.has_h100_memory else 2 * length)
    length = min(max(1, 128 // channels) * run_length, MAX_TMA_BOX_EXTENT)
    return kernel, make_tile(kernel, problem, length, _get_reserved_shared_bytes(length * voxel_bytes, gpu))


def _is_image_below_tile_size(direct: DirectTranspose, problem: Transposition, image_bytes: int) -> bool:
    """Return whether an image is too small for the other kernels, whose tiles cannot span images."""
    if direct.to_ndhwc:
        return problem.columns < 8 or image_bytes <= _MIN_TILE_BYTES
    return problem.rows < 32 or image_bytes <= 2 * _MIN_TILE_BYTES or problem.columns <= direct.channels


def _count_tile_voxels(tile_bytes: int, voxel_bytes: int) -> int:
    """Return a power of two that covers at least a sector of each channel."""
    return 1 << max(tile_bytes // voxel_bytes, 16).bit_length() - 1


def list_kernels(problem: Transposition, dtype: torch.dtype, is_aligned: bool) -> Kernels:
    dtype_name, element_bytes = get_dtype_name(dtype), dtype.itemsize
    is_source_unaligned = (
        not is_aligned or math.gcd(problem.row_stride, problem.batch_stride) * element_bytes % VECTOR_BYTES != 0
    )
    has_nested_strides = (
        problem.columns <= problem.row_stride and problem.rows * problem.row_stride <= problem.batch_stride
    )
    # Partial sector writes are slow. The gather kernel avoids them, or writes both halves close in time.
    covers_whole_rows = problem.rows_are_channels and get_channel_tile(problem) == problem.length
    splits_sectors = not covers_whole_rows and problem.length * element_bytes % SECTOR_BYTES != 0
    gather = GatherTranspose(dtype_name, is_source_unaligned, splits_sectors and not problem.rows_are_channels)
    box = BoxTranspose(dtype_name) if has_nested_strides and not is_source_unaligned and not splits_sectors else None
    direct = DirectTranspose(dtype_name, problem.rows_are_channels)
    fits_int32 = problem.batch * math.prod(direct.get_item_extents(problem)) <= MAX_EXTENT
    return Kernels(box, gather, direct if fits_int32 else None)


def make_tile(kernel: Transpose, problem: Transposition, voxels: int, reserved_shared_bytes: int = 0) -> Tile:
    channels = kernel.channels if isinstance(kernel, DirectTranspose) else get_channel_tile(problem)
    rows, columns = (channels, voxels) if problem.rows_are_channels else (voxels, channels)
    return Tile(rows, columns, reserved_shared_bytes)


def get_channel_tile(problem: Transposition) -> int:
    """Return all channels if they fit, so that the NDHWC side is contiguous, or else equal parts of whole sectors."""
    channels = round_up(problem.rows if problem.rows_are_channels else problem.columns, 8)
    if channels % 128 == 0:
        return 128
    part_count = ceil_div(channels, MAX_TMA_BOX_EXTENT)
    return channels if part_count == 1 else round_up(ceil_div(channels, part_count), 16)


def _get_reserved_shared_bytes(tile_bytes: int, gpu: Gpu | None) -> int:
    """Limit occupancy on an H100."""
    if gpu is None or not gpu.has_h100_memory or tile_bytes < 16384:
        return 0
    cta_count = max(2, round(_RESIDENT_BYTES / tile_bytes))
    return SHARED_MEMORY_BYTES // (cta_count + 1) + 1024
