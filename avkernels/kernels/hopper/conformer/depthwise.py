"""The depthwise convolution of a warp's 16 channels over one tile, as banded matrix products on the tensor cores.

For one channel, row m of A is the window of GLU frames that outputs 8m to 8m + 7 read, and column n of B holds the
taps, moved down by n. An 8 x 8 fragment of A is then 64 consecutive frames, as is one of the result. A tile is

- PLAIN if all that it reads lies in one utterance;
- otherwise MASKED: each window keeps one utterance's frames, and one in which an utterance starts is listed again;
- then repeated as NONFINITE if a sum was not finite, since the band's zeros carry a NaN to outputs that do not read it.
  That pass clears such frames, and a second product counts how many of them each output really reads.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int16, Int32, Int64

from avkernels.kernels.hopper.common.activations import apply_activation
from avkernels.kernels.hopper.common.arithmetic import is_in_bounds, multiply_add, select_value
from avkernels.kernels.hopper.common.conversions import DTYPES, pack_pair
from avkernels.kernels.hopper.common.copies import (
    load_half_if,
    load_matrices,
    load_vector,
    store_if,
    store_vector,
)
from avkernels.kernels.hopper.common.warp_mma import multiply_fragments
from avkernels.kernels.hopper.conformer import config
from avkernels.kernels.hopper.conformer.config import WARP_CHANNELS, Addresses, ConformerSpec, Geometry, Workspace
from avkernels.kernels.hopper.gemm.mainloop import MmaPauseFlag

PLAIN, MASKED, NONFINITE = range(3)
_POSITIVE = 0x3C00  # in both 16-bit formats

Fragments = dict[tuple[int, int], Int32]  # of A, by block of 8 windows and by step of 8 frames along them


class Block(NamedTuple):
    """A lane's view of 8 windows."""

    loaded: Int32  # the column of the buffer at which the window that this lane addresses for ldmatrix starts
    row: Int32  # of this lane's first output
    utterance: Int32 | None = None  # that its window keeps


@dataclass(frozen=True)
class Depthwise:
    spec: ConformerSpec
    addresses: Addresses
    geometry: Geometry
    workspace: Workspace
    pause_flag: MmaPauseFlag
    lane: Int32
    buffer: Int32  # the warp's GLU frames, a row for each channel, history first
    channel: Int32  # the warp's first
    row: Int32  # that the tile's first GLU frame has
    first_row: Int32  # of the range: frames before it were not computed

    @property
    def dtype(self) -> Any:
        return DTYPES[self.spec.dtype]

    @property
    def steps(self) -> range:
        return range(self.spec.window_steps)

    @property
    def window_offset(self) -> Int32:
        """The distance from a window's first frame to its first output."""
        return self.spec.history - self.geometry.lag

    @property
    def first_output(self) -> Int32:
        """The row of the range's first output."""
        return select_value(self.first_row == 0, 0, self.first_row + self.window_offset)

    @property
    def tile_output(self) -> Int32:
        """The row of the tile's first output."""
        return self.row - self.geometry.lag

    @cute.jit
    def convolve_tile(self) -> None:
        spec, geometry, oldest, nonfinite_marker = self.spec, self.geometry, self.row - self.spec.history, Float32(0)
        if (oldest >= self.first_row) & (oldest % geometry.pitch + spec.history + spec.tile_frames <= geometry.frames):
            nonfinite_marker = self._run_pass(PLAIN, self._list_plain_blocks())
        else:
            nonfinite_marker = self._run_listed_passes(MASKED)
        if cute.arch.vote_any_sync(~(nonfinite_marker == 0)):
            self._run_listed_passes(NONFINITE)
        if cutlass.const_expr(spec.streaming):
            self._write_next_cache()

    def _list_plain_blocks(self) -> list[Block]:
        starts = range(0, self.spec.tile_frames, config.BLOCK_FRAMES)
        return [Block(start + self.lane % 8 * 8, self.tile_output + start + 2 * self.lane) for start in starts]

    @cute.jit
    def _run_listed_passes(self, mode: cutlass.Constexpr) -> Float32:
        """Convolve the tile's windows, and again each window in which an utterance starts."""
        frames, pitch, nonfinite_marker = self.spec.tile_frames, self.geometry.pitch, Float32(0)
        first, last = (max(self.tile_output + offset, Int32(0)) // pitch for offset in (0, frames - 1))
        for start in cutlass.range(0, frames // 8 + last - first, frames // 8 + 8, unroll=1):
            blocks = [self._make_listed_block(start + offset, first, last) for offset in range(0, frames // 8 + 8, 8)]
            nonfinite_marker += self._run_pass(mode, blocks)
        return nonfinite_marker

    def _make_listed_block(self, start: Int32, first: Int32, last: Int32) -> Block:
        """`first` and `last` are the utterances of the tile's first and last output."""
        windows, pitch = self.spec.tile_frames // 8, self.geometry.pitch
        items = [start + self.lane % 8, start + self.lane // 4]
        starting = [first + 1 + item - windows for item in items]
        loaded, own = (
            select_value(
                item < windows, 8 * item, cutlass.max(cutlass.min(utterance, last) * pitch - self.tile_output, 0) & ~7
            )
            for item, utterance in zip(items, starting, strict=True)
        )
        row = self.tile_output + own
        again = select_value(starting[1] <= last, starting[1], self.geometry.batch)
        return Block(
            loaded, row + self.lane % 4 * 2, select_value(start < windows, cutlass.max(row, 0) // pitch, again)
        )

    @cute.jit
    def _run_pass(self, mode: cutlass.Constexpr, blocks: list[Block]) -> Float32:
        """Return NaN if a sum was not finite, and else 0."""
        channel_count, nonfinite_marker = self._count_channels_per_batch(mode), Float32(0)
        for first in cutlass.range(0, WARP_CHANNELS, channel_count, unroll=1):
            nonfinite_marker += self._convolve_channels(mode, blocks, first, channel_count)
        return nonfinite_marker

    def _count_channels_per_batch(self, mode: int) -> int:
        """Return the number of channels whose bands fit in the registers."""
        if mode == NONFINITE or (mode == MASKED and self.spec.streaming):
            return 1
        room = (80 if mode == PLAIN and not self.spec.streaming else 40) // self.spec.window_steps
        return min(2 ** int(math.log2(room)), WARP_CHANNELS)

    @cute.jit
    def _convolve_channels(
        self, mode: cutlass.Constexpr, blocks: list[Block], first: Int32, count: cutlass.Constexpr
    ) -> Float32:
        """Issue the MMAs of `count` channels while the other warpgroup pauses, and then store their outputs."""
        spec, size, nonfinite_marker = self.spec, self.spec.tap_bytes, Float32(0)
        table = self.workspace.taps + Int64((self.channel + first) * size)
        diagonal = table + Int64(4 * self._get_band_offset())
        self.pause_flag.set_requested(count > 1)
        bands = [[load_vector(diagonal + index * size + 32 * step)[0] for step in self.steps] for index in range(count)]
        cute.arch.sync_warp()  # keeps the compiler from moving each load down to its use, where it would wait for L2
        results = self._multiply_channels(mode, blocks, first, bands)
        affine = load_vector(table + Int64((self.lane % count + 1) * size - 8), Float32, 2)
        self.pause_flag.set_requested(False)
        if self.channel + first < spec.inner:
            nonfinite_marker = self._store_outputs(mode, blocks, first, results, affine)
        return nonfinite_marker

    def _multiply_channels(self, mode: int, blocks: list[Block], first: Int32, bands: Any) -> list[list[list[Float32]]]:
        """Return each channel's sums. Loads run a fixed distance ahead of the products, which bounds the registers."""
        results: list[list[list[Float32]]] = []
        waiting, ahead = [], min(2, 10 // self.spec.window_steps)
        for index in range(len(bands) + ahead):
            if index < len(bands):
                waiting.append(self._load_fragments(self.buffer + (first + index) * self.spec.glu_pitch, blocks))
                cute.arch.sync_warp()
            if index >= ahead:
                fragments, band = waiting.pop(0), bands[len(results)]
                if mode != PLAIN:
                    fragments = self._mask_fragments(fragments, blocks, self.channel + first + len(results))
                results.append(
                    self._multiply_with_nonfinite_mask(fragments, band)
                    if mode == NONFINITE
                    else self._multiply_band(fragments, band)
                )
        return results

    def _store_outputs(
        self, mode: int, blocks: list[Block], first: Int32, results: Any, affine: list[Float32]
    ) -> Float32:
        """Lane l holds the scale and shift of channel l."""
        spec, nonfinite_marker = self.spec, Float32(0)
        affines = [[cute.arch.shuffle_sync(term, index) for term in affine] for index in range(len(results))]
        high_halves = []
        for position, block in enumerate(blocks):
            target = spec.get_hidden_address(self.workspace.hidden, Int64(block.row), Int64(self.channel + first))
            for index, sums in enumerate(results):
                nonfinite_marker = multiply_add(
                    sums[position][0], 0, nonfinite_marker
                )  # a NaN frame reaches all sums of its windows
                values = [multiply_add(total, *affines[index]) for total in sums[position]]
                if not spec.row_norm:
                    values = [apply_activation(value, spec.activation) for value in values]
                word, address = pack_pair(values[0], values[1], self.dtype), target + index * config.ROW_BYTES
                if mode == PLAIN:
                    store_vector(address, [word])
                else:
                    store_if(self._owns_output(block, 0), address, [word])
                    high_halves.append((self._owns_output(block, 1) & ~self._owns_output(block, 0), address + 2, word))
        if high_halves:
            self._store_high_halves(high_halves)
        return nonfinite_marker

    @cute.jit
    def _store_high_halves(self, stores: Any) -> None:
        """An utterance that starts on an odd row overwrites the previous utterance's half of that word."""
        if self.geometry.pitch & 1 != 0:
            cute.arch.sync_warp()
            for condition, address, word in stores:
                store_if(condition, address, [Int16(word >> 16)])

    def _get_band_offset(self) -> Int32:
        """Return the index, in a channel's table, of this lane's word of the band's first fragment."""
        return self.lane % 4 * 2 - self.lane // 4 + 7

    def _owns_output(self, block: Block, side: int) -> Any:
        geometry, row = self.geometry, block.row + side
        is_inside = is_in_bounds(row - block.utterance * geometry.pitch, geometry.pitch)
        return is_inside & (row >= self.first_output) & (block.utterance < geometry.batch)

    def _list_mmas(self, count: int) -> list[tuple[range, range]]:
        """Return the blocks and the steps, at most two of each, of every MMA."""
        return [(range(count)[b : b + 2], self.steps[s : s + 2]) for s in self.steps[::2] for b in range(0, count, 2)]

    def _load_fragments(self, frames: Int32, blocks: list[Block]) -> Fragments:
        fragments: Fragments = {}
        products = sorted(self._list_mmas(len(blocks)), key=lambda part: -len(part[0]) * len(part[1]))
        order = [(block, step) for pair, steps in products for step in steps for block in pair]
        for first in range(0, len(order), 4):
            matrices, column = order[first : first + 4], Int32(0)
            for matrix, (block, step) in enumerate(matrices):
                column = select_value(self.lane // 8 >= matrix, blocks[block].loaded + 8 * step, column)
            fragments.update(zip(matrices, load_matrices(frames + 2 * column), strict=False))
        return fragments

    def _mask_fragments(self, fragments: Fragments, blocks: list[Block], channel: Int32) -> Fragments:
        """Replace the frames outside the utterance with zeros or cached frames."""
        spec, geometry, result = self.spec, self.geometry, {}
        for (block, step), word in fragments.items():
            _, row, utterance = blocks[block]
            first = row - self.window_offset - utterance * geometry.pitch
            frame = first + 8 * step
            word &= _make_half_mask(
                is_in_bounds(frame, geometry.frames), is_in_bounds(frame + 1, geometry.frames), 0xFFFF
            )
            if spec.streaming:
                kept = spec.taps - 1
                index = select_value((utterance < geometry.batch) & (channel < spec.inner), first + kept, kept)
                cached = self.addresses.cache + self._get_cache_offset(utterance, index, channel)
                for side in range(2):
                    address = cached + 2 * spec.inner * (8 * step + side)
                    word |= load_half_if(is_in_bounds(index + 8 * step + side, kept), address) << 16 * side
            result[block, step] = word
        return result

    def _multiply_band(self, fragments: Fragments, band: list[Int32]) -> list[list[Float32]]:
        """Return this lane's two sums in each block."""
        count = len(fragments) // len(band)
        sums = {block: [Float32(0)] * 4 for block in range(0, count, 2)}
        for pair, steps in self._list_mmas(count):
            a = [fragments.get((pair[0] + half, step), Int32(0)) for step in steps for half in range(2)]
            sums[pair[0]] = multiply_fragments(a, [band[step] for step in steps], sums[pair[0]], self.dtype)
        return [sums[block - block % 2][block % 2 * 2 :][:2] for block in range(count)]

    def _multiply_with_nonfinite_mask(self, fragments: Fragments, band: list[Int32]) -> list[list[Float32]]:
        exponent = 0x7F80 if self.dtype is cutlass.BFloat16 else 0x7C00
        finite, marks = {}, {}
        for key, word in fragments.items():
            low, high = (word >> shift & exponent == exponent for shift in (0, 16))
            finite[key], marks[key] = word & ~_make_half_mask(low, high, 0xFFFF), _make_half_mask(low, high, _POSITIVE)
        taps = [
            self._get_band_offset() + 8 * step - 7 - (self.window_offset - self.geometry.left) for step in self.steps
        ]
        reads = [
            _make_half_mask(is_in_bounds(tap, self.spec.taps), is_in_bounds(tap + 1, self.spec.taps), _POSITIVE)
            for tap in taps
        ]
        return [
            [select_value(count > 0, math.nan, total, Float32) for total, count in zip(*pair, strict=True)]
            for pair in zip(self._multiply_band(finite, band), self._multiply_band(marks, reads), strict=True)
        ]

    @cute.jit
    def _write_next_cache(self) -> None:
        """The tile with an utterance's last valid frame has the frames to keep in its buffer. Streams have no lag."""
        spec, geometry, kept = self.spec, self.geometry, self.spec.taps - 1
        first, end = (
            self.row // geometry.pitch,
            min((self.row + spec.tile_frames - 1) // geometry.pitch + 1, geometry.batch),
        )
        for item in cutlass.range(first * kept + self.lane, end * kept, 32, unroll=1):
            utterance, index = item // kept, item % kept
            length = load_vector(self.workspace.lengths + Int64(utterance) * 4)[0]
            last = utterance * geometry.pitch + max(length - 1, 0)
            if is_in_bounds(last - self.row, spec.tile_frames) & (last >= self.first_output):
                column = spec.history + utterance * geometry.pitch + length - kept + index - self.row
                for channel in cutlass.range(self.channel, min(self.channel + WARP_CHANNELS, spec.inner)):
                    frames = self.buffer + (channel - self.channel) * spec.glu_pitch
                    value = load_vector(frames + 2 * column, Int16)[0]
                    if length + index < kept:
                        older = self.addresses.cache + self._get_cache_offset(utterance, length + index, channel)
                        value = load_vector(older, Int16)[0]
                    store_vector(self.addresses.next_cache + self._get_cache_offset(utterance, index, channel), [value])

    def _get_cache_offset(self, utterance: Int32, index: Int32, channel: Int32) -> Int64:
        return 2 * ((Int64(utterance) * (self.spec.taps - 1) + Int64(index)) * self.spec.inner + Int64(channel))


def _make_half_mask(low: Any, high: Any, bits: int) -> Int32:
    """Return a word with `bits` in the halves whose condition holds."""
    return select_value(low, bits, 0) | select_value(high, bits, 0) << 16
