"""A 3x3 conv of frames that are upsampled by 2, as a matrix product at the input's size and sums of its results.

That takes 9 products per input pixel, against 16 for four 2x2 filters and 36 after upsampling.

float32 is multiplied in float16, which has TF32's precision, under powers of two that cancel. Each input channel's
brings its largest weight to [1, 2). Each output channel's then keeps the sum of a tap's magnitudes below FILTER_BOUND,
and each pixel's keeps that pixel below PIXEL_BOUND. So no product overflows, and no pixel affects another's rounding.

A value far below its pixel's or its filter's largest can underflow, by at most UNDERFLOW_ERROR. A scaled product is
therefore off by at most that times (FILTER_BOUND + the sum of its pixel's magnitudes + 1). An output is kept only if
the sum of those bounds is at most TF32_ERROR of its nine products' magnitudes, and so at most what one rounding to TF32
can add. Any other output is computed directly in float32, very slowly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

PIXEL_BOUND, FILTER_BOUND = 2.0**6, 2.0**9
MIN_BOUND = 2.0**-100
UNDERFLOW_ERROR, TF32_ERROR = 2.0**-25, 2.0**-11


class UpsamplingWeights(NamedTuple):
    """`matrix` is (9 * Cout, Cin), tap by tap. For float32 weights it is float16, divided by both scales.

    A filter of zeros has the output scale 0. `weight` is the float32 weight as it was given, as (Cout, Cin, 9).
    """

    matrix: Tensor
    input_scales: Tensor | None = None
    output_scales: Tensor | None = None
    weight: Tensor | None = None


def arrange_weights(weight: Tensor) -> UpsamplingWeights:
    """`weight` is (Cout, Cin, 3, 3), or has a time axis of length 1."""
    taps = weight.flatten(2).permute(2, 0, 1).contiguous()
    if weight.dtype != torch.float32:
        return UpsamplingWeights(taps.flatten(0, 1))
    input_scales = _round_down_to_power_of_two(torch.linalg.vector_norm(taps, torch.inf, (0, 1)))
    taps = taps / input_scales
    sums = torch.linalg.vector_norm(taps, 1, 2).amax(0)
    output_scales = _round_down_to_power_of_two(sums) * (2 / FILTER_BOUND)
    matrix = (taps / output_scales[:, None]).half().flatten(0, 1)
    return UpsamplingWeights(matrix, input_scales, output_scales * (sums != 0), weight.flatten(2))


def _round_down_to_power_of_two(values: Tensor) -> Tensor:
    return (values.detach().clamp(MIN_BOUND, 2.0**127).view(torch.int32) & 255 << 23).view(torch.float32)
