"""Whether fused code may read a layer's weights instead of calling the layer. Runs on every call, and under Dynamo."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.kernels.torch_compat import (
    PLAIN_TENSOR_TYPES,
    get_buffers,
    get_children,
    get_hook_tables,
    get_parameters,
    has_global_hooks,
    has_hooks,
    is_jit_tracing,
    is_transformed,
    unwrap_compiled_module,
)
from avkernels.nn.class_info import ClassInfo, Query, call_untraced, get_analysis, get_class_info
from avkernels.nn.equal_layers import list_tensors_if_equal

type Choices = tuple[LayerSpec | None, ...]

CALL_METHODS = ("__call__", "__getattr__")
_NO_CODE = ClassInfo(None, "", (), frozenset())
LITERAL_TYPES = frozenset((tuple, int, str, float, bool, type(None)))


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """The allowlist for one class. Its bypassed code may use no attribute that is not named here.

    | field | meaning |
    |---|---|
    | `class_path` | "module.path.Class", so that the library need not be imported |
    | `constants` | attributes that must have the given values |
    | `variables` | attributes that fused code reads, that `check` tests, or that affect no result; None for all |
    | `tensors`, `optional_tensors` | weights and buffers that fused code reads |
    | `tensors_or_zero` | the same, where the number 0 stands for an absent tensor |
    | `children` | the specs that each submodule may match; None among them allows it to be absent |
    | `items` | the same for every item of a ModuleList |
    | `defers_items` | the items are usually equal; fused code checks those after the first while the GPU runs it |
    | `check` | returns the reason for any further mismatch; called once everything else matches |
    | `is_block` | on a mismatch, fused code calls this submodule and still bypasses the rest |
    | `has_inert_hooks` | returns whether all of the layer's hooks are the host's own and do nothing in this call |
    | `may_be_compiled` | fused code calls through a `torch.compile` wrapper around this submodule |
    | `methods`, `delegated` | the bypassed entry points, and the methods that fused code still calls |
    | `cache_keys` | attributes that only index a cache, and so may differ between equal layers |
    | `is_vendored` | only the class's module is the library's code; the rest of its package may be the user's |
    """

    class_path: str
    constants: Mapping[str, Any] = field(default_factory=dict)
    variables: tuple[str, ...] | None = ()
    tensors: tuple[str, ...] = ()
    optional_tensors: tuple[str, ...] = ()
    tensors_or_zero: tuple[str, ...] = ()
    children: Mapping[str, Choices] = field(default_factory=dict)
    items: Choices = ()
    check: Callable[[Any], str | None] | None = None
    defers_items: bool = False
    is_block: bool = False
    has_inert_hooks: Callable[[Any], bool] = lambda layer: False
    may_be_compiled: bool = False
    methods: tuple[str, ...] = ()
    delegated: tuple[str, ...] = ()
    cache_keys: tuple[str, ...] = ()
    is_vendored: bool = False
    constant_items: tuple[tuple[str, Any], ...] = field(init=False)
    tensor_names: tuple[str, ...] = field(init=False)
    known_names: frozenset[str] = field(init=False)
    query: Query = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "constant_items", tuple(self.constants.items()))
        object.__setattr__(self, "tensor_names", self.tensors + self.optional_tensors + self.tensors_or_zero)
        names = (*self.constants, *(self.variables or ()), *self.tensor_names, *self.children)
        object.__setattr__(self, "known_names", frozenset(names))
        package = self.class_path.rpartition(".")[0] if self.is_vendored else self.class_path.partition(".")[0]
        object.__setattr__(self, "query", Query(package, self.methods or CALL_METHODS, self.delegated))


class Inspection:
    """One walk over a module tree, and what it found besides a mismatch. Flat, since calls dominate its cost.

    `describe_hooked_weight(layer, spec)` returns None unless fused code reproduces the hooks around `layer.forward`,
    and otherwise a tensor of the device and dtype that they give its weights.
    """

    def __init__(
        self, describe_hooked_weight: Callable[[Any, LayerSpec], Tensor | None] | None = None, may_defer: bool = False
    ) -> None:
        self.describe_hooked_weight, self.bypasses_block_hooks = describe_hooked_weight, False
        self.class_infos: dict[type, tuple[str, ClassInfo]] = {}
        self.is_compiling = torch.compiler.is_dynamo_compiling()
        self.tensors: list[Tensor] = []
        self.fallback_blocks: list[Any] = []
        self.fallback_reasons: list[str] = []
        self.layers: list[tuple[Any, LayerSpec]] = []  # like `queries`, for a snapshot, and empty under Dynamo
        self.queries: list[tuple[type, Query]] = []
        self._may_defer = may_defer and not self.is_compiling
        self._deferred_choices: Choices = ()
        self._deferred_items: list[Any] = []
        self._items: dict[int, tuple[list[Tensor], list[Any]]] = {}
        self._settings: list[Any] = []
        self._matches: dict[tuple[type, Choices], tuple[LayerSpec, tuple[str, ...]]] = {}  # empty under Dynamo
        self._path: list[str] = []

    def check_root(self, root: Any, spec: LayerSpec, query: Query | None) -> str | None:
        """Return why the code of `root` in `query`, or a layer that it calls, cannot be bypassed."""
        if spec.children and has_global_hooks():
            return "a global module hook is registered"
        if (spec.children or spec.tensors) and not call_untraced(has_builtin_functions):
            return "torch.nn.functional.linear or conv3d was replaced"
        info = _NO_CODE
        if query is not None:
            info = self._get_class_info(type(root), query)
            self.class_infos[type(root)] = (spec.class_path, info)
        return self._check_class(type(root), spec, info, "") or self._check_layer(root, spec, info.method_names, "")

    def inspect_item(self, item: Any, is_single: bool = False) -> tuple[list[Tensor], list[Any]] | None:
        """Return the tensors in an item of a ModuleList, and everything else in it that fused code reads.

        Return None if its check was deferred, and it has a mismatch, a fallback block or a class that was not seen.
        Unless `is_single`, all deferred items are checked at once, which takes less time in total.
        """
        if id(item) not in self._items and self._deferred_items and not is_single:
            self._accept_equal_items(self._deferred_items, self._deferred_choices)
            self._deferred_items = []
        if id(item) not in self._items:
            counts = len(self.class_infos), len(self.fallback_blocks)
            reason = self._check_item(item, self._deferred_choices, "") if self._deferred_choices else "not an item"
            if reason or counts != (len(self.class_infos), len(self.fallback_blocks)):
                return None
        return self._items[id(item)]

    def defer_items(self, items: list[Any], choices: Choices) -> tuple[list[Tensor], list[Any]] | None:
        """Check the first of `items`, and return as `inspect_item` does, which then takes the others."""
        self._deferred_choices, self._deferred_items = choices, items
        reason = self._check_item(items[0], choices, "")
        return None if reason or self.fallback_blocks else self._items[id(items[0])]

    def list_digests(self) -> tuple[str, ...]:
        return tuple([info.digest for _, info in self.class_infos.values() if info.digest and not info.reason])

    def _get_class_info(self, cls: type, query: Query) -> ClassInfo:
        if self.is_compiling:
            return get_class_info(cls, query)
        self.queries.append((cls, query))
        return get_analysis(cls, query).info

    def _check_child(self, layer: Any, choices: Choices, name: str) -> str | None:
        if layer is None:
            return None if None in choices else f"{self._get_path(name)} is missing"
        first = choices[0]
        if first is not None and first.may_be_compiled and (inner := unwrap_compiled_module(layer)) is not layer:
            if has_hooks(layer) or not _has_compiled_forward(layer):
                return f"{self._get_path(name)} has a hook or a replaced forward"
            layer = inner
        reason = self._match_class(layer, choices, name)
        return reason and self._record_mismatch(layer, choices, reason)

    def _record_mismatch(self, layer: Any, choices: Choices, reason: str) -> str | None:
        """Return `reason`, or None if fused code can call the layer."""
        if choices[0] is None or not choices[0].is_block:
            return reason
        self.fallback_blocks.append(layer)
        self.fallback_reasons.append(reason)
        return None

    def _match_class(self, layer: Any, choices: Choices, name: str) -> str | None:
        """Check a layer against the spec of its class, and keep that spec for the next layer of the class."""
        cls = type(layer)
        entry = self.class_infos.get(cls)
        class_path = entry[0] if entry else get_class_path(cls) if self.is_compiling else _get_cached_class_path(cls)
        for spec in choices:
            if spec is not None and spec.class_path == class_path:
                break
        else:
            return f"{self._get_path(name)} is a {class_path}"
        if entry is None:
            entry = self.class_infos[cls] = (class_path, self._get_class_info(cls, spec.query))
        if isinstance(layer, nn.Module) and has_hooks(layer) and not spec.has_inert_hooks(layer):
            return f"{self._get_path(name)} has a hook"
        if reason := self._check_class(cls, spec, entry[1], name):
            return reason
        if isinstance(layer, nn.Module) and not self.is_compiling:
            self._matches[cls, choices] = (spec, entry[1].method_names)
        return self._check_layer(layer, spec, entry[1].method_names, name)

    def _bypass_hooks(self, layer: Any, spec: LayerSpec, name: str) -> bool:
        if name != "forward" or self.describe_hooked_weight is None or self.is_compiling:
            return False
        if (weight := self.describe_hooked_weight(layer, spec)) is not None:
            self.tensors = self.tensors or [weight]
            self.bypasses_block_hooks |= bool(spec.children)
        return weight is not None

    def _check_class(self, cls: type, spec: LayerSpec, info: ClassInfo, name: str) -> str | None:
        if info.reason:
            return f"{self._get_path(name)}: {info.reason}" if name else info.reason
        if spec.variables is not None and not info.attribute_names <= spec.known_names:
            return f"{cls.__name__} uses the unknown attribute {sorted(info.attribute_names - spec.known_names)[0]}"
        return None

    def _check_layer(self, layer: Any, spec: LayerSpec, method_names: tuple[str, ...], own_name: str) -> str | None:
        state, settings = layer.__dict__, self._settings
        if self.is_compiling or not state.keys().isdisjoint(method_names):
            for name in method_names:
                callable(getattr(layer, name, None))  # Dynamo guards this lookup, and not the test below
                if name in state and not _is_own_method(layer, name) and not self._bypass_hooks(layer, spec, name):
                    return f"{self._get_path(own_name, name)} is replaced on the instance, or the layer is offloaded"
        for name, expected in spec.constant_items:
            value = state.get(name, NotImplemented)
            if type(value) not in LITERAL_TYPES or value != expected:
                return f"{self._get_path(own_name, name)} is not {expected!r}"
        settings.append(spec)
        if not self.is_compiling:
            self.layers.append((layer, spec))
            if spec.variables:
                settings += map(state.get, spec.variables)
        if spec.tensor_names:
            parameters = get_parameters(layer)
            for name in spec.tensor_names:
                tensor = parameters[name] if name in parameters and name not in state else get_tensor(layer, name)
                if type(tensor) in PLAIN_TENSOR_TYPES and tensor.is_floating_point():
                    self.tensors.append(tensor)
                elif name in (spec.optional_tensors if tensor is None else spec.tensors_or_zero) and _is_absent(tensor):
                    settings.append(name)
                else:
                    return f"{self._get_path(own_name, name)} is not a plain floating-point tensor"
        if spec.children or spec.items:
            self._path.append(own_name)
            reason = self._check_children(layer, spec)
            self._path.pop()
            if reason:
                return reason
        if spec.check is not None and (reason := spec.check(layer)):
            return f"{self._get_path(own_name)} {reason}" if own_name else reason
        return None

    def _check_children(self, layer: Any, spec: LayerSpec) -> str | None:
        state, children, matches = layer.__dict__, get_children(layer), self._matches
        for name, choices in spec.children.items():
            child = state[name] if name in state else children.get(name)
            match = matches.get((type(child), choices)) if matches else None
            if match is None or any(get_hook_tables(child.__dict__)):
                reason = self._check_child(child, choices, name)
            elif reason := self._check_layer(child, match[0], match[1], name):
                reason = self._record_mismatch(child, choices, reason)
            if reason:
                return reason
        for index, (name, child) in enumerate(children.items() if spec.items else ()):
            if reason := self._check_item(child, spec.items, name):
                return reason
            if spec.defers_items and not index and not self.is_compiling:
                items = list(children.values())
                if self._may_defer:
                    self._deferred_choices, self._deferred_items = spec.items, items
                if self._may_defer or self._accept_equal_items(items, spec.items):
                    break
        return None

    def _accept_equal_items(self, items: list[Any], choices: Choices) -> bool:
        """Accept all `items` if they equal the first, which has been checked."""
        if self.fallback_blocks or (rows := list_tensors_if_equal(items, choices, self._matches)) is None:
            return False
        settings = self._items[id(items[0])][1]
        for item, tensors in zip(items[1:], rows[1:], strict=True):
            self._items[id(item)] = list(tensors), settings
            self.tensors += tensors
        return True

    def _check_item(self, item: Any, choices: Choices, name: str) -> str | None:
        tensor_count, setting_count = len(self.tensors), len(self._settings)
        reason = self._check_child(item, choices, name)
        if not self.is_compiling:
            self._items[id(item)] = self.tensors[tensor_count:], self._settings[setting_count:]
        return reason

    def _get_path(self, *names: str) -> str:
        return ".".join([name for name in (*self._path, *names) if name])


def _is_absent(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and value == 0)


def has_builtin_functions() -> bool:
    """Fused code runs 1x1 convolutions through `linear`, and some 2-D ones through `conv3d`."""
    return type(nn.functional.linear) is type(nn.functional.conv3d) is BuiltinFunctionType


def _is_own_method(layer: Any, name: str) -> bool:
    """True for what a removed hook leaves behind: the function of the class, bound to the same instance."""
    method = layer.__dict__[name]
    return getattr(method, "__self__", None) is layer and method.__func__ is getattr(type(layer), name)


def _has_compiled_forward(wrapper: Any) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    return getattr(wrapper.forward, "__globals__", {}).get("__name__", "").startswith("torch.")


def get_class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


_get_cached_class_path: Callable[[type], str] = functools.lru_cache(256)(get_class_path)


def get_child(module: Any, path: str) -> Any:
    """Return the submodule at a dotted path, or None. Several times cheaper than attribute access."""
    for name in path.split(".") if "." in path else (path,):
        if module is not None:
            module = module.__dict__[name] if name in module.__dict__ else get_children(module).get(name)
    return module


def get_tensor(layer: Any, name: str) -> Any:
    """Return what `getattr` gives for a weight or buffer, or None if it or the layer is absent."""
    if layer is None:
        return None
    if name in layer.__dict__:  # as in DataParallel's replicas
        return layer.__dict__[name]
    parameters = get_parameters(layer)
    return parameters[name] if name in parameters else get_buffers(layer).get(name)


def is_traced_or_transformed() -> bool:
    """Return whether a function transform, forward-mode autograd or a tracer other than Dynamo is active."""
    if is_transformed():
        return True
    return not torch.compiler.is_dynamo_compiling() and (is_jit_tracing() or torch.compiler.is_exporting())
