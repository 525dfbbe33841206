import contextlib

import pytest

from avkernels import use_backend
from avkernels.ops.processor import processor


@pytest.fixture
def resize_calls(monkeypatch, device):
    """Record each call's last resize. On a CPU, force a backend, or accelerate() runs the original code."""
    calls, resize_images = [], processor.resize_images

    def record_call(images, layout, colors, target):
        if target.is_floating_point():
            calls.append(layout)
        resize_images(images, layout, colors, target)

    monkeypatch.setattr(processor, "resize_images", record_call)
    with use_backend("torch") if device.type == "cpu" else contextlib.nullcontext():
        yield calls
