"""Sizes at which CTAs take many tiles, and at which 32-bit offsets and grid limits overflow."""

import dataclasses
from unittest import mock

import pytest
import torch

from avkernels import ConformerOptions, conformer_conv_module
from avkernels.dispatch.backend import get_gpu_info
from avkernels.kernels.hopper.conformer.config import MAX_TAPS
from avkernels.ops.operator import clear_launcher_cache
from tests.assertions import assert_same_bits, call_with_poisoned_memory, require_gpu_memory
from tests.conformer.oracle import assert_close, check_conformer, compute_expected, make_inputs

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", [pytest.param("hopper", marks=pytest.mark.hopper), "triton"], indirect=True),
]


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1500, 1024, 31),
        (48, 1500, 1024, 31),
        (32, 3000, 1024, 31),
        (64, 1500, 768, 31),
        (40, 2000, 1024, 31),
        (96, 1500, 640, 31),
    ],
    ids=str,
)
def test_benchmark_shapes(shape, half, device):
    inputs, options = make_inputs(*shape, half, device), ConformerOptions(residual=shape[0] != 48)
    y = call_with_poisoned_memory(conformer_conv_module, **inputs, options=options)
    for x, part in zip(inputs["x"].split(16), y.split(16), strict=True):
        assert_close(part, compute_expected(**inputs | {"x": x}, options=options))


def test_time_major_batch_with_lengths(half, device):
    inputs = make_inputs(70, 375, 640, 9, half, device)
    inputs["x"] = inputs["x"].transpose(0, 1).contiguous().transpose(0, 1)
    check_conformer(inputs, lengths=torch.arange(70, device=device) * 6, options=ConformerOptions(mid_norm="layer"))


def test_maximum_tap_count(half, device):
    check_conformer(make_inputs(30, 701, 320, MAX_TAPS, half, device), options=ConformerOptions(padding=(3, 125)))


def test_many_streams(half, device):
    inputs, options = make_inputs(300, 250, 256, 15, half, device), ConformerOptions(padding="causal", residual=False)
    cache, outputs = inputs["x"].new_zeros(300, 14, 256), []
    for chunk in inputs["x"].split([231, 5, 14], 1):
        y, cache = call_with_poisoned_memory(
            conformer_conv_module, **inputs | {"x": chunk.clone()}, cache=cache, options=options
        )
        outputs.append(y)
    assert_close(torch.cat(outputs, 1), compute_expected(**inputs, options=options))


def test_batch_size_above_the_grid_axis_limit(half, device):
    check_conformer(make_inputs(65537, 2, 64, 3, half, device))


def test_more_than_two_billion_elements(half, device):
    require_gpu_memory(14)
    inputs = make_inputs(1400, 1500, 1024, 31, half, device)
    y = conformer_conv_module(**inputs)
    for crop in slice(0, 1), slice(698, 701), slice(1397, 1400):
        assert_close(y[crop], compute_expected(**inputs | {"x": inputs["x"][crop]}))


def test_bitwise_equal_when_ctas_are_not_all_resident(backend, half, device):
    """CTAs compute row statistics for one another, and must not wait for CTAs that have not started."""
    if backend != "hopper":
        pytest.skip("only the Hopper kernels share work this way")
    inputs, gpu = make_inputs(48, 1500, 1024, 31, half, device), get_gpu_info(device)
    expected = conformer_conv_module(**inputs)
    gpu_with_double_sm_count = dataclasses.replace(gpu, multiprocessors=2 * gpu.multiprocessors)
    with mock.patch("avkernels.ops.operator.get_gpu_info", return_value=gpu_with_double_sm_count):
        clear_launcher_cache()
        y = call_with_poisoned_memory(conformer_conv_module, **inputs)
    clear_launcher_cache()
    assert_same_bits(y, expected)
