"""Undo the rows' scales, apply the bias, the activation and the residual, and recompute the outputs that need it."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.activations import apply_silu
from avkernels.kernels.hopper.common.arithmetic import (
    get_warp_index,
    multiply_add,
    sum_over_lanes,
)
from avkernels.kernels.hopper.common.copies import load_if, load_vector, store_if
from avkernels.kernels.hopper.float32_linear.config import Float32LinearSpec, RowTerm
from avkernels.kernels.hopper.float32_linear.splitting import get_source_addresses, get_term_address
from avkernels.kernels.hopper.linear.config import Addresses, Geometry

_GROUP_CHANNELS = 64  # of which a thread holds 32 outputs, one for each bit of a mask
_TF32_GROUP_CHANNELS = 32  # the loads of a larger group do not fit beside 128 accumulators


@dataclass(frozen=True)
class Epilogue:
    spec: Float32LinearSpec
    workspace: Int64
    addresses: Addresses
    geometry: Geometry
    scale: Float32
    row_count: Int32

    def store_tile(self, sums: cute.Tensor, first_row: Int32, first_channel: Int32) -> None:
        lane, tile_channels = cute.arch.lane_idx(), self.spec.tile_channels
        row, channel = first_row + get_warp_index() * 16 + lane // 4, first_channel + lane % 4 * 2
        last_row, weight_rows = self.row_count - 1, self.geometry.weight_rows
        row_terms = [self._load_terms(weight_rows + cutlass.min(row + offset, last_row), 1) for offset in (0, 8)]
        size = min(tile_channels, _TF32_GROUP_CHANNELS if self.spec.is_tf32 else _GROUP_CHANNELS)
        for starts in itertools.batched(range(0, tile_channels, size), 2):  # ptxas spills if more masks are pending
            masks = [
                self._store_group(sums, row, channel, row_terms, range(start, start + size, 8)) for start in starts
            ]
            for mask, start in zip(masks, starts, strict=True):
                self._recompute_outputs(mask, row, channel + start)

    def _load_terms(self, row: Int32, count: int) -> list[tuple[Float32, ...]]:
        """Return the RowTerms of `count` adjacent rows."""
        addresses = [get_term_address(self.spec, self.workspace, self.geometry, term, row) for term in RowTerm]
        return list(zip(*[load_vector(address, Float32, count) for address in addresses], strict=True))

    def _get_offset(self, row: Int32, channel: Int32) -> Int64:
        return 4 * (Int64(row) * Int64(self.geometry.weight_rows) + Int64(channel))

    def _load_residual(self, is_inside: Any, offset: Int64, count: int) -> list[Float32]:
        if self.spec.activation != "none":
            return [Float32(0)] * count
        return load_if(is_inside & (self.addresses.residual != 0), self.addresses.residual + offset, Float32, count)

    def _store_group(self, sums: cute.Tensor, row: Int32, channel: Int32, row_terms: Any, offsets: range) -> Int32:
        """Return a mask of the outputs to recompute, in the accumulator's order. All loads precede the first store."""
        weight_rows, pairs, mask = self.geometry.weight_rows, [], Int32(0)
        for offset in offsets:
            channel_terms = self._load_terms(cutlass.min(channel + offset, weight_rows - 2), 2)
            for half in range(2):
                is_inside = (row + 8 * half < self.row_count) & (channel + offset < weight_rows)
                byte = self._get_offset(row + 8 * half, channel) + 4 * offset
                pairs.append((is_inside, byte, channel_terms, self._load_residual(is_inside, byte, 2)))
        for pair, (is_inside, byte, channel_terms, residuals) in enumerate(pairs):
            (row_root, row_threshold, _), outputs = row_terms[pair % 2][0], []
            for index, (channel_root, channel_threshold, bias) in enumerate(channel_terms):
                product, root = sums[offsets[0] // 2 + 2 * pair + index], row_root * channel_root
                outputs.append(self._compute_output(multiply_add(product * root, root, bias), residuals[index]))
                threshold = row_threshold + channel_threshold
                is_inexact = is_inside & (threshold > 0) & ~(cute.math.abs(product) >= threshold)
                mask |= Int32(is_inexact) << (2 * pair + index)
            store_if(is_inside, self.addresses.y + byte, outputs)
        return mask

    def _compute_output(self, value: Float32, residual: Float32) -> Float32:
        if self.spec.activation == "silu":
            return apply_silu(value)
        if self.spec.activation == "gelu":
            return 0.5 * value * (1.0 + cute.math.erf(value * math.sqrt(0.5)))
        if self.spec.activation == "relu":
            return cute.arch.fmax(value, Float32(0), nan=True)
        return multiply_add(value, self.scale, residual)

    @cute.jit
    def _recompute_outputs(self, mask: Int32, first_row: Int32, first_channel: Int32) -> None:
        """The whole warp computes one output at a time, and the lane that stored it stores it again."""
        lane, geometry = cute.arch.lane_idx(), self.geometry
        while cute.arch.vote_any_sync(mask != 0):
            owner, bit = _find_lowest_bit(cute.arch.vote_ballot_sync(mask != 0)), _find_lowest_bit(mask)
            row = cute.arch.shuffle_sync(first_row + bit // 2 % 2 * 8, owner)
            channel = cute.arch.shuffle_sync(first_channel + bit // 4 * 8 + bit % 2, owner)
            x = self.addresses.x + 4 * Int64(row) * Int64(geometry.in_channels)
            (weight, bias), total = get_source_addresses(self.addresses, geometry, channel), Float32(0)
            for start in cutlass.range(16 * lane, 4 * geometry.in_channels, 16 * 32, unroll=1):
                total = _add_products(total, x + Int64(start), weight + Int64(start))
            total, offset = (
                sum_over_lanes(total, 32) + load_if(bias != 0, bias, Float32)[0],
                self._get_offset(row, channel),
            )
            output = self._compute_output(total, self._load_residual(lane == owner, offset, 1)[0])
            store_if(lane == owner, self.addresses.y + offset, [output])
            mask = mask & (mask - Int32(lane == owner))


def _find_lowest_bit(word: Int32) -> Int32:
    return Int32(cute.arch.popc(~word & (word - 1)))


def _add_products(total: Float32, x: Int64, weight: Int64) -> Float32:
    for a, b in zip(load_vector(x, Float32, 4), load_vector(weight, Float32, 4), strict=True):
        total = multiply_add(a, b, total)
    return total
