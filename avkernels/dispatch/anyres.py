"""Plan and launch the AnyRes split."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from avkernels.dispatch import anyres_heuristics as heuristics
from avkernels.dispatch import compile_cache
from avkernels.dispatch.backend import Gpu, get_forced_backend, select_backend
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels.hopper.anyres.config import AnyResSplit, Strip
from avkernels.kernels.hopper.memory import allocate, make_tensor_desc
from avkernels.kernels.hopper.spec import SHARED_MEMORY_BYTES, get_dtype_name
from avkernels.kernels.problems.anyres import SplitProblem
from avkernels.kernels.reference import anyres as reference

Statistic = Tensor | Sequence[float]
_MAX_TRITON_IMAGE_BYTES = 2**30 - 1


def plan_split(problem: SplitProblem, mean_values: Statistic, std_values: Statistic, gpu: Gpu | None) -> Plan:
    """The launcher takes pixels, mean and std. Where `mean` or `std` is None it uses the values given here."""
    shared_bytes, image_bytes = heuristics.get_strip(problem, 1).shared_bytes, problem.row_bytes * problem.tile_size
    hopper_reason = triton_reason = None
    if shared_bytes > SHARED_MEMORY_BYTES:
        hopper_reason = f"gh={problem.gh} rows of the image do not fit in {SHARED_MEMORY_BYTES} bytes of shared memory"
    if image_bytes > _MAX_TRITON_IMAGE_BYTES:
        triton_reason = f"an image of {image_bytes} bytes exceeds the Triton limit of {_MAX_TRITON_IMAGE_BYTES}"
    selection = select_backend(
        gpu, get_forced_backend(), hopper_unsupported_reason=hopper_reason, triton_unsupported_reason=triton_reason
    )
    if selection.backend != "torch" and not problem.is_contiguous:
        selection = selection.add_note("the pixels' strides cost a contiguous copy first")
    is_empty = problem.batch * problem.tile_size == 0
    if selection.backend != "hopper" or gpu is None or is_empty:
        run = _run_triton if selection.backend == "triton" and not is_empty else reference.split_images

        def launch_split(pixels: Tensor, mean: Tensor | None, std: Tensor | None) -> tuple[Tensor, Tensor]:
            statistics = mean_values if mean is None else mean, std_values if std is None else std
            return run(pixels, *statistics, problem.gh, problem.gw, problem.dtype)

        return Plan(selection, lambda: launch_split)
    method, strip = heuristics.select_config(problem, gpu)
    spec = AnyResSplit(get_dtype_name(problem.dtype), method, problem.gh * problem.gw == 1)
    make_launcher = functools.partial(_make_hopper_launcher, problem, spec, strip, (0, *mean_values), (0, *std_values))
    config = f"{method} {strip.thumbnail_rows * problem.gh} rows, {strip.threads} threads"
    return Plan(selection, make_launcher, config, kernels=(spec,))


def make_empty_outputs(pixels: Tensor, gh: int, gw: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    tiles_shape, thumbnail_shape = SplitProblem(pixels.shape[0], pixels.shape[1] // gh, gh, gw, dtype).output_shapes
    return pixels.new_empty(tiles_shape, dtype=dtype), pixels.new_empty(thumbnail_shape, dtype=dtype)


def _make_hopper_launcher(
    problem: SplitProblem,
    spec: AnyResSplit,
    strip: Strip,
    mean_scalars: tuple[float, ...],
    std_scalars: tuple[float, ...],
) -> Launcher:
    """The kernel takes each statistic as a device address and three zeros, or as 0 and the three values."""
    import tvm_ffi

    kernel, sizes = compile_cache.load_kernel(spec), (problem.gh, problem.gw, tvm_ffi.convert(strip))
    tiles_desc, thumbnail_desc = (make_tensor_desc(shape, problem.dtype) for shape in problem.output_shapes)

    def launch_split(pixels: Tensor, mean: Tensor | None, std: Tensor | None) -> tuple[Tensor, Tensor]:
        tiles, thumbnail, pixels = allocate(*tiles_desc), allocate(*thumbnail_desc), pixels.contiguous()
        # The copies stay bound to `mean` and `std` until the launch.
        means = mean_scalars if mean is None else ((mean := mean.float().contiguous()).data_ptr(), 0.0, 0.0, 0.0)
        stds = std_scalars if std is None else ((std := std.float().contiguous()).data_ptr(), 0.0, 0.0, 0.0)
        kernel(tiles, thumbnail.data_ptr(), pixels.data_ptr(), *means, *stds, *sizes)
        return tiles, thumbnail

    return launch_split


def _run_triton(
    pixels: Tensor, mean: Statistic, std: Statistic, gh: int, gw: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    from avkernels.kernels.triton import anyres as triton

    tiles, thumbnail = make_empty_outputs(pixels, gh, gw, dtype)
    mean, std = (each.float().contiguous() if isinstance(each, Tensor) else each for each in (mean, std))
    triton.split_images(pixels.contiguous(), tiles, thumbnail, mean, std, gh, gw)
    return tiles, thumbnail
