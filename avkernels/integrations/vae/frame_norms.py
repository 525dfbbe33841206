"""The step of a layer behind a GroupNorm that takes each frame by itself."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from avkernels.integrations.vae.layers import Conv, normalize_frames
from avkernels.integrations.vae.precision import Precision, can_use_tf32
from avkernels.integrations.vae.steps import Layer, Step
from avkernels.kernels.norms import GroupNorm


def make_frame_norm_step(layer: Layer, norm: GroupNorm, precision: Precision) -> Step:
    """The norm bounds a conv's input, which allows float16 operands: scaled activations, or nested Winograd's."""
    if not isinstance(layer, Conv) or precision.records_grad:
        return Step(layer, activation=partial(normalize_frames, norm))

    def activate_frames(x: Tensor) -> Tensor:
        is_scaled = can_use_tf32(x.dtype, x.device) and layer.takes_scaled_input(norm, x.shape[3] * x.shape[4])
        return normalize_frames(norm, x, is_scaled)

    return Step(replace(layer, frame_norm=norm), activation=activate_frames)
