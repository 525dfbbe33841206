"""The call's geometry and the current CTA's strip, as the tile and thumbnail writers read them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64


class Geometry(NamedTuple):
    """The fields of type Any are FastDivmod divisors."""

    gh: Int32
    grid_width: Any
    tile_size: Any
    strips_per_image: Any
    item_extents: tuple[Any, Any]  # the vectors that cover a tile row, and the pixel rows of a full strip
    plane_bytes: Int64
    inverse_box_area: Float32  # 1 / (gh * gw)

    @property
    def gw(self) -> Int32:
        return self.grid_width.divisor


@dataclass(frozen=True)
class StripContext:
    """`rows` thumbnail rows of `image`, starting at `first_row`.

    `pixels` is their input's address in shared memory, and `affine` has each channel's (scale, shift).
    """

    dtype: Any
    geometry: Geometry
    image: Int32
    first_row: Int32
    rows: Int32
    pixels: Int32
    affine: tuple[Any, ...]

    @property
    def tile_size(self) -> Int32:
        return self.geometry.tile_size.divisor

    @property
    def element_bytes(self) -> int:
        return self.dtype.width // 8
