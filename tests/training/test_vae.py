"""Gradients through accelerated VAEs."""

import copy
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from avkernels import accelerate
from avkernels.dispatch.explain import record_calls
from perf.vae import cast_model
from tests.assertions import assert_relative_error_within, assert_same_bits, compute_relative_error
from tests.integrations.conftest import force_fused_path_on_cpu  # noqa: F401 (a fixture for every test)
from tests.vae.models import (
    CONFIGS,
    GPU_CASES,
    IMAGE_CONFIGS,
    build_vae,
    decode,
    diffusers,
    encode,
    make_input,
    make_latents,
)

pytestmark = pytest.mark.filterwarnings("ignore:avkernels. little is gained")
_TOLERANCE = 2e-4


def run_decode(vae, z):
    return vae.decode(z).sample


def run_encode(vae, x):
    output = vae.encode(x)[0]
    return getattr(output, "parameters", output)


def build_pair(family, *args, **changes):
    """Return the stock and the accelerated model, in training mode."""
    stock = build_vae(family, *args, **changes).train()
    accelerate(fast := copy.deepcopy(stock))
    return stock, fast


def compute_loss(y):
    return (y.float() * torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y.device)).sum()


def compute_grads(vae, run, x):
    """Return the gradient of the input, and those of the weights as one vector."""
    x, weights = x.detach().requires_grad_(), [weight for weight in vae.parameters() if weight.requires_grad]
    dx, *grads = torch.autograd.grad(compute_loss(run(vae, x)), [x, *weights], allow_unused=True)
    return [dx, *([torch.cat([grad.flatten() for grad in grads if grad is not None])] if weights else [])]


def assert_grads_match(actual, expected):
    for grad, expected_grad in zip(actual, expected, strict=True):
        assert_relative_error_within(grad, expected_grad, _TOLERANCE, axes=range(1, grad.dim()))


def count_saved_bytes(call):
    """Return the size of the storages that the graph of `call()` saves outside checkpoints or as their inputs."""
    storages = {}

    def record_storage(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        call()
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize(("action", "run"), [(decode, run_decode), (encode, run_encode)], ids=["decode", "encode"])
@pytest.mark.parametrize("family", [*CONFIGS, *IMAGE_CONFIGS])
def test_every_family_records_gradients_in_fused_code(family, action, run, fused_methods):
    (stock, fast), x = build_pair(family), make_input(family, action, 2, 3)
    actual = compute_grads(fast, run, x)
    assert fused_methods
    assert_grads_match(actual, compute_grads(stock, run, x))


@pytest.mark.parametrize("family", ["wan21", "wan22"])
@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "trainable"])
def test_gradients_cross_recomputed_chunks(family, is_frozen):
    pair = [vae.requires_grad_(not is_frozen) for vae in build_pair(family)]
    for run, x in ((run_decode, make_latents(10, 1, 2, batch=2)), (run_encode, torch.randn(1, 3, 37, 16, 16))):
        expected, actual = (compute_grads(vae, run, x) for vae in pair)
        assert_grads_match(actual, expected)


def test_a_short_clip_is_one_chunk_also_if_only_weights_need_gradients():
    (stock, fast), x = build_pair("wan21"), torch.randn(1, 3, 9, 8, 8)
    call_counts, grads = [], []
    for vae, clip in ((fast, x.clone().requires_grad_()), (fast, x), (stock, x)):
        with record_calls() as calls:
            loss = compute_loss(run_encode(vae, clip))
        call_counts.append(len(calls))
        grads.append(torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, [*vae.encoder.parameters()])]))
    assert call_counts[0] == call_counts[1] > 0
    assert_grads_match(grads[1:2], grads[2:])


class PeakMemory(TorchDispatchMode):
    """Tracks the storages that ops return, also on the meta device."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak_bytes = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in [leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]:
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
        self.peak_bytes = max(self.peak_bytes, sum(self.sizes.values()))
        return result


@pytest.mark.parametrize(("latent_frames", "max_gibibytes"), [(2, 6), (13, 24)])
def test_the_peak_memory_of_a_frozen_decode(latent_frames, max_gibibytes, default_backend):
    """At 480x832, where stock takes 4.7 GiB a frame."""
    with torch.device("meta"):
        vae = cast_model(diffusers.AutoencoderKLWan().requires_grad_(False), torch.bfloat16)
        z = torch.empty(1, 16, latent_frames, 60, 104, dtype=torch.bfloat16, requires_grad=True)
    accelerate(vae)
    with PeakMemory() as memory:
        run_decode(vae, z).sum().backward()
    assert memory.peak_bytes < max_gibibytes * 2**30


@pytest.mark.parametrize(("batch", "records_grad", "is_fused"), [(1, True, False), (4, True, True), (1, False, True)])
def test_small_image_steps_keep_the_original_code(batch, records_grad, is_fused, default_backend):
    vae = build_pair("kl", torch.bfloat16, "meta")[1]
    for run, shape in ((run_encode, (batch, 3, 256, 256)), (run_decode, (batch, 4, 128, 128))):
        with record_calls("H100") as calls, torch.set_grad_enabled(records_grad):
            run(vae, torch.empty(shape, dtype=torch.bfloat16, device="meta"))
        assert bool(calls) == is_fused


def test_a_recomputation_uses_the_weights_of_the_forward_pass():
    def compute_grad(vae):
        z, weights = make_latents(7, 1, 1).requires_grad_(), {k: 1.1 * v.detach() for k, v in vae.named_parameters()}
        vae.forward = lambda z: run_decode(vae, z)
        return torch.autograd.grad(compute_loss(torch.func.functional_call(vae, weights, (z,))), z)

    stock, fast = build_pair("wan21")
    assert_grads_match(compute_grad(fast), compute_grad(stock))


@pytest.mark.parametrize("family", ["hunyuan", "cogvideox", "ltx", "kl"])
def test_gradient_checkpointing_saves_less_and_changes_no_gradient(family):
    (_, vae), z = build_pair(family), make_input(family, decode, 3, 4).requires_grad_()
    expected, saved_bytes = compute_grads(vae, run_decode, z), count_saved_bytes(lambda: run_decode(vae, z))
    vae.enable_gradient_checkpointing()
    assert_grads_match(compute_grads(vae, run_decode, z), expected)
    assert count_saved_bytes(lambda: run_decode(vae, z)) < 0.7 * saved_bytes


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_decode_inside_a_checkpoint(use_reentrant):
    def compute_grad(vae):
        z = make_latents(7, 1, 1).requires_grad_()
        compute_loss(torch.utils.checkpoint.checkpoint(run_decode, vae, z, use_reentrant=use_reentrant)).backward()
        return [z.grad]

    assert_grads_match(*map(compute_grad, reversed(build_pair("wan21"))))


def test_second_derivatives():
    def compute_penalty_grad(vae):
        z = make_latents(6, 1, 2).requires_grad_()
        (grad,) = torch.autograd.grad(compute_loss(run_decode(vae, z)), z, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), z)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_grads_match(*map(compute_penalty_grad, reversed(build_pair("wan21"))))


def test_tiles():
    pair = build_pair("wan21")
    for vae in pair:
        vae.enable_tiling(16, 16, 8, 8)
    expected, actual = (compute_grads(vae, run_decode, make_latents(2, 2, 3)) for vae in pair)
    assert_grads_match(actual, expected)


def test_a_float16_request_does_not_flush_small_gradients():
    stock, fast = build_pair("wan21")
    accelerate(fast, dtype=torch.float16)
    expected, actual = (compute_grads(vae, lambda *a: 1e-9 * run_decode(*a), make_latents(2)) for vae in (stock, fast))
    assert_grads_match(actual, expected)


def test_a_compiled_decoder(fused_methods):
    stock, fast = build_pair("wan21", dim_mult=[1, 1], temperal_downsample=[True])
    torch.compiler.reset()
    compiled = torch.compile(run_decode, fullgraph=True, backend="aot_eager")
    z = make_latents(6, 1, 2)
    assert_grads_match(compute_grads(fast, compiled, z), compute_grads(stock, run_decode, z))
    assert fused_methods


_WAN_GPU_CONFIG = {"base_dim": 32, "dim_mult": [1, 1, 1, 1]}


@pytest.mark.hopper
def test_the_error_in_tf32_is_close_to_that_of_stock(device, allow_tf32, fused_methods):
    z = make_latents(3, 3, 4).to(device)
    expected = compute_grads(build_vae("wan21", torch.float64, device, **_WAN_GPU_CONFIG), run_decode, z.double())
    pair = build_pair("wan21", torch.float32, device, **_WAN_GPU_CONFIG)
    for eager, actual, exact in zip(*(compute_grads(vae, run_decode, z) for vae in pair), expected, strict=True):
        assert compute_relative_error(actual, exact) <= 1.5 * compute_relative_error(eager, exact)
    assert fused_methods


@pytest.mark.parametrize("uses_autocast", [False, True], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize("family", ["wan21", pytest.param("kl", marks=pytest.mark.gpu)])
def test_the_error_in_bfloat16_is_close_to_that_of_stock(family, uses_autocast, device):
    changes = _WAN_GPU_CONFIG if family == "wan21" else GPU_CASES[family][0]
    z = make_latents(6 if device.type == "cuda" else 2, 3, 4).to(device)
    z = z if family == "wan21" else z.flatten(2, 3)
    expected = compute_grads(build_vae(family, torch.float64, device, **changes).train(), run_decode, z.double())
    dtype = torch.float32 if uses_autocast else torch.bfloat16
    stock, fast = build_pair(family, dtype, device, **changes)
    run = torch.autocast(device.type, torch.bfloat16, uses_autocast)(run_decode)
    eager, actual, repeated = (compute_grads(vae, run, z.to(dtype)) for vae in (stock, fast, fast))
    for index, grad in enumerate(actual):
        assert grad.dtype == dtype
        assert compute_relative_error(grad, expected[index]) <= 1.5 * compute_relative_error(
            eager[index], expected[index]
        )
        assert_same_bits(grad, repeated[index])
