"""Translate a Wan encoder or decoder into steps, given the attribute paths of its host."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from avkernels.integrations.registry import Context
from avkernels.integrations.vae import layers
from avkernels.integrations.vae import wan_resampling as resampling
from avkernels.integrations.vae.chunks import Stage, limit_cache_memory
from avkernels.integrations.vae.coder import StepBuilder, call_on_frames
from avkernels.integrations.vae.frame_cache import FrameCache, StreamState
from avkernels.integrations.vae.precision import Precision, can_use_tf32
from avkernels.integrations.vae.steps import (
    Layer,
    Step,
    add_skip,
    make_attention_block,
    make_residual_block,
    return_input,
)
from avkernels.nn.layer_check import get_child


class Layout(NamedTuple):
    """Where a host keeps the layers. A group is an up or down block that holds resnets and at most one resampler.

    | field | meaning |
    |---|---|
    | `stem`, `down_blocks`, `middle`, `up_blocks` | paths in a coder |
    | `head` | the paths of a coder's last norm and conv |
    | `resnet` | the paths of a resnet's first norm and conv, its second norm and conv, and its shortcut |
    | `residual_groups` | the class names of Wan 2.2's groups, which have an `avg_shortcut` around them |
    | `list_middle_layers(middle)` | resnets, alternating with attention blocks or None |
    | `split_group(block)` | the resnets and the resampler or None; None if `block` is no group |
    | `passes_cache_by_keyword` | how a fallback block gets the cache; by position, it gets no `first_chunk` |
    | `calls_attention` | attention blocks are called, since each instance selects its own attention function |
    | `is_image` | the convs are 2-D, so a stream has only its first frame |
    """

    stem: str
    down_blocks: str
    middle: str
    up_blocks: str
    head: tuple[str, str]
    resnet: tuple[str, str, str, str, str]
    residual_groups: tuple[str, ...]
    list_middle_layers: Callable[[Any], list[Any]]
    split_group: Callable[[Any], tuple[list[Any], Any] | None]
    passes_cache_by_keyword: bool = False
    calls_attention: bool = False
    is_image: bool = False

    def is_residual_group(self, block: Any) -> bool:
        return type(block).__name__ in self.residual_groups

    def split_block(self, block: Any) -> tuple[list[Any], Any]:
        """Return the layers before the resampler of an up or down block, and that resampler or None."""
        if (parts := self.split_group(block)) is not None:
            return parts
        return ([], block) if is_resampler(block) else ([block], None)

    def get_time_factor(self, encoder: Any) -> int:
        """Return the input frames per latent frame, in an encoder without fallback blocks."""
        downsamplers = [self.split_block(block)[1] for block in get_child(encoder, self.down_blocks)]
        return 2 ** len([layer for layer in downsamplers if layer is not None and layer.mode == "downsample3d"])


def is_resampler(block: Any) -> bool:
    return "Resample" in type(block).__name__


class WanStepBuilder(StepBuilder):
    def __init__(self, layout: Layout, context: Context, precision: Precision, state: StreamState | None) -> None:
        super().__init__(context, precision)
        self.layout, self.state = layout, state

    def build_decoder(self, decoder: Any, first_chunk: bool) -> list[Stage]:
        stem = get_child(decoder, self.layout.stem)
        stages = [Stage([Step(self._build_conv(stem)), *self._build_middle(decoder)], self._count_channels(stem, 0))]
        self._reduce_tf32_error(stages[0].steps)
        for block in get_child(decoder, self.layout.up_blocks):
            steps = self._build_cached_block(block, partial(self._build_up_block, first_chunk), first_chunk=first_chunk)
            resnets, upsampler = ([], None) if self.context.fallback_blocks else self.layout.split_block(block)
            split_index = len(steps) if upsampler is None else 2 * len(resnets)
            stages[-1].steps.extend(steps[:split_index])
            if upsampler is not None:
                channels = upsampler.resample[1].weight.shape[0]
                stages.append(Stage(steps[split_index:], 4 * channels, 2 if upsampler.mode == "upsample3d" else 1))
        stages[-1].steps.append(self._build_head(decoder))
        return self._limit_memory(stages[::-1])[::-1]

    def build_encoder(self, encoder: Any) -> list[Stage]:
        stages, steps = [], [Step(self._build_conv(get_child(encoder, self.layout.stem)))]
        for block in get_child(encoder, self.layout.down_blocks):
            steps += self._build_cached_block(block, self._build_down_block)
            if not self.context.fallback_blocks and (downsampler := self.layout.split_block(block)[1]) is not None:
                stages.append(Stage(steps, downsampler.resample[1].weight.shape[1]))
                steps = []
        steps += [*self._build_middle(encoder), self._build_head(encoder)]
        stages.append(Stage(steps, self._count_channels(get_child(encoder, self.layout.head[1]), 1)))
        return self._limit_memory(stages)

    def _reduce_tf32_error(self, steps: list[Step]) -> None:
        """A decoder's first conv and middle block contribute much of its error and take little of its time."""
        if self.precision.records_grad or not can_use_tf32(self.precision.compute, self.device):
            return
        for index, step in enumerate(steps):
            if isinstance(step.layer, layers.Conv):
                step.layer.allows_float32_winograd, step.layer.splits_input = False, index == 0

    def _limit_memory(self, stages: list[Stage]) -> list[Stage]:
        return stages if len(stages) == 1 or self.precision.records_grad else limit_cache_memory(stages)

    def _count_channels(self, conv: Any, axis: int) -> int:
        """For a stage's chunk length, which a coder with fallback blocks does not use."""
        return 0 if self.context.fallback_blocks else conv.weight.shape[axis]

    def _build_cached_block(self, block: Any, build: Callable[[Any], list[Step]], **flags: bool) -> list[Step]:
        """A fallback block gets the cache as its parent would pass it. There is none without a cache."""
        if self.state is None:
            return build(block)
        if self.layout.passes_cache_by_keyword:
            return self.build_block(block, build, feat_cache=self.state.entries, feat_idx=self.state.cursor, **flags)
        return self.build_block(block, build, self.state.entries, self.state.cursor)

    def _build_conv(self, layer: Any) -> Layer:
        cache = None if self.state is None else FrameCache(self.state)
        if cache is None or not self.context.is_fallback_block(layer):
            cache = None if cache and cache.is_private and self.layout.is_image else cache  # no frame follows
            return layers.Conv(layers.add_time_axis(self.get_weights(layer)), cache=cache, allows_float32_winograd=True)

        def call_layer(x: Tensor) -> Tensor:
            previous = cache.update_frames(x[:, :, -2:].clone())
            return layer(x, None if previous is None else previous.contiguous())

        return self.make_call(call_layer)

    def _build_head(self, coder: Any) -> Step:
        norm, conv = [get_child(coder, path) for path in self.layout.head]
        return Step(self._build_conv(conv), self.build_unit_length_norm(norm))

    def _build_resnet(self, block: Any) -> list[Step]:
        norm1, conv1, norm2, conv2, shortcut = [get_child(block, path) for path in self.layout.resnet]
        return make_residual_block(
            Step(self._build_conv(conv1), self.build_unit_length_norm(norm1)),
            Step(self._build_conv(conv2), self.build_unit_length_norm(norm2)),
            None if self._is_identity(shortcut) else self.build_pointwise(shortcut),
        )

    def _is_identity(self, layer: Any) -> bool:
        return isinstance(layer, nn.Identity) and not self.context.is_fallback_block(layer)

    def _build_attention(self, block: Any) -> list[Step]:
        if self.layout.calls_attention:
            return [Step(self.make_call(block))]
        to_qkv, output = [self.build_pointwise(layer, call_on_frames) for layer in (block.to_qkv, block.proj)]
        attention = layers.Attention([to_qkv], output, causal=False)
        return make_attention_block(self.build_unit_length_norm(block.norm, silu=False), attention)

    def _build_middle(self, coder: Any) -> list[Step]:
        return self._build_cached_block(get_child(coder, self.layout.middle), self._build_middle_layers)

    def _build_middle_layers(self, block: Any) -> list[Step]:
        steps = []
        for index, layer in enumerate(self.layout.list_middle_layers(block)):
            if index % 2 == 0:
                steps += self._build_cached_block(layer, self._build_resnet)
            elif layer is not None:
                steps += self.build_block(layer, self._build_attention)
        return steps

    def _build_resampler(self, layer: Any) -> list[Step]:
        weights, temporal = layers.add_time_axis(self.get_weights(layer.resample[1])), []
        if self.state is not None and layer.mode.endswith("3d"):
            build = resampling.DoubleFrames if layer.mode == "upsample3d" else resampling.HalveFrames
            temporal.append(Step(build(self.get_weights(layer.time_conv), FrameCache(self.state))))
        if layer.mode.startswith("up"):
            return [*temporal, resampling.make_upsampling_step(weights, self.precision, self.device)]
        return [Step(partial(layers.halve_frame_size, weights), row_factor=0.5, is_stencil=True), *temporal]

    def _build_main_path(self, block: Any) -> list[Step]:
        """Return the steps of an up or down block, without the shortcut of a residual group."""
        if (parts := self.layout.split_group(block)) is not None:
            resnets, resampler = parts
            steps = [step for resnet in resnets for step in self._build_cached_block(resnet, self._build_resnet)]
            return steps if resampler is None else steps + self._build_cached_block(resampler, self._build_resampler)
        if is_resampler(block):
            return self._build_resampler(block)
        is_attention = type(block).__name__.endswith("AttentionBlock")
        return self._build_attention(block) if is_attention else self._build_resnet(block)

    def _build_up_block(self, first_chunk: bool, block: Any) -> list[Step]:
        steps = self._build_main_path(block)
        if not self.layout.is_residual_group(block) or (layer := block.avg_shortcut) is None:
            return steps
        if isinstance(upsampler := steps[-1].layer, resampling.WideUpsampler):
            upsampler.time_factor = layer.factor_t
            return add_skip(steps, return_input)
        return add_skip(steps, resampling.UpsamplingShortcut(layer.out_channels, layer.factor_t, first_chunk))

    def _build_down_block(self, block: Any) -> list[Step]:
        steps = self._build_main_path(block)
        if not self.layout.is_residual_group(block):
            return steps
        layer = block.avg_shortcut
        shortcut = partial(resampling.run_downsampling_shortcut, layer.out_channels, layer.factor_t, layer.factor_s)
        return add_skip(steps, shortcut)
