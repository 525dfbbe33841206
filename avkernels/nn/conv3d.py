"""The causal Conv3d as a module."""

from typing import Any

import torch
from torch import Tensor, nn

from avkernels.kernels.problems.conv3d_options import SPACE_PADS, TIME_PADS, UPSAMPLES
from avkernels.ops.conv3d import causal_conv3d
from avkernels.ops.validation import check_choice


class CausalConv3d(nn.Module):
    """`causal_conv3d` with its weights, which have the names, shapes and initial values of an `nn.Conv3d`'s."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int, int] = 3,
        *,
        bias: bool = True,
        time_pad: str = "zeros",
        space_pad: str = "zeros",
        causal: bool = True,
        upsample: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        kernel = (kernel_size,) * 3 if isinstance(kernel_size, int) else tuple(kernel_size)
        check_choice("kernel_size", kernel, ((3, 3, 3), (1, 3, 3)))
        check_choice("time_pad", time_pad, TIME_PADS)
        check_choice("space_pad", space_pad, SPACE_PADS)
        check_choice("upsample", upsample, UPSAMPLES)
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, kernel
        self.time_pad, self.space_pad, self.causal, self.upsample = time_pad, space_pad, causal, upsample
        plain = nn.Conv3d(in_channels, out_channels, (kernel[0], 3, 3), bias=bias, device=device, dtype=dtype)
        self.weight = plain.weight
        self.bias: Tensor | None
        self.register_parameter("bias", plain.bias)  # type: ignore[arg-type]

    @classmethod
    def from_conv3d(cls, conv: nn.Conv3d, **options: Any) -> "CausalConv3d":
        """A module that shares `conv`'s parameters. Its padding comes from `options`, not from `conv`."""
        if not isinstance(conv, nn.Conv3d):
            raise TypeError(f"conv must be an nn.Conv3d; got {type(conv).__name__}")
        if conv.stride != (1, 1, 1) or conv.dilation != (1, 1, 1) or conv.groups != 1:
            raise ValueError(f"conv must have stride 1, dilation 1 and one group; got {conv}")
        if not all(isinstance(tensor, nn.Parameter | None) for tensor in (conv.weight, conv.bias)):
            raise ValueError("conv must hold its weight and bias as parameters; remove weight norm or the like first")
        kernel: Any = conv.kernel_size
        module = cls(conv.in_channels, conv.out_channels, kernel, device="meta", **options)
        module.weight, module.bias = conv.weight, conv.bias
        return module

    def forward(self, x: Tensor, cache: Tensor | None = None, *, residual: Tensor | None = None) -> Tensor:
        return causal_conv3d(
            x,
            self.weight,
            self.bias,
            cache=cache,
            time_pad=self.time_pad,
            space_pad=self.space_pad,
            residual=residual,
            causal=self.causal,
            upsample=self.upsample,
        )

    def stream(self, x: Tensor, cache: Tensor | None = None, *, residual: Tensor | None = None) -> tuple[Tensor, Any]:
        """One chunk's output, and the cache to pass with the next chunk. Start a clip with `cache=None`."""
        if not self.causal or self.upsample == "space_time":
            raise ValueError("stream needs causal=True, and upsample None or 'space'")
        y = self(x, cache, residual=residual)
        return y, get_last_frames(cache, x).clone() if x.shape[2] else cache

    def extra_repr(self) -> str:
        options = ", ".join(
            f"{name}={getattr(self, name)!r}" for name in ("time_pad", "space_pad", "causal", "upsample")
        )
        return f"{self.in_channels}, {self.out_channels}, {self.kernel_size}, bias={self.bias is not None}, {options}"


def get_last_frames(cache: Tensor | None, x: Tensor) -> Tensor:
    """The last two frames of `cache` and then `x`, or the only one. A view of `x` where that holds them all."""
    if x.requires_grad and x.stride(1) == 1 and x.shape[2] > 2:  # so that the slice's gradient is channels-last too
        return x.movedim(1, -1)[:, -2:].movedim(-1, 1)
    if cache is None or x.shape[2] >= 2:
        return x[:, :, -2:]
    return torch.cat([cache[:, :, -1:], x], 2)
