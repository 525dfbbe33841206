"""Private PyTorch names stay in torch_compat, and each has a public fallback."""

import ast
import functools
import os
import types
from pathlib import Path

import pytest
import torch
from torch import nn

from avkernels.kernels import torch_compat
from tests.fresh_process import ROOT

_NAMEDTUPLE_API = {"_make", "_replace", "_fields", "_asdict", "_field_defaults"}


@functools.cache
def load_fallbacks():
    """Return a copy of torch_compat as it loads on a PyTorch that has none of the private names."""
    tree = ast.parse(Path(torch_compat.__file__).read_text())
    tree.body = [node for node in tree.body if getattr(node, "name", None) != "_find_private"]
    module = types.ModuleType("torch_compat_fallbacks")
    module._find_private = lambda path: None
    exec(compile(tree, torch_compat.__file__, "exec"), vars(module))
    module._HAS_MEMBER_TABLES = module._HAS_HOOK_TABLES = False
    return module


def list_private_names(source):
    """Return the private names of torch, Tensor, nn.Module and os.environ that `source` imports or reads."""
    owners = torch, torch.Tensor, nn.Module(), nn.modules.module, torch.autograd.forward_ad, os.environ
    private_names = {name for owner in owners for name in dir(owner)} | {"_orig_mod", torch_compat.CONV_PAD_ATTRIBUTE}
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner.split(".")[0] == "torch" or (node.attr in private_names and owner != "self"):
                names.append(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
            names += [part for path in paths if path[0] == "torch" for part in path]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            names += {getattr(node.args[1], "value", None)} & private_names
    return [name for name in names if name.startswith("_") and not name.endswith("__") and name not in _NAMEDTUPLE_API]


def test_private_name_scan_finds_each_form():
    source = "from torch.utils._pytree import a; torch.compiler._b; m._modules; getattr(m, '_orig_mod'); t._replace()"
    assert sorted(list_private_names(source)) == ["_b", "_modules", "_orig_mod", "_pytree"]


def test_no_other_source_file_uses_a_private_name():
    paths = [path for path in ROOT.glob("avkernels/**/*.py") if path.name != "torch_compat.py"]
    assert not {str(path): names for path in paths if (names := list_private_names(path.read_text()))}


def test_this_pytorch_has_every_private_name():
    """A fallback is correct but slow, so a rename in PyTorch must be noticed."""
    calls = [
        node for node in ast.walk(ast.parse(Path(torch_compat.__file__).read_text())) if isinstance(node, ast.Call)
    ]
    paths = [call.args[0].value for call in calls if ast.unparse(call.func) == "_find_private"]
    missing = {path for path in paths if torch_compat._find_private(path) is None}
    assert paths and missing <= (
        set() if torch.version.cuda else {"_C._cuda_getDevice", "_C._cuda_getCurrentRawStream"}
    )
    assert not (torch_compat.is_transformed() or torch_compat.has_global_hooks() or torch_compat.has_hooks(nn.ReLU()))


def test_fallbacks_without_a_public_query_give_the_safe_answer():
    fallbacks = load_fallbacks()
    assert fallbacks.is_transformed() and fallbacks.has_dispatch_modes()
    assert fallbacks.has_hooks(nn.ReLU()) and fallbacks.has_global_hooks()


@pytest.mark.parametrize("name", ["get_children", "get_parameters", "get_buffers"])
def test_member_fallbacks(name):
    module = nn.BatchNorm1d(2)
    module.first = module.second = nn.Sequential(nn.Linear(1, 1))
    expected = getattr(torch_compat, name)(module)
    assert expected and getattr(load_fallbacks(), name)(module) == dict(expected)


def test_autocast_fallbacks(device):
    fallbacks = load_fallbacks()
    with torch.autocast(device.type):
        with fallbacks.disable_autocast():
            assert not fallbacks.is_autocast_enabled()
        assert fallbacks.is_autocast_enabled()


def test_conv_tf32_follows_both_kinds_of_flag(allow_tf32):
    assert torch_compat.is_conv_tf32_allowed()
    for flags in ({"enabled": True, "allow_tf32": False}, {"enabled": False, "allow_tf32": True}):
        with torch.backends.cudnn.flags(**flags):
            assert not torch_compat.is_conv_tf32_allowed()
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    try:
        assert not torch_compat.is_conv_tf32_allowed()
    finally:
        torch.backends.cudnn.conv.fp32_precision = "tf32"


@pytest.mark.gpu
def test_allocation_fallback():
    for module in (torch_compat, load_fallbacks()):
        tensor = module.allocate_cuda((2, 3), (1, 2), torch.float16)
        assert (tensor.is_cuda, tensor.shape, tensor.stride(), tensor.dtype) == (True, (2, 3), (1, 2), torch.float16)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_environment_probe(is_replaced, monkeypatch):
    if is_replaced:
        monkeypatch.setattr(torch_compat, "os", types.SimpleNamespace(environ={}))
    is_set = torch_compat.make_environment_probe("AVKERNELS_TEST_VARIABLE")
    assert not is_set()
    monkeypatch.setitem(torch_compat.os.environ, "AVKERNELS_TEST_VARIABLE", "")
    assert is_set()
