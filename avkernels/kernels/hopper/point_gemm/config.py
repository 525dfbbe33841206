"""The kernel's tile shape, shared-memory budget and run-time arguments. Imports without the DSL."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from avkernels.kernels.hopper.spec import SHARED_MEMORY_BYTES, KernelSpec
from avkernels.kernels.integers import round_up

TILE_K = 64
ROW_BYTES = 2 * TILE_K  # of an operand tile in shared memory, and its swizzle
BLOCK_POSITIONS = 128  # of one TMA box, half of which goes to each consumer warpgroup
CLUSTER_SIZE = 2  # CTAs that share each load of filters
_BARRIER_BYTES = 1024
_MAX_STAGES = 8


@dataclass(frozen=True)
class PointGemmSpec(KernelSpec):
    """A CTA computes `blocks` blocks of positions by `tile_n` output channels."""

    blocks: int
    tile_n: int
    taps: int
    depth: int

    entry_point = "avkernels.kernels.hopper.point_gemm.kernel:make_entry"

    @property
    def tile_m(self) -> int:
        return self.blocks * BLOCK_POSITIONS

    @property
    def frames(self) -> int:
        return (self.depth + 1) // 2

    @property
    def products(self) -> int:
        return self.frames**2

    @property
    def box_positions(self) -> int:
        return BLOCK_POSITIONS + self.taps - 1

    @property
    def block_bytes(self) -> int:
        return round_up(self.box_positions * ROW_BYTES, 1024)

    @property
    def tap_bytes(self) -> int:
        """The size of a stage of filters."""
        return self.tile_n * ROW_BYTES

    @property
    def operand_stages(self) -> int:
        return 6 if self.taps == 1 else 3

    @property
    def filter_stages(self) -> int:
        """As many as fit in the remaining shared memory."""
        free_bytes = SHARED_MEMORY_BYTES - _BARRIER_BYTES - self.operand_stages * self.blocks * self.block_bytes
        return min(free_bytes // self.tap_bytes, _MAX_STAGES)


def get_column_channel(column: Any) -> Any:
    """Return the channel of a tile that an accumulator column computes. A thread then holds 8 adjacent channels."""
    return (column & -32) + 8 * (column >> 1 & 3) + 2 * (column >> 3 & 3) + (column & 1)


class GemmSizes(NamedTuple):
    points: Any
    positions: Any
    in_channels: Any
    out_channels: Any
    multiprocessors: Any


class GemmAddresses(NamedTuple):
    operands: Any
    filters: Any
    sums: Any
