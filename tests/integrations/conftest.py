import contextlib
import functools

import pytest
import torch

from avkernels import use_backend
from avkernels.integrations.patch import install_patch
from avkernels.integrations.registry import load_patches


@pytest.fixture(autouse=True)
def force_fused_path_on_cpu(request):
    """On a CPU an accelerated model runs its original code unless a backend is forced."""
    names = request.fixturenames
    selects_backend = (
        "backend" in names or "default_backend" in names or ("device" in names and torch.cuda.is_available())
    )
    with contextlib.nullcontext() if selects_backend else use_backend("torch"):
        yield


@pytest.fixture
def default_backend():
    """Requesting this keeps the backend from being forced."""


@pytest.fixture
def fused_methods(monkeypatch):
    """The (target, method name) of each call whose result came from fused code."""
    calls = []

    def record_calls(key, run):
        def run_and_record(*args, **kwargs):
            result = run(*args, **kwargs)
            if result is not NotImplemented:
                calls.append(key)
            return result

        return run_and_record

    @functools.cache
    def record_patch(patch):
        for name, method in patch.methods.items():
            monkeypatch.setitem(vars(method), "run", record_calls((patch.target, name), method.run))

    def record_and_install(instance, patch, *args):
        record_patch(patch)  # the patches of recognized classes are not in the table
        install_patch(instance, patch, *args)

    for patch in load_patches().values():
        record_patch(patch)
    monkeypatch.setattr("avkernels.integrations.accelerate.install_patch", record_and_install)
    return calls
