"""Every tile config gives the right result on the GPU, whether or not dispatch would pick it for this shape."""

import pytest

from avkernels import use_backend
from tests.assertions import assert_relative_error_within, call_with_poisoned_memory
from tests.conv3d.calls import TOLERANCES, assert_close
from tests.conv3d.oracle import compute_expected, compute_expected_strided
from tests.conv3d.variants import VARIANTS, make_variant_call, override_tile_config
from tests.norm.oracle import compute_expected_norm


@pytest.mark.hopper
@pytest.mark.parametrize(("tile", "options"), VARIANTS)
def test_matches(tile, options):
    op, call = make_variant_call(tile, options, "cuda")
    with override_tile_config(tile), use_backend("hopper"):
        y = call_with_poisoned_memory(op, **call)
    norm, keeps_raw = call.pop("norm", None), call.pop("keep_raw", False)
    exact = (compute_expected_strided if tile.stride == 2 else compute_expected)(**call)
    if norm:
        activated, y = y
        assert_relative_error_within(
            activated, compute_expected_norm(exact, norm), TOLERANCES[activated.dtype][0], axes=(0, 2, 3, 4)
        )
    if keeps_raw or not norm:
        assert_close(y, exact)
