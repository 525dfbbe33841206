"""Find callers that restrict the device of the results. They pass no argument that says so, so this reads the stack."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from avkernels.kernels.torch_compat import is_pinning_iterator


def iterate_caller_variables(module_prefix: str, name: str) -> Iterator[Mapping[str, Any]]:
    """Yield the variables of this thread's frames in modules with the prefix that have set `name`, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(module_prefix):
            code = frame.f_code
            if (name in code.co_varnames or name in code.co_cellvars) and name in frame.f_locals:
                yield frame.f_locals
        frame = frame.f_back


def does_data_loader_need_cpu() -> bool:
    """Return whether a DataLoader will put this call's results in shared memory or pin them."""
    if torch.utils.data.get_worker_info() is not None:
        return True
    callers = iterate_caller_variables("torch.utils.data.dataloader", "self")
    return any(is_pinning_iterator(variables["self"]) for variables in callers)
