"""Run a streaming coder a few frames at a time, with a chunk length for each resolution.

A layer's cache is a view that keeps the whole chunk it came from alive. So large frames go two at a time, where the
chunk is the cache, and smaller ones four at a time, which fills the GPU. Even counts suit the Winograd convolution.
The two stages with the largest frames hold most of the memory. So the outer one has a lower limit, and both cache small
frames as copies, which keeps a small clip within the original's memory.

A rank that holds only some rows of each frame takes more frames, in two chunks at a time: it computes a layer of one
while the halo rows of the other are in flight.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from avkernels.integrations.shared_call import get_active_group
from avkernels.integrations.vae.frame_cache import FrameCache
from avkernels.integrations.vae.layers import CHANNELS_LAST, Conv, concatenate_frames
from avkernels.integrations.vae.steps import Step, iterate_steps, run_steps
from avkernels.kernels.integers import ceil_div

LARGE_FRAME_BYTES = 64 * 2**20
LARGE_OUTER_FRAME_BYTES = 16 * 2**20
MIN_INTERLEAVED_FRAMES = 8  # of a stage's output; shorter chunks would lose more than the overlap gains
_MAX_LENGTH_FACTOR = 8

Chunk = tuple[Tensor, list[Tensor]]  # frames, and the skip inputs that an earlier stage has saved for them


def get_length_factor(x: Tensor) -> int:
    """Return how many times longer the chunks of `x` are for being split across a process group."""
    group = get_active_group(x)
    return 1 if group is None else min(group.size(), _MAX_LENGTH_FACTOR)


class Stage(NamedTuple):
    """The steps at one resolution. An input voxel becomes `time_factor` frames of `elements_per_voxel` values."""

    steps: list[Step]
    elements_per_voxel: int
    time_factor: int = 1
    length_factor: int = 1
    is_outer: bool = False  # an encoder's first stage or a decoder's last

    def split_chunk(self, chunk: Chunk, min_count: int, unit: int) -> list[Chunk]:
        """A rank's chunks are about equal, and multiples of `unit` frames except for the first."""
        (x, saved), pieces = chunk, []
        batch, _, frames, height, width = x.shape
        max_bytes = LARGE_OUTER_FRAME_BYTES if self.is_outer and self.length_factor == 1 else LARGE_FRAME_BYTES
        is_large = batch * height * width * self.elements_per_voxel * x.element_size() > max_bytes
        length = (2 if is_large else 4) * self.length_factor // self.time_factor
        starts = list(range(0, frames, length))
        if self.length_factor > 1:
            unit_count, is_long = frames // unit, frames * self.time_factor >= MIN_INTERLEAVED_FRAMES
            count = min(max(ceil_div(unit_count * unit, length), min_count if is_long else 1), unit_count)
            starts = [0] + [frames % unit + unit_count * index // count * unit for index in range(1, count)]
        for start, end in zip(starts, [*starts[1:], frames], strict=True):
            pieces.append((x.narrow(2, start, end - start), [skip.narrow(2, start, end - start) for skip in saved]))
        return pieces

    def group_chunks(self, chunks: Sequence[Chunk], unit: int) -> list[list[Chunk]]:
        """Split consecutive chunks, and return the groups of pieces that run together."""
        size = min(self.length_factor, 2)
        pieces = [piece for chunk in chunks for piece in self.split_chunk(chunk, size // len(chunks), unit)]
        return [pieces[start : start + size] for start in range(0, len(pieces), size)]

    def run_chunks(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """The chunks alternate at each exchange, so a layer still sees them in order."""
        # New lists, or the caller's chunks would keep what the steps save alive until the last chunk has run.
        inputs = [(x.contiguous(memory_format=CHANNELS_LAST), list(saved)) for x, saved in chunks]
        if len(inputs) == 1:
            return [(run_steps(self.steps, *inputs[0]), inputs[0][1])]
        *_, outputs = zip(*(iterate_steps(self.steps, *chunk) for chunk in inputs), strict=True)
        return [(y, saved) for y, (_, saved) in zip(outputs, inputs, strict=True)]


def limit_cache_memory(stages: list[Stage]) -> list[Stage]:
    """Return `stages`, which start with the outer one, with the limits of the first two."""
    for stage, divisor in zip(stages, (1, 2), strict=False):
        for step in stage.steps:
            if isinstance(step.layer, Conv) and isinstance(step.layer.cache, FrameCache):
                step.layer.cache.max_copied_frame_bytes = LARGE_OUTER_FRAME_BYTES // divisor
    return [stages[0]._replace(is_outer=True), *stages[1:]]


def run_decoder_stages(stages: Sequence[Stage], x: Tensor) -> list[Tensor]:
    """Return a decoder's output chunks, computed depth first, since a chunk grows in every stage."""
    return _run_depth_first(stages, [(x, [])])


def _run_depth_first(stages: Sequence[Stage], chunks: list[Chunk]) -> list[Tensor]:
    if not stages:
        return [x for x, _ in chunks]
    outputs = []
    for group in stages[0].group_chunks(chunks, 2 // stages[0].time_factor):
        outputs += _run_depth_first(stages[1:], stages[0].run_chunks(group))
    return outputs


def run_encoder_stages(stages: Sequence[Stage], x: Tensor) -> list[Tensor]:
    """Return an encoder's output chunks, computed breadth first, so that each stage has enough frames."""
    outputs = [x]
    for stage in stages:
        groups = stage.group_chunks([(concatenate_frames(outputs), [])], 2)
        outputs = []
        for group in groups:
            outputs += [y for y, _ in stage.run_chunks(group)]
    return outputs
