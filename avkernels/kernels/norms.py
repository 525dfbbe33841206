"""The norms that `norm_silu` and `causal_conv3d_norm` apply. Every backend reads these."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class RMSNorm:
    """Each voxel divided by the root mean square of its channels, then `* scale + shift`, then SiLU if `silu`.

    The divisor is `max(sqrt(mean(x**2) + eps), min_norm / sqrt(C))`. So `eps=0, min_norm=1e-12` gives
    `F.normalize(x, dim=1) * sqrt(C)`, the form that Wan and HunyuanVideo 1.5 use.
    """

    scale: Tensor | None = None
    shift: Tensor | None = None
    eps: float = 1e-6
    min_norm: float = 0.0
    silu: bool = True

    def get_min_mean_square(self, channels: int) -> float:
        return self.min_norm * self.min_norm / channels


@dataclass(frozen=True, eq=False)
class GroupNorm:
    """`F.group_norm(x, groups, scale, shift, eps)`, then SiLU if `silu`. The statistics span each whole clip."""

    groups: int
    scale: Tensor | None = None
    shift: Tensor | None = None
    eps: float = 1e-5
    silu: bool = True


Norm = RMSNorm | GroupNorm


def make_norm(scale: Tensor | None, shift: Tensor | None, groups: int, eps: float, min_norm: float, silu: bool) -> Norm:
    """Return the norm for a registered op's arguments, in which `groups` is 0 for an RMS norm."""
    return GroupNorm(groups, scale, shift, eps, silu) if groups else RMSNorm(scale, shift, eps, min_norm, silu)
