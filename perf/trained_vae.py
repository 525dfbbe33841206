"""The error of a trained AutoencoderKL on a photo, before and after `accelerate`.

    python -m perf.trained_vae
    python -m perf.trained_vae --model path/to/vae --photo path/to/photo.jpg

Errors are relative to the float32 model with TF32 off. The weights are rounded to bfloat16 first, so that every dtype
runs the same model.
"""

import argparse
from typing import Any

import torch
from PIL import Image
from tabulate import tabulate
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from perf import vae
from perf.ops.base import compute_relative_error
from perf.timing import DEVICE
from perf.variants import apply_variant, compute_reference


def load_photo(path: str | None, side: int) -> Tensor:
    """By default matplotlib's portrait of Grace Hopper."""
    from matplotlib import cbook

    with Image.open(path or cbook.get_sample_data("grace_hopper.jpg")) as image:
        pixels = pil_to_tensor(image.convert("RGB").resize((side, side)))
    return (pixels[None] / 127.5 - 1).bfloat16().float().to(DEVICE)


def measure_errors(model: Any, action: str, x: Tensor, dtype_names: list[str]) -> list[dict[str, Any]]:
    job, rows = vae.Job("SD", action, *x.shape[2:]), []
    reference = compute_reference(lambda: vae.run_model(vae.cast_model(model, torch.float32), job, x)).to(DEVICE)
    for dtype_name in dtype_names:
        errors, dtype = {}, getattr(torch, dtype_name)
        for name in ("stock", "avkernels"):
            with apply_variant(name, vae.cast_model(model, dtype)):
                errors[name] = compute_relative_error(vae.run_model(model, job, x.to(dtype)), reference)
        rows.append({"action": action, "dtype": dtype_name, **errors, "ratio": errors["avkernels"] / errors["stock"]})
    return rows


@torch.no_grad()
def main(arguments: list[str] | None = None) -> list[dict[str, Any]]:
    from diffusers import AutoencoderKL

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="stabilityai/sd-vae-ft-mse")
    parser.add_argument("--photo")
    parser.add_argument("--side", type=int, default=1024, help="the photo is resized to this height and width")
    parser.add_argument("--dtype", nargs="+", choices=vae.DTYPE_NAMES, default=["float32", "bfloat16", "float16"])
    options = parser.parse_args(arguments)
    model = vae.cast_model(AutoencoderKL.from_pretrained(options.model), torch.bfloat16).to(DEVICE)
    photo = load_photo(options.photo, options.side)
    latents = vae.cast_model(model, torch.float32).encode(photo).latent_dist.mode().bfloat16().float()
    rows = measure_errors(model, "encode", photo, options.dtype) + measure_errors(
        model, "decode", latents, options.dtype
    )
    print(tabulate(rows, "keys", "github", floatfmt=("", "", ".2e", ".2e", ".2f")))
    return rows


if __name__ == "__main__":
    main()
