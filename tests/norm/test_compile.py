import pytest

from avkernels.kernels.hopper.norm.config import NormSpec
from tests.assembly import compile_to_assembly


@pytest.mark.parametrize(
    "spec",
    [
        NormSpec("bfloat16", 96, 0, "bfloat16", "", True),
        NormSpec("float32", 2048, 0, "float32", "float32", True),
        NormSpec("float16", 2048, 0, "float32", "float32", True),
        NormSpec("bfloat16", 128, 32, "bfloat16", "bfloat16", True),
        NormSpec("float16", 512, 32, "", "", False, has_partials=True),
        NormSpec("bfloat16", 96, 8, "bfloat16", "float32", True, ncdhw_width=8),
        NormSpec("float32", 384, 0, "float32", "", True),
        NormSpec("float32", 64, 8, "float32", "float32", True, ncdhw_width=4),
    ],
    ids=lambda spec: f"{spec.channels}-{spec.groups}",
)
def test_moves_sixteen_bytes_at_a_time_without_spills(spec):
    assembly = compile_to_assembly(spec)
    assert "LDG.E.128" in assembly.sass and "STG.E.128" in assembly.sass
    assert assembly.spill_count == 0


@pytest.mark.parametrize(("ncdhw_width", "threads_per_group"), [(0, 32), (1, 256)])
def test_only_groups_of_several_warps_need_a_barrier(ncdhw_width, threads_per_group):
    assembly = compile_to_assembly(
        NormSpec("bfloat16", 96, 8, "bfloat16", "", True, ncdhw_width=ncdhw_width, threads_per_group=threads_per_group)
    )
    assert ("BAR" in assembly.sass) == (threads_per_group > 32) and assembly.spill_count == 0
