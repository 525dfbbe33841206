"""Run an encoder or decoder, given as steps, in place of its original `forward`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from avkernels.integrations.registry import Context
from avkernels.integrations.shared_call import get_active_group
from avkernels.integrations.vae import layers
from avkernels.integrations.vae.gradients import record_steps
from avkernels.integrations.vae.precision import Precision, select_precision
from avkernels.integrations.vae.sharding import shard_steps
from avkernels.integrations.vae.steps import Layer, Step, run_steps
from avkernels.integrations.vae.weight_hooks import get_stored_tensor
from avkernels.kernels.norms import GroupNorm, RMSNorm
from avkernels.ops.layout import to_ncdhw, to_ndhwc

# How a module takes a clip: `adapter(call, x)` reshapes `x` for `call`, and its result back.
type Adapter = Callable[[Layer, Tensor], Tensor]


def call_on_clip(call: Layer, x: Tensor) -> Tensor:
    return call(x)


def call_on_frames(call: Layer, x: Tensor) -> Tensor:
    """For a module that takes (B * T, C, H, W)."""
    return call(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (x.shape[0], -1)).transpose(1, 2)


def call_on_voxels(call: Layer, x: Tensor) -> Tensor:
    """For a module that takes (B, T, H, W, C)."""
    return call(x.movedim(1, -1)).movedim(-1, 1)


def call_on_tokens(call: Layer, x: Tensor) -> Tensor:
    """For a module that takes (B, T * H * W, C)."""
    return call(x.flatten(2).mT).mT.unflatten(2, x.shape[2:])


class StepBuilder:
    """The base of a host's translation from modules to steps, for one call."""

    adapter: Adapter = staticmethod(call_on_clip)

    def __init__(self, context: Context, precision: Precision) -> None:
        self.context, self.precision, self.device = context, precision, context.tensors[0].device

    def get_weights(self, layer: Any) -> layers.Weights:
        """Offloaded and 8-bit weights stay as they are stored until their layer runs."""
        weight, bias = get_stored_tensor(layer, "weight"), get_stored_tensor(layer, "bias")
        if weight.dtype == self.precision.compute or weight.device != self.device or weight.element_size() == 1:
            return weight, bias
        return layers.convert_weights((weight, bias), self.device, self.precision.compute)

    def load_tensor(self, layer: Any, name: str) -> Any:
        """Return a small weight on the call's device, or None if the layer has none."""
        tensor = get_stored_tensor(layer, name)
        if not isinstance(tensor, Tensor):
            return None
        return tensor if tensor.device == self.device else tensor.to(self.device)

    def build_unit_length_norm(self, layer: Any, silu: bool = True) -> RMSNorm:
        """For a layer that computes `F.normalize(x) * sqrt(C) * gamma + bias`, where `bias` may be the number 0."""
        scale, shift = self.load_tensor(layer, "gamma"), self.load_tensor(layer, "bias")
        return RMSNorm(scale.flatten(), None if shift is None else shift.flatten(), eps=0.0, min_norm=1e-12, silu=silu)

    def build_group_norm(self, layer: Any, silu: bool = True) -> GroupNorm:
        scale, shift = self.load_tensor(layer, "weight"), self.load_tensor(layer, "bias")
        return GroupNorm(layer.num_groups, scale, shift, layer.eps, silu)

    def build_pointwise(self, layer: Any, adapter: Adapter | None = None) -> Layer:
        """For a linear layer or a 1x1x1 convolution."""
        if self.context.is_fallback_block(layer):
            return self.make_call(layer, adapter)
        return layers.Pointwise(self.get_weights(layer))

    def build_block(self, block: Any, build: Callable[[Any], list[Step]], *args: Any, **kwargs: Any) -> list[Step]:
        """Return `build(block)`, or for a fallback block a step that calls `block(x, *args, **kwargs)`."""
        if self.context.is_fallback_block(block):
            return [Step(self.make_call(lambda x: block(x, *args, **kwargs)))]
        return build(block)

    def build_blocks(self, blocks: Any, build: Callable[[Any], list[Step]], *args: Any) -> list[Step]:
        return [] if blocks is None else [step for block in blocks for step in self.build_block(block, build, *args)]

    def make_call(self, call: Layer, adapter: Adapter | None = None) -> Layer:
        """Return a layer that runs the host's code, on the dtype and the layout that the host would pass."""
        adapter = adapter or self.adapter

        def call_host(x: Tensor) -> Tensor:
            # Both are copies, since skips and frame caches alias these tensors and a hook may keep or change them.
            if adapter in (call_on_voxels, call_on_tokens):
                x = x.to(self.precision.result, copy=True)
            else:
                x = _copy_to_channels_first(x.to(self.precision.result))
            with self.precision.set_autocast(x, True):
                y = adapter(call, x)
            return _copy_to_channels_last(y.to(self.precision.compute))

        return layers.HostCall(call_host)

    def run_coder(self, x: Tensor, build_steps: Callable[[], list[Step]]) -> Tensor:
        """Return the output of a coder that takes a whole clip, channels-last and in the compute dtype."""
        with self.precision.set_autocast(x, False):
            x = x.to(self.precision.compute).contiguous(memory_format=layers.CHANNELS_LAST)
            if self.precision.records_grad:
                return record_steps(build_steps(), x, self.precision.is_checkpointed, self.context.tensors)
            (steps,), x = shard_steps([build_steps()], x, get_active_group(x))
            return run_steps(steps if self.context.rewrite_steps is None else self.context.rewrite_steps(steps), x, [])


def _copy_to_channels_first(x: Tensor) -> Tensor:
    if x.shape[1] % 8 or not x.is_contiguous(memory_format=layers.CHANNELS_LAST):
        return x.clone(memory_format=torch.contiguous_format)
    return to_ncdhw(x.movedim(1, -1), x.shape[1])


def _copy_to_channels_last(x: Tensor) -> Tensor:
    if x.shape[1] % 8 or not x.is_contiguous():
        return x.clone(memory_format=layers.CHANNELS_LAST)
    return to_ndhwc(x).movedim(-1, 1)


def make_clip_forward(builder_type: type[StepBuilder], build_steps: Callable[..., list[Step]]) -> Callable[..., Any]:
    """Return the fused `forward` of a coder that takes a whole clip and no other argument."""

    def run_forward(context: Context, coder: Any, hidden_states: Tensor) -> Any:
        precision = select_precision(context, coder, hidden_states)
        if precision is None:
            return NotImplemented
        builder = builder_type(context, precision)
        return assemble_clip([builder.run_coder(hidden_states, lambda: build_steps(builder, coder))], precision.result)

    return run_forward


def make_image_forward(builder_type: type[StepBuilder], build_steps: Callable[..., list[Step]]) -> Callable[..., Any]:
    """The same for a coder that takes (B, C, H, W), which runs as a clip of one frame."""
    run_clip = make_clip_forward(builder_type, build_steps)

    def run_forward(context: Context, coder: Any, sample: Tensor) -> Any:
        y = run_clip(context, coder, sample[:, :, None]) if sample.dim() == 4 else NotImplemented
        return y if y is NotImplemented else y[:, :, 0]

    return run_forward


def assemble_clip(chunks: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Return consecutive frames as one contiguous clip, the layout that the original code returns."""
    batch, channels, _, height, width = chunks[0].shape
    lengths = [chunk.shape[2] for chunk in chunks]
    clip = chunks[0].new_empty((batch, channels, sum(lengths), height, width), dtype=dtype)
    for index, chunk in enumerate(chunks):
        clip.narrow(2, sum(lengths[:index]), lengths[index]).copy_(chunk)
    return clip
