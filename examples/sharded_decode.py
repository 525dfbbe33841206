"""Decode one clip across several GPUs, or CPU processes, and compare it with one rank's decode of the whole clip.

torchrun --standalone --nproc-per-node 2 examples/sharded_decode.py
"""

import os

import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan

import avkernels

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend, device, dtype, latent_size = "nccl", "cuda", torch.bfloat16, (9, 90, 160)
else:
    backend, device, dtype, latent_size = "gloo", "cpu", torch.float32, (2, 6, 2)
dist.init_process_group(backend)

torch.manual_seed(0)  # every rank needs the same weights and the same latents
vae = AutoencoderKLWan().to(device).eval()
latents = torch.randn(1, 16, *latent_size).to(device)

with torch.no_grad():
    avkernels.accelerate(vae, dtype=dtype, process_group=dist.group.WORLD)
    video = vae.decode(latents).sample
    if dist.get_rank() == 0:
        avkernels.accelerate(vae, dtype=dtype)
        expected = vae.decode(latents).sample
        print(
            f"relative difference on {dist.get_world_size()} ranks: {(video - expected).norm() / expected.norm():.1e}"
        )
dist.destroy_process_group()
