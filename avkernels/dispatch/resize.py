"""Backend selection and launch for the ragged resize behind AnyResProcessor."""

import functools
from typing import Any

import torch
from torch import Tensor

from avkernels.dispatch import compile_cache
from avkernels.dispatch.backend import Gpu, get_forced_backend, get_gpu_info, select_backend
from avkernels.dispatch.cuda_context import make_context_current
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels.hopper.resize.config import BLOCK, MAX_BAND_BLOCKS, ResizeSpec
from avkernels.kernels.hopper.spec import Kernel
from avkernels.kernels.reference import resize as reference
from avkernels.kernels.resize_plan import (
    JOB_WORDS,
    MIN_GROUP_ROWS,
    PILLOW_WEIGHT_SIZE,
    TORCH_WEIGHT_SIZE,
    BatchLayout,
    ColorParams,
    SourceImages,
    TargetFormat,
    write_table,
)

SPECS = {
    (getattr(torch, name), weight_size): ResizeSpec(name, weight_size)
    for name in ("float32", "bfloat16", "float16", "uint8")
    for weight_size in (TORCH_WEIGHT_SIZE, PILLOW_WEIGHT_SIZE)
}
_WARPS_PER_MULTIPROCESSOR = 48


def resize_images(images: SourceImages, layout: BatchLayout, colors: ColorParams, target: Tensor) -> None:
    """Fill the 1-D `target` from `images` on the current device. A uint8 target is not normalised."""
    launcher = _get_launcher(get_gpu_info(target.device), target.dtype, layout.weight_size, get_forced_backend())
    launcher(images, layout, colors, target)


@functools.cache
def _get_launcher(gpu: Gpu | None, dtype: torch.dtype, weight_size: int, forced_backend: str | None) -> Launcher:
    """`forced_backend` is part of the cache key, since `plan_resize` depends on it."""
    return plan_resize(gpu, dtype, weight_size).load_launcher()


def plan_resize(gpu: Gpu | None, dtype: torch.dtype, weight_size: int, *, has_intermediates: bool = False) -> Plan:
    """The launcher takes the arguments of `resize_images`. With `has_intermediates`, list the uint8 kernel too."""
    selection = select_backend(gpu, get_forced_backend())
    if selection.backend == "hopper":
        kernels = tuple(SPECS[each, weight_size] for each in ((dtype, torch.uint8) if has_intermediates else (dtype,)))
        return Plan(selection, lambda: _make_hopper_launcher(gpu, kernels[0]), kernels=kernels)
    return Plan(selection, lambda: _launch_triton if selection.backend == "triton" else reference.resize_images)


def should_resize_on(device: torch.device) -> bool:
    """Return whether a kernel runs on `device` or a backend is forced. PyTorch's is no faster than transformers."""
    return get_forced_backend() is not None or _has_kernels(get_gpu_info(device))


@functools.cache
def _has_kernels(gpu: Gpu | None) -> bool:
    return select_backend(gpu, None).backend != "torch"


def select_band_height(pixel_count: int, gpu: Gpu) -> int:
    """Return the output lines per warp. Tall bands reuse more source lines, and short ones raise occupancy."""
    band_blocks = pixel_count // (BLOCK * BLOCK * gpu.multiprocessors * _WARPS_PER_MULTIPROCESSOR)
    return min(max(band_blocks, 1), MAX_BAND_BLOCKS) * BLOCK


def select_strip_width(target: TargetFormat) -> int:
    """Return the columns per warp. With 16, the rows of a 14 x 14 patch would be stored in partial sectors."""
    return target.patch_size if target.patch_size == MIN_GROUP_ROWS else BLOCK


def _make_hopper_launcher(gpu: Any, spec: ResizeSpec) -> Launcher:
    return functools.partial(_launch_hopper, gpu, compile_cache.load_kernel(spec))


def _launch_hopper(
    gpu: Any, kernel: Kernel, images: SourceImages, layout: BatchLayout, colors: ColorParams, target: Tensor
) -> None:
    strip_width, band_height = select_strip_width(layout.target), select_band_height(layout.pixel_count, gpu)
    table, workspace, block_count = _upload_table(images, layout, strip_width, band_height, device := target.device)
    make_context_current(device.index)
    sizes = (layout.weight_bytes, block_count, band_height, layout.filter_radius, (*layout.target[:-1], strip_width))
    kernel(table, workspace, target, *sizes, colors.scale, colors.shift, colors.packed_background)


def _launch_triton(images: SourceImages, layout: BatchLayout, colors: ColorParams, target: Tensor) -> None:
    from avkernels.kernels.triton import resize as triton_resize

    block = triton_resize.BLOCK
    triton_resize.launch_resize(*_upload_table(images, layout, block, block, target.device), layout, colors, target)


def _upload_table(
    images: SourceImages, layout: BatchLayout, columns: int, lines: int, device: torch.device
) -> tuple[Tensor, Tensor, int]:
    """Return the job table on `device`, a workspace for the weights and each block's job index, and the block count."""
    word_count, is_pinned = len(layout.jobs) * JOB_WORDS, device.type == "cuda"
    host_table = torch.empty(word_count, dtype=torch.int64, device="cpu", pin_memory=is_pinned)
    block_count = write_table(host_table.numpy().reshape(-1, JOB_WORDS), layout, images, columns, lines)
    workspace = torch.empty(layout.weight_bytes + 4 * block_count, dtype=torch.uint8, device=device)
    return host_table.to(device, non_blocking=True), workspace, block_count
