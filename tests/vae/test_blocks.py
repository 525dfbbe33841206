"""The depthwise and temporal convolutions, linear attention and the pooled shortcut, against their definitions."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from avkernels.ops.vae_blocks import add_pooled, depthwise_conv, linear_attention, time_conv
from tests.assertions import assert_relative_error_within, call_and_replay
from tests.cross_compile import SHARED_MEMORY_BYTES, compile_launches

TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 5e-6}
TF32_TOLERANCE = 4e-4  # which truncated operands exceed


@pytest.fixture(params=["half", "float32"])
def make_tensors(request, backend, device, half):
    generator, dtype = torch.Generator().manual_seed(0), half if request.param == "half" else torch.float32
    return lambda *shapes: [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def check_op(op, arguments, expected, tolerance=None):
    actual = call_and_replay(op, *arguments)
    assert actual.is_contiguous()
    assert_relative_error_within(actual, expected, tolerance or TOLERANCES[actual.dtype])


@pytest.mark.parametrize(
    ("shape", "size", "is_gated"),
    [
        ((2, 5, 2, 24), 3, True),
        ((1, 1, 1, 520), 3, True),
        ((1, 2, 33, 24), 3, False),
        ((1, 3, 3, 8), 5, False),
        ((1, 1, 1, 6), 7, True),
    ],
    ids=str,
)
def test_depthwise_conv(make_tensors, shape, size, is_gated):
    _, height, width, channels = shape
    x, weight, bias, input_bias = make_tensors(shape, (channels, 1, size, size), (channels,), (channels,))
    padded = F.pad(F.silu(x.double() + input_bias) if is_gated else x.double(), (0, 0, *[size // 2] * 4))
    taps = itertools.product(range(size), repeat=2)
    expected = sum(padded[:, i : i + height, j : j + width] * weight[:, 0, i, j] for i, j in taps)
    if is_gated:
        value, gate = (expected + bias).chunk(2, 3)
        check_op(depthwise_conv, (x, weight, bias, input_bias, True), value * F.silu(gate))
    else:
        check_op(depthwise_conv, (x, weight), expected)


@pytest.mark.parametrize(("tokens", "head_size", "has_projection"), [(300, 32, True), (70, 32, False), (1, 12, True)])
def test_linear_attention(make_tensors, tokens, head_size, has_projection):
    x, projection = make_tensors((2, tokens, 6 * head_size), (6 * head_size, head_size))
    groups = x.double().split(head_size, 2)
    if has_projection:
        groups = [group @ weight.T for group, weight in zip(groups, projection.double().split(head_size), strict=True)]
    heads = []
    for query, key, value in itertools.batched(groups, 3):
        scores = query.relu() @ key.relu().mT
        heads.append(scores / (scores.sum(2, keepdim=True) + 0.5) @ value)
    check_op(linear_attention, (x, projection if has_projection else None, head_size, 0.5), torch.cat(heads, 2))


@pytest.mark.usefixtures("allow_tf32")
@pytest.mark.parametrize(
    ("shape", "out_channels", "depth", "padding", "stride"),
    [((2, 3, 131, 72), 136, 3, 2, 1), ((1, 5, 7, 16), 3, 2, 0, 2), ((2, 1, 1, 5), 16, 3, 2, 2)],
    ids=str,
)
def test_time_conv(make_tensors, shape, out_channels, depth, padding, stride):
    x, weight, bias = make_tensors(shape, (out_channels, shape[3], depth), (out_channels,))
    starts = range(-padding, shape[1] - depth + 1, stride)
    products = [[x[:, max(t + tap, 0)].double() @ weight[..., tap].double().T for tap in range(depth)] for t in starts]
    expected = torch.stack(list(map(sum, products)), 1)
    (residual,) = make_tensors(expected.shape)
    tolerance = TF32_TOLERANCE if x.dtype == torch.float32 else None
    check_op(time_conv, (x, weight, bias, residual, padding, stride), expected + bias + residual, tolerance)
    x[0, -1, 0, 0] = torch.nan
    is_nan = time_conv(x, weight, None, None, depth - 1).isnan()
    assert is_nan[0, -1, 0].all() and is_nan.sum() == out_channels


def test_time_conv_follows_the_tf32_flag(device):
    x, weight = torch.randn(1, 2, 9, 32, device=device), torch.randn(32, 32, 1, device=device)
    check_op(time_conv, (x, weight, None, None, 0), x.double() @ weight[..., 0].double().T)


@pytest.mark.parametrize(("channels", "group_size"), [(136, 4), (24, 2), (5, 1), (6, 8), (3, 3)])
def test_add_pooled(make_tensors, channels, group_size):
    x, shortcut = make_tensors((2, 3, 5, 4 * channels // group_size), (2, 6, 10, channels))
    packed = x.new_empty(2, 3, 5, 4 * channels).double()
    for row, column in itertools.product(range(2), repeat=2):
        packed[..., 2 * row + column :: 4] = shortcut[:, row::2, column::2]
    expected = x + sum(packed[..., index::group_size] for index in range(group_size)) / group_size
    check_op(add_pooled, (x, shortcut), expected)


@pytest.mark.gpu
def test_tensors_of_over_2_to_the_31_elements_have_right_ends(device):
    x = torch.randn(1, 256, 256, 768, device=device, dtype=torch.bfloat16).repeat(43, 1, 1, 1)
    filters, weight = x[0, 0, :9].T.reshape(768, 1, 3, 3), x[0, 0, :48].unflatten(0, (16, 3)).mT
    assert x.numel() > 2**31
    for run in (
        lambda x: depthwise_conv(x, filters, is_gated=True),
        lambda x: linear_attention(x.flatten(1, 2), None, 32, 1e-15),
        lambda x: time_conv(x, weight, None, None, 2),
        lambda x: add_pooled(x[:, ::2, ::2], x),
    ):
        assert_relative_error_within(run(x)[-1:], run(x[:1]), 1e-3)


@pytest.mark.parametrize(
    ("op", "shapes", "settings", "message"),
    [
        (depthwise_conv, [(1, 2, 2, 4), (4, 1, 2, 2)], (), "filters of an odd size"),
        (depthwise_conv, [(1, 2, 2, 3), (3, 1, 3, 3)], (None, None, True), "requires an even C"),
        (linear_attention, [(1, 2, 8)], (None, 4, 0.0), "multiple of 3 . head_size"),
        (time_conv, [(1, 1, 2, 4), (4, 4, 3)], (None, None, 1), "at least 2 frames"),
        (add_pooled, [(1, 1, 1, 3), (1, 2, 2, 4)], (), "3 channels of x must divide"),
        (add_pooled, [(1, 1, 1, 4), (1, 3, 2, 4)], (), "shortcut must have shape"),
    ],
)
def test_wrong_arguments(op, shapes, settings, message):
    with pytest.raises(ValueError, match=message):
        op(*map(torch.ones, shapes), *settings)


def launch_kernels(architecture):
    from avkernels.kernels.triton import add_pooled, depthwise_conv, linear_attention, time_conv

    for dtype in (torch.bfloat16, torch.float32) if architecture == 90 else (torch.bfloat16,):
        x = torch.empty(1, 4, 4, 768, dtype=dtype)
        depthwise_conv.depthwise_conv(x[..., :384], x, x.new_empty(768, 1, 3, 3), x, x, True)
        depthwise_conv.depthwise_conv(x, x, x.new_empty(768, 1, 5, 5), None, None, False)
        linear_attention.linear_attention(x[0, ..., :256], x[0], x, 32, 1e-15)
        time_conv.time_conv(x, x, x.new_empty(768, 768, 3), x, x, 2, 1)
        add_pooled.add_pooled(x, x, x)


@pytest.mark.parametrize("architecture", SHARED_MEMORY_BYTES)
def test_the_kernels_compile(architecture):
    kernels = compile_launches(launch_kernels, architecture)
    assert kernels and max(kernel.shared for kernel in kernels) <= SHARED_MEMORY_BYTES[architecture]
