"""float32 linear layers on Hopper's tensor cores. Against float64, they must be as accurate as PyTorch's float32."""

import pytest
import torch
import torch.nn.functional as F

from avkernels.dispatch.linear import select_tile_channels
from avkernels.kernels.hopper.float32_linear.config import TF32_TILE_CHANNELS, TILE_CHANNELS
from avkernels.ops.linear import apply_linear
from avkernels.ops.operator import override_config
from tests.assertions import (
    VIEWS,
    assert_relative_error_within,
    assert_same_bits,
    call_with_poisoned_memory,
    compute_relative_error,
    measure_peak_bytes,
    require_gpu_memory,
)
from tests.linear.test_linear import compute_expected, make_call

pytestmark = [pytest.mark.hopper, pytest.mark.parametrize("backend", ["hopper"], indirect=True)]
TOLERANCE, TF32_TOLERANCE = 5e-7, 6e-4


@pytest.fixture
def make_float32_call(backend, device):
    return lambda *sizes, **options: make_call(*sizes, torch.float32, device, **options)


def check_linear(call, tolerance=TOLERANCE):
    actual = call_with_poisoned_memory(apply_linear, **call)
    assert_relative_error_within(actual, compute_expected(**call), tolerance)
    return actual


def compute_componentwise_error(y, x, weight):
    """The largest error in units of what float32 may lose in that output's own products."""
    x, weight = x.double(), weight.double()
    return ((y - x @ weight.T).abs() / (x.abs() @ weight.abs().T * 2**-24 + 2**-149)).max().item()


@pytest.mark.parametrize("tile_channels", TILE_CHANNELS)
@pytest.mark.parametrize(
    "shape", [(1, 8, 8), (37, 144, 576), (0, 64, 64), (9001, 328, 1160), (130, 6152, 136)], ids=str
)
@pytest.mark.parametrize("weight_count", [1, 3])
def test_sizes_and_weight_counts(shape, weight_count, tile_channels, make_float32_call):
    call = make_float32_call(*shape, weight_count=weight_count, has_residual=True)
    call["biases"][weight_count // 2] = None
    with override_config(select_tile_channels, lambda *_: tile_channels):
        assert_same_bits(check_linear(call), apply_linear(**call))


@pytest.mark.parametrize("activation", [None, "silu", "gelu", "relu"])
@pytest.mark.parametrize("in_channels", [256, 1024, 4096])
@pytest.mark.parametrize("mean", [0, 1])
def test_error_is_at_most_pytorchs(mean, in_channels, activation, make_float32_call):
    """With a mean, all products are positive, so that truncated sums would show as a bias."""
    call = make_float32_call(2048, in_channels, 1024) | ({"activation": activation} if activation else {})
    call["x"], call["weights"] = call["x"] + 3 * mean, [call["weights"][0] + 3 * mean * in_channels**-0.5]
    stock, expected = F.linear(call["x"], *call["weights"], *call["biases"]), compute_expected(**call)
    stock = getattr(F, activation)(stock) if activation else stock
    assert compute_relative_error(apply_linear(**call), expected) <= compute_relative_error(stock, expected)


@pytest.mark.parametrize("axis", ["rows", "channels", "elements"])
def test_every_exponent(axis, make_float32_call):
    """Rows from subnormal to huge, input channels whose scales cancel, and outputs that select one tiny input."""
    call = make_float32_call(270, 264, 264) | {"biases": [None]}
    x, (weight,) = call["x"], call["weights"]
    exponents = torch.arange(270, device=x.device).double()
    if axis == "rows":
        x, weight = x * 2 ** (exponents[:, None] - 149), weight * 2 ** (exponents[:264, None] - 140)
    elif axis == "channels":
        x, weight = x * 2 ** (exponents[:264] // 2 - 66), weight * 2 ** (66 - exponents[:264] // 2)
    else:
        x, weight = x * 2 ** (exponents[:264] - 145), torch.eye(264, device=x.device)
    x, weight = x.float(), weight.float()
    actual, stock = apply_linear(**call | {"x": x, "weights": [weight]}), F.linear(x, weight)
    is_finite = x.double().abs() @ weight.double().abs().T < torch.finfo(torch.float32).max
    exact = x.double() @ weight.double().T
    errors = [compute_componentwise_error(y.where(is_finite, exact), x, weight) for y in (actual, stock)]
    assert errors[0] <= max(errors[1], 3)  # a single product is exact in PyTorch, and within an ulp and a half here
    assert not actual[exact.float().isinf()].isfinite().any()


@pytest.mark.parametrize("activation", [None, "relu"])
def test_infinities_and_nan_are_where_pytorch_has_them(activation, make_float32_call):
    call = make_float32_call(140, 72, 136, weight_count=2) | ({"activation": activation} if activation else {})
    x, weight = call["x"][0], call["weights"][1]
    x[1, 3], x[2, 70], x[3, 5], x[4], x[139, :2] = torch.inf, -torch.inf, torch.nan, 0, torch.inf
    weight[0, 3], weight[7, 9], weight[8], weight[135, 71] = 0, torch.inf, 0, torch.nan
    torch.testing.assert_close(apply_linear(**call), compute_expected(**call).float(), equal_nan=True)


@pytest.mark.parametrize("tile_channels", TF32_TILE_CHANNELS)
def test_follows_the_matmul_tf32_flag(tile_channels, make_float32_call, monkeypatch):
    call = make_float32_call(2100, 328, 1160, has_residual=True)
    call["x"][0, 5, 0], call["weights"][0][:, 0] = 1e30, 0
    with override_config(select_tile_channels, lambda _, is_tf32: tile_channels if is_tf32 else TILE_CHANNELS[0]):
        exact = check_linear(call)
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
        assert compute_relative_error(check_linear(call, TF32_TOLERANCE), exact) > 10 * TOLERANCE


@pytest.mark.parametrize("view", VIEWS)
def test_views(view, make_float32_call):
    call, make_view = make_float32_call(16, 64, 72, has_residual=True), VIEWS[view]
    views = {name: make_view(call[name]) for name in ("x", "residual")}
    check_linear(call | views | {name: [make_view(call[name][0])] for name in ("weights", "biases")})


@pytest.mark.parametrize("count", [0, 1, 129, 1000])
def test_rows_past_row_count_reach_no_other_row(count, make_float32_call):
    call = make_float32_call(270, 64, 72, has_residual=True)
    expected, row_count = apply_linear(**call), torch.tensor(count, dtype=torch.int32, device=call["x"].device)
    call["x"][:, count:] = torch.inf
    actual = call_with_poisoned_memory(apply_linear, **call, row_count=row_count)
    assert_same_bits(actual[:, :count], expected[:, :count])


@pytest.mark.parametrize("has_residual", [False, True])
def test_a_layer_that_narrows_many_rows_has_a_smaller_workspace_than_its_input(has_residual, make_float32_call):
    call = make_float32_call(40001, 520, 72, weight_count=2, has_residual=has_residual)
    y = check_linear(call)
    assert measure_peak_bytes(lambda: apply_linear(**call)) < y.nbytes + call["x"].nbytes / 3


def test_past_two_billion_bytes(make_float32_call):
    require_gpu_memory(16)
    call = make_float32_call(300, 1024, 1024)
    x = call["x"].new_zeros(1, 1_100_000, 1024)
    x[:, -300:] = call["x"]
    assert_relative_error_within(apply_linear(**call | {"x": x})[:, -300:], compute_expected(**call), TOLERANCE)
