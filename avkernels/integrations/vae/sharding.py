"""Rewrite a coder's steps so that each rank of a process group computes some rows of every frame."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from avkernels.integrations.collectives import gather_tensors
from avkernels.integrations.shared_call import warn_unsharded
from avkernels.integrations.vae.layers import Attention, Conv, make_contiguous
from avkernels.integrations.vae.row_shards import RowLayout, RowShards
from avkernels.integrations.vae.steps import Step, return_input
from avkernels.kernels.integers import ceil_div
from avkernels.kernels.norms import GroupNorm
from avkernels.ops.group_norm_parts import apply_coefficients, compute_coefficients


def shard_steps(stages: Sequence[list[Step]], x: Tensor, group: Any) -> tuple[Sequence[list[Step]], Tensor]:
    """Return consecutive lists of steps that take this rank's window and end with whole frames, and that window of `x`.

    They are returned unchanged without a `group`, or if a downsampling layer would meet an odd height.
    """
    if group is None:
        return stages, x
    factors = (step.get_row_factor() for steps in stages for step in steps)
    unit_rows = int(1 / min(itertools.accumulate(factors, operator.mul, initial=Fraction(1))))
    if x.shape[3] % unit_rows:
        warn_unsharded(f"a coder's input height, {x.shape[3]}, is no multiple of {unit_rows}")
        return stages, x
    rows_per_rank = ceil_div(x.shape[3] // unit_rows, group.size()) * unit_rows
    halo_rows = 1 if unit_rows == 1 else 2  # a stride of 2 needs windows that start on an even row
    shards = RowShards(group, RowLayout(x.shape[3], rows_per_rank, halo_rows))
    x, skip_count, has_valid_halo = shards.select_window(x), 0, True
    sharded_stages: list[list[Step]] = [[] for _ in stages]
    for steps, sharded in zip(stages, sharded_stages, strict=True):
        for step in steps:
            sharded += _shard_step(step, shards, has_valid_halo)
            layout, has_valid_halo = shards.layout.scale_rows(step.get_row_factor()), False
            shards = RowShards(group, layout)
            skip_count += step.save_count - (step.skip is not None)
            # Resampling scales the halo too. It is resized once no skip is left that would have the scaled one.
            if skip_count == 0 and layout.halo_rows != halo_rows:
                target = layout._replace(halo_rows=halo_rows)
                if unit_rows == 1:  # more rows divide more evenly
                    target = target._replace(rows_per_rank=ceil_div(layout.height, group.size()))
                sharded.append(Step(return_input, exchange=partial(shards.start_redistribution, target)))
                shards, has_valid_halo = RowShards(group, target), True
    sharded_stages[-1].append(Step(return_input, exchange=shards.start_gathering))
    return sharded_stages, x


def _shard_step(step: Step, shards: RowShards, has_valid_halo: bool) -> list[Step]:
    needs_halo = not has_valid_halo and (isinstance(step.layer, Conv) or step.is_stencil)
    if isinstance(step.layer, Attention):
        step = step._replace(layer=replace(step.layer, gather_frames=lambda x: shards.start_gathering(x)()))
    if not isinstance(step.norm, GroupNorm):
        return [step._replace(exchange=shards.start_halo_exchange) if needs_halo else step]
    norm = Step(partial(_run_group_norm, shards, step.norm, needs_halo), save_count=step.save_count)
    return [norm, step._replace(norm=None, save_count=0)]


def _run_group_norm(shards: RowShards, norm: GroupNorm, needs_halo: bool, x: Tensor) -> Tensor:
    """Each rank's means and variances are combined in float64, in the order of the ranks.

    The halo rows are in flight while the statistics of the owned rows are computed.
    """
    finish_exchange = shards.start_halo_exchange(x) if needs_halo else lambda: x
    owned, dtype = shards.select_owned_rows(x), torch.promote_types(x.dtype, torch.float32)
    if owned.numel():
        rows = make_contiguous(owned.movedim(1, -1)).movedim(-1, 1)
        local = compute_coefficients(rows, replace(norm, scale=None, shift=None))
    else:
        local = x.new_ones((x.shape[0], 3, x.shape[1]), dtype=dtype)
    means, factors, _ = gather_tensors(local, shards.group).double().unbind(2)
    shares = _get_row_shares(shards.layout, shards.group.size(), x.device)
    mean = (shares * means).sum(0)
    factor = (shares * (factors**-2 + (means - mean) ** 2)).sum(0).rsqrt()  # each variance includes `eps`
    factor = factor if norm.scale is None else factor * norm.scale
    shift = torch.zeros_like(mean) if norm.shift is None else norm.shift.double().expand_as(mean)
    return apply_coefficients(finish_exchange(), norm, torch.stack([mean, factor, shift], 1).to(dtype))


@lru_cache(64)
def _get_row_shares(layout: RowLayout, rank_count: int, device: torch.device) -> Tensor:
    shares = [[[len(layout.get_owned_rows(rank)) / layout.height]] for rank in range(rank_count)]
    return torch.tensor(shares, dtype=torch.float64, device=device)
