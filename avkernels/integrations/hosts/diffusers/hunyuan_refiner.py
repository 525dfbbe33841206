"""The HunyuanImage refiner. Its pipeline passes one frame, on which it computes what HunyuanVideo 1.5 does."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.hosts.diffusers import common, hunyuan_video15
from avkernels.integrations.registry import Context, Patch, Sample
from avkernels.integrations.vae import layers
from avkernels.integrations.vae.coder import make_clip_forward
from avkernels.integrations.vae.steps import Step
from avkernels.nn.layer_check import LayerSpec

_MODULE = f"{common.MODULE_PREFIX}hunyuanimage_refiner"
_AUTOENCODER = f"{_MODULE}.AutoencoderKLHunyuanImageRefiner"
_ENCODER, _DECODER = hunyuan_video15.make_coder_specs(f"{_MODULE}.HunyuanImageRefiner", "DCAE")


class _StepBuilder(hunyuan_video15.Hunyuan15StepBuilder):
    def build_fused_conv(self, layer: Any, upsample: str | None = None) -> layers.Conv:
        return self._build_frame_conv(self.get_weights(layer.conv))

    def build_upsampler(self, layer: Any) -> list[Step]:
        """A temporal upsampler discards the second half of each output voxel's channels, so they are not computed."""
        weight, bias = self.get_weights(layer.conv.conv)
        if layer.add_temporal_upsample:
            weight, bias = _select_first_halves(weight), None if bias is None else _select_first_halves(bias)
        return hunyuan_video15.make_spatial_upsampler(Step(self._build_frame_conv((weight, bias))), weight.shape[0])

    def _build_frame_conv(self, weights: layers.Weights) -> layers.Conv:
        is_loaded = weights[0].device == self.device and weights[0].dtype == self.precision.compute
        return layers.Conv(layers.sum_time_taps(weights) if is_loaded else weights, "replicate")


def _select_first_halves(weight: Tensor) -> Tensor:
    return weight.unflatten(0, (4, 2, -1))[:, 0].flatten(0, 1)


def _make_patch(name: str, spec: LayerSpec, build_steps: Callable[..., list[Step]], shape: tuple[int, ...]) -> Patch:
    run_clip = make_clip_forward(_StepBuilder, build_steps)

    def run_forward(context: Context, coder: Any, hidden_states: Tensor) -> Any:
        return run_clip(context, coder, hidden_states) if hidden_states.shape[2:3] == (1,) else NotImplemented

    def build_samples(host_class: type) -> list[Sample]:
        vae = common.build_sample_autoencoder(_AUTOENCODER, hunyuan_video15.SAMPLE_CONFIG)
        return [Sample(getattr(vae, name), lambda method: method(make_random_input(*shape)))]

    return common.make_coder_patch(spec, run_forward, build_samples)


PATCHES = (
    Patch(
        _AUTOENCODER, common.make_blend_methods(_AUTOENCODER, hunyuan_video15.SAMPLE_CONFIG, common.VIDEO_BLEND_AXES)
    ),
    _make_patch("encoder", _ENCODER, _StepBuilder.build_encoder, (2, 3, 1, 16, 24)),
    _make_patch("decoder", _DECODER, _StepBuilder.build_decoder, (2, 4, 1, 2, 3)),
)
