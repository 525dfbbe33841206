import pytest

from avkernels.integrations.hosts.diffusers import single_norms
from avkernels.integrations.vae import layers, single_conv, steps
from tests.integrations.conftest import default_backend, force_fused_path_on_cpu, fused_methods  # noqa: F401 (fixtures)


@pytest.fixture
def op_calls(monkeypatch):
    """The names of the ops that accelerated models call, in order."""
    names = []

    def record_op(module, name):
        op = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **kwargs: (names.append(name), op(*args, **kwargs))[1])

    record_op(layers, "causal_conv3d")
    record_op(layers, "causal_conv3d_norm")
    record_op(layers, "norm_conv3d_norm")
    record_op(single_conv, "causal_conv3d")
    record_op(single_norms, "norm_silu")
    record_op(steps, "norm_silu")
    return names
