"""Pickles, state_dicts and signatures of release 0.1.0 keep working. write_format1.py wrote the fixtures."""

import inspect
import io
import json
import pickle
import pkgutil
import tarfile
from pathlib import Path

import pytest
import torch

from avkernels import ConformerOptions, GroupNorm, RMSNorm, accelerate, restore, use_backend

pytestmark = pytest.mark.filterwarnings("ignore:avkernels")

DIRECTORY = Path(__file__).parent
PUBLIC_API = json.loads((DIRECTORY / "public_api.json").read_text())
with tarfile.open(DIRECTORY / "format1.tar.xz") as _archive:
    MEMBERS = {member.name: _archive.extractfile(member).read() for member in _archive}


def list_cases(*groups):
    return [name.removesuffix(".call") for name in MEMBERS if name.endswith(".call") and name.startswith(groups)]


def load_member(name):
    loaded = torch.load(io.BytesIO(MEMBERS[name]), weights_only=False)
    if name.startswith("speech/gemma3n") and name.endswith(".object"):
        for norm in (loaded.pre_layer_norm, loaded.conv_norm):
            norm.variance_epsilon = norm.eps  # transformers renamed this attribute after 5.17
    return loaded


def run_call(instance, call):
    """Return the outputs as a dict of CPU tensors. A forced backend selects the accelerated path on a CPU too."""
    with torch.no_grad(), use_backend("torch"):
        return make_output_dict(getattr(instance, call["method"])(*call["args"], **call["kwargs"]))


def make_output_dict(result):
    items = result.items() if hasattr(result, "keys") else enumerate(result if isinstance(result, tuple) else [result])
    return {key: value.cpu() for key, value in items}


def assert_matches_release(actual, call):
    expected = make_output_dict(call["expected"])
    assert list(actual) == list(expected)
    for key, value in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (value.dtype, value.shape)
        # bfloat16 roundings accumulate over a VAE's layers, and differ between CPUs.
        tolerance = 3e-2 if call.get("dtype") else 1e-3 if value.dtype == torch.float16 else 1e-4
        assert (actual[key].double() - value.double()).norm() <= tolerance * value.double().norm()


@pytest.mark.parametrize("name", list_cases("vae/", "speech/", "image_processor/", "combined_processor/"))
def test_accelerated_pickle_stays_accelerated(name):
    instance, call = load_member(f"{name}.object"), load_member(f"{name}.call")
    loaded_output = run_call(instance, call)
    assert_matches_release(loaded_output, call)
    assert b"avkernels" in pickle.dumps(instance)

    restore(instance)
    assert b"avkernels" not in pickle.dumps(instance)
    if "state_dict" in call:
        instance.load_state_dict(call["state_dict"], strict=True)
    if call["dtype"] is not None:
        stock_output = run_call(instance, call)
        assert any(not torch.equal(value, stock_output[key]) for key, value in loaded_output.items())

    assert accelerate(instance, dtype=call["dtype"]).replaced
    if name.startswith(("vae/cogvideox", "vae/ltx")):  # the release replaced their convs, not their whole coders
        assert_matches_release(run_call(instance, call), call)
    else:
        torch.testing.assert_close(run_call(instance, call), loaded_output, rtol=0, atol=0)
    if "state_dict" in call:
        assert list(instance.state_dict()) == list(call["state_dict"])


@pytest.mark.parametrize("name", list_cases("nn/", "anyres/"))
def test_pickle_computes_the_released_result(name):
    instance, call = load_member(f"{name}.object"), load_member(f"{name}.call")
    assert repr(instance).startswith(type(instance).__name__)
    assert_matches_release(run_call(instance, call), call)
    assert_matches_release(run_call(pickle.loads(pickle.dumps(instance)), call), call)


@pytest.mark.parametrize(
    ("name", "class_name", "args", "kwargs"),
    [
        ("conv", "CausalConv3d", (4, 2), {"time_pad": "replicate", "space_pad": "replicate"}),
        ("rms_norm", "RMSNormSiLU", (4, 1e-2), {"min_norm": 1.5, "bias": True}),
        ("group_norm", "GroupNormSiLU", (2, 4, 1e-2), {"silu": False}),
        ("conformer", "ConformerConvModule", (8, 5), {}),
    ],
)
def test_state_dict_loads_into_a_new_module(name, class_name, args, kwargs):
    module, call = pkgutil.resolve_name(f"avkernels.nn:{class_name}")(*args, **kwargs), load_member(f"nn/{name}.call")
    module.load_state_dict(call["state_dict"], strict=True)
    assert_matches_release(run_call(module.eval(), call), call)


def test_norms_and_options_keep_their_fields():
    values = load_member("values")
    rms_norm, group_norm = values["rms_norm"], values["group_norm"]
    assert type(rms_norm) is RMSNorm and (rms_norm.eps, rms_norm.min_norm, rms_norm.silu) == (0.25, 0.5, False)
    assert type(group_norm) is GroupNorm and (group_norm.groups, group_norm.eps, group_norm.silu) == (2, 0.25, False)
    for norm in (rms_norm, group_norm):
        assert (norm.scale.tolist(), norm.shift.tolist()) == ([0, 1, 2, 3], [1, 1, 1, 1])
    assert type(values["conformer_options"]) is ConformerOptions
    assert values["conformer_options"] == ConformerOptions("rms", (3, 1), "none", 0.25, "swoosh_r", False)


@pytest.mark.parametrize("path", PUBLIC_API)
def test_released_signature_is_still_accepted(path):
    """Released parameters keep their names, kinds, defaults and positions. New parameters must be optional."""
    current = inspect.signature(pkgutil.resolve_name(path)).parameters
    for position, (name, kind, default) in enumerate(PUBLIC_API[path]):
        assert (current[name].kind.name, repr(current[name].default)) == (kind, default)
        assert kind != "POSITIONAL_OR_KEYWORD" or list(current).index(name) == position
    for name in current.keys() - {name for name, _, _ in PUBLIC_API[path]}:
        assert current[name].default is not inspect.Parameter.empty or current[name].kind.name.startswith("VAR_")


def test_report_keeps_its_fields():
    report = accelerate(torch.nn.ModuleDict({"conv": load_member("speech/granite-bfloat16.object")}))
    (entry,) = report.replaced
    assert (entry.path, entry.kind, type(entry.reason)) == ("conv", "GraniteSpeechConformerConvModule", str)
    assert not report.left
