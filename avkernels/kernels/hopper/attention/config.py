"""What is compiled into the attention kernel, and its run-time arguments. Imports without the DSL."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from avkernels.kernels.hopper.spec import KernelSpec
from avkernels.kernels.integers import ceil_div

MAX_HEAD_SIZE = 128
MAX_FRAMES = 2**27
WARPGROUP_QUERIES = 64
TILE_QUERIES = 2 * WARPGROUP_QUERIES
TILE_KEYS = 64
MAX_REPEATED_ROWS = TILE_QUERIES + 3 * TILE_KEYS  # how far past a clipped table the band's steps read
BOX_CHANNELS = 64
ROW_BYTES = 2 * BOX_CHANNELS
BOX_BYTES = TILE_KEYS * ROW_BYTES


class Addresses(NamedTuple):
    """0 for an absent tensor. The biases and the output are contiguous."""

    query: Any
    key: Any
    value: Any
    positions: Any
    content_bias: Any
    position_bias: Any
    lengths: Any
    key_mask: Any
    offsets: Any
    padding_weights: Any
    output: Any


class Strides(NamedTuple):
    """In elements, and multiples of 16 bytes. The channels are adjacent.

    For packed utterances a batch stride is the frame stride, and the batch index is the utterance's first row.
    """

    query_batch: Any
    query_frame: Any
    query_head: Any
    key_batch: Any
    key_frame: Any
    key_head: Any
    value_batch: Any
    value_frame: Any
    value_head: Any
    position_row: Any
    position_head: Any


class Geometry(NamedTuple):
    """`left`, `right` and `chunk_size` are a `Window`. The table of positions covers every distance within it,
    or is clipped: then its rows repeat from `clip_left` frames back and from `clip_right` frames ahead.
    """

    batch: Any
    frame_count: Any
    head_count: Any
    position_count: Any
    center: Any
    left: Any
    right: Any
    chunk_size: Any
    clip_left: Any
    clip_right: Any
    batch_extent: Any  # of the tensor maps
    length_bytes: Any  # of one element of `lengths`, or 0 without them
    multiprocessors: Any


@dataclass(frozen=True)
class AttentionSpec(KernelSpec):
    dtype: str
    head_size: int  # a multiple of 8
    has_key_mask: bool = False
    is_clipped: bool = False  # whether some distances lie past the table, and use its end rows

    @property
    def entry_point(self) -> str:
        return "avkernels.kernels.hopper.attention.kernel:make_entry"

    @property
    def box_count(self) -> int:
        """Per stage of keys, values or positions."""
        return ceil_div(self.head_size, BOX_CHANNELS)

    @property
    def key_stages(self) -> int:
        """And as many of values."""
        return 6 if self.box_count == 1 else 2

    @property
    def steps_per_update(self) -> int:
        """Outside the band, this many steps share a softmax update, which spreads its latency over more keys."""
        return 2 // self.box_count

    @property
    def stage_bytes(self) -> int:
        return self.box_count * BOX_BYTES
