"""Plan a conv, alone or with the norm before or after it."""

import functools
from typing import Any

import torch
from torch import Tensor

from avkernels.dispatch.backend import (
    BackendSelection,
    Gpu,
    get_dtype_unsupported_reason,
    get_forced_backend,
    select_backend,
)
from avkernels.dispatch.conv import cudnn, hopper, operands
from avkernels.dispatch.conv.im2col import plan_im2col
from avkernels.dispatch.conv.nested_plan import plan_nested
from avkernels.dispatch.norm import plan_norm
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels.hopper.memory import allocate, make_tensor_desc
from avkernels.kernels.problems.conv import ConvProblem
from avkernels.kernels.problems.norm import NormDesc, NormProblem
from avkernels.kernels.problems.tensor import TensorLayout
from avkernels.kernels.reference import conv3d as reference
from avkernels.kernels.scaling import unscale_activations
from avkernels.kernels.torch_compat import is_conv_tf32_allowed


def plan_conv(problem: ConvProblem, gpu: Gpu | None) -> Plan:
    """The launcher takes x, weight, bias, cache and residual, and with a norm also its scale and shift.

    For scaled activations, the scale and shift of the norm that produced them follow. An input norm's are followed by
    its coefficients or None, and then by an output norm's.
    """
    y = problem.make_output_layout()
    if problem.input_norm:
        return plan_nested(problem, y, gpu) or _plan_norm_then_conv(problem, problem.input_norm, gpu)
    plan, config = _plan_conv_kernel(problem, y, gpu)
    return _plan_conv_then_norm(problem, problem.output_norm, y, plan, config, gpu) if problem.output_norm else plan


def _plan_conv_kernel(problem: ConvProblem, y: TensorLayout, gpu: Gpu | None) -> tuple[Plan, hopper.ConvConfig | None]:
    forced, dtype_reason = get_forced_backend(), get_dtype_unsupported_reason(y.dtype)
    selection = select_backend(
        gpu,
        forced,
        hopper_unsupported_reason=_get_hopper_dtype_reason(problem, gpu) or hopper.get_unsupported_reason(problem, y),
        triton_unsupported_reason=dtype_reason or (None if forced else cudnn.get_reason_to_skip_triton(problem)),
    )
    if y.dtype == torch.float32 and not is_conv_tf32_allowed():  # the caller's choice, so no warning is due
        selection = selection._replace(is_slow_fallback=False)
    if gpu is not None and selection.backend == "hopper" and 0 not in y.shape:
        config = hopper.make_config(problem, y, gpu)
        reason = None if forced else cudnn.get_reason_to_skip_hopper(problem, y, config.cycles)
        microseconds = cudnn.estimate_microseconds(problem, y, config.cycles, uses_cudnn=reason is not None)
        if not forced and (plan := plan_im2col(problem, y, gpu, microseconds)):
            return plan, None
        if reason is None:
            return hopper.make_plan(selection, config, y), config
        selection = BackendSelection("torch", reason)
    launcher = functools.partial(_run_reference if selection.backend == "torch" else _run_triton, problem, y)
    return Plan(selection, lambda: launcher, algorithm="direct"), None


def _get_hopper_dtype_reason(problem: ConvProblem, gpu: Gpu | None) -> str | None:
    if problem.x.dtype != torch.float32:
        return get_dtype_unsupported_reason(problem.x.dtype)
    if is_conv_tf32_allowed() or gpu is None or gpu.capability != (9, 0):  # other GPUs get a reason of their own
        return None
    return "PyTorch's flags do not allow TF32 in float32 convolutions"


def _apply_activation(problem: ConvProblem, y: Tensor) -> Tensor:
    return y if problem.activation is None else getattr(torch.nn.functional, problem.activation)(y, inplace=True)


def _run_reference(problem: ConvProblem, layout: TensorLayout, x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    bias, cache, residual, *input_vectors = others
    if problem.input_radius:
        x = unscale_activations(x, problem.input_radius, *input_vectors)
        cache = None if cache is None else unscale_activations(cache, problem.input_radius, *input_vectors)
    y = reference.run_conv3d(x, weight, bias, cache, residual, problem.options)
    y = _apply_activation(problem, y)
    return y if y.stride() == layout.strides else x.new_empty_strided(layout.shape, layout.strides).copy_(y)


def _run_triton(problem: ConvProblem, layout: TensorLayout, x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    (bias, cache, residual), y = others, x.new_empty_strided(layout.shape, layout.strides)
    if y.numel():
        from avkernels.kernels.triton import conv3d as triton

        triton.run_conv3d(x, weight, bias, cache, residual, y, problem.options)
    return _apply_activation(problem, y)


def _plan_norm_then_conv(problem: ConvProblem, norm: NormDesc, gpu: Gpu | None) -> Plan:
    x, cache, output_format = problem.x, problem.cache, problem.output_format
    algorithm = "auto" if problem.algorithm == "nested" else problem.algorithm
    if norm.part == "none":
        plan = plan_conv(problem._replace(algorithm=algorithm, input_norm=None), gpu)
        return plan._replace(make_launcher=functools.partial(_make_launcher_without_input_norm, plan))
    x_plan = plan_norm(NormProblem(x, norm, output_format), gpu)
    cache_plan = plan_norm(NormProblem(cache, norm, output_format), gpu) if cache else None
    conv_problem = problem._replace(
        x=x.make_dense(output_format),
        cache=cache.make_dense(output_format) if cache else None,
        algorithm=algorithm,
        input_norm=None,
    )
    conv_plan = plan_conv(conv_problem, gpu)

    def make_launcher() -> Launcher:
        normalize_x, convolve = x_plan.load_launcher(), conv_plan.make_launcher()
        normalize_cache = cache_plan.load_launcher() if cache_plan else None

        def launch_conv(x: Tensor, weight: Tensor, bias: Any, cache: Any, residual: Any, *vectors: Any) -> Any:
            cache = normalize_cache(cache, *vectors[:2]) if normalize_cache else None
            return convolve(normalize_x(x, *vectors[:3]), weight, bias, cache, residual, *vectors[3:])

        return launch_conv

    kernels = x_plan.kernels + (cache_plan.kernels if cache_plan else ()) + conv_plan.kernels
    return conv_plan._replace(make_launcher=make_launcher, kernels=kernels)


def _make_launcher_without_input_norm(plan: Plan) -> Launcher:
    convolve = plan.make_launcher()
    return lambda *tensors: convolve(*tensors[:5], *tensors[8:])


def _plan_conv_then_norm(
    problem: ConvProblem, norm: NormDesc, y: TensorLayout, plan: Plan, config: hopper.ConvConfig | None, gpu: Gpu | None
) -> Plan:
    """The launcher returns the activated result, and the raw one or None."""
    keep_raw = problem.keep_raw
    if config and config.spec.rms:
        make_fused_launcher = functools.partial(_make_fused_rms_launcher, config, y, keep_raw, norm)
        return plan._replace(make_launcher=make_fused_launcher, config=f"{plan.config} + RMS norm")
    if config and config.spec.group_sums:
        norm_plan = plan_norm(NormProblem(y, norm, torch.channels_last_3d, config.partial_count), gpu)
        make_fused_launcher = functools.partial(_make_group_sums_launcher, config, y, keep_raw, norm_plan)
        plan = plan._replace(make_launcher=make_fused_launcher, config=f"{plan.config} + group sums")
    else:
        norm_plan = plan_norm(NormProblem(y, norm, problem.output_format), gpu)
        plan = plan._replace(make_launcher=functools.partial(_make_unfused_launcher, plan, keep_raw, norm_plan))
    return plan._replace(kernels=plan.kernels + norm_plan.kernels)


def _make_fused_rms_launcher(config: hopper.ConvConfig, y: TensorLayout, keep_raw: bool, norm: NormDesc) -> Launcher:
    launch_kernel, (shape, strides, dtype, _) = hopper.bind_kernel(config), y
    norm_dtype = norm.get_output_dtype(dtype)

    def launch_conv(x: Tensor, weight: Tensor, bias: Any, cache: Any, residual: Any, *vectors: Any) -> Any:
        activated, raw = allocate(shape, strides, norm_dtype), allocate(shape, strides, dtype) if keep_raw else None
        addresses = operands.get_addresses(raw, *vectors[:2], activated, *vectors[2:])
        launch_kernel(x, weight, bias, cache, residual, *addresses)
        return activated, raw

    return launch_conv


def _make_group_sums_launcher(config: hopper.ConvConfig, y: TensorLayout, keep_raw: bool, norm_plan: Plan) -> Launcher:
    launch_kernel, normalize, (shape, strides, dtype, _) = hopper.bind_kernel(config), norm_plan.load_launcher(), y
    partials_desc = make_tensor_desc((shape[0], shape[1] // 4, config.partial_count, 2), torch.float64)

    def launch_conv(x: Tensor, weight: Tensor, bias: Any, cache: Any, residual: Any, *vectors: Any) -> Any:
        raw, partials = allocate(shape, strides, dtype), allocate(*partials_desc)
        launch_kernel(
            x, weight, bias, cache, residual, *operands.get_addresses(raw, None, None, partials, *vectors[2:])
        )
        return normalize(raw, *vectors[:2], partials), raw if keep_raw else None

    return launch_conv


def _make_unfused_launcher(conv_plan: Plan, keep_raw: bool, norm_plan: Plan) -> Launcher:
    convolve, normalize = conv_plan.make_launcher(), norm_plan.load_launcher()

    def launch_conv(x: Tensor, weight: Tensor, bias: Any, cache: Any, residual: Any, *vectors: Any) -> Any:
        raw = convolve(x, weight, bias, cache, residual, *vectors[2:])
        return normalize(raw, *vectors[:2]), raw if keep_raw else None

    return launch_conv
