"""The geometry of a packed sequence, whose length is known only on the device."""

import cutlass
from cutlass import Int32, Int64

from avkernels.kernels.hopper.common.copies import load_row_count
from avkernels.kernels.hopper.conformer.config import Addresses, ConformerSpec, Geometry
from avkernels.kernels.integers import ceil_div


def limit_rows(spec: ConformerSpec, addresses: Addresses, geometry: Geometry) -> Geometry:
    """Return `geometry` for the rows in use, with every range shortened in proportion.

    The prepare kernel is not a dependent launch, so later kernels may call this before they wait for their predecessor.
    """
    if not spec.is_packed:
        return geometry
    rows = cutlass.max(load_row_count(addresses.row_count, geometry.frames), Int32(1))
    stride = Int32(ceil_div(Int64(spec.get_range_stride(geometry.range_tiles)) * Int64(rows), Int64(geometry.frames)))
    return geometry._replace(
        frames=rows, pitch=rows, range_tiles=ceil_div(stride + spec.overlap_rows, spec.tile_frames)
    )
