"""The layout kernels' machine code. Needs no GPU."""

import re

import pytest
import torch

from avkernels.dispatch.layout import make_transposition
from avkernels.kernels.hopper.layout.config import BoxTranspose, DirectTranspose, GatherTranspose, Realign
from tests.assembly import compile_to_assembly
from tests.cross_compile import SHARED_MEMORY_BYTES, compile_launches


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_aligned_rows_use_only_tma(dtype):
    assembly = compile_to_assembly(BoxTranspose(dtype))
    assert assembly.uses_tma and not assembly.spill_count
    assert not re.search(r"\b(LDG|STG)\b", assembly.sass)


@pytest.mark.parametrize(
    "spec",
    [
        GatherTranspose("bfloat16", is_source_unaligned=True, is_target_unaligned=False),
        GatherTranspose("float16", is_source_unaligned=False, is_target_unaligned=True),
        GatherTranspose("float32", is_source_unaligned=True, is_target_unaligned=True),
    ],
    ids=str,
)
def test_unaligned_rows_use_vector_accesses(spec):
    assembly = compile_to_assembly(spec)
    assert re.search(r"LDGSTS\S*\.128", assembly.sass) and "STG.E.128" in assembly.sass
    assert not assembly.spill_count


def test_padded_channels_use_vector_stores():
    assembly = compile_to_assembly(Realign("bfloat16"))
    assert "STG.E.128" in assembly.sass and not assembly.spill_count


@pytest.mark.parametrize("to_ndhwc", [False, True])
def test_the_direct_kernel_needs_no_shared_memory_and_no_barrier(to_ndhwc):
    sass = compile_to_assembly(DirectTranspose("bfloat16", to_ndhwc)).sass
    assert not re.search(r"\b(LDS|STS|BAR|STL)\b", sass) and ("STG.E.128" in sass) == to_ndhwc


def launch_every_tile(architecture):
    from avkernels.kernels.triton.layout import run_transposition

    for channels, dtype in ((3, torch.float32), (60, torch.float16), (100, torch.bfloat16)):
        x, g = (
            torch.empty(1, channels, 2, 2, 2, dtype=dtype),
            torch.empty(1, 2, 2, 2, channels + -channels % 8, dtype=dtype),
        )
        run_transposition(x, g, make_transposition(x.shape, x.stride(), None))
        run_transposition(g, x, make_transposition(g.shape, g.stride(), channels))


@pytest.mark.parametrize("architecture", SHARED_MEMORY_BYTES)
def test_triton_fits_and_uses_wide_accesses(architecture):
    pytest.importorskip("triton")
    launches = compile_launches(launch_every_tile, architecture)
    assert len(launches) == 6
    for compiled in launches:
        assert compiled.shared <= SHARED_MEMORY_BYTES[architecture]
        assert "ld.global.v4" in compiled.ptx and "st.global.v4" in compiled.ptx


def launch_fifty_sizes(architecture):
    from avkernels.kernels.triton.layout import run_transposition

    for size in range(50):
        x = torch.empty(1 + size % 2, 96, 1 + size % 7, 1 + size, 50 - size, dtype=torch.bfloat16)
        run_transposition(x, torch.empty_like(x), make_transposition(x.shape, x.stride(), None))


def test_triton_sizes_are_run_time_values():
    pytest.importorskip("triton")
    assert len({compiled.ptx for compiled in compile_launches(launch_fifty_sizes, 80)}) == 2
