"""From a warp's two accumulators to its GLU frames in shared memory: first norm, bias, gate and mask."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from avkernels.kernels.hopper.common.activations import apply_gate
from avkernels.kernels.hopper.common.arithmetic import multiply_add, select_value
from avkernels.kernels.hopper.common.conversions import DTYPES, convert_from_float32
from avkernels.kernels.hopper.common.copies import load_vector, store_matrices, store_vector
from avkernels.kernels.hopper.conformer.config import WARP_CHANNELS, ConformerSpec
from avkernels.kernels.hopper.conformer.folded_norm import FoldedNorm

_EARLY_FRAMES = 32


@dataclass(frozen=True)
class Glu:
    spec: ConformerSpec
    buffer: Int32  # a row for each of the warp's channels: the history, then the tile's frames
    row_statistics: Int32
    lane: Int32
    folded_norm: FoldedNorm

    def write_frames(self, values: Any, gates: Any, channel_terms: Any, previous: Int32, has_previous: Any) -> None:
        """`previous` is the previous tile's buffer.

        No load may be moved above a store. So the first frames are stored at once, which frees registers, and the rest
        last, which lets the loads run ahead.
        """
        spec, lane = self.spec, self.lane
        row, size = lane % WARP_CHANNELS * spec.glu_pitch, 2 * spec.history
        target = self.buffer + row + size + lane // 16 * 16
        for start in range(0, _EARLY_FRAMES, 16):
            store_matrices(target + 2 * start, self._compute_frames(values, gates, channel_terms, start))
        late = {
            start: self._compute_frames(values, gates, channel_terms, start)
            for start in range(_EARLY_FRAMES, spec.tile_frames, 16)
        }
        offsets = [row + cutlass.min(start + lane // 16 * 16, size - 16) for start in range(0, size, 32)]
        history = [load_vector(previous + 2 * spec.tile_frames + offset, Int32, 4) for offset in offsets]
        is_special = [self._is_special(start + lane) for start in range(0, spec.tile_frames, 32)]
        for start, words in late.items():
            store_matrices(target + 2 * start, words)
        for offset, history_words in zip(offsets, history, strict=True):  # uninitialised memory may hold NaN
            store_vector(self.buffer + offset, [select_value(has_previous, word, 0) for word in history_words])
        self._rewrite_special_frames(functools.reduce(operator.or_, is_special))

    def _compute_frames(self, values: Any, gates: Any, channel_terms: Any, start: int) -> list[Int32]:
        """Return the packed GLU outputs of the 16 frames from `start`."""
        outputs = []
        for column in (start, start + 8):
            pair = load_vector(self.row_statistics + self.lane % 4 * 16 + column * 8, Float32, 4)
            for index in range(4):
                scale, shift = pair[index % 2 * 2 :][:2]
                value_sum, value_bias, gate_sum, gate_bias = channel_terms[index // 2]
                value = multiply_add(values[column // 2 + index], scale, multiply_add(shift, value_sum, value_bias))
                gate = multiply_add(gates[column // 2 + index], scale, multiply_add(shift, gate_sum, gate_bias))
                outputs.append(apply_gate(value, gate))
        return convert_from_float32(outputs, DTYPES[self.spec.dtype])

    def _load_row_terms(self, frame: Int32) -> list[Float32]:
        """Return the frame's scale, which is negative for padding, and its shift."""
        return load_vector(self.row_statistics + frame * 8, Float32, 2)

    def _is_special(self, frame: Int32) -> Any:
        scale, shift = self._load_row_terms(frame)
        return (scale < 0) | self.folded_norm.has_large_mean(shift)

    @cute.jit
    def _rewrite_special_frames(self, has_special: Any) -> None:
        """Zero the padding frames, and recompute those with a large mean."""
        spec = self.spec
        cute.arch.sync_warp()
        if cute.arch.vote_any_sync(has_special):
            for first in cutlass.range(0, spec.tile_frames, 32, unroll=1):
                target = self.buffer + 2 * (spec.history + first)
                scale, shift = self._load_row_terms(first + self.lane)
                if scale < 0:
                    for channel in cutlass.range_constexpr(WARP_CHANNELS):
                        store_vector(target + 2 * self.lane + channel * spec.glu_pitch, [cutlass.Int16(0)])
                pending = cute.arch.vote_ballot_sync((scale > 0) & self.folded_norm.has_large_mean(shift))
                while pending != 0:
                    lane = cute.arch.popc((pending - 1) & ~pending)
                    self.folded_norm.recompute_frame(
                        first + lane, cute.arch.shuffle_sync(scale, lane), target + 2 * lane
                    )
                    pending &= pending - 1
        cute.arch.sync_warp()
