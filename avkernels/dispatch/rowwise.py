"""Plan the speech ops that have only Triton kernels, which sm90 runs too."""

import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from avkernels.dispatch.backend import BackendSelection, Gpu, get_size_unsupported_reason
from avkernels.dispatch.plan import Plan
from avkernels.dispatch.vae_layers import select_triton_backend
from avkernels.kernels.hopper.attention.config import MAX_HEAD_SIZE
from avkernels.kernels.problems.distance_scores import DistanceScoresCall
from avkernels.kernels.problems.local_attention import LOCAL_ATTENTION_TENSOR_COUNT, LocalAttentionCall
from avkernels.kernels.problems.masked_attention import (
    MASKED_ATTENTION_TENSOR_COUNT,
    WIDE_HEAD_SIZES,
    MaskedAttentionCall,
)
from avkernels.kernels.problems.rowwise import ROWWISE_TENSOR_COUNT, RowwiseCall
from avkernels.kernels.reference.distance_scores import score_distances
from avkernels.kernels.reference.local_attention import attend_locally
from avkernels.kernels.reference.masked_attention import attend_with_mask
from avkernels.kernels.reference.rowwise import transform_rows

_MAX_WIDTH, _MAX_TAPS, _MAX_CONTEXT = 2**16, 64, 64


def plan_rowwise(call: RowwiseCall, gpu: Gpu | None) -> Plan:
    limits = ("channels", call.x.shape[2], _MAX_WIDTH), ("taps", 0 if call.taps is None else len(call.taps), _MAX_TAPS)
    reason = "dtype is float64" if call.dtype == torch.float64 else get_size_unsupported_reason("the kernels", *limits)
    return _plan_kernel("rowwise", transform_rows, call, call[ROWWISE_TENSOR_COUNT:], gpu, reason)


def plan_local_attention(call: LocalAttentionCall, gpu: Gpu | None) -> Plan:
    reason = get_size_unsupported_reason("the kernels", ("keys for each block", call.context_size, _MAX_CONTEXT))
    return _plan_kernel("local_attention", attend_locally, call, call[LOCAL_ATTENTION_TENSOR_COUNT:], gpu, reason)


def plan_masked_attention(call: MaskedAttentionCall, gpu: Gpu | None) -> Plan:
    limits = (
        ("channels per head", call.head_size, call.head_size if call.head_size in WIDE_HEAD_SIZES else MAX_HEAD_SIZE),
        ("queries", math.prod(call.get_score_shape()[:3]), 2**30),
    )
    settings, reason = call[MASKED_ATTENTION_TENSOR_COUNT:], get_size_unsupported_reason("the kernels", *limits)
    return _plan_kernel("masked_attention", attend_with_mask, call, settings, gpu, reason)


def plan_distance_scores(call: DistanceScoresCall, gpu: Gpu | None) -> Plan:
    return _plan_kernel("distance_scores", score_distances, call, (), gpu, None)


def _plan_kernel(
    module_name: str, reference: Callable[..., Tensor], call: Any, settings: Any, gpu: Gpu | None, reason: str | None
) -> Plan:
    selection, make_call = select_triton_backend(torch.float32, gpu), type(call)._make
    if reason or call[0].numel() == 0 or call[0].dtype == torch.float64:
        selection = BackendSelection("torch", reason or "the input is empty, or float64")
    if selection.backend != "triton":
        return Plan(selection, lambda: lambda *tensors: reference(make_call(tensors + settings)))
    return Plan(
        selection, lambda: importlib.import_module(f"avkernels.kernels.triton.{module_name}").make_launcher(call)
    )
