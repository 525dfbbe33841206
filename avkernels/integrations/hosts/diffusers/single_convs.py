"""The causal convolutions of CogVideoX, Mochi, LTX-Video and LTX-2, for blocks that run their original code."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from avkernels.integrations.comparison import build_random_module, make_random_input
from avkernels.integrations.hosts.diffusers.common import MODULE_PREFIX
from avkernels.integrations.registry import Context, Method, Patch, Sample
from avkernels.integrations.vae.frame_cache import copy_last_frames
from avkernels.integrations.vae.layers import CHANNELS_LAST
from avkernels.integrations.vae.precision import get_precision_warning
from avkernels.integrations.vae.single_conv import run_conv
from avkernels.kernels.problems.conv3d_options import SPACE_PADS
from avkernels.kernels.torch_compat import CONV_PAD_ATTRIBUTE
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import LayerSpec, get_child

_KERNEL_SIZE, _SPACE_PADDING = (3, 3, 3), (0, 1, 1)


def _check_space_padding(conv: Any) -> str | None:
    if conv.padding_mode not in SPACE_PADS:
        return f"conv has {conv.padding_mode} padding"
    if conv.padding != _SPACE_PADDING or list(getattr(conv, CONV_PAD_ATTRIBUTE)) != [1, 1, 1, 1, 0, 0]:
        return f"conv.padding is not {_SPACE_PADDING}"
    return None


def _check_cogvideox(wrapper: Any) -> str | None:
    conv = get_child(wrapper, "conv")
    if wrapper.pad_mode != "replicate":
        return _check_space_padding(conv)
    return None if (conv.padding, conv.padding_mode) == ((0, 0, 0), "zeros") else "both it and conv add padding"


def _run_cogvideox(context: Context, wrapper: Any, inputs: Tensor, conv_cache: Any = None) -> Any:
    """The first frame is replicated, and then two frames are carried between chunks."""
    conv = get_child(wrapper, "conv")
    if wrapper.pad_mode == "replicate":
        y = run_conv(context, conv, inputs, space_pad="replicate")
        return y if y is NotImplemented else (y, None)
    if conv_cache is not None and not (isinstance(conv_cache, Tensor) and conv_cache.shape[2:3] == (2,)):
        return NotImplemented
    y = run_conv(context, conv, inputs, conv_cache, space_pad=conv.padding_mode)
    return y if y is NotImplemented else (y, copy_last_frames(conv_cache, inputs))


def _run_ltx2(context: Context, wrapper: Any, hidden_states: Tensor, causal: Any = True) -> Any:
    """Time is padded by replication, on one side or on both."""
    if hidden_states.dim() != 5:
        return NotImplemented
    # The norms between the convolutions run over channels, so they gain from this layout too.
    x, conv = hidden_states.contiguous(memory_format=CHANNELS_LAST), get_child(wrapper, "conv")
    # With no fused norm to offset it, Winograd's rounding would make a decode 11% less accurate than stock.
    return run_conv(context, conv, x, space_pad=conv.padding_mode, causal=bool(causal), algorithm="direct")


def _run_ltx(context: Context, wrapper: Any, hidden_states: Tensor) -> Any:
    return _run_ltx2(context, wrapper, hidden_states, wrapper.is_causal)


def _make_patch(
    spec: LayerSpec, run: Callable[..., Any], variants: list[dict[str, Any]], get_extra_argument: Any = None
) -> Patch:
    """`variants` are the samples' constructor keywords. `get_extra_argument(x)` gives a second positional argument."""

    def call_forward(method: Callable[..., Any]) -> list[Any]:
        x = make_random_input(2, 4, 3, 5, 6)
        return [method(x), method(x[:, :, :1]), *([method(x, get_extra_argument(x))] if get_extra_argument else [])]

    def build_samples(cls: Any) -> list[Sample]:
        wrappers = build_random_module(lambda: nn.ModuleList(cls(4, 6, 3, **variant) for variant in variants))
        return [Sample(wrapper, call_forward) for wrapper in wrappers]

    return Patch(spec.class_path, {"forward": Method(run, spec, build_samples)}, get_precision_warning, is_layer=True)


_CONV = specs.make_conv_spec(specs.CONV3D, _KERNEL_SIZE, padding=..., padding_mode=...)
# Above 2 GiB it splits its input in time, with an overlap taken from kernel_size.
SAFE_CONV_PATH = f"{MODULE_PREFIX}cogvideox.CogVideoXSafeConv3d"
_SAFE_CONV = specs.make_conv_spec(
    SAFE_CONV_PATH,
    _KERNEL_SIZE,
    padding=...,
    padding_mode=...,
    kernel_size=_KERNEL_SIZE,
)
COGVIDEOX_CONV = LayerSpec(
    f"{MODULE_PREFIX}cogvideox.CogVideoXCausalConv3d",
    {"time_kernel_size": 3, "time_causal_padding": (1, 1, 1, 1, 2, 0)},
    variables=("pad_mode",),
    children={"conv": (_SAFE_CONV,)},
    check=_check_cogvideox,
)
LTX2_CONV = LayerSpec(
    f"{MODULE_PREFIX}ltx2.LTX2VideoCausalConv3d",
    {"kernel_size": _KERNEL_SIZE},
    children={"conv": (_CONV,)},
    check=lambda wrapper: _check_space_padding(get_child(wrapper, "conv")),
)
LTX_CONV = replace(LTX2_CONV, class_path=f"{MODULE_PREFIX}ltx.LTXVideoCausalConv3d", variables=("is_causal",))

PATCHES = (
    _make_patch(COGVIDEOX_CONV, _run_cogvideox, [{}, {"pad_mode": "replicate"}], lambda x: -x[:, :, :2]),
    _make_patch(LTX_CONV, _run_ltx, [{}, {"is_causal": False, "padding_mode": "replicate"}]),
    _make_patch(LTX2_CONV, _run_ltx2, [{}, {"spatial_padding_mode": "reflect"}], lambda x: False),
)
