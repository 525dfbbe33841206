"""transformers' image processors, alone or in a combined one.

transformers' own code merges and validates the keyword arguments, once for equal values, and fetches and flattens the
images. Only the conversion, resizing and tiling are replaced.
"""

import contextlib
import copy
import enum
import functools
import itertools
import pickle
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from avkernels.dispatch.backend import get_forced_backend
from avkernels.dispatch.resize import should_resize_on
from avkernels.integrations.hosts.transformers.processor_samples import build_image_samples
from avkernels.integrations.patch import get_installation, get_requested_dtype
from avkernels.integrations.registry import Context, Method, Patch, load_patches
from avkernels.kernels.resize_plan import PlanningError
from avkernels.kernels.torch_compat import is_transformed
from avkernels.nn.layer_check import LayerSpec, get_class_path
from avkernels.ops.processor.callers import iterate_caller_variables
from avkernels.ops.processor.families import anyres
from avkernels.ops.processor.host_settings import (
    detect_release_settings,
    get_host_settings,
    get_size_limit,
    translate_settings,
)
from avkernels.ops.processor.inputs import describe_rgb_tensors, infer_rgb_format, parse_image
from avkernels.ops.processor.planning import split_samples
from avkernels.ops.processor.processor import Device, ResizedBatch, resize_batch, select_device
from avkernels.ops.processor.settings import FAMILIES, FAMILY_OF_CLASS, ProcessorConfig, make_config
from avkernels.ops.validation import check_choice

_METHOD_NAME = "_preprocess_image_like_inputs"
_MAX_CACHED_VALUES = 128
_cached_values: dict[tuple[Hashable, bytes], Any] = {}


class MergedKwargs(dict[str, Any]):
    config: ProcessorConfig | None = None  # parsed at first use


def _accepts_call(processor: Any, *args: Any, **kwargs: Any) -> bool:
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed()
    return not is_traced and torch.get_default_dtype() is torch.float32


def accepts_media(processor: Any, *args: Any, **kwargs: Any) -> bool:
    """Without a GPU, a forced backend or a dtype to convert to, skip even the eligibility check."""
    has_effect = (
        torch.cuda.is_initialized()
        or torch.cuda.is_available()
        or get_forced_backend()
        or get_requested_dtype(processor)
    )
    return bool(has_effect) and _accepts_call(processor)


def _preprocess_with_cached_kwargs(context: Context, processor: Any, images: Any, **kwargs: Any) -> Any:
    """transformers validates and merges the same arguments on every call, which takes longer than one resize."""

    def merge_kwargs() -> MergedKwargs:
        probe = copy.copy(processor)
        setattr(probe, _METHOD_NAME, lambda images, **merged: merged)
        return MergedKwargs(copy.deepcopy(host_class.preprocess(probe, images, **kwargs)))

    host_class = get_host_class(processor)
    arguments = get_size_limit(host_class), kwargs
    merged = get_merged_kwargs(processor, processor._valid_kwargs_names, arguments, merge_kwargs)
    return _process_batch(context, processor, images, None, merged)


def get_merged_kwargs[Value](
    processor: Any, names: Collection[str], arguments: Any, merge: Callable[[], Value]
) -> Value:
    """Return `merge()`, which may depend on `arguments` and on the attributes of `processor` with these `names`."""
    values = list(map(getattr, itertools.repeat(processor), names, itertools.repeat(None)))
    scope: Any = type(processor), processor.valid_kwargs, *names
    return _get_cached_value(scope, (values, arguments), merge)


def _preprocess_images(
    context: Context, processor: Any, images: Any, batch_num_images: Any = None, **kwargs: Any
) -> Any:
    """`batch_num_images` is passed by OneVision only."""
    return _process_batch(context, processor, images, batch_num_images, MergedKwargs(kwargs))


def _process_batch(context: Context, processor: Any, images: Any, batch_num_images: Any, kwargs: MergedKwargs) -> Any:
    family_name = FAMILY_OF_CLASS[get_host_class(processor).__name__]
    if (batch_num_images is None) == (family_name == "llava_onevision"):
        return NotImplemented
    family = FAMILIES[family_name]
    if can_skip_loading(processor.fetch_images, images, 3):
        structure = [images] if family.is_nested else images
    else:
        structure = processor._prepare_images_structure(images)
    if family.is_nested:
        images, sample_sizes = [image for sample in structure for image in sample], list(map(len, structure))
    else:
        images, sample_sizes = structure, [1] * len(structure) if batch_num_images is None else batch_num_images
    required_device, dtype = find_caller_constraints(context.dtype)
    device, as_arrays = find_output_device(kwargs.get("device"), images), returns_arrays(processor, kwargs)
    if device is not None and should_resize_on(device):
        output_dtype = (get_array_dtype(dtype) if as_arrays else dtype) or torch.float32
        if batch := _try_resizing(processor, family_name, images, sample_sizes, kwargs, output_dtype, device):
            return make_batch_feature(batch, required_device, kwargs.get("return_tensors"), as_arrays, family.list_keys)
    if _get_unsupported_setting(processor):  # reported as not replaced, so the device and dtype do not change either
        device = dtype = required_device = None
    converted = [processor.process_image(image, **kwargs) for image in images]
    if family.is_nested:
        converted = split_samples(converted, sample_sizes)
    outputs = processor._preprocess(converted, *([] if batch_num_images is None else [batch_num_images]), **kwargs)
    target = device if required_device is None else required_device
    outputs["pixel_values"] = convert_pixel_values(outputs["pixel_values"], target, dtype)
    for key in outputs.keys() & family.device_keys:
        outputs[key] = convert_pixel_values(outputs[key], target, None)
    return outputs


def can_skip_loading(method: Any, inputs: Any, ndim: int) -> bool:
    """Return whether `method` is transformers' own and `inputs` a list of tensors, which it only inspects."""
    is_tensor_list = type(inputs) is list and set(map(type, inputs)) == {Tensor} and inputs[0].ndim == ndim
    return is_tensor_list and getattr(method, "__globals__", {}).get("__name__", "").startswith("transformers.")


def find_caller_constraints(dtype: torch.dtype | None) -> tuple[Device, torch.dtype | None]:
    """Return the device that the calling combined processor needs, if any, and `dtype` unless it needs float32.

    That processor may not be accelerated, so its arguments are read from its frame.
    """
    for variables in iterate_caller_variables("transformers.", "merged_kwargs"):
        combined, kwargs = variables.get("self"), variables["merged_kwargs"]
        class_names = {cls.__name__ for cls in type(combined).__mro__}
        if "InternVLProcessor" in class_names and variables.get("videos") is not None:  # concatenates tiles and frames
            return _get_frames_device(combined, variables["videos"], kwargs.get("videos_kwargs", {})), None
        if kwargs.get("text_kwargs", {}).get("return_tensors") == "np":  # converts every output to an array
            return "cpu", get_array_dtype(dtype)
        if "LlavaNextVideoProcessor" in class_names:  # converts a tile to an array, to read its size
            return None, get_array_dtype(dtype)
    return None, dtype


def _get_frames_device(combined: Any, videos: Any, kwargs: Mapping[str, Any]) -> Device:
    if (requested := kwargs.get("device", getattr(combined.video_processor, "device", None))) is not None:
        return requested
    while isinstance(videos, list | tuple) and videos:
        videos = videos[0]
    return videos.device if isinstance(videos, Tensor) else "cpu"


def _try_resizing(
    processor: Any,
    family: str,
    images: Sequence[Any],
    sample_sizes: Sequence[int],
    kwargs: MergedKwargs,
    dtype: torch.dtype,
    device: torch.device,
) -> ResizedBatch | None:
    """Return None, before any launch, unless the kernels reproduce the original code for these arguments."""
    if not images or sum(sample_sizes) != len(images):
        return None
    if FAMILIES[family].is_nested and not sample_sizes[-1] and processor.backend != "pil":
        return None  # the original code drops trailing empty samples from some of its outputs
    try:
        config = kwargs.config = kwargs.config or make_host_config(
            processor, family, {**kwargs, **detect_release_settings(get_host_class(processor))}
        )
        parsed = describe_rgb_tensors(images, config.input_data_format, device) or [
            _parse_host_image(processor, image, index, config, kwargs) for index, image in enumerate(images)
        ]
    except (TypeError, ValueError):
        return None
    with contextlib.suppress(PlanningError):
        return resize_batch(parsed, sample_sizes, config, dtype, device)
    return None


def make_host_config(processor: Any, family: str, kwargs: Mapping[str, Any]) -> ProcessorConfig:
    """Raise ValueError also for values that AnyResProcessor accepts but that mean something else to transformers."""
    settings = translate_settings(get_host_class(processor), processor.backend, kwargs)
    settings.pop("device", None)
    check_choice("return_tensors", settings.pop("return_tensors", None), ("pt", "np", None))
    arguments = settings, processor.image_mean
    return _get_cached_value(family, arguments, lambda: _parse_host_settings(family, *arguments))


def _get_cached_value[Value](scope: Hashable, settings: Any, compute: Callable[[], Value]) -> Value:
    try:  # the settings are mutable and unhashable, and equal values of other types are not equivalent
        key = scope, pickle.dumps(settings)
    except (AttributeError, TypeError, pickle.PicklingError):
        return compute()
    if (value := _cached_values.get(key)) is None:
        if len(_cached_values) >= _MAX_CACHED_VALUES:
            _cached_values.clear()
        value = _cached_values[key] = compute()
    return value


def _parse_host_settings(family: str, settings: Mapping[str, Any], padding_mean: Any) -> ProcessorConfig:
    for name, types, is_used in (
        ("resample", (int, enum.Enum), True),
        ("image_grid_pinpoints", list, "image_grid_pinpoints" in FAMILIES[family].defaults),
        ("rescale_factor", float, settings.get("do_rescale")),
    ):
        if is_used and not isinstance(settings.get(name), types):
            raise ValueError(f"{name}={settings.get(name)!r} is not supported: its type must be {types}")
    return make_config(family, settings, padding_mean, may_reorder=False)


def _parse_host_image(
    processor: Any, image: Any, index: int, config: ProcessorConfig, kwargs: Mapping[str, Any]
) -> Any:
    """Return `parse_image`'s result. Forms whose meaning depends on the release are converted by transformers first."""
    if isinstance(image, Tensor | np.ndarray):
        if image.dtype not in (torch.uint8, np.dtype(np.uint8)):
            raise TypeError(f"images[{index}] has dtype {image.dtype}")
        is_unambiguous = type(image) in (Tensor, np.ndarray) and image.ndim == 3 and bool(infer_rgb_format(image.shape))
    else:
        is_unambiguous = config.input_data_format is None and (config.convert_rgb or image.mode == "RGB")
    data_format = config.input_data_format
    if not is_unambiguous:
        image, data_format = processor.process_image(image, **kwargs), "channels_first"
        if type(image) not in (Tensor, np.ndarray) or image.ndim != 3 or image.shape[0] != 3:
            raise TypeError(f"images[{index}] is not converted to three channels")
    if isinstance(image, Tensor) and not (image.is_cpu or image.is_cuda):
        raise TypeError(f"images[{index}] is on {image.device}")
    return parse_image(image, index, data_format, config.convert_rgb)


def make_batch_feature(
    batch: ResizedBatch, device: Device, return_tensors: Any, as_arrays: bool, list_keys: Sequence[str] = ()
) -> Any:
    """Move the results to `device` unless it is None."""
    from transformers.image_processing_base import BatchFeature

    if device is not None:
        batch = batch._replace(values=batch.values.to(device))
    outputs = batch.make_outputs(return_tensors is not None, as_arrays)
    tensor_type = return_tensors if isinstance(outputs.get("pixel_values"), list) else None  # transformers may raise
    return BatchFeature(outputs, tensor_type, list(list_keys) or None)


def convert_pixel_values(values: Any, device: Device, dtype: torch.dtype | None) -> Any:
    """Give a result of the original code the device and dtype that the kernels' result would have had."""
    if isinstance(values, list):
        return [convert_pixel_values(item, device, dtype) for item in values]
    if isinstance(values, Tensor):
        return values.to(device=device if values.is_cpu else None, dtype=dtype if values.is_floating_point() else None)
    if isinstance(values, np.ndarray) and values.dtype.kind == "f" and get_array_dtype(dtype) is torch.float16:
        return values.astype(np.float16)
    return values


def get_array_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    return None if dtype is torch.bfloat16 else dtype  # NumPy has no bfloat16


def returns_arrays(processor: Any, kwargs: Mapping[str, Any]) -> bool:
    return_tensors = kwargs.get("return_tensors")
    return return_tensors == "np" or (return_tensors != "pt" and processor.backend == "pil")


def find_output_device(requested: Any, images: Sequence[Any] = ()) -> torch.device | None:
    """Return None if `requested` is neither the CPU nor a usable GPU."""
    try:
        return select_device(requested, images)
    except (AssertionError, RuntimeError, TypeError, ValueError):  # a CPU build of PyTorch raises AssertionError
        return None


@functools.cache
def _find_host_class(cls: Any) -> Any:
    return [base for base in cls.__mro__ if get_class_path(base) in load_patches()][-1]


def get_host_class(processor: Any) -> Any:
    return _find_host_class(processor.__class__)


def _get_unsupported_setting(processor: Any) -> str | None:
    try:
        make_host_config(processor, FAMILY_OF_CLASS[get_host_class(processor).__name__], get_host_settings(processor))
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def _call_internvl(
    context: Context, processor: Any, images: Any = None, text: Any = None, videos: Any = None, **kwargs: Any
) -> Any:
    """With videos, the original code concatenates float32 tiles and frames on the frames' device. Convert that."""
    installation, image_processor = get_installation(processor), processor.image_processor
    if videos is None or installation is None or get_installation(image_processor) is None:
        return NotImplemented
    outputs = installation.original.__call__(processor, images, text, videos, **kwargs)
    requested = (kwargs.get("images_kwargs") or {}).get("device", kwargs.get("device", image_processor.device))
    if "pixel_values" in outputs:
        device, dtype = find_output_device(requested), get_requested_dtype(image_processor)
        outputs["pixel_values"] = convert_pixel_values(outputs["pixel_values"], device, dtype)
    return outputs


def _make_image_processor_patch(class_name: str) -> Patch:
    is_pil = class_name.endswith("Pil")
    package = FAMILIES[FAMILY_OF_CLASS[class_name]].host_classes[class_name.removesuffix("Pil")]
    target = f"transformers.models.{package}.image_processing_{'pil_' * is_pil}{package}.{class_name}"
    spec = LayerSpec(target, variables=None, delegated=("fetch_images",))
    # Pillow's weights have more bits than the AnyRes families': 2 levels of a normalised maximum of 2.
    tolerance = 0.016 if is_pil and FAMILY_OF_CLASS[class_name] in anyres.FAMILIES else 1e-5
    method = Method(_preprocess_images, spec, build_image_samples, accepts_media, tolerance)
    methods = {_METHOD_NAME: (method := replace(method, check_defaults=_get_unsupported_setting))}
    if FAMILY_OF_CLASS[class_name] != "llava_onevision":  # whose `preprocess` also reads the images
        build_samples = functools.partial(build_image_samples, passes_settings=False)
        methods["preprocess"] = replace(method, run=_preprocess_with_cached_kwargs, build_samples=build_samples)
    return Patch(target, methods)


PATCHES = (
    *map(_make_image_processor_patch, FAMILY_OF_CLASS),
    Patch(
        "transformers.models.internvl.processing_internvl.InternVLProcessor",
        {"__call__": Method(_call_internvl, None, accepts=_accepts_call)},
    ),
)
