"""nn.Module forms of the ops."""

from avkernels.nn.conformer import ConformerConvModule
from avkernels.nn.conv3d import CausalConv3d
from avkernels.nn.norm import GroupNormSiLU, RMSNormSiLU

__all__ = [
    "CausalConv3d",
    "ConformerConvModule",
    "GroupNormSiLU",
    "RMSNormSiLU",
]
