"""The normalising store of the split kernel."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32

from avkernels.kernels.hopper.common.conversions import convert_from_float32
from avkernels.kernels.hopper.common.copies import store_vector


def store_normalized(address: Any, intensities: Sequence[Float32], scale: Float32, shift: Float32, dtype: Any) -> None:
    """Store intensity * scale + shift as one aligned vector of up to 16 bytes."""
    store_vector(address, convert_from_float32([intensity * scale + shift for intensity in intensities], dtype))
