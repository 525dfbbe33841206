"""Move a padded batch's frames into consecutive rows and back, with no host sync. This serves `accelerate`.

The Triton kernel only saves host time, so it is not a registered op: tracers see the PyTorch code.
"""

import torch
from torch import Tensor

from avkernels.dispatch.backend import get_gpu_info
from avkernels.dispatch.vae_layers import select_triton_backend
from avkernels.kernels.problems.packing import Packing, PackingCall
from avkernels.kernels.reference import packing as reference
from avkernels.kernels.torch_compat import has_dispatch_modes
from avkernels.ops.validation import check_tensor

_MAX_KERNEL_ROWS = 2**30


def pack_frames(x: Tensor, mask: Tensor, ends: Tensor, halo: int, gap: int) -> tuple[Tensor, Packing]:
    """From (B, T, C) to (1, R, C). See `PackingCall`."""
    check_tensor("mask", mask, x.shape[:2], (torch.bool,), x.device)
    check_tensor("ends", ends, x.shape[:1], (torch.int64, torch.int32), x.device)
    packing = _compute_packing(PackingCall(mask, ends, halo, gap))
    return x.flatten(0, 1).index_select(0, packing.sources)[None], packing


def unpack_frames(x: Tensor, packing: Packing, frame_count: int) -> Tensor:
    frames = torch.arange(frame_count, device=x.device).minimum(packing.extents[:, None] - 1)
    return x[0].index_select(0, (packing.offsets[:-1, None] + frames).flatten()).view(*frames.shape, -1)


def _compute_packing(call: PackingCall) -> Packing:
    if torch.compiler.is_compiling() or has_dispatch_modes() or call.mask.is_meta or call.row_count > _MAX_KERNEL_ROWS:
        return reference.compute_packing(call)
    if select_triton_backend(torch.float32, get_gpu_info(call.mask.device)).backend != "triton":
        return reference.compute_packing(call)
    from avkernels.kernels.triton import packing as triton

    with torch.cuda.device_of(call.mask):
        return triton.compute_packing(call)
