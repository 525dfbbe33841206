"""An accelerated VAE in the settings that users put it in."""

import copy
import pickle
import runpy
import sys
from pathlib import Path

import pytest
import torch

from avkernels import accelerate
from avkernels.integrations.hosts.tested_sources import DIGESTS_BY_RELEASE
from perf import vae as benchmark
from tests.assertions import assert_relative_error_within, compute_relative_error
from tests.vae.models import build_vae, decode, diffusers, encode, make_latents, make_video

pytestmark = pytest.mark.filterwarnings("ignore:avkernels. little is gained")
three_kinds = pytest.mark.parametrize("family", ["wan22", "hunyuan", "cogvideox"])
TOLERANCE = 2e-5


@three_kinds
def test_fp32_is_kept_and_the_way_to_opt_in_is_named(family):
    with pytest.warns(UserWarning, match=r"dtype=torch\.bfloat16"):
        report = accelerate(build_vae(family))
    assert "little is gained" in str(report)
    assert "little is gained" not in str(accelerate(build_vae(family, torch.bfloat16)))


@three_kinds
@pytest.mark.parametrize("action", [decode, encode])
def test_dtype_computes_in_bfloat16_behind_an_fp32_interface(family, action):
    # One clip encodes to about 100 values, on which the ratio of two errors varies by a factor of 2.
    vae, x = build_vae(family), make_latents() if action is decode else make_video(family, batch=4)
    exact = action(vae, x)
    stock_error = compute_relative_error(action(build_vae(family, torch.bfloat16), x.bfloat16()), exact)
    assert "little is gained" not in str(accelerate(vae, dtype=torch.bfloat16))
    y = action(vae, x)
    assert y.dtype == vae.dtype == torch.float32
    assert 1e-4 < compute_relative_error(y, exact) <= 1.1 * stock_error


@three_kinds
def test_autocast(family, op_calls):
    vae = build_vae(family)
    with torch.autocast("cpu", torch.bfloat16):
        expected = decode(vae, make_latents())
        accelerate(vae)
        actual = decode(vae, make_latents())
    assert op_calls and actual.dtype == expected.dtype
    assert compute_relative_error(actual, expected) < 5e-2


@three_kinds
def test_gradients_are_the_originals(family):
    def compute_gradients(vae):
        z = make_latents(2).requires_grad_()
        vae.decode(z).sample.square().sum().backward()
        return z.grad, next(vae.decoder.parameters()).grad

    fast = build_vae(family)
    accelerate(fast)
    for actual, expected in zip(compute_gradients(fast), compute_gradients(build_vae(family)), strict=True):
        assert_relative_error_within(actual, expected, TOLERANCE)


@three_kinds
def test_changed_weights_copies_and_pickles(family, op_calls):
    stock, fast = build_vae(family), build_vae(family)
    accelerate(fast)
    decode(fast, make_latents())
    for vae in (stock, fast):
        for weight in vae.decoder.parameters():
            weight.data.mul_(0.75)
    for vae in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        op_calls.clear()
        with torch.inference_mode():
            assert_relative_error_within(decode(vae, make_latents()), decode(stock, make_latents()), TOLERANCE)
        assert op_calls


def _add_hook(vae):
    vae.decoder.mid_block.resnets[0].conv1.register_forward_hook(lambda module, inputs, output: output * 2)


def _swap_activation(vae):
    vae.decoder.mid_block.resnets[0].nonlinearity = torch.nn.Identity()


def _wrap_around(vae):
    vae.decoder.up_blocks[0].upsamplers[0].resample[1].padding_mode = "circular"


def _pad_with_zeros(vae):
    vae.decoder.conv_in.pad_mode = "constant"


@pytest.mark.parametrize(
    ("family", "change", "reason"),
    [
        ("wan21", _add_hook, "mid_block.resnets.0.conv1 has a hook"),
        ("wan21", _swap_activation, "nonlinearity is a torch"),
        ("wan21", _wrap_around, "padding_mode is not"),
        ("hunyuan", _pad_with_zeros, "conv_in.pad_mode is not"),
    ],
)
def test_only_the_changed_block_runs_its_original_code(family, change, reason, op_calls):
    stock, fast = build_vae(family), build_vae(family)
    accelerate(fast)
    change(stock), change(fast)
    assert_relative_error_within(decode(fast, make_latents()), decode(stock, make_latents()), TOLERANCE)
    assert op_calls
    assert reason in str(accelerate(fast))


@three_kinds
@pytest.mark.parametrize("offload_first", [False, True])
@pytest.mark.parametrize("kind", ["model", "sequential", "group"])
def test_cpu_offload(family, kind, offload_first, op_calls):
    hooks = pytest.importorskip("accelerate")
    vae = build_vae(family)
    expected = decode(vae, make_latents())
    offload = {
        "model": lambda: hooks.cpu_offload_with_hook(vae, "cpu"),
        "sequential": lambda: hooks.cpu_offload(vae, "cpu"),
        "group": lambda: vae.enable_group_offload(torch.device("cpu"), offload_type="leaf_level"),
    }[kind]
    for action in (offload, lambda: accelerate(vae))[:: 1 if offload_first else -1]:
        action()
    assert_relative_error_within(decode(vae, make_latents()), expected, TOLERANCE)
    assert op_calls or (kind == "sequential" and f"accelerate {hooks.__version__}" not in DIGESTS_BY_RELEASE)


def test_a_whole_pipeline(op_calls):
    pipe = diffusers.WanPipeline(tokenizer=None, text_encoder=None, vae=build_vae("wan21"), scheduler=None)
    assert {entry.path for entry in accelerate(pipe).replaced} == {"vae", "vae.encoder", "vae.decoder"}
    decode(pipe.vae, make_latents(1))
    assert op_calls


@pytest.mark.parametrize("family", ["wan22", "hunyuan"])
def test_torch_compile_on_top(family):
    vae, graphs = build_vae(family), []
    expected = decode(vae, make_latents(2))
    accelerate(vae)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    vae.decoder = torch.compile(vae.decoder, fullgraph=True, backend=backend)
    assert_relative_error_within(decode(vae, make_latents(2)), expected, TOLERANCE)
    assert graphs and all("avkernels" in code for code in graphs)


@pytest.mark.parametrize("family", ["wan21", "hunyuan"])
def test_wrong_input_is_refused(family):
    vae = build_vae(family)
    accelerate(vae)
    with pytest.raises(RuntimeError):
        decode(vae, make_latents().bfloat16())
    with pytest.raises(ValueError, match="weight must have shape"):
        encode(vae, make_video(family)[:, :2])


def test_the_benchmark_runs():
    stock, fast = benchmark.main(["--job", "tiny", "--peers", "stock", "--repeats", "1"])
    assert fast["error"] <= 1.1 * stock["error"]


def test_the_benchmark_runs_in_float32():
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        stock, fast = benchmark.main(["--job", "tiny", "--dtype", "float32", "--baselines", "stock", "--repeats", "1"])
    assert max(stock["error"], fast["error"]) <= TOLERANCE


@pytest.mark.parametrize("subdirectory", ["", "vae"], ids=["vae", "pipeline"])
def test_the_example_decodes_a_saved_vae(subdirectory, tmp_path, monkeypatch, capsys):
    build_vae("wan21").save_pretrained(tmp_path / subdirectory)
    monkeypatch.setattr(sys, "argv", ["video_vae.py", str(tmp_path), "--size", "5", "16", "16"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "video_vae.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-2]) > 35
