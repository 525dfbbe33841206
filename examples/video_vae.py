"""Decode one clip with a diffusers video VAE, before and after `accelerate`, and print time, memory and PSNR.

python examples/video_vae.py                                      # Wan 2.1 with random weights
python examples/video_vae.py Wan-AI/Wan2.1-T2V-1.3B-Diffusers     # a pipeline or a VAE, by id or by directory
"""

import argparse
import time

import torch
from diffusers import AutoencoderKLWan, AutoModel

import avkernels


def load_vae(source: str | None) -> torch.nn.Module:
    if source is None:
        return AutoencoderKLWan().bfloat16()
    try:
        return AutoModel.from_pretrained(source, subfolder="vae", torch_dtype=torch.bfloat16)
    except OSError:  # not a pipeline, so the VAE itself
        return AutoModel.from_pretrained(source, torch_dtype=torch.bfloat16)


def make_test_clip(frames: int, height: int, width: int) -> torch.Tensor:
    """A smooth clip in [-1, 1], which gives a trained VAE realistic latents."""
    color, t, y, x = torch.meshgrid(*(torch.arange(n) for n in (3, frames, height, width)), indexing="ij")
    return (torch.sin(x / 23 + t / 5 + color) * torch.cos(y / 17 - color * t / 9))[None]


def measure_decode(label: str, vae: torch.nn.Module, latents: torch.Tensor) -> torch.Tensor:
    if latents.is_cuda:
        vae.decode(latents)  # compiles the kernels, the first time ever
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    video = vae.decode(latents).sample
    if latents.is_cuda:
        torch.cuda.synchronize()
    memory = f"peak memory {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB" if latents.is_cuda else "on the CPU"
    print(f"{label}: {time.perf_counter() - start:.3f} s, {memory}")
    return video.cpu().float()


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a model id or directory; random Wan 2.1 weights if left out")
    size = (33, 480, 832) if device == "cuda" else (5, 32, 32)
    parser.add_argument("--size", nargs=3, type=int, default=size, metavar=("FRAMES", "HEIGHT", "WIDTH"))
    options = parser.parse_args()

    vae = load_vae(options.model).to(device).eval()
    latents = vae.encode(make_test_clip(*options.size).to(device, torch.bfloat16)).latent_dist.mode()
    before = measure_decode("stock", vae, latents)
    print(avkernels.accelerate(vae))
    after = measure_decode("accelerated", vae, latents)
    psnr = 10 * torch.log10(2**2 / (after - before).square().mean())
    print(f"PSNR between the two videos: {psnr:.1f} dB")


if __name__ == "__main__":
    main()
