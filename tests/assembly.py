"""Compile a Hopper kernel with no GPU and return its PTX and SASS."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from avkernels.dispatch.compile_cache import get_entry_path
from tests.result_cache import compute_cached_result


@dataclass
class Assembly:
    ptx: str
    sass: str

    @property
    def spill_count(self):
        return len(re.findall(r"\b(?:STL|LDL)\b", self.sass))

    @property
    def uses_wgmma(self):
        return "HGMMA" in self.sass

    @property
    def uses_tma(self):
        return bool(re.search("UTMALDG|UTMASTG|UBLKCP", self.sass))


def compile_to_assembly(spec):
    """The result is cached under the compile cache's key, which covers the kernel sources and the compiler."""
    pytest.importorskip("cutlass.cute")
    key = get_entry_path(spec).name
    return Assembly(*compute_cached_result(key, [Path(__file__)], lambda: _compile_and_disassemble(spec)))


def _compile_and_disassemble(spec):
    from cuda.pathfinder import find_nvidia_binary_utility

    from avkernels.kernels.hopper.compiler import compile_spec

    with tempfile.TemporaryDirectory() as directory:
        compile_spec(spec, f"--keep-ptx --keep-cubin --dump-dir {directory}")
        (ptx,), (cubin,) = Path(directory).glob("*.ptx"), Path(directory).glob("*.cubin")
        sass = subprocess.check_output([find_nvidia_binary_utility("nvdisasm"), "-c", cubin], text=True)
        return ptx.read_text(), sass
