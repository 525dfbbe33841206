import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple


def is_installed(module_name):
    try:
        return importlib.util.find_spec(module_name) is not None
    except ModuleNotFoundError:  # a parent package is absent
        return False


class Subject(NamedTuple):
    """A sample for the mutation test. Each tests/*/mutation_subjects.py has a dict of these, `SUBJECTS`.

    `build()` returns an equal stock object each time, and `run(object)` returns tensors or arrays in any nesting.
    `tolerance` is relative to the largest expected value. Components deeper than `max_depth` are not mutated, nor are
    those inside one whose class name ends in one of `skipped_blocks`, which another subject must cover.
    For the derivative tests, `forward(object, x)` maps `make_input()` to one tensor. Unless it `supports_vmap`,
    the stock object raises under `torch.vmap`.
    """

    build: Callable[[], Any]
    run: Callable[[Any], Any]
    tolerance: float = 1e-4
    max_depth: int = 99
    forward: Callable[[Any, Any], Any] | None = None
    make_input: Callable[[], Any] | None = None
    skipped_blocks: tuple[str, ...] = ()
    supports_vmap: bool = True
