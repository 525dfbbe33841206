"""The Conformer convolution module."""

import numbers
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.conformer import plan_conformer
from avkernels.dispatch.explain import register_explainable
from avkernels.kernels.problems.conformer_call import ACTIVATIONS, MID_NORMS, PRE_NORMS, ConformerCall
from avkernels.kernels.reference import conformer as reference
from avkernels.kernels.torch_compat import is_exporting, is_jit_tracing
from avkernels.ops.conformer_stages import RECOMPUTING_BACKWARD, StageOptions, has_fused_backward, run_stages
from avkernels.ops.operator import Operator
from avkernels.ops.validation import (
    FLOAT_DTYPES,
    ArgumentError,
    ArgumentTypeError,
    apply_autocast,
    check_choice,
    check_tensor,
    get_autocast_dtype,
)


class ConformerOptions(NamedTuple):
    """The options that a model's architecture determines.

    `padding` is "same", "causal" or frames (left, right) that add up to K - 1. `mid_eps` belongs to the norm after
    the depthwise convolution, BatchNorm's statistics included.
    """

    pre_norm: Literal["layer", "rms", "none"] = "layer"
    padding: Literal["same", "causal"] | tuple[int, int] = "same"
    mid_norm: Literal["affine", "layer", "rms", "none"] = "affine"
    mid_eps: float = 1e-5
    activation: Literal["silu", "gelu", "swoosh_r"] = "silu"
    residual: bool = True


_DEFAULT_OPTIONS = ConformerOptions()


@register_explainable
def conformer_conv_module(
    x: Tensor,
    ln_w: Tensor | None,
    ln_b: Tensor | None,
    w1: Tensor,
    b1: Tensor | None,
    dw: Tensor,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    eps: float = 1e-5,
    *,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    cache: Tensor | None = None,
    dw_bias: Tensor | None = None,
    bn_stats: tuple[Tensor, Tensor] | None = None,
    options: ConformerOptions = _DEFAULT_OPTIONS,
    row_count: Tensor | None = None,
    bn_momentum: float | None = None,
    dropout_p: float = 0.0,
) -> Any:
    """x + linear(act(norm(depthwise(glu(linear(norm(x))))))), as a contiguous (B, T, C) tensor.

    Args:
        x: (B, T, C), with any strides.
        ln_w, ln_b, eps: the first norm's (C,) affine and its epsilon.
        w1, b1: the projection to the GLU's values and then its gates: (2D, C) or (2D, C, 1), and (2D,).
        dw, dw_bias: the depthwise taps, (D, K) or (D, 1, K), and their (D,) bias.
        bn_w, bn_b: the middle norm's (D,) affine.
        bn_stats: BatchNorm's (running_mean, running_var). Without them `bn_w` and `bn_b` are taken as already folded.
        w2, b2: the output projection: (C, D) or (C, D, 1), and (C,).
        lengths, mask: (B,) integers, or (B, T) booleans that are True on valid frames. Other frames are zeroed after
            the GLU, so nothing that they hold reaches a valid frame.
        cache: for streaming with causal padding, the (B, K - 1, D) GLU frames before `x`; zeros start a stream.
            With a cache the result is (output, next cache).
        options: the norms, padding, activation and residual.
        row_count: for utterances that are packed into one sequence (B = 1), a 0-dimensional int32 tensor from 1 to T.
            The sequence ends there. Later frames cost no time on Hopper, and their output is unspecified.
        bn_momentum: if given, the middle norm is a BatchNorm in training mode. It uses the statistics of all B x T
            frames, and moves any `bn_stats` towards them by this fraction, in place.
        dropout_p: the probability of a dropout before the residual.

    The matrices have the dtype of `x`. Each vector may be None and may have any floating-point dtype.
    """
    if not isinstance(options, ConformerOptions):
        raise ArgumentTypeError(f"options must be a ConformerOptions; got {type(options).__name__}")
    if bn_stats is not None and not (isinstance(bn_stats, tuple | list) and len(bn_stats) == 2):
        raise ArgumentTypeError(f"bn_stats must be a pair (running_mean, running_var); got {type(bn_stats).__name__}")
    bn_mean, bn_var = bn_stats or (None, None)
    tensors = x, ln_w, ln_b, w1, b1, dw, dw_bias, bn_w, bn_b, bn_mean, bn_var, w2, b2, lengths, mask, cache, row_count
    if bn_momentum is None and type(dropout_p) is float and dropout_p == 0:
        return run_conformer(tensors, eps, options)
    return run_conformer(tensors, eps, options, StageOptions(bn_momentum, dropout_p))


def run_conformer(
    tensors: tuple[Any, ...], eps: float, options: ConformerOptions, stage_options: StageOptions | None = None
) -> Any:
    """`conformer_conv_module` on the tensors of a ConformerCall."""
    x, ln_w, ln_b, *_, cache, _ = tensors
    operator = _offline_operator if cache is None else _streaming_operator
    if stage_options is None and (launcher := operator.get_launcher(tensors, (eps, options))):
        return launcher(*tensors)
    call = _validate_call(_parse_arguments(*tensors, eps, options))
    if stage_options is not None and (stage_options := _parse_stage_options(call, stage_options)).requires_stages():
        return run_stages(call, stage_options)
    if _should_save_stages(call):
        return run_stages(call, StageOptions())
    call = call._replace(dw=call.dw.to(call.w1.dtype))
    if x.dtype == call.w1.dtype:
        return operator.dispatch_call(call)
    # Under autocast, PyTorch normalises the uncast input and adds the residual in the promoted dtype.
    promoted = x.to(torch.promote_types(x.dtype, torch.float32))
    normalized = reference.apply_norm(promoted, call.pre_norm, ln_w, ln_b, call.eps).to(call.w1.dtype)
    result = operator.dispatch_call(call._replace(x=normalized, ln_w=None, ln_b=None, pre_norm="none", residual=False))
    if not call.residual:
        return result
    return (result + x).contiguous() if cache is None else ((result[0] + x).contiguous(), result[1])


def _should_save_stages(call: ConformerCall) -> bool:
    """An exported or traced graph keeps the single-pass op, since it may never be differentiated."""
    if call.cache is not None or not torch.is_grad_enabled() or is_exporting():
        return False
    if not torch.compiler.is_compiling() and is_jit_tracing():
        return False
    if not any(tensor is not None and tensor.requires_grad for tensor in call.tensors):
        return False
    return call.x.is_cuda or has_fused_backward(call.x, call.w1.dtype, call.dw.shape[-1])


def _parse_stage_options(call: ConformerCall, options: StageOptions) -> StageOptions:
    momentum = None if options.bn_momentum is None else _parse_fraction("bn_momentum", options.bn_momentum)
    options = options._replace(bn_momentum=momentum, dropout_p=_parse_fraction("dropout_p", options.dropout_p))
    if options.requires_stages() and (call.cache is not None or call.row_count is not None):
        raise ArgumentError("bn_momentum and dropout_p require that cache and row_count are None")
    if momentum is not None and call.mid_norm != "affine":
        raise ArgumentError(f"bn_momentum requires mid_norm 'affine'; got {call.mid_norm!r}")
    if momentum is not None and call.x.shape[0] * call.x.shape[1] == 1:
        raise ArgumentError(f"bn_momentum requires more than one frame; got x of shape {tuple(call.x.shape)}")
    return options


def _parse_fraction(name: str, value: Any) -> float:
    if _parse_non_negative(name, value) > 1:
        raise ArgumentError(f"{name} must be at most 1; got {value}")
    return float(value)


def _parse_arguments(*values: Any) -> ConformerCall:
    *tensors, eps, options = values
    epsilons = _parse_non_negative("eps", eps), _parse_non_negative("mid_eps", options.mid_eps)
    stages = options.pre_norm, options.mid_norm, options.activation, bool(options.residual)
    dw = tensors[ConformerCall._fields.index("dw")]
    if not isinstance(dw, Tensor) or dw.dim() not in (2, 3):
        check_tensor("dw", dw, ("D", "K"), FLOAT_DTYPES)
    return ConformerCall._make((*tensors, *epsilons, get_left_padding(options.padding, dw.shape[-1]), *stages))


def _validate_arguments(call: ConformerCall) -> ConformerCall:
    call = _validate_call(call)
    return call._replace(x=call.x.to(call.w1.dtype), dw=call.dw.to(call.w1.dtype))


def _validate_call(call: ConformerCall) -> ConformerCall:
    """Autocast applies to every tensor but `x` and `dw`, which the staged op reads uncast."""
    x = call.x
    check_tensor("x", x, ("B", "T", "C"), FLOAT_DTYPES)
    w1, w2, cache = apply_autocast(x.device.type, call.w1, call.w2, call.cache)
    call = call._replace(w1=w1, w2=w2, cache=cache)
    _check_matrices(x, w1, call.dw, w2)
    _check_stages(call)
    _check_vectors(call)
    _check_frames(call)
    return call


def _get_unit_axis(weight: Any) -> tuple[int, ...]:
    """Return the extra axis of a weight that comes from an nn.Conv1d."""
    return (1,) if isinstance(weight, Tensor) and weight.dim() == 3 else ()


def _check_matrices(x: Tensor, w1: Tensor, dw: Tensor, w2: Tensor) -> None:
    dtypes, device, width = (get_autocast_dtype(x),), x.device, x.shape[2]
    check_tensor(
        "dw", dw, ("D", *_get_unit_axis(dw), "K"), (dw.dtype,) if get_autocast_dtype(dw) in dtypes else dtypes, device
    )
    inner = dw.shape[0]
    check_tensor("w1", w1, (2 * inner, width, *_get_unit_axis(w1)), dtypes, device)
    check_tensor("w2", w2, (width, inner, *_get_unit_axis(w2)), dtypes, device)
    if width == 0 or dw.numel() == 0:
        raise ArgumentError(
            f"C, D and K must be at least 1; got x and dw of shapes {tuple(x.shape)} and {tuple(dw.shape)}"
        )


def _check_stages(call: ConformerCall) -> None:
    check_choice("pre_norm", call.pre_norm, PRE_NORMS)
    check_choice("mid_norm", call.mid_norm, MID_NORMS)
    check_choice("activation", call.activation, ACTIVATIONS)
    if call.pre_norm == "none" and not (call.ln_w is None and call.ln_b is None):
        raise ArgumentError("ln_w and ln_b must be None when pre_norm is 'none'")
    if call.mid_norm == "none" and not (call.bn_w is None and call.bn_b is None):
        raise ArgumentError("bn_w and bn_b must be None when mid_norm is 'none'")
    if (call.bn_mean is None) != (call.bn_var is None):
        raise ArgumentError("bn_stats must hold both running_mean and running_var")
    if call.bn_mean is not None and call.mid_norm != "affine":
        raise ArgumentError(f"bn_stats needs mid_norm 'affine'; got {call.mid_norm!r}")


def _check_vectors(call: ConformerCall) -> None:
    width, inner, device = call.x.shape[2], call.dw.shape[0], call.x.device
    for name, vector, size in (
        ("ln_w", call.ln_w, width),
        ("ln_b", call.ln_b, width),
        ("b1", call.b1, 2 * inner),
        ("dw_bias", call.dw_bias, inner),
        ("bn_w", call.bn_w, inner),
        ("bn_b", call.bn_b, inner),
        ("bn_stats[0]", call.bn_mean, inner),
        ("bn_stats[1]", call.bn_var, inner),
        ("b2", call.b2, width),
    ):
        if vector is not None:
            check_tensor(name, vector, (size,), FLOAT_DTYPES, device)


def _check_frames(call: ConformerCall) -> None:
    (batch, frames, _), device = call.x.shape, call.x.device
    if call.lengths is not None:
        check_tensor("lengths", call.lengths, (batch,), (torch.int64, torch.int32), device)
        if call.mask is not None:
            raise ArgumentError("lengths and mask are mutually exclusive; got both")
    if call.mask is not None:
        check_tensor("mask", call.mask, (batch, frames), (torch.bool,), device)
    if call.row_count is not None:
        check_tensor("row_count", call.row_count, (), (torch.int32,), device)
        if batch != 1 or call.cache is not None or call.lengths is not None:
            raise ArgumentError(f"row_count requires B = 1 and neither lengths nor cache; got B = {batch}")
    if call.cache is not None:
        history = call.dw.shape[-1] - 1
        if call.left != history:
            raise ArgumentError(
                f"cache requires options.padding='causal' (left={history}, right=0); "
                f"got left={call.left}, right={history - call.left}"
            )
        check_tensor("cache", call.cache, (batch, history, call.dw.shape[0]), (call.w1.dtype,), device)


def _parse_non_negative(name: str, value: Any) -> float:
    if not isinstance(value, float | numbers.Real):
        raise ArgumentTypeError(f"{name} must be a number; got {type(value).__name__}")
    if not float(value) >= 0:
        raise ArgumentError(f"{name} must not be negative; got {value}")
    return float(value)


def get_left_padding(padding: Any, taps: int) -> int:
    if padding == "causal":
        return taps - 1
    if padding == "same":
        if taps % 2 == 0:
            raise ArgumentError(f"dw has an even number of taps ({taps}), so padding must be 'causal' or (left, right)")
        return taps // 2
    is_pair = isinstance(padding, tuple | list) and len(padding) == 2
    if not (is_pair and all(isinstance(side, int) and side >= 0 for side in padding) and sum(padding) == taps - 1):
        raise ArgumentError(
            f"padding must be 'same', 'causal' or (left, right) adding up to {taps - 1}; got {padding!r}"
        )
    return padding[0]


def _make_fake_outputs(call: ConformerCall) -> Tensor | tuple[Tensor, Tensor]:
    y = call.x.new_empty(call.x.shape)
    return y if call.cache is None else (y, call.x.new_empty(call.cache.shape))


_offline_operator, _streaming_operator = (
    Operator(
        name,
        ConformerCall,
        parse=_parse_arguments,
        validate=_validate_arguments,
        plan=plan_conformer,
        fake=_make_fake_outputs,
        reference=reference.conformer_conv_module,
        backward=RECOMPUTING_BACKWARD if output_count == 1 else None,
        output_count=output_count,
    )
    for name, output_count in (("conformer_conv_module", 1), ("conformer_conv_module_streaming", 2))
)
