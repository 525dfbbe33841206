"""A model's first compile-cache miss compiles all the kernels of that call in one batch."""

import functools
import threading

import pytest
import torch
from torch import nn

import avkernels
from avkernels.dispatch import compile_cache
from avkernels.dispatch.backend import TARGETS
from avkernels.dispatch.explain import active_recorder, record_calls
from avkernels.integrations import warmup
from avkernels.integrations.warmup import call_with_warmup
from avkernels.ops.operator import Operator

cache_kernel = pytest.importorskip("tests.cache_kernel")
MISSED_SPEC = cache_kernel.FillSpec(1)


@pytest.fixture
def batches(tmp_path, monkeypatch):
    """The sets of specs that are compiled together. Discovery plans for an H100, and no compiler runs."""
    batches = []

    def record_batch(specs, pool, local_task):
        batches.append(set(specs))
        for spec in specs:
            compile_cache.write_entry(compile_cache.get_entry_path(spec), b"code")

    monkeypatch.setenv("AVKERNELS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_cache, "_compile_batch", record_batch)
    monkeypatch.setattr(compile_cache.WorkerPool, "start_server", lambda pool: None)
    monkeypatch.setattr(warmup, "_get_current_gpu", lambda: TARGETS["H100"])
    return batches


class TwoConvs(nn.Module):
    """Its real call misses the compile cache, as a first call on a Hopper GPU does."""

    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(16, 16, 3, 3, 3, dtype=dtype) for _ in range(2))
        self.activation = nn.SiLU()
        self.outputs = []
        self.requires_grad_(False)

    def forward(self, x, frame_cache):
        if not x.is_meta:
            compile_cache.get_object_code(MISSED_SPEC)
        for weight, residual in zip(self.weights, (None, x), strict=True):
            x = self.activation(avkernels.causal_conv3d(x, weight, residual=residual))
            frame_cache.append(x)
        self.outputs.append(x)
        return x


def make_input(dtype=torch.bfloat16, device="cpu"):
    return torch.zeros(1, 16, 2, 8, 8, dtype=dtype, device=device)


def list_specs(call):
    with record_calls("H100") as explanations:
        call()
    return {spec for explanation in explanations for spec in explanation.kernels}


@pytest.fixture
def conv_specs():
    specs = list_specs(lambda: TwoConvs().to("meta")(make_input(device="meta"), []))
    assert len(specs) == 2
    return specs


def test_a_miss_below_autograd_also_compiles_the_backward_kernels(batches):
    def run_model(model, x):
        with torch.set_grad_enabled(x.is_meta and torch.is_grad_enabled()):  # as inside an op's forward
            return (model(x, []),)

    meta_model = TwoConvs().to("meta").requires_grad_()
    expected = list_specs(lambda: meta_model(make_input(device="meta"), []).sum().backward())
    call_with_warmup(run_model, TwoConvs().requires_grad_(), make_input())
    assert batches == [{MISSED_SPEC, *expected}]
    assert any(type(spec).__name__ == "WeightGradSpec" for spec in expected)


def test_first_miss_compiles_one_batch_and_a_warm_call_compiles_none(batches, conv_specs):
    for _ in range(2):
        call_with_warmup(TwoConvs.forward, TwoConvs(), make_input(), frame_cache=[])
    assert batches == [{MISSED_SPEC, *conv_specs}]
    assert compile_cache.kernel_discovery.get() is None


@pytest.mark.parametrize("is_empty", [True, False])
def test_first_call_starts_the_workers_only_on_an_empty_cache(batches, monkeypatch, tmp_path, is_empty):
    events = []
    if not is_empty:
        (tmp_path / "entry.o").touch()
    monkeypatch.setattr(compile_cache.WorkerPool, "start_server", lambda pool: events.append("start"))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(warmup, "_has_started", threading.Event())
    for _ in range(2):
        call_with_warmup(events.append, "call")
    assert events == ["start"] * is_empty + ["call"] * 2


def test_discovery_runs_no_hook_and_changes_no_state(batches, conv_specs):
    model, frame_cache, devices = TwoConvs(), [], []
    model.activation.register_forward_hook(lambda module, args, output: devices.append(output.device.type))
    model.activation.forward = lambda x: devices.append(x.device.type) or x
    call_with_warmup(TwoConvs.forward, model, make_input(), frame_cache)
    assert batches == [{MISSED_SPEC, *conv_specs}]
    assert devices == ["cpu"] * 4
    assert [tensor.device.type for tensor in (*model.outputs, *frame_cache, *model.parameters())] == ["cpu"] * 5


def test_global_hook_never_sees_the_copy(batches):
    devices = []
    with nn.modules.module.register_module_forward_hook(
        lambda module, args, output: devices.append(output.device.type)
    ):
        call_with_warmup(TwoConvs.forward, TwoConvs(), make_input(), [])
    assert devices == ["cpu"] * 2


def test_failed_discovery_leaves_serial_compiles(batches):
    def read_values(x):
        compile_cache.get_object_code(MISSED_SPEC)
        compile_cache.get_object_code(cache_kernel.FillSpec(2))
        return x.item()

    def fail_on_meta(x):
        return x.item() + read_values(x)

    assert call_with_warmup(fail_on_meta, torch.ones(())) == 2
    assert batches == [{MISSED_SPEC}, {cache_kernel.FillSpec(2)}]


def test_nested_calls_run_no_second_discovery(batches):
    devices = []

    def miss_cache(x, value):
        devices.append(x.device.type)
        if not x.is_meta:
            compile_cache.get_object_code(cache_kernel.FillSpec(value))

    call_with_warmup(lambda x: [call_with_warmup(miss_cache, x, value) for value in (1, 2)], torch.ones(()))
    assert devices == ["cpu", "meta", "meta", "cpu"] and len(batches) == 2


def test_discovery_follows_autocast(batches, conv_specs, monkeypatch):
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda device_type: torch.bfloat16)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device_type="cuda": device_type == "cuda")
    call_with_warmup(TwoConvs.forward, TwoConvs(torch.float32), make_input(torch.float32), [])
    assert batches == [{MISSED_SPEC, *conv_specs}]


def test_torch_compile_traces_through_the_wrapper():
    function = torch.compile(lambda x: call_with_warmup(torch.add, x, 1, alpha=2), fullgraph=True, backend="eager")
    assert function(torch.ones(2)).tolist() == [3, 3]


@pytest.mark.parametrize("tiling", [False, True])
@torch.no_grad()
def test_accelerated_vae_compiles_its_kernels_in_one_batch(tiling, batches, monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    with torch.device("meta"):
        vae = nn.Module.to(diffusers.AutoencoderKLWan(base_dim=32, num_res_blocks=1), torch.bfloat16).eval()
    avkernels.accelerate(vae)
    if tiling:
        vae.enable_tiling(32, 32, 24, 24)
    decode = functools.partial(vae.decode, torch.empty(1, 16, 3, 6, 4, dtype=torch.bfloat16, device="meta"))
    expected = list_specs(decode)

    def dispatch_with_miss(*args):
        if active_recorder.get() is None:
            compile_cache.get_object_code(MISSED_SPEC)
        return dispatch(*args)

    dispatch = Operator.dispatch_call
    monkeypatch.setattr(Operator, "dispatch_call", dispatch_with_miss)
    decode()
    assert batches == [{MISSED_SPEC, *expected}]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_triton_warmup_compiles_the_attention_kernel_for_other_shapes(dtype, monkeypatch):
    triton = pytest.importorskip("triton")
    warmup._warm_up_triton(dtype)
    compiles = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **keywords: compiles.append(keywords))
    tokens = torch.ones(2, 6240, 384, dtype=dtype, device="cuda")
    torch.testing.assert_close(warmup.frame_attention(tokens, tokens, tokens, 6240), tokens)
    assert not compiles
