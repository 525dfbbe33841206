"""Sizes past 32 bits, and workspace."""

import pytest
import torch

from avkernels import causal_conv3d, explain
from avkernels.kernels.hopper.conv.config import StoreMode
from tests.assertions import measure_peak_bytes, poison_memory, require_gpu_memory
from tests.conv3d.calls import assert_close, each_layout, make_call
from tests.conv3d.oracle import compute_expected

pytestmark = pytest.mark.gpu


@each_layout
def test_over_two_billion_elements(channels_last, backend, device):
    require_gpu_memory(20)
    call = make_call((1, 64, 32, 362, 370, 251), torch.bfloat16, device, channels_last=channels_last)
    x = call["x"]
    assert x.numel() > 2**31
    with poison_memory():
        y = causal_conv3d(**call)
    for start in (2, 180, 360):
        crop = {"x": x[:, :, start : start + 2], "cache": x[:, :, start - 2 : start]}
        assert_close(y[:, :, start : start + 2], compute_expected(**call | crop))


@pytest.mark.hopper
def test_an_odd_width_over_two_billion_outputs(device):
    require_gpu_memory(20)
    call = make_call((1, 32, 32, 715, 370, 255), torch.bfloat16, device)
    assert explain(causal_conv3d, **call).kernels[0].store_mode == StoreMode.NCDHW_UNALIGNED
    x, y = call["x"], causal_conv3d(**call)
    assert_close(y[:, :, -2:], compute_expected(**call | {"x": x[:, :, -2:], "cache": x[:, :, -4:-2]}))


@pytest.mark.parametrize(
    ("backend", "algorithm"),
    [
        *(pytest.param("hopper", name, marks=pytest.mark.hopper) for name in ("direct", "winograd", "auto")),
        ("triton", "auto"),
    ],
    indirect=["backend"],
)
def test_workspace(backend, algorithm, device):
    require_gpu_memory(8)
    call = make_call((1, 96, 96, 9, 720, 1280), torch.bfloat16, device, algorithm=algorithm)
    inputs = 2 if "winograd" in explain(causal_conv3d, **call).algorithm.lower() else 1
    packed_weights_and_rounding = 8 * 2**20
    assert (
        measure_peak_bytes(lambda: causal_conv3d(**call))
        <= (1 + inputs) * call["x"].nbytes + packed_weights_and_rounding
    )
