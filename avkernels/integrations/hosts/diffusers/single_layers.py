"""Every other autoencoder: its large 3x3 and 3x3x3 convolutions are replaced one by one.

A convolution's `_conv_forward` is replaced, so a subclass's own padding and caching, and every hook, still run.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.dispatch.backend import get_forced_backend, get_gpu_info, select_backend
from avkernels.integrations.comparison import build_random_module, make_random_input
from avkernels.integrations.eligibility import accepts_tensors
from avkernels.integrations.hosts.diffusers.common import AUTOENCODER_PACKAGE, MODULE_PREFIX
from avkernels.integrations.patch import get_installation
from avkernels.integrations.registry import Context, Method, Patch, Sample
from avkernels.integrations.vae.frame_cache import copy_last_frames
from avkernels.integrations.vae.precision import get_precision_warning
from avkernels.integrations.vae.single_conv import run_conv
from avkernels.kernels.memory_format import has_adjacent_columns
from avkernels.kernels.problems.conv3d_options import SPACE_PADS
from avkernels.kernels.torch_compat import CONV_PAD_ATTRIBUTE, PLAIN_TENSOR_TYPES
from avkernels.nn import layer_specs as specs
from avkernels.nn.class_info import call_untraced
from avkernels.nn.layer_check import LayerSpec, get_tensor

_AUTOENCODER = f"{AUTOENCODER_PACKAGE}vae.AutoencoderMixin"
# Below this size PyTorch's kernels take less time than the host needs to check and launch ours.
MIN_CONV_PRODUCTS = 2**35
# The same for a conv without spatial padding. With fewer voxels, packing its weights costs more than Winograd saves.
MIN_CROPPED_PRODUCTS = 2**36
MIN_CROPPED_VOXELS = 2**14
_MIN_WINOGRAD_INPUT_FRAMES = 4


def make_magvit_conv_spec(**constants: Any) -> LayerSpec:
    """`prev_features` is not among the variables, whose values an inspection keeps alive for the whole call."""
    class_path = f"{MODULE_PREFIX}magvit.EasyAnimateCausalConv3d"
    spec = specs.make_conv_spec(class_path, (3, 3, 3), temporal_padding=2, **constants)
    return replace(spec, delegated=("prev_features",))


MAGVIT_CONV = make_magvit_conv_spec(padding=(0, 1, 1), t_stride=1)


def _is_supported_conv(conv: Any) -> bool:
    """Each axis is padded by one or not at all, and height and width alike."""
    if conv.kernel_size not in ((3, 3), (1, 3, 3), (3, 3, 3)) or isinstance(conv.padding, str):
        return False
    time, height, width = (0, *conv.padding)[-3:]
    has_padding = height == width and width in (0, 1) and time in (0, conv.kernel_size[0] // 2)
    is_dense = conv.groups == 1 and set(conv.stride) == set(conv.dilation) == {1}
    if conv.padding_mode == "zeros":
        return has_padding and is_dense
    amounts = [amount for amount in reversed(conv.padding) for _ in range(2)]
    is_consistent = conv.padding_mode in SPACE_PADS and list(getattr(conv, CONV_PAD_ATTRIBUTE)) == amounts
    return has_padding and is_dense and is_consistent and not (time and conv.padding_mode == "reflect")


def _is_hopper_or_forced(device: torch.device) -> bool:
    """With nothing fused into it, the Triton conv is not known to beat cuDNN."""
    gpu = get_gpu_info(device)
    return gpu is None or get_forced_backend() is not None or select_backend(gpu, None).backend == "hopper"


def _is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def _accepts_conv_call(conv: Any, input: Any, weight: Any, bias: Any) -> bool:
    if type(input) not in PLAIN_TENSOR_TYPES or not isinstance(weight, Tensor):
        return False
    if input.numel() * weight.numel() < MIN_CONV_PRODUCTS * weight.shape[1]:
        return False
    if not accepts_tensors(input, weight, bias) or not call_untraced(_is_hopper_or_forced, input.device):
        return False
    has_known_layout = _is_channels_last(input) or (has_adjacent_columns(input) and weight.is_contiguous())
    return has_known_layout and input.dim() == weight.dim() and weight.shape[2:] == conv.kernel_size


def _gains_on_conv_call(conv: Any, input: Any, weight: Any, bias: Any) -> bool:
    """A frame that the host has padded is copied before and after the kernel, which only Winograd makes up for."""
    if not _accepts_conv_call(conv, input, weight, bias):
        return False
    if _is_channels_last(input):  # cuDNN then converts no layout, and loses only by its pass for the bias
        return conv.padding[-1] == 1 and conv.padding_mode == "zeros" and bias is not None
    if conv.padding[-1] == 1:
        return True
    voxels = input.numel() // weight.shape[1]
    is_large = voxels >= MIN_CROPPED_VOXELS and voxels * weight.numel() >= MIN_CROPPED_PRODUCTS
    return is_large and weight.shape[2:] == (3, 3, 3) and input.shape[2] >= _MIN_WINOGRAD_INPUT_FRAMES


def _run_conv(context: Context, conv: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """An axis without padding is convolved as a padded one, less its ends. Along time those are the op's cache."""
    x, weight = (input.unsqueeze(2), weight.unsqueeze(2)) if input.dim() == 4 else (input, weight)
    (time_padding, _, space_padding), cache = (0, *conv.padding)[-3:], None
    if weight.shape[2] == 3 and not time_padding:
        cache, x = x[:, :, :2], x[:, :, 2:]
    if not space_padding and min(x.shape[3:]) < 3:
        return NotImplemented
    options = {"space_pad": conv.padding_mode if space_padding else "zeros", "causal": not time_padding}
    y = run_conv(
        context, conv, x, cache, (weight, bias), time_pad=conv.padding_mode if time_padding else "zeros", **options
    )
    if y is NotImplemented:
        return y
    y = y if space_padding else y[..., 1:-1, 1:-1].contiguous()
    return y.squeeze(2) if input.dim() == 4 else y


def _make_conv_patch(cls: Any, class_path: str, rank: int) -> Patch:
    def build_samples(host_class: type) -> list[Sample]:
        x = make_random_input(2, 4, *[5] * rank)
        convs = build_random_module(lambda: nn.ModuleList(cls(4, 6, 3, padding=padding) for padding in (0, 1)))
        return [Sample(conv, lambda method: method(x, convs[0].weight, convs[0].bias)) for conv in convs]

    spec = LayerSpec(
        class_path,
        variables=("stride", "padding", "dilation", "groups", "padding_mode", CONV_PAD_ATTRIBUTE),
        tensors=("weight",),
        check=lambda conv: None if _is_supported_conv(conv) else "has another stride, dilation or padding",
    )
    methods = {"_conv_forward": Method(_run_conv, spec, build_samples, _gains_on_conv_call)}
    return Patch(
        class_path, methods, get_precision_warning, parent_package=AUTOENCODER_PACKAGE, selects=_is_supported_conv
    )


def _make_magvit_conv_patch() -> Patch:
    """Its `forward` calls `_conv_forward` for one frame at a time, and keeps the last two frames on the module."""

    def accepts_call(conv: Any, hidden_states: Any) -> bool:
        weights = get_tensor(conv, "weight"), get_tensor(conv, "bias")
        return _accepts_conv_call(conv, hidden_states, *weights) and has_adjacent_columns(hidden_states)

    def run_forward(context: Context, conv: Any, hidden_states: Tensor) -> Any:
        cache = conv.prev_features
        if cache is not None and not (type(cache) is Tensor and cache.shape[2:3] == (2,)):
            return NotImplemented
        cache = None if cache is None else cache.to(hidden_states.dtype)
        if (y := run_conv(context, conv, hidden_states, cache, (conv.weight, conv.bias))) is not NotImplemented:
            conv.prev_features = copy_last_frames(cache, hidden_states)
        return y

    def build_samples(cls: Any) -> list[Sample]:
        def call_in_chunks(method: Any) -> list[Tensor]:
            conv.prev_features = None
            return [method(make_random_input(2, 4, frames, 5, 6)) for frames in (1, 3, 1)]

        return [Sample(conv := build_random_module(lambda: cls(4, 6)), call_in_chunks)]

    methods = {"forward": Method(run_forward, MAGVIT_CONV, build_samples, accepts_call)}
    return Patch(
        MAGVIT_CONV.class_path,
        methods,
        get_precision_warning,
        parent_package=AUTOENCODER_PACKAGE,
        selects=_is_supported_conv,
    )


def _make_warmup_method(name: str) -> Method:
    """It runs the original code. Patching it puts all layers of a call into one compile batch."""

    def call_original(context: Context, vae: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        installation = get_installation(vae)
        assert installation is not None
        return getattr(installation.original, name)(vae, x, *args, **kwargs)

    return Method(call_original, None)


WARMUP_METHODS = {name: _make_warmup_method(name) for name in ("encode", "decode")}
PATCHES = (
    Patch(_AUTOENCODER, WARMUP_METHODS, is_reported=False),
    _make_conv_patch(nn.Conv2d, specs.CONV2D, 2),
    _make_conv_patch(nn.Conv3d, specs.CONV3D, 3),
    _make_magvit_conv_patch(),
)
