"""The GEMM's tile shape and shared-memory budget. Imports without the DSL."""

from dataclasses import dataclass

from avkernels.kernels.hopper.spec import SHARED_MEMORY_BYTES, get_element_bytes
from avkernels.kernels.integers import round_up

ROW_BYTES = 128  # of an operand tile in shared memory, and its swizzle
BLOCK_M = 64  # rows of A in one accumulator
TILE_M = 2 * BLOCK_M
BLOCK_BYTES = BLOCK_M * ROW_BYTES
B_OFFSET = TILE_M * ROW_BYTES  # in a stage, which holds both blocks of A and then B
_MAX_STAGES = 8
_BARRIER_BYTES = 256


@dataclass(frozen=True)
class GemmConfig:
    """A is K-major. B is K-major too, or with `is_b_n_major` a sequence of (tile_k, ROW_BYTES) blocks along N."""

    dtype: str
    tile_n: int
    cluster_size: int
    epilogue_bytes: int  # of shared memory
    is_b_n_major: bool = False

    @property
    def tile_k(self) -> int:
        return ROW_BYTES // get_element_bytes(self.dtype)

    @property
    def stage_bytes(self) -> int:
        return (TILE_M + self.tile_n) * ROW_BYTES

    @property
    def stages(self) -> int:
        """As many as fit beside the epilogue's buffers and the barriers."""
        free_bytes = SHARED_MEMORY_BYTES - round_up(self.epilogue_bytes + _BARRIER_BYTES, 1024)
        return min(_MAX_STAGES, free_bytes // self.stage_bytes)
