"""One training step of an accelerated model inside each of PyTorch's wrappers, on a GPU and the default backend."""

import copy
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from avkernels import accelerate
from avkernels.integrations.hosts.diffusers import image
from avkernels.integrations.speech import conv_module
from tests.asr import models as speech
from tests.assertions import compute_relative_error
from tests.vae.models import GPU_CASES, build_vae

_WAN = {"base_dim": 32, "dim_mult": [1, 1], "temperal_downsample": [True]}
_PARAKEET = {"num_mel_bins": speech.WIDTH, "subsampling_factor": 2, "num_hidden_layers": 1}
_PARAKEET |= dict.fromkeys(("layerdrop", "dropout", "attention_dropout", "activation_dropout"), 0.0)
_BERT = dict.fromkeys(("layerdrop", "conformer_conv_dropout"), 0.0) | {"num_hidden_layers": 1}
_VAE_KERNELS = ("conv_kernel", "weight_grad_kernel", "_norm_backward_kernel")
_SPEECH_KERNELS = ("_forward_kernel", "_backward_kernel", "_reduce_partials_kernel")
_SPEECH_SHAPE = (4, 150, speech.WIDTH)


def build_wan():
    """Its output stays far from the decoder's clamp, where a rounding error would switch a pixel's gradient off."""
    vae = build_vae("wan21", **_WAN)
    for weight in vae.decoder.conv_out.parameters():
        weight.detach().div_(8)
    return vae


# The builder, the input's shape, and the kernels that a step must launch
MODELS = {
    "wan21": (build_wan, (1, 3, 5, 24, 32), _VAE_KERNELS),
    "kl": (partial(build_vae, "kl", **GPU_CASES["kl"][0]), (2, 3, 26, 30), _VAE_KERNELS),
    "parakeet": (partial(speech.build_parakeet, "ParakeetEncoder", **_PARAKEET), _SPEECH_SHAPE, _SPEECH_KERNELS),
    "wav2vec2-bert": (
        partial(speech.build_wav2vec2, "wav2vec2_bert", "Wav2Vec2Bert", "Encoder", **_BERT),
        _SPEECH_SHAPE,
        _SPEECH_KERNELS,
    ),
}


def enable_checkpointing(model):
    """Use the host's own switch where it has one."""
    if getattr(model, "_supports_gradient_checkpointing", False):
        model.enable_gradient_checkpointing()
    elif hasattr(model, "gradient_checkpointing_enable"):
        model.gradient_checkpointing_enable()
    else:
        return partial(checkpoint, model, use_reentrant=False)
    return model


def shard_model(model):
    """Stock BatchNorm rejects bfloat16 weights beside float32 buffers."""
    mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, "cuda")
    parts = model.layers if hasattr(model, "layers") else (model.encoder, model.decoder)
    if hasattr(model, "clear_cache"):  # FSDP2 copies the list of frame caches that Wan passes to a coder, also in stock
        parts = ()
    has_batch_norm = any(isinstance(module, torch.nn.BatchNorm1d) for module in model.modules())
    policy = MixedPrecisionPolicy(None if has_batch_norm else torch.bfloat16, torch.float32)
    for module in (*parts, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
        module.set_force_sum_reduction_for_comms(dist.get_backend() == "gloo")
    return model


WRAPPERS = {
    "autocast": lambda model: model,
    "checkpoint": enable_checkpointing,
    "ddp": partial(DistributedDataParallel, find_unused_parameters=True),
    "fsdp2": shard_model,
    "compile": torch.compile,
}


def compute_weight_grads(call, model, x):
    """Return this rank's part of the gradients by name."""
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, x.dtype != torch.float64):
        y = call(x)[0]
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y))
    grads = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {name: getattr(grad, "to_local", grad.detach)().cpu() for name, grad in grads.items()}


def compute_exact_grads(model, inputs, is_sharded):
    """Return the float64 gradients, averaged over the ranks' `inputs`."""
    model = copy.deepcopy(model).double()
    steps = [compute_weight_grads(model, model, x.double()) for x in inputs]
    grads = {name: sum(step[name] for step in steps) / len(steps) for name in steps[0]}
    return {name: grad.chunk(len(steps))[dist.get_rank()] if is_sharded else grad for name, grad in grads.items()}


@mock.patch.object(image, "_MIN_TRAINING_PIXELS", 0)
@mock.patch.object(conv_module, "_MIN_TRAINING_ELEMENTS", 0)
def check_wrapped_step(model_name, wrapper_name):
    build_model, shape, kernel_names = MODELS[model_name]
    rank, rank_count = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    inputs = torch.randn((rank_count, *shape), generator=torch.Generator().manual_seed(0)).bfloat16().float().cuda()
    stock = build_model().train().cuda()
    exact = compute_exact_grads(stock, inputs, wrapper_name == "fsdp2")
    accelerate(model := copy.deepcopy(stock))
    wrap = WRAPPERS[wrapper_name]
    eager = compute_weight_grads(stock if wrapper_name == "compile" else wrap(stock), stock, inputs[rank])
    compute_weight_grads(call := wrap(model), model, inputs[rank] * 2)  # so that the next step reuses every cache
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        actual = compute_weight_grads(call, model, inputs[rank])
    launched = " ".join(event.key for event in profile.key_averages())
    assert [name for name in kernel_names if name not in launched] == []
    assert actual.keys() == exact.keys()
    *vectors, expected = (torch.cat([grads[name].flatten() for name in exact]) for grads in (actual, eager, exact))
    error, eager_error = (compute_relative_error(vector, expected) for vector in vectors)
    assert error <= 1.5 * eager_error < 0.2, f"errors {error:.3g} and {eager_error:.3g}"
    for name, grad in exact.items():  # a single gradient's error varies more
        assert (actual[name] - grad).norm() <= 3 * (eager[name] - grad).norm() + 2 * eager_error * grad.norm() + 1e-6, (
            name
        )
