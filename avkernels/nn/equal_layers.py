"""Accept the later layers of a stack by comparing them with the first, which `layer_check.Inspection` has accepted.

Layers that are equal in everything that their spec names have the same eligibility. Comparing is faster than
checking, since one pass covers an attribute of all the layers.
"""

import operator
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

from torch import Tensor

from avkernels.kernels.torch_compat import (
    MODULE_BOOKKEEPING_NAMES,
    get_buffers,
    get_module_tables,
    has_hooks,
    make_tensor_guard,
)

type Matches = Mapping[tuple[type, Any], tuple[Any, tuple[str, ...]]]


def list_tensors_if_equal(layers: Sequence[Any], choices: Any, matches: Matches) -> list[Sequence[Tensor]] | None:
    """Return each layer's tensors in the order of its spec, or None unless all layers equal `layers[0]`.

    `matches[cls, choices]` is the spec and the method names of an accepted class.
    """
    columns: list[list[Tensor]] = []
    try:
        if not _compare_layers(layers, choices, matches, columns) or not columns:
            return None
    except (KeyError, RuntimeError, ValueError):  # an attribute is missing, or is an array
        return None
    rows: list[Sequence[Tensor]] = list(zip(*columns, strict=True))
    has_equal_metadata = make_tensor_guard(*rows[0])
    return rows if all(has_equal_metadata(*row) for row in rows) else None


def _compare_layers(layers: Sequence[Any], choices: Any, matches: Matches, columns: list[list[Tensor]]) -> bool:
    first = layers[0]
    if not _are_equal(list(map(type, layers))):
        return False
    if (match := matches.get((type(first), choices))) is None:
        return first is None
    spec, states = match[0], list(map(vars, layers))
    names = set().union(*states)
    if spec.items or not names.isdisjoint((*match[1], *spec.tensor_names)):
        return False
    *hook_tables, parameters, submodules = zip(*map(get_module_tables, states), strict=True)
    if any(map(any, hook_tables)) and not all(map(spec.has_inert_hooks, filter(has_hooks, layers))):
        return False
    is_compared_whole = spec.variables is None or not spec.children  # a parent's `check` may read any leaf attribute
    ignored_names = MODULE_BOOKKEEPING_NAMES, spec.cache_keys
    compared_names = names.difference(*ignored_names) if is_compared_whole else names & spec.known_names
    if compared_names and not _are_equal(list(map(operator.itemgetter(*compared_names), states))):
        return False
    for name in spec.tensor_names:
        if name in parameters[0]:
            tensors = [table[name] for table in parameters]
        else:
            tensors = [get_buffers(layer).get(name) for layer in layers]
            if any(name in table for table in parameters):
                return False
        if tensors[0] is not None:
            columns.append(tensors)
        elif not all(map(operator.is_, tensors, repeat(None))):
            return False
    for name, child_choices in spec.children.items():
        children = [table[name] for table in states] if name in names else [table.get(name) for table in submodules]
        if not _compare_layers(children, child_choices, matches, columns):
            return False
    return True


def _are_equal(values: list[Any]) -> bool:
    return values.count(values[0]) == len(values)
