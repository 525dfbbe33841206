"""Find the code that calling a method runs, and whether all of it is the library's own.

Starting from the entry methods, the source of each function is searched for `self.name`, `super().name` and global
names. The result is cached with every binding that it was derived from, and is recomputed when one of them changes.
"""

import ast
import enum
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from avkernels.dispatch.untraced import call_untraced
from avkernels.kernels.torch_compat import MODULE_BOOKKEEPING_NAMES

# A subclass made by `accelerate` holds its wrappers under this name. They compute what the methods below them compute.
WRAPPERS_ATTRIBUTE = "_avkernels_wrappers"

_MISSING = object()
_CONSTANT_TYPES = (bool, int, float, str, tuple, type(None))
# Wrappers from other packages that hosts apply themselves and that change no result, as (package, qualified name).
_NEUTRAL_DECORATORS = (
    ("contextlib", "contextmanager.<locals>.helper"),
    ("kernels", "use_kernelized_func.<locals>.decorator.<locals>.new_forward"),
)
_KERNELS_FUNCTION_MODULE = "_create_func_module.<locals>.Func"  # as which the `kernels` package wraps a function


class Query(NamedTuple):
    """What is bypassed: `methods` and what they call, except for `delegated` methods, in a class of `package`.

    `package` is a top-level package, or the full name of the one module whose code counts as the library's own.
    `patched_method` is the method that `accelerate` replaces. Only the definition below its wrapper is bypassed.
    """

    package: str
    methods: tuple[str, ...]
    delegated: tuple[str, ...] = ()
    patched_method: str = ""


class ClassInfo(NamedTuple):
    reason: str | None  # names a function that is not the library's own
    digest: str  # of the source and constants outside PyTorch; empty if there are none
    method_names: tuple[str, ...]  # which the instance must not override
    attribute_names: frozenset[str]  # the instance attributes that the code uses


class _Analysis:
    """One search. `bindings` maps (owner, name) to the value that `getattr` gave."""

    def __init__(self, cls: type, query: Query) -> None:
        self.cls, self.query = cls, query
        self.bindings: dict[tuple[Any, str], Any] = {}
        self.sources: set[str] = set()
        self.method_names: set[str] = set()
        self.attribute_names: set[str] = set()
        self.visited: set[CodeType] = set()
        self.reasons: list[str] = []
        if query.patched_method:
            patched = [index for index, base in enumerate(cls.__mro__) if WRAPPERS_ATTRIBUTE in vars(base)]
            self._visit_entry(query.patched_method, patched[0] + 1 if patched else 0)
        for name in query.methods:
            self._visit_entry(name, 0)
        digest = hashlib.sha256("\n".join(sorted(self.sources)).encode()).hexdigest()[:16] if self.sources else ""
        method_names = tuple(sorted(self.method_names - {query.patched_method}))
        self.info = ClassInfo(next(iter(self.reasons), None), digest, method_names, frozenset(self.attribute_names))
        self.owners, self.names = zip(*self.bindings, strict=True)
        self.values, self.defaults = list(self.bindings.values()), (_MISSING,) * len(self.bindings)

    def is_current(self) -> bool:
        return list(map(getattr, self.owners, self.names, self.defaults)) == self.values

    def _get_package(self, module_name: str) -> str:
        return module_name if module_name == self.query.package else module_name.partition(".")[0]

    def _record_binding(self, owner: Any, name: str) -> Any:
        return self.bindings.setdefault((owner, name), getattr(owner, name, _MISSING))

    def _visit_entry(self, name: str, start: int) -> None:
        if not self._visit_member(name, start):
            self.reasons.append(f"{self.cls.__name__}.{name} is missing")

    def _visit_member(self, name: str, start: int) -> bool:
        """Follow `name` along the MRO from index `start`. Return whether it is a method."""
        self._record_binding(self.cls, name)
        for index, base in enumerate(self.cls.__mro__[start:], start):
            if start:
                self._record_binding(base, name)
            member = vars(base).get(name, _MISSING)
            if member is _MISSING:
                continue
            if vars(base).get(WRAPPERS_ATTRIBUTE, {}).get(name, _MISSING) is member:
                return self._visit_member(name, index + 1)
            if isinstance(member, type) or not (callable(member) or hasattr(member, "__get__")):
                if base is nn.Module:  # set on the instance by Module.compile()
                    self.method_names.add(name)
                return False
            self.method_names.add(name)
            if base is not object:
                self._visit_method(member, name, base)
            return True
        return False

    def _visit_method(self, member: Any, name: str, base: type) -> None:
        function = member.fget if isinstance(member, property) else member
        if isinstance(member, staticmethod | classmethod):
            function = member.__func__
        *decorators, function = self._unwrap_decorators(function)
        is_own = (
            self._get_package(base.__module__) in (self.query.package, "torch")
            and _get_defining_module(function) == base.__module__
            and (base is nn.Module or function.__code__.co_qualname == f"{base.__qualname__}.{name}")
        )
        if not is_own:
            self.reasons.append(f"{base.__name__}.{name} is not the library's own function")
        elif not isinstance(member, property):  # fused code reads a property as the original does
            for each in (*decorators, function):
                self._visit_function(each, None if isinstance(member, staticmethod) else base)

    def _unwrap_decorators(self, function: Any) -> list[Any]:
        """Return the library's own decorators around `function`, outermost first, then what they wrap."""
        if type(function).__module__ == "functools" and hasattr(function, "cache_info"):
            return self._unwrap_decorators(function.__wrapped__)
        if type(function).__qualname__ == _KERNELS_FUNCTION_MODULE and "forward" not in vars(function):
            return self._unwrap_decorators(inspect.getclosurevars(type(function).forward).nonlocals.get("func"))
        package = self._get_package(_get_defining_module(function))
        if isinstance(function, FunctionType):
            self._record_binding(function, "__code__")
            if (package, function.__code__.co_qualname) in _NEUTRAL_DECORATORS:
                return self._unwrap_decorators(function.__wrapped__)  # type: ignore[attr-defined]
        is_host_code = package == self.query.package != "torch"
        if is_host_code and hasattr(function, "__wrapped__"):
            return [function, *self._unwrap_decorators(function.__wrapped__)]
        return [function]

    def _visit_function(self, function: FunctionType, base: type | None) -> None:
        """`base` is the class that defines `function`, or None if its first parameter is not the instance."""
        code = function.__code__
        if code in self.visited:
            return
        self.visited.add(code)
        try:
            source, paths = _parse_code(code)
        except (OSError, SyntaxError):
            self.reasons.append(f"the source of {code.co_qualname} is not available")
            return
        module = sys.modules[_get_defining_module(function)]
        if self._get_package(module.__name__) != "torch":
            self.sources.add(source)
        instance_name = code.co_varnames[0] if base and code.co_argcount else None
        for root, *names in paths:
            if base and names and root in (instance_name, "super()"):
                self._visit_attribute(names[0], self.cls.__mro__.index(base) + 1 if root == "super()" else 0, base)
            elif base is not nn.Module and root in vars(module) and root not in code.co_varnames:
                self._visit_global(module, [root, *names])

    def _visit_attribute(self, name: str, start: int, base: type) -> None:
        if name in MODULE_BOOKKEEPING_NAMES or name in ("__dict__", "__class__"):
            return
        if base is nn.Module and "hook" in name:  # runs only if a hook is registered, which is tested apart
            return
        if (name in self.query.delegated and not start) or self._visit_member(name, start):
            return
        if base is not nn.Module:
            self.attribute_names.add(name)

    def _visit_global(self, module: ModuleType, names: list[str]) -> None:
        name, *rest = names
        if name.startswith("_") and self._get_package(module.__name__) == "torch":
            return
        value = self._record_binding(module, name)
        if isinstance(value, ModuleType):
            if rest and self._get_package(value.__name__) not in sys.stdlib_module_names:
                self._visit_global(value, rest)
        elif callable(value) and not isinstance(value, enum.EnumType):
            self._visit_callable(module, name, value)
        elif self._get_package(module.__name__) == self.query.package != "torch":
            if type(value) is tuple:  # a set's order differs between processes
                value = tuple(sorted(map(repr, item)) if type(item) is set else item for item in value)
            is_constant = type(value) in _CONSTANT_TYPES and " at 0x" not in repr(value)
            self.sources.add(f"{name} = {value!r}" if is_constant else f"{name}: {type(value).__name__}")

    def _visit_callable(self, module: ModuleType, name: str, value: Any) -> None:
        *decorators, function = self._unwrap_decorators(value)
        if isinstance(function, FunctionType):
            package, own_name = self._get_package(_get_defining_module(function)), function.__code__.co_name
        else:
            package = self._get_package(getattr(function, "__module__", None) or "builtins")
            own_name = getattr(function, "__name__", "")
        trusted_packages = (
            self.query.package,
            "torch",
            "einops",
            "huggingface_hub",
            self._get_package(module.__name__),
        )
        if self._get_package(module.__name__) not in (self.query.package, "torch"):
            is_own = package in trusted_packages or not isinstance(function, FunctionType)  # NumPy, Pillow and the like
        else:
            is_plain = isinstance(function, FunctionType | BuiltinFunctionType | type)
            is_public_alias = isinstance(function, BuiltinFunctionType) and own_name == f"_{name}"
            has_own_name = own_name == name or is_public_alias or (own_name, name) in _list_import_aliases(module)
            is_own = is_plain and has_own_name and (package in trusted_packages or package in sys.stdlib_module_names)
        if not is_own:
            self.reasons.append(f"{module.__name__}.{name} was replaced")
        elif isinstance(function, FunctionType) and package == self.query.package != "torch":
            for each in (*decorators, function):
                self._visit_function(each, None)


@functools.cache
def _list_import_aliases(module: ModuleType) -> set[tuple[str, str | None]]:
    """Return (name, alias) for each `import name as alias` in the module's source."""
    try:
        tree = ast.parse(inspect.getsource(module))
    except (OSError, TypeError):
        return set()
    return {(node.name, node.asname) for node in ast.walk(tree) if isinstance(node, ast.alias)}


def _get_defining_module(function: Any) -> str:
    """Return the name of the module whose file holds the function's code, or "". `functools.wraps` cannot alter it."""
    if isinstance(function, FunctionType) and function.__code__.co_filename == function.__globals__.get("__file__"):
        return function.__globals__["__name__"]
    return ""


def _parse_code(code: CodeType) -> tuple[str, list[tuple[str, ...]]]:
    """Return a function's source text and the dotted names in its body."""
    return _parse_code_in_file(code, code.co_filename)  # code objects from different files can compare equal


@functools.cache
def _parse_code_in_file(code: CodeType, filename: str) -> tuple[str, list[tuple[str, ...]]]:
    source = inspect.getsource(code)
    definition: Any = ast.parse("if True:\n" + textwrap.indent(source, " ")).body[0].body[0]  # type: ignore[attr-defined]
    return source, sorted({path for statement in definition.body for path in _find_paths(statement)})


def _find_paths(node: Any) -> Iterator[tuple[str, ...]]:
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield (node.id, *names)
    elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super":
        yield ("super()", *names)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _find_paths(child)


_analyses: dict[tuple[type, Query], _Analysis] = {}


def get_analysis(cls: type, query: Query) -> _Analysis:
    """Return the cached search, repeated if one of its bindings has changed. Dynamo cannot trace this."""
    analysis = _analyses.get((cls, query))
    if analysis is None or not analysis.is_current():
        analysis = _analyses[cls, query] = _Analysis(cls, query)
    return analysis


def get_class_info(cls: type, query: Query) -> ClassInfo:
    """Return the present state of the code that `query` bypasses. Under Dynamo, also guard the graph on that code."""
    if not torch.compiler.is_dynamo_compiling():
        return get_analysis(cls, query).info
    reason, digest, method_names, attribute_names, bindings = call_untraced(_get_constant_info, cls, *query)
    for owner, name in bindings:
        # Dynamo guards on each value that traced code uses.
        callable(getattr(sys.modules[owner] if isinstance(owner, str) else cls.__mro__[owner], name))
    return ClassInfo(reason, digest, method_names, frozenset(attribute_names))


def _get_constant_info(cls: type, *query: Any) -> tuple[Any, ...]:
    """Return the ClassInfo fields and the bindings as literals. An owner is a module name or an index into the MRO."""
    analysis = get_analysis(cls, Query(*query))
    bindings = tuple(
        (owner.__name__ if isinstance(owner, ModuleType) else cls.__mro__.index(owner), name)
        for (owner, name), value in analysis.bindings.items()
        if isinstance(owner, type | ModuleType)
        and (callable(value) or type(value) in _CONSTANT_TYPES)
        and not hasattr(value, "cache_info")  # PyTorch 2.11's Dynamo cannot trace callable() of an lru_cache wrapper
    )
    return (*analysis.info[:3], tuple(analysis.info.attribute_names), bindings)
