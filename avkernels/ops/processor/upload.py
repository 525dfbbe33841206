"""Decode images and copy them to the device as uint8 (1 or 3, H, W) tensors, each in its original memory layout.

Host images are split into strips of rows. Worker threads copy each strip into pinned memory with the GIL released,
and its transfer to the GPU overlaps the copies of later strips.
"""

import functools
import io
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_STRIP_BYTES = 4 << 20
_MAX_THREADS = 8
_PIXEL_BYTES = {"RGB": 4, "RGBA": 4, "RGBX": 4, "L": 1}  # Pillow modes whose memory is copied without conversion


class Strip(NamedTuple):
    """`fill` writes the pixels for `target` into a host array of the same shape."""

    target: Tensor
    fill: Callable[[np.ndarray], None]


def upload_images(images: Sequence[Any], device: torch.device, transparency: str) -> list[Tensor]:
    """`images` are results of `parse_image`. `transparency` applies to Pillow images."""
    pillow_images = {id(image): image for image in images if not isinstance(image, Tensor | np.ndarray)}
    decoded = decode_images(list(pillow_images.values()), transparency, use_threads=device.type == "cuda")
    decoded_by_id = dict(zip(pillow_images, decoded, strict=True))
    strips: list[Strip] = []
    tensors = []
    for image in images:
        if isinstance(image, Tensor):
            if image.device != device:
                image = _add_array_strips(image.numpy(), device, strips) if image.is_cpu else image.to(device)
        elif isinstance(image, np.ndarray):
            image = _add_array_strips(image, device, strips)
        else:
            image = _add_pillow_strips(decoded_by_id[id(image)], device, strips)
        tensors.append(image)
    if device.type == "cuda":
        for strip, pinned in zip(strips, _map_in_threads(_stage_strip, strips), strict=True):
            strip.target.copy_(pinned, non_blocking=True)
    else:
        for strip in strips:
            strip.fill(strip.target.numpy())
    return tensors


def upload_video(video: Tensor, device: torch.device) -> Tensor:
    """Copy a uint8 (T, 3, H, W) video to `device` as one tall image, so that small frames share strips."""
    if not video.is_cpu or device.type == "cpu":
        return video if video.device == device else video.to(device)
    is_interleaved = video.stride(1) < video.stride(3)
    source = video.permute(0, 2, 3, 1) if is_interleaved else video
    with torch.cuda.device(device.index):
        (rows,) = upload_images([source.reshape(1, -1, source.shape[2:].numel())], device, "ignore")
    return rows.view(source.shape).permute(0, 3, 1, 2) if is_interleaved else rows.view(source.shape)


def decode_images(images: Sequence[Any], transparency: str, use_threads: bool) -> list[Any]:
    """Load distinct Pillow images and convert them to a mode in _PIXEL_BYTES.

    A lazily opened image reads its file object when it is loaded. Unless that object provably has a file offset of
    its own, the image is loaded first and in the calling thread: archive members, for example, share one offset.
    """
    streams = list(map(_get_independent_stream, images))
    reader_counts = Counter(map(id, streams))
    for image, stream in zip(images, streams, strict=True):
        if stream is None or reader_counts[id(stream)] > 1:
            image.load()
    decode = functools.partial(_decode_image, transparency=transparency)
    return list(_map_in_threads(decode, images) if use_threads else map(decode, images))


def _get_independent_stream(image: Any) -> io.IOBase | None:
    """Return the image's unbuffered stream if that is a BytesIO or a file opened by path, and otherwise None."""
    stream = getattr(image, "fp", None)
    if type(stream) is io.BufferedReader:
        stream = stream.raw
    if type(stream) is io.BytesIO or (type(stream) is io.FileIO and not isinstance(stream.name, int)):
        return stream
    return None


def _decode_image(image: Any, transparency: str) -> Any:
    image.load()
    if _should_composite(image, transparency):
        from PIL import Image

        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in _PIXEL_BYTES else image.convert("RGB")


def _should_composite(image: Any, transparency: str) -> bool:
    if transparency == "white_except_rgb":
        return image.mode != "RGB"
    return transparency == "white" and ("A" in image.getbands() or image.info.get("transparency") is not None)


def _map_in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    return _get_thread_pool().map(function, items) if len(items) > 1 else map(function, items)


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1), "avkernels-upload")


def _stage_strip(strip: Strip) -> Tensor:
    pinned = torch.empty(strip.target.shape, dtype=torch.uint8, device="cpu", pin_memory=True)
    strip.fill(pinned.numpy())
    return pinned


def _split_rows(plane: Tensor) -> list[slice]:
    row_count = max(_STRIP_BYTES // plane.stride(0), 1)
    return [slice(top, top + row_count) for top in range(0, plane.shape[0], row_count)]


def _add_array_strips(image: np.ndarray, device: torch.device, strips: list[Strip]) -> Tensor:
    """Allocate the image on `device`, append the strips that fill it, and return its (C, H, W) view."""
    is_interleaved = abs(image.strides[0]) < abs(image.strides[2])
    sources = image.transpose(1, 2, 0)[None] if is_interleaved else image
    targets = torch.empty(sources.shape, dtype=torch.uint8, device=device)
    for source, target in zip(sources, targets, strict=True):
        strips += [Strip(target[rows], functools.partial(np.copyto, src=source[rows])) for rows in _split_rows(target)]
    return targets[0].permute(2, 0, 1) if is_interleaved else targets


def _add_pillow_strips(image: Any, device: torch.device, strips: list[Strip]) -> Tensor:
    target = torch.empty((image.height, image.width, _PIXEL_BYTES[image.mode]), dtype=torch.uint8, device=device)
    strips += [Strip(target[rows], functools.partial(_copy_rows, image, rows.start)) for rows in _split_rows(target)]
    return target[..., :3].permute(2, 0, 1)


def _copy_rows(image: Any, top: int, strip: np.ndarray) -> None:
    """Pillow's core paste copies rows once. `tobytes` and `np.asarray` copy twice and hold the GIL."""
    from PIL import Image

    mode = "L" if image.mode == "L" else "RGBX"
    view = Image.frombuffer(mode, (image.width, len(strip)), strip, "raw", mode, 0, 1)
    view.im.paste(image.im, (0, -top, image.width, image.height - top))
