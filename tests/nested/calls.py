"""Inputs for norm_causal_conv3d, and its formula in fp64. Input channels and the kind of norm are compiled in."""

from unittest import mock

import pytest
import torch

from avkernels import explain, norm_causal_conv3d
from avkernels.dispatch.conv import nested
from avkernels.ops.operator import override_config
from tests.assertions import call_with_poisoned_memory
from tests.conv3d import calls
from tests.conv3d.oracle import compute_expected as compute_expected_conv
from tests.norm.oracle import compute_expected_norm, make_random_norm

RAGGED = (2, 72, 40, 4, 13, 17)


@pytest.fixture(scope="module", params=[False, True], ids=["one-spatial-axis", "both-spatial-axes"])
def each_transform(request):
    """Force that transform on layers of any width."""

    def select_slabs(layer, forced):
        candidates = [slabs for slabs in nested.list_candidates(layer) if slabs.is_tiled == request.param]
        return min(candidates, key=nested.Slabs.estimate_microseconds)

    with (
        mock.patch.multiple(nested, _MIN_TILED_CHANNELS=0, _MAX_TILED_CHANNELS=2048),
        override_config(nested.select_slabs, select_slabs),
    ):
        yield


def make_call(shape=RAGGED, device="cuda", dtype=torch.bfloat16, *, norm=None, **options):
    """`norm` holds changes to Wan's norm with a random scale and shift."""
    call = calls.make_call(shape, dtype, device, **{"channels_last": True} | options)
    return call | {"norm": make_random_norm(0, shape[1], device, dtype, **norm or {})}


def compute_expected(x, norm, weight, bias=None, cache=None, **options):
    return compute_expected_conv(
        compute_expected_norm(x, norm),
        weight,
        bias,
        cache=None if cache is None else compute_expected_norm(cache, norm),
        **options,
    )


def run_nested(call):
    assert explain(norm_causal_conv3d, **call, algorithm="nested").algorithm == "nested"
    return call_with_poisoned_memory(norm_causal_conv3d, **call, algorithm="nested")


def check_nested(call):
    y = run_nested(call)
    assert y.is_contiguous(memory_format=torch.channels_last_3d)
    calls.assert_close(y, compute_expected(**call))
    return y
