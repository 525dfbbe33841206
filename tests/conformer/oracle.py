"""Random modules, and their outputs in float64 from the definition."""

import math

import torch

from avkernels import ConformerOptions, conformer_conv_module
from avkernels.ops.conformer_stages import StageOptions
from tests.assertions import assert_relative_error_within, call_with_poisoned_memory

# For the whole tensor. The error of one frame or channel has a larger variance, which SLICE_FACTOR allows for.
TOLERANCE = {torch.bfloat16: 5e-3, torch.float16: 1.5e-3, torch.float32: 1e-5, torch.float64: 1e-12}
SLICE_FACTOR = 4


def make_inputs(batch, frames, width, taps, dtype, device, *, inner=None, seed=0):
    """Return the ten tensors by name. Affines and biases are large enough that omitting one exceeds the tolerance."""
    inner, generator = inner or width, torch.Generator(device).manual_seed(seed)

    def make_random_tensor(*shape, scale=1.0, shift=0.0, dtype=dtype):
        return torch.empty(shape, device=device, dtype=dtype).normal_(shift, scale, generator=generator)

    def make_affine(size):
        affine_dtype = torch.promote_types(dtype, torch.float32)
        return make_random_tensor(size, scale=0.2, shift=1, dtype=affine_dtype), make_random_tensor(
            size, scale=0.2, dtype=affine_dtype
        )

    (ln_w, ln_b), (bn_w, bn_b) = make_affine(width), make_affine(inner)
    return {
        "x": make_random_tensor(batch, frames, width),
        "ln_w": ln_w,
        "ln_b": ln_b,
        "w1": make_random_tensor(2 * inner, width, scale=width**-0.5),
        "b1": make_random_tensor(2 * inner, scale=0.2),
        "dw": make_random_tensor(inner, taps, scale=taps**-0.5),
        "bn_w": bn_w,
        "bn_b": bn_b,
        "w2": make_random_tensor(width, inner, scale=inner**-0.5),
        "b2": make_random_tensor(width, scale=0.1),
    }


def compute_expected(
    x, ln_w, ln_b, w1, b1, dw, bn_w, bn_b, w2, b2, eps=1e-5, *,
    lengths=None, mask=None, dw_bias=None, bn_stats=None, options=None, stages=None,
):  # fmt: skip
    options, stages = options or ConformerOptions(), stages or StageOptions()
    limits = [-math.inf, math.inf] * 3 if stages.limits is None else stages.limits.tolist()
    x, w1, dw, w2 = x.double(), w1.double().flatten(1), dw.double().flatten(1), w2.double().flatten(1)
    (inner, taps), frames = dw.shape, x.shape[1]
    h = _apply_norm(x, options.pre_norm, eps) * _get_or_default(ln_w, 1) + _get_or_default(ln_b, 0)
    h = (h.clamp(*limits[:2]) @ w1.T + _get_or_default(b1, 0)).clamp(*limits[2:4])
    h = h[..., :inner] * h[..., inner:].sigmoid() * (h[..., inner:] if stages.gate == "silu" else 1)
    if lengths is not None:
        mask = torch.arange(frames, device=x.device)[None] < lengths[:, None]
    if mask is not None:
        h = h.masked_fill(~mask[..., None], 0)
    left = {"same": taps // 2, "causal": taps - 1}.get(str(options.padding), options.padding[0])
    padded = torch.cat([h.new_zeros(len(h), left, inner), h, h.new_zeros(len(h), taps, inner)], 1)
    h = sum(padded[:, tap : tap + frames] * dw[:, tap] for tap in range(taps)) + _get_or_default(dw_bias, 0)
    if stages.bn_momentum is not None:
        bn_stats = h.mean((0, 1)), h.var((0, 1), correction=0)
    if bn_stats is not None:
        h = (h - bn_stats[0].double()) / (bn_stats[1].double() + options.mid_eps).sqrt()
    h = _apply_norm(h, options.mid_norm, options.mid_eps) * _get_or_default(bn_w, 1) + _get_or_default(bn_b, 0)
    if not stages.has_activation:
        pass
    elif options.activation == "silu":
        h = h * h.sigmoid()
    elif options.activation == "gelu":
        h = h * (1 + (h / math.sqrt(2)).erf()) / 2
    else:
        h = torch.logaddexp(h - 1, h.new_zeros(())) - 0.08 * h - 0.313261687
    return h.clamp(*limits[4:]) @ w2.T + _get_or_default(b2, 0) + (x if options.residual else 0)


def assert_close(actual, expected):
    assert_relative_error_within(actual, expected, TOLERANCE[actual.dtype], axes=())
    assert_relative_error_within(actual, expected, TOLERANCE[actual.dtype] * SLICE_FACTOR)


def check_conformer(inputs, **keywords):
    y = call_with_poisoned_memory(conformer_conv_module, **inputs, **keywords)
    assert y.is_contiguous() and y.dtype == inputs["x"].dtype
    assert_close(y, compute_expected(**inputs, **keywords))
    return y


def _get_or_default(vector, default):
    return default if vector is None else vector.double()


def _apply_norm(h, norm_kind, eps):
    if norm_kind == "layer":
        h = h - h.mean(-1, keepdim=True)
    return h / ((h * h).mean(-1, keepdim=True) + eps).sqrt() if norm_kind in ("layer", "rms") else h
