"""Every tile config compiles for sm_90a, with no GPU, into the instructions it is meant to use."""

import pytest

from avkernels import explain
from avkernels.kernels.hopper.conv.config import StoreMode
from tests.assembly import compile_to_assembly
from tests.conv3d.variants import VARIANTS, make_variant_call, override_tile_config

pytest.importorskip("cutlass.cute")


def get_variant_spec(tile, options):
    op, call = make_variant_call(tile, options, "cpu")
    with override_tile_config(tile):
        return explain(op, **call, target="H100").kernels[0]


@pytest.mark.parametrize(("tile", "options"), VARIANTS)
def test_uses_wgmma_and_tma_and_does_not_spill(tile, options):
    assembly = compile_to_assembly(get_variant_spec(tile, options))
    assert assembly.uses_wgmma and assembly.uses_tma
    assert assembly.spill_count == 0
    # Where ptxas cannot overlap wgmmas, it waits after each.
    assert assembly.sass.count("WARPGROUP.DEPBAR") < assembly.sass.count("HGMMA")


def test_the_variants_cover_every_option():
    specs = [get_variant_spec(*variant.values) for variant in VARIANTS]
    assert {spec.store_mode for spec in specs} == set(StoreMode)
    assert {spec.dtype for spec in specs} == {"bfloat16", "float16"}
    for option in ("residual", "copies_border", "upsample", "rms", "group_sums"):
        assert {"direct", "winograd"} <= {spec.tile.method for spec in specs if getattr(spec, option)}, option
