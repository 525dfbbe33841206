"""The upsampling conv of wide layers, with Wan 2.2's shortcut. It serves `accelerate` and is not public."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.backend import BackendSelection, Gpu
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.dispatch.vae_layers import select_triton_backend
from avkernels.kernels.reference import upsampling as reference
from avkernels.kernels.upsampling import UpsamplingWeights
from avkernels.ops.operator import Operator
from avkernels.ops.validation import FLOAT_DTYPES, check_choice, check_tensor


class UpsamplingArguments(NamedTuple):
    x: Tensor
    matrix: Tensor
    input_scales: Tensor | None
    output_scales: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    shortcut: Tensor | None
    time_factor: int


def upsampling_conv(
    x: Tensor,
    weights: UpsamplingWeights,
    bias: Tensor | None = None,
    shortcut: Tensor | None = None,
    time_factor: int = 1,
) -> Tensor:
    """A zero-padded 3x3 conv of each frame of (B, T, H, W, C) after nearest upsampling by 2. float32 has TF32's error.

    The last T frames of `spread_channels(shortcut, Cout, time_factor)` are added to the result.
    """
    return _operator((x, *weights, bias, shortcut), (time_factor,))


def _validate_arguments(arguments: UpsamplingArguments) -> UpsamplingArguments:
    x, matrix, input_scales, output_scales, weight, bias, shortcut, time_factor = arguments
    check_tensor("x", x, ("B", "T", "H", "W", "Cin"), FLOAT_DTYPES)
    (batch, frames, height, width, channels), is_scaled = x.shape, x.dtype == torch.float32
    check_tensor(
        "matrix", matrix, (matrix.shape[0] // 9 * 9, channels), (torch.float16 if is_scaled else x.dtype,), x.device
    )
    check_choice("time_factor", time_factor, (1, 2))
    out_channels = matrix.shape[0] // 9
    for name, tensor, sizes in (
        ("input_scales", input_scales, (channels,)),
        ("output_scales", output_scales, (out_channels,)),
        ("weight", weight, (out_channels, channels, 9)),
    ):
        if is_scaled or tensor is not None:
            check_tensor(name, tensor, sizes, (torch.float32,), x.device)
    if bias is not None:
        check_tensor("bias", bias, (out_channels,), (x.dtype,), x.device)
    if shortcut is not None:
        shape = batch, (frames + time_factor - 1) // time_factor, height, width, "C"
        check_tensor("shortcut", shortcut, shape, (x.dtype,), x.device)
    return arguments


def _make_plan(arguments: UpsamplingArguments, gpu: Gpu | None) -> Plan:
    channels, time_factor, shortcut = arguments.matrix.shape[0] // 9, arguments.time_factor, arguments.shortcut
    if arguments.x.numel() == 0 or channels == 0:
        selection = BackendSelection("torch", "a tensor is empty")
    elif shortcut is not None and shortcut.shape[4] not in (channels, 2 * channels):
        selection = BackendSelection("torch", f"the kernel needs a shortcut of {channels} or {2 * channels} channels")
    else:
        selection = select_triton_backend(arguments.x.dtype, gpu)

    def make_launcher() -> Launcher:
        if selection.backend == "torch":
            return lambda *tensors: reference.run_upsampling_conv(*tensors, time_factor)  # type: ignore[call-arg]
        from avkernels.kernels.triton.upsampling import run_upsampling_conv

        def launch_kernels(*tensors: Any) -> Tensor:
            return run_upsampling_conv(*UpsamplingArguments._make([*map(_make_contiguous, tensors), time_factor]))

        return launch_kernels

    return Plan(selection, make_launcher)


def _make_contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _make_fake_output(arguments: UpsamplingArguments) -> Tensor:
    batch, frames, height, width, _ = arguments.x.shape
    return arguments.x.new_empty((batch, frames, 2 * height, 2 * width, arguments.matrix.shape[0] // 9))


_operator = Operator(
    "upsampling_conv",
    UpsamplingArguments,
    validate=_validate_arguments,
    plan=_make_plan,
    fake=_make_fake_output,
    reference=lambda arguments: reference.run_upsampling_conv(*arguments),
)
