"""Run the FastConformer's subsampling stack on the fused ops."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.speech.stages import Stages
from avkernels.kernels.problems.subsampling import get_strided_size
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import get_tensor
from avkernels.ops.linear import apply_linear
from avkernels.ops.subsampling import subsample_frames
from avkernels.ops.validation import get_autocast_dtype

_ANY_CONV = specs.make_conv_spec(specs.CONV2D, (3, 3), stride=..., padding=..., groups=...)
CONV_SPEC = replace(_ANY_CONV, tensors=("weight", "bias"), optional_tensors=(), check=None)


def check_layers(layers: Sequence[Any], padding: tuple[int, int] = (1, 1)) -> str | None:
    """They must be a strided conv, then pairs of a strided depthwise and a 1x1 conv. An activation ends each stage.

    `padding` is the attribute of the strided convs.
    """
    if len(layers) < 5 or len(layers) % 3 != 2 or not isinstance(layers[0], nn.Conv2d):
        return "has no depthwise stage"
    channels = get_tensor(layers[0], "weight").shape[0]
    strided = (channels, 1, 3, 3), (3, 3), (2, 2), padding
    pointwise = (channels, channels, 1, 1), (1, 1), (1, 1), (0, 0), 1
    expected = [(*strided, 1), None, *[(*strided, channels), pointwise, None] * (len(layers) // 3)]
    return None if [_describe_conv(layer) for layer in layers] == expected else "has other convolutions than the op's"


def _describe_conv(layer: Any) -> tuple[Any, ...] | None:
    if not isinstance(layer, nn.Conv2d):
        return None
    return tuple(get_tensor(layer, "weight").shape), layer.kernel_size, layer.stride, layer.padding, layer.groups


def make_prefix_mask(lengths: Tensor, frame_count: int) -> Tensor:
    return torch.arange(frame_count, device=lengths.device) < lengths[:, None]


def run_subsampling(
    stages: Stages,
    layers: Sequence[Any],
    output: Any,
    x: Tensor,
    lengths: Tensor | None,
    scale: float = 1.0,
    padding: int = 1,
    activation: str = "relu",
) -> tuple[Tensor, Tensor | None]:
    """Return `scale` times the `output` projection of the stack on (B, T, F), and the new lengths.

    Each convolution's output is zero past the utterance's length.
    """

    def get_weights(layer: Any) -> tuple[Any, Any]:
        return stages.cast_weight(get_tensor(layer, "weight")), stages.cast_weight(get_tensor(layer, "bias"))

    hidden, first = x.to(stages.dtype)[..., None], get_weights(layers[0])
    for index in range(2, len(layers), 3):
        lengths = None if lengths is None else get_strided_size(lengths, padding)
        hidden = subsample_frames(hidden, *get_weights(layers[index]), *first, lengths, padding, activation)
        (weight, bias), first = get_weights(layers[index + 1]), (None, None)
        hidden = apply_linear(hidden.flatten(1, 2), [weight.flatten(1)], [bias], activation=activation).view(
            hidden.shape
        )
    weight, bias = get_weights(output)
    weight = weight.unflatten(1, (hidden.shape[3], -1)).mT.flatten(1)  # its columns are ordered by channel first
    y = apply_linear(hidden.flatten(2), [weight], [bias], scale=scale)
    if lengths is not None:
        lengths = get_strided_size(lengths, padding)
        y = y.where(make_prefix_mask(lengths, y.shape[1])[..., None], 0 if bias is None else bias * scale)
    return y.to(get_autocast_dtype(x)), lengths
