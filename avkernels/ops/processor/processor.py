"""The image processors of vision-language models, on the GPU."""

import contextlib
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.backend import Gpu, get_gpu_info
from avkernels.dispatch.explain import Explanation, make_explainer_decorator
from avkernels.dispatch.resize import plan_resize, resize_images
from avkernels.kernels.resize_plan import ColorParams, SourceImages
from avkernels.ops.processor.callers import does_data_loader_need_cpu
from avkernels.ops.processor.host_settings import read_settings
from avkernels.ops.processor.inputs import describe_images, describe_rgb_tensors, flatten_images, parse_image
from avkernels.ops.processor.planning import BatchPlan, describe_intermediates, plan_batch
from avkernels.ops.processor.settings import FAMILIES, ProcessorConfig, make_config
from avkernels.ops.processor.upload import upload_images
from avkernels.ops.validation import check_choice

type Device = torch.device | str | int | None

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_LEVEL_COLORS = ColorParams((1.0,) * 3, (0.0,) * 3, (0,) * 3)


class ResizedBatch(NamedTuple):
    """`values` is the 1-D target of the plan's last stage."""

    values: Tensor
    plan: BatchPlan

    def make_outputs(self, stack: bool, as_arrays: bool) -> dict[str, Any]:
        """Return the family's outputs, with NumPy arrays instead of tensors if `as_arrays`."""
        outputs = self.plan.make_outputs(self.values.cpu() if as_arrays else self.values, stack)
        return {key: _convert_to_arrays(value) for key, value in outputs.items()} if as_arrays else outputs


class AnyResProcessor:
    """Resize, pad, tile and normalise a batch of images of any sizes, as transformers' processors do.

    `family` is "qwen2_vl", "gemma3", "gemma4", "idefics3" (also SmolVLM), "minicpm_v", "mllama", "llava_next",
    "llava_onevision" or "internvl" (also GOT-OCR2). The settings have transformers' names and meanings; the LLaVA
    families need `image_grid_pinpoints`. An unsupported setting raises ValueError. `device`
    defaults to that of the first image on a GPU, else the current GPU, else the CPU. In a DataLoader with workers or
    `pin_memory`, host images stay on the CPU.
    """

    def __init__(
        self,
        family: str,
        *,
        size: Any,
        image_mean: float | Sequence[float] | None,
        image_std: float | Sequence[float] | None,
        dtype: torch.dtype = torch.float32,
        device: Device = None,
        **settings: Any,
    ) -> None:
        check_choice("family", family, tuple(FAMILIES))
        check_choice("dtype", dtype, _DTYPES)
        self.family, self.dtype, self.device = family, dtype, device
        self._settings = {"size": size, "image_mean": image_mean, "image_std": image_std, **settings}
        self._config = make_config(family, self._settings, image_mean)
        self._container: type = dict

    @classmethod
    def from_processor(cls, processor: Any, **overrides: Any) -> "AnyResProcessor":
        """Copy the current settings of a transformers image processor. Calls to the result return a BatchFeature."""
        family, settings = read_settings(processor)
        from transformers.image_processing_base import BatchFeature

        instance = cls(family, **(settings | overrides))
        instance._container = BatchFeature
        return instance

    def __call__(
        self,
        images: Any,
        *,
        return_tensors: str | None = "pt",
        dtype: torch.dtype | None = None,
        device: Device = None,
        **overrides: Any,
    ) -> MutableMapping[str, Any]:
        """Return `pixel_values` on the device, and the family's sizes or counts on the host, with no synchronisation.

        `images` is a Pillow image, a uint8 array or tensor (HW, HWC, CHW or a batch), or a flat or nested list of them.
        `overrides` replace settings for this call. `return_tensors` may also be "np", or None for lists.
        """
        dtype = self.dtype if dtype is None else dtype
        check_choice("dtype", dtype, _DTYPES)
        check_choice("return_tensors", return_tensors, ("pt", "np", None))
        if return_tensors == "np" and dtype == torch.bfloat16:
            raise ValueError('return_tensors="np" cannot hold dtype torch.bfloat16')
        config = self._config
        if overrides:
            config = make_config(self.family, self._settings | overrides, self._settings["image_mean"])
        images, sample_sizes = flatten_images(images, FAMILIES[self.family].is_nested)
        data_format, convert_rgb = config.input_data_format, config.convert_rgb
        device = select_device(self.device if device is None else device, images)
        images = describe_rgb_tensors(images, data_format, device) or [
            parse_image(image, index, data_format, convert_rgb) for index, image in enumerate(images)
        ]
        batch = resize_batch(images, sample_sizes, config, dtype, device)
        outputs = batch.make_outputs(stack=return_tensors is not None, as_arrays=return_tensors == "np")
        if return_tensors is not None and isinstance(outputs["pixel_values"], list):
            tile_counts = list(map(len, outputs["pixel_values"]))
            raise ValueError(
                f"with do_pad=False the images have from {min(tile_counts)} to {max(tile_counts)} tiles, "
                "which cannot be stacked; pass return_tensors=None"
            )
        return self._container(outputs)

    preprocess = __call__

    def __repr__(self) -> str:
        return f"AnyResProcessor({self.family!r}, size={self._settings['size']}, dtype={self.dtype})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if vars(self).pop("_recipe", None) is not None:  # the config in pickles of release 0.1.0
            self._config = make_config(self.family, self._settings, self._settings["image_mean"])


def resize_batch(
    images: SourceImages | list[Any],
    sample_sizes: Sequence[int],
    config: ProcessorConfig,
    dtype: torch.dtype,
    device: torch.device,
) -> ResizedBatch:
    """Plan the resizes and launch them. A list holds results of `parse_image`, which are uploaded to `device` first."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device.index):
            return resize_batch(images, sample_sizes, config, dtype, device)
    if isinstance(images, list):  # loading can rotate a Pillow image, so its size is read afterwards
        images = describe_images(upload_images(images, device, config.transparency))
    plan = plan_batch(config.planner, tuple(images.sizes), tuple(sample_sizes))
    for stage in plan.stages[:-1]:
        levels = torch.empty(stage.element_count, dtype=torch.uint8, device=device)
        resize_images(images, stage, _LEVEL_COLORS, levels)
        images = describe_intermediates(levels, stage)
    values = torch.empty(plan.stages[-1].element_count, dtype=dtype, device=device)
    resize_images(images, plan.stages[-1], config.colors, values)
    return ResizedBatch(values, plan)


def select_device(requested: Device, images: Sequence[Any] = ()) -> torch.device:
    """Return `requested` with an index, or if it is None the default that AnyResProcessor documents."""
    if requested is None:
        for image in images:
            if isinstance(image, Tensor) and image.is_cuda:
                return image.device
        if torch.cuda.is_available() and not does_data_loader_need_cpu():
            with contextlib.suppress(RuntimeError):  # a forked process cannot initialise CUDA
                return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")
    device = torch.device(requested)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device must be a CUDA GPU or the CPU; got {device}")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _convert_to_arrays(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_convert_to_arrays, value))
    return value.numpy() if isinstance(value, Tensor) else value


@make_explainer_decorator(AnyResProcessor)
def _explain_processor(target: Gpu | None, processor: AnyResProcessor) -> Explanation:
    gpu = target or get_gpu_info(select_device(processor.device))
    weight_size, has_intermediates = processor._config.planner.resampling.weight_size, processor.family == "idefics3"
    return plan_resize(gpu, processor.dtype, weight_size, has_intermediates=has_intermediates).explanation
