"""The order of blocks that AutoencoderKL, HunyuanVideo and HunyuanVideo 1.5 share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from avkernels.integrations.vae import layers
from avkernels.integrations.vae.coder import StepBuilder, call_on_tokens
from avkernels.integrations.vae.steps import Layer, Step, make_attention_block, make_residual_block
from avkernels.kernels.norms import Norm


class BlockStepBuilder(StepBuilder, ABC):
    """By default for GroupNorm and diffusers' `Attention`. Fallback resnets and decoder blocks get
    `block_arguments` after their input.
    """

    output_norm_name = "conv_norm_out"
    block_arguments: tuple[Any, ...] = ()

    @abstractmethod
    def build_fused_conv(self, layer: Any, upsample: str | None = None) -> layers.Conv: ...

    @abstractmethod
    def build_upsampler(self, layer: Any) -> list[Step]: ...

    @abstractmethod
    def build_downsampler(self, layer: Any) -> list[Step]: ...

    def build_norm(self, layer: Any) -> Norm:
        return self.build_group_norm(layer)

    def build_shortcut(self, layer: Any) -> Layer:
        return self.build_pointwise(layer)

    def build_attention(self, block: Any) -> list[Step]:
        linears = (block.to_q, block.to_k, block.to_v, block.to_out[0])
        *projections, output = [self.build_pointwise(layer, call_on_tokens) for layer in linears]
        attention = layers.Attention(projections, output, causal=True)
        return make_attention_block(self.build_group_norm(block.group_norm, silu=False), attention)

    def build_encoder(self, encoder: Any) -> list[Step]:
        steps = [
            Step(self._build_conv(encoder.conv_in)),
            *self.build_blocks(encoder.down_blocks, self._build_down_block),
        ]
        return [*steps, *self.build_block(encoder.mid_block, self._build_mid_block), self._build_head(encoder)]

    def build_decoder(self, decoder: Any, level_steps: Sequence[Step] = ()) -> list[Step]:
        """`level_steps` precede each up block."""
        steps = [Step(self._build_conv(decoder.conv_in))]
        steps += self.build_block(decoder.mid_block, self._build_mid_block, *self.block_arguments)
        for block in decoder.up_blocks:
            steps += [*level_steps, *self.build_block(block, self._build_up_block, *self.block_arguments)]
        return [*steps, self._build_head(decoder)]

    def _build_conv(self, layer: Any) -> Layer:
        return self.make_call(layer) if self.context.is_fallback_block(layer) else self.build_fused_conv(layer)

    def _build_head(self, coder: Any) -> Step:
        return Step(self._build_conv(coder.conv_out), self.build_norm(getattr(coder, self.output_norm_name)))

    def _build_resnet(self, block: Any) -> list[Step]:
        return make_residual_block(
            Step(self._build_conv(block.conv1), self.build_norm(block.norm1)),
            Step(self._build_conv(block.conv2), self.build_norm(block.norm2)),
            None if block.conv_shortcut is None else self.build_shortcut(block.conv_shortcut),
        )

    def _build_mid_block(self, block: Any) -> list[Step]:
        steps = []
        for attention, resnet in zip([None, *block.attentions], block.resnets, strict=True):
            if attention is not None:
                steps += self.build_block(attention, self.build_attention)
            steps += self.build_block(resnet, self._build_resnet, *self.block_arguments)
        return steps

    def _build_down_block(self, block: Any) -> list[Step]:
        steps = self.build_blocks(block.resnets, self._build_resnet, *self.block_arguments)
        return steps + self.build_blocks(block.downsamplers, self.build_downsampler)

    def _build_up_block(self, block: Any) -> list[Step]:
        steps = self.build_blocks(block.resnets, self._build_resnet, *self.block_arguments)
        return steps + self.build_blocks(block.upsamplers, self.build_upsampler)
