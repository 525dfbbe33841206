"""Run a host's Conformer layers on the fused ops, given the names of their parts."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.integrations.speech.attention import AttentionCache, AttentionLayout, Visibility
from avkernels.integrations.speech.conv_module import ConvModuleLayout
from avkernels.integrations.speech.feed_forward import FeedForwardLayout
from avkernels.integrations.speech.stages import Stages
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child
from avkernels.ops.packing import pack_frames, unpack_frames
from avkernels.ops.replay import LaunchRecording

_MIN_DEVICE_BOUND_ELEMENTS = 2**21  # from here on, a layer's check is hidden behind the previous layer's kernels


class IneligibleLayerError(Exception):
    """Fused code does not reproduce a layer, so the original code has to run."""


class LayerInputs(NamedTuple):
    """What a layer takes besides its frames.

    `conv_mask` is (B, T) and False on padding. `call_conv(module, x)` calls the convolution module as the original
    layer does. It is used in streams, and for a module that has a hook or an adapter.
    """

    visibility: Visibility
    embeddings: Tensor | None = None
    conv_mask: Tensor | None = None
    call_conv: Callable[[Any, Tensor], Tensor] | None = None
    cache: AttentionCache | None = None

    def list_constants(self) -> tuple[Tensor | None, ...]:
        return *self.visibility[3:7], self.embeddings, self.conv_mask


def _list_distinct(*tensors: Tensor | None) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors if tensor is not None}.values())


def add_conv_module(
    stages: Stages,
    layout: ConvModuleLayout,
    module: Any,
    x: Tensor,
    mask: Any = None,
    norm: Any = None,
    residual: bool = True,
) -> Tensor:
    """Return the module's output, after `norm` and by default plus `x`. May raise IneligibleLayerError."""
    y = layout.run_module(stages.context, module, x, mask, pre_norm=norm, residual=residual)
    if y is NotImplemented:
        raise IneligibleLayerError(f"the convolution module does not take {x.dtype} frames of shape {tuple(x.shape)}")
    return y


@dataclass(frozen=True)
class LayerLayout:
    """`norms` precede the first feed-forward module, the attention, the convolution module and the second feed-forward
    module, and end the layer. The third is None if the convolution module has its own."""

    norms: tuple[str, str, str | None, str, str]
    feed_forward_names: tuple[str, str]
    conv_name: str
    feed_forward: FeedForwardLayout
    attention: AttentionLayout
    conv: ConvModuleLayout
    get_residual_scale: Callable[[Any], float] = lambda layer: 0.5

    def list_children(self, feed_forward: LayerSpec, attention: Choices, conv: Any) -> dict[str, Choices]:
        """Return the `children` of the layer's spec."""
        children: dict[str, Choices] = {name: (specs.AFFINE_LAYER_NORM,) for name in self.norms if name}
        children |= dict.fromkeys(self.feed_forward_names, (feed_forward,))
        return children | {"self_attn": attention, self.conv_name: (replace(conv, is_block=True),)}

    def run_layer(self, stages: Stages, layer: Any, x: Tensor, inputs: LayerInputs) -> Tensor:
        norms, scale = [name and get_child(layer, name) for name in self.norms], self.get_residual_scale(layer)
        first, second = (get_child(layer, name) for name in self.feed_forward_names)
        x = stages.cast_stream(x)
        x = self.feed_forward.run_module(stages, first, x, x, scale, norms[0])
        attention, normalized = get_child(layer, "self_attn"), stages.run_norm(norms[1], x)
        x = self.attention.run_module(
            stages, attention, normalized, x, inputs.embeddings, inputs.visibility, inputs.cache
        )
        x = self._run_conv(stages, get_child(layer, self.conv_name), norms[2], x, inputs)
        x = self.feed_forward.run_module(stages, second, x, x, scale, norms[3])
        return stages.run_norm(norms[4], x, stages.stream_dtype)

    def run_stack(
        self, stages: Stages, layers: Sequence[Any], x: Tensor, inputs: LayerInputs, ends: Tensor | None
    ) -> Tensor:
        """Run the layers, and skip the padding from frame `ends[b]` on. May raise IneligibleLayerError."""
        if ends is None or inputs.conv_mask is None or len(x) == 1 or not layers:
            return self._run_layers(stages, layers, x, inputs)
        packed, packing = pack_frames(x, inputs.conv_mask, ends, *self._get_reach(layers[0]))
        visibility = inputs.visibility._replace(
            lengths=packing.extents if inputs.visibility.lengths is None else inputs.visibility.lengths,
            key_mask=None if inputs.visibility.key_mask is None else packing.mask,
            offsets=packing.offsets,
            padding_weights=None if inputs.visibility.padding_weights is None else packing.weights,
            frame_count=x.shape[1],
        )
        stages, inputs = (
            stages.limit_rows(packing.offsets[-1]),
            LayerInputs(visibility, inputs.embeddings, packing.mask),
        )
        return unpack_frames(self._run_layers(stages, layers, packed, inputs), packing, x.shape[1])

    def _get_reach(self, layer: Any) -> tuple[int, int]:
        """Return the `halo` and the `gap` of a Packing. Past a clipped distance, all queries get the same scores."""
        gap = max(self.conv.get_total_padding(get_child(layer, self.conv_name)))
        return max(gap, self.attention.get_center(get_child(layer, "self_attn")) or 0), gap

    def _run_layers(self, stages: Stages, layers: Sequence[Any], x: Tensor, inputs: LayerInputs) -> Tensor:
        """A layer that equals the previous one except for its weights replays that layer's launches."""
        recording: Any = None
        workspace: Any = None
        recorded_settings, is_compiling = None, torch.compiler.is_compiling()
        can_record = stages.can_record(x)
        is_device_bound = not is_compiling and x.numel() >= _MIN_DEVICE_BOUND_ELEMENTS
        constants = [] if is_compiling else _list_distinct(*inputs.list_constants(), stages.row_count)
        for layer in layers:
            item: Any = ([], []) if is_compiling else stages.context.inspect_item(layer, is_device_bound)
            if item is None:
                raise IneligibleLayerError("a layer is not eligible")
            tensors, run = [x, *constants, *item[0]], functools.partial(self.run_layer, stages, layer, x, inputs)
            can_replay, has_equal_weights = can_record and item[1] == recorded_settings, item[1] is recorded_settings
            workspace = (workspace or recording.allocate_workspace()) if can_replay else None
            if can_replay and (y := recording.replay_calls(tensors, workspace, has_equal_weights)) is not None:
                x = y
            elif stages.row_count is not None and self._get_reach(layer) != self._get_reach(layers[0]):
                raise IneligibleLayerError("the layers need different packings")
            elif can_record:
                recording, recorded_settings, workspace = LaunchRecording(tensors), item[1], None
                x, can_record = recording.record_calls(run), recording.is_complete
            else:
                x = run()
        return x

    def _run_conv(self, stages: Stages, conv: Any, norm: Any, x: Tensor, inputs: LayerInputs) -> Tensor:
        y = NotImplemented
        if inputs.cache is None and not stages.context.is_fallback_block(conv):
            y = self.conv.run_module(
                stages.context, conv, x, inputs.conv_mask, pre_norm=norm, residual=True, row_count=stages.row_count
            )
        if y is not NotImplemented:
            return y
        if inputs.call_conv is None:
            raise IneligibleLayerError(
                f"{self.conv_name} does not take frames of shape {tuple(x.shape)} and dtype {x.dtype}"
            )
        return torch.add(
            x, inputs.call_conv(conv, x if norm is None else stages.run_norm(norm, x, stages.stream_dtype))
        )
