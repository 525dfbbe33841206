"""Accept a module tree by comparing it with its state when `layer_check.Inspection` accepted it.

Comparing takes a fraction of the time of that walk. It also shows that fused code would make the same calls again.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from avkernels.kernels.torch_compat import (
    MODULE_BOOKKEEPING_NAMES,
    PLAIN_TENSOR_TYPES,
    get_buffers,
    get_children,
    get_hook_tables,
    get_parameters,
    has_global_hooks,
)
from avkernels.nn.class_info import Query, get_analysis
from avkernels.nn.layer_check import CALL_METHODS, LITERAL_TYPES, Inspection, has_builtin_functions

_IMMUTABLE_TYPES = LITERAL_TYPES | {torch.Size, np.bool_, np.int64, np.float64}
_ENTRY_METHODS = (*CALL_METHODS, "__iter__", "__getitem__", "__len__")  # of a module that fused code calls
_MAX_MODULES = 4096


class ModuleSnapshot(NamedTuple):
    """It references no module and no tensor. The tensors' metadata are for the caller to compare."""

    getters: list[Callable[[Mapping[str, Any]], Any]]  # of each module's attributes
    objects: list[Any]  # the attributes that have attributes: attention processors, and a model's config
    state: list[Any]
    analyses: list[Any]

    def list_tensors(self, root: Any) -> list[Tensor] | None:
        """Return the parameters and buffers in `root`, or None if anything else in it or in its code has changed."""
        try:
            state, tensors = _read_state(_list_modules(root, len(self.getters)), self.getters, self.objects)
            is_equal = state == self.state
        except (KeyError, RuntimeError, ValueError):  # an attribute is missing, or is an array
            return None
        if not is_equal or has_global_hooks() or not has_builtin_functions():
            return None
        return tensors if all(analysis.is_current() for analysis in self.analyses) else None


def take_snapshot(root: Any, inspection: Inspection) -> ModuleSnapshot | None:
    """Return None unless `root` has only its library's code, plain tensors and literal attributes, and no hook."""
    modules = _list_modules(root, _MAX_MODULES)
    if inspection.fallback_blocks or len(modules) > _MAX_MODULES or _has_hooks(map(vars, modules)):
        return None
    accepted_ids = {id(layer) for layer, spec in inspection.layers if not spec.delegated}
    package = inspection.layers[0][1].query.package
    called_classes = {type(module) for module in modules if id(module) not in accepted_ids}
    queries = [(cls, Query(package, tuple(filter(partial(hasattr, cls), _ENTRY_METHODS)))) for cls in called_classes]
    analyses = list(starmap(get_analysis, queries))
    if any(analysis.info.reason for analysis in analyses):
        return None
    getters: list[Callable[[Mapping[str, Any]], Any]] = []
    objects = []
    for attributes in map(vars, modules):
        names = attributes.keys() - MODULE_BOOKKEEPING_NAMES
        getters.append(operator.itemgetter(*names))
        objects += [attributes[name] for name in names if not _is_literal(attributes[name])]
    if not all(isinstance(item, OrderedDict) or id(item) in accepted_ids for item in objects):
        return None
    (*structure, values, object_values), tensors = _read_state(modules, getters, objects)
    are_plain = all(type(tensor) in PLAIN_TENSOR_TYPES and tensor.layout == torch.strided for tensor in tensors)
    if not are_plain or not _is_literal(object_values):
        return None
    analyses += starmap(get_analysis, inspection.queries)
    return ModuleSnapshot(getters, objects, structure + _copy_lists([values, object_values]), analyses)


def _list_modules(root: Any, max_count: int) -> list[Any]:
    """Return the tree in breadth-first order. Stop after more than `max_count` modules, since it may have a cycle."""
    modules = [root]
    for module in modules:
        if children := get_children(module):
            if len(modules) > max_count:
                break
            modules += [child for child in children.values() if child is not None]
    return modules


def _read_state(modules: list[Any], getters: list[Any], objects: list[Any]) -> tuple[list[Any], list[Tensor]]:
    """Return what a snapshot compares, and the tensors."""
    attributes = list(map(vars, modules))
    tables = [*map(get_parameters, modules), *map(get_buffers, modules), *map(get_children, modules)]
    members = list(chain.from_iterable([table.values() for table in tables if table]))
    sizes = list(map(len, chain(attributes, tables)))
    types = list(map(type, chain(modules[:1], members, objects)))
    tensors = [member for member in members[: sum(map(len, tables[: 2 * len(modules)]))] if member is not None]
    names = list(chain.from_iterable(filter(None, tables)))
    values = list(map(operator.call, getters, attributes))
    object_values = [[*vars(item).items(), *(item.items() if isinstance(item, dict) else ())] for item in objects]
    return [sizes, types, names, _has_hooks(attributes), values, object_values], tensors


def _has_hooks(attributes: Iterable[Mapping[str, Any]]) -> bool:
    return any(chain.from_iterable(map(get_hook_tables, attributes)))


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if type(value) in (tuple, list) else type(value) in _IMMUTABLE_TYPES


def _copy_lists(value: Any) -> Any:
    """A list may be changed in place."""
    return type(value)(map(_copy_lists, value)) if type(value) in (tuple, list) else value
