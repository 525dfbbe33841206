"""The norm that Wan and HunyuanVideo 1.5 define for themselves."""

from typing import Any

from torch import Tensor

from avkernels.nn.layer_check import LayerSpec, get_tensor


def make_unit_length_norm_spec(class_path: str, spatial_rank: int = 3) -> LayerSpec:
    """`F.normalize(x) * scale * gamma + bias`, where `bias` is a tensor or the number 0."""

    def check_norm(layer: Any) -> str | None:
        gamma, bias = get_tensor(layer, "gamma"), get_tensor(layer, "bias")
        if gamma.shape[1:] != (1,) * spatial_rank or (isinstance(bias, Tensor) and bias.shape != gamma.shape):
            return "does not have one weight for each channel"
        scale = layer.__dict__.get("scale")
        return None if type(scale) is float and scale == gamma.shape[0] ** 0.5 else "has another scale than sqrt(C)"

    return LayerSpec(
        class_path,
        {"channel_first": True},
        variables=("scale",),
        tensors=("gamma",),
        tensors_or_zero=("bias",),
        check=check_norm,
    )
