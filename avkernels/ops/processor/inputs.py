"""Validate and flatten the `images` argument, before any image is decoded or copied."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from avkernels.kernels.resize_plan import SourceImages
from avkernels.kernels.torch_compat import is_lazy

MAX_PIXELS = 1 << 27
_CHANNEL_COUNTS = (1, 3, 4)  # the lengths that transformers may take for a channel axis
_LIST_TYPES = (list, tuple)


def flatten_images(images: Any, is_nested: bool) -> tuple[list[Any], list[int]]:
    """Return the images as a flat list, and the number of images in each sample.

    With `is_nested`, a batch or a flat list is one sample and empty samples count; otherwise each image is one.
    """
    flat_images: list[Any] = []
    sample_sizes: list[int] = []
    entries = images if isinstance(images, _LIST_TYPES) else (images,)
    has_samples = False
    for entry in entries:
        if isinstance(entry, _LIST_TYPES) or getattr(entry, "ndim", 0) == 4:
            flat_images += list(entry)
            has_samples = True
            if is_nested or isinstance(entry, _LIST_TYPES):
                sample_sizes += [len(entry)] * (is_nested or bool(entry))
            else:
                sample_sizes += [1] * len(entry)
        else:
            flat_images.append(entry)
            sample_sizes.append(1)
    if not flat_images:
        raise ValueError("images must hold at least one image")
    return flat_images, [len(flat_images)] if is_nested and not has_samples else sample_sizes


def infer_rgb_format(shape: Sequence[int]) -> str | None:
    """Return the format of an image with the last three axes of `shape`, or None unless it is clearly an RGB image."""
    if shape[-3] == 3 and shape[-1] not in _CHANNEL_COUNTS:
        return "channels_first"
    return "channels_last" if shape[-1] == 3 and shape[-3] not in _CHANNEL_COUNTS else None


def describe_rgb_tensors(images: Sequence[Any], data_format: str | None, device: torch.device) -> SourceImages | None:
    """A faster `parse_image` and `describe_images`. Return None unless each is clearly an RGB image on `device`."""
    words: list[int] = []
    sizes: list[int] = []
    may_be_planar, may_be_interleaved, uint8 = (
        data_format != "channels_last",
        data_format != "channels_first",
        torch.uint8,
    )
    try:
        for image in images:
            if type(image) is not Tensor or image.dtype is not uint8 or image.device != device or image.is_neg():
                return None
            (first, middle, last), address = image.shape, image.data_ptr()  # an empty tensor or ZeroTensor has 0
            first_stride, middle_stride, last_stride = image.stride()
            if not (address and 0 < first * middle * last <= 3 * MAX_PIXELS):
                return None
            if first == 3 and last not in _CHANNEL_COUNTS and may_be_planar:
                words += address, 0, first_stride, middle_stride, last_stride
                sizes += middle, last
            elif last == 3 and first not in _CHANNEL_COUNTS and may_be_interleaved:
                words += address, 0, last_stride, first_stride, middle_stride
                sizes += first, middle
            else:
                return None
    except (RuntimeError, ValueError):  # a sparse or nested tensor, or another number of axes
        return None
    return SourceImages(images, words, sizes)


def describe_images(tensors: Sequence[Tensor]) -> SourceImages:
    """`tensors` are (1 or 3, H, W) images or (T, 3, H, W) videos."""
    words: list[int] = []
    sizes: list[int] = []
    for tensor in tensors:
        *_, channel_count, height, width = tensor.shape
        frame_stride, channel_stride, *strides = (0, *tensor.stride())[-4:]
        words += tensor.data_ptr(), frame_stride, channel_stride if channel_count == 3 else 0, *strides
        sizes += height, width
    return SourceImages(tensors, words, sizes)


def parse_image(image: Any, index: int, data_format: str | None, convert_rgb: bool) -> Any:
    """Return a Pillow image unchanged, and an array or tensor as a (1 or 3, H, W) view. `index` is for messages."""
    if isinstance(image, Tensor):
        is_wrapper = type(image) is not Tensor and type(image).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if is_wrapper or image.layout is not torch.strided or image.is_nested or image.is_meta:
            raise TypeError(
                f"images[{index}] must be a dense tensor with data; got a sparse, nested, meta or wrapper tensor"
            )
        if is_lazy(image):  # the kernels read memory, which does not hold a lazy view's values
            image = image.clone()
        return _view_channels_first(image, index, data_format, image.dtype is torch.uint8)
    if isinstance(image, np.ndarray):
        return _view_channels_first(image, index, data_format, image.dtype == np.uint8)
    pillow = sys.modules.get("PIL.Image")
    if pillow is None or not isinstance(image, pillow.Image):
        raise TypeError(f"images[{index}] must be a Pillow image, an array or a tensor; got {type(image).__name__}")
    if not convert_rgb and image.mode != "RGB":
        raise ValueError(f"images[{index}] has mode {image.mode}, which needs do_convert_rgb=True")
    _check_size(index, image.height, image.width)
    return image


def _view_channels_first(image: Any, index: int, data_format: str | None, is_uint8: bool) -> Any:
    shape = image.shape
    if not is_uint8:
        raise TypeError(f"images[{index}] must have dtype uint8, with values from 0 to 255; got {image.dtype}")
    if len(shape) == 2:
        _check_size(index, *shape)
        return image[None]
    is_channels_first = len(shape) == 3 and shape[0] in (1, 3) and data_format != "channels_last"
    is_channels_last = len(shape) == 3 and shape[2] in (1, 3) and data_format != "channels_first"
    if is_channels_first and is_channels_last:
        raise ValueError(
            f"images[{index}] has shape {tuple(shape)}, so its channels could be first or last; "
            'pass input_data_format="channels_first" or "channels_last"'
        )
    if is_channels_first:
        _check_size(index, shape[1], shape[2])
        return image
    if is_channels_last:
        _check_size(index, shape[0], shape[1])
        return image.permute(2, 0, 1) if isinstance(image, Tensor) else image.transpose(2, 0, 1)
    raise ValueError(
        f"images[{index}] must be (H, W), (H, W, C) or (C, H, W) with 1 or 3 channels; got {tuple(shape)}"
        + (f" with input_data_format={data_format!r}" if data_format else "")
        + (". Four channels could be RGBA, BGRA or CMYK: pass the RGB ones, or a Pillow image" if 4 in shape else "")
    )


def _check_size(index: int, height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(
            f"images[{index}] must have from 1 to {MAX_PIXELS:,} pixels (the limit); got {height} x {width}"
        )
