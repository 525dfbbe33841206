"""What the layers of an encoder share while its original method runs in this thread."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from avkernels.integrations.patch import get_installation
from avkernels.integrations.speech.attention import Visibility
from avkernels.kernels.torch_compat import get_children
from avkernels.nn.layer_check import get_child

_thread_state = threading.local()


class EncoderCall:
    """`visibility` is what the encoder's arguments and settings determine. The rest serves `single_layer`."""

    def __init__(self, layers: list[Any], visibility: Visibility) -> None:
        self.layers, self.visibility = layers, visibility
        self.recording: Any = None
        self.inspection: Any = None
        self.unrecorded_class: type | None = None
        self.arguments: list[Any] = []
        self.mask: Tensor | None = None
        self.derived: Any = None


def get_encoder_call() -> Any:
    """Return this thread's active EncoderCall, or None."""
    return getattr(_thread_state, "call", None)


def derive_from_mask[Result](mask: Tensor, derive: Callable[[], Result]) -> Result:
    """Return `derive()`, which runs once for all the layers that get this `mask`."""
    call = get_encoder_call()
    if mask is not call.mask:
        call.mask, call.derived = mask, derive()
    return call.derived


def list_layers(encoder: Any, name: str = "layers") -> list[Any]:
    layers = get_child(encoder, name)
    return [] if layers is None else list(get_children(layers).values())


def run_original(
    encoder: Any, name: str, visibility: Visibility, layers_name: str, /, *args: Any, **kwargs: Any
) -> Any:
    """Call the original method `name` of `encoder`, with fused layers."""
    installation = get_installation(encoder)
    original = getattr(type(encoder) if installation is None else installation.original, name)
    return run_with_call(list_layers(encoder, layers_name), visibility, lambda: original(encoder, *args, **kwargs))


def run_with_call(layers: list[Any], visibility: Visibility, run: Callable[[], Any]) -> Any:
    """Return `run()`, during which an EncoderCall is active."""
    previous, _thread_state.call = get_encoder_call(), EncoderCall(layers, visibility)
    try:
        return run()
    finally:
        _thread_state.call = previous
