"""Two warps sum the stages of dy over their pixels, 32 rows each, which gives the bias gradient."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import sum_over_lanes
from avkernels.kernels.hopper.common.conversions import DTYPES, unpack_pair
from avkernels.kernels.hopper.common.copies import load_matrices, store_if
from avkernels.kernels.hopper.common.pipeline import Pipeline
from avkernels.kernels.hopper.common.tma import swizzle_offset
from avkernels.kernels.hopper.weight_grad.config import DY_STAGE_BYTES, TILE_HEIGHT, TILE_M, TILE_WIDTH, WeightGradSpec

WARPS = TILE_M // 32


@cute.jit
def sum_rows(
    spec: cutlass.Constexpr,
    tiles: cute.Pointer,
    pipeline: Pipeline,
    stage_count: Int32,
    is_needed: Any,
    warp: Int32,
    partial: Int64,
) -> None:
    """Lane l holds the sums of rows 32 * warp + l // 4 + (0, 8, 16, 24)."""
    state, sums, lane = Int32(0), [Float32(0)] * 4, cute.arch.lane_idx()
    for _ in cutlass.range(stage_count, unroll=1):
        pipeline.consumer_wait(state)
        if is_needed:
            sums = _add_stage(spec, sums, Int32(tiles.toint()) + pipeline.get_stage(state) * spec.stage_bytes, warp)
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            pipeline.consumer_release(state)
        state = pipeline.advance_state(state)
    for index in cutlass.range_constexpr(4):
        address = partial + spec.row_sums_offset + Int64(4 * (32 * warp + 8 * index + (lane >> 2)))
        store_if(lane & 3 == 0, address, [sum_over_lanes(sums[index], 4)])


def _add_stage(spec: WeightGradSpec, sums: list[Float32], tile: Int32, warp: Int32) -> list[Float32]:
    """Each ldmatrix reads 8 pixels of the warp's 32 rows."""
    lane, row_bytes, stage_sums = cute.arch.lane_idx(), spec.dy_row_bytes, [Float32(0)] * 4
    for pixel in range(0, TILE_HEIGHT * TILE_WIDTH, 8):
        if spec.is_dy_ncdhw:
            offset = (pixel // TILE_WIDTH * TILE_M + 32 * warp + lane) * row_bytes + pixel % TILE_WIDTH * 2
        else:
            warp_offset = warp * (64 if spec.dy_block == TILE_M else DY_STAGE_BYTES // 2)
            offset = warp_offset + (pixel + (lane & 7)) * row_bytes + (lane >> 3) * 16
        words = load_matrices(tile + swizzle_offset(offset, row_bytes), transpose=not spec.is_dy_ncdhw)
        pairs = [unpack_pair(word, DTYPES[spec.dtype]) for word in words]
        stage_sums = [total + (low + high) for total, (low, high) in zip(stage_sums, pairs, strict=True)]
    return [total + stage_sum for total, stage_sum in zip(sums, stage_sums, strict=True)]
