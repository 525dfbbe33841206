"""The conv as im2col and a matrix product, for few voxels."""

import pytest
import torch

from avkernels import causal_conv3d, explain
from avkernels.dispatch.conv.im2col import should_use_im2col
from avkernels.kernels.problems.conv3d_options import ConvOptions
from avkernels.ops.operator import override_config
from tests.assertions import assert_relative_error_within, call_with_poisoned_memory, make_cropped_view
from tests.conv3d.calls import OPTION_SETS, assert_close, make_call
from tests.conv3d.oracle import compute_expected
from tests.cross_compile import SHARED_MEMORY_BYTES, compile_launches

pytest.importorskip("triton")
each_option_set = pytest.mark.parametrize("name", [name for name in OPTION_SETS if "upsample" not in name])


def make_channels_last_call(name, shape, dtype, device):
    return make_call(shape, dtype, device, **OPTION_SETS[name] | {"channels_last": True})


def run_kernels(slab_voxels, x, weight, bias=None, cache=None, residual=None, **options):
    from avkernels.kernels.triton.im2col import run_conv3d

    y = x.new_full((len(x), *x.shape[2:], len(weight)), torch.nan).movedim(-1, 1)
    run_conv3d(x, weight, bias, cache, residual, y, ConvOptions(**options), slab_voxels)
    return y


@each_option_set
def test_kernels_match_the_oracle_in_uneven_slabs(name, device):
    call = make_channels_last_call(name, (2, 136, 24, 3, 2, 3), torch.float16, device)
    assert_close(run_kernels(17, **call), compute_expected(**call))


def test_a_nan_reaches_only_the_outputs_that_read_it(device):
    call = make_channels_last_call("wan-block", (1, 8, 8, 3, 4, 4), torch.float16, device)
    call["x"][0, 1, 1, 0, 0] = torch.nan
    assert torch.equal(run_kernels(48, **call).isnan(), compute_expected(**call).isnan())


@pytest.mark.hopper
@each_option_set
def test_the_op_takes_a_cropped_cache_and_has_gradients(name, device):
    call = make_channels_last_call(name, (2, 136, 72, 3, 5, 7), torch.bfloat16, device)
    call["x"].requires_grad_()
    if call.get("cache") is not None:
        call["cache"] = make_cropped_view(call["cache"].movedim(1, -1), (1, 2, 3)).movedim(-1, 1)
    with override_config(should_use_im2col, lambda *times: True):
        assert "im2col" in explain(causal_conv3d, **call).config
        results = call_with_poisoned_memory(causal_conv3d, **call), compute_expected(**call)
        gradients = [torch.autograd.grad(y.square().sum(), call["x"])[0] for y in results]
    assert_close(*results)
    assert_relative_error_within(*gradients, 1e-2)


@pytest.mark.parametrize(
    ("shape", "algorithm", "expected"),
    [
        ((1, 2048, 2048, 1, 16, 24), "auto", True),
        ((1, 1024, 1024, 5, 9, 13), "auto", True),
        ((1, 1024, 1024, 5, 9, 13), "winograd", False),
        ((1, 1024, 1024, 4, 48, 80), "auto", False),
        ((1, 128, 128, 3, 8, 8), "auto", False),
    ],
)
def test_only_wide_layers_on_few_voxels_select_it(shape, algorithm, expected):
    batch, channels, out_channels, *sizes = shape
    x = torch.empty(batch, *sizes, channels, dtype=torch.bfloat16, device="meta").movedim(-1, 1)
    weight = x.new_empty(out_channels, channels, 3, 3, 3)
    explanation = explain(causal_conv3d, x, weight, time_pad="replicate", algorithm=algorithm, target="H100")
    assert ("im2col" in explanation.config) == expected


def launch_one_conv(architecture):
    run_kernels(48, **make_channels_last_call("wan-block", (1, 256, 16, 3, 4, 4), torch.bfloat16, "cpu"))


@pytest.mark.parametrize("architecture", SHARED_MEMORY_BYTES)
def test_the_columns_are_loaded_and_stored_as_vectors(architecture):
    columns, _ = compile_launches(launch_one_conv, architecture)
    assert "ld.global.v4" in columns.ptx and "st.global.v4" in columns.ptx
    assert columns.shared <= SHARED_MEMORY_BYTES[architecture]
