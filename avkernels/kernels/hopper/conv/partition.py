"""The output pixels and channels of one consumer thread, and their addresses in global memory.

A thread has two pixels of each 64-pixel block, and a quarter of each pixel's channels.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from cutlass import Boolean, Float32, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import make_opaque_address, select_value
from avkernels.kernels.hopper.common.conversions import DTYPES, convert_to_float32
from avkernels.kernels.hopper.common.copies import load_if, store_if, transpose_matrix
from avkernels.kernels.hopper.conv.arguments import Axes
from avkernels.kernels.hopper.conv.config import STRIP_WIDTH, StoreMode
from avkernels.kernels.hopper.conv.registers import round_values
from avkernels.kernels.hopper.conv.schedule import Schedule, WorkTile

FRAGMENT_SIZE = 8  # values handled together: one vector in a channels-last tensor, or two in float32
_NO_CHANNELS = -256  # below every channel offset, which can be negative


class Pixel(NamedTuple):
    """`down` and `across` count input pixels from the thread's first."""

    frame: int
    block: int
    half: int
    down: int
    across: int


def _trace_once[Method: Callable[..., Any]](method: Method) -> Method:
    """Reuse a result for the same arguments, which shortens the compile. Pixels are compared by value."""

    @functools.wraps(method)
    def get_result(self: Any, *arguments: Any) -> Any:
        key = method, *(each if isinstance(each, Pixel | int) else id(each) for each in arguments)
        if key not in self._results:
            self._results[key] = method(self, *arguments), arguments  # which keeps their ids in use
        return self._results[key][0]

    return cast(Method, get_result)


@dataclass(frozen=True)
class ThreadPartition:
    """One thread's part of one tile. A pixel's values are numbered as its accumulators are.

    An instance holds traced values, so a run-time branch or loop must use a copy.
    """

    schedule: Schedule
    tile: WorkTile
    warp: Int32  # among the consumers' eight
    lane: Int32
    frames: tuple[int, ...] = (0,)
    is_scaled: bool = False  # the tensor holds scaled activations, and not y's dtype
    _results: dict[Any, Any] = field(default_factory=dict, init=False)

    @property
    def dtype(self) -> Any:
        return DTYPES["float16" if self.is_scaled else self.schedule.spec.output_dtype]

    @property
    def element_bytes(self) -> int:
        return self.dtype.width // 8

    @property
    def pixels(self) -> list[Pixel]:
        config = self.schedule.spec.tile
        return [
            Pixel(frame, block, half, (8 * block + half) // config.strips, STRIP_WIDTH * (half % config.strips))
            for frame in self.frames
            for block in range(config.mma_m_count)
            for half in range(2)
        ]

    @property
    def fragments(self) -> list[range]:
        count = self.schedule.spec.tile.tile_n // 4
        return [range(first, min(first + FRAGMENT_SIZE, count)) for first in range(0, count, FRAGMENT_SIZE)]

    @property
    def pixel_major_order(self) -> list[tuple[Pixel, range]]:
        return list(itertools.product(self.pixels, self.fragments))

    @property
    @_trace_once
    def first_strip(self) -> Int32:
        config = self.schedule.spec.tile
        return 8 * config.mma_m_count * (config.warpgroups - 1) * (self.warp >> 2) + 2 * (self.warp & 3)

    @property
    @_trace_once
    def first_row(self) -> Int32:
        return self.tile.top + (self.first_strip >> self.schedule.spec.tile.strips.bit_length() - 1)

    @property
    @_trace_once
    def first_column(self) -> Int32:
        return self.tile.left + STRIP_WIDTH * (self.first_strip & self.schedule.spec.tile.strips - 1) + (self.lane >> 2)

    @property
    @_trace_once
    def first_channel(self) -> Int32:
        return self.schedule.get_first_channel(self.tile) + self.schedule.spec.channels_per_thread * (self.lane & 3)

    @_trace_once
    def get_channel_offset(self, value: int) -> Any:
        """Return the offset from `first_channel`: a constant, except in a last fragment of half the length."""
        spec = self.schedule.spec
        step = spec.get_column_channel(8 * (value // 2) + value % 2)
        is_short = spec.channels_per_thread == 8 and step >= spec.tile.tile_n & -32
        return step - 4 * (self.lane & 3) if is_short else step

    @_trace_once
    def is_in_bounds(self, pixel: Pixel) -> Boolean:
        extents = self.schedule.extents
        rows, columns = extents.height - self.first_row, extents.width - self.first_column
        if (config := self.schedule.spec.tile).stacks_columns:
            columns = select_value(self.lane >> 2 < config.width, columns, 0)
        return (rows > pixel.down) & (columns > pixel.across) & (self.tile.frame + pixel.frame >= 0)

    @_trace_once
    def count_channels(self, pixel: Pixel, skipped: Any = 0) -> Int32:
        """Return the bound on this thread's channel offsets, which none meets if `pixel` is out of bounds."""
        is_in_bounds, channels = self.is_in_bounds(pixel), self.schedule.extents.out_channels
        return select_value(is_in_bounds, channels - self.first_channel - skipped, _NO_CHANNELS)

    def get_address(self, base: Int64, strides: Axes, pixel: Pixel, value: int) -> Int64:
        stride = 1 if self.schedule.spec.stores_vectors else strides.channel
        return self._locate_pixel(base, strides, pixel) + self.element_bytes * self.get_channel_offset(value) * stride

    @_trace_once
    def _locate_pixel(self, base: Int64, strides: Axes, pixel: Pixel) -> Int64:
        """Vectors are stored pixel by pixel, so deriving an address from the previous one keeps one in registers."""
        spec = self.schedule.spec
        scale, index = spec.upsample_factor, self.pixels.index(pixel) if spec.stores_vectors else 0
        before = self.pixels[index - 1] if index else Pixel(0, 0, 0, 0, 0)
        frame, _, _, down, across = map(operator.sub, pixel, before)
        step = frame * strides.frame + scale * (down * strides.row + across * strides.column)
        start = self._locate_pixel(base, strides, before) if index else self._locate_origin(base, strides)
        return make_opaque_address(start + self.element_bytes * step)

    @_trace_once
    def _locate_origin(self, base: Int64, strides: Axes) -> Int64:
        spec, (down, across) = self.schedule.spec, self.schedule.get_phase(self.tile)
        strides = strides._replace(channel=1) if spec.stores_vectors else strides
        row, column = spec.upsample_factor * self.first_row + down, spec.upsample_factor * self.first_column + across
        first = self.tile.batch, self.first_channel, self.tile.frame, row, column
        offset = sum(Int64(index) * stride for index, stride in zip(first, strides, strict=True))
        return base + self.element_bytes * offset

    def load_fragment(self, base: Int64, strides: Axes, pixel: Pixel, fragment: range) -> list[Any]:
        """Issue the loads of a fragment. `convert_loaded` converts the result to float32."""
        spec = self.schedule.spec
        if spec.store_mode == StoreMode.NCDHW_TMA:
            return self._load_transposed(base, strides, pixel, fragment)
        count = self._count_values_per_access(fragment)
        access = (Int32, count // 2) if count > 1 and self.dtype.width == 16 else (self.dtype, count)
        locations = self._list_accesses(base, strides, pixel, fragment)
        return [item for location in locations for item in load_if(*location, *access)]

    def convert_loaded(self, loaded: list[Any]) -> list[Float32]:
        transposes = self.schedule.spec.store_mode == StoreMode.NCDHW_TMA
        return convert_to_float32([transpose_matrix(word) for word in loaded] if transposes else loaded, self.dtype)

    def _load_transposed(self, base: Int64, strides: Axes, pixel: Pixel, fragment: range) -> list[Int32]:
        """In each 8x8 matrix, lane 4g + t reads pixels 2t and 2t + 1 of channel g. A strip is all inside or outside."""
        shift, size = (self.lane >> 2) - 2 * (self.lane & 3), self.schedule.spec.output_bytes
        channels = self.count_channels(pixel, shift)
        address = self.get_address(base + size * Int64(shift) * (strides.channel - 1), strides, pixel, fragment[0])
        words = []
        for value in fragment[::2]:
            words += load_if(channels > self.get_channel_offset(value), address)
            address = make_opaque_address(address) + 8 * size * strides.channel
        return words

    def store_fragment(self, base: Int64, strides: Axes, pixel: Pixel, fragment: range, values: list[Any]) -> None:
        groups = itertools.batched(values, self._count_values_per_access(fragment))
        items = [round_values(group, self.dtype) for group in groups]
        for location, item in zip(self._list_accesses(base, strides, pixel, fragment), items, strict=True):
            store_if(*location, item)

    def _count_values_per_access(self, fragment: range) -> int:
        spec = self.schedule.spec
        return min(spec.channels_per_thread, len(fragment)) if spec.stores_vectors else 1

    def _list_accesses(
        self, base: Int64, strides: Axes, pixel: Pixel, fragment: range
    ) -> Iterator[tuple[Boolean, Int64]]:
        """Yield the predicate and the address of each access.

        Both derive from the pixel, since the compiler would keep terms common to all pixels in a register per channel.
        """
        channels = self.count_channels(pixel)
        spec, address = self.schedule.spec, self.get_address(base, strides, pixel, fragment[0])
        yield channels > self.get_channel_offset(fragment[0]), address
        for before, value in itertools.pairwise(fragment[:: self._count_values_per_access(fragment)]):
            step = self.element_bytes * (self.get_channel_offset(value) - self.get_channel_offset(before))
            address = address + step if spec.stores_vectors else make_opaque_address(address) + step * strides.channel
            yield channels > self.get_channel_offset(value), address
