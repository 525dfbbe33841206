"""The scale and the shift by which the first norm is applied to each row of the first GEMM's result.

A separate pass over x would cost a tenth of the call. So in a long range the prepare kernel computes only the first
tiles' statistics and marks the other rows as pending. The auxiliary warps of the range's CTAs then each compute a share
of the tile that lies `STATISTICS_LOOKAHEAD_TILES` ahead, which also prefetches it into L2. A row's statistics are one
8-byte word, so they need no flag. CTAs may not be resident at the same time, so after `_MAX_POLLS` a reader computes
the row itself, to the same bits.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.conversions import DTYPES
from avkernels.kernels.hopper.conformer import config
from avkernels.kernels.hopper.conformer.config import (
    STATISTICS_LOOKAHEAD_TILES,
    Addresses,
    ConformerSpec,
    Geometry,
    Workspace,
)
from avkernels.kernels.hopper.conformer.row_moments import (
    compute_row_moments,
    count_lanes_per_row,
)
from avkernels.kernels.integers import ceil_div

PADDING, PENDING = -1.0, -2.0  # special values of the scale
AUXILIARY_WARPS = 3
_MAX_POLLS = 256


@dataclass(frozen=True)
class RowStatistics:
    spec: ConformerSpec
    addresses: Addresses
    geometry: Geometry
    workspace: Workspace
    eps: Float32

    @property
    def lanes(self) -> int:
        return count_lanes_per_row(self.spec.width)

    @property
    def rows(self) -> Int32:
        return self.geometry.batch * self.geometry.pitch

    def compute_statistics(self, row: Int32) -> tuple[Float32, Float32]:
        """From `lanes` lanes for each row. The results are halved, as `apply_gate` expects."""
        is_centred, dtype = self.geometry.pre_norm == config.LAYER_NORM, DTYPES[self.spec.dtype]
        scale, mean = compute_row_moments(self.get_row_address(row), is_centred, self.eps, self.spec.width, dtype)
        return scale * 0.5, scale * mean * -0.5

    def load_statistics(self, row: Int32) -> tuple[Float32, Float32]:
        return cute.arch.inline_ptx(
            "{ .reg .b64 v; ld.relaxed.gpu.global.b64 v, [{$r0}]; mov.b64 { {$w0}, {$w1} }, v; }",
            write_only_types=[Float32, Float32],
            read_only_args=[self._get_statistics_address(row)],
        )

    def store_statistics(self, row: Int32, scale: Float32, shift: Float32) -> None:
        cute.arch.inline_ptx(
            "{ .reg .b64 v; mov.b64 v, { {$r1}, {$r2} }; st.relaxed.gpu.global.b64 [{$r0}], v; }",
            read_only_args=[self._get_statistics_address(row), scale, shift],
        )

    @cute.jit
    def compute_tile_share(self, tile_row: Int32, channel_tile: Int32, thread: Int32) -> None:
        """From the auxiliary warps, as their CTA starts the tile at `tile_row`."""
        spec, share = self.spec, ceil_div(self.spec.tile_frames, self.spec.inner_tiles)
        first = tile_row + STATISTICS_LOOKAHEAD_TILES * spec.tile_frames + channel_tile * share
        for start in cutlass.range(
            thread // 32 * 32 // self.lanes, share, 32 * AUXILIARY_WARPS // self.lanes, unroll=1
        ):
            row = first + min(start + thread % 32 // self.lanes, share - 1)
            line = min(thread % self.lanes * 128, 2 * spec.width_pitch - 16)
            cute.arch.inline_ptx(
                "prefetch.global.L2 [{$r0}];",
                read_only_args=[self.get_row_address(row + spec.tile_frames) + Int64(line)],
            )
            before = self.load_statistics(row)[0]
            scale, shift = self.compute_statistics(row)
            if (before == PENDING) & (row < self.rows) & (thread % self.lanes == 0):
                self.store_statistics(row, scale, shift)

    @cute.jit
    def wait_for_statistics(self, row: Int32, scale: Float32, shift: Float32) -> tuple[Float32, Float32]:
        """From a whole warp: return each lane's `scale` and `shift`, reloaded until no lane's are pending."""
        pending, polls = cute.arch.vote_ballot_sync(scale == PENDING), Int32(0)
        while pending != 0:
            if polls < _MAX_POLLS:
                scale, shift = self.load_statistics(row)
            else:
                chosen = cute.arch.shuffle_sync(row, cute.arch.popc((pending - 1) & ~pending))
                measured_scale, measured_shift = self.compute_statistics(chosen)
                if row == chosen:
                    scale, shift = measured_scale, measured_shift
            pending, polls = cute.arch.vote_ballot_sync(scale == PENDING), polls + 1
        return scale, shift

    def _get_statistics_address(self, row: Int32) -> Int64:
        return self.workspace.row_statistics + Int64(cutlass.min(row, self.rows - 1)) * 8

    def get_row_address(self, row: Int32) -> Any:
        addresses, geometry, row = self.addresses, self.geometry, cutlass.min(row, self.rows - 1)
        if not self.spec.strided:
            return addresses.x + 2 * Int64(row) * addresses.frame_stride
        utterance, frame = row // geometry.pitch, cutlass.min(row % geometry.pitch, geometry.frames - 1)
        return addresses.x + 2 * (Int64(utterance) * addresses.batch_stride + Int64(frame) * addresses.frame_stride)
