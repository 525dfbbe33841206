"""Run a layer that its encoder's original code calls. Later layers that equal it replay its launches.

A replay requires the same arguments, apart from the frames, and the same settings. It costs less than half of the
host time, since it skips the layer's own check, the ops' validation and the code between them. The first layer's
recording is cached, so that it too replays in a later call with the same shapes.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avkernels.integrations.call_replay import describe_call
from avkernels.integrations.comparison import build_random_module
from avkernels.integrations.patch import get_installation
from avkernels.integrations.registry import Context, Method, Patch, Sample
from avkernels.integrations.speech.attention import Visibility
from avkernels.integrations.speech.encoder_call import get_encoder_call, run_original
from avkernels.integrations.speech.layer import IneligibleLayerError, LayerInputs, LayerLayout
from avkernels.integrations.speech.stages import Stages, accepts_inference_call, make_stages, may_need_gradients
from avkernels.nn.layer_check import Inspection, LayerSpec
from avkernels.ops.operator import recording_cache
from avkernels.ops.replay import LaunchRecording
from avkernels.ops.validation import ArgumentError

_MAX_CACHE_KEYS = 64


class LayerRecording(NamedTuple):
    """`inspection` covers the recorded layer and those after it. `list_masks(layer)` gives its boolean buffers."""

    launches: LaunchRecording
    workspace: list[Any]
    constants: list[Tensor]
    inspection: Inspection
    layer_class: type
    settings: list[Any]
    arguments: list[Any]
    list_masks: Callable[[Any], Sequence[Tensor]]

    def replay_launches(self, layer: Any, item: Any, arguments: list[Any], args: tuple[Any, ...]) -> Tensor | None:
        """Return None unless the inspected `item` and the `arguments` equal the recorded ones."""
        if len(arguments) != len(self.arguments) or not all(map(operator.is_, arguments, self.arguments)):
            return None
        if item[1] != self.settings:
            return None
        return self.launches.replay_calls([args[0], *self.constants, *item[0], *self.list_masks(layer)], self.workspace)


def replay_layer(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The `shortcut` of a layer's Method. It also notes the arguments, in case this call is recorded.

    A layer that is not replayed ends the recording, since its hooks may change what that has derived or checked.
    """
    if torch.compiler.is_compiling() or (call := get_encoder_call()) is None:
        return NotImplemented
    values = [item for value in (*args[1:], *kwargs.values()) for item in (value if type(value) is tuple else (value,))]
    call.arguments = [len(args), len(values), *kwargs, *values] if args and type(args[0]) is Tensor else []
    recording, call.recording, call.inspection = call.recording, None, None
    if recording is None or type(layer) is not recording.layer_class:
        return NotImplemented
    if (item := recording.inspection.inspect_item(layer)) is None:
        return NotImplemented
    if (y := recording.replay_launches(layer, item, call.arguments, args)) is None:
        call.inspection = recording.inspection  # still valid for the recording of this layer, which has no hook
        return NotImplemented
    call.recording = recording
    return y


def run_layer(
    context: Context,
    layer: Any,
    x: Tensor,
    run: Callable[[Stages], Tensor],
    constants: Sequence[Any] | None,
    list_masks: Callable[[Any], Sequence[Tensor]] = lambda layer: (),
) -> Any:
    """Return `run(stages)`, or NotImplemented.

    `constants` are the tensors and the literals that `run` reads, besides `x` and what the layer's spec names. They are
    None if it has side effects.
    """
    if x.dim() != 3 or may_need_gradients(context):
        return NotImplemented
    stages = make_stages(context, x)
    try:
        if constants is None or context.fallback_blocks or not stages.can_record(x) or torch.is_grad_enabled():
            return run(stages)
        return _record_layer(layer, x, functools.partial(run, stages), (*constants, context.dtype), list_masks)
    except (IneligibleLayerError, ArgumentError):
        if constants is None or context.fallback_blocks:  # a cache or a hook may have seen the call
            raise
        return NotImplemented


def _record_layer(layer: Any, x: Tensor, run: Callable[[], Tensor], constants: Any, list_masks: Any) -> Tensor:
    call, installation = get_encoder_call(), get_installation(layer)
    if call is None or installation is None or layer not in call.layers or call.unrecorded_class is type(layer):
        return run()
    if not (arguments := call.arguments):
        return run()
    if (inspection := call.inspection) is not None:
        item = inspection.inspect_item(layer)
    else:
        inspection, choices = Inspection(), (installation.patch.methods["forward"].spec,)
        item = inspection.defer_items(call.layers[call.layers.index(layer) :], choices)
    if item is None or (description := describe_call(layer, (x, tuple(constants)))) is None:
        return run()
    ids = list(map(id, description.tensors))
    distinct = list(dict(zip(ids, description.tensors, strict=True)).values())
    key, inputs = (description.key, *map(ids.index, ids)), [*distinct, *item[0], *list_masks(layer)]
    launches, workspace, y = _replay_or_record(key, item[1], inputs, run)
    if launches.is_complete:
        checks = inspection, type(layer), item[1], arguments, list_masks
        call.recording = LayerRecording(launches, workspace or launches.allocate_workspace(), distinct[1:], *checks)
    else:
        call.unrecorded_class = type(layer)
    return y


def _replay_or_record(
    key: Hashable, settings: list[Any], inputs: list[Tensor], run: Callable[[], Tensor]
) -> tuple[LaunchRecording, list[Any] | None, Tensor]:
    """The cache has a limit of its own, so that clips of many lengths do not evict the recordings of other models."""
    cache = recording_cache.setdefault(LaunchRecording, {})
    launches, recorded_settings = cache.get(key, (None, None))
    if recorded_settings == settings and launches.is_complete:
        workspace = launches.allocate_workspace()
        if (y := launches.replay_calls(inputs, workspace)) is not None:
            return launches, workspace, y
    launches = LaunchRecording(inputs)
    y = launches.record_calls(run)
    if len(cache) >= _MAX_CACHE_KEYS:
        cache.clear()
    if not any(isinstance(value, Tensor) for value in settings):  # which, like a list, may be changed in place
        cache[key] = launches, [[*value] if type(value) is list else value for value in settings]
    return launches, None, y


def run_conformer_layer(layout: LayerLayout, context: Context, layer: Any, x: Tensor, inputs: LayerInputs) -> Any:
    constants = (*inputs.list_constants(), *inputs.visibility[:3]) if inputs.cache is None else None
    return run_layer(context, layer, x, lambda stages: layout.run_layer(stages, layer, x, inputs), constants)


def make_layer_patch(
    spec: LayerSpec,
    run_forward: Callable[..., Any],
    build_layers: Callable[[Any], list[nn.Module]],
    call_sample: Callable[[Callable[..., Any]], Any],
    prepare_samples: Callable[[nn.Module], None] = lambda layers: None,
    returns_tuple: bool = False,
) -> Patch:
    """For a layer whose fused code takes any mask, so that nothing need be known of its encoder.

    With `returns_tuple`, the layer returns the result of `run_forward` as a tuple of one item.
    """

    def build_samples(host_class: Any) -> list[Sample]:
        prepare_samples(layers := build_random_module(lambda: nn.ModuleList(build_layers(host_class))))
        return [Sample(layer, call_sample) for layer in layers]

    run, shortcut = [_wrap_result(each) if returns_tuple else each for each in (run_forward, replay_layer)]
    method = Method(run, spec, build_samples, accepts_inference_call, shortcut=shortcut)
    return Patch(spec.class_path, {"forward": method}, takes_float8=True)


def _wrap_result(function: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def run_and_wrap(*args: Any, **kwargs: Any) -> Any:
        return y if (y := function(*args, **kwargs)) is NotImplemented else (y,)

    return run_and_wrap


def make_encoder_patch(class_path: str, layers_name: str = "layers") -> Patch:
    """The encoder runs its original code, during which its layers share a recording."""

    def run_forward(context: Context, encoder: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return NotImplemented
        return run_original(encoder, "forward", Visibility(), layers_name, *args, **kwargs)

    method = Method(run_forward, None, accepts=accepts_inference_call)
    return Patch(class_path, {"forward": method}, is_reported=False, takes_float8=True)
