"""One small call of each registered op, with every optional tensor present."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import avkernels as ak
from avkernels.kernels.upsampling import arrange_weights
from avkernels.ops.conformer_stages import forward_operator
from avkernels.ops.conv3d_relu import conv3d_relu, conv3d_silu
from avkernels.ops.distance_scores import score_distances
from avkernels.ops.group_norm_parts import compute_coefficients
from avkernels.ops.linear import apply_layer_norm, apply_linear
from avkernels.ops.local_attention import attend_locally
from avkernels.ops.masked_attention import attend_with_mask
from avkernels.ops.norm_conv3d_norm import norm_conv3d_norm
from avkernels.ops.rowwise import transform_rows
from avkernels.ops.scaled import scaled_conv3d, scaled_norm_silu
from avkernels.ops.strided_conv3d import strided_conv3d
from avkernels.ops.subsampling import subsample_frames
from avkernels.ops.upsampling import upsampling_conv
from avkernels.ops.vae_blocks import add_pooled, depthwise_conv, linear_attention, time_conv
from avkernels.ops.vae_layers import frame_attention, spread_channels, temporal_attention
from avkernels.ops.vae_passes import make_frames, make_patches, modulate_silu, pack_voxels, unpack_voxels

_CLIP, _WEIGHT, _VECTOR = (1, 16, 2, 4, 8), (16, 16, 3, 3, 3), (16,)
_CONV = [_CLIP, _WEIGHT, _VECTOR, _CLIP, _CLIP]
_CONFORMER = [(2, 5, 16), _VECTOR, _VECTOR, (32, 16), (32,), (16, 3), _VECTOR, _VECTOR, (16, 16), *[_VECTOR] * 4]


class OpCall(NamedTuple):
    function: Callable
    shapes: list

    def make_inputs(self, dtype, device):
        """Return positive tensors, with the clips channels-last."""
        generator = torch.Generator().manual_seed(0)
        inputs = [(0.1 + torch.rand(shape, generator=generator) / 4).to(device, dtype) for shape in self.shapes]
        return [t.contiguous(memory_format=torch.channels_last_3d) if t.shape == _CLIP else t for t in inputs]

    def run_op(self, *inputs):
        outputs = self.function(*inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)


def _run_conv(x, weight, bias, cache, residual):
    return ak.causal_conv3d(x, weight, bias, cache=cache, residual=residual)


def _run_conv_norm(x, weight, bias, cache, residual, *affine):
    return ak.causal_conv3d_norm(x, weight, bias, ak.RMSNorm(*affine), keep_raw=True, cache=cache, residual=residual)


def _run_norm_conv(x, weight, bias, cache, residual, *affine):
    return ak.norm_causal_conv3d(
        x, ak.RMSNorm(*affine), weight, bias, cache=cache, residual=residual, algorithm="nested"
    )


def _run_norm_conv_norm(x, weight, bias, residual, *affine):
    options = {"output_norm": ak.GroupNorm(4, *affine[2:]), "residual": residual, "algorithm": "nested"}
    return norm_conv3d_norm(x, ak.GroupNorm(4, *affine[:2]), weight, bias, **options)


def _run_scaled_conv(*tensors):
    x, weight, bias, cache, residual, *affine = (tensor.float() for tensor in tensors)
    options = {"keep_raw": True, "cache": cache, "residual": residual}
    return scaled_conv3d(x, weight, bias, None, ak.RMSNorm(*affine), **options)[::-1]


def _run_scaled_norm(x, scale, shift):
    return scaled_norm_silu(x.float(), ak.RMSNorm(scale.float(), shift.float())).float() / 1024


def _run_conformer(*tensors, **keywords):
    *positional, dw_bias, mean, variance = tensors
    return ak.conformer_conv_module(*positional, dw_bias=dw_bias, bn_stats=(mean, variance), **keywords)


def _run_streaming_conformer(*tensors):
    return _run_conformer(*tensors[:-1], cache=tensors[-1], options=ak.ConformerOptions(padding="causal"))


def _run_conformer_stages(*tensors):
    """The public function bypasses this op on a GPU in float32."""
    x, ln_w, ln_b, w1, b1, dw, bn_w, bn_b, w2, b2, dw_bias, mean, variance = tensors
    arguments = x, ln_w, ln_b, w1, b1, dw, dw_bias, bn_w, bn_b, w2, b2, mean, variance, None, None, None
    return forward_operator(arguments, (1e-5, 1e-5, 1, "layer", "affine", "silu", "sigmoid", True, 1.0))[0]


def _run_attention(*tensors):
    return ak.relative_position_attention(*tensors[:4], content_bias=tensors[4], position_bias=tensors[5])


def _run_anyres(mean, std):
    pixels = torch.arange(16 * 8 * 3, device=mean.device).to(torch.uint8).view(1, 16, 8, 3)
    return ak.any_res_image_split(pixels, mean, std, 2, 1, dtype=torch.float32)


OP_CALLS = {
    "causal_conv3d": OpCall(_run_conv, _CONV),
    "causal_conv3d_norm": OpCall(_run_conv_norm, [*_CONV, _VECTOR, _VECTOR]),
    "norm_causal_conv3d": OpCall(_run_norm_conv, [*_CONV, _VECTOR, _VECTOR]),
    "norm_conv3d_norm": OpCall(_run_norm_conv_norm, [*_CONV[:4], *[_VECTOR] * 4]),
    "norm_silu": OpCall(lambda x, *affine: ak.norm_silu(x, ak.GroupNorm(4, *affine)), [_CLIP, _VECTOR, _VECTOR]),
    "scaled_conv3d": OpCall(_run_scaled_conv, [*_CONV, _VECTOR, _VECTOR]),
    "conv3d_relu": OpCall(conv3d_relu, [*_CONV[:3], _CLIP]),
    "conv3d_silu": OpCall(conv3d_silu, [*_CONV[:3], _CLIP]),
    "depthwise_conv": OpCall(
        lambda *tensors: depthwise_conv(*tensors, True), [(1, 4, 5, 16), (16, 1, 3, 3), _VECTOR, _VECTOR]
    ),
    "linear_attention": OpCall(lambda *tensors: linear_attention(*tensors, 16, 0.5), [(2, 9, 48), (48, 16)]),
    "time_conv": OpCall(lambda *tensors: time_conv(*tensors, 2), [(1, 3, 5, 16), (16, 16, 3), _VECTOR, (1, 3, 5, 16)]),
    "add_pooled": OpCall(add_pooled, [(1, 2, 3, 16), (1, 4, 6, 8)]),
    "strided_conv3d": OpCall(strided_conv3d, _CONV[:3]),
    "upsampling_conv": OpCall(
        lambda x, weight, *others: upsampling_conv(x, arrange_weights(weight), *others, 2),
        [(1, 2, 4, 8, 16), (16, 16, 3, 3), _VECTOR, (1, 1, 4, 8, 32)],
    ),
    "scaled_norm_silu": OpCall(_run_scaled_norm, [_CLIP, _VECTOR, _VECTOR]),
    "conformer_conv_module": OpCall(_run_conformer, _CONFORMER),
    "conformer_conv_module_streaming": OpCall(_run_streaming_conformer, [*_CONFORMER, (2, 2, 16)]),
    "conformer_stages": OpCall(_run_conformer_stages, _CONFORMER),
    "transform_rows": OpCall(
        lambda x, w, b, r: transform_rows(x, weight=w, eps=1e-5, bias=b, residual=r),
        [(2, 5, 16), _VECTOR, _VECTOR, (2, 5, 16)],
    ),
    "attend_locally": OpCall(
        lambda *tensors: attend_locally((*tensors[:5], tensors[5] + 1, *[None] * 9), (2, 4, 2, 1.0, 1.0, -1e9)),
        [*[(2, 5, 2, 16)] * 3, (3, 2, 16), _VECTOR, ()],
    ),
    "attend_with_mask": OpCall(
        lambda x, mask, *tensors: attend_with_mask(x, 16, mask, tensors[:2], tensors[2:], (1e-5, 1e-5)),
        [(2, 5, 96), (2, 1, 5, 5), (1, 5, 16), (1, 5, 16), _VECTOR, _VECTOR],
    ),
    "score_distances": OpCall(
        lambda query, table: score_distances((query, table, torch.eye(5, device=query.device).long(), None)),
        [(2, 5, 2, 16), (3, 16)],
    ),
    "relative_position_attention": OpCall(_run_attention, [*[(2, 5, 2, 64)] * 3, (9, 2, 64), (2, 64), (2, 64)]),
    "linear": OpCall(
        lambda x, w, b, r: apply_linear(x, [w], [b], residual=r), [(2, 5, 16), (16, 16), _VECTOR, (2, 5, 16)]
    ),
    "layer_norm": OpCall(
        lambda x, *affine: apply_layer_norm(x, *affine, 1e-5, x.dtype), [(2, 5, 16), _VECTOR, _VECTOR]
    ),
    "subsample_frames": OpCall(subsample_frames, [(2, 9, 8, 1), *[(16, 1, 3, 3), _VECTOR] * 2]),
    "to_ndhwc": OpCall(ak.to_ndhwc, [(1, 12, 2, 4, 8)]),
    "to_ncdhw": OpCall(lambda g: ak.to_ncdhw(g, 12), [(1, 2, 4, 8, 16)]),
    "conv3d_layout_transform": OpCall(ak.conv3d_layout_transform, [(1, 12, 2, 4, 8), (1, 2, 4, 8, 16)]),
    "any_res_image_split": OpCall(_run_anyres, [(3,), (3,)]),
    "frame_attention": OpCall(lambda *tensors: frame_attention(*tensors, 16), [(1, 32, 64)] * 3),
    "temporal_attention": OpCall(lambda qkv: temporal_attention(qkv, 2, 1e-12), [(1, 3, 5, 192)]),
    "spread_channels": OpCall(lambda x: spread_channels(x, 16, 2), [(1, 2, 4, 8, 16)]),
    "unpack_voxels": OpCall(lambda *clips: unpack_voxels(*clips, 2, 2, 1), [(1, 2, 4, 8, 64), (1, 2, 4, 8, 32)]),
    "pack_voxels": OpCall(lambda *clips: pack_voxels(*clips, 2, 2), [(1, 2, 4, 8, 16), (1, 2, 4, 8, 32)]),
    "make_frames": OpCall(lambda x: make_frames(x, 2, False, x.dtype), [(1, 12, 2, 4, 8)]),
    "make_patches": OpCall(lambda x: make_patches(x, 2, x.dtype), [(1, 3, 2, 4, 8)]),
    "group_norm_part": OpCall(
        lambda x, *affine: compute_coefficients(x, ak.GroupNorm(2, *affine)), [_CLIP, _VECTOR, _VECTOR]
    ),
    "modulate_silu": OpCall(modulate_silu, [(1, 2, 4, 8, 16), *[(1, 2, 2, 2, 16)] * 2, (1, 3, 16)]),
}
