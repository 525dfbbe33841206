"""Markers, and the `backend` fixture that runs a test on each backend this machine has."""

import os

import pytest
import torch
from hypothesis import settings

from tests.interpreter import patch_interpreter_loop_bounds  # noqa: F401 (a fixture for every test)

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

torch.backends.cudnn.allow_tf32 = False
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hopper") and not HAS_HOPPER:
        pytest.skip("needs an sm90 GPU")


@pytest.fixture(params=[pytest.param("hopper", marks=pytest.mark.hopper), "triton", "torch"])
def backend(request):
    """Forces each backend in turn. With no GPU, Triton runs in its interpreter."""
    from avkernels import use_backend

    with use_backend(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def fuse_small_image_steps(request, monkeypatch):
    """The tests' images are below the size from which an image VAE records gradients in fused code."""
    if "default_backend" not in request.fixturenames:
        monkeypatch.setattr("avkernels.integrations.hosts.diffusers.image._MIN_TRAINING_PIXELS", 0)


@pytest.fixture
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture
def half(backend):
    """bfloat16, except in Triton's interpreter, whose bfloat16 arithmetic is wrong."""
    return torch.float16 if backend == "triton" and not HAS_GPU else torch.bfloat16


@pytest.fixture
def allow_tf32():
    """PyTorch's default for convs, which the other tests turn off to compare in true float32."""
    with torch.backends.cudnn.flags(True, allow_tf32=True):
        yield
