"""The first derivatives of the two ops that join a norm and a conv. Each recomputes the tensor between them."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from avkernels.kernels.norms import make_norm
from avkernels.ops.conv3d import ConvArguments, causal_conv3d
from avkernels.ops.conv3d_backward import compute_conv_grads
from avkernels.ops.norm import norm_silu
from avkernels.ops.norm_backward import compute_norm_grads

_VECTOR_NAMES = frozenset(("scale", "shift"))


def compute_input_norm_grads(
    arguments: Any, conv: ConvArguments, dy: Tensor, names: Collection[str]
) -> dict[str, Tensor]:
    """For a norm of `conv.x` and `conv.cache`. Their activations are needed only for the weight's gradient."""
    vector_names = _VECTOR_NAMES.intersection(names)
    raw = {name: tensor for name, tensor in (("x", conv.x), ("cache", conv.cache)) if tensor is not None}
    if "weight" in names:
        settings = arguments.groups, arguments.eps, arguments.min_norm, arguments.silu
        norm = make_norm(arguments.scale, arguments.shift, *settings)
        conv = conv._replace(
            x=norm_silu(conv.x, norm), cache=None if conv.cache is None else norm_silu(conv.cache, norm)
        )
    conv = conv._replace(algorithm="auto" if conv.algorithm == "nested" else conv.algorithm, normalized_input=True)
    grads = compute_conv_grads(conv, dy, {*names, *(raw if vector_names else ())})
    del conv  # frees the activations
    for input_name in [name for name in raw if name in grads]:
        norm_names = vector_names | ({"x"} if input_name in names else set())
        for name, grad in compute_norm_grads(arguments, raw[input_name], grads.pop(input_name), norm_names).items():
            key = input_name if name == "x" else name
            grads[key] = grads[key] + grad if key in grads else grad
    return grads


def compute_output_norm_grads(
    arguments: Any, conv: ConvArguments, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor], names: Collection[str]
) -> dict[str, Tensor]:
    """For a norm of the conv's result, which `saved` holds if the caller has kept it."""
    raw = saved[0] if saved else causal_conv3d(**conv._asdict())
    conv_names = set(names) - _VECTOR_NAMES
    grads = compute_norm_grads(arguments, raw, grad_outputs[0], {*names, "x"} if conv_names else names)
    if not conv_names:
        return grads
    dy = grads.pop("x") + grad_outputs[1] if saved else grads.pop("x")
    return grads | compute_conv_grads(conv, dy, conv_names)
