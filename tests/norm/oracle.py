"""The norms in fp64, and random inputs for them."""

import torch
import torch.nn.functional as F

from avkernels import GroupNorm, RMSNorm

CHANNELS_LAST = torch.channels_last_3d
TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 6e-4, torch.float32: 2e-6}


def compute_expected_norm(x, norm):
    x = x.double()
    if isinstance(norm, GroupNorm):
        y = torch.group_norm(x.contiguous(), norm.groups, eps=norm.eps)
    elif norm.min_norm:
        y = F.normalize(x, dim=1, eps=norm.min_norm) * x.shape[1] ** 0.5
    else:
        y = F.rms_norm(x.movedim(1, -1), x.shape[1:2], eps=norm.eps).movedim(-1, 1)
    y = y.movedim(1, -1)
    y = y * (1 if norm.scale is None else norm.scale.double()) + (0 if norm.shift is None else norm.shift.double())
    return (y * y.sigmoid() if norm.silu else y).movedim(-1, 1)


def make_video(shape, device, dtype, layout=CHANNELS_LAST, seed=0):
    """Channels and clips differ in size and mean, so that mixing up their statistics shows."""
    generator = torch.Generator().manual_seed(seed)
    gain, mean = torch.rand(2, *shape[:2], 1, 1, 1, generator=generator) + 0.5
    return (torch.randn(shape, generator=generator) * gain + mean).to(device, dtype, memory_format=layout)


def make_random_norm(groups, channels, device, dtype, **options):
    """Wan's RMS norm if `groups` is 0, and otherwise a GroupNorm."""
    scale, shift = torch.randn(2, channels, generator=torch.Generator().manual_seed(1)).to(device, dtype)
    options = {"scale": scale.clone(), "shift": shift.clone()} | options
    return GroupNorm(groups, **options) if groups else RMSNorm(**{"eps": 0.0, "min_norm": 1e-12} | options)
