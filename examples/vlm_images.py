"""Prepare images for LLaVA-NeXT with transformers' processor and with AnyResProcessor, and compare the two.

    pip install transformers pillow
    python examples/vlm_images.py photo.jpg page.png [--model llava-hf/llava-v1.6-mistral-7b-hf]

With no --model, LLaVA-NeXT's settings are used and nothing is downloaded.
"""

import argparse
import time

import torch
import transformers
from PIL import Image

import avkernels


def time_processor(processor, images):
    """Return the outputs, and the milliseconds that a warm call took."""
    for _ in range(2):  # the first call decodes the files, and compiles or loads the kernels
        start = time.perf_counter()
        outputs = processor(images, return_tensors="pt")
        if outputs["pixel_values"].is_cuda:
            torch.cuda.synchronize()
    return outputs, 1e3 * (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", nargs="+", help="image files")
    parser.add_argument("--model", help="a LLaVA-NeXT, LLaVA-OneVision, InternVL or GOT-OCR2 checkpoint")
    arguments = parser.parse_args()
    try:
        images = [Image.open(path) for path in arguments.images]
    except OSError as error:
        parser.error(str(error))
    if arguments.model:
        stock = transformers.AutoProcessor.from_pretrained(arguments.model).image_processor
    else:
        stock = transformers.LlavaNextImageProcessor(size={"shortest_edge": 336}, crop_size=336)

    expected, stock_ms = time_processor(stock, images)
    actual, avkernels_ms = time_processor(avkernels.AnyResProcessor.from_processor(stock), images)

    for key, value in actual.items():
        print(f"{key}: {tuple(value.shape)} {value.dtype} on {value.device}")
    image_std = torch.tensor(stock.image_std)[:, None, None]
    difference = (actual["pixel_values"].cpu() - expected["pixel_values"]) * image_std
    print(f"transformers {stock_ms:.1f} ms, avkernels {avkernels_ms:.1f} ms")
    print(f"largest difference: {255 * difference.abs().max():.0f} grey levels")


if __name__ == "__main__":
    main()
