"""The forward and backward pass of whole VAEs in bfloat16, with random weights: stock diffusers and avkernels.

    python perf/vae_training.py                         # the latents' gradient through a frozen Wan 2.1 decoder
    python perf/vae_training.py --job wan21-long --baselines none --no-error
    python perf/vae_training.py --job wan21 wan21-encode flux --trainable --profile

Memory is the peak above what the weights and the input take. The error is that of the input's gradient, or with
--trainable of the weights', relative to the float32 model with TF32 off. It is measured at a quarter of the size.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from perf import vae as forward
from perf.ops.base import compute_relative_error
from perf.timing import DEVICE, ON_GPU, measure_time_and_memory
from perf.vae import Job
from perf.variants import apply_variant

JOBS = {
    "wan21": Job("Wan 2.1", "decode", 480, 832, 5),
    "wan21-long": Job("Wan 2.1", "decode", 480, 832, 81),
    "wan21-encode": Job("Wan 2.1", "encode", 480, 832, 5),
    "wan22": Job("Wan 2.2", "decode", 512, 768, 5),
    "hunyuan": Job("HunyuanVideo", "decode", 256, 256, 9),
    "cogvideox": Job("CogVideoX", "decode", 256, 384, 9),
    "ltx2": Job("LTX-2", "decode", 512, 768, 25),
    "flux": Job("FLUX", "decode", 1024, 1024),
    "tiny": Job("tiny Wan", "decode", 16, 24, 5),
}


def compute_grads(vae: Any, job: Job, x: Tensor) -> list[Tensor]:
    """Return the gradients of the trainable weights that the job uses or, if there are none, of `x`."""
    weights = [weight for weight in vae.parameters() if weight.requires_grad]
    x = x.detach().requires_grad_(not weights)
    loss = forward.run_model(vae, job, x).float().square().mean()
    return [grad for grad in torch.autograd.grad(loss, weights or x, allow_unused=True) if grad is not None]


def run_job(job: Job, options: argparse.Namespace) -> list[dict[str, Any]]:
    vae = forward.build_model(forward.MODELS[job.model], DEVICE).train().requires_grad_(options.trainable)
    small_job = job._replace(height=max(job.height // 128 * 32, 16), width=max(job.width // 128 * 32, 16))
    x, sample = forward.make_input(job, DEVICE), forward.make_input(small_job, DEVICE)

    def compute_sample_grad(dtype: torch.dtype) -> Tensor:
        return torch.cat([grad.flatten() for grad in compute_grads(vae, job, sample.to(dtype))])

    with torch.backends.cudnn.flags(True, allow_tf32=False):
        reference = compute_sample_grad(torch.float32) if options.error else None
    forward.cast_model(vae, torch.bfloat16)
    rows = []
    for name in ["stock", "avkernels"] if "stock" in options.baselines else ["avkernels"]:
        with apply_variant(name, vae):
            error = None if reference is None else compute_relative_error(compute_sample_grad(x.dtype), reference)
            compute_grads(vae, job, x)
            initial = torch.cuda.memory_allocated() / 2**30 if ON_GPU else 0
            seconds, peak = measure_time_and_memory(lambda: compute_grads(vae, job, x), 3)
            if options.profile and name == "avkernels":
                forward.print_profile(lambda: compute_grads(vae, job, x))
        rows.append({"job": str(job), "code": name, "seconds": seconds, "GiB": peak and peak - initial, "error": error})
    return rows


def main(arguments: list[str] | None = None) -> list[dict[str, Any]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--job", nargs="+", choices=JOBS, default=["wan21" if ON_GPU else "tiny"])
    parser.add_argument("--baselines", nargs="+", choices=["stock", "none"], default=["stock"])
    parser.add_argument("--trainable", action="store_true", help="compute the weights' gradients, not the input's")
    parser.add_argument("--error", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--profile", action="store_true", help="list avkernels' GPU kernels by time")
    options = parser.parse_args(arguments)
    rows = [row for name in options.job for row in run_job(JOBS[name], options)]
    print(torch.cuda.get_device_name() if ON_GPU else "CPU")
    print(tabulate(rows, "keys", "github", floatfmt=("", "", ".4f", ".2f", ".2e")))
    return rows


if __name__ == "__main__":
    main()
