"""What HunyuanVideo and HunyuanVideo 1.5 share: replicate padding, and their patches."""

from collections.abc import Callable, Mapping
from typing import Any

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.hosts.diffusers import common
from avkernels.integrations.hosts.diffusers.blocks import BlockStepBuilder
from avkernels.integrations.registry import Patch, Sample, StreamMethod
from avkernels.integrations.vae import layers
from avkernels.integrations.vae.coder import make_clip_forward
from avkernels.integrations.vae.steps import Step
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import LayerSpec


def make_padded_conv_spec(class_path: str, kernel_size: int = 3, **constants: Any) -> LayerSpec:
    """A wrapper that pads causally by replication, around an nn.Conv3d with these `constants`."""
    padding = (*[kernel_size // 2] * 4, kernel_size - 1, 0)
    conv = specs.make_conv_spec(specs.CONV3D, (kernel_size,) * 3, **constants)
    return LayerSpec(class_path, {"pad_mode": "replicate", "time_causal_padding": padding}, children={"conv": (conv,)})


class HunyuanStepBuilder(BlockStepBuilder):
    def build_fused_conv(self, layer: Any, upsample: str | None = None) -> layers.Conv:
        return layers.Conv(self.get_weights(layer.conv), "replicate", upsample)


def make_patches(
    autoencoder_path: str,
    config: Mapping[str, Any],
    builder_type: type[HunyuanStepBuilder],
    encoder: LayerSpec,
    decoder: LayerSpec,
    streams: Mapping[str, StreamMethod] | None = None,
) -> list[Patch]:
    """`config` gives a sample with 4 latent channels."""

    def make_coder_patch(name: str, spec: LayerSpec, build_steps: Callable[..., list[Step]]) -> Patch:
        def build_samples(host_class: type) -> list[Sample]:
            x = make_random_input(1, 3, 5, 16, 24) if name == "encoder" else make_random_input(1, 4, 2, 2, 3)
            vae = common.build_sample_autoencoder(autoencoder_path, config)
            return [Sample(getattr(vae, name), lambda method: method(x))]

        return common.make_coder_patch(spec, make_clip_forward(builder_type, build_steps), build_samples, True)

    blend_methods = common.make_blend_methods(autoencoder_path, config, common.VIDEO_BLEND_AXES)
    return [
        Patch(autoencoder_path, blend_methods, shared_methods=("encode", "decode"), streams=streams or {}),
        make_coder_patch("encoder", encoder, builder_type.build_encoder),
        make_coder_patch("decoder", decoder, builder_type.build_decoder),
    ]
