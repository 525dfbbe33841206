"""Cold paths that keep the first norm accurate although it is applied after the GEMM. Usual inputs take neither.

- A float16 row of `w1 * ln_w` that would underflow or overflow is stored scaled by a power of two, and its accumulators
  are scaled back.
- The GEMM's float32 accumulation error grows with a row's mean, which is subtracted only afterwards. A frame whose mean
  is far above its standard deviation is therefore computed again from centred values, without the tensor cores.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.activations import apply_gate
from avkernels.kernels.hopper.common.arithmetic import (
    multiply_add,
    multiply_add_in_place,
    read_bounded_lane_id,
    select_value,
)
from avkernels.kernels.hopper.common.conversions import DTYPES, unpack_pair
from avkernels.kernels.hopper.common.copies import load_eight_floats, load_vector, store_if
from avkernels.kernels.hopper.conformer.config import ConformerSpec, Workspace
from avkernels.kernels.hopper.conformer.row_statistics import RowStatistics

# Rows whose largest magnitude lies between these stay unscaled. Others are brought to [2**13, 2**14).
_MIN_UNSCALED, _MAX_UNSCALED, _SCALED_EXPONENT = 2.0**-9, 2.0**15, 13
# Of mean over standard deviation at up to 1,024 channels. The error there is about half of eager PyTorch's.
_MAX_MEAN_RATIO = {"float16": 256, "bfloat16": 1024}


def get_weight_scale(max_magnitude: Float32) -> Float32:
    """Return the power of two by which a float16 row with this largest magnitude is stored."""
    exponent = cutlass.max(max_magnitude.bitcast(Int32) >> 23, Int32(64)) - 127
    scale = (127 + _SCALED_EXPONENT - exponent << 23).bitcast(Float32)
    is_scaled = (max_magnitude > 0) & ((max_magnitude < _MIN_UNSCALED) | (max_magnitude >= _MAX_UNSCALED))
    return select_value(is_scaled, scale, 1.0, Float32)


def get_unscale_address(spec: ConformerSpec, workspace: Workspace, weight_row: Int32) -> Int64:
    """Return the address of the inverse of a row's weight scale. `weight_row` is 2 * channel, plus 1 for the gate."""
    return workspace.glu_terms + Int64(16 * spec.table_channels + 4 * weight_row)


@dataclass(frozen=True)
class FoldedNorm:
    """For one warp, whose 16 channels start at `channel`, and one tile, whose frames start at `row`."""

    statistics: RowStatistics
    channel: Int32
    row: Int32

    def has_scaled_weights(self) -> Any:
        address = get_unscale_address(
            self.statistics.spec, self.statistics.workspace, 2 * self.channel + read_bounded_lane_id()
        )
        return cute.arch.vote_any_sync(load_vector(address, Float32)[0] != 1)

    @cute.jit
    def unscale_accumulators(self, has_scaled_weights: Any, values: cute.Tensor, gates: cute.Tensor) -> None:
        if has_scaled_weights:
            self._multiply_accumulators(values, gates)

    def _multiply_accumulators(self, values: cute.Tensor, gates: cute.Tensor) -> None:
        first = get_unscale_address(
            self.statistics.spec, self.statistics.workspace, 2 * (self.channel + read_bounded_lane_id() // 4)
        )
        factors = [load_vector(first + 8 * channel, Float32, 2) for channel in (0, 8)]
        for kind, sums in enumerate((values, gates)):
            for index in range(cute.size(sums)):
                factor = factors[index // 2 % 2][kind]
                sums[index] = multiply_add_in_place(sums[index], factor, Float32(0), self.statistics.geometry.frames)

    def has_large_mean(self, shift: Float32) -> Any:
        """`shift` is a row's second statistic: minus half its mean over its standard deviation."""
        spec = self.statistics.spec
        return cute.math.abs(shift) > 0.5 * _MAX_MEAN_RATIO[spec.dtype] * min(1, 1024 / spec.width)

    @cute.jit
    def recompute_frame(self, frame: Int32, scale: Float32, target: Int32) -> None:
        """From the whole warp, a lane for each weight row. `target` is the frame's GLU value of the first channel."""
        spec, workspace, lane = self.statistics.spec, self.statistics.workspace, read_bounded_lane_id()
        dtype, x = DTYPES[spec.dtype], self.statistics.get_row_address(self.row + frame)
        weight_row = (lane & 1) * spec.inner + min(self.channel + (lane >> 1), spec.inner - 1)
        weights = workspace.w1 + Int64(weight_row) * (2 * spec.width_pitch)
        pivot, product, total = unpack_pair(load_vector(x)[0], dtype)[0], Float32(0), Float32(0)
        for first in cutlass.range(0, spec.width, 8, unroll=1):
            inputs, factors = load_eight_floats(x + 2 * first, dtype), load_eight_floats(weights + 2 * first, dtype)
            for index in cutlass.range_constexpr(8):
                distance = select_value(first + index < spec.width, inputs[index] - pivot, 0, Float32)
                product, total = multiply_add(distance, factors[index], product), total + distance
        if cutlass.const_expr(spec.dtype == "float16"):
            product *= load_vector(get_unscale_address(spec, workspace, 2 * self.channel + lane), Float32)[0]
        weight_sum, bias = load_vector(workspace.glu_terms + Int64(8 * (2 * self.channel + lane)), Float32, 2)
        half = multiply_add(product - total * (1 / spec.width) * weight_sum, scale, bias)
        result = apply_gate(half, cute.arch.shuffle_sync_bfly(half, 1))
        store_if(lane & 1 == 0, target + (lane >> 1) * spec.glu_pitch, [result.to(dtype)])
