"""GPU kernels for video VAEs, speech encoders and vision-language preprocessing."""

from avkernels.dispatch.backend import use_backend
from avkernels.dispatch.explain import explain, precompile
from avkernels.integrations.accelerate import accelerate, restore
from avkernels.integrations.streaming import StreamingDecoder, StreamingEncoder
from avkernels.kernels.norms import GroupNorm, RMSNorm
from avkernels.ops.anyres import any_res_image_split
from avkernels.ops.attention import relative_position_attention
from avkernels.ops.conformer import ConformerOptions, conformer_conv_module
from avkernels.ops.conv3d import causal_conv3d
from avkernels.ops.conv3d_norm import causal_conv3d_norm
from avkernels.ops.layout import conv3d_layout_transform, to_ncdhw, to_ndhwc
from avkernels.ops.norm import norm_silu
from avkernels.ops.norm_conv3d import norm_causal_conv3d
from avkernels.ops.processor.processor import AnyResProcessor

__all__ = [
    "AnyResProcessor",
    "GroupNorm",
    "RMSNorm",
    "StreamingDecoder",
    "StreamingEncoder",
    "causal_conv3d_norm",
    "norm_causal_conv3d",
    "norm_silu",
    "ConformerOptions",
    "accelerate",
    "any_res_image_split",
    "conformer_conv_module",
    "causal_conv3d",
    "conv3d_layout_transform",
    "explain",
    "precompile",
    "relative_position_attention",
    "restore",
    "to_ncdhw",
    "to_ndhwc",
    "use_backend",
]
