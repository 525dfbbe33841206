"""A subsampling stage in differentiable PyTorch. 16-bit inputs are computed in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.kernels.problems.subsampling import SubsamplingCall
from avkernels.kernels.reference.conformer import apply_activation


def subsample_frames(call: SubsamplingCall) -> Tensor:
    dtype = torch.promote_types(call.x.dtype, torch.float32)

    def convolve(h: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.conv2d(F.pad(h, (call.padding, 1) * 2), weight.to(dtype), bias.to(dtype), 2, groups=h.shape[1])

    h = call.x.to(dtype).permute(0, 3, 1, 2)
    if call.first_weight is not None and call.first_bias is not None:
        h = apply_activation(convolve(h, call.first_weight, call.first_bias), call.activation)
    if call.lengths is not None:
        h = h.where((torch.arange(h.shape[2], device=h.device) < call.lengths[:, None])[:, None, :, None], 0)
    return convolve(h, call.weight, call.bias).permute(0, 2, 3, 1).to(call.x.dtype).contiguous()
