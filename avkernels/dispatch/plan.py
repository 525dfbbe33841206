"""The result of planning a call."""

from collections.abc import Callable
from typing import Any, NamedTuple

from avkernels.dispatch import compile_cache
from avkernels.dispatch.backend import BackendSelection, warn_if_slow
from avkernels.dispatch.explain import Explanation
from avkernels.kernels.hopper.spec import KernelSpec

# Takes the op's tensor arguments in schema order. It is cached for calls with equal metadata, so it holds no tensor.
Launcher = Callable[..., Any]


class Plan(NamedTuple):
    """Planning needs no GPU. `make_launcher` loads the Hopper `kernels`, so it needs the tensors' device current."""

    selection: BackendSelection
    make_launcher: Callable[[], Launcher]
    config: str = ""
    algorithm: str = ""
    executed_flops: int | None = None
    kernels: tuple[KernelSpec, ...] = ()

    @property
    def explanation(self) -> Explanation:
        reason, kernels = "; ".join((self.selection.reason, *self.selection.notes)), tuple(dict.fromkeys(self.kernels))
        return Explanation(self.selection.backend, reason, self.config, self.algorithm, self.executed_flops, kernels)

    def load_launcher(self) -> Launcher:
        """Warn of a slow fallback, load the kernels, and return the launcher."""
        warn_if_slow(self.selection)
        compile_cache.load_kernels(self.kernels)  # compiles the missing ones in parallel
        return self.make_launcher()
