"""The torch.nn layers that fused code reproduces."""

from dataclasses import replace
from typing import Any

from torch import nn

from avkernels.kernels.torch_compat import CONV_PAD_ATTRIBUTE, get_children
from avkernels.nn.layer_check import CALL_METHODS, Choices, LayerSpec, get_class_path, get_tensor

_CONTAINER_METHODS = ("__iter__", "__getitem__", "__len__")
_SEQUENTIAL_METHODS = (*CALL_METHODS, "__iter__")


def make_conv_spec(class_path: str, kernel_size: tuple[int, ...], /, **constants: Any) -> LayerSpec:
    """A dense convolution with stride 1 and no padding, except as `constants` say. `...` allows any value."""
    ones, zeros = (1,) * len(kernel_size), (0,) * len(kernel_size)
    constants = {"stride": ones, "padding": zeros, "dilation": ones, "groups": 1, "padding_mode": "zeros"} | constants

    def check_kernel_size(layer: Any) -> str | None:
        return None if get_tensor(layer, "weight").shape[2:] == kernel_size else f"has no {kernel_size} kernel"

    return LayerSpec(
        class_path,
        {name: value for name, value in constants.items() if value is not ...},
        variables=(*constants, CONV_PAD_ATTRIBUTE),
        tensors=("weight",),
        optional_tensors=("bias",),
        check=check_kernel_size,
    )


def make_list_spec(*items: LayerSpec | None) -> LayerSpec:
    """A ModuleList of any length."""
    return LayerSpec(get_class_path(nn.ModuleList), items=items, methods=_CONTAINER_METHODS)


def make_sequential_spec(*items: LayerSpec) -> LayerSpec:
    """A Sequential of any length, whose `forward` fused code bypasses."""
    return LayerSpec(get_class_path(nn.Sequential), items=items, methods=_SEQUENTIAL_METHODS)


def make_sequence_spec(cls: type, *items: Choices) -> LayerSpec:
    """A Sequential or a ModuleList with exactly these items, in this order."""
    children = {str(index): choices for index, choices in enumerate(items)}
    names = list(children)

    def check_items(layer: Any) -> str | None:
        return None if list(get_children(layer)) == names else f"does not have exactly the items {', '.join(names)}"

    methods = _SEQUENTIAL_METHODS if cls is nn.Sequential else _CONTAINER_METHODS
    return LayerSpec(get_class_path(cls), children=children, check=check_items, methods=methods)


def _check_dropout(layer: Any) -> str | None:
    return "is a dropout in training mode" if layer.training and layer.p != 0 else None


def _check_batch_norm(layer: Any) -> str | None:
    return "is a BatchNorm in training mode" if layer.training else _check_running_statistics(layer)


def _check_running_statistics(layer: Any) -> str | None:
    if get_tensor(layer, "running_mean") is None or get_tensor(layer, "running_var") is None:
        return "keeps no running statistics"
    if layer.training and not (
        layer.track_running_stats and type(layer.momentum) is float and 0 <= layer.momentum <= 1
    ):
        return "trains without an exponential average of its statistics"
    return None


def _check_normalized_shape(layer: Any) -> str | None:
    shape, weight = layer.normalized_shape, get_tensor(layer, "weight")
    is_per_frame = len(shape) == 1 and (weight is None or weight.shape == shape)
    return None if is_per_frame else "does not normalize over the channels alone"


def _check_pointwise(layer: Any) -> str | None:
    shape = get_tensor(layer, "weight").shape
    is_pointwise = len(shape) == 3 and shape[2] == 1 and layer.padding in ((0,), "same", "valid")
    return None if is_pointwise else "is not pointwise"


def _check_depthwise(layer: Any) -> str | None:
    shape = get_tensor(layer, "weight").shape
    return None if len(shape) == 3 and shape[1] == 1 and shape[0] == layer.groups else "is not a depthwise convolution"


_AFFINE = ("weight", "bias")
CONV2D, CONV3D = get_class_path(nn.Conv2d), get_class_path(nn.Conv3d)
IDENTITY = LayerSpec(get_class_path(nn.Identity))
SILU = LayerSpec(get_class_path(nn.SiLU), variables=("inplace",))
RELU = LayerSpec(get_class_path(nn.ReLU), variables=("inplace",))
GLU = LayerSpec(get_class_path(nn.GLU), {"dim": 1})
DROPOUT = LayerSpec(get_class_path(nn.Dropout), variables=("p", "training", "inplace"), check=_check_dropout)
LINEAR = LayerSpec(get_class_path(nn.Linear), tensors=("weight",), optional_tensors=("bias",))
LINEAR_BLOCK = replace(LINEAR, is_block=True)
EMBEDDING = LayerSpec(
    get_class_path(nn.Embedding),
    {"max_norm": None, "padding_idx": None, "scale_grad_by_freq": False, "sparse": False},
    variables=("norm_type",),
    tensors=("weight",),
)
GROUP_NORM = LayerSpec(get_class_path(nn.GroupNorm), variables=("num_groups", "eps"), optional_tensors=_AFFINE)
LAYER_NORM = LayerSpec(
    get_class_path(nn.LayerNorm),
    variables=("normalized_shape", "eps"),
    optional_tensors=_AFFINE,
    check=_check_normalized_shape,
)
AFFINE_LAYER_NORM = replace(LAYER_NORM, tensors=_AFFINE, optional_tensors=())
WEIGHTED_LAYER_NORM = replace(LAYER_NORM, tensors=("weight",), optional_tensors=("bias",))
RMS_NORM = replace(LAYER_NORM, class_path=get_class_path(nn.RMSNorm))
BATCH_NORM = LayerSpec(
    get_class_path(nn.BatchNorm1d),
    variables=("training", "eps", "momentum", "track_running_stats", "num_batches_tracked"),
    optional_tensors=(*_AFFINE, "running_mean", "running_var"),
    check=_check_batch_norm,
)
TRAINABLE_BATCH_NORM = replace(BATCH_NORM, check=_check_running_statistics)
TRAINABLE_DROPOUT = replace(DROPOUT, check=None)
POINTWISE_CONV1D = replace(make_conv_spec(get_class_path(nn.Conv1d), (1,), padding=...), check=_check_pointwise)
DEPTHWISE_CONV1D = replace(
    make_conv_spec(get_class_path(nn.Conv1d), (1,), padding=..., groups=...), check=_check_depthwise
)
