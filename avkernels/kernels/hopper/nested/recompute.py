"""The cold path of the output pass: outputs that nested Winograd would get wrong are computed directly, in fp32.

Its error follows the largest of an output's frames, and has a floor where the fp16 operands underflow. So the
input pass records the peak activation of each line of each frame, and the filter pass each time tap's share of a
filter's energy. Together they estimate an output's size. Only its own frames count, which keeps it causal.
"""

import functools
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float32, Int32, Int64

from avkernels.kernels.hopper.common.activations import apply_silu
from avkernels.kernels.hopper.common.arithmetic import select_value
from avkernels.kernels.hopper.common.conversions import convert_from_float32
from avkernels.kernels.hopper.common.copies import load_if, store_vector
from avkernels.kernels.hopper.nested import voxels
from avkernels.kernels.hopper.nested.config import ELEMENT_BYTES, INPUT_VECTORS, Addresses, OutputSpec, Slab
from avkernels.kernels.hopper.norm.elements import load_floats

_MAX_ENERGY_RATIO = 64.0  # of the three frames to the output; it is 3 for equal frames
_MIN_PEAK = 2.0**-10  # of scaled activations, whose usual peak is 2.5 times the headroom


def has_dark_frame(peaks: list[Float32]) -> Boolean:
    """Return whether the peaks of an output's frames allow it to be inaccurate, for some filter."""
    energies = [peak * peak for peak in peaks]
    return (functools.reduce(cutlass.min, energies) < _get_energy_threshold(energies)) & (sum(peaks[1:], peaks[0]) > 0)


def _get_energy_threshold(energies: list[Float32]) -> Float32:
    return sum(energies[1:], energies[0]) * (1 / _MAX_ENERGY_RATIO) + _MIN_PEAK**2


@dataclass(frozen=True)
class Recompute:
    """For one thread of the output pass: 8 channels, from `channel`, of the rows of one line."""

    spec: OutputSpec
    slab: Slab
    addresses: Addresses
    workspace: Int64
    segment: voxels.Segment
    frame: Int32
    column: Int32
    channel: Int32

    def load_peaks(self) -> list[Float32]:
        first = voxels.get_peak_address(self.slab.sizes, self.addresses.peaks, self.segment)
        first += Int64(4 * (self.frame - self.segment.frame))
        return [load_if(self.channel >= 0, first + 4 * tap, Float32)[0] for tap in range(self.spec.depth)]

    @cute.jit
    def replace_inaccurate_outputs(self, peaks: list[Float32]) -> None:
        energies = [peak * peak for peak in peaks]
        if self._estimate_min_energy(energies) < _get_energy_threshold(energies):
            top = self.segment.line * self.spec.rows
            for row in cutlass.range(top, min(top + self.spec.rows, self.slab.sizes.rows), unroll=1):
                self._compute_row(row)

    def _load_output_vector(self, index: int) -> list[Float32]:
        sizes = self.slab.sizes
        first = INPUT_VECTORS * sizes.in_channels + index * sizes.out_channels + self.channel
        return load_floats(self.workspace, first, "float32", 8)

    def _estimate_min_energy(self, energies: list[Float32]) -> Float32:
        shares = zip(*(self._load_output_vector(2 + tap) for tap in range(self.spec.depth)), strict=True)
        return cutlass.min(*(sum(share * e for share, e in zip(taps, energies, strict=True)) for taps in shares))

    @cute.jit
    def _compute_row(self, row: Int32) -> None:
        slab, addresses, sums = self.slab, self.addresses, self._load_output_vector(1)
        for tap in cutlass.range(9 * self.spec.depth, unroll=1):
            time, down, across = tap // 9, tap // 3 % 3, tap % 3
            position = (
                self.segment.batch,
                self.frame + time - slab.sizes.history,
                row + down - 1,
                self.column + across - 1,
            )
            voxel, exists = voxels.locate_voxel(slab, addresses.x, addresses.cache, *position)
            if exists:
                weight_tap = 9 * time + select_value(slab.sizes.swaps_axes != 0, 3 * across + down, 3 * down + across)
                sums = self._add_tap(sums, voxel, addresses.weight + ELEMENT_BYTES * weight_tap)
        position = self.segment.batch, self.frame, row, self.column
        if cutlass.const_expr(self.spec.residual):
            residual = addresses.residual + voxels.get_voxel_offset(slab.residual, *position)
            sums = _add_elements(sums, load_floats(residual, self.channel, "bfloat16", 8))
        target = addresses.y + voxels.get_voxel_offset(slab.y, *position) + ELEMENT_BYTES * self.channel
        store_vector(target, convert_from_float32(sums, BFloat16))

    @cute.jit
    def _add_tap(self, sums: list[Float32], voxel: Int64, tap_weights: Int64) -> list[Float32]:
        slab, channels, squares = self.slab, self.slab.sizes.in_channels, Float32(0)
        for channel in cutlass.range(channels, unroll=1):
            (value,) = load_floats(voxel, channel, "bfloat16", 1)
            squares += value * value
        factor = voxels.get_norm_factor(slab.input_norm, squares * cute.arch.rcp_approx(Float32(channels)))
        for channel in cutlass.range(channels, unroll=1):
            sums = _add_elements(sums, self._multiply_channel(voxel, factor, tap_weights, channel))
        return sums

    def _multiply_channel(self, voxel: Int64, factor: Float32, tap_weights: Int64, channel: Int32) -> list[Float32]:
        sizes = self.slab.sizes
        scale, shift = (load_floats(self.workspace, i * sizes.in_channels + channel, "float32", 1)[0] for i in range(2))
        coefficients, vector_bytes = self.addresses.coefficients, Int64(4 * sizes.in_channels)
        first = coefficients + Int64(3 * self.segment.batch) * vector_bytes + Int64(4 * channel)
        mean, group_factor = (load_if(coefficients != 0, first + i * vector_bytes, Float32)[0] for i in range(2))
        raw = load_floats(voxel, channel, "bfloat16", 1)[0]
        value = select_value(coefficients != 0, (raw - mean) * group_factor, raw * factor * scale, Float32) + shift
        value = select_value(sizes.applies_silu != 0, apply_silu(value), value, Float32)
        value = select_value(sizes.applies_norm != 0, value, raw, Float32)
        taps = 9 * self.spec.depth
        indices = [(Int64(self.channel + output) * sizes.in_channels + channel) * taps for output in range(8)]
        return [value * load_floats(tap_weights, index, "bfloat16", 1)[0] for index in indices]


def _add_elements(left: list[Any], right: list[Any]) -> list[Any]:
    return [a + b for a, b in zip(left, right, strict=True)]
