import warnings

import pytest
import torch

from avkernels.integrations.registry import load_patches
from avkernels.integrations.speech import single_layer
from avkernels.integrations.speech.feed_forward import accepts_large_call
from avkernels.integrations.speech.layer import LayerLayout
from avkernels.integrations.speech.stages import accepts_inference_call
from avkernels.nn import conformer
from avkernels.ops.replay import LaunchRecording
from tests.asr.models import WIDTH
from tests.integrations.conftest import default_backend, force_fused_path_on_cpu, fused_methods  # noqa: F401 (fixtures)


@pytest.fixture
def fused_calls(monkeypatch):
    """The input of each call that reached the op. Matching the original alone would not show that any did."""
    calls, op = [], conformer.run_conformer

    def record_call(tensors, *args):
        calls.extend([] if tensors[0].is_meta else tensors[:1])  # kernel discovery repeats a call on meta tensors
        return op(tensors, *args)

    monkeypatch.setattr(conformer, "run_conformer", record_call)
    return calls


@pytest.fixture
def fused_layers(monkeypatch):
    """For each layer that ran on the fused ops: its Visibility, or None if it replayed an earlier layer's launches."""
    calls, run_layer, replay_calls = [], LayerLayout.run_layer, LaunchRecording.replay_calls

    def record_layer(layout, stages, layer, x, inputs):
        y = run_layer(layout, stages, layer, x, inputs)
        calls.extend([] if x.is_meta else [inputs.visibility])
        return y

    def record_replay(*arguments):
        y = replay_calls(*arguments)
        calls.extend([] if y is None else [None])
        return y

    monkeypatch.setattr(LayerLayout, "run_layer", record_layer)
    monkeypatch.setattr(LaunchRecording, "replay_calls", record_replay)
    return calls


@pytest.fixture
def layer_calls(monkeypatch):
    """How each layer ran that its encoder's original code called: "fused" or "replayed". Others are absent."""
    calls, run_layer, replay_calls = [], single_layer.run_layer, LaunchRecording.replay_calls

    def record_layer(context, layer, x, *arguments):
        y = run_layer(context, layer, x, *arguments)
        calls.extend([] if y is NotImplemented or x.is_meta or x.shape[2] != WIDTH else ["fused"])  # not a sample
        return y

    def record_replay(*arguments):
        y = replay_calls(*arguments)
        calls.extend([] if y is None or y.shape[2] != WIDTH else ["replayed"])
        return y

    monkeypatch.setattr(single_layer, "run_layer", record_layer)
    monkeypatch.setattr(LaunchRecording, "replay_calls", record_replay)
    return calls


@pytest.fixture
def conv_modules_only(monkeypatch):
    """Unregisters the encoders and their other parts."""
    for target, patch in list(load_patches().items()):
        if any(
            getattr(method.accepts, "func", method.accepts) in (accepts_inference_call, accepts_large_call)
            or method.is_active
            for method in patch.methods.values()
        ):
            monkeypatch.delitem(load_patches(), target)


@pytest.fixture(autouse=True)
def _ignore_precision_warning():
    """Most of these models are float32 so that comparisons are tight, and accelerate() warns of that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "avkernels(:| replaced nothing)")
        yield


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield
