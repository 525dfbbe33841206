"""Imports run one way through the layers, and the compilers load only when they are used."""

import ast
import graphlib
import importlib.util

import pytest

from avkernels.dispatch import compile_cache
from tests.fresh_process import ROOT, run_python

LAYERS = ["cli", "integrations", "nn", "ops", "dispatch", "kernels"]
BACKENDS = {"hopper", "triton", "reference"}
COMPILERS = {"cutlass": "hopper", "triton": "triton"}


def list_imports(layer):
    """Yield each module of a layer with each name that it imports, also lazily, both as lists of dotted parts."""
    for path in sorted((ROOT / "avkernels" / layer).rglob("*.py")):
        module = list(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(module[:-1]))
                yield from ((module, [*origin.split("."), alias.name]) for alias in node.names)


def test_every_directory_is_a_known_layer():
    assert {path.parent.name for path in ROOT.glob("avkernels/*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_no_layer_imports_one_above_it(layer):
    allowed = [[name] for name in LAYERS[LAYERS.index(layer) :]]
    assert not [
        (module, name) for module, name in list_imports(layer) if name[0] == "avkernels" and name[1:2] not in allowed
    ]


def test_no_import_cycles():
    edges = [(module, name) for layer in LAYERS for module, name in list_imports(layer) if name[0] == "avkernels"]
    graph = {}
    for module, name in edges:
        # `name` is a module, or an attribute of a module or of a package.
        for parts in (name, name[:-1], [*name[:-1], "__init__"]):
            if ROOT.joinpath(*parts).with_suffix(".py").is_file():
                graph.setdefault(".".join(module), set()).add(".".join(parts))
                break
    assert "avkernels.dispatch.plan" in graph["avkernels.ops.operator"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which lists the cycle


def test_backends_do_not_import_each_other():
    imports = [(module, name) for module, name in list_imports("kernels") if name[:2] == ["avkernels", "kernels"]]
    assert not [(module, name) for module, name in imports if name[2] in BACKENDS and name[2] != module[2]]


def test_each_compiler_is_imported_by_its_own_backend_alone():
    imports = [(module, name) for layer in LAYERS for module, name in list_imports(layer) if name[0] in COMPILERS]
    assert not [(module, name) for module, name in imports if module[1:3] != ["kernels", COMPILERS[name[0]]]]


def test_importing_loads_no_compiler_no_model_library_and_no_cuda_context():
    lazy_modules = {
        *COMPILERS,
        "tvm_ffi",
        "cuda.bindings",
        "transformers",
        "diffusers",
        "torchaudio",
        "PIL",
        "torch._dynamo",
    }
    output = run_python(
        "import sys, torch\n"
        "before = set(sys.modules)\n"
        "import avkernels, avkernels.nn\n"
        f"print(sorted((set(sys.modules) - before) & {lazy_modules}), torch.cuda.is_initialized())"
    )
    assert output.strip() == "[] False"


def test_every_op_runs_on_a_cpu_with_neither_compiler_installed():
    output = run_python(
        "import sys\n"
        f"sys.modules.update(dict.fromkeys({[*COMPILERS, 'tvm_ffi']}))\n"
        "from avkernels.cli import main\n"
        "sys.exit(main([]))",
        CUDA_VISIBLE_DEVICES="",
    )
    assert "All checks passed" in output


def test_the_compile_cache_key_covers_every_module_that_a_kernel_imports(monkeypatch):
    imports = [(module, name) for module, name in list_imports("kernels") if name[:2] == ["avkernels", "kernels"]]
    monkeypatch.setattr(compile_cache, "hash_files", set)
    for config_path in ROOT.glob("avkernels/kernels/hopper/*/config.py"):
        hashed = compile_cache._hash_sources.__wrapped__(str(config_path))
        names = [name for module, name in imports if ROOT.joinpath(*module).with_suffix(".py") in hashed]
        paths = [ROOT.joinpath(*parts).with_suffix(".py") for name in names for parts in (name, name[:-1])]
        assert {*config_path.parent.glob("*.py"), *(path for path in paths if path.is_file())} <= hashed
