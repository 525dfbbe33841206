"""The norm, SiLU and the input transforms, in fp32 with one rounding.

A block takes 8 rows of 4 slots: the frames of one position of a pair, or with depth 1 adjacent positions. Each warp
copies 64 channels of those 32 voxels to shared memory. For an RMS norm the tensor cores first sum their squares. A lane
then transforms two channels of all of them. V is (position, point, product, channel), so its offsets are constants.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.activations import LOG2_E
from avkernels.kernels.hopper.common.arithmetic import (
    delinearize_index,
    get_max_magnitude,
    make_fast_divmod,
    max_over_warp,
    select_value,
)
from avkernels.kernels.hopper.common.conversions import unpack_pair
from avkernels.kernels.hopper.common.copies import load_matrices, load_vector, store_if
from avkernels.kernels.hopper.common.placeholders import make_fake_fields, make_fake_workspace
from avkernels.kernels.hopper.common.warp_mma import multiply_fragments
from avkernels.kernels.hopper.nested import staging, voxels, winograd
from avkernels.kernels.hopper.nested.config import (
    ELEMENT_BYTES,
    INPUT_VECTORS,
    POINTS,
    WARP_CHANNELS,
    Addresses,
    InputSpec,
    Slab,
    count_warps,
)
from avkernels.kernels.integers import ceil_div

_SLOTS = 4
_VOXEL_BYTES = ELEMENT_BYTES * WARP_CHANNELS + 16  # padded, so that ldmatrix on 8 voxels has no bank conflicts
_WARP_BYTES = 32 * _VOXEL_BYTES
_RESIDENT_WARPS = {3: 32, 1: 28}  # by depth


def make_entry(spec: InputSpec) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def launch_kernel(workspace: cute.Tensor, slab: Slab, addresses: Addresses, stream: Any) -> None:
        sizes = slab.sizes
        # Blocks that read the same voxels run together and hit in L2.
        divisors = make_fast_divmod(sizes.segments), voxels.make_segment_divisors(sizes)
        nested_inputs(spec, slab, divisors, addresses, Int64(workspace.iterator.toint())).launch(
            grid=(sizes.segments * ceil_div(sizes.columns + 2, _count_block_columns(spec)), 1, 1),
            block=(32 * count_warps(spec.channels), 1, 1),
            min_blocks_per_mp=max(_RESIDENT_WARPS[spec.depth] // count_warps(spec.channels), 1),
            preferred_smem_carveout=100,  # if omitted, the DSL queries a GPU while compiling
            use_pdl=True,
            stream=stream,
        )

    return launch_kernel, (make_fake_workspace(), voxels.make_fake_slab(), make_fake_fields(Addresses, Int64))


def _count_block_columns(spec: InputSpec) -> int:
    return _SLOTS if spec.depth == 1 else 1


@cute.kernel
def nested_inputs(spec: cutlass.Constexpr, slab: Slab, divisors: Any, addresses: Addresses, workspace: Int64) -> None:
    index, column = delinearize_index(cute.arch.block_idx()[0], divisors[:1])
    segment = voxels.get_segment(slab.sizes, divisors[1], spec.depth, index)
    staging.wait_for_previous_kernel()
    _transform_block(spec, slab, segment, column * _count_block_columns(spec), addresses, workspace)


def _transform_block(
    spec: InputSpec, slab: Slab, segment: voxels.Segment, column: Int32, addresses: Addresses, workspace: Int64
) -> None:
    sizes, thread, lane = slab.sizes, cute.arch.thread_idx()[0], cute.arch.lane_idx()
    warps = count_warps(spec.channels)
    staged, partials = staging.allocate_shared(warps * _WARP_BYTES, warps * 128)
    staged += (thread >> 5) * _WARP_BYTES
    later, across = (0, lane & 3) if spec.depth == 1 else (lane & 3, 0)
    voxel = segment.frame + later - sizes.history, segment.line * winograd.ROWS + (lane >> 2) - 1, column + across - 1
    source, exists = voxels.locate_voxel(slab, addresses.x, addresses.cache, segment.batch, *voxel)
    voxel_mask = staging.copy_voxels(source, exists, thread >> 5, spec.channels, staged, _VOXEL_BYTES, 32)
    vectors = _load_vectors(spec, workspace, addresses.coefficients, segment.batch)
    staging.wait_for_copies()
    factor = None
    if spec.norm == "rms":
        factor = select_value(exists, _compute_norm_factor(spec, slab, staged, partials), 0.0, Float32)

    product_bytes = ELEMENT_BYTES * spec.channels
    point_bytes = product_bytes * (4 if spec.depth == 3 else 1)
    position = segment.index * (sizes.columns + 2) + column
    target = addresses.operands + Int64(position * (POINTS * point_bytes) + 4 * thread)
    has_channels = spec.channels % WARP_CHANNELS == 0 or 2 * thread < spec.channels
    peak = Float32(0)  # of slot `lane`, or with depth 1 of all slots

    def transform_slot(slot: int) -> list[list[Float32]]:
        nonlocal peak
        cute.arch.sync_warp()  # or ptxas starts on later slots early, and spills
        first = staged + (_SLOTS * (lane >> 3) + slot) * _VOXEL_BYTES + 16 * (lane & 7)
        words = [word for row in (0, 4) for word in load_matrices(first + _SLOTS * row * _VOXEL_BYTES)]
        pairs = [
            _activate_voxel(spec, word, _SLOTS * row + slot, factor, voxel_mask, vectors)
            for row, word in enumerate(words)
        ]
        largest = get_max_magnitude([value for pair in pairs for value in pair])
        largest = max_over_warp(select_value(has_channels, largest, 0.0, Float32))
        peak = cute.arch.fmax(peak, largest) if spec.depth == 1 else select_value(lane == slot, largest, peak, Float32)
        return [winograd.transform_inputs(rows) for rows in zip(*pairs, strict=True)]

    def store_points(predicate: Any, address: Int64, channels: list[list[Float32]]) -> None:
        for point, pair in enumerate(zip(*channels, strict=True)):
            staging.store_pair(predicate, address + point * point_bytes, pair)

    def store_product(product: int, left: Any, sign: float, right: Any) -> None:
        channels = [[a + b * sign for a, b in zip(*pair, strict=True)] for pair in zip(left, right, strict=True)]
        store_points(has_channels, target + product * product_bytes, channels)

    if spec.depth == 1:
        for slot in range(_SLOTS):
            predicate = (column + slot < sizes.columns + 2) & has_channels
            store_points(predicate, target + slot * POINTS * point_bytes, transform_slot(slot))
    else:
        d2 = transform_slot(2)  # in this order, registers hold two frames at a time
        store_product(2, transform_slot(0), -1.0, d2)
        d1 = transform_slot(1)
        store_product(0, d2, -1.0, d1)
        store_product(1, d1, 1.0, d2)
        store_product(3, transform_slot(3), -1.0, d1)
    voxels.record_peaks(sizes, addresses.peaks, segment, peak, 1 if spec.depth == 1 else _SLOTS)


def _load_vectors(spec: InputSpec, workspace: Int64, coefficients: Int64, batch: Int32) -> list[Any]:
    """Return this lane's two means, factors, shifts and divisors. An RMS norm has no means."""
    offset, vector_bytes = Int64(4 * cutlass.min(2 * cute.arch.thread_idx()[0], spec.channels - 2)), 4 * spec.channels
    means, sources = [None, None], [workspace + offset + index * vector_bytes for index in range(INPUT_VECTORS)]
    if spec.norm == "group":
        first = coefficients + Int64(batch) * (3 * vector_bytes) + offset
        means, sources[:2] = load_vector(first, Float32, 2), [first + vector_bytes, first + 2 * vector_bytes]
    # Once for all exponents. The divisor undoes it.
    return [means, *([value * LOG2_E for value in load_vector(source, Float32, 2)] for source in sources)]


def _compute_norm_factor(spec: InputSpec, slab: Slab, staged: Int32, partials: Int32) -> Float32:
    """Return one over the root mean square of this lane's voxel."""
    thread, lane = cute.arch.thread_idx()[0], cute.arch.lane_idx()
    row = lane >> 2
    for first in (0, 16):  # the sums of squares are the diagonal of the voxels' Gram matrix
        grams = [[Float32(0)] * 4 for _ in range(2)]
        for offset in range(0, ELEMENT_BYTES * WARP_CHANNELS, 32):
            words = load_matrices(staged + (first + (lane & 15)) * _VOXEL_BYTES + 16 * (lane >> 4) + offset)
            grams = [multiply_fragments(words, words[half::2], grams[half], cutlass.BFloat16) for half in range(2)]
        for half, gram in enumerate(grams):
            diagonal = select_value(row & 1 != 0, gram[2 * half + 1], gram[2 * half], Float32)
            store_if(lane & 3 == row >> 1, partials + 4 * ((thread & -32) + first + 8 * half + row), [diagonal])
    cute.arch.sync_threads()
    sums = [load_vector(partials + 128 * warp + 4 * lane, Float32)[0] for warp in range(count_warps(spec.channels))]
    return voxels.get_norm_factor(slab.input_norm, sum(sums[1:], sums[0]) * (1 / spec.channels))


def _activate_voxel(
    spec: InputSpec, word: Int32, voxel: int, factor: Any, voxel_mask: Int32, vectors: Any
) -> list[Any]:
    """Return this lane's two channels of a voxel, each divided by its divisor."""
    factor, results = None if factor is None else Float32(cute.arch.shuffle_sync(factor, voxel)), []
    for value, mean, scale, shift, divisor in zip(unpack_pair(word, cutlass.BFloat16), *vectors, strict=True):
        z = value * LOG2_E if spec.norm == "none" else (value - mean if factor is None else value * factor) * scale
        if spec.has_shift:
            z = select_value(voxel_mask >> voxel & 1 != 0, z + shift, 0.0, Float32)
        denominator = cute.math.exp2(-z, fastmath=True) * divisor + divisor if spec.silu else divisor
        results.append(z * cute.arch.rcp_approx(denominator))
    return results
