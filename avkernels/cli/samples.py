"""A call of each op on random data of a given shape."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import avkernels
from avkernels.ops.linear import apply_linear

Call = tuple[Callable[..., Any], tuple[Any, ...]]


class TensorFactory(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    channels_last: bool = False

    def make_normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device).normal_(0, scale)

    def make_video(self, *shape: int) -> Tensor:
        video = self.make_normal(*shape)
        return video.contiguous(memory_format=torch.channels_last_3d) if self.channels_last else video

    def make_image(self, *shape: int) -> Tensor:
        return torch.randint(256, (*shape, 3), dtype=torch.uint8, device=self.device)


class Sample(NamedTuple):
    """`build(factory, *shape)` takes sizes along `axes`. The self-check uses `shape` and `options`."""

    axes: str
    shape: tuple[int, ...]
    build: Callable[..., Call]
    options: Mapping[str, Any] = {}


def _make_conv_call(factory: TensorFactory, batch: int, channels: int, out_channels: int, *volume: int) -> Call:
    weight = factory.make_normal(out_channels, channels, 3, 3, 3, scale=(27 * channels) ** -0.5)
    return avkernels.causal_conv3d, (
        factory.make_video(batch, channels, *volume),
        weight,
        factory.make_normal(out_channels),
    )


def _make_norm_call(factory: TensorFactory, *shape: int) -> Call:
    x = factory._replace(channels_last=True).make_video(*shape)  # the layout that the Hopper kernels take
    return avkernels.norm_silu, (x, avkernels.RMSNorm(factory.make_normal(shape[1])))


def _make_norm_conv_call(factory: TensorFactory, *shape: int) -> Call:
    _, (x, *weights) = _make_conv_call(factory._replace(channels_last=True), *shape)
    return avkernels.norm_causal_conv3d, (x, avkernels.RMSNorm(factory.make_normal(shape[1])), *weights)


def _make_conformer_call(factory: TensorFactory, batch: int, frame_count: int, width: int, kernel_size: int) -> Call:
    def make_vectors(*sizes: int) -> list[Tensor]:
        return [factory.make_normal(size) for size in sizes]

    expand, project = (factory.make_normal(rows, width, scale=width**-0.5) for rows in (2 * width, width))
    expansion_args = (
        factory.make_normal(batch, frame_count, width),
        *make_vectors(width, width),
        expand,
        *make_vectors(2 * width),
    )
    projection_args = (
        factory.make_normal(width, kernel_size, scale=kernel_size**-0.5),
        *make_vectors(width, width),
        project,
        *make_vectors(width),
    )
    return avkernels.conformer_conv_module, (*expansion_args, *projection_args)


def _make_attention_call(factory: TensorFactory, batch: int, frame_count: int, *heads: int) -> Call:
    query_key_value = (factory.make_normal(batch, frame_count, *heads) for _ in range(3))
    return avkernels.relative_position_attention, (*query_key_value, factory.make_normal(2 * frame_count - 1, *heads))


def _make_linear_call(factory: TensorFactory, row_count: int, channels: int, out_channels: int) -> Call:
    weight = factory.make_normal(out_channels, channels, scale=channels**-0.5)
    return apply_linear, (factory.make_normal(1, row_count, channels), [weight], [factory.make_normal(out_channels)])


def _make_layout_call(factory: TensorFactory, batch: int, channels: int, *volume: int) -> Call:
    padded = factory.make_normal(batch, *volume, -(-channels // 8) * 8)
    return avkernels.conv3d_layout_transform, (factory.make_video(batch, channels, *volume), padded)


def _make_anyres_call(factory: TensorFactory, batch: int, rows: int, columns: int, size: int) -> Call:
    pixels = factory.make_image(batch, rows * size, columns * size)
    return avkernels.any_res_image_split, (pixels, (0.48, 0.46, 0.41), (0.27, 0.26, 0.28), rows, columns)


SAMPLES = {
    "conv": Sample("B,Cin,Cout,T,H,W", (1, 32, 32, 5, 16, 16), _make_conv_call),
    "norm": Sample("B,C,T,H,W", (1, 96, 2, 16, 16), _make_norm_call),
    "norm_conv": Sample("B,Cin,Cout,T,H,W", (1, 128, 128, 2, 12, 16), _make_norm_conv_call, {"algorithm": "nested"}),
    "conformer": Sample("B,T,C,K", (2, 100, 256, 31), _make_conformer_call),
    "attention": Sample("B,T,heads,D", (2, 100, 2, 64), _make_attention_call),
    "linear": Sample("rows,Cin,Cout", (200, 256, 512), _make_linear_call),
    "layout": Sample("B,C,T,H,W", (1, 100, 3, 16, 16), _make_layout_call),
    "anyres": Sample("B,gh,gw,P", (2, 2, 3, 48), _make_anyres_call),
}

GRADIENT_SAMPLE_NAMES = ("conv", "norm", "norm_conv", "conformer")  # the ops with backward kernels


def compute_input_grads(op: Callable[..., Any], *args: Any) -> tuple[Tensor, ...]:
    """Return the gradients of the floating-point tensors in `args`, for a fixed gradient of the op's first output."""
    args = tuple(arg.detach().requires_grad_(arg.is_floating_point()) if type(arg) is Tensor else arg for arg in args)
    y = op(*args)
    y = y if isinstance(y, Tensor) else y[0]
    dy = torch.empty_like(y).copy_(torch.arange(y.numel(), device=y.device).view(y.shape) ** 2 % 127 - 63)
    with torch.autograd.set_multithreading_enabled(False):  # `record_calls` sees only its own thread
        return torch.autograd.grad(y, [arg for arg in args if type(arg) is Tensor and arg.requires_grad], dy)


def make_processor(dtype: torch.dtype, device: torch.device) -> "avkernels.AnyResProcessor":
    return avkernels.AnyResProcessor("internvl", size=64, image_mean=0.5, image_std=0.5, dtype=dtype, device=device)
