"""Plan the gradients of norm + SiLU. They are bound by memory and have no Hopper kernel, so sm90 runs Triton's."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from avkernels.dispatch.backend import BackendSelection, Gpu
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.dispatch.vae_layers import select_triton_backend
from avkernels.kernels.norms import Norm, make_norm
from avkernels.kernels.problems.norm import NormProblem
from avkernels.kernels.reference import gradients as reference

_MAX_TRITON_CHANNELS = 8192


def plan_norm_backward(problem: NormProblem, needs_grads: Sequence[bool], gpu: Gpu | None) -> Plan:
    """The launcher takes dy, x, scale and shift. `needs_grads` selects among the gradients of the last three."""
    (shape, _, dtype, _), desc, memory_format = problem.x, problem.norm, problem.output_format
    if shape[1] > _MAX_TRITON_CHANNELS:
        selection = BackendSelection("torch", f"channels={shape[1]} exceeds the limit of {_MAX_TRITON_CHANNELS}")
    else:  # the kernel computes in float32, so it serves that dtype too
        selection = select_triton_backend(torch.float16 if dtype == torch.float32 else dtype, gpu)

    def make_launcher() -> Launcher:
        is_triton = selection.backend == "triton"
        fill_grads = (
            importlib.import_module("avkernels.kernels.triton.norm_backward").compute_norm_grads
            if is_triton
            else _run_reference
        )

        def launch_backward(dy: Tensor, x: Tensor, scale: Any, shift: Any) -> tuple[Tensor | None, ...]:
            grads = (
                torch.empty_like(x, memory_format=memory_format) if needs_grads[0] else None,
                scale.new_empty(scale.shape) if needs_grads[1] else None,
                shift.new_empty(shift.shape) if needs_grads[2] else None,
            )
            dy, x = dy.contiguous(memory_format=memory_format), x.contiguous(memory_format=memory_format)
            fill_grads(dy, x, make_norm(scale, shift, desc.groups, desc.eps, desc.min_norm, desc.silu), *grads)
            return grads

        return launch_backward

    return Plan(selection, make_launcher)


def _run_reference(dy: Tensor, x: Tensor, norm: Norm, *grads: Tensor | None) -> None:
    for grad, value in zip(grads, reference.compute_norm_grads(dy, x, norm), strict=True):
        if grad is not None:
            grad.copy_(value)
