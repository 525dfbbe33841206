"""The consumer warpgroups, which hold one accumulator in fp32 and a second in packed fp16 registers.

Two in fp32 would halve the tile, and so load more bytes per product. The second also holds each finished frame, which
is stored while the next pass multiplies.

| pass | the accumulator after it | the packed registers after it |
|---|---|---|
| 0 | n | n |
| 1 | m + n | m - n |
| 2 | m - n, once m + n + p has moved | frame 0 |
| 3 | m - n + q | frame 1 |
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float16, Float32, Int32, Int64
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import warpgroup

from avkernels.kernels.hopper.common import wgmma
from avkernels.kernels.hopper.common.arithmetic import read_bounded_lane_id, select_value
from avkernels.kernels.hopper.common.copies import store_if
from avkernels.kernels.hopper.common.pipeline import Pipeline
from avkernels.kernels.hopper.point_gemm.config import BLOCK_POSITIONS, CLUSTER_SIZE, ROW_BYTES, TILE_K

_STORE_STEPS = 4  # stages over which a frame's stores are spread
_PACK = "cvt.rn.f16x2.f32 $2, $1, $0;"
_UNPACK = "@p cvt.f32.f16 $0, low; @p cvt.f32.f16 $1, high;"
# The accumulators are rounded too, or frame 1 would get twice the rounding error.
_ROUND = f"{_PACK} mov.b32 {{low, high}}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high;"
_SUBTRACT_TWICE = (
    "cvt.f32.f16 a, low; cvt.f32.f16 b, high; fma.rn.f32 a, a, -2.0, $0; fma.rn.f32 b, b, -2.0, $1; "
    "@p cvt.rn.f16x2.f32 $2, b, a;"
)
_SWAP = f"cvt.rn.f16x2.f32 word, $1, $0; {_UNPACK} @p mov.b32 $2, word;"


class Registers(NamedTuple):
    """`packed` is in the order of the stores: block, row, vector of 8 channels, pair."""

    accumulators: list[cute.Tensor]
    packed: cute.Tensor


class Target(NamedTuple):
    """A thread's first output, and the positions and channels that exist from there on."""

    address: Int64
    positions: Int32
    channels: Int32


@dataclass(frozen=True)
class Consumer:
    schedule: Any
    operands: Pipeline
    operand_tiles: cute.Pointer
    filters: Pipeline
    filter_tiles: cute.Pointer
    sums: Int64
    warp: Int32

    @cute.jit
    def compute_tiles(self) -> None:
        spec, states = self.schedule.spec, (Int32(0), Int32(0))  # of the operands and of the filters
        packed = cute.make_rmem_tensor(spec.blocks * spec.tile_n // 4, Int32)
        packed.fill(0)
        previous = Int32(-1)
        start, stop, step = self.schedule.get_work_range()
        for index in cutlass.range(start, stop, step, unroll=1):
            states = self._compute_tile(packed, previous, index, states)
            previous = index
        target = self._locate_outputs(previous, spec.frames - 1)
        for part in cutlass.range_constexpr(_STORE_STEPS):
            self._store_part(packed, target, part)

    def _compute_tile(self, packed: cute.Tensor, previous: Int32, index: Int32, states: Any) -> Any:
        spec = self.schedule.spec
        accumulators = [wgmma.make_accumulator(spec.tile_n) for _ in range(spec.blocks)]
        for accumulator in accumulators:
            accumulator.fill(0.0)
        registers = Registers(accumulators, packed)
        states = self._run_pass(registers, states, self._locate_outputs(previous, spec.frames - 1))
        if spec.depth == 3:
            for code in (_ROUND, _SUBTRACT_TWICE, _SWAP):
                _update_pairs(registers, code, self.schedule.k_tile_count)
                states = self._run_pass(registers, states, self._locate_outputs(index, 0) if code == _SWAP else None)
        _update_pairs(registers, _PACK, self.schedule.k_tile_count)
        return states

    def _locate_outputs(self, index: Int32, frame: int) -> Target:
        """A negative `index` has no outputs."""
        spec, sizes, lane = self.schedule.spec, self.schedule.sizes, read_bounded_lane_id()
        tile = self.schedule.get_tile(cutlass.max(index, 0))
        position = tile.position + 16 * self.warp + (lane >> 2)
        channel = tile.column_tile * spec.tile_n + 8 * (lane & 3)
        first = ((tile.point * spec.frames + frame) * sizes.positions + position) * sizes.out_channels + channel
        positions = select_value(index < 0, 0, sizes.positions - position)
        return Target(self.sums + 2 * Int64(first), positions, sizes.out_channels - channel)

    def _store_part(self, packed: cute.Tensor, target: Target, part: int) -> None:
        spec = self.schedule.spec
        vectors = list(enumerate(itertools.product(range(spec.blocks), (0, 8), range(0, spec.tile_n, 32))))
        count = len(vectors) // _STORE_STEPS
        for index, (block, row, channel) in vectors[part * count : (part + 1) * count]:
            position = block * BLOCK_POSITIONS + row
            address = target.address + Int64(2 * position * self.schedule.sizes.out_channels) + 2 * channel
            exists = (target.positions > position) & (target.channels > channel)
            store_if(exists, address, [packed[4 * index + word] for word in range(4)])

    @cute.jit
    def _run_pass(self, registers: cutlass.Constexpr, states: Any, target: Any = None) -> Any:
        """Add the next product to the accumulators, and meanwhile store the packed registers to `target`, if any.

        One batch of wgmmas stays in flight, so a stage is released once the batch after its last has been issued.
        """
        spec, k_tile_count = self.schedule.spec, self.schedule.k_tile_count
        operand_state, filter_state = states
        previous_operands, previous_filters = operand_state, filter_state
        # Unless the loop provably runs, ptxas serialises every wgmma.
        for k_tile in cutlass.range(cutlass.max(k_tile_count, 1), unroll=1):
            self.operands.consumer_wait(operand_state)
            for tap in cutlass.range_constexpr(spec.taps):
                self.filters.consumer_wait(filter_state)
                self._issue_wgmmas(registers.accumulators, tap, operand_state, filter_state)
                warpgroup.wait_group(1)
                if cutlass.const_expr(tap > 0):
                    self._release_stages(previous_filters)
                elif k_tile > 0:
                    self._release_stages(previous_filters, previous_operands)
                if cutlass.const_expr(target is not None and tap == 0):
                    for part in cutlass.range_constexpr(_STORE_STEPS):
                        if k_tile == cutlass.min(k_tile_count - 1, part):
                            self._store_part(registers.packed, target, part)
                previous_filters = filter_state
                filter_state = self.filters.advance_state(filter_state)
            previous_operands = operand_state
            operand_state = self.operands.advance_state(operand_state)
        warpgroup.wait_group(0)
        self._release_stages(previous_filters, previous_operands)
        return operand_state, filter_state

    def _issue_wgmmas(self, accumulators: Any, tap: int, operand_state: Int32, filter_state: Int32) -> None:
        spec = self.schedule.spec
        mma, block_elements = wgmma.make_mma(Float16, spec.tile_n), spec.block_bytes // 2
        shape = wgmma.MMA_M, TILE_K, spec.taps, spec.blocks, 2, spec.operand_stages
        strides = TILE_K, 1, TILE_K, block_elements, wgmma.MMA_M * TILE_K, spec.blocks * block_elements
        sA = wgmma.make_swizzled_pointer(self.operand_tiles, Float16, ROW_BYTES)
        tCrA = wgmma.make_fragment_a(mma, sA, cute.make_layout(shape, stride=strides))
        tCrA = tCrA[None, None, None, None, None, self.warp >> 2, self.operands.get_stage(operand_state)]
        sB = wgmma.make_swizzled_pointer(self.filter_tiles, Float16, ROW_BYTES)
        layout = cute.make_ordered_layout((spec.tile_n, TILE_K, spec.filter_stages), (1, 0, 2))
        tCrB = wgmma.make_fragment_b(mma, sB, layout)[None, None, None, self.filters.get_stage(filter_state)]
        warpgroup.fence()
        for k in range(TILE_K // wgmma.get_mma_k(Float16)):
            for block, accumulator in enumerate(accumulators):
                cute.gemm(mma, accumulator, tCrA[None, None, k, tap, block], tCrB[None, None, k], accumulator)
        warpgroup.commit_group()

    @cute.jit
    def _release_stages(self, filter_state: Int32, operand_state: Any = None) -> None:
        lane = cute.arch.lane_idx()
        if lane < CLUSTER_SIZE:
            self.filters.consumer_release(filter_state, lane)
        if cutlass.const_expr(operand_state is not None):  # noqa: SIM102 (one test is at compile time)
            if lane == 0:
                self.operands.consumer_release(operand_state)


def _update_pairs(registers: Registers, code: str, predicate: Int32) -> None:
    """Run `code` on each pair of accumulators ($0, $1) and its packed word ($2), whose halves are in low and high.

    `predicate` is never 0. A predicated result must stay in its register, without which ptxas spills.
    """
    code = (
        "{ .reg .pred p; .reg .b16 low, high; .reg .b32 word; .reg .f32 a, b; setp.ne.b32 p, $6, 0; "
        f"mov.b32 {{low, high}}, $2; {code} }}"
    )
    types = Float32, Float32, Int32
    result_type = llvm.StructType.get_literal([dtype.mlir_type for dtype in types])
    order = itertools.product(registers.accumulators, range(2), range(cute.size(registers.accumulators[0]) // 4))
    for index, (accumulator, row, column) in enumerate(order):
        first = 4 * column + 2 * row
        operands = accumulator[first], accumulator[first + 1], registers.packed[index], predicate
        result = llvm.inline_asm(result_type, [value.ir_value() for value in operands], code, "=f,=f,=r,0,1,2,r")
        accumulator[first], accumulator[first + 1], registers.packed[index] = (
            dtype(llvm.extractvalue(dtype.mlir_type, result, [field])) for field, dtype in enumerate(types)
        )
