import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import avkernels
from avkernels import GroupNorm, RMSNorm, causal_conv3d, causal_conv3d_norm, norm_silu
from avkernels.dispatch.backend import get_gpu_info
from avkernels.dispatch.norm import plan_norm
from avkernels.kernels.problems.norm import NormDesc, NormProblem
from avkernels.kernels.problems.tensor import get_layout
from perf.alternatives import CONFIG_SPACES
from tests.assertions import (
    VIEWS,
    assert_relative_error_within,
    assert_same_bits,
    call_with_poisoned_memory,
    require_gpu_memory,
)
from tests.norm.oracle import CHANNELS_LAST, TOLERANCE, compute_expected_norm, make_random_norm, make_video

both_norms = pytest.mark.parametrize("groups", [0, 8], ids=["rms", "group"])
both_layouts = pytest.mark.parametrize("layout", [CHANNELS_LAST, torch.contiguous_format], ids=["ndhwc", "ncdhw"])


def check_norm(x, norm):
    """A GroupNorm runs with every eligible `threads_per_group`."""
    config_space = CONFIG_SPACES["norm"]
    for threads_per_group in config_space.list_configs(lambda: avkernels.explain(norm_silu, x, norm)):
        with config_space.force_config(threads_per_group):
            y = call_with_poisoned_memory(norm_silu, x, norm)
        assert y.dtype == x.dtype
        assert_relative_error_within(y, compute_expected_norm(x, norm), TOLERANCE[x.dtype])
    return y


@both_layouts
@pytest.mark.parametrize(("channels", "groups"), [(96, 0), (21, 0), (328, 0), (96, 8), (30, 6)])
def test_matches_and_keeps_the_layout(backend, device, half, channels, groups, layout):
    x = make_video((2, channels, 3, 7, 11), device, half, layout)
    assert check_norm(x, make_random_norm(groups, channels, device, half)).stride() == x.stride()


@pytest.mark.parametrize("view", [torch.Tensor.contiguous, *VIEWS.values()], ids=["dense", *VIEWS])
@pytest.mark.parametrize("volume", [(1, 1, 2), (1, 3, 8), (3, 8, 43), (1, 7, 73)], ids=str)
def test_group_norm_on_planes_of_any_length(backend, device, half, volume, view):
    check_norm(
        view(make_video((2, 30, *volume), device, half, torch.contiguous_format)), make_random_norm(6, 30, device, half)
    )


@both_norms
@both_layouts
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=12)
@given(data=st.data())
def test_random_shapes_and_strides(data, backend, device, half, groups, layout):
    side = st.integers(1, 60 if device.type == "cuda" else 6)
    batch, *volume = data.draw(st.tuples(st.integers(1, 3), st.integers(1, 3), side, side))
    view = data.draw(st.sampled_from([torch.Tensor.detach, *VIEWS.values()]))
    check_norm(view(make_video((batch, 96, *volume), device, half, layout)), make_random_norm(groups, 96, device, half))


@both_layouts
def test_eps_may_be_a_numpy_number(backend, device, layout):
    check_norm(make_video((1, 96, 2, 5, 3), device, torch.float16, layout), RMSNorm(eps=np.float32(0.5), silu=False))


@pytest.mark.parametrize(
    "norm", [RMSNorm(eps=0.5, silu=False), GroupNorm(8, eps=0.5, silu=False)], ids=["rms", "group"]
)
def test_without_affine_or_activation(backend, device, norm):
    check_norm(make_video((1, 96, 2, 5, 3), device, torch.float16), norm)


@both_norms
@pytest.mark.parametrize("shape", [(1, 96, 1, 1, 1), (2, 96, 3, 1, 1), (0, 96, 2, 3, 3), (1, 96, 0, 3, 3)])
def test_size_one_and_empty_axes(backend, device, half, groups, shape):
    x, norm = make_video(shape, device, half), make_random_norm(groups, 96, device, half)
    y = check_norm(x, norm) if x.numel() else norm_silu(x, norm)
    assert y.shape == shape


@both_norms
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(backend, device, half, groups, view):
    norm = make_random_norm(groups, 96, device, half)
    norm = dataclasses.replace(norm, scale=view(norm.scale), shift=view(norm.shift))
    check_norm(view(make_video((2, 96, 2, 3, 5), device, half)), norm)


def test_min_norm_keeps_zero_and_tiny_voxels_finite(backend, device, half):
    x = make_video((1, 96, 2, 3, 5), device, half)
    x[:, :, 0] = 0
    x[:, :, 1, 0] *= 1e-3
    check_norm(x, make_random_norm(0, 96, device, half))
    check_norm(x, make_random_norm(0, 96, device, half, min_norm=0.1))


def test_nan_stays_in_its_voxel_or_its_clip(backend, device, half):
    x = make_video((2, 96, 2, 3, 5), device, half)
    spoiled = x.clone()
    spoiled[1, 5, 1, 2, 4] = torch.nan
    rms, group = make_random_norm(0, 96, device, half), make_random_norm(8, 96, device, half)
    assert norm_silu(spoiled, rms).isnan().sum() == 96
    assert norm_silu(spoiled, group)[1, :12].isnan().all()
    assert_same_bits(norm_silu(spoiled, group)[0], norm_silu(x, group)[0])


@both_layouts
@pytest.mark.parametrize("kind", ["large mean", "constant", "outliers"])
def test_group_statistics_do_not_cancel(backend, device, kind, layout):
    x = make_video((1, 96, 3, 17, 19), device, torch.float16, layout)
    if kind == "outliers":
        x[:, :, 0, 0, 0] = x[:, :, -1, -1, -1] = 3e4
    else:
        x = x + 1000 if kind == "large mean" else x.fill_(100)
    check_norm(
        x, GroupNorm(8, silu=False, eps=1e-6) if kind != "constant" else make_random_norm(8, 96, device, x.dtype)
    )


@both_layouts
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(("channels", "groups"), [(261, 3), (1030, 0)])
def test_more_ragged_channels_than_the_hopper_kernels_take(backend, device, half, channels, groups, layout):
    check_norm(
        make_video((2, channels, 3, 7, 11), device, half, layout), make_random_norm(groups, channels, device, half)
    )


def test_a_planar_rms_norm_over_many_voxels_and_channels(backend, device, half):
    check_norm(
        make_video((1, 136, 1, 61, 71), device, half, torch.contiguous_format), make_random_norm(0, 136, device, half)
    )


@pytest.mark.gpu
@both_norms
@both_layouts
def test_many_blocks(backend, device, half, groups, layout):
    check_norm(make_video((2, 96, 5, 201, 211), device, half, layout), make_random_norm(groups, 96, device, half))


@pytest.mark.gpu
@both_norms
@both_layouts
def test_many_small_clips(backend, device, half, groups, layout):
    check_norm(make_video((9001, 96, 2, 3, 3), device, half, layout), make_random_norm(groups, 96, device, half))


@pytest.mark.gpu
@both_norms
@both_layouts
def test_past_two_billion_elements(device, groups, layout):
    require_gpu_memory(10)
    tile, norm = (
        make_video((1, 96, 1, 480, 832), device, torch.bfloat16),
        make_random_norm(groups, 96, device, torch.bfloat16),
    )
    y = norm_silu(tile.expand(1, 96, 57, 480, 832).contiguous(memory_format=layout), norm)
    for frame in (0, 56):
        assert_relative_error_within(
            y[:, :, frame : frame + 1], compute_expected_norm(tile, norm), TOLERANCE[y.dtype], axes=[1]
        )


@pytest.mark.hopper
def test_group_norm_from_a_producers_partials(device):
    x, norm = make_video((2, 96, 300, 3, 5), device, torch.bfloat16), make_random_norm(8, 96, device, torch.bfloat16)
    runs = x.double().movedim(1, -1).reshape(2, 900, 5, 24, 4)
    partials = torch.stack([runs.sum((2, 4)), runs.square().sum((2, 4))], -1).transpose(1, 2).contiguous()
    desc = NormDesc(get_layout(norm.scale), get_layout(norm.shift), norm.groups, norm.eps, 0.0, norm.silu)
    launch = plan_norm(NormProblem(get_layout(x), desc, CHANNELS_LAST, 900), get_gpu_info(x.device)).load_launcher()
    assert_relative_error_within(
        launch(x, norm.scale, norm.shift, partials), compute_expected_norm(x, norm), TOLERANCE[x.dtype]
    )


@pytest.mark.hopper
@both_layouts
@pytest.mark.parametrize(("channels", "groups"), [(96, 0), (21, 0), (1152, 0), (96, 8), (30, 6)])
@pytest.mark.parametrize("volume", [(3, 7, 11), (1, 8, 44)], ids=str)
def test_float32_on_hopper(channels, groups, volume, layout):
    x = make_video((2, channels, *volume), "cuda", torch.float32, layout)
    with avkernels.use_backend("hopper"):
        assert check_norm(x, make_random_norm(groups, channels, "cuda", torch.float32)).stride() == x.stride()


@both_norms
@pytest.mark.filterwarnings("ignore:avkernels is using")
def test_fp32_keeps_its_precision_and_its_gradients(device, groups):
    x, norm = make_video((2, 16, 2, 3, 5), device, torch.float32), make_random_norm(groups, 16, device, torch.float32)
    check_norm(x, norm)
    inputs = [tensor.requires_grad_() for tensor in (x, norm.scale, norm.shift)]
    actual_grads, expected_grads = (
        torch.autograd.grad(f(x, norm).square().sum(), inputs) for f in (norm_silu, compute_expected_norm)
    )
    for actual, expected_grad in zip(actual_grads, expected_grads, strict=True):
        assert_relative_error_within(actual, expected_grad, 1e-4)


@both_norms
@both_layouts
def test_compiles_into_one_graph(device, groups, layout):
    norm = make_random_norm(groups, 96, device, torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: norm_silu(x, norm), fullgraph=True, dynamic=True, backend="aot_eager")
    for frames in (2, 5):
        x = make_video((1, 96, frames, 3, 4), device, torch.bfloat16, layout)
        assert_same_bits(compiled(x), norm_silu(x, norm))
        assert compiled(x).stride() == x.stride()
    torch.library.opcheck(torch.ops.avkernels.norm_silu.default, (x, norm.scale, norm.shift, groups, 1e-6, 0.0, True))


@pytest.mark.parametrize(
    ("norm", "error", "message"),
    [
        (GroupNorm(5), ValueError, "norm.groups"),
        (GroupNorm(0), ValueError, "norm.groups"),
        (GroupNorm(True), TypeError, "norm.groups must be an int"),
        (RMSNorm(torch.ones(8, 1, 1)), ValueError, "norm.scale"),
        (RMSNorm(shift=torch.ones(8, dtype=torch.int32)), TypeError, "norm.shift"),
        (RMSNorm(torch.ones(8, device="meta")), ValueError, "norm.scale must be on"),
        (RMSNorm(eps=-1.0), ValueError, "norm.eps"),
        (torch.nn.GroupNorm(2, 8), TypeError, "norm must be"),
    ],
)
def test_wrong_arguments(norm, error, message):
    with pytest.raises(error, match=message):
        norm_silu(torch.ones(1, 8, 2, 2, 2), norm)


@pytest.mark.parametrize(
    ("shape", "threads_per_group"),
    [((5000, 96, 1, 3, 3), 32), ((1, 96, 2, 8, 8), 256), ((1, 96, 2, 48, 48), 0)],
    ids=str,
)
def test_short_groups_take_one_launch(shape, threads_per_group):
    pytest.importorskip("cutlass.cute")
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    assert [
        spec.threads_per_group for spec in avkernels.explain(norm_silu, x, GroupNorm(8), target="H100").kernels
    ] == [threads_per_group]


def test_explain_names_the_backend_for_each_layout():
    x = torch.empty(1, 96, 4, 8, 8, dtype=torch.bfloat16, device="meta")
    pytest.importorskip("cutlass.cute")
    assert avkernels.explain(norm_silu, x, RMSNorm(), target="H100").backend == "triton"
    assert avkernels.explain(norm_silu, x, GroupNorm(8), target="H100").backend == "hopper"
    x = x.contiguous(memory_format=CHANNELS_LAST)
    assert avkernels.explain(norm_silu, x, RMSNorm(), target="H100").backend == "hopper"
    assert avkernels.explain(norm_silu, x.float(), RMSNorm(), target="H100").backend == "hopper"
    assert avkernels.explain(norm_silu, x.double(), RMSNorm(), target="H100").backend == "torch"


@both_norms
@pytest.mark.parametrize("keep_raw", [False, True])
def test_conv_with_norm_equals_conv_then_norm(backend, device, half, groups, keep_raw):
    x, cache = make_video((2, 32, 4, 5, 9), device, half).split(2, 2)
    x = x.contiguous(memory_format=CHANNELS_LAST)
    weight = (make_video((96, 32, 3, 3, 3), device, torch.float32, seed=1) - 1).mul(0.03).to(half)
    norm = make_random_norm(groups, 96, device, half)
    options = {"cache": cache, "residual": make_video((2, 96, 2, 5, 9), device, half, seed=2)}
    activate_and_round, raw = causal_conv3d_norm(x, weight, norm.shift, norm, keep_raw=keep_raw, **options)
    expected_raw = causal_conv3d(x, weight, norm.shift, **options)
    assert_relative_error_within(activate_and_round, compute_expected_norm(expected_raw, norm), 1e-2)
    assert activate_and_round.is_contiguous(memory_format=CHANNELS_LAST)
    if keep_raw:
        assert_relative_error_within(raw, expected_raw, 1e-2)
    else:
        assert raw is None
