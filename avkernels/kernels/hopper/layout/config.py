"""The layout kernels' compile-time specs. Sizes, strides and the tile's shape are run-time values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from avkernels.kernels.hopper.spec import SECTOR_BYTES, VECTOR_BYTES, KernelSpec
from avkernels.kernels.integers import ceil_div, round_up
from avkernels.kernels.problems.transposition import Transposition

MAX_TMA_BOX_EXTENT = 256
MAX_EXTENT = 2**31 - 2**16  # of a channel's voxels or a copy's vectors, so that one more tile still fits in Int32
NDHWC_ORDER, NCDHW_ORDER = (1, 4, 3, 2, 0), (4, 3, 2, 1, 0)


class Tile(NamedTuple):
    """The source rows and columns of one CTA. It allocates at least `reserved_shared_bytes`, to limit occupancy."""

    rows: int
    columns: int
    reserved_shared_bytes: int = 0


class TransposeJob(NamedTuple):
    """With `can_overlap` it may start before the preceding transposition, which uses other memory, has finished."""

    problem: Transposition
    tile: Tile
    can_overlap: bool


@dataclass(frozen=True)
class BoxTranspose(KernelSpec):
    """For rows that start on 16-byte boundaries on both sides."""

    method: ClassVar = "tma"
    dtype: str

    entry_point = "avkernels.kernels.hopper.layout.boxes:make_entry"


@dataclass(frozen=True)
class GatherTranspose(KernelSpec):
    """For any alignment. The source or target is unaligned if any of its rows starts off a 16-byte boundary."""

    method: ClassVar = "gather"
    dtype: str
    is_source_unaligned: bool
    is_target_unaligned: bool

    entry_point = "avkernels.kernels.hopper.layout.gather:make_entry"


@dataclass(frozen=True)
class DirectTranspose(KernelSpec):
    """For few channels, few voxels or few bytes, at any alignment. Its item count must fit in Int32."""

    method: ClassVar = "direct"
    dtype: str
    to_ndhwc: bool

    @property
    def channels(self) -> int:
        """The channel count of one item."""
        return 8 if self.to_ndhwc else 4

    def get_item_extents(self, problem: Transposition) -> tuple[Any, Any]:
        """Return (voxels per image, items per voxel)."""
        voxels, channels = (problem.columns, problem.rows) if self.to_ndhwc else (problem.rows, problem.columns)
        return voxels, ceil_div(channels, self.channels)

    entry_point = "avkernels.kernels.hopper.layout.direct:make_entry"


Transpose = BoxTranspose | GatherTranspose | DirectTranspose


@dataclass(frozen=True)
class Realign(KernelSpec):
    """For a source that no transposition describes: a crop, or channels that are innermost but unaligned."""

    dtype: str

    entry_point = "avkernels.kernels.hopper.layout.realign:make_entry"


class Realignment(NamedTuple):
    """Lines of `length` elements, `stride` apart, each zero-padded to `vectors` vectors. The defaults copy nothing.

    `sizes` and `strides` describe the other axes, the target's innermost first. Adjacent threads take `group` vectors
    of a line and then continue in the next line, so that they read adjacent elements.
    """

    items: Any = 0
    length: Any = 0
    vectors: Any = 1
    group: Any = 1
    stride: Any = 0
    sizes: Any = (1, 1, 1)
    strides: Any = (0, 0, 0, 0)


def make_realignment(
    shape: Sequence[int], strides: Sequence[int], order: Sequence[int], element_bytes: int
) -> Realignment:
    """Plan a copy to a dense tensor with axes in `order`, innermost first. That axis is padded to a multiple of 8."""
    (length, *sizes), (stride, *outer_strides) = ([values[axis] for axis in order] for values in (shape, strides))
    vectors = round_up(max(length, 1), 8) * element_bytes // VECTOR_BYTES
    group = vectors if stride <= outer_strides[0] else min(vectors, SECTOR_BYTES // VECTOR_BYTES)
    items = round_up(vectors, group) * math.prod(sizes)
    return Realignment(items, length, vectors, group, stride, tuple(sizes[:3]), tuple(outer_strides))
