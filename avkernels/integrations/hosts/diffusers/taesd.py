"""AutoencoderTiny (TAESD and its variants): a sequence of 3x3 convolutions, ReLUs and nearest upsampling."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.hosts.diffusers import common
from avkernels.integrations.registry import Context, Patch, Sample
from avkernels.integrations.vae import layers
from avkernels.integrations.vae.coder import StepBuilder, call_on_frames, make_image_forward
from avkernels.integrations.vae.steps import Step, return_input
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import LayerSpec, get_class_path, get_tensor
from avkernels.ops.conv3d_relu import conv3d_relu

_AUTOENCODER = f"{common.AUTOENCODER_PACKAGE}autoencoder_tiny.AutoencoderTiny"
_SAMPLE_CONFIG = dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), (4, 4))
_SAMPLE_CONFIG |= dict.fromkeys(("num_encoder_blocks", "num_decoder_blocks"), (1, 1))


def _check_conv(conv: Any) -> str | None:
    is_supported = conv.stride in ((1, 1), (2, 2)) and get_tensor(conv, "weight").shape[2:] == (3, 3)
    return None if is_supported else "has another stride or kernel size"


_CONV = specs.make_conv_spec(specs.CONV2D, (3, 3), padding=(1, 1))
_ANY_STRIDE_CONV = replace(specs.make_conv_spec(specs.CONV2D, (3, 3), padding=(1, 1), stride=...), check=_check_conv)
_UPSAMPLE = LayerSpec(
    get_class_path(nn.Upsample),
    {"size": None, "scale_factor": 2, "mode": "nearest", "align_corners": None, "recompute_scale_factor": None},
)
_BLOCK = common.make_block_spec(
    "diffusers.models.unets.unet_2d_blocks.AutoencoderTinyBlock",
    {
        "conv": (specs.make_sequence_spec(nn.Sequential, *[(_CONV,), (specs.RELU,)] * 2, (_CONV,)),),
        "skip": (specs.IDENTITY,),
        "fuse": (specs.RELU,),
    },
)
_LAYERS = specs.make_sequential_spec(_BLOCK, _ANY_STRIDE_CONV, specs.RELU, _UPSAMPLE)


class _StepBuilder(StepBuilder):
    adapter = staticmethod(call_on_frames)

    def build_layers(self, coder: Any) -> list[Step]:
        steps: list[Step] = []
        previous = None
        for layer in coder.layers:
            if self.context.is_fallback_block(layer):
                steps.append(Step(self.make_call(layer)))
                layer = None
            elif isinstance(layer, nn.Conv2d) and layer.stride == (2, 2):
                steps.append(Step(partial(layers.halve_frame_size, self._get_filters(layer), leading_padding=1)))
            elif isinstance(layer, nn.Conv2d) and isinstance(previous, nn.Upsample):
                steps[-1] = Step(layers.Conv(self._get_filters(layer), upsample="space"))
            elif isinstance(layer, nn.Conv2d):
                steps.append(Step(layers.Conv(self._get_filters(layer))))
            elif isinstance(layer, nn.Upsample | nn.ReLU):
                steps.append(Step(torch.relu if isinstance(layer, nn.ReLU) else self.make_call(layer)))
            else:
                steps += self._build_block(layer)
            previous = layer
        return steps or [Step(return_input)]

    def _get_filters(self, conv: Any) -> layers.Weights:
        return layers.add_time_axis(self.get_weights(conv))

    def _build_block(self, block: Any) -> list[Step]:
        first, _, second, _, third = block.conv
        convs = [partial(_run_conv_relu, self._get_filters(conv)) for conv in (first, second, third)]
        return [Step(convs[0], save_count=1), Step(convs[1]), Step(convs[2], skip=return_input, layer_adds_skip=True)]


def _run_conv_relu(weights: layers.Weights, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return conv3d_relu(x, *layers.load_weights(weights, x), residual)


_run_layers = make_image_forward(_StepBuilder, _StepBuilder.build_layers)


def _run_encoder(context: Context, encoder: Any, x: Tensor) -> Any:
    return _run_layers(context, encoder, (x + 1) / 2)


def _run_decoder(context: Context, decoder: Any, x: Tensor) -> Any:
    y = _run_layers(context, decoder, 3 * torch.tanh(x / 3))
    return y if y is NotImplemented else 2 * y - 1


def _make_patch(name: str, run: Callable[..., Any], channels: int) -> Patch:
    def build_samples(host_class: type) -> list[Sample]:
        coder = getattr(common.build_sample_autoencoder(_AUTOENCODER, _SAMPLE_CONFIG), name)
        return [Sample(coder, lambda method: method(make_random_input(2, channels, 5, 6)))]

    spec = common.make_block_spec(f"{common.AUTOENCODER_PACKAGE}vae.{name.title()}Tiny", {"layers": (_LAYERS,)})
    return common.make_coder_patch(spec, run, build_samples)


PATCHES = (_make_patch("encoder", _run_encoder, 3), _make_patch("decoder", _run_decoder, 4))
