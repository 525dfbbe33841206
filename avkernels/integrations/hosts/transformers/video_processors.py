"""transformers' Qwen2-VL and Qwen3-VL video processors. Its own code decodes and samples frames, and selects sizes."""

import contextlib
import copy
import functools
import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from avkernels.dispatch.resize import should_resize_on
from avkernels.integrations.hosts.transformers import image_processors
from avkernels.integrations.hosts.transformers.processor_samples import build_video_samples
from avkernels.integrations.registry import Context, Method, Patch
from avkernels.kernels.resize_plan import PlanningError
from avkernels.kernels.torch_compat import is_lazy
from avkernels.nn.layer_check import LayerSpec
from avkernels.ops.processor.families.qwen import VideoPatches
from avkernels.ops.processor.inputs import MAX_PIXELS, describe_images, infer_rgb_format
from avkernels.ops.processor.processor import ResizedBatch, resize_batch
from avkernels.ops.processor.settings import ProcessorConfig
from avkernels.ops.processor.upload import upload_video

_CAP_SETTINGS = ("cap_pixels_per_frame", "max_video_tokens")
_SAMPLING_SETTINGS = ("fps", "num_frames", "min_frames", "max_frames")


class _StepKwargs(NamedTuple):
    """The keyword arguments that `preprocess` passes to each of its steps. `sampling` is None for no sampling."""

    sampling: dict[str, Any] | None
    preparation: dict[str, Any]
    processing: image_processors.MergedKwargs
    returns_metadata: bool


def _preprocess_videos(context: Context, processor: Any, videos: Any, **kwargs: Any) -> Any:
    if getattr(processor, "video_metadata", None) is not None:
        return NotImplemented
    metadata, host_class = kwargs.get("video_metadata"), image_processors.get_host_class(processor)
    steps = image_processors.get_merged_kwargs(
        processor,
        processor.valid_kwargs.__annotations__,
        kwargs | {"video_metadata": _describe_metadata(metadata)},
        lambda: _record_step_kwargs(host_class, processor, kwargs),
    )
    sampler = None if steps.sampling is None else functools.partial(processor.sample_frames, **steps.sampling)
    needs_metadata = sampler is not None or metadata is not None or steps.returns_metadata
    if needs_metadata or not image_processors.can_skip_loading(processor._decode_and_sample_videos, videos, 4):
        videos, metadata = processor._decode_and_sample_videos(
            videos, video_metadata=metadata, do_sample_frames=sampler is not None, sample_indices_fn=sampler
        )
    outputs = _process_videos(context, processor, videos, steps)
    if steps.returns_metadata:
        outputs["video_metadata"] = metadata
    return outputs


def _describe_metadata(metadata: Any) -> Any:
    """Return what `preprocess` validates of `video_metadata`, whose values differ for each video."""
    if type(metadata) is list:
        return list(map(_describe_metadata, metadata))
    return tuple(metadata) if type(metadata) is dict else type(metadata).__name__


def _record_step_kwargs(host_class: Any, processor: Any, kwargs: Mapping[str, Any]) -> _StepKwargs:
    """Run `preprocess` on a copy whose steps return their arguments."""
    probe = copy.copy(processor)
    probe._decode_and_sample_videos = lambda videos, sample_indices_fn, **_: (sample_indices_fn, None)
    probe._prepare_input_videos = lambda videos, **preparation: (videos and videos.keywords, preparation)
    probe._preprocess = lambda videos, **processing: {"steps": (*videos, image_processors.MergedKwargs(processing))}
    outputs = host_class.preprocess(probe, None, **kwargs)
    sampling, preparation, processing = copy.deepcopy(outputs["steps"])
    return _StepKwargs(sampling, preparation, processing, "video_metadata" in outputs)


def _process_videos(context: Context, processor: Any, videos: Any, steps: _StepKwargs) -> Any:
    _, preparation, kwargs, _ = steps
    views = _view_rgb_videos(videos, preparation["input_data_format"])
    tensors = views or processor._prepare_input_videos(videos=videos, **preparation)
    required_device, dtype = image_processors.find_caller_constraints(context.dtype)
    device = image_processors.find_output_device(preparation["device"], tensors)
    as_arrays = image_processors.returns_arrays(processor, kwargs)
    if device is not None and should_resize_on(device):
        output_dtype = (image_processors.get_array_dtype(dtype) if as_arrays else dtype) or torch.float32
        if batch := _try_resizing(processor, tensors, kwargs, output_dtype, device):
            if kwargs.get("cap_pixels_per_frame") is None:
                with contextlib.suppress(TypeError):  # the original code warns, before it reads the videos
                    processor._preprocess(videos=None, **kwargs)
            return image_processors.make_batch_feature(batch, required_device, kwargs.get("return_tensors"), as_arrays)
    if views:
        tensors = processor._prepare_input_videos(videos=videos, **preparation)
    outputs = processor._preprocess(videos=tensors, **kwargs)
    target = device if required_device is None else required_device
    outputs["pixel_values_videos"] = image_processors.convert_pixel_values(
        outputs["pixel_values_videos"], target, dtype
    )
    return outputs


def _view_rgb_videos(videos: Sequence[Any], data_format: Any) -> list[Tensor] | None:
    """Return (T, 3, H, W) views, where the original code may copy. Return None unless all clearly have one format."""
    views = []
    for video in videos:
        if type(video) not in (Tensor, np.ndarray) or video.ndim != 4:
            return None
        if not (own_format := infer_rgb_format(video.shape)) or data_format not in (None, own_format):
            return None
        data_format, tensor = own_format, video if type(video) is Tensor else torch.from_numpy(video)
        views.append(tensor.permute(0, 3, 1, 2) if own_format == "channels_last" else tensor)
    return views


def _try_resizing(
    processor: Any,
    videos: Sequence[Any],
    kwargs: image_processors.MergedKwargs,
    dtype: torch.dtype,
    device: torch.device,
) -> ResizedBatch | None:
    """Return None, before any launch, unless the kernels reproduce the original code for these arguments."""
    if not videos or not all(map(_is_plain_video, videos)):
        return None
    try:
        if kwargs.config is None:
            settings = {name: value for name, value in kwargs.items() if name not in _CAP_SETTINGS + _SAMPLING_SETTINGS}
            kwargs.config = image_processors.make_host_config(processor, "qwen2_vl", settings | {"do_resize": False})
        planner = _make_planner(processor, videos, kwargs, kwargs.config.planner)
    except (TypeError, ValueError):
        return None
    sources = describe_images([upload_video(video, device) for video in videos])
    config = ProcessorConfig(planner, *kwargs.config[1:])
    with contextlib.suppress(PlanningError):
        return resize_batch(sources, [video.shape[0] for video in videos], config, dtype, device)
    return None


def _is_plain_video(video: Any) -> bool:
    if type(video) is not Tensor or video.dtype is not torch.uint8 or video.ndim != 4 or is_lazy(video):
        return False
    frame_count, channel_count, height, width = video.shape
    return (video.is_cpu or video.is_cuda) and channel_count == 3 and frame_count > 0 < height * width <= MAX_PIXELS


def _make_planner(
    processor: Any, videos: Sequence[Tensor], kwargs: Mapping[str, Any], image_planner: Any
) -> VideoPatches:
    """The sizes differ between releases, so they are those that the processor's own `resize` selects."""
    patch, _, resampling = image_planner
    sides: list[int] = []
    if kwargs.get("do_resize"):
        probe: Any = object.__new__(_make_probe_class(processor.__class__, image_processors.get_host_class(processor)))
        probe.__dict__ = processor.__dict__
        arguments = {name: kwargs.get(name) for name in ("size", "resample", *_CAP_SETTINGS)}
        for video in videos:
            batch = SimpleNamespace(shape=(1, *video.shape))
            sides += probe.resize(batch, factor=patch.group_size, temporal_factor=patch.frame_count, **arguments)
    else:
        sides += [side for video in videos for side in video.shape[2:]]
    if math.gcd(*sides) % patch.group_size:
        raise ValueError(f"the frames' sides {sides} are not multiples of patch_size * merge_size, {patch.group_size}")
    return VideoPatches(patch, tuple(sides), resampling)


@functools.cache
def _make_probe_class(cls: type, host_class: type) -> type:
    """Return a subclass whose `resize` returns the height and width that `host_class` passes to that of its base."""
    methods = {"resize": lambda self, image, size, resample: (size.height, size.width)}
    return type("SizeProbe", (cls, type("SizeRecorder", host_class.__bases__, methods)), {})


def _make_video_patch(target: str) -> Patch:
    spec = LayerSpec(target, variables=None, delegated=("_decode_and_sample_videos", "sample_frames"))
    method = Method(_preprocess_videos, spec, build_video_samples, image_processors.accepts_media, 1e-5)
    return Patch(target, {"preprocess": method})


PATCHES = (
    _make_video_patch("transformers.models.qwen2_vl.video_processing_qwen2_vl.Qwen2VLVideoProcessor"),
    _make_video_patch("transformers.models.qwen3_vl.video_processing_qwen3_vl.Qwen3VLVideoProcessor"),
)
