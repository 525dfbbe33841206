"""What the subsampling kernels have compiled in, and their run-time arguments. Imports without the DSL."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from avkernels.kernels.hopper.spec import KernelSpec

MAX_POSITIONS = 2**30  # of the batch
MAX_CHANNELS = 2**16


class Addresses(NamedTuple):
    """Each is an Int64, or 0 for an absent tensor. All are contiguous, and `lengths` are int64."""

    x: Any
    weight: Any
    bias: Any
    first_weight: Any
    first_bias: Any
    lengths: Any


class Geometry(NamedTuple):
    """Each is an Int32. The hidden sizes are those of the depthwise convolution's input."""

    batch: Any
    frames: Any
    bins: Any
    channels: Any
    input_frames: Any
    input_bins: Any
    hidden_frames: Any
    hidden_bins: Any
    padding: Any
    multiprocessors: Any

    @property
    def position_count(self) -> Any:
        return self.batch * self.frames * self.bins


@dataclass(frozen=True)
class SubsamplingSpec(KernelSpec):
    dtype: str
    activation: str | None  # of the first convolution, or None without it

    entry_point = "avkernels.kernels.hopper.subsampling.launcher:make_entry"
