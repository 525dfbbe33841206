"""Linear layers on every backend, against float64."""

import pytest
import torch
import torch.nn.functional as F

from avkernels.dispatch.linear import select_split, select_tile_rows
from avkernels.kernels.hopper.linear.config import SPLIT_COUNTS, SPLIT_TILE_ROWS, TILE_ROWS
from avkernels.ops.linear import apply_linear
from avkernels.ops.operator import override_config
from tests.assertions import (
    VIEWS,
    assert_relative_error_within,
    assert_same_bits,
    call_with_poisoned_memory,
    require_gpu_memory,
)

TOLERANCES = {torch.bfloat16: 3e-3, torch.float16: 5e-4, torch.float32: 2.5e-7}


def make_call(rows, in_channels, out_channels, dtype, device, weight_count=1, has_residual=False):
    generator = torch.Generator().manual_seed(rows)

    def make_tensor(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    call = {
        "x": make_tensor(1, rows, in_channels),
        "weights": [make_tensor(out_channels, in_channels, scale=in_channels**-0.5) for _ in range(weight_count)],
        "biases": [make_tensor(out_channels) for _ in range(weight_count)],
    }
    return (
        call | {"residual": make_tensor(1, rows, weight_count * out_channels), "scale": 0.5} if has_residual else call
    )


def compute_expected(x, weights, biases, activation=None, residual=None, scale=1.0):
    products = [
        x.double() @ w.double().T + (0 if b is None else b.double()) for w, b in zip(weights, biases, strict=True)
    ]
    y = torch.cat(products, -1)
    return getattr(F, activation)(y) if activation else y * scale + (0 if residual is None else residual.double())


def check_linear(**call):
    actual = call_with_poisoned_memory(apply_linear, **call)
    assert actual.is_contiguous() and actual.dtype == call["x"].dtype
    assert_relative_error_within(actual, compute_expected(**call), 2 * TOLERANCES[actual.dtype])
    assert_relative_error_within(actual, compute_expected(**call), TOLERANCES[actual.dtype], axes=())
    return actual


@pytest.mark.parametrize("shape", [(1, 8, 8), (37, 144, 576), (130, 176, 136), (0, 64, 64)], ids=str)
@pytest.mark.parametrize("weight_count", [1, 2, 3])
def test_sizes_and_weight_counts(shape, weight_count, half, device):
    check_linear(**make_call(*shape, half, device, weight_count, has_residual=weight_count < 3))


@pytest.mark.parametrize("activation", ["silu", "gelu", "relu"])
def test_activations_keep_nan_in_its_row(activation, half, device):
    call = make_call(16, 64, 72, half, device) | {"activation": activation}
    clean = check_linear(**call)
    call["x"][0, 3, 5] = torch.nan
    actual = apply_linear(**call)
    assert actual[0, 3].isnan().all()
    assert_same_bits(actual[:, 4:], clean[:, 4:])


def test_absent_biases_in_float16(backend, device):
    call = make_call(16, 64, 72, torch.float16, device, 3)
    check_linear(**call | {"biases": [None, call["biases"][1], None]})


@pytest.mark.parametrize("view", VIEWS)
def test_views(view, half, device):
    call, make_view = make_call(16, 64, 72, half, device, has_residual=True), VIEWS[view]
    views = {name: make_view(call[name]) for name in ("x", "residual")}
    check_linear(**call | views | {name: [make_view(call[name][0])] for name in ("weights", "biases")})


@pytest.mark.parametrize("count", [0, 1, 33, 70, 1000])
def test_rows_past_row_count_reach_no_other_row(count, half, device):
    call = make_call(70, 64, 72, half, device, has_residual=True)
    expected = apply_linear(**call)
    call["x"][:, count:] = torch.nan
    actual = apply_linear(**call, row_count=torch.tensor(count, dtype=torch.int32, device=device))
    assert_same_bits(actual[:, :count], expected[:, :count])


@pytest.mark.hopper
@pytest.mark.parametrize("tile_rows", TILE_ROWS)
def test_every_tile_over_several_waves(tile_rows, device):
    with override_config(select_tile_rows, lambda *_: tile_rows), override_config(select_split, lambda _: None):
        check_linear(**make_call(9001, 328, 1160, torch.bfloat16, device, has_residual=True))
        check_linear(**make_call(3000, 64, 384, torch.bfloat16, device, 3))


@pytest.mark.hopper
@pytest.mark.parametrize("split_count", SPLIT_COUNTS)
@pytest.mark.parametrize("tile_rows", SPLIT_TILE_ROWS)
def test_every_split_with_partial_tiles(tile_rows, split_count, device):
    with override_config(select_split, lambda _: (tile_rows, split_count)):
        check_linear(**make_call(171, 4168, 200, torch.bfloat16, device, 2, has_residual=True))
        check_linear(**make_call(100, 72, 1024, torch.bfloat16, device, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [pytest.param("hopper", marks=pytest.mark.hopper), "triton"], indirect=True)
def test_past_two_billion_elements(half, device):
    require_gpu_memory(10)
    call = make_call(300, 1024, 1024, half, device)
    x = call["x"].new_zeros(1, 2_100_000, 1024)
    x[:, -300:] = call["x"]
    actual = apply_linear(**call | {"x": x})[:, -300:]
    assert_relative_error_within(actual, compute_expected(**call), 2 * TOLERANCES[half])


def round_rows(tensor):
    """To e4m3's 4 significant bits and smallest step, with each row's maximum at 448."""
    factor = (448 / tensor.double().abs().amax(-1, keepdim=True).clamp_min(1e-30)).float()  # its last bit decides ties
    scaled = (tensor.float() * factor).double()
    step = 2 ** (scaled.abs().log2().floor().clamp_min(-6) - 3)
    return (scaled / step).round() * step / factor


@pytest.mark.parametrize("backend", [pytest.param("hopper", marks=pytest.mark.hopper), "torch"], indirect=True)
@pytest.mark.parametrize(("shape", "weight_count"), [((37, 144, 136), 3), ((3000, 1296, 1160), 1)], ids=str)
def test_float8_scales_each_row_and_channel(shape, weight_count, backend, device):
    call = make_call(*shape, torch.bfloat16, device, weight_count, has_residual=weight_count == 1)
    call |= {"activation": "silu"} if weight_count > 1 else {}
    call["x"][0, ::2] *= 1e-3
    call["x"][0, 5], call["weights"][0][::3] = 0, call["weights"][0][::3] * 8
    actual = call_with_poisoned_memory(apply_linear, **call, uses_float8=True)
    expected = compute_expected(**call | {"x": round_rows(call["x"]), "weights": [*map(round_rows, call["weights"])]})
    assert_relative_error_within(actual, expected, 2 * TOLERANCES[torch.bfloat16])
    call["x"][0, 1:] *= 1000
    assert_same_bits(apply_linear(**call, uses_float8=True)[:, :1], actual[:, :1])


@pytest.mark.parametrize("backend", [pytest.param("hopper", marks=pytest.mark.hopper), "torch"], indirect=True)
@pytest.mark.parametrize("width", [144, 1024])
def test_float8_does_not_round_the_bias_of_its_norm(width, backend, device):
    call = make_call(300, width, 136, torch.bfloat16, device, 3) | {"activation": "silu"}
    gain, shift = (torch.linspace(*ends, width, device=device).bfloat16() for ends in ((0.01, 0.02), (-3, 3)))
    actual = call_with_poisoned_memory(apply_linear, **call, uses_float8=True, norm=(gain, shift, 0.5))
    normalized = F.layer_norm(call["x"].double(), (width,), gain.double(), shift.double(), 0.5)
    assert_relative_error_within(actual, compute_expected(**call | {"x": normalized}), 3e-3, axes=())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: {"weights": call["weights"] * 4}, "1 to 3 items"),
        (lambda call: {"weights": [call["weights"][0].T]}, r"weights\[0\] must have shape"),
        (lambda call: {"biases": [call["biases"][0].double()]}, r"biases\[0\] must have dtype"),
        (lambda call: {"residual": call["x"]}, "residual must have shape"),
        (lambda call: {"activation": "tanh"}, "activation must be one of"),
        (lambda call: {"activation": "silu", "scale": 2.0}, "require activation 'none'"),
        (lambda call: {"norm": (call["x"][0, 0], call["x"][0, 0], 1e-5)}, "uses_float8, with a norm, must be"),
        (lambda call: {"row_count": torch.tensor(3)}, "row_count must have dtype"),
    ],
)
def test_wrong_arguments(change, message):
    call = make_call(4, 8, 16, torch.float32, "cpu")
    with pytest.raises(ValueError, match=message):
        apply_linear(**call | change(call))
