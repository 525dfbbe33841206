"""Cut images into a grid of normalised tiles and an area-average thumbnail."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from avkernels.dispatch.anyres import Statistic, make_empty_outputs, plan_split
from avkernels.dispatch.backend import Gpu
from avkernels.dispatch.explain import register_explainable
from avkernels.dispatch.plan import Plan
from avkernels.kernels.problems.anyres import SplitProblem
from avkernels.kernels.reference import anyres as reference
from avkernels.ops.operator import Operator
from avkernels.ops.validation import FLOAT_DTYPES, check_choice, check_tensor


class SplitArguments(NamedTuple):
    """The per-channel numbers apply where the tensor `mean` or `std` is None."""

    pixels: Tensor
    mean: Tensor | None
    std: Tensor | None
    mean_r: float
    mean_g: float
    mean_b: float
    std_r: float
    std_g: float
    std_b: float
    gh: int
    gw: int
    dtype: torch.dtype


@register_explainable
def any_res_image_split(
    pixels: Tensor, mean: Statistic, std: Statistic, gh: int, gw: int, *, dtype: torch.dtype = torch.bfloat16
) -> tuple[Tensor, Tensor]:
    """(pixels / 255 - mean) / std as row-major tiles, (B, gh * gw, 3, P, P), and a thumbnail, (B, 3, P, P).

    Each thumbnail pixel is the exact mean of a gh x gw box. That is not the resized thumbnail which LLaVA and
    InternVL were trained on: `AnyResProcessor` makes theirs.

    Args:
        pixels: (B, gh * P, gw * P, 3) uint8.
        mean, std: three numbers each, or a (3,) tensor on the pixels' device.
        gh, gw: the grid's height and width, in tiles.
        dtype: of both outputs: bfloat16, float16 or float32. The arithmetic is fp32, rounded once.
    """
    (mean_tensor, mean_values), (std_tensor, std_values) = _split_statistic(mean), _split_statistic(std)
    return _operator((pixels, mean_tensor, std_tensor), (mean_values, std_values, gh, gw, dtype))


def _split_statistic(statistic: Any) -> tuple[Tensor | None, Any]:
    """Return (tensor, None) or (None, values), with a list as a tuple so that it can be hashed."""
    if isinstance(statistic, Tensor):
        return statistic, None
    return None, tuple(statistic) if type(statistic) is list else statistic


def _parse_arguments(
    pixels: Tensor, mean: Any, std: Any, mean_values: Any, std_values: Any, gh: Any, gw: Any, dtype: torch.dtype
) -> SplitArguments:
    mean_values = _parse_values("mean", mean_values) if mean is None else (0.0, 0.0, 0.0)
    std_values = _parse_values("std", std_values) if std is None else (0.0, 0.0, 0.0)
    grid = _parse_grid_size("gh", gh), _parse_grid_size("gw", gw)
    return SplitArguments._make((pixels, mean, std, *mean_values, *std_values, *grid, dtype))


def _validate_arguments(arguments: SplitArguments) -> SplitArguments:
    pixels, mean, std, *_, gh, gw, dtype = arguments
    check_tensor("pixels", pixels, ("B", "H", "W", 3), (torch.uint8,))
    check_choice("dtype", dtype, FLOAT_DTYPES[:3])
    height, width = pixels.shape[1:3]
    if height % gh != 0 or width != height // gh * gw:
        raise ValueError(
            f"pixels must be gh * P high and gw * P wide for one tile size P; got {height} x {width} for a "
            f"{gh} x {gw} grid. Resize or pad the images first"
        )
    for name, tensor in (("mean", mean), ("std", std)):
        if tensor is not None:  # its values are not checked, since reading them would synchronize with the GPU
            check_tensor(name, tensor, (3,), FLOAT_DTYPES, pixels.device)
    return arguments


def _parse_grid_size(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt | np.integer):
        raise TypeError(f"{name} must be an int; got {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1; got {value}")
    return int(value) if isinstance(value, np.integer) else value


def _parse_values(name: str, value: Any) -> tuple[float, float, float]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, tuple | list) or not all(isinstance(v, float | numbers.Real) for v in value):
        raise TypeError(f"{name} must be a tensor or a sequence of three numbers; got {value!r}")
    if len(value) != 3 or not all(-math.inf < v < math.inf for v in value):
        raise ValueError(f"{name} must hold three finite numbers, one for each channel; got {value!r}")
    if name == "std" and any(v == 0 for v in value):
        raise ValueError(f"std must not be zero; got {value!r}")
    return float(value[0]), float(value[1]), float(value[2])


def _get_values(arguments: SplitArguments) -> tuple[Statistic, Statistic]:
    return (arguments.mean_r, arguments.mean_g, arguments.mean_b), (arguments.std_r, arguments.std_g, arguments.std_b)


def _make_plan(arguments: SplitArguments, gpu: Gpu | None) -> Plan:
    pixels, *_, gh, gw, dtype = arguments
    is_contiguous = pixels.is_contiguous()
    is_aligned = pixels.data_ptr() % 8 == 0 or not is_contiguous  # a contiguous copy is aligned
    problem = SplitProblem(pixels.shape[0], pixels.shape[1] // gh, gh, gw, dtype, is_aligned, is_contiguous)
    return plan_split(problem, *_get_values(arguments), gpu)


def _run_reference(arguments: SplitArguments) -> tuple[Tensor, Tensor]:
    (pixels, mean, std, *_, gh, gw, dtype), (mean_values, std_values) = arguments, _get_values(arguments)
    return reference.split_images(
        pixels, mean_values if mean is None else mean, std_values if std is None else std, gh, gw, dtype
    )


_operator = Operator(
    "any_res_image_split",
    SplitArguments,
    parse=_parse_arguments,
    validate=_validate_arguments,
    plan=_make_plan,
    fake=lambda arguments: make_empty_outputs(arguments.pixels, arguments.gh, arguments.gw, arguments.dtype),
    reference=_run_reference,
    output_count=2,
    typed=True,
)
