"""Coders that are translated to steps by a table with a rule for each class.

They serve calls without gradients and autocast. In any other call the original code runs, with single replaced layers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.hosts.diffusers import common
from avkernels.integrations.hosts.diffusers.single_layers import WARMUP_METHODS
from avkernels.integrations.registry import Context, Patch, Sample
from avkernels.integrations.vae import layers
from avkernels.integrations.vae.coder import Adapter, StepBuilder, assemble_clip, call_on_clip
from avkernels.integrations.vae.precision import Precision, needs_grad, select_precision
from avkernels.integrations.vae.steps import Layer, Step, make_residual_block, return_input
from avkernels.kernels.norms import Norm
from avkernels.kernels.torch_compat import CONV_PAD_ATTRIBUTE
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import LayerSpec, get_child, get_class_path, get_tensor

# `rule(builder, module, cache)` returns the module's steps. `cache` is the host's dictionary for it, or None.
type Rule = Callable[["RuleBuilder", Any, Any], list[Step]]


class RuleBuilder(StepBuilder):
    """`input` is that of the coder, as a clip. `resized_inputs` is for rules that condition on it."""

    def __init__(self, context: Context, precision: Precision, family: "Family", input: Tensor) -> None:
        super().__init__(context, precision)
        self.rules, self.input = family.rules, input
        self.adapter = family.make_adapter(input)
        self.resized_inputs: dict[Any, Tensor] = {}

    def build_module(self, module: Any, cache: Any = None) -> list[Step]:
        if module is None:
            return []
        if self.context.is_fallback_block(module):
            return [Step(self.make_call(module))]
        if isinstance(module, nn.ModuleList | nn.Sequential):
            return self.build_modules(*module)
        return self.rules[type(module).__name__](self, module, cache)

    def build_modules(self, *modules: Any) -> list[Step]:
        return join_steps(*[self.build_module(module) for module in modules])

    def build_children(self, parent: Any, paths: str, cache: Any = None) -> list[Step]:
        """`paths` are separated by spaces, and are also the children's keys in `cache`."""
        return join_steps(
            *[self.build_module(get_child(parent, path), cache and cache.get(path)) for path in paths.split()]
        )

    def get_filters(self, conv: Any) -> layers.Weights:
        return layers.add_time_axis(self.get_weights(conv))

    def build_shortcut(self, layer: Any) -> Layer | None:
        """For a pointwise conv, an Identity or None."""
        if layer is None or self.context.is_fallback_block(layer):
            return layer and self.make_call(layer)
        return None if isinstance(layer, nn.Identity) else self.build_pointwise(layer)


def make_norm_step(norm: Norm | None = None, activation: Layer | None = None) -> list[Step]:
    """`join_steps` merges it into the next step."""
    return [Step(return_input, norm, activation=activation)]


def join_steps(*parts: Sequence[Step]) -> list[Step]:
    steps: list[Step] = []
    for step in (step for part in parts for step in part):
        is_pending = steps and steps[-1].layer is return_input and steps[-1].skip is None
        if is_pending and step.norm is None and step.activation is None and not step.save_count:
            previous = steps.pop()
            step = step._replace(norm=previous.norm, activation=previous.activation, save_count=previous.save_count)
        steps.append(step)
    return steps


def make_residual(steps: list[Step], shortcut: Layer | None = None) -> list[Step]:
    first, *others = make_residual_block(steps[0], steps[-1], shortcut)
    return [first, *steps[1:-1], *others]


def make_sequence_rule(paths: str) -> Rule:
    return lambda builder, module, cache: builder.build_children(module, paths, cache)


def build_resnet(builder: RuleBuilder, block: Any, cache: Any) -> list[Step]:
    steps = builder.build_children(block, "norm1 conv1 norm2 conv2", cache)
    return make_residual(steps, builder.build_shortcut(get_child(block, "nin_shortcut")))


def build_conv2d(builder: RuleBuilder, conv: Any, cache: Any) -> list[Step]:
    return [Step(layers.Conv(builder.get_filters(conv), space_pad=conv.padding_mode))]


def build_group_norm(builder: RuleBuilder, layer: Any, cache: Any) -> list[Step]:
    return make_norm_step(builder.build_group_norm(layer))


def count_channels(module: Any, path: str) -> tuple[int, int]:
    """Return the output and input channel counts of the conv at `path`."""
    return get_tensor(get_child(module, path), "weight").shape[:2]


def count_flagged_layers(coder: Any, name: str, value: Any = True) -> int:
    return sum(vars(layer).get(name) == value for layer in coder.modules())


def make_padded_conv_spec(class_path: str, size: tuple[int, ...], mode: str, **constants: Any) -> LayerSpec:
    """A 3x3 or 1x3x3 convolution that pads its frames in `mode`."""
    padding = (0, 1, 1)[-len(size) :]
    spec = specs.make_conv_spec(class_path, size, padding=padding, padding_mode=mode, **constants)

    def check_padding(conv: Any) -> str | None:
        is_consistent = list(getattr(conv, CONV_PAD_ATTRIBUTE)) == [1, 1, 1, 1, 0, 0][: 2 * len(size)]
        return spec.check(conv) if is_consistent and spec.check else f"has another {CONV_PAD_ATTRIBUTE}"

    return replace(spec, check=check_padding)


def make_container_spec(**children: Any) -> LayerSpec:
    """A plain `nn.Module` that only holds submodules."""
    return LayerSpec(get_class_path(nn.Module), children=children, methods=("__getattr__",))


CONV2D = make_padded_conv_spec(specs.CONV2D, (3, 3), "zeros")
POINTWISE2D = specs.make_conv_spec(specs.CONV2D, (1, 1))
IMAGE_BLEND_AXES = {"blend_v": 2, "blend_h": 3}
EMPTY_LIST = specs.make_sequence_spec(nn.ModuleList)


@dataclass(frozen=True)
class Family:
    """One autoencoder.

    | field | meaning |
    |---|---|
    | `rules` | by class name, for the coders and for every submodule that a rule builds |
    | `sample_config`, `sample_shapes` | a small autoencoder, and the shapes of its encoder's and decoder's inputs |
    | `accepts_input(coder, x, cache)` | whether the rules reproduce the original code for a clip of this size |
    | `make_adapter(x)` | how fallback blocks take the tensors that pass between steps |
    | `start_clip(vae, name)` | for a sample of two chunks: resets the coder `name`, or returns an empty cache for it |
    | `takes_cache` | the coders' second argument is a dictionary of caches |
    | `is_stateless` | a call changes no attribute and no argument |
    """

    autoencoder: str
    encoder: LayerSpec
    decoder: LayerSpec
    rules: Mapping[str, Rule]
    sample_config: Mapping[str, Any]
    sample_shapes: tuple[tuple[int, ...], tuple[int, ...]]
    accepts_input: Callable[[Any, Tensor, Any], bool] = lambda coder, x, cache: True
    make_adapter: Callable[[Tensor], Adapter] = lambda x: call_on_clip
    start_clip: Callable[[Any, str], Any] | None = None
    takes_cache: bool = False
    is_stateless: bool = False
    blend_axes: Mapping[str, int] = field(default_factory=dict)

    def make_patches(self) -> list[Patch]:
        coders = zip(("encoder", "decoder"), (self.encoder, self.decoder), self.sample_shapes, strict=True)
        patches = [
            common.make_coder_patch(
                spec, self._run_coder, partial(self._build_samples, name, shape), is_replayable=self.is_stateless
            )
            for name, spec, shape in coders
        ]
        axes = self.blend_axes
        blends = common.make_blend_methods(self.autoencoder, self.sample_config, axes) if axes else {}
        patches.append(Patch(self.autoencoder, WARMUP_METHODS | blends, is_reported=bool(blends)))
        return [replace(patch, keeps_single_layers=True) for patch in patches]

    def _run_coder(self, context: Context, coder: Any, coder_input: Tensor, *caches: Any) -> Any:
        """The hosts pass these arguments by position."""
        is_clip, cache = len(self.sample_shapes[0]) == 5, caches[0] if caches else None
        if len(caches) != self.takes_cache or coder_input.dim() != 4 + is_clip:
            return NotImplemented
        x = coder_input if is_clip else coder_input[:, :, None]
        if torch.is_grad_enabled() and needs_grad(context, x, _list_tensors(cache)):
            return NotImplemented
        precision = select_precision(context, coder, x)
        if precision is None or precision.is_autocast or not self.accepts_input(coder, x, cache):
            return NotImplemented
        builder = RuleBuilder(context, precision, self, x)
        y = assemble_clip([builder.run_coder(x, lambda: builder.build_module(coder, cache))], precision.result)
        return y if is_clip else y[:, :, 0]

    def _build_samples(self, name: str, shape: tuple[int, ...], host_class: type) -> list[Sample]:
        vae, x = common.build_sample_autoencoder(self.autoencoder, self.sample_config), make_random_input(*shape)

        def call_coder(method: Any) -> list[Tensor]:
            if self.start_clip is None:
                return [method(x)]
            cache = self.start_clip(vae, name)
            return [method(chunk, *[cache] * self.takes_cache) for chunk in (x, x[:, :, 1:])]

        return [Sample(getattr(vae, name), call_coder)]


def _list_tensors(cache: Any) -> list[Tensor]:
    if isinstance(cache, dict | list):
        return [t for item in (cache.values() if isinstance(cache, dict) else cache) for t in _list_tensors(item)]
    return [cache] if isinstance(cache, Tensor) else []
