"""Memory-bound layers of VAEs, on (B, T, H, W, C) tensors. They serve `accelerate` and are not public."""

from typing import NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.backend import Gpu
from avkernels.dispatch.plan import Plan
from avkernels.dispatch.vae_passes import plan_frames, plan_pass, plan_patches
from avkernels.kernels.problems.tensor import get_layout
from avkernels.kernels.reference import vae_passes as reference
from avkernels.ops.operator import Operator
from avkernels.ops.validation import FLOAT_DTYPES, check_tensor


class UnpackArguments(NamedTuple):
    x: Tensor
    shortcut: Tensor | None
    time: int
    space: int
    dropped_frames: int


class PackArguments(NamedTuple):
    x: Tensor
    shortcut: Tensor | None
    time: int
    space: int
    repeated_frames: int


class ModulateArguments(NamedTuple):
    x: Tensor
    scale: Tensor
    shift: Tensor
    coefficients: Tensor | None


class FramesArguments(NamedTuple):
    x: Tensor
    patch_size: int
    clamps: bool
    dtype: torch.dtype


class PatchesArguments(NamedTuple):
    x: Tensor
    patch_size: int
    dtype: torch.dtype


def unpack_voxels(x: Tensor, shortcut: Tensor | None, time: int, space: int, dropped_frames: int = 0) -> Tensor:
    """Turn each run of `time * space * space` channels into one channel of a block of that many voxels.

    `shortcut` is added to `x` first, with its channels tiled. The result lacks its first `dropped_frames` frames.
    """
    return _unpack((x, shortcut), (time, space, dropped_frames))


def pack_voxels(x: Tensor, shortcut: Tensor | None, time: int, space: int, repeated_frames: int = 0) -> Tensor:
    """The inverse of `unpack_voxels`, plus `shortcut`, packed likewise and averaged over runs of its channels.

    Both clips are first extended at the start by `repeated_frames` copies of their first frame.
    """
    return _pack((x, shortcut), (time, space, repeated_frames))


def modulate_silu(x: Tensor, scale: Tensor, shift: Tensor, coefficients: Tensor | None = None) -> Tensor:
    """`silu(x * scale + shift)`, with `scale` and `shift` upsampled to the height and width of `x` by repetition.

    A GroupNorm's (B, 3, C) `coefficients` are applied to `x` first.
    """
    return _modulate((x, scale, shift, coefficients))


def make_frames(x: Tensor, patch_size: int, clamps: bool, dtype: torch.dtype) -> Tensor:
    """Turn a decoder's (B, C * patch_size**2, T, H, W) output into contiguous frames, optionally within [-1, 1].

    With torch.uint8, that range becomes [0, 255] and the channels are innermost in memory.
    """
    return _frames((x,), (patch_size, clamps or dtype == torch.uint8, dtype))


def make_patches(x: Tensor, patch_size: int, dtype: torch.dtype) -> Tensor:
    """The inverse of `make_frames`, with the channels of the result last: (B, T, H, W, C * patch_size**2)."""
    return _patches((x,), (patch_size, dtype))


def _check_multiple(name: str, value: int, divisor: int) -> None:
    if divisor < 1 or value % divisor:
        raise ValueError(f"{name} must be a multiple of {divisor}; got {value}")


def _validate_unpack(arguments: UnpackArguments) -> UnpackArguments:
    x, shortcut, time, space, dropped_frames = arguments
    check_tensor("x", x, ("B", "T", "H", "W", "C"), FLOAT_DTYPES)
    _check_multiple("the channel count of x", x.shape[4], time * space * space)
    if shortcut is not None:
        check_tensor("shortcut", shortcut, (*x.shape[:4], "C"), (x.dtype,), x.device)
        _check_multiple("the channel count of x", x.shape[4], shortcut.shape[4])
    if not 0 <= dropped_frames <= time * x.shape[1]:
        raise ValueError(f"dropped_frames must be from 0 to {time * x.shape[1]}; got {dropped_frames}")
    return arguments


def _validate_pack(arguments: PackArguments) -> PackArguments:
    x, shortcut, time, space, repeated_frames = arguments
    check_tensor("x", x, ("B", "T", "H", "W", "C"), FLOAT_DTYPES)
    if shortcut is not None:
        check_tensor("shortcut", shortcut, (*x.shape[:4], "C"), (x.dtype,), x.device)
        _check_multiple("the channel count of shortcut", shortcut.shape[4], x.shape[4])
    if not 0 <= repeated_frames < time:
        raise ValueError(f"repeated_frames must be from 0 to {time - 1}; got {repeated_frames}")
    _check_multiple("the frame count of x plus repeated_frames", x.shape[1] + repeated_frames, time)
    _check_multiple("the height of x", x.shape[2], space)
    _check_multiple("the width of x", x.shape[3], space)
    return arguments


def _validate_modulate(arguments: ModulateArguments) -> ModulateArguments:
    x, scale, shift, coefficients = arguments
    check_tensor("x", x, ("B", "T", "H", "W", "C"), FLOAT_DTYPES)
    check_tensor("scale", scale, (*x.shape[:2], "H", "W", x.shape[4]), (x.dtype,), x.device)
    check_tensor("shift", shift, tuple(scale.shape), (x.dtype,), x.device)
    _check_multiple("the height of x", x.shape[2], scale.shape[2])
    _check_multiple("the width of x", x.shape[3], scale.shape[3])
    if coefficients is not None:
        check_tensor("coefficients", coefficients, (x.shape[0], 3, x.shape[4]), FLOAT_DTYPES, x.device)
    return arguments


def _validate_frames(arguments: FramesArguments) -> FramesArguments:
    check_tensor("x", arguments.x, ("B", "C", "T", "H", "W"), FLOAT_DTYPES)
    _check_multiple("the channel count of x", arguments.x.shape[1], arguments.patch_size**2)
    return arguments


def _validate_patches(arguments: PatchesArguments) -> PatchesArguments:
    check_tensor("x", arguments.x, ("B", "C", "T", "H", "W"), FLOAT_DTYPES)
    _check_multiple("the height of x", arguments.x.shape[3], arguments.patch_size)
    _check_multiple("the width of x", arguments.x.shape[4], arguments.patch_size)
    return arguments


def _get_patches_shape(arguments: PatchesArguments) -> tuple[int, ...]:
    (batch, channels, frames, height, width), size = arguments.x.shape, arguments.patch_size
    return batch, frames, height // size, width // size, channels * size * size


def _get_unpacked_shape(arguments: UnpackArguments) -> tuple[int, ...]:
    x, _, time, space, dropped_frames = arguments
    batch, frames, height, width, channels = x.shape
    return batch, time * frames - dropped_frames, space * height, space * width, channels // (time * space * space)


def _get_packed_shape(arguments: PackArguments) -> tuple[int, ...]:
    x, _, time, space, repeated_frames = arguments
    batch, frames, height, width, channels = x.shape
    return batch, (frames + repeated_frames) // time, height // space, width // space, channels * time * space * space


def _plan_unpack(arguments: UnpackArguments, gpu: Gpu | None) -> Plan:
    x, _, time, space, dropped_frames = arguments
    shape = _get_unpacked_shape(arguments)
    return plan_pass("unpack_voxels", get_layout(x), shape, gpu, (time, space), (dropped_frames,))


def _plan_pack(arguments: PackArguments, gpu: Gpu | None) -> Plan:
    x, shortcut, time, space, repeated_frames = arguments
    shape, factors = _get_packed_shape(arguments), []
    if shortcut is not None:
        group_size = shortcut.shape[4] // x.shape[4]
        factors = [time, space, group_size, time * space * space // max(group_size, 1)]
    return plan_pass("pack_voxels", get_layout(x), shape, gpu, (time, space), (repeated_frames,), tuple(factors))


_unpack = Operator(
    "unpack_voxels",
    UnpackArguments,
    validate=_validate_unpack,
    plan=_plan_unpack,
    fake=lambda arguments: arguments.x.new_empty(_get_unpacked_shape(arguments)),
    reference=lambda arguments: reference.unpack_voxels(*arguments),
)
_pack = Operator(
    "pack_voxels",
    PackArguments,
    validate=_validate_pack,
    plan=_plan_pack,
    fake=lambda arguments: arguments.x.new_empty(_get_packed_shape(arguments)),
    reference=lambda arguments: reference.pack_voxels(*arguments),
)
_frames = Operator(
    "make_frames",
    FramesArguments,
    validate=_validate_frames,
    plan=lambda arguments, gpu: plan_frames(get_layout(arguments.x), *arguments[1:], gpu),
    fake=lambda arguments: reference.allocate_frames(arguments.x, arguments.patch_size, arguments.dtype),
    reference=lambda arguments: reference.make_frames(*arguments),
)
_patches = Operator(
    "make_patches",
    PatchesArguments,
    validate=_validate_patches,
    plan=lambda arguments, gpu: plan_patches(
        get_layout(arguments.x), _get_patches_shape(arguments), *arguments[1:], gpu
    ),
    fake=lambda arguments: arguments.x.new_empty(_get_patches_shape(arguments), dtype=arguments.dtype),
    reference=lambda arguments: reference.make_patches(*arguments),
)
_modulate = Operator(
    "modulate_silu",
    ModulateArguments,
    validate=_validate_modulate,
    plan=lambda arguments, gpu: plan_pass("modulate_silu", get_layout(arguments.x), arguments.x.shape, gpu),
    fake=lambda arguments: arguments.x.new_empty(arguments.x.shape),
    reference=lambda arguments: reference.modulate_silu(*arguments),
)
