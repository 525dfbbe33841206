"""The pixel shuffles and the spatial modulation, against their definitions by index."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from avkernels import GroupNorm
from avkernels.ops.group_norm_parts import compute_coefficients
from avkernels.ops.vae_passes import make_frames, make_patches, modulate_silu, pack_voxels, unpack_voxels
from tests.assertions import (
    assert_relative_error_within,
    assert_same_bits,
    call_and_replay,
    call_with_poisoned_memory,
    make_cropped_view,
    make_transposed_view,
)
from tests.cross_compile import SHARED_MEMORY_BYTES, compile_launches


def make_clips(device, dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def list_offsets(time, space):
    return enumerate(itertools.product(range(time), range(space), range(space)))


@pytest.mark.parametrize(
    ("time", "space", "channels", "shortcut_channels", "dropped_frames"),
    [(2, 2, 136, 272, 1), (1, 2, 5, 0, 0), (2, 1, 24, 48, 1), (3, 2, 136, 0, 0), (1, 3, 8, 24, 1)],
)
def test_unpack_voxels(backend, device, half, time, space, channels, shortcut_channels, dropped_frames):
    voxels = time * space * space
    x, shortcut = make_clips(device, half, (2, 2, 3, 5, channels * voxels), (2, 2, 3, 5, shortcut_channels))
    total = x + shortcut[..., torch.arange(x.shape[4]) % shortcut_channels] if shortcut_channels else x
    expected = x.new_empty(2, 2 * time, 3 * space, 5 * space, channels)
    for index, (frame, row, column) in list_offsets(time, space):
        expected[:, frame::time, row::space, column::space] = total[..., index::voxels]
    arguments = x, shortcut if shortcut_channels else None, time, space, dropped_frames
    assert_same_bits(call_and_replay(unpack_voxels, *arguments), expected[:, dropped_frames:].contiguous())


@pytest.mark.parametrize(
    ("time", "space", "channels", "group_size"),
    [(2, 2, 136, 4), (1, 2, 5, 2), (2, 1, 24, 1), (2, 2, 8, 3), (2, 1, 8, 4), (1, 2, 8, 4)],
)
def test_pack_voxels(backend, device, half, time, space, channels, group_size):
    voxels, size = time * space * space, (2, 2 * time, 3 * space, 5 * space)
    clips = make_clips(device, half, (*size, channels), (*size, channels * group_size))
    packed = [clip.new_empty(2, 2, 3, 5, clip.shape[4] * voxels).double() for clip in clips]
    for (index, (frame, row, column)), which in itertools.product(list_offsets(time, space), range(2)):
        packed[which][..., index::voxels] = clips[which][:, frame::time, row::space, column::space]
    expected = packed[0] + sum(packed[1][..., index::group_size] for index in range(group_size)) / group_size
    assert_relative_error_within(call_and_replay(pack_voxels, *clips, time, space), expected, 4e-3)


@pytest.mark.parametrize(
    ("time", "space", "channels", "has_shortcut"), [(3, 2, 136, False), (2, 2, 8, True), (2, 3, 5, False)]
)
def test_pack_voxels_repeats_the_first_frame(backend, device, half, time, space, channels, has_shortcut):
    (x,) = make_clips(device, half, (2, time + 1, 3 * space, 5 * space, channels))
    padded = x[:, [0] * (time - 1) + list(range(time + 1))]
    expected = x.new_empty(2, 2, 3, 5, channels * time * space * space)
    for index, (frame, row, column) in list_offsets(time, space):
        expected[..., index :: time * space * space] = padded[:, frame::time, row::space, column::space]
    actual = call_and_replay(pack_voxels, x, x if has_shortcut else None, time, space, time - 1)
    assert_same_bits(actual, expected * (1 + has_shortcut))


@pytest.mark.parametrize(("channels", "row_factor", "column_factor"), [(136, 2, 8), (5, 1, 1), (32, 3, 2)])
def test_modulate_silu(backend, device, half, channels, row_factor, column_factor):
    shape = (2, 2, 3 * row_factor, 5 * column_factor, channels)
    x, *affine = make_clips(device, half, shape, *[(2, 2, 3, 5, channels)] * 2)
    scale, shift = (t.double().repeat_interleave(row_factor, 2).repeat_interleave(column_factor, 3) for t in affine)
    assert_relative_error_within(call_and_replay(modulate_silu, x, *affine), F.silu(x * scale + shift), 4e-3)
    norm = GroupNorm(1 if channels % 4 else 4, *make_clips(device, half, channels, channels))
    x[1] += 3
    normalized = F.group_norm(x.double().movedim(-1, 1), norm.groups, norm.scale.double(), norm.shift.double())
    actual = call_and_replay(modulate_silu, x, *affine, compute_coefficients(x.movedim(-1, 1), norm))
    assert_relative_error_within(actual, F.silu(normalized.movedim(1, -1) * scale + shift), 4e-3)


@pytest.mark.parametrize(("patch_size", "width"), [(1, 515), (2, 5)])
@pytest.mark.parametrize("memory_format", [torch.channels_last_3d, torch.contiguous_format], ids=str)
def test_make_frames(backend, device, patch_size, width, memory_format):
    (x,) = make_clips(device, torch.float16, (2, 3 * patch_size**2, 2, 3, width + 1))
    x = x.contiguous(memory_format=memory_format)[..., 1:]
    x[1, 0, 1, 1, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    expected = x.new_empty(2, 3, 2, 3 * patch_size, width * patch_size)
    for index, (_, column, row) in list_offsets(1, patch_size):
        expected[..., row::patch_size, column::patch_size] = x[:, index :: patch_size**2]
    levels = (expected.double().clamp(-1, 1) * 127.5 + 128).floor().nan_to_num()
    for clamps, frames in ((False, expected), (True, expected.clamp(-1, 1).float()), (True, levels.byte())):
        actual = call_with_poisoned_memory(make_frames, x, patch_size, clamps, frames.dtype)
        torch.testing.assert_close(actual, frames, rtol=0, atol=0, equal_nan=True)
        assert (actual.movedim(1, -1) if frames.dtype == torch.uint8 else actual).is_contiguous()


@pytest.mark.parametrize(("patch_size", "columns"), [(4, 68), (2, 5), (3, 2)])
@pytest.mark.parametrize("view", [torch.clone, make_cropped_view, make_transposed_view])
def test_make_patches(backend, device, half, patch_size, columns, view):
    (x,) = make_clips(device, torch.float32, (2, 3, 2, 3 * patch_size, columns * patch_size))
    expected = x.new_empty(2, 2, 3, columns, 3 * patch_size**2, dtype=half)
    for index, (_, column, row) in list_offsets(1, patch_size):
        expected[..., index :: patch_size**2] = x[..., row::patch_size, column::patch_size].movedim(1, -1)
    assert_same_bits(call_with_poisoned_memory(make_patches, view(x), patch_size, half), expected)


@pytest.mark.gpu
def test_large_clips_have_right_last_frames(device):
    x = torch.randn(1, 1, 256, 256, 1024, device=device, dtype=torch.bfloat16).repeat(1, 33, 1, 1, 1)
    y = unpack_voxels(x, None, 2, 2)
    assert y.numel() > 2**31
    assert torch.equal(y[:, -2:], y[:, :2])
    assert torch.equal(pack_voxels(y, y, 2, 2)[:, -1], 2 * x[:, -1])
    del y
    patches = make_patches(x.view(1, 1, 33, 2**13, 2**13), 4, x.dtype)
    assert torch.equal(patches[:, -1], patches[:, 0])
    del patches
    scale = x[:, :, :2, :2]
    assert torch.equal(modulate_silu(x, scale, scale)[:, -1:], modulate_silu(x[:, :1], scale[:, :1], scale[:, :1]))


def launch_patches_and_blocks(architecture):
    from avkernels.kernels.triton import vae_passes as kernels

    for dtype in (torch.bfloat16, torch.float32):
        kernels.store_patches(*make_clips("cpu", dtype, (1, 3, 2, 16, 16), (1, 2, 4, 4, 48)))
        x, y = make_clips("cpu", dtype, (1, 4, 2, 2, 256), (1, 2, 1, 1, 3072))
        kernels.pack_voxels(x, None, y, 3, 2)
        kernels.modulate_silu(x, x, x, torch.zeros(1, 3, 256), x)
        kernels.pack_voxels(*make_clips("cpu", dtype, (1, 3, 2, 2, 128), (1, 3, 2, 2, 512), (1, 2, 1, 1, 1024)), 2, 2)


@pytest.mark.parametrize("architecture", [86, 120])
def test_kernels_fit_the_smallest_shared_memory(architecture):
    pytest.importorskip("triton")
    launches = compile_launches(launch_patches_and_blocks, architecture)
    assert launches and all(launch.shared <= SHARED_MEMORY_BYTES[architecture] for launch in launches)


def test_sizes_that_do_not_divide_are_refused():
    x = torch.zeros(1, 2, 3, 4, 8)
    with pytest.raises(ValueError, match="the channel count of x must be a multiple of 3; got 8"):
        unpack_voxels(x, x[..., :3], 2, 2)
    with pytest.raises(ValueError, match="the height of x must be a multiple of 2; got 3"):
        pack_voxels(x, x, 2, 2)
    with pytest.raises(ValueError, match="plus repeated_frames must be a multiple of 2; got 3"):
        pack_voxels(x, None, 2, 1, 1)
    with pytest.raises(ValueError, match="repeated_frames must be from 0 to 1; got 2"):
        pack_voxels(x, None, 2, 1, 2)
    with pytest.raises(ValueError, match="the width of x must be a multiple of 3; got 4"):
        modulate_silu(x, x[:, :, :, :3], x[:, :, :, :3])
