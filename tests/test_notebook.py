"""examples/layouts.ipynb runs with no GPU, and is committed with its outputs."""

import os
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

ROOT = Path(__file__).parents[1]
NOTEBOOK = ROOT / "examples" / "layouts.ipynb"


def list_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def count_images(notebook):
    return sum(any(kind.startswith("image/") for kind in output.get("data", ())) for output in list_outputs(notebook))


def test_it_runs_and_draws_the_committed_pictures(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("AVKERNELS_BACKEND", raising=False)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    executed = nbclient.execute(nbformat.read(NOTEBOOK, as_version=4), cwd=str(NOTEBOOK.parent), timeout=300)
    assert count_images(executed) == count_images(nbformat.read(NOTEBOOK, as_version=4)) == 6


def test_the_committed_outputs_are_small_and_free_of_warnings():
    assert NOTEBOOK.stat().st_size < 1_000_000
    assert not [
        output for output in list_outputs(nbformat.read(NOTEBOOK, as_version=4)) if output.get("name") == "stderr"
    ]
