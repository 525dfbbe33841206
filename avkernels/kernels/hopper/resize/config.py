"""The compile-time parameters and block sizes of the resize kernels."""

from dataclasses import dataclass

from avkernels.kernels.hopper.spec import KernelSpec
from avkernels.kernels.resize_plan import GROUP_ROWS

BLOCK = GROUP_ROWS  # outputs of one matrix product along each axis
WARPS = 4
MAX_BAND_BLOCKS = 14


@dataclass(frozen=True)
class ResizeSpec(KernelSpec):
    dtype: str
    weight_size: int

    entry_point = "avkernels.kernels.hopper.resize.kernel:make_entry"
