"""The conv kernel's run-time arguments. Imports without the DSL."""

from typing import Any, NamedTuple

from avkernels.kernels.hopper.layout.config import Realignment


class Axes(NamedTuple):
    """Strides in elements, sizes or coordinates. For the weights, `batch` is the output channel."""

    batch: Any
    channel: Any
    frame: Any
    row: Any
    column: Any


class Extents(NamedTuple):
    """`frames` is the output's, and `stored_frames` the input's. The tiles cover `height` and `width`, which are the
    input's, except with a stride. Only a strided tile reads the fields from `stored_height` on.
    """

    batch: Any
    in_channels: Any
    out_channels: Any
    stored_frames: Any
    frames: Any
    height: Any
    width: Any
    cached: Any
    depth: Any
    history: Any
    replicates_time: Any
    doubles_frames: Any
    reflects: Any
    multiprocessors: Any
    stored_height: Any = 0
    stored_width: Any = 0
    time_stride: Any = 1
    leading_padding: Any = 1  # rows above the frame, and columns left of it


class InputCopies(NamedTuple):
    """How x and the cache are copied where TMA cannot address them, and to which offsets in the workspace."""

    copies: tuple[Realignment, Realignment] = (Realignment(), Realignment())
    offsets: tuple[Any, Any] = (0, 0)


class Geometry(NamedTuple):
    """A call's sizes, strides and scalars. An input that is copied has the strides of its copy."""

    extents: Extents
    x: Axes
    cache: Axes
    weight: Axes
    residual: Axes
    y: Axes
    vector_strides: tuple[Any, Any, Any]  # of the bias, and of a norm's scale and shift
    inverse_channel_count: Any
    eps: Any
    min_mean_square: Any
    checks_tap_balance: Any = 0  # 1 if a Winograd tile takes direct passes for an unbalanced filter
    input_radius: Any = 0.0  # of the norm whose scaled activations x holds


class Addresses(NamedTuple):
    """0 stands for an absent tensor."""

    x: Any
    cache: Any
    weight: Any
    bias: Any
    residual: Any
    y: Any
    norm_scale: Any = 0
    norm_shift: Any = 0
    norm_output: Any = 0  # the normalised output, which has y's strides, or the group sums
    input_scale: Any = 0  # contiguous float32 vectors of the norm whose scaled activations x holds
    input_shift: Any = 0
