"""The description of a ragged batch of resizes that every backend takes, and the table that the GPU kernels read.

The arithmetic is that of PyTorch's antialiased uint8 resize on a CPU, which transformers uses: two one-axis passes
with 16-bit fixed-point weights, each rounded and clamped to uint8. Pillow's differs only in its weights, which always
have 22 fraction bits. So every backend gives the same grey levels.

A job's canvas is cut into tiles, and each tile into patches. Along one axis, canvas index i has the target offset

    i // tile_size * tile_stride + i % tile_size // patch_size * patch_stride + i % patch_size * pixel_stride

and a pixel is stored at `target_offset` plus the offsets of both axes. `patch_size` divides `tile_size`.
The frames of a video are one job, since they share their weights.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

# Rows of weights have space for groups of at least MIN_GROUP_ROWS, each stored as a dense matrix of GROUP_ROWS rows.
MIN_GROUP_ROWS, GROUP_ROWS = 14, 16
STEP = 32  # the width of such a matrix is a multiple of this number of source pixels
HEADER_BYTES = 16  # four int32 for each row; the first two are its source range
EMPTY_ROW_START = 1 << 30  # the start of a row that reads no pixel; its end is 0
MAX_FRACTION_BITS = 22
MAX_JOB_SPAN = (1 << 31) - 1  # offsets within a job are int32

TORCH_WEIGHT_SIZE, PILLOW_WEIGHT_SIZE = 2, 4  # bytes
BILINEAR, BICUBIC, LANCZOS = 1, 2, 3  # a filter is identified by its radius in pixels
# The Taylor series of sin(u) / u in u * u, highest power first. It reaches fp64 precision for u up to pi / 2.
SINC_COEFFICIENTS = tuple((-1) ** power / math.factorial(2 * power + 1) for power in range(10, -1, -1))

# One resize of an image, or of each frame of a video, onto a canvas. Pairs are (vertical, horizontal).
JOB = np.dtype(
    [
        ("address", "i8"),
        ("frame_stride", "i8"),
        ("channel_stride", "i8"),
        ("source_stride", "i8", 2),
        ("first_block", "i8"),  # the job's range of blocks, which are the units of work of a launch
        ("block_count", "i8"),
        ("image_index", "i8"),
        ("frame_count", "i8"),  # in the target
        ("last_source_frame", "i8"),  # later frames repeat it
        ("first_axis", "i8"),  # the pass order affects the result, since the first pass is clamped
        ("source_size", "i8", 2),
        ("pad_before", "i8", 2),  # background pixels before the source; negative for a crop
        ("padded_size", "i8", 2),  # the source after padding or cropping
        ("resized_size", "i8", 2),  # the padded source after resizing
        ("canvas_offset", "i8", 2),  # the resized image's position on a black canvas
        ("canvas_size", "i8", 2),  # (0, 0) for a job that stores no pixels
        ("tile_size", "i8", 2),
        ("tile_stride", "i8", 2),
        ("patch_size", "i8", 2),
        ("patch_stride", "i8", 2),
        ("pixel_stride", "i8", 2),
        ("target_offset", "i8"),
        ("zero_count", "i8"),  # elements set to 0 after the job's own, which must then be contiguous
        ("weights", "i8", 2),  # the byte offset of the rows of weights in the workspace
        ("row_bytes", "i8", 2),
    ]
)
JOB_WORDS = JOB.itemsize // 8
FIELD_OFFSETS = {name: field[1] // 8 for name, field in (JOB.fields or {}).items()}
SOURCE_WORDS = FIELD_OFFSETS["first_block"]
_PAIR_OFFSETS = [
    FIELD_OFFSETS[name] for name in ("source_size", "padded_size", "resized_size", "canvas_size", "row_bytes")
]
_EACH_AXIS: list[list[Any]] = [[offset + axis for offset in _PAIR_OFFSETS] for axis in range(2)]
_BOTH_AXES = [[slice(offset, offset + 2) for offset in _PAIR_OFFSETS]]


class PlanningError(ValueError):
    """An image's size is not supported with these settings. It is raised before any launch."""


class ColorParams(NamedTuple):
    """Per channel: the output is `level * scale + shift`, and `background` is the uint8 level of the source padding."""

    scale: tuple[float, ...]
    shift: tuple[float, ...]
    background: tuple[int, ...]

    @property
    def packed_background(self) -> int:
        return int.from_bytes(bytes(self.background), "little")


Colours = ColorParams  # pickles of release 0.1.0 name this module and this class


class TargetFormat(NamedTuple):
    """What the jobs of a batch share. Each pixel is stored `copy_count` times, `copy_stride` elements apart.

    The frames within a group of `group_length` are also `copy_stride` elements apart, and each group is contiguous.

    Each aligned group of `vector_width` (1, 2 or 4) canvas columns is contiguous and aligned in the target: within
    one channel, or with its channels interleaved if `channel_stride` is 1. The latter needs a width of 1 or 4.
    A `patch_size` other than 0 says that each channel of such a square patch is contiguous and aligned.
    """

    channel_stride: int
    vector_width: int
    copy_count: int = 1
    copy_stride: int = 0
    group_length: int = 1
    patch_size: int = 0


class SourceImages(NamedTuple):
    """uint8 RGB images or videos on one device. A tensor view of each would take longer to make than to resize.

    For each of them in turn, `words` has the first SOURCE_WORDS words of a job, `sizes` has the height and width, and
    `owners` has a tensor whose storage holds the pixels.
    """

    owners: Sequence[Tensor]
    words: Sequence[int]
    sizes: Sequence[int]


class BatchLayout(NamedTuple):
    """The jobs of one launch. The target has `element_count` elements, and the weights take `weight_bytes`."""

    jobs: np.ndarray
    target: TargetFormat
    filter_radius: int
    weight_size: int
    pixel_count: int
    element_count: int
    weight_bytes: int


class JobColumns:
    """The words of contiguous jobs as `columns[offset]`: arrays, or for a single job ints, which are far cheaper."""

    def __init__(self, jobs: np.ndarray) -> None:
        self._words, self.is_scalar = jobs.view(np.int64).reshape(-1, JOB_WORDS), jobs.nbytes == JOB.itemsize
        self.columns: Any = self._words.tolist()[0] if self.is_scalar else self._words.T
        self.minimum: Callable[[Any, Any], Any] = min if self.is_scalar else np.minimum

    def get_pair(self, name: str) -> Any:
        return self.columns[(offset := FIELD_OFFSETS[name]) : offset + 2]

    def write_offsets(self, name: str, counts: Any) -> int:
        """Set the field, which is 0, to the sum of the earlier jobs' `counts`. Return the total."""
        if self.is_scalar:
            return counts
        ends = np.add.accumulate(counts)
        self.columns[FIELD_OFFSETS[name], 1:] = ends[:-1]
        return ends.item(-1)

    def store_columns(self) -> None:
        if self.is_scalar:
            self._words[0] = self.columns


def make_matrix(values: Sequence[int], column_count: int) -> np.ndarray:
    """A faster `np.array(values).reshape(-1, column_count)`, whose result is read-only."""
    return np.ndarray((len(values) // column_count, column_count), np.int64, struct.pack(f"{len(values)}q", *values))


def lay_out_weights(table: JobColumns, filter_radius: int, weight_size: int) -> int:
    """Fill in `weights` and `row_bytes`, given the fields from `image_index` on. Return the bytes of all weights."""
    columns, axis_bytes = table.columns, []
    spare_count = (
        2 * filter_radius + 6 + STEP
    )  # for an enlargement's taps, the rounding of both ends, and the last step
    for source, padded, resized, canvas, row_bytes in _EACH_AXIS if table.is_scalar else _BOTH_AXES:
        spans = table.minimum(
            (2 * filter_radius + GROUP_ROWS - 1) * columns[padded] // columns[resized], columns[source]
        )
        columns[row_bytes] = weight_size * ((spans + spare_count) & -STEP) + HEADER_BYTES
        columns[resized] = table.minimum(columns[resized], columns[canvas])
        axis_bytes.append(columns[canvas] // -MIN_GROUP_ROWS * -GROUP_ROWS * columns[row_bytes])
    vertical_bytes, horizontal_bytes = axis_bytes if table.is_scalar else axis_bytes[0]
    byte_count = table.write_offsets("weights", vertical_bytes + horizontal_bytes)
    columns[FIELD_OFFSETS["weights"] + 1] = columns[FIELD_OFFSETS["weights"]] + vertical_bytes
    return byte_count


def compute_spans(jobs: np.ndarray) -> np.ndarray:
    """Return the offset of each job's last pixel from its first."""
    tiles, index_in_tile = np.divmod(np.maximum(jobs["canvas_size"] - 1, 0), jobs["tile_size"])
    patches, pixels = np.divmod(index_in_tile, jobs["patch_size"])
    return (tiles * jobs["tile_stride"] + patches * jobs["patch_stride"] + pixels * jobs["pixel_stride"]).sum(-1)


def write_table(table: np.ndarray, layout: BatchLayout, images: SourceImages, columns: int, lines: int) -> int:
    """Write the jobs to the (jobs, JOB_WORDS) `table`, with their images. Return the block count.

    A block is `columns` outputs of the first pass by `lines` of the second, or 3 * columns * lines of `zero_count`.
    """
    table[:] = layout.jobs.view(np.int64).reshape(table.shape)
    jobs = JobColumns(table)
    words, (heights, widths) = jobs.columns, jobs.get_pair("canvas_size")
    if jobs.is_scalar:  # so there is one image
        words[:SOURCE_WORDS] = images.words
    else:
        table[:, :SOURCE_WORDS] = make_matrix(images.words, SOURCE_WORDS).take(words[FIELD_OFFSETS["image_index"]], 0)
    swap = (lines - columns) * words[FIELD_OFFSETS["first_axis"]]
    # Dividing by a negated size rounds up.
    block_counts = (heights // (-columns - swap)) * (widths // (swap - lines)) * words[FIELD_OFFSETS["frame_count"]]
    block_counts -= words[FIELD_OFFSETS["zero_count"]] // (-3 * columns * lines)
    words[FIELD_OFFSETS["block_count"]] = block_counts
    block_count = jobs.write_offsets("first_block", block_counts)
    jobs.store_columns()
    return block_count
