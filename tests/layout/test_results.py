"""Both directions are bit-exact on every backend."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from avkernels import conv3d_layout_transform, explain, to_ncdhw, to_ndhwc
from perf.alternatives import CONFIG_SPACES
from tests.assertions import VIEWS, assert_same_bits, call_with_poisoned_memory, make_cropped_view, require_gpu_memory

SMALL_SHAPES = [(1, 32, 5, 12, 16), (1, 17, 7, 15, 23), (2, 12, 4, 10, 14), (1, 64, 3, 16, 16)]
EDGE_SHAPES = [
    (1, 16, 1, 1, 1),
    (2, 1, 3, 5, 1),
    (1, 3, 3, 31, 33),
    (2, 77, 3, 7, 13),
    (2, 100, 3, 8, 13),
    (2, 520, 1, 8, 19),
    (1, 1031, 1, 5, 27),
]
LARGE_SHAPES = [
    (1, 128, 33, 224, 224),
    (1, 256, 17, 208, 240),
    (1, 100, 33, 240, 240),
    (2, 96, 25, 208, 224),
    (1, 192, 21, 224, 256),
    (1, 77, 33, 239, 241),
]
TMA_SHAPE = (2, 44, 9, 96, 128)
LAYOUT_VIEWS = VIEWS | {
    "batch-slice": lambda tensor: make_cropped_view(tensor, [0]),
    "second-axis-slice": lambda tensor: make_cropped_view(tensor, [1]),
    "third-axis-slice": lambda tensor: make_cropped_view(tensor, [2]),
    "last-axis-slice": lambda tensor: make_cropped_view(tensor, [4]),
    "batch-second": lambda tensor: tensor.transpose(0, 1).contiguous().transpose(0, 1),
    "second-axis-innermost": lambda tensor: tensor.movedim(1, -1).contiguous().movedim(-1, 1),
    "last-axis-second": lambda tensor: tensor.movedim(-1, 1).contiguous().movedim(1, -1),
    "expanded-batch": lambda tensor: tensor[:1].expand_as(tensor),
    "expanded-second-axis": lambda tensor: tensor[:, :1].expand_as(tensor),
    "one-value": lambda tensor: tensor[:1, :1, :1, :1, :1].expand_as(tensor),
}


def make_random_bits(shape, dtype, device):
    """Sample all bit patterns, including NaN payloads, infinities and negative zeros."""
    generator = torch.Generator(device).manual_seed(sum(shape))
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(0, 256, size, dtype=torch.uint8, device=device, generator=generator).view(dtype)


def make_pair(shape, device, dtype=torch.bfloat16):
    batch, channels, *voxels = shape
    return make_random_bits(shape, dtype, device), make_random_bits(
        (batch, *voxels, (channels + 7) // 8 * 8), dtype, device
    )


def assert_is_ndhwc_of(result, x):
    channels = x.shape[1]
    assert result.is_contiguous() and result.shape[4] == (channels + 7) // 8 * 8
    assert_same_bits(result[..., :channels], x.permute(0, 2, 3, 4, 1))
    assert_same_bits(result[..., channels:], torch.zeros_like(result[..., channels:]))


def assert_is_ncdhw_of(result, g, channels):
    assert result.is_contiguous()
    assert_same_bits(result, g.permute(0, 4, 1, 2, 3)[:, :channels])


def check_both_directions(x, g):
    x_ndhwc, g_ncdhw = call_with_poisoned_memory(conv3d_layout_transform, x, g)
    assert_is_ndhwc_of(x_ndhwc, x)
    assert_is_ncdhw_of(g_ncdhw, g, x.shape[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", SMALL_SHAPES + EDGE_SHAPES, ids=str)
def test_shapes(backend, device, shape, dtype):
    check_both_directions(*make_pair(shape, device, dtype))


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", SMALL_SHAPES + EDGE_SHAPES, ids=str)
def test_every_kernel_and_tile(device, shape, dtype):
    check_every_config(*make_pair(shape, device, dtype))


@pytest.mark.hopper
@pytest.mark.parametrize("view", LAYOUT_VIEWS)
@pytest.mark.parametrize("shape", [(2, 44, 3, 4, 8), (2, 5, 3, 3, 5)], ids=str)
def test_every_kernel_and_tile_on_views(device, shape, view):
    check_every_config(*map(LAYOUT_VIEWS[view], make_pair(shape, device)))


@pytest.mark.hopper
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(channels=st.integers(1, 300), voxels=st.integers(1, 700), dtype=st.sampled_from([torch.float16, torch.float32]))
def test_every_kernel_and_tile_on_random_shapes(device, channels, voxels, dtype):
    check_every_config(*make_pair((2, channels, 1, 1, voxels), device, dtype))


def check_every_config(x, g):
    """Dispatch alone would give small tensors only the direct kernel."""
    config_space = CONFIG_SPACES["layout"]
    for config in config_space.list_configs(lambda: explain(to_ndhwc, x)):
        with config_space.force_config(config):
            assert_is_ndhwc_of(call_with_poisoned_memory(to_ndhwc, x), x)
    for config in config_space.list_configs(lambda: explain(to_ncdhw, g, x.shape[1])):
        with config_space.force_config(config):
            assert_is_ncdhw_of(call_with_poisoned_memory(to_ncdhw, g, x.shape[1]), g, x.shape[1])


@pytest.mark.hopper
@pytest.mark.parametrize("view", LAYOUT_VIEWS)
def test_views_that_are_large_enough_for_tma(device, view):
    check_both_directions(*map(LAYOUT_VIEWS[view], make_pair(TMA_SHAPE, device)))


@pytest.mark.parametrize("view", ["offset-8", "batch-slice", "second-axis-slice", "third-axis-slice"])
def test_aligned_views_of_tma_shape_select_tma(view):
    x, g = map(LAYOUT_VIEWS[view], make_pair(TMA_SHAPE, "cpu"))
    assert [kernel.method for kernel in explain(conv3d_layout_transform, x, g, target="H100").kernels] == ["tma"]


@pytest.mark.parametrize("shape", SMALL_SHAPES[:2], ids=str)
def test_float16(backend, device, shape):
    check_both_directions(*make_pair(shape, device, torch.float16))


@pytest.mark.filterwarnings("ignore:avkernels is using")
def test_float64(device):
    check_both_directions(*make_pair((2, 5, 2, 3, 3), device, torch.float64))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(channels=st.integers(1, 300), voxels=st.integers(1, 700))
def test_round_trip(backend, device, channels, voxels):
    x = make_random_bits((2, channels, 1, 1, voxels), torch.bfloat16, device)
    g = call_with_poisoned_memory(to_ndhwc, x)
    assert_is_ndhwc_of(g, x)
    assert_same_bits(call_with_poisoned_memory(to_ncdhw, g, channels), x)


@pytest.mark.parametrize("view", LAYOUT_VIEWS)
@pytest.mark.parametrize("shape", [(2, 44, 3, 4, 8), (2, 5, 3, 3, 5)], ids=str)
def test_views(backend, device, shape, view):
    check_both_directions(*map(LAYOUT_VIEWS[view], make_pair(shape, device)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("view", [*VIEWS, "expanded-batch"])
@pytest.mark.parametrize("channels", [3, 16, 22])
def test_channels_that_are_already_innermost(backend, device, channels, view, dtype):
    x = LAYOUT_VIEWS[view](make_random_bits((2, 3, 9, 31, channels), dtype, device)).movedim(-1, 1)
    assert_is_ndhwc_of(call_with_poisoned_memory(to_ndhwc, x), x)


@pytest.mark.parametrize(("stored_channels", "channels"), [(3, 3), (13, 9), (64, 33), (64, 1)])
def test_to_ncdhw_accepts_any_padding(backend, device, stored_channels, channels):
    g = make_random_bits((2, 2, 4, 9, stored_channels), torch.bfloat16, device)
    assert_is_ncdhw_of(call_with_poisoned_memory(to_ncdhw, g, channels), g, channels)


@pytest.mark.parametrize("shape", [(0, 5, 2, 3, 4), (2, 5, 0, 3, 4), (2, 0, 2, 3, 4)], ids=str)
def test_empty_input_followed_by_nonempty_input(backend, device, shape):
    x = torch.empty(shape, dtype=torch.bfloat16, device=device)
    check_both_directions(x, x.new_empty((shape[0], *shape[2:], 8 if shape[1] else 0)))
    check_both_directions(*make_pair(SMALL_SHAPES[2], device))


def test_results_never_alias_the_inputs(backend, device):
    x, g = make_pair((1, 8, 1, 1, 1), device)
    assert to_ndhwc(x).data_ptr() != x.data_ptr() and to_ncdhw(g, 8).data_ptr() != g.data_ptr()


@pytest.mark.hopper
def test_later_work_waits_for_both_overlapped_directions(device):
    x, g = make_pair((1, 128, 9, 64, 64), device)
    expected = x.permute(0, 2, 3, 4, 1).contiguous().view(torch.int16)
    mismatches = [(conv3d_layout_transform(x, g)[0].view(torch.int16) != expected).sum() for _ in range(50)]
    assert not torch.stack(mismatches).any()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [*LARGE_SHAPES, (65537, 32, 1, 2, 4)], ids=str)
def test_large_shapes(backend, device, shape):
    check_both_directions(*make_pair(shape, device))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 128, 19, 720, 1280), (1, 128, 19, 719, 1279)], ids=str)
def test_more_than_2_to_the_31_elements(backend, device, shape):
    if backend == "torch":
        pytest.skip("tests the kernels' index arithmetic")
    require_gpu_memory(15)
    x = torch.randn(shape, dtype=torch.bfloat16, device=device)
    g = to_ndhwc(x)
    for frame in (0, 18):
        assert_is_ndhwc_of(g[:, frame : frame + 1], x[:, :, frame : frame + 1])
    x_ncdhw = to_ncdhw(g, 128)
    assert all(torch.equal(x_ncdhw[:, c : c + 16], x[:, c : c + 16]) for c in range(0, 128, 16))
