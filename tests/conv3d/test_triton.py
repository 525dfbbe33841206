"""The Triton kernel's tiles: right, within each GPU's shared memory, and compiled once."""

import itertools
from unittest import mock

import pytest
import torch

from avkernels import use_backend
from avkernels.kernels.problems.conv3d_options import ConvOptions
from tests.conv3d.calls import check_conv, each_layout, make_call
from tests.cross_compile import SHARED_MEMORY_BYTES, compile_launches

kernel = pytest.importorskip("avkernels.kernels.triton.conv3d")


def list_tiles(capability):
    sizes = itertools.product((100, 10**4, 10**7), range(1, 1025))
    return sorted({kernel.select_tile_config(capability, 100, voxels, out_channels) for voxels, out_channels in sizes})


def launch_conv(shape, options=None, **settings):
    call = make_call(shape, torch.bfloat16, "cpu", **settings)
    y = call["x"].new_empty(shape[0], *shape[2:])
    kernel.run_conv3d(*map(call.get, ("x", "weight", "bias", "cache", "residual")), y, options or ConvOptions())


def launch_every_tile(architecture):
    for tile in list_tiles(architecture // 10):
        with mock.patch.object(kernel, "select_tile_config", return_value=tile):
            launch_conv((1, 96, 256, 2, 8, 8), ConvOptions("replicate", "reflect"), cached=2, residual=True)


def launch_fifty_sizes(architecture):
    for size in range(50):
        launch_conv((1 + size % 2, 32, 32, 1 + size % 7, 1 + size, 50 - size), cached=size % 3, channels_last=True)


@pytest.mark.parametrize("architecture", SHARED_MEMORY_BYTES)
def test_every_tile_fits_and_uses_wide_copies_and_tensor_cores(architecture):
    launches = compile_launches(launch_every_tile, architecture)
    assert max(compiled.shared for compiled in launches) <= SHARED_MEMORY_BYTES[architecture]
    convs = [compiled for compiled in launches if compiled.name == "conv3d_kernel"]
    assert len(convs) == len(list_tiles(architecture // 10))
    assert all("mma" in conv.ptx and "cp.async.cg" in conv.ptx for conv in convs)


def test_sizes_are_run_time_values():
    launches = compile_launches(launch_fifty_sizes, 80)
    assert len({compiled.ptx for compiled in launches if compiled.name == "conv3d_kernel"}) <= 2


@pytest.mark.parametrize(
    "tile", list_tiles(torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 9), ids=str
)
def test_every_tile_is_right(tile, device):
    with use_backend("triton"), mock.patch.object(kernel, "select_tile_config", return_value=tile):
        check_conv(make_call((1, 24, tile.channels + 8, 2, 11, 25), torch.float16, device, cached=1, residual=True))


@each_layout
@pytest.mark.parametrize("channels", [131, 136])
def test_a_wide_layer_is_right_with_its_channels_padded_to_sectors(channels, channels_last, device):
    with use_backend("triton"):
        check_conv(make_call((2, channels, 8, 2, 3, 5), torch.float16, device, channels_last=channels_last, cached=1))
