"""The Hopper kernels compile with no GPU, and keep their accumulators in registers."""

import pytest

from avkernels.kernels.hopper.conformer.config import ConformerSpec
from tests.assembly import compile_to_assembly


@pytest.mark.parametrize(
    "spec",
    [
        ConformerSpec("bfloat16", 1024, 1024, 31, 32, "silu", False, streaming=False, strided=False, tile_frames=192),
        ConformerSpec("float16", 640, 640, 63, 64, "gelu", False, streaming=False, strided=True, tile_frames=192),
        ConformerSpec("bfloat16", 100, 175, 1, 0, "swoosh_r", True, streaming=False, strided=False, tile_frames=64),
        ConformerSpec("bfloat16", 1536, 512, 31, 32, "silu", True, streaming=True, strided=False, tile_frames=192),
        ConformerSpec("bfloat16", 256, 512, 8, 16, "silu", True, streaming=False, strided=True, tile_frames=128),
    ],
    ids=lambda spec: f"{spec.width}-{spec.taps}",
)
def test_uses_wgmma_and_tma_without_spills(spec):
    assembly = compile_to_assembly(spec)
    assert assembly.uses_wgmma and assembly.uses_tma and not assembly.spill_count
