"""A middle LayerNorm or RMS norm and the activation, in place. It needs whole rows, which no GEMM tile holds.

A CTA takes half a block of the hidden tensor, and a thread 8 of its frames in every 128th channel.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.activations import apply_activation
from avkernels.kernels.hopper.common.arithmetic import multiply_add, select_value
from avkernels.kernels.hopper.common.conversions import DTYPES, convert_from_float32
from avkernels.kernels.hopper.common.copies import load_eight_floats, load_vector, store_vector
from avkernels.kernels.hopper.conformer import config
from avkernels.kernels.hopper.conformer.config import ROW_BYTES, Addresses, ConformerSpec, Geometry, Workspace
from avkernels.kernels.hopper.conformer.packed_rows import limit_rows
from avkernels.kernels.hopper.conformer.row_moments import (
    compute_scale_and_mean,
)
from avkernels.kernels.integers import ceil_div

THREADS, FRAMES = 512, 32
_LANES = FRAMES // 8  # that share a channel


@dataclass(frozen=True)
class RowNorm:
    spec: ConformerSpec

    def launch_kernel(
        self, addresses: Addresses, geometry: Geometry, workspace: Workspace, eps: Any, stream: Any
    ) -> None:
        blocks = ceil_div(geometry.batch * geometry.pitch, FRAMES)
        self.row_norm_kernel(addresses, geometry, workspace, eps).launch(
            grid=(blocks, 1, 1), block=(THREADS, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def row_norm_kernel(self, addresses: Addresses, geometry: Geometry, workspace: Workspace, eps: Float32) -> None:
        if cute.arch.block_idx()[0] * FRAMES < geometry.batch * limit_rows(self.spec, addresses, geometry).pitch:
            self.normalize_frames(geometry, workspace, eps)

    @cute.jit
    def normalize_frames(self, geometry: Geometry, workspace: Workspace, eps: Float32) -> None:
        spec, dtype, thread = self.spec, DTYPES[self.spec.dtype], cute.arch.thread_idx()[0]
        partials = cutlass.memory.SmemAllocator().allocate(THREADS // 32 * FRAMES * 8, 16).toint()
        row = cute.arch.block_idx()[0] * FRAMES + thread % _LANES * 8
        start, is_centred = (
            spec.get_hidden_address(workspace.hidden, Int64(row), 0),
            geometry.mid_norm == config.LAYER_NORM,
        )
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        pivots = [select_value(is_centred, value, 0, Float32) for value in load_eight_floats(start, dtype)]
        self.write_partials(start, pivots, partials)
        cute.arch.sync_threads()
        total, squares = self.load_frame_sums(partials)
        scale, drift = compute_scale_and_mean(total, squares, Float32(0), is_centred, eps, spec.inner)
        scales = [cute.arch.shuffle_sync(scale, thread % _LANES * 8 + index) for index in range(8)]
        means = [cute.arch.shuffle_sync(drift, thread % _LANES * 8 + index) + pivots[index] for index in range(8)]
        for channel in cutlass.range(thread // _LANES, spec.inner, THREADS // _LANES, unroll=2):
            address = start + Int64(channel * ROW_BYTES)
            values = load_eight_floats(address, dtype)
            gain, shift = load_vector(workspace.mid_affine + Int64(channel * 8), Float32, 2)
            halves = [multiply_add((values[index] - means[index]) * scales[index], gain, shift) for index in range(8)]
            store_vector(
                address, convert_from_float32([apply_activation(half, spec.activation) for half in halves], dtype)
            )

    @cute.jit
    def write_partials(self, start: Int64, pivots: list[Float32], partials: Int32) -> None:
        """Write each warp's sum and sum of squares for every frame, as distances from the frame's first channel."""
        thread, sums = cute.arch.thread_idx()[0], cute.make_rmem_tensor(16, Float32)
        sums.fill(0.0)
        for channel in cutlass.range(thread // _LANES, self.spec.inner, THREADS // _LANES, unroll=4):
            values = load_eight_floats(start + Int64(channel * ROW_BYTES), DTYPES[self.spec.dtype])
            for index in cutlass.range_constexpr(8):
                offset = values[index] - pivots[index]
                sums[2 * index] += offset
                sums[2 * index + 1] += offset * offset
        for index in cutlass.range_constexpr(16):
            for distance in (_LANES, 2 * _LANES, 4 * _LANES):
                sums[index] += cute.arch.shuffle_sync_bfly(sums[index], distance)
        if thread % 32 < _LANES:
            own = partials + thread // 32 * (FRAMES * 8) + thread % _LANES * 64
            for part in cutlass.range_constexpr(4):
                store_vector(own + part * 16, [sums[4 * part + index] for index in range(4)])

    def load_frame_sums(self, partials: Int32) -> list[Float32]:
        """Return the sum and the sum of squares of the frame whose index is this lane's."""
        own = partials + cute.arch.lane_idx() * 8
        pairs = [load_vector(own + warp * FRAMES * 8, Float32, 2) for warp in range(THREADS // 32)]
        return [sum(column) for column in zip(*pairs, strict=True)]
