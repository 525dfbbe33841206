"""Fine-tune a Wan VAE on moving gratings, with stock code and accelerated, and print both loss curves.

The weights start random and stay in float32, under bfloat16 autocast. Without a GPU the model and the clips are tiny.
"""

import copy

import torch
from diffusers import AutoencoderKLWan

import avkernels


def make_clips(size: int, device: str) -> torch.Tensor:
    """Return (2, 3, 5, size, size) gratings, the same on every call."""
    generator = torch.Generator().manual_seed(0)
    speed, rows, columns, phase = torch.randn(4, 2, 3, 1, 1, 1, generator=generator)
    t, y, x = torch.meshgrid(torch.arange(5), torch.arange(size), torch.arange(size), indexing="ij")
    return torch.sin(0.2 * speed * t + 0.05 * (rows * y + columns * x) + 3 * phase).to(device)


def train_vae(vae: AutoencoderKLWan, step_count: int, size: int, device: str) -> list[float]:
    optimizer, clips, losses = torch.optim.AdamW(vae.parameters(), lr=1e-4), make_clips(size, device), []
    for _ in range(step_count):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            reconstruction = vae(clips).sample
        loss = (reconstruction.float() - clips).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(step_count: int = 30) -> tuple[list[float], list[float]]:
    device, width, size = ("cuda", 32, 128) if torch.cuda.is_available() else ("cpu", 8, 16)
    torch.manual_seed(0)
    stock = AutoencoderKLWan(base_dim=width, dim_mult=[1, 1, 1, 1], num_res_blocks=1).to(device)
    accelerated = copy.deepcopy(stock)
    avkernels.accelerate(accelerated)
    curves = train_vae(stock, step_count, size, device), train_vae(accelerated, step_count, size, device)
    print("step  stock   accelerated")
    for step, (stock_loss, loss) in enumerate(zip(*curves, strict=True)):
        print(f"{step:4}  {stock_loss:.4f}  {loss:.4f}")
    return curves


if __name__ == "__main__":
    main()
