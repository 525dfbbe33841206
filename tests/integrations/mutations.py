"""Find every change that a user could make to the code and state that one run of a stock object uses.

The search watches that run with a profiler, and shares nothing with the package's own search of the source.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

WAN_HOSTS = ("wan.", "diffsynth.", "comfy.", "stand_ins.")
HOSTS = ("diffusers", "transformers", "torchaudio", "nemo", "einops", *WAN_HOSTS)
STRING_GROUPS = (
    ("zeros", "replicate", "reflect"),
    ("constant", "replicate"),
    ("nearest-exact", "bilinear"),
    ("same", "valid"),
    ("batch_norm", "layer_norm"),
    ("upsample2d", "upsample3d"),
    ("downsample2d", "downsample3d"),
)
MODULE_STATE = set(vars(nn.Module())) - {"training"}


class Mutation(NamedTuple):
    """`apply(model)` is a context manager."""

    description: str
    apply: Callable


def list_components(component, path=()):
    """Submodules, and the hosts' other objects that are held as attributes, by path."""
    yield path, component
    members = vars(component) | (dict(component.named_children()) if isinstance(component, nn.Module) else {})
    for name, member in members.items():
        is_host_object = type(member).__module__.startswith(HOSTS) and "Process" in type(member).__name__
        if isinstance(member, nn.Module) or is_host_object:
            yield from list_components(member, (*path, name))


def get_component(model, path):
    return functools.reduce(getattr, path, model)


def trace_run(run, model):
    """Return the (object id, code) of each call with a `self`, and the (module, code) of each call of host code."""
    method_calls, host_calls = {}, {}

    def record_call(frame, event, argument):
        if event == "call":
            code, module_name = frame.f_code, frame.f_globals.get("__name__", "")
            if code.co_varnames[:1] == ("self",):
                method_calls.setdefault(id(frame.f_locals.get("self")), {})[code] = None
            is_model_code = module_name.startswith(HOSTS) and (".models." in module_name or ".asr." in module_name)
            if is_model_code or module_name.startswith(("torch.nn.modules.", *WAN_HOSTS)):
                host_calls[sys.modules[module_name], code] = None

    sys.setprofile(record_call)
    try:
        run(model)
    finally:
        sys.setprofile(None)
    return method_calls, host_calls


def list_other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1, value // 2] if value in (1, 2) else [value + 1]
    if isinstance(value, float):
        return [0.5 * value + 0.25 if value != 0.5 else 0.75]
    if isinstance(value, str):
        return [other for group in STRING_GROUPS if value in group for other in group[:2] if other != value]
    if isinstance(value, tuple | list) and value and all(isinstance(item, int | float) for item in value):
        # The swaps keep the output size of a padding, so that the stock model still runs.
        others = [value[::-1], [*value[:-2], *value[:-3:-1]], [*value[:-1], list_other_values(value[-1])[0]]]
        others += [[value[0] + 1, value[1] - 1, *value[2:]]] if len(value) > 1 else []
        return [type(value)(other) for other in dict.fromkeys(map(tuple, others)) if other != tuple(value)]
    return []


def perturb_result(result):
    return tree_map_only(torch.Tensor, lambda y: 0.75 * y + 0.125 if y.is_floating_point() else y, result)


def wrap_function(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return perturb_result(function(*args, **kwargs))

    return wrapper


@contextlib.contextmanager
def set_attribute(owner, name, value):
    """Unlike mock.patch, this bypasses `__setattr__` and `__delattr__` of instances."""
    if isinstance(owner, type):
        with mock.patch.object(owner, name, value):
            yield
        return
    previous = {key: item for key, item in vars(owner).items() if key == name}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(previous)


def wrap_attribute(owner, name):
    wrapper = wrap_function(getattr(owner, name))
    is_static = isinstance(owner, type) and isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
    return set_attribute(owner, name, staticmethod(wrapper) if is_static else wrapper)


@contextlib.contextmanager
def change_buffer(name, module):
    buffer = getattr(module, name)
    previous = buffer.clone()
    buffer.data.copy_(2 * buffer + 1 if buffer.dim() else torch.full_like(buffer, 0.25))
    yield
    buffer.data.copy_(previous)


class Perturb(nn.Module):
    def forward(self, x, *args, **kwargs):
        return perturb_result(x)


@contextlib.contextmanager
def append_item(container):
    container.append(Perturb())
    yield
    del container[-1]


def add_hook(module):
    return module.register_forward_hook(lambda module, args, result: perturb_result(result))


def list_attribute_changes(component):
    for name, value in vars(component).items():
        for other in [] if name in MODULE_STATE else list_other_values(value):
            if other != 0 or not name.endswith("stride"):  # the host's loop would not terminate
                yield f"{name} = {other!r}", partial(set_attribute, name=name, value=other)
    if isinstance(component, nn.Module):
        for name, _ in component.named_buffers(recurse=False):
            yield f"buffer {name}", partial(change_buffer, name)


def list_methods(cls, codes):
    """The (defining class, name) of each method that is static or has one of these code objects."""
    for base in cls.__mro__:
        for name, member in vars(base).items():
            function = getattr(member, "__func__", member)
            if not inspect.isfunction(function) or name in ("__init__", "__setattr__"):
                continue
            if isinstance(member, staticmethod) and base is cls or inspect.unwrap(function).__code__ in codes:
                yield base, name


def get_kind(component):
    """Layers of one kind differ only in their channel counts and their position."""
    settings = {name: value for name, value in vars(component).items() if isinstance(value, tuple | str | bool)}
    return type(component), repr(settings)


def list_global_changes(module, code):
    """Changes to the helpers, constants and torch.nn.functional routines that `code` names."""
    for name in code.co_names:
        value = vars(module).get(name)
        if inspect.isfunction(value) and value.__module__.startswith(HOSTS):
            yield f"wrap {module.__name__}.{name}", partial(wrap_attribute, module, name)
        elif type(value) in (int, float):
            for other in list_other_values(value):
                yield f"{module.__name__}.{name} = {other}", partial(set_attribute, module, name, other)
        elif {"F", "functional"} & set(code.co_names) and inspect.isroutine(vars(F).get(name)):
            yield f"wrap F.{name}", partial(wrap_attribute, F, name)


@contextlib.contextmanager
def wrap_on_type(model, path, name):
    """After `accelerate` the type of a patched instance is another class than the host's.

    Instances that kept the host's class get the same change, as they do in the stock model.
    """
    cls = type(get_component(model, path))
    base, function = cls.__base__, getattr(cls.__base__, name, None)
    has_unpatched = base.__name__ == cls.__name__ and any(type(each) is base for _, each in list_components(model))

    def call_by_type(self, *args, **kwargs):
        return (wrap_function(function) if type(self) is base else function)(self, *args, **kwargs)

    with (
        wrap_attribute(cls, name),
        set_attribute(base, name, call_by_type) if has_unpatched else contextlib.nullcontext(),
    ):
        yield


def find_mutations(subject):
    model = subject.build()
    method_calls, host_calls = trace_run(subject.run, model)
    mutations = {}

    def add_mutation(key, description, change, path=None):
        """Keep the first mutation for each key and description. Without a path, `change` takes no component."""
        mutation = Mutation(description, lambda model: change())
        if path is not None:
            mutation = Mutation(f"{'.'.join(path)}: {description}", lambda model: change(get_component(model, path)))
        mutations.setdefault((key, description), mutation)

    # A stack's last layer comes first: it is checked by comparison with the first layer, and then also as that is.
    for path, component in sorted(list_components(model), key=lambda item: "layers.0" in ".".join(item[0])):
        parents = [type(get_component(model, path[:depth])) for depth in range(len(path))]
        is_skipped = any(parent.__name__.endswith(subject.skipped_blocks) for parent in parents)
        if is_skipped or len(path) > subject.max_depth or id(component) not in method_calls:
            continue
        cls, kind = type(component), get_kind(component)
        for description, change in list_attribute_changes(component):
            add_mutation(kind, description, change, path)
        if isinstance(component, nn.Sequential | nn.ModuleList):
            add_mutation(path, "append an item", append_item, path)
        if isinstance(component, nn.Module):
            add_mutation((cls, *parents[-1:], *path[-1:]), "forward hook", add_hook, path)
        for base, name in list_methods(cls, method_calls[id(component)]):
            key = min(len(path), 2) if base is nn.Module else cls  # nn.Module's methods: once for each depth
            add_mutation(key, f"wrap {name} on the instance", partial(wrap_attribute, name=name), path)
            if base is not cls or len(path) < 2:
                add_mutation(key, f"wrap {name} on its type", partial(wrap_on_type, path=path, name=name), ())
            add_mutation(None, f"wrap {base.__name__}.{name}", partial(wrap_attribute, base, name))
    for module, code in host_calls:
        if subject.max_depth > 1 or code in method_calls[id(model)]:
            for description, change in list_global_changes(module, code):
                add_mutation(None, description, change)
    return list(mutations.values())
