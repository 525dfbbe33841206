"""Backend selection, and its warnings and errors."""

import contextlib
import re
import sys
import threading
import types
import warnings

import pytest
import torch

from avkernels import causal_conv3d, explain, use_backend
from avkernels.dispatch import backend as dispatch
from tests.conv3d.calls import make_call
from tests.fresh_process import run_python

needs_compilers = pytest.mark.skipif(sys.platform != "linux", reason="the DSL and Triton are for Linux")


def make_meta_call(dtype=torch.bfloat16):
    return {
        "x": torch.empty(1, 128, 5, 64, 64, dtype=dtype, device="meta"),
        "weight": torch.empty(128, 128, 3, 3, 3, dtype=dtype, device="meta"),
    }


@needs_compilers
@pytest.mark.parametrize(
    ("target", "expected", "reason"),
    [
        ("H100", "hopper", "sm90"),
        ("H200", "hopper", "sm90"),
        ("H20", "hopper", "sm90"),
        ("GH200", "hopper", "sm90"),
        ("A100", "triton", "A100 is sm80"),
        ("L40S", "triton", "L40S is sm89"),
        ("B200", "triton", "B200 is sm100"),
        ("T4", "torch", "need sm80 or later"),
        (None, "torch", "not on an NVIDIA GPU"),
    ],
)
def test_backend_follows_the_device(target, expected, reason):
    explanation = explain(causal_conv3d, **make_meta_call(), target=target)
    assert explanation.backend == expected
    assert reason in explanation.reason
    assert bool(explanation.kernels) == (expected == "hopper")


def test_float32_without_tf32_selects_pytorch():
    explanation = explain("causal_conv3d", **make_meta_call(torch.float32), target="H100")
    assert explanation.backend == "torch"
    assert "float32" in explanation.reason


@pytest.mark.parametrize(
    ("forced", "target", "dtype", "reason"),
    [
        ("hopper", "A100", torch.bfloat16, "need sm90"),
        ("hopper", None, torch.bfloat16, "not on an NVIDIA GPU"),
        ("hopper", "H100", torch.float32, "float32"),
        ("triton", "T4", torch.float16, "need sm80"),
    ],
)
def test_explain_raises_for_an_unsupported_forced_backend(forced, target, dtype, reason):
    with use_backend(forced), pytest.raises(RuntimeError, match=f"{forced} backend was forced.*{reason}"):
        explain(causal_conv3d, **make_meta_call(dtype), target=target)


def test_call_raises_for_an_unsupported_forced_backend():
    with use_backend("hopper"), pytest.raises(RuntimeError, match="not on an NVIDIA GPU"):
        causal_conv3d(**make_call((1, 8, 8, 1, 2, 2), torch.bfloat16, "cpu"))


def test_use_backend_nests_and_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("AVKERNELS_BACKEND", "torch")
    assert explain(causal_conv3d, **make_meta_call(), target="H100").backend == "torch"
    with use_backend("triton"):
        with contextlib.suppress(KeyError), use_backend("hopper"):
            assert dispatch.get_forced_backend() == "hopper"
            raise KeyError
        assert dispatch.get_forced_backend() == "triton"
    assert dispatch.get_forced_backend() == "torch"


def test_use_backend_does_not_affect_other_threads():
    observed_backends, block_entered = [], threading.Event()
    thread = threading.Thread(
        target=lambda: block_entered.wait() and observed_backends.append(dispatch.get_forced_backend())
    )
    thread.start()
    with use_backend("torch"):
        block_entered.set()
        thread.join()
    assert observed_backends == [None]


def test_unknown_names_raise(monkeypatch):
    with pytest.raises(ValueError, match="^backend must be one of hopper, triton, torch"), use_backend("cuda"):
        pass
    with pytest.raises(ValueError, match="^op must be one of .*causal_conv3d"):
        explain(torch.relu)
    with pytest.raises(ValueError, match="^target must be one of H100"):
        explain(causal_conv3d, **make_meta_call(), target="H1000")
    monkeypatch.setenv("AVKERNELS_BACKEND", "cuda")
    with pytest.raises(ValueError, match="^AVKERNELS_BACKEND must be one of"):
        explain(causal_conv3d, **make_meta_call())


@needs_compilers
def test_fallback_warns_once_and_only_on_hopper():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in ("A100", "H100", "H100"):
            dispatch.warn_if_slow(
                dispatch.select_backend(dispatch.TARGETS[name], None, hopper_unsupported_reason="test reason")
            )
    assert [str(warning.message) for warning in caught] == ["avkernels is using its slower triton backend: test reason"]


WITHOUT_THE_DSL = """
import sys, warnings
sys.modules["cutlass"] = None
import torch, avkernels
from tests.conv3d.calls import check_conv, make_call
"""


@needs_compilers
def test_missing_dsl_selects_triton_with_an_install_hint():
    output = run_python(
        WITHOUT_THE_DSL
        + """
call = make_call((1, 32, 32, 3, 9, 11), torch.bfloat16, "cpu")
print(avkernels.explain("causal_conv3d", **call, target="H100"))
"""
    )
    assert output.startswith("triton")
    assert dispatch.get_dsl_install_hint() in output


@pytest.mark.parametrize(
    ("platform", "python_version", "cuda_version", "expected"),
    [
        ("linux", (3, 15, 0), "13.0", "no build for Python 3.15, .*`uv venv --python 3.14`"),
        (
            "linux",
            (3, 14, 2),
            "13.2",
            r'pip install --upgrade "nvidia-cutlass-dsl\[cu13\]" apache-tvm-ffi cuda-bindings',
        ),
        ("linux", (3, 12, 0), "12.8", 'pip install --upgrade "nvidia-cutlass-dsl" '),
        ("win32", (3, 14, 0), "13.0", "only on Linux"),
    ],
)
def test_install_hint_matches_the_environment(platform, python_version, cuda_version, expected, monkeypatch):
    monkeypatch.setattr(dispatch, "sys", types.SimpleNamespace(platform=platform, version_info=python_version))
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    assert re.search(expected, dispatch.get_dsl_install_hint())


@pytest.mark.hopper
def test_missing_dsl_warns_once_and_gives_correct_results():
    output = run_python(
        WITHOUT_THE_DSL
        + """
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for frames in (1, 3):
        check_conv(make_call((1, 32, 32, frames, 9, 11), torch.bfloat16, "cuda"))
print(*(warning.message for warning in caught), sep="\\n")
"""
    )
    assert output.count(dispatch.get_dsl_install_hint()) == 1


@needs_compilers
def test_fifty_video_sizes_share_a_few_kernels():
    kernels, weight = set(), make_meta_call()["weight"]
    for step in range(50):
        x = weight.new_empty(1 + step % 2, 128, 1 + step % 9, 24 + 13 * step, 40 + 21 * step)
        kernels.update(explain(causal_conv3d, x, weight, target="H100").kernels)
    assert 1 <= len(kernels) <= 8
