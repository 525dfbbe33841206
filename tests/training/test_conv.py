"""The conv's gradients."""

import itertools
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

from avkernels import causal_conv3d, use_backend
from avkernels.dispatch import conv_gradients
from avkernels.dispatch.backend import TARGETS
from avkernels.kernels.hopper.weight_grad.config import WeightGradSpec
from avkernels.kernels.memory_format import get_output_format
from avkernels.kernels.reference import borders
from avkernels.ops.strided_conv3d import strided_conv3d
from perf.alternatives import disable_hopper
from perf.ops.conv import run_stock
from tests.assembly import compile_to_assembly
from tests.assertions import VIEWS, assert_relative_error_within, assert_same_bits, compute_relative_error
from tests.conv3d.calls import OPTION_SETS, SMALL, TOLERANCES, each_algorithm, each_layout, make_call
from tests.conv3d.oracle import compute_expected
from tests.op_calls import OP_CALLS
from tests.training.gradients import check_grads, compute_grads, split_call


def check_conv_grads(call, algorithm="auto"):
    tensors, options = split_call(call)
    function, oracle = partial(causal_conv3d, algorithm=algorithm, **options), partial(compute_expected, **options)
    return check_grads(function, oracle, tensors, TOLERANCES[call["x"].dtype][0])


def check_weight_grad(call, dy=None):
    """Run no forward kernel, so that many channel counts cost no compile."""
    (tensors, options), weight = split_call(call), call["weight"].double().requires_grad_()
    y = compute_expected(**tensors | {"weight": weight}, **options)
    if dy is None:
        dy = torch.empty(y.shape, dtype=call["x"].dtype, device=y.device, memory_format=get_output_format(call["x"]))
        dy.normal_()
    pads = options.get("time_pad", "zeros"), options.get("space_pad", "zeros")
    settings = weight.shape[2], *pads, options.get("causal", True), options.get("upsample"), False, True
    grad, bias_grad = torch.ops.avkernels.conv3d_weight_grad(dy, call["x"], call.get("cache"), *settings)
    assert_relative_error_within(grad, torch.autograd.grad(y, weight, dy.double())[0], TOLERANCES[dy.dtype][1])
    assert_relative_error_within(bias_grad, dy.double().sum((0, 2, 3, 4)), TOLERANCES[dy.dtype][1])


@pytest.mark.parametrize("name", OPTION_SETS)
def test_every_option_set(name, device):
    check_conv_grads(make_call((2, 32, 32, 3, 9, 24), torch.bfloat16, device, **OPTION_SETS[name]))


@each_layout
@pytest.mark.parametrize("channels", [(32, 1), (1, 32), (32, 3)], ids=str)
def test_few_channels(channels, channels_last, device):
    options = {"channels_last": channels_last, "space_pad": "replicate", "cached": 1}
    check_conv_grads(make_call((2, *channels, 3, 6, 16), torch.bfloat16, device, **options))


@each_layout
@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("pad", [None, "zeros", "replicate", "reflect"])
def test_the_border_kernels_pad_like_pytorch_and_fold_like_its_gradient(pad, scale, channels_last, device):
    kernels = pytest.importorskip("avkernels.kernels.triton.borders")
    memory_format = torch.channels_last_3d if channels_last else torch.contiguous_format
    settings = pad, scale, memory_format
    for frame_size in ((2, 3), (1 + (pad == "reflect"), 70)):
        x = torch.randn(2, 3, 2, *frame_size, device=device).contiguous(memory_format=memory_format).requires_grad_()
        y = borders.pad_frames(x, *settings)
        assert_same_bits(kernels.pad_frames(x.detach(), *settings), y.detach())
        if pad != "zeros":
            dy = torch.randn_like(y)
            torch.testing.assert_close(kernels.fold_frames(dy, *settings), torch.autograd.grad(y, x, dy)[0])


@each_layout
@pytest.mark.parametrize("name", ["hunyuan-upsampler", "upsampled-stream"])
def test_the_backward_pass_of_other_gpus(name, channels_last, device, monkeypatch):
    monkeypatch.setattr("avkernels.dispatch.weight_grad._MIN_REPACK_ELEMENTS", 0)
    options = OPTION_SETS[name] | {"channels_last": channels_last}
    with use_backend("triton"):
        check_conv_grads(make_call((1 + (device.type == "cuda"), 8, 4, 2, 2, 2), torch.float16, device, **options))


@each_layout
@pytest.mark.parametrize("frames", [1, 2])
def test_frames_of_one_pixel(frames, channels_last, device):
    options = {"time_pad": "replicate", "space_pad": "replicate", "causal": False, "channels_last": channels_last}
    check_conv_grads(make_call((8, 32, 32, frames, 1, 1), torch.bfloat16, device, **options))


@pytest.mark.parametrize(
    ("target", "shape", "dtype", "expected"),
    [
        ("H100", SMALL, torch.bfloat16, False),
        ("A100", SMALL, torch.bfloat16, True),
        ("A100", (1, 96, 96, 9, 120, 208), torch.bfloat16, False),
        ("A100", (1, 96, 96, 9, 120, 208), torch.float32, True),
        ("T4", (1, 96, 96, 9, 120, 208), torch.float16, True),
    ],
)
def test_the_calls_that_other_gpus_leave_to_autograd(target, shape, dtype, expected, monkeypatch):
    pytest.importorskip("cutlass.cute")
    monkeypatch.setattr(conv_gradients, "get_gpu_info", lambda device: TARGETS[target])
    x, weight = torch.empty(shape[:2] + shape[3:], dtype=dtype, device="meta"), torch.empty(shape[2], shape[1], 3, 3, 3)
    assert conv_gradients.prefers_autograd(x, weight) == expected


@pytest.mark.parametrize("name", ["causal_conv3d", "norm_causal_conv3d", "causal_conv3d_norm", "strided_conv3d"])
def test_autograd_on_other_gpus_gives_the_results_of_the_backward_ops(name, device, monkeypatch):
    def run_step():
        leaves = [tensor.requires_grad_() for tensor in OP_CALLS[name].make_inputs(torch.bfloat16, device)]
        y = tree_leaves(OP_CALLS[name].function(*leaves))[0]
        return y, *torch.autograd.grad(
            y, leaves, torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
        )

    expected = run_step()
    monkeypatch.setattr(conv_gradients, "get_gpu_info", lambda device: TARGETS["A100"])
    with disable_hopper():
        actual = run_step()
    assert actual[0].grad_fn.name() != expected[0].grad_fn.name() and actual[0].stride() == expected[0].stride()
    for tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_relative_error_within(tensor, expected_tensor, 2e-2, axes=())


@pytest.mark.parametrize("upstream_view", [*VIEWS, "expanded"])
def test_an_output_gradient_in_another_layout(upstream_view, device):
    call = make_call(SMALL, torch.bfloat16, device, **OPTION_SETS["wan-block"])
    y = causal_conv3d(**{name: tensor.requires_grad_() for name, tensor in call.items()})
    dy = VIEWS.get(upstream_view, lambda dy: dy[:1, :1, :1].expand_as(dy))(torch.randn(y.shape).to(y))
    dense = torch.empty_like(y).copy_(dy)
    actual, expected = (torch.autograd.grad(y, [*call.values()], each, retain_graph=True) for each in (dy, dense))
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain", "wan-block"])
def test_float32_with_tf32(name, device, allow_tf32):
    tensors, options = split_call(make_call(SMALL, torch.float32, device, **OPTION_SETS[name]))
    check_grads(partial(causal_conv3d, **options), partial(compute_expected, **options), tensors, 1e-3)


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("space_pad", ["zeros", "replicate", "reflect"])
def test_padding_and_cache_combinations_in_float64(frames, space_pad):
    combinations = itertools.product(("zeros", "replicate"), (True, False), (0, 1, 2), (None, "space", "space_time"))
    for time_pad, causal, cached, upsample in combinations:
        if not (cached and upsample == "space_time"):
            options = {"time_pad": time_pad, "space_pad": space_pad, "causal": causal, "upsample": upsample}
            shape = 1, 2, 3, frames, 2 if space_pad == "reflect" else 1, 3
            check_conv_grads(make_call(shape, torch.float64, "cpu", cached=cached, channels_last=causal, **options))


@pytest.mark.parametrize(
    "options",
    [{"depth": 1, "leading_padding": 0}, {"time_stride": 2, "time_pad": "replicate", "space_pad": "replicate"}],
)
def test_a_strided_conv(options, device):
    tensors, options = split_call(
        make_call((1, 32, 32, 5, 9, 12), torch.bfloat16, device, channels_last=True, **options)
    )
    pads = {name: value for name, value in options.items() if name.endswith("_pad")}
    frames, pixels = (
        slice(None, None, options.get("time_stride")),
        slice(1 - options.get("leading_padding", 1), None, 2),
    )

    def compute_strided(**tensors):
        return compute_expected(**tensors, **pads)[:, :, frames, pixels, pixels]

    check_grads(partial(strided_conv3d, **options), compute_strided, tensors, TOLERANCES[torch.bfloat16][0])


@each_algorithm
@pytest.mark.parametrize("frames", [1, 4, 5])
def test_every_algorithm(algorithm, frames, half, device):
    check_conv_grads(make_call((1, 32, 32, frames, 5, 7), half, device, **OPTION_SETS["wan-block"]), algorithm)


@pytest.mark.hopper
@pytest.mark.parametrize("name", OPTION_SETS)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 64, 64, 5, 40, 48),
        (2, 96, 96, 2, 19, 37),
        (1, 100, 3, 1, 9, 17),
        (2, 96, 96, 3, 11, 24),
        (3, 3, 72, 4, 7, 5),
        (1, 200, 320, 3, 16, 8),
    ],
    ids=str,
)
def test_weight_gradient_tiles(shape, name, device):
    check_weight_grad(make_call(shape, torch.bfloat16, device, **OPTION_SETS[name]))


@pytest.mark.hopper
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["wan-block", "ltx", "upsampled-stream"])
def test_weight_gradient_of_views(view, name, device):
    call = make_call((2, 32, 32, 3, 9, 24), torch.float16, device, **OPTION_SETS[name])
    dy = torch.randn(compute_expected(**call).shape, device=device, dtype=torch.float16)
    check_weight_grad(call | {key: VIEWS[view](call[key]) for key in call.keys() & {"x", "cache"}}, VIEWS[view](dy))


@pytest.mark.gpu
@each_layout
def test_the_error_is_close_to_that_of_eager_and_the_bits_repeat(channels_last, device):
    call = make_call((1, 32, 32, 9, 96, 96), torch.bfloat16, device, channels_last=channels_last)
    grads, repeated, eager = (compute_grads(function, call) for function in (causal_conv3d, causal_conv3d, run_stock))
    for name, expected in compute_grads(compute_expected, call, torch.float64).items():
        assert_same_bits(grads[name], repeated[name])
        assert compute_relative_error(grads[name], expected) <= 1.5 * compute_relative_error(eager[name], expected)


def test_frames_that_no_loss_reads_get_zero_gradients(device):
    call = make_call((1, 32, 32, 9, 5, 7), torch.bfloat16, device, channels_last=True)
    x = call["x"].requires_grad_()
    causal_conv3d(**call, algorithm="winograd")[:, :, 5].sum().backward()
    assert x.grad.abs().sum((0, 1, 3, 4)).nonzero().flatten().tolist() == [3, 4, 5]


@pytest.mark.parametrize(("name", "op_count"), [("x", 1), ("weight", 1), ("bias", 0), ("cache", 1), ("residual", 0)])
def test_only_needed_gradients_are_computed(name, op_count):
    call = make_call(SMALL, torch.bfloat16, "cpu", **OPTION_SETS["wan-block"])
    y = causal_conv3d(**call | {name: call[name].requires_grad_()})
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y.sum().backward()
    assert (
        sum(event.name in ("aten::convolution", "aten::convolution_backward") for event in profile.events()) == op_count
    )


def test_an_empty_clip_has_zero_gradients(device):
    grads = compute_grads(causal_conv3d, make_call((1, 8, 8, 0, 4, 4), torch.bfloat16, device, cached=1))
    assert not any(grad.any() for grad in grads.values())


@pytest.mark.parametrize("name", ["hunyuan-upsampler", "wan-second-chunk"])
def test_the_backward_traces(name, device):
    tensors, options = split_call(make_call(SMALL, torch.bfloat16, device, **OPTION_SETS[name]))
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" and name == "wan-second-chunk" else "aot_eager"
    compiled = torch.compile(causal_conv3d, fullgraph=True, dynamic=True, backend=backend)
    expected = compute_grads(partial(causal_conv3d, **options), tensors)
    for key, grad in compute_grads(partial(compiled, **options), tensors).items():
        assert_same_bits(grad, expected[key])


@each_layout
def test_opcheck_of_the_backward_ops(channels_last, device):
    call = make_call(SMALL, torch.bfloat16, device, channels_last=channels_last, cached=1, residual=True)
    dy, operators = call["residual"], torch.ops.avkernels
    torch.library.opcheck(operators.conv3d_input_grad, (dy, call["weight"], 0, "direct", channels_last, "zeros", 1))
    doubled = dy.repeat(1, 1, 1, 2, 2)
    torch.library.opcheck(
        operators.conv3d_input_grad, (doubled, call["weight"], 0, "direct", channels_last, "reflect", 2)
    )
    settings = 3, "zeros", "zeros", True, None, channels_last, channels_last
    torch.library.opcheck(operators.conv3d_weight_grad, (dy, call["x"], call["cache"], *settings))


@pytest.mark.parametrize(
    "spec", [WeightGradSpec("bfloat16", 64, 64), WeightGradSpec("float16", 32, 32, True)], ids=repr
)
def test_the_weight_gradient_kernel_uses_wgmma_and_tma_without_spills(spec):
    assembly = compile_to_assembly(spec)
    assert assembly.uses_wgmma
    assert assembly.uses_tma
    assert assembly.spill_count == 0
