"""The norm kernels' compile-time parameters, and their mapping of a voxel's channels to threads."""

import math
from dataclasses import dataclass

import torch

from avkernels.kernels.hopper.spec import VECTOR_BYTES, KernelSpec, get_element_bytes
from avkernels.kernels.integers import ceil_div

THREADS = 256
CHANNELS_PER_SUM = 4


@dataclass(frozen=True)
class NormSpec(KernelSpec):
    """`groups` is 0 for an RMS norm. `scale` and `shift` are dtype names, or empty where the vector is absent."""

    dtype: str
    channels: int
    groups: int
    scale: str
    shift: str
    silu: bool
    has_partials: bool = False
    ncdhw_width: int = 0  # for a GroupNorm on NCDHW, the voxels in one load: 16 bytes if they divide a plane, or 1
    threads_per_group: int = 0  # for a GroupNorm in one launch, 32 or THREADS
    is_scaled: bool = False  # float32 channels-last to scaled activations
    loads: int = 4  # the fewest loads that a thread has in flight

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.contiguous_format if self.ncdhw_width else torch.channels_last_3d

    @property
    def element_bytes(self) -> int:
        return get_element_bytes(self.dtype)

    @property
    def output_dtype(self) -> str:
        return "float16" if self.is_scaled else self.dtype

    @property
    def output_bytes(self) -> int:
        return get_element_bytes(self.output_dtype)

    @property
    def width(self) -> int:
        """Channels in one load."""
        return _get_vector_width(self.channels, self.dtype)

    @property
    def vectors(self) -> int:
        """Loads in one voxel."""
        return self.channels // self.width

    @property
    def lanes(self) -> int:
        """Threads that share a voxel. An RMS norm sums over them by shuffles, so there it is a power of two."""
        if self.groups:
            return self.vectors
        divisor = math.gcd(self.vectors, 32)
        return divisor if self.vectors // divisor <= 5 and divisor >= min(4, self.vectors) else 32

    @property
    def vectors_per_thread(self) -> int:
        return ceil_div(self.vectors, self.lanes)

    @property
    def voxels_per_step(self) -> int:
        return THREADS // self.lanes

    @property
    def steps(self) -> int:
        return ceil_div(self.loads, self.vectors_per_thread)

    @property
    def voxels_per_block(self) -> int:
        return self.voxels_per_step * self.steps

    @property
    def group_size(self) -> int:
        return self.channels // self.groups

    @property
    def channels_per_sum(self) -> int:
        return 1 if self.ncdhw_width else math.gcd(CHANNELS_PER_SUM, self.group_size)

    @property
    def ncdhw_loads(self) -> int:
        return self.loads if self.ncdhw_width > 1 else 4 * self.loads

    @property
    def ncdhw_tile(self) -> int:
        """Voxels that a warp loads per iteration."""
        return 32 * self.ncdhw_width * self.ncdhw_loads

    @property
    def label(self) -> str:
        if self.threads_per_group:
            return f"{self.threads_per_group} threads a group"
        if self.ncdhw_width:
            return f"NCDHW, {self.ncdhw_tile} voxels a warp"
        return f"{self.voxels_per_block} voxels a block, {self.lanes} threads a voxel"

    @property
    def entry_point(self) -> str:
        module = "group_single_launch" if self.threads_per_group else "group" if self.groups else "rms"
        return f"avkernels.kernels.hopper.norm.{module}:make_entry"


def get_unsupported_reason(channels: int, dtype: str, has_groups: bool = True) -> str | None:
    """A GroupNorm has a thread for each vector of a voxel. An RMS norm holds a voxel in one warp, as float32."""
    dtype = dtype if has_groups else "bfloat16"
    limit, max_width = THREADS * _get_vector_width(channels, dtype), _get_vector_width(0, dtype)
    if channels <= limit:
        return None
    best_case = f"{THREADS * max_width} channels for a multiple of {max_width}"
    return f"channels={channels} exceeds the Hopper norm limit of {limit} ({best_case})"


def _get_vector_width(channels: int, dtype: str) -> int:
    return math.gcd(channels, VECTOR_BYTES // get_element_bytes(dtype))
