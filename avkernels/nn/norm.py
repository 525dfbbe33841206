"""Norm + SiLU as modules."""

from typing import Any

import torch
from torch import Tensor, nn

from avkernels.kernels.norms import GroupNorm, Norm, RMSNorm
from avkernels.ops.norm import norm_silu


class _NormSiLU(nn.Module):
    weight: Tensor | None
    bias: Tensor | None

    def __init__(self, channels: int, eps: float, weight: bool, bias: bool, silu: bool, **factory: Any) -> None:
        super().__init__()
        self.channels, self.eps, self.silu = channels, eps, silu
        self.register_parameter("weight", nn.Parameter(torch.ones(channels, **factory)) if weight else None)
        self.register_parameter("bias", nn.Parameter(torch.zeros(channels, **factory)) if bias else None)

    def description(self) -> Norm:
        """This layer as the `norm` argument of `norm_silu` and `causal_conv3d_norm`."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return norm_silu(x, self.description())

    def extra_repr(self) -> str:
        return f"{self.channels}, eps={self.eps}, silu={self.silu}"


class RMSNormSiLU(_NormSiLU):
    """An RMS norm over the channels of (B, C, T, H, W), then SiLU. See `avkernels.RMSNorm`."""

    def __init__(
        self,
        channels: int,
        eps: float = 1e-6,
        *,
        min_norm: float = 0.0,
        affine: bool = True,
        bias: bool = False,
        silu: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, eps, affine, bias, silu, device=device, dtype=dtype)
        self.min_norm = min_norm

    def description(self) -> Norm:
        return RMSNorm(self.weight, self.bias, self.eps, self.min_norm, self.silu)


class GroupNormSiLU(_NormSiLU):
    """`nn.GroupNorm` on (B, C, T, H, W), whose state_dict it loads, then SiLU."""

    def __init__(
        self,
        groups: int,
        channels: int,
        eps: float = 1e-5,
        *,
        affine: bool = True,
        silu: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, eps, affine, affine, silu, device=device, dtype=dtype)
        self.groups = groups

    def description(self) -> Norm:
        return GroupNorm(self.groups, self.weight, self.bias, self.eps, self.silu)

    def extra_repr(self) -> str:
        return f"{self.groups}, {super().extra_repr()}"
