"""What the families' planners share. Sizes are rows of (height, width), and a planner is vectorised over a batch.

A planner's floating-point arithmetic is that of transformers, since its sizes decide the number of tokens.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from avkernels.kernels.resize_plan import (
    FIELD_OFFSETS,
    JOB,
    MAX_JOB_SPAN,
    BatchLayout,
    JobColumns,
    PlanningError,
    SourceImages,
    TargetFormat,
    compute_spans,
    lay_out_weights,
    make_matrix,
)

# A horizontal first pass with a larger result would take a CPU gigabytes and minutes, so the vertical pass runs first.
MAX_INTERMEDIATE_PIXELS = 1 << 30


class Resampling(NamedTuple):
    """Without `may_reorder`, an image above MAX_INTERMEDIATE_PIXELS raises PlanningError."""

    filter_radius: int
    weight_size: int
    resize_like: str
    may_reorder: bool


class BatchPlan(NamedTuple):
    """Each stage is one launch. A stage before the last stores uint8 images, one for each job, which the next reads.

    `make_outputs(values, stack)` takes the last stage's 1-D target. With `stack` it returns what transformers does for
    return_tensors="pt", and otherwise for None. Plans are cached, so it returns new objects.
    """

    stages: tuple[BatchLayout, ...]
    make_outputs: Callable[[Tensor, bool], dict[str, Any]]


class Planner(Protocol):
    """A family's validated settings, which are hashable."""

    def __hash__(self) -> int: ...

    @property
    def resampling(self) -> Resampling: ...

    def plan_batch(self, sizes: np.ndarray, sample_sizes: tuple[int, ...]) -> BatchPlan: ...


class Family(NamedTuple):
    """How a family is configured, and how it appears in transformers.

    | field | meaning |
    |---|---|
    | `host_classes` | the model package of each torchvision-backed class; its Pillow-backed twin ends in "Pil" |
    | `defaults` | the settings beside, or instead of, those that all families have |
    | `is_nested` | a flat list is one sample, and a sample may be empty |
    | `device_keys`, `list_keys` | the outputs that lie on the device of the pixels, and those that are always lists |
    """

    host_classes: Mapping[str, str]
    defaults: Mapping[str, Any]
    make_planner: Callable[[Mapping[str, Any], Resampling], Planner]
    can_skip_resize: bool = False
    is_nested: bool = False
    device_keys: tuple[str, ...] = ()
    list_keys: tuple[str, ...] = ()


@functools.lru_cache(maxsize=64, typed=True)
def plan_batch(planner: Planner, sizes: tuple[int, ...], sample_sizes: tuple[int, ...]) -> BatchPlan:
    """`sizes` has the height and width of each image in turn."""
    return planner.plan_batch(make_matrix(sizes, 2), sample_sizes)


def make_job(**fields: Any) -> np.ndarray:
    """Return an array of one job, as a template for `make_jobs`."""
    job = np.zeros(1, JOB)
    for name, value in {"frame_count": 1, **fields}.items():
        job[name] = value
    return job


_DEFAULT_JOB = make_job()


def make_jobs(sizes: np.ndarray, image_indices: Any = None, template: np.ndarray = _DEFAULT_JOB) -> np.ndarray:
    """Return a job for each of `image_indices`, by default one for each image, that reads the whole image."""
    count = len(sizes if image_indices is None else image_indices)
    jobs = template.repeat(count)
    jobs["image_index"] = np.arange(count) if image_indices is None else image_indices
    jobs["source_size"] = jobs["padded_size"] = sizes if image_indices is None else sizes.take(image_indices, 0)
    return jobs


def compute_areas(sizes: np.ndarray) -> np.ndarray:
    return sizes[..., 0] * sizes[..., 1]


def get_vector_width(length: int) -> int:
    """Return the widest vector that divides a contiguous run of `length` elements."""
    return min(length & -length, 4)


def set_tile_layout(jobs: np.ndarray, tile_size: int) -> TargetFormat:
    """Cut each canvas into (3, tile_size, tile_size) tiles, row by row."""
    jobs["tile_size"] = jobs["patch_size"] = tile_size
    jobs["tile_stride"], jobs["pixel_stride"] = 3 * tile_size**2, (tile_size, 1)
    jobs["tile_stride"][:, 0] = 3 * tile_size * jobs["canvas_size"][:, 1]
    return TargetFormat(tile_size**2, get_vector_width(tile_size))


def pad_to_offsets(jobs: np.ndarray, offsets: np.ndarray, element_count: int) -> np.ndarray:
    """Return jobs that `make_stage` starts at the ascending `offsets`, with zeros in the gaps."""
    if offsets[0]:
        jobs, offsets = np.concatenate((jobs[:1], jobs)), np.append(0, offsets)
        jobs["canvas_size"][0] = 0
    jobs["zero_count"] = (
        np.concatenate((offsets[1:], (element_count,))) - offsets - 3 * compute_areas(jobs["canvas_size"])
    )
    return jobs


def make_intermediate_stage(sizes: np.ndarray, resized_sizes: np.ndarray, resampling: Resampling) -> BatchLayout:
    """Resize each image to interleaved uint8 pixels, in rows that are padded to whole vectors."""
    jobs = make_jobs(sizes)
    jobs["resized_size"] = resized_sizes
    jobs["canvas_size"] = jobs["tile_size"] = jobs["patch_size"] = (resized_sizes + (0, 3)) & (-1, -4)
    jobs["pixel_stride"] = 3
    jobs["pixel_stride"][:, 0] = 3 * jobs["canvas_size"][:, 1]
    return make_stage(jobs, TargetFormat(1, 4), resampling)


def describe_intermediates(levels: Tensor, stage: BatchLayout) -> SourceImages:
    """Return the images in `levels`, the target of a result of `make_intermediate_stage`."""
    jobs, start = stage.jobs, levels.data_ptr()
    words: list[int] = []
    for offset, strides in zip(jobs["target_offset"].tolist(), jobs["pixel_stride"].tolist(), strict=True):
        words += start + offset, 0, 1, *strides
    return SourceImages([levels] * len(jobs), words, jobs["resized_size"].ravel().tolist())


def make_stage(
    jobs: np.ndarray, target: TargetFormat, resampling: Resampling, element_count: int | None = None
) -> BatchLayout:
    """Select each job's pass order, and lay out its weights.

    Without `element_count`, store each job's contiguous elements and zeros after those of the job before it.
    """
    table = JobColumns(jobs)
    areas = operator.mul(*table.get_pair("canvas_size")) * table.columns[FIELD_OFFSETS["frame_count"]]
    if element_count is None:
        counts = 3 * target.copy_count * areas + table.columns[FIELD_OFFSETS["zero_count"]]
        element_count = table.write_offsets("target_offset", counts)
    if element_count > MAX_JOB_SPAN and (span := int(compute_spans(jobs).max())) > MAX_JOB_SPAN:
        raise PlanningError(f"one image's output spans {span:,} elements, which exceeds the limit of {MAX_JOB_SPAN:,}")
    table.columns[FIELD_OFFSETS["first_axis"]] = _is_vertical_first(table, resampling) ^ True
    weight_bytes = lay_out_weights(table, resampling.filter_radius, resampling.weight_size)
    table.store_columns()
    pixel_count = areas if table.is_scalar else int(np.add.reduce(areas))
    return BatchLayout(jobs, target, *resampling[:2], pixel_count, element_count, weight_bytes)


def check_sizes(is_valid: np.ndarray, sizes: np.ndarray, reason: str) -> None:
    """Raise PlanningError for the first image whose entry or row of `is_valid` has a False."""
    if not is_valid.flat[position := is_valid.argmin()]:
        index = position * len(is_valid) // is_valid.size
        raise make_size_error(index, *sizes[index], reason=reason)


def make_size_error(index: Any, height: int, width: int, *, reason: str) -> PlanningError:
    return PlanningError(f"images[{index}] has size {height} x {width}; {reason}")


def convert_integers(values: Any, stack: bool) -> Any:
    """Return a new int64 tensor on the host if `stack`, and otherwise a list."""
    array = np.array(values, np.int64)
    return torch.from_numpy(array) if stack else array.tolist()


def stack_on_device(rows: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Return integer arrays of one shape, or the rows of one array, as a tensor, with no synchronisation."""
    shape, is_pinned = (len(rows), *rows[0].shape), device.type == "cuda"
    stacked = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=is_pinned)
    np.concatenate(rows, out=stacked.numpy().reshape(-1, *shape[2:]))
    return stacked.to(device, non_blocking=True)


def split_samples(values: list[Any], sample_sizes: Sequence[int]) -> list[list[Any]]:
    """Group one value for each image by sample."""
    iterator = iter(values)
    return [list(itertools.islice(iterator, size)) for size in sample_sizes]


def _is_vertical_first(table: JobColumns, resampling: Resampling) -> Any:
    """The two pass orders differ by up to 30 levels at sharp edges. Pillow changed its order in 12.2 and in 13.0."""
    (heights, widths), (resized_heights, resized_widths) = table.get_pair("padded_size"), table.get_pair("resized_size")
    exceeds_limit = heights * resized_widths > MAX_INTERMEDIATE_PIXELS
    if not resampling.may_reorder and (exceeds_limit if table.is_scalar else np.count_nonzero(exceeds_limit)):
        raise PlanningError(f"the horizontal pass exceeds the limit of {MAX_INTERMEDIATE_PIXELS:,} pixels")
    if resampling.resize_like != "pillow" or _get_pillow_version() < (12, 2):
        return exceeds_limit
    reduction = heights - resized_heights
    is_tall = heights > 100 * widths if _get_pillow_version() < (13, 0) else reduction > 2 * (widths - resized_widths)
    return exceeds_limit | (is_tall & (reduction > 0))


@functools.cache
def _get_pillow_version() -> tuple[int, ...]:
    import PIL

    return tuple(map(int, PIL.__version__.split(".")[:2]))
