"""An encoder or decoder as a list of steps, and the loop that runs them with each norm fused into an adjacent conv."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from avkernels.integrations.vae.layers import Conv, HostCall, Pointwise
from avkernels.integrations.vae.precision import can_use_tf32, has_hopper_kernels
from avkernels.kernels.norms import GroupNorm, Norm
from avkernels.ops.norm import norm_silu
from avkernels.ops.scaled import scaled_norm_silu

Layer = Callable[[Tensor], Tensor]
# Starts to exchange rows with other ranks. The returned function waits for them, and returns the updated tensor.
Exchange = Callable[[Tensor], Callable[[], Tensor]]


class _NormUse(enum.Enum):
    """What a nested Winograd conv does with its step's norm."""

    APPLIES = enum.auto()
    TAKES_RANGE = enum.auto()  # of an input that is already activated


class Step(NamedTuple):
    """`layer(norm(x)) + skip(saved.pop())`, after pushing `x` onto `saved` `save_count` times. All channels-last.

    For a layer that is no `Conv`, `row_factor` is its output's height over its input's, and `is_stencil` states that
    it reads adjacent rows. `activation` follows `norm`, or replaces it, where a `Norm` cannot express the host's.
    `exchange` applies to the input of `layer`.
    """

    layer: Callable[..., Tensor]
    norm: Norm | None = None
    save_count: int = 0
    skip: Layer | None = None
    row_factor: float = 1
    is_stencil: bool = False
    activation: Layer | None = None
    exchange: Exchange | None = None
    layer_adds_skip: bool = False  # as a `Conv` does, given the skip's result as its second argument

    def get_row_factor(self) -> Fraction:
        return Fraction(2 if isinstance(self.layer, Conv) and self.layer.upsample else self.row_factor)


def return_input(x: Tensor) -> Tensor:
    return x


def make_residual_block(first: Step, second: Step, shortcut: Layer | None) -> list[Step]:
    """A conv adds only a residual of its own size, so after a host's layer the sum is a step that broadcasts."""
    if isinstance(first.layer, HostCall) or isinstance(shortcut, HostCall):
        return add_skip([first, second, Step(return_input)], shortcut or return_input)
    if isinstance(shortcut, Pointwise) and isinstance(second.layer, Conv):
        second, shortcut = _move_bias(second, second.layer, shortcut)
    return [first._replace(save_count=1), second._replace(skip=shortcut or return_input)]


def _move_bias(step: Step, conv: Conv, shortcut: Pointwise) -> tuple[Step, Pointwise]:
    """Give a float32 shortcut's bias to the conv that adds it, since cuDNN takes a pass of its own for a bias."""
    (weight, bias), moved = conv.weights, shortcut.weights[1]
    if bias is None or moved is None or bias.device != moved.device or not bias.dtype == moved.dtype == torch.float32:
        return step, shortcut
    return step._replace(layer=replace(conv, weights=(weight, bias + moved))), Pointwise((shortcut.weights[0], None))


def make_attention_block(norm: Norm, attention: Layer) -> list[Step]:
    return [Step(attention, norm, save_count=1, skip=return_input)]


def add_skip(steps: list[Step], skip: Layer) -> list[Step]:
    """The steps, with `skip` of their input added to their output."""
    first, *rest = steps if steps[-1].skip is None else [*steps, Step(return_input)]
    *head, last = [first._replace(save_count=first.save_count + 1), *rest]
    return [*head, last._replace(skip=skip)]


def run_steps(steps: Sequence[Step], x: Tensor, saved: list[Tensor]) -> Tensor:
    """Inputs that the steps push and do not pop are left in `saved`."""
    y = list(iterate_steps(steps, x, saved))[-1]
    assert y is not None
    return y


def iterate_steps(steps: Sequence[Step], x: Tensor, saved: list[Tensor]) -> Iterator[Tensor | None]:
    """Yield None while each exchange is in flight, so that the caller can launch other work, and last the result."""
    raw: Tensor | None = x
    activated: Tensor | None = None
    coefficients: Tensor | None = None  # of the step's GroupNorm, from the producer of `raw`
    next_use: _NormUse | None = None
    uses_tf32, follows_conv = can_use_tf32(x.dtype, x.device), False
    for step, next_step in zip(steps, [*steps[1:], None], strict=True):
        if raw is not None:
            saved += [raw] * step.save_count
            x = raw
        use, follows_conv = next_use if follows_conv else _select_norm_use(step, x), isinstance(step.layer, Conv)
        if step.norm is not None and use is not _NormUse.APPLIES:
            apply_norm = scaled_norm_silu if uses_tf32 and _get_scaled_norm(step, x) else norm_silu
            x = apply_norm(x, step.norm) if activated is None else activated
        raw = activated = None  # so that they can be freed before the layer allocates
        if step.activation is not None:
            x = step.activation(x)
        if step.exchange is not None:
            finish_exchange = step.exchange(x)
            yield None
            x = finish_exchange()
            del finish_exchange
        is_normalized = step.norm is not None or step.activation is not None
        residual = None if step.skip is None else step.skip(saved.pop())
        is_scaled = uses_tf32 and x.dtype == torch.float16
        next_norm = _get_scaled_norm(next_step, x, step.layer) if uses_tf32 else None
        if step.layer_adds_skip:
            raw = step.layer(x, residual)
            continue
        if not isinstance(step.layer, Conv):
            raw = step.layer(x) if residual is None else step.layer(x) + residual
            continue
        output_norm, keep_raw = (None, False) if next_step is None else (next_step.norm, next_step.save_count > 0)
        next_use = None if next_step is None else _select_norm_use(next_step, x, step.layer.upsample)
        next_applies_norm, has_group_norm = next_use is _NormUse.APPLIES, isinstance(output_norm, GroupNorm)
        if use is not None or (has_group_norm and next_applies_norm):
            runs_output_norm = has_group_norm or (use is _NormUse.TAKES_RANGE and not next_applies_norm)
            raw, activated = step.layer.run_between_norms(
                x,
                residual,
                None if use is None else step.norm,
                is_normalized,
                coefficients=coefficients,
                is_activated=use is _NormUse.TAKES_RANGE,
                output_norm=output_norm if runs_output_norm else None,
                output_part="coefficients" if next_applies_norm else "all",
                keep_raw=keep_raw,
            )
            activated, coefficients = (None, activated) if next_applies_norm else (activated, None)
        elif is_scaled or next_norm is not None:
            input_norm = step.norm if is_scaled else None
            activated, raw = step.layer.run_scaled(x, residual, input_norm, next_norm, keep_raw)
        elif output_norm is None or next_applies_norm:
            raw = step.layer(x, residual, is_normalized)
        else:
            activated, raw = step.layer.run_with_output_norm(x, residual, output_norm, keep_raw, is_normalized)
    yield raw


def _get_scaled_norm(step: Step | None, x: Tensor, producer: Layer | None = None) -> Norm | None:
    """Return the step's norm if its conv takes scaled activations of `x`, or of what `producer` makes of `x`."""
    if step is None or not isinstance(step.layer, Conv) or step.activation is not None:
        return None
    voxels = x.shape[2] * x.shape[3] * x.shape[4] * (8 if isinstance(producer, Conv) and producer.upsample else 1)
    return step.norm if step.layer.takes_scaled_input(step.norm, voxels) else None


def _select_norm_use(step: Step, x: Tensor, upsample: str | None = None) -> _NormUse | None:
    """For an input of the size that `x` has after `upsample`."""
    (batch, _, frames, height, width), layer = x.shape, step.layer
    if not isinstance(layer, Conv) or step.activation is not None:
        return None
    if not layer.should_fuse_input_norm(step.norm, frames, batch * height * width * (4 if upsample else 1)):
        return None
    if isinstance(step.norm, GroupNorm):
        return _NormUse.APPLIES if has_hopper_kernels(x.device) else None  # no other backend splits that norm
    return _NormUse.TAKES_RANGE if layer.is_faster_on_activations() else _NormUse.APPLIES
