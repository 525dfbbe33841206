"""RMS norm + SiLU in one pass: a few lanes of a warp hold a voxel in registers.

Threads past the end load the last voxel again and store nothing, so every load is issued before the first is used.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int64

from avkernels.kernels.hopper.common.arithmetic import select_value, sum_over_lanes
from avkernels.kernels.hopper.common.copies import store_if
from avkernels.kernels.hopper.common.placeholders import make_fake_5d_tensor
from avkernels.kernels.hopper.norm import elements, scaling
from avkernels.kernels.hopper.norm.config import THREADS, NormSpec
from avkernels.kernels.integers import ceil_div
from avkernels.kernels.scaling import get_radius


def make_entry(spec: NormSpec) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def launch_kernel(
        x: cute.Tensor, y: Int64, scale: Int64, shift: Int64, voxels: Int64, eps: Float32, floor: Float32, stream: Any
    ) -> None:
        grid = (ceil_div(voxels, spec.voxels_per_block), 1, 1)
        kernel = rms_norm(spec, x.iterator.toint(), y, scale, shift, voxels, eps, floor)
        kernel.launch(grid=grid, block=(THREADS, 1, 1), stream=stream)

    return launch_kernel, (make_fake_5d_tensor(spec.dtype), *[Int64(0)] * 4, Float32(0), Float32(0))


@cute.kernel
def rms_norm(
    spec: cutlass.Constexpr, x: Int64, y: Int64, scale: Int64, shift: Int64, voxels: Int64, eps: Float32, floor: Float32
) -> None:
    _normalize_block(spec, x, y, scale, shift, voxels, eps, floor)


def _normalize_block(
    spec: NormSpec, x: Int64, y: Int64, scale: Int64, shift: Int64, voxels: Int64, eps: Float32, floor: Float32
) -> None:
    thread = cutlass.Uint32(cute.arch.thread_idx()[0])
    # Last block first: the end of x is what its producer left in L2, and the start of y is what is read next.
    block = Int64(cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0])
    first = block * spec.voxels_per_block + Int64(thread // spec.lanes)
    rows = [first + step * spec.voxels_per_step for step in range(spec.steps)]
    columns = [(thread % spec.lanes + index * spec.lanes) * spec.width for index in range(spec.vectors_per_thread)]
    in_bounds = [True] * len(columns)
    if spec.vectors % spec.lanes:
        in_bounds[-1] = columns[-1] < spec.channels
        columns[-1] = cutlass.min(columns[-1], cutlass.Uint32(spec.channels - spec.width))

    starts = [cutlass.min(row, voxels - 1) * spec.channels for row in rows]
    loaded = [
        [elements.load_floats(x, start + Int64(column), spec.dtype, spec.width) for column in columns]
        for start in starts
    ]
    mean_squares = (_compute_mean_square(spec, voxel, in_bounds[-1], eps, floor) for voxel in loaded)
    factors = [cute.math.rsqrt(mean_square, fastmath=True) for mean_square in mean_squares]
    for index, column in enumerate(columns):
        scales = elements.load_optional(scale, column, spec.scale, spec.width, 1.0)
        shifts = elements.load_optional(shift, column, spec.shift, spec.width, -0.0)
        pairs = zip(scales, shifts, strict=True) if spec.is_scaled else ()
        multipliers = [scaling.get_channel_multiplier(get_radius(0), *pair) for pair in pairs]
        for row, start, voxel, factor in zip(rows, starts, loaded, factors, strict=True):
            values = [value * factor * a + b for value, a, b in zip(voxel[index], scales, shifts, strict=True)]
            words = elements.round_activated(spec, values, multipliers)
            store_if((row < voxels) & in_bounds[index], y + (start + Int64(column)) * spec.output_bytes, words)


def _compute_mean_square(
    spec: NormSpec, voxel: list[list[Float32]], is_last_in_bounds: Any, eps: Float32, floor: Float32
) -> Any:
    squares = [sum((value * value for value in vector[1:]), vector[0] * vector[0]) for vector in voxel]
    if is_last_in_bounds is not True:
        squares[-1] = select_value(is_last_in_bounds, squares[-1], 0.0, Float32)
    mean_square = sum_over_lanes(sum(squares[1:], squares[0]), spec.lanes) * (1 / spec.channels) + eps
    return select_value(mean_square < floor, floor, mean_square, Float32)  # max() would drop a NaN
