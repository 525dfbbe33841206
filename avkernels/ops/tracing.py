"""Record a function's launcher calls together with the PyTorch calls between them.

A torch function mode sees each PyTorch call. The recording is incomplete if the function reads a tensor's values or
address, uses a tensor that is neither an input nor a recorded result, or passes an argument that is no literal.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from avkernels.kernels.torch_compat import (
    PLAIN_TENSOR_TYPES,
    disable_autocast,
    disable_torch_function,
    is_autocast_enabled,
    make_tensor_guard,
)
from avkernels.ops.replay import LaunchRecording, Scope

_SCALAR_TYPES = (bool, int, float, str, NoneType, EllipsisType)
_LITERAL_TYPES = frozenset((*_SCALAR_TYPES, torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format))
_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "itemsize", "nbytes", "requires_grad")
_METHODS = ("size", "stride", "dim", "numel", "__len__", "element_size", "is_contiguous", "is_floating_point")
# Their results follow from the metadata that a replay compares.
_METADATA_QUERIES = frozenset(
    [getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "is_cuda", "is_cpu", "is_meta", "is_nested")]
    + [getattr(Tensor, name) for name in _METHODS]
    + [torch.promote_types, torch.device]
)
_VIEW_METHODS = (
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "unfold", "to", "contiguous"),
    *("movedim", "permute", "transpose", "__getitem__", "narrow", "chunk", "split", "tensor_split", "unbind"),
)
# One `as_strided` call reproduces each of their results that shares their argument's storage.
_VIEW_FUNCTIONS = frozenset(
    [getattr(Tensor, name) for name in _VIEW_METHODS] + [getattr(Tensor, name).__get__ for name in ("T", "mT")]
)
_MAX_STEPS = 2**15  # bounds a recording's host memory


class _MetadataMismatchError(Exception):
    """A PyTorch call has returned another layout than the recorded one, for which later launchers were planned."""


def split_tensors(value: Any, tensors: list[Tensor]) -> Any:
    """Move the tensors in nested containers to `tensors`, and return a hashable template for `fill_template`.

    Raise TypeError for a value that is no tensor, literal, tuple, list, dict or slice.
    """
    cls = type(value)
    if cls in _LITERAL_TYPES:
        return cls, value
    if cls in PLAIN_TENSOR_TYPES:
        tensors.append(value)
        return Tensor, None
    if cls not in (tuple, list, dict, slice):
        raise TypeError(f"a recording cannot hold a {cls.__name__}")
    items = value.items() if cls is dict else (value.start, value.stop, value.step) if cls is slice else value
    return cls, tuple([split_tensors(item, tensors) for item in items])


def fill_template(template: Any, tensors: Iterator[Tensor]) -> Any:
    cls, content = template
    if cls in _LITERAL_TYPES:
        return content
    if cls is Tensor:
        return next(tensors)
    items = [fill_template(item, tensors) for item in content]
    return slice(*items) if cls is slice else cls(items)


class TracedRecording(LaunchRecording):
    """A replay allocates each tensor as the recorded call did, so it takes no more memory.

    The function must depend only on `inputs`, on state that the caller compares, and on PyTorch's random generator.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs, shares_buffers=False)
        self._starts_in_autocast = is_autocast_enabled()

    def replay_calls(self, inputs: Sequence[Tensor], *options: Any) -> Any:  # type: ignore[override]
        try:
            return super().replay_calls(inputs, *options)
        except _MetadataMismatchError:
            return None

    def _call_function(self, function: Callable[[], Any]) -> Any:
        with _CallObserver(self._record_torch_call):
            return function()

    def _call_in_scope(self, scope: Scope, function: Callable[..., Any], *args: Any) -> Any:
        with disable_torch_function():  # the observer would double a launcher's host time
            return super()._call_in_scope(scope, function, *args)

    def _split_result(self, result: Any) -> tuple[Callable[..., Any], list[Tensor]]:
        template, tensors = self._split_arguments(result)
        return lambda *outputs: fill_template(template, iter(outputs)), tensors

    def _record_torch_call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if self._scope != "function" or not self.is_complete or function in _METADATA_QUERIES:
            return result
        template, tensors = self._split_arguments((args, kwargs))
        if template is None:  # the recording must not keep `args`
            return result
        if function in _VIEW_FUNCTIONS and len(tensors) == 1 and _are_views_of(result, args[0]):
            return result  # a view is made when a call uses it, so a chain of views is one call
        if isinstance(result, Tensor):
            is_expected = make_tensor_guard(result)
            if result is not next(iter(tensors), result) and not all(map(Tensor.is_floating_point, tensors[1:])):
                self.is_complete &= not _are_views_of(result, tensors[0])  # its offset may be the value of an index
        elif function is Tensor.storage_offset or function is Tensor.__setitem__:
            is_expected = functools.partial(operator.eq, result)
        elif type(result) is tuple and result and all(isinstance(item, Tensor) for item in result):
            is_expected = functools.partial(_call_with_items, make_tensor_guard(*result))
        else:
            self.is_complete = False
            return result
        if list(map(id, args[: len(tensors)])) == list(map(id, tensors)):
            call = _bind_literals(function, args[len(tensors) :], kwargs, is_expected)
        else:
            call = _bind_literals(functools.partial(_call_with_template, function, template), (), {}, is_expected)
        return self._add_call(call, tensors, result)

    def _split_arguments(self, value: Any) -> tuple[Any, list[Tensor]]:
        tensors: list[Tensor] = []
        try:
            return split_tensors(value, tensors), tensors
        except TypeError:
            self.is_complete = False
            return None, []

    def _add_call(self, call: Callable[..., Any], tensors: Sequence[Any], result: Any) -> Any:
        self.is_complete &= len(self._steps) < _MAX_STEPS
        if is_autocast_enabled() != self._starts_in_autocast:
            self.is_complete &= self._starts_in_autocast
            call = functools.partial(_call_without_autocast, call)
        return super()._add_call(call, tensors, result)


class _CallObserver(TorchFunctionMode):
    def __init__(self, observe_call: Callable[..., Any]) -> None:
        self._observe_call = observe_call

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._observe_call(function, args, kwargs or {})


def _are_views_of(result: Any, source: Tensor) -> bool:
    if result is source:
        return True
    views, storage = result if type(result) is tuple else (result,), source.untyped_storage()
    return all(view.dtype == source.dtype and view.untyped_storage() is storage for view in views)


def _bind_literals(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_expected: Callable[[Any], bool]
) -> Callable[..., Any]:
    def call_and_compare(*tensors: Tensor) -> Any:
        if not is_expected(result := function(*tensors, *args, **kwargs)):
            raise _MetadataMismatchError
        return result

    return call_and_compare


def _call_with_template(function: Callable[..., Any], template: Any, *tensors: Tensor) -> Any:
    args, kwargs = fill_template(template, iter(tensors))
    return function(*args, **kwargs)


def _call_with_items(function: Callable[..., bool], items: Sequence[Tensor]) -> bool:
    return function(*items)


def _call_without_autocast(call: Callable[..., Any], *tensors: Any) -> Any:
    with disable_autocast():
        return call(*tensors)
