"""Decisions that tests and benchmarks can replace, through `ops.operator.override_config`."""

from collections.abc import Callable


class Overridable[**Parameters, Result]:
    """Decorates a function that makes a planning decision. Calls go to `current`, which starts as `default`."""

    def __init__(self, default: Callable[Parameters, Result]) -> None:
        self.default = self.current = default

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return self.current(*args, **kwargs)
