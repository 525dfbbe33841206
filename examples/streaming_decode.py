"""Decode latents as they arrive, and write raw RGB frames to standard output.

python examples/streaming_decode.py | ffmpeg -f rawvideo -pix_fmt rgb24 -s 832x480 -r 16 -i - video.mp4

The VAE is Wan 2.1's, with random weights. Without a GPU the frames are 16x16.
"""

import sys

import torch
from diffusers import AutoencoderKLWan

import avkernels

device, latent_size = ("cuda", (60, 104)) if torch.cuda.is_available() else ("cpu", (2, 2))
vae = AutoencoderKLWan().to(device).eval()
avkernels.accelerate(vae, dtype=torch.bfloat16)
decode_chunk = avkernels.StreamingDecoder(vae, output_dtype=torch.uint8)
for _ in range(2):
    latents = torch.randn(1, 16, 3, *latent_size, device=device)  # in practice, the video model's next chunk
    frames = decode_chunk(latents)[0].movedim(0, -1)  # (T, H, W, 3)
    sys.stdout.buffer.write(frames.cpu().numpy().tobytes())
