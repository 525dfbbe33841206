"""The ragged resize in PyTorch. Only its CPU kernel has the uint8 arithmetic, so GPU images make a round trip."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.kernels.reference.normalize import normalize_pixels
from avkernels.kernels.resize_plan import (
    BICUBIC,
    BILINEAR,
    LANCZOS,
    MAX_FRACTION_BITS,
    PILLOW_WEIGHT_SIZE,
    SOURCE_WORDS,
    BatchLayout,
    ColorParams,
    SourceImages,
    TargetFormat,
)

_MODES = {BILINEAR: "bilinear", BICUBIC: "bicubic", LANCZOS: "lanczos"}
_HAS_LANCZOS = torch.__version__ >= "2.12"


def resize_images(images: SourceImages, layout: BatchLayout, colors: ColorParams, target: Tensor) -> None:
    @functools.lru_cache(maxsize=1)
    def load_frame(index: int, frame: int) -> Tensor:
        owner, (address, frame_stride, *strides) = (
            images.owners[index],
            images.words[SOURCE_WORDS * index :][:SOURCE_WORDS],
        )
        offset = int(owner.storage_offset()) + address - owner.data_ptr() + frame * frame_stride
        view = owner.as_strided((3, *images.sizes[2 * index : 2 * index + 2]), strides, offset)
        return view.cpu().contiguous()  # F.interpolate is slower on other strides

    for job in layout.jobs:
        for frame in range(job["frame_count"] * job["canvas_size"].all()):
            image = load_frame(int(job["image_index"]), min(frame, int(job["last_source_frame"])))
            canvas = _make_canvas(image, job, colors.background, layout).to(target.device)
            view = _view_target(target, job, frame, layout.target)
            view.copy_(normalize_pixels(canvas, colors.scale, colors.shift, target.dtype).view(view.shape[1:]))
        job_end = int(job["target_offset"] + 3 * layout.target.copy_count * job["canvas_size"].prod())
        target[job_end : job_end + int(job["zero_count"])] = 0


def _view_target(target: Tensor, job: np.void, frame: int, target_format: TargetFormat) -> Tensor:
    """Return a frame's elements by copy, channel, and then (tile, patch, pixel) for each axis."""
    counts = (job["canvas_size"] // job["tile_size"], job["tile_size"] // job["patch_size"], job["patch_size"])
    strides = (job["tile_stride"], job["patch_stride"], job["pixel_stride"])
    position = frame % target_format.group_length
    frame_offset = (frame - position) * 3 * job["canvas_size"].prod() + position * target_format.copy_stride
    return target.as_strided(
        (target_format.copy_count, 3, *np.transpose(counts).ravel().tolist()),
        (target_format.copy_stride, target_format.channel_stride, *np.transpose(strides).ravel().tolist()),
        int(target.storage_offset() + job["target_offset"] + frame_offset),
    )


def _make_canvas(image: Tensor, job: np.void, background: Sequence[int], layout: BatchLayout) -> Tensor:
    image = _pad_image(image, background, job["padded_size"].tolist(), job["pad_before"].tolist())
    height, width = job["resized_size"].tolist()
    if job["first_axis"] == 0:
        image = _resize_image(image, height, image.shape[2], layout)
    image = _resize_image(image, height, width, layout)
    return _pad_image(image, (0, 0, 0), job["canvas_size"].tolist(), job["canvas_offset"].tolist())


def _resize_image(image: Tensor, height: int, width: int, layout: BatchLayout) -> Tensor:
    radius = layout.filter_radius
    if layout.weight_size == PILLOW_WEIGHT_SIZE:
        from PIL import Image

        resample = Image.Resampling[_MODES[radius].upper()]
        planes = [Image.fromarray(plane).resize((width, height), resample) for plane in image.numpy()]
        return torch.from_numpy(np.stack([np.asarray(plane) for plane in planes]))
    if radius == LANCZOS and not _HAS_LANCZOS:
        return _resize_rows_lanczos(_resize_rows_lanczos(image.mT.contiguous(), width).mT.contiguous(), height)
    batch_axis = int(height == width == 1)  # PyTorch 2.11 fails an assertion on three planes of one output pixel
    resized = F.interpolate(image.unsqueeze(batch_axis), (height, width), mode=_MODES[radius], antialias=True)
    return resized.squeeze(batch_axis)


def _resize_rows_lanczos(image: Tensor, height: int) -> Tensor:
    """The vertical pass, for releases of PyTorch without this filter."""
    source_height = image.shape[1]
    scale = source_height / height
    width = max(scale, 1)
    centres = scale * (np.arange(height)[:, None] + 0.5)
    lows = np.maximum((centres - LANCZOS * width + 0.5).astype(np.int64), 0)
    rows = lows + np.arange(min(int(2 * LANCZOS * width) + 2, source_height))
    distances = (rows - centres + 0.5) / width
    weights = np.sinc(distances) * np.sinc(distances / LANCZOS) * (abs(distances) < LANCZOS) * (rows < source_height)
    weights /= weights.sum(1, keepdims=True)
    bits = sum(int(weights.max() * (2 << bit) + 0.5 < 1 << 15) for bit in range(MAX_FRACTION_BITS))
    fixed_weights = np.trunc(weights * (1 << bits) + np.copysign(0.5, weights)).astype(np.int32)
    levels, totals = image.numpy(), np.full((3, height, image.shape[2]), 1 << bits >> 1, np.int32)
    for tap_rows, tap_weights in zip(rows.T, fixed_weights.T, strict=True):
        totals += levels.take(tap_rows, 1, mode="clip") * tap_weights[:, None]
    return torch.from_numpy((totals >> bits).clip(0, 255).astype(np.uint8))


def _pad_image(image: Tensor, color: Sequence[int], size: list[int], offset: list[int]) -> Tensor:
    """A negative `offset`, or a `size` that ends inside the image, crops it."""
    (top, left), (height, width) = offset, size
    image = image[:, max(-top, 0) : height - top, max(-left, 0) : width - left]
    if list(image.shape[1:]) == size:
        return image
    canvas = torch.tensor(color, dtype=torch.uint8, device=image.device)[:, None, None].repeat(1, *size)
    canvas[:, max(top, 0) :, max(left, 0) :][:, : image.shape[1], : image.shape[2]] = image
    return canvas
