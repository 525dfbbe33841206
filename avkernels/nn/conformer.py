"""The Conformer convolution module as an nn.Module."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from avkernels.dispatch.backend import get_forced_backend
from avkernels.dispatch.untraced import call_untraced
from avkernels.kernels.problems.conformer_call import ACTIVATIONS, MID_NORMS, PRE_NORMS
from avkernels.kernels.reference import conformer as reference
from avkernels.kernels.torch_compat import PLAIN_TENSOR_TYPES
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Inspection, LayerSpec, get_child, get_tensor, is_traced_or_transformed
from avkernels.ops import conformer as op
from avkernels.ops.conformer import ConformerOptions, run_conformer
from avkernels.ops.conformer_stages import StageOptions, has_fused_backward
from avkernels.ops.validation import FLOAT_DTYPES, check_choice, check_tensor, get_autocast_dtype

_NORMS: dict[str, Any] = {"affine": nn.BatchNorm1d, "layer": nn.LayerNorm, "rms": nn.RMSNorm, "none": nn.Identity}
_NORM_SPECS = {
    "affine": specs.TRAINABLE_BATCH_NORM,
    "layer": specs.LAYER_NORM,
    "rms": specs.RMS_NORM,
    "none": specs.IDENTITY,
}
_DEFAULTS = ConformerOptions()


def _check_depthwise_padding(module: Any) -> str | None:
    conv = get_child(module, "depthwise_conv")
    keeps_length = conv.padding == (0,) and get_tensor(conv, "weight").shape[2] - 1 == sum(module._padding)
    return None if keeps_length else "the padding of depthwise_conv does not keep the length"


_SPECS = {
    (pre_norm, mid_norm): LayerSpec(
        f"{__name__}.ConformerConvModule",
        children={
            "pre_norm": (_NORM_SPECS[pre_norm],),
            "pointwise_conv1": (specs.POINTWISE_CONV1D,),
            "depthwise_conv": (specs.DEPTHWISE_CONV1D,),
            "mid_norm": (_NORM_SPECS[mid_norm],),
            "pointwise_conv2": (specs.POINTWISE_CONV1D,),
        },
        check=_check_depthwise_padding,
    )
    for pre_norm in PRE_NORMS
    for mid_norm in MID_NORMS
}


class ConformerConvModule(nn.Module):
    """`conformer_conv_module` with its weights, held in ordinary PyTorch layers.

    The layers are `pre_norm`, `pointwise_conv1`, `depthwise_conv`, `mid_norm` and `pointwise_conv2`. A `mid_norm`
    option of "affine" is a BatchNorm1d. They are called one by one when one has a hook, an adapter, a replaced
    method or a changed attribute, and to train where the op has no backward kernels.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: int = 31,
        *,
        inner_channels: int | None = None,
        bias: bool = True,
        depthwise_bias: bool = False,
        eps: float = 1e-5,
        options: ConformerOptions = _DEFAULTS,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        inner = channels if inner_channels is None else inner_channels
        for name, size in (("channels", channels), ("kernel_size", kernel_size), ("inner_channels", inner)):
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{name} must be a positive integer; got {size!r}")
        if not isinstance(options, ConformerOptions):
            raise TypeError(f"options must be a ConformerOptions; got {type(options).__name__}")
        check_choice("pre_norm", options.pre_norm, PRE_NORMS)
        check_choice("mid_norm", options.mid_norm, MID_NORMS)
        check_choice("activation", options.activation, ACTIVATIONS)
        left = op.get_left_padding(options.padding, kernel_size)
        self.options, self._padding, self._inner = options, (left, kernel_size - 1 - left), inner
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        self.pre_norm = _NORMS[options.pre_norm](channels, eps=eps, **factory_kwargs)
        self.pointwise_conv1 = nn.Conv1d(channels, 2 * inner, 1, bias=bias, **factory_kwargs)
        self.depthwise_conv = nn.Conv1d(inner, inner, kernel_size, groups=inner, bias=depthwise_bias, **factory_kwargs)
        self.mid_norm = _NORMS[options.mid_norm](inner, eps=options.mid_eps, **factory_kwargs)
        self.pointwise_conv2 = nn.Conv1d(inner, channels, 1, bias=bias, **factory_kwargs)

    def forward(
        self, x: Tensor, *, lengths: Tensor | None = None, mask: Tensor | None = None, cache: Tensor | None = None
    ) -> Any:
        """(B, T, C) to (B, T, C). With a `cache` (see `new_cache`), returns (output, next cache)."""
        spec, inspection = _SPECS[self.options.pre_norm, self.options.mid_norm], Inspection()
        if type(x) not in PLAIN_TENSOR_TYPES or is_traced_or_transformed() or inspection.check_root(self, spec, None):
            return self._call_layers(x, lengths, mask, cache)
        layers = [get_child(self, name) for name in spec.children]
        options = self.options._replace(padding=self._padding)
        if needs_original_layers(x, layers, inspection.tensors, get_autocast_dtype(x), None, cache):
            return self._call_layers(x, lengths, mask, cache)
        return run_fused_layers(x, layers, options, lengths=lengths, mask=mask, cache=cache)

    def new_cache(self, x: Tensor) -> Tensor:
        """The cache that starts a stream whose first chunk is `x`."""
        return x.new_zeros(x.shape[0], sum(self._padding), self._inner)

    def extra_repr(self) -> str:
        return repr(self.options)

    def _call_layers(self, x: Tensor, lengths: Tensor | None, mask: Tensor | None, cache: Tensor | None) -> Any:
        if not isinstance(x, Proxy):
            self._check_frames(x, lengths, mask, cache)
        h = F.glu(self.pointwise_conv1(self.pre_norm(x).mT), dim=1).mT
        h = reference.mask_padding_frames(h, lengths, mask)
        if cache is None:
            h = F.pad(h, (0, 0, *self._padding))
        else:
            h = torch.cat([cache.to(h.dtype), h], dim=1)
            cache = reference.get_last_frames(h, self._padding[0], lengths).contiguous()
        h = self.depthwise_conv(h.mT)
        h = self.mid_norm(h) if self.options.mid_norm == "affine" else self.mid_norm(h.mT).mT
        h = self.pointwise_conv2(reference.apply_activation(h, self.options.activation)).mT
        y = (h + x if self.options.residual else h).contiguous()
        return y if cache is None else (y, cache)

    def _check_frames(self, x: Tensor, lengths: Tensor | None, mask: Tensor | None, cache: Tensor | None) -> None:
        """Refuses what the op refuses, and what PyTorch would broadcast or misread."""
        check_tensor("x", x, ("B", "T", "C"), FLOAT_DTYPES)
        if lengths is not None and mask is not None:
            raise ValueError("give lengths or mask, not both")
        if lengths is not None:
            check_tensor("lengths", lengths, x.shape[:1], (torch.int64, torch.int32))
        if mask is not None:
            check_tensor("mask", mask, x.shape[:2], (torch.bool,))
        if cache is not None:
            if self._padding[1]:
                raise ValueError(f"cache requires options.padding='causal'; got (left, right) = {self._padding}")
            check_tensor("cache", cache, (x.shape[0], self._padding[0], self._inner), FLOAT_DTYPES)


def needs_original_layers(
    x: Tensor,
    layers: Sequence[Any],
    weights: Sequence[Tensor],
    dtype: torch.dtype,
    stage_options: StageOptions | None,
    cache: Tensor | None,
) -> bool:
    """Return whether the call needs the staged op where that has no kernels, and would be slower than the layers."""
    if stage_options is None and not _trains_batch_norm(layers[3]):
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in (x, *weights)):
            return False
    elif cache is not None:
        return True
    has_kernels = cache is None and has_fused_backward(x, dtype, get_tensor(layers[2], "weight").shape[2])
    return not has_kernels and call_untraced(get_forced_backend) is None


def run_fused_layers(
    x: Tensor,
    layers: Sequence[Any],
    options: ConformerOptions,
    stage_options: StageOptions | None = None,
    *,
    casts_weights: bool = False,
    glu_biases: Sequence[Tensor] = (),
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    cache: Tensor | None = None,
    row_count: Tensor | None = None,
) -> Any:
    """Run the op on the current weights of (first norm, expansion, depthwise convolution, middle norm, projection).

    `casts_weights` gives the matrices the dtype of `x`. `glu_biases` are added to the values and to the gates.
    """
    pre, expand, depthwise, mid, project = layers
    w1, dw, w2 = get_tensor(expand, "weight"), get_tensor(depthwise, "weight"), get_tensor(project, "weight")
    if casts_weights:
        w1, dw, w2 = w1.to(x.dtype), dw.to(x.dtype), w2.to(x.dtype)
    b1 = get_tensor(expand, "bias")
    if glu_biases:
        b1 = torch.cat([*glu_biases], 1).flatten() + (0 if b1 is None else b1)
    if options.mid_norm != "none":
        options = options._replace(mid_eps=get_epsilon(mid, x))
    if _trains_batch_norm(mid):
        batch_count = get_tensor(mid, "num_batches_tracked")
        stage_options = (stage_options or StageOptions())._replace(bn_momentum=mid.momentum, batch_count=batch_count)
    stats = [
        get_tensor(mid, name) if options.mid_norm == "affine" else None for name in ("running_mean", "running_var")
    ]
    tensors = (
        x, get_tensor(pre, "weight"), get_tensor(pre, "bias"), w1, b1, dw, get_tensor(depthwise, "bias"),
        get_tensor(mid, "weight"), get_tensor(mid, "bias"), *stats, w2, get_tensor(project, "bias"),
        lengths, mask, cache, row_count,
    )  # fmt: skip
    return run_conformer(tensors, 0.0 if options.pre_norm == "none" else get_epsilon(pre, x), options, stage_options)


def _trains_batch_norm(norm: Any) -> bool:
    return type(norm) is nn.BatchNorm1d and norm.training


def get_epsilon(norm: Any, x: Tensor) -> float:
    """transformers' RMS norms use either name, depending on the release. nn.RMSNorm also takes None."""
    epsilon = norm.eps if "eps" in norm.__dict__ else norm.variance_epsilon
    return torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if epsilon is None else epsilon
