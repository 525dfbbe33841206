"""Plan the VAEs' pixel shuffles and spatial modulation. They have no Hopper kernels, so sm90 runs the Triton ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from avkernels.dispatch.backend import BackendSelection, Gpu
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.dispatch.vae_layers import select_triton_backend
from avkernels.kernels.problems.tensor import TensorLayout
from avkernels.kernels.recording import mark_direct_launcher
from avkernels.kernels.reference import vae_passes as reference

_MAX_STRIDE = 4
_MAX_PATCH_VALUES = 1024
_TILE_FACTORS = (1, 2, 4, 8)  # Triton's tiles have extents that are powers of two


def plan_pass(
    name: str,
    x: TensorLayout,
    output_shape: Sequence[int],
    gpu: Gpu | None,
    strides: tuple[int, ...] = (),
    frame_offset: tuple[int, ...] = (),
    tile_factors: tuple[int, ...] = (),
) -> Plan:
    """Plan the function `name` of the backends' `vae_passes`. A kernel derives `frame_offset` from its shapes.

    `tile_factors` are the sizes that the kernel does not pad to a power of two.
    """
    if 0 in output_shape:
        selection = BackendSelection("torch", "the output is empty")
    elif max(strides, default=1) > _MAX_STRIDE:
        selection = BackendSelection("torch", f"strides {strides} exceed the kernel's limit of {_MAX_STRIDE}")
    elif any(factor not in _TILE_FACTORS for factor in tile_factors):
        selection = BackendSelection("torch", f"the tile's factors {tile_factors} are not in {_TILE_FACTORS}")
    else:
        selection = select_triton_backend(x.dtype, gpu)

    def run_reference(*tensors: Tensor | None) -> Tensor:
        y = getattr(reference, name)(*tensors, *strides, *frame_offset)
        return y.new_empty(output_shape).copy_(y)  # `y` may be a view of an input

    def make_launcher() -> Launcher:
        if selection.backend == "torch":
            return run_reference
        from avkernels.kernels.triton import vae_passes as triton
        from avkernels.kernels.triton.launch import make_empty

        @mark_direct_launcher
        def launch_kernel(x: Tensor, *others: Tensor | None) -> Tensor:
            y = make_empty(x, output_shape)
            getattr(triton, name)(*[None if t is None else t.contiguous() for t in (x, *others)], y, *strides)
            return y

        return launch_kernel

    return Plan(selection, make_launcher)


def plan_patches(
    x: TensorLayout, output_shape: Sequence[int], patch_size: int, dtype: torch.dtype, gpu: Gpu | None
) -> Plan:
    if 0 in output_shape or output_shape[4] > _MAX_PATCH_VALUES or patch_size not in _TILE_FACTORS:
        reason = f"the kernel takes patch sizes in {_TILE_FACTORS}, with 1 to {_MAX_PATCH_VALUES} values in a patch"
        selection = BackendSelection("torch", reason)
    else:
        selection = select_triton_backend(dtype if dtype == torch.float64 else x.dtype, gpu)

    def make_launcher() -> Launcher:
        if selection.backend == "torch":
            return lambda x: reference.make_patches(x, patch_size, dtype)
        from avkernels.kernels.triton import vae_passes as triton

        return lambda x: triton.store_patches(x, x.new_empty(output_shape, dtype=dtype))

    return Plan(selection, make_launcher)


def plan_frames(x: TensorLayout, patch_size: int, clamps: bool, dtype: torch.dtype, gpu: Gpu | None) -> Plan:
    selection = select_triton_backend(dtype if dtype == torch.float64 else x.dtype, gpu)

    def make_launcher() -> Launcher:
        if selection.backend == "torch":
            return lambda x: reference.make_frames(x, patch_size, clamps, dtype)
        from avkernels.kernels.triton import vae_passes as triton

        return lambda x: triton.store_frames(x, reference.allocate_frames(x, patch_size, dtype), clamps)

    return Plan(selection, make_launcher)
