"""The transposition kernels' arguments, and the mapping from CTAs to tiles."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import delinearize_index, make_fast_divmod, select_value
from avkernels.kernels.hopper.common.placeholders import make_fake_5d_tensor, make_fake_fields
from avkernels.kernels.hopper.layout.config import Tile, TransposeJob
from avkernels.kernels.integers import ceil_div
from avkernels.kernels.problems.transposition import Transposition


class Tiling(NamedTuple):
    """One CTA per tile. Tiles of the same voxels have adjacent indices, so that NDHWC memory is accessed in order."""

    rows: Int32
    columns: Int32
    rows_first: Int32
    first_count: Any
    second_count: Any


def make_tiling(job: TransposeJob, rows: Int32) -> tuple[Tiling, Int32]:
    """Return the tiling that covers `rows` rows, and its CTA count. Call this from a `cute.jit` launcher."""
    problem, tile, _ = job
    row_blocks, column_blocks = ceil_div(rows, tile.rows), ceil_div(problem.columns, tile.columns)
    first, second = map(make_fast_divmod, _swap_unless(problem.rows_are_channels, row_blocks, column_blocks))
    cta_count = problem.batch * row_blocks * column_blocks
    return Tiling(tile.rows, tile.columns, problem.rows_are_channels, first, second), cta_count


def get_tile_origin(tiling: Tiling) -> tuple[Int32, Int32, Int32]:
    """Return this CTA's image, first row and first column."""
    first, second, image = delinearize_index(cute.arch.block_idx()[0], (tiling.first_count, tiling.second_count))
    row_blocks, column_blocks = _swap_unless(tiling.rows_first, first, second)
    return image, row_blocks * tiling.rows, column_blocks * tiling.columns


@cute.jit
def allow_overlap() -> None:
    """Call this first in a kernel. The last CTA waits for the preceding kernel, so later work depends on both."""
    cute.arch.griddepcontrol_launch_dependents()
    if cute.arch.block_idx()[0] == cute.arch.grid_dim()[0] - 1:
        cute.arch.griddepcontrol_wait()


def make_fake_arguments(dtype: str) -> tuple[Any, ...]:
    """Return placeholders for the source, the target's address and the job."""
    problem = Transposition._make(scalar_type(0) for scalar_type in (Int32, Int32, Int32, Int32, Int64, Int64, Int32))
    job = TransposeJob(problem, make_fake_fields(Tile, Int32), cutlass.Boolean(0))
    return make_fake_5d_tensor(dtype), Int64(0), job


def _swap_unless(keeps_order: Int32, a: Int32, b: Int32) -> tuple[Int32, Int32]:
    return select_value(keeps_order != 0, a, b), select_value(keeps_order != 0, b, a)
