"""The nested dictionaries in which CogVideoX's and Mochi's modules take and return their frame caches."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from avkernels.integrations.registry import Context
from avkernels.integrations.vae import layers
from avkernels.integrations.vae.coder import StepBuilder, assemble_clip
from avkernels.integrations.vae.frame_cache import KeyedFrameCache
from avkernels.integrations.vae.precision import select_precision
from avkernels.integrations.vae.steps import Layer, Step, return_input
from avkernels.kernels.torch_compat import PLAIN_TENSOR_TYPES
from avkernels.nn.layer_check import get_child

_UNUSED_KEYS = ("conv_y", "conv_b")  # of 1x1x1 convs, which return a cache and read none


class Caches(NamedTuple):
    """One module's `conv_cache` argument, and the dictionary that it returns."""

    previous: dict[str, Any]
    updated: dict[str, Any]

    def select_child(self, key: str) -> "Caches":
        return Caches(self.previous.get(key) or {}, self.updated.setdefault(key, {}))


class KeyedStepBuilder(StepBuilder):
    def build_cached_block(
        self, block: Any, build: Callable[[Any, Caches], list[Step]], caches: Caches, key: str, *args: Any
    ) -> list[Step]:
        """A fallback block is called with `args` after its input."""
        if self.context.is_fallback_block(block):
            return [Step(self.make_cached_call(block, caches, key, *args))]
        return build(block, caches.select_child(key))

    def build_each(
        self, blocks: Any, build: Callable[[Any, Caches], list[Step]], caches: Caches, prefix: str, *args: Any
    ) -> list[Step]:
        return [
            step
            for index, block in enumerate(blocks)
            for step in self.build_cached_block(block, build, caches, f"{prefix}_{index}", *args)
        ]

    def make_cached_call(self, module: Any, caches: Caches, key: str, *args: Any) -> Layer:
        def call_module(x: Tensor) -> Tensor:
            y, caches.updated[key] = module(x, *args, conv_cache=caches.previous.get(key))
            return y

        return self.make_call(call_module)

    def build_conv(self, parent: Any, key: str, caches: Caches) -> Layer:
        """For the CogVideoXCausalConv3d named `key`."""
        wrapper = get_child(parent, key)
        if self.context.is_fallback_block(wrapper):
            return self.make_cached_call(wrapper, caches, key)
        conv = get_child(wrapper, "conv")
        if wrapper.pad_mode == "replicate":
            caches.updated[key] = None
            return layers.Conv(self.get_weights(conv), "replicate")
        cache = KeyedFrameCache(caches.previous.get(key), caches.updated, key, self.precision.result)
        return layers.Conv(self.get_weights(conv), "replicate", cache=cache, space_pad=conv.padding_mode)


def _list_entries(cache: Any) -> list[Any]:
    if type(cache) is not dict:
        return [] if cache is None else [cache]
    return [entry for key, child in cache.items() if key not in _UNUSED_KEYS for entry in _list_entries(child)]


def run_cached_coder(
    builder_type: type[KeyedStepBuilder],
    build_steps: Any,
    context: Context,
    coder: Any,
    x: Tensor,
    conv_cache: Any,
    prepare_input: Layer = return_input,
) -> Any:
    """Return the output and the caches of `build_steps(builder, coder, x, caches)`, or NotImplemented."""
    entries = _list_entries(conv_cache)
    if any(type(entry) not in PLAIN_TENSOR_TYPES or entry.shape[2:3] != (2,) for entry in entries):
        return NotImplemented
    if (precision := select_precision(context, coder, x, entries)) is None:
        return NotImplemented
    builder, caches = builder_type(context, precision), Caches(conv_cache or {}, {})
    y = builder.run_coder(prepare_input(x), lambda: build_steps(builder, coder, x, caches))
    return assemble_clip([y], precision.result), caches.updated
