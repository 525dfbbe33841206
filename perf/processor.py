"""Image processors against transformers': wall time from the call until its result is on the GPU.

python -m perf.processor [qwen2_vl gemma3 ...] [--backend triton] [--sglang]

Image sides are sampled from 600 to 2000, and videos have the VIDEO_SHAPES. The speed-up is that of `accelerate`.
The plan cache is cleared before each call, as if every size were new.
The error is the largest difference, in grey levels, from transformers on the CPU.
With --sglang, SGLang's Triton resize is timed instead of transformers, with new sizes and with its tables cached.
"""

import argparse
import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tabulate import tabulate

import avkernels
from avkernels.dispatch.backend import BACKENDS
from avkernels.ops.processor.planning import plan_batch
from perf.timing import DEVICE, ON_GPU, measure_time_and_memory

BATCH_SIZES = (64, 1) if ON_GPU else (2,)
VIDEO_SHAPES = {64: (720, 1280), 28: (360, 640), 4: (360, 640)} if ON_GPU else {2: (360, 640)}  # by frame count
_PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
STOCK_PROCESSORS: dict[str, Callable[[], Any]] = {
    "qwen2_vl": lambda: transformers.Qwen2VLImageProcessor(),
    "qwen3_vl": lambda: transformers.Qwen2VLImageProcessor(patch_size=16, min_pixels=1 << 16, max_pixels=1 << 24),
    "qwen2_vl_video": lambda: transformers.Qwen2VLVideoProcessor(cap_pixels_per_frame=False),
    "qwen3_vl_video": lambda: transformers.Qwen3VLVideoProcessor(do_sample_frames=False),
    "gemma3": lambda: transformers.Gemma3ImageProcessor(size=896),
    "gemma3_pan_and_scan": lambda: transformers.Gemma3ImageProcessor(size=896, **_PAN_AND_SCAN),
    "gemma4": lambda: transformers.Gemma4ImageProcessor(),
    "idefics3": lambda: transformers.Idefics3ImageProcessor(),
    "smolvlm": lambda: transformers.SmolVLMImageProcessor(
        size={"longest_edge": 1536}, max_image_size={"longest_edge": 384}
    ),
    "minicpm_v": lambda: transformers.MiniCPMV4_6ImageProcessor(),
    "mllama": lambda: transformers.MllamaImageProcessor(size={"height": 560, "width": 560}),
    "llava_next": lambda: transformers.LlavaNextImageProcessor(size={"shortest_edge": 336}, crop_size=336),
    "llava_onevision": lambda: transformers.LlavaOnevisionImageProcessor(),
    "internvl": lambda: transformers.GotOcr2ImageProcessor(size={"height": 448, "width": 448}, crop_to_patches=True),
}


def build_processor(name: str) -> Any:
    return STOCK_PROCESSORS[name]()


def measure_milliseconds(call: Callable[[], Any]) -> float:
    def call_with_new_sizes() -> None:
        plan_batch.cache_clear()
        call()

    call()
    return 1e3 * measure_time_and_memory(call_with_new_sizes, 1, min_seconds=0.15)[0]


def make_inputs(is_video: bool, count: int) -> dict[str, list[Any]]:
    """Return the same noise in each form, the host's last."""
    size_rng, rng = random.Random(0), np.random.default_rng(0)
    shapes = (
        [(count, *VIDEO_SHAPES[count], 3)]
        if is_video
        else [(size_rng.randint(600, 2000), size_rng.randint(600, 2000), 3) for _ in range(count)]
    )
    arrays = [rng.integers(0, 256, shape, "u1") for shape in shapes]
    host_inputs = {"NumPy": arrays} if is_video else {"Pillow": list(map(Image.fromarray, arrays))}
    if not ON_GPU:
        return host_inputs
    interleaved = [torch.from_numpy(array).cuda() for array in arrays]
    planar = [tensor.movedim(-1, -3).contiguous() for tensor in interleaved]
    return {"GPU, CHW": planar, "GPU, HWC": interleaved, **host_inputs}


def generate_rows(family: str, count: int) -> Iterator[tuple[Any, ...]]:
    stock, accelerated, is_video = STOCK_PROCESSORS[family](), STOCK_PROCESSORS[family](), family.endswith("video")
    avkernels.accelerate(accelerated)
    processor = None if is_video else avkernels.AnyResProcessor.from_processor(stock)
    inputs, key = make_inputs(is_video, count), stock.model_input_names[0]
    expected = stock(list(inputs.values())[-1], return_tensors="pt")[key].to(DEVICE)
    levels_per_unit = 255 * max(stock.image_std)
    for source, images in inputs.items():
        stock_device = "cuda" if source.startswith("GPU") else "cpu"
        call = functools.partial(accelerated, images, return_tensors="pt")
        error = round((call()[key] - expected).abs().max().item() * levels_per_unit, 2)
        direct_ms = processor and measure_milliseconds(functools.partial(processor, images))
        accelerated_ms = measure_milliseconds(call)
        stock_ms = measure_milliseconds(functools.partial(stock, images, return_tensors="pt", device=stock_device))
        yield family, count, source, direct_ms, accelerated_ms, stock_device, stock_ms, stock_ms / accelerated_ms, error


def generate_sglang_rows(family: str, count: int) -> Iterator[tuple[Any, ...]]:
    """SGLang's kernel takes one HWC image and its new size, and writes into a slice of the batch."""
    from sglang.kernels.ops.mm.process import resize
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    processor, images = build_processor(family), make_inputs(False, count)["GPU, HWC"]
    avkernels.accelerate(processor)
    patch_size, bounds = processor.patch_size, (processor.size.shortest_edge, processor.size.longest_edge)
    options = {
        "filter": "bicubic",
        "reference": "torchvision",
        "mean": processor.image_mean,
        "std": processor.image_std,
    }

    def run_sglang(clears_tables: bool) -> torch.Tensor:
        if clears_tables:
            resize._resample_table.cache_clear()
            for ring in resize._rings.rings.values():
                ring.tables.clear()
                ring.slots.clear()
        sizes = [smart_resize(*image.shape[:2], 2 * patch_size, *bounds) for image in images]
        row_counts = [height * width // patch_size**2 for height, width in sizes]
        rows = torch.empty(sum(row_counts), 6 * patch_size**2, device=DEVICE)
        for image, size, output in zip(images, sizes, rows.split(row_counts), strict=True):
            resize.resize_rgb(image, *size, patches=(patch_size, 2, 2), out=output, **options)
        return rows

    call = functools.partial(processor, images, return_tensors="pt")
    error = round((call()["pixel_values"] - run_sglang(True)).abs().max().item() * 255 * max(processor.image_std), 2)
    direct_ms = measure_milliseconds(functools.partial(avkernels.AnyResProcessor.from_processor(processor), images))
    accelerated_ms = measure_milliseconds(call)
    for peer, clears_tables in (("SGLang", True), ("SGLang, cached", False)):
        peer_ms = measure_milliseconds(functools.partial(run_sglang, clears_tables))
        yield family, count, "GPU, HWC", direct_ms, accelerated_ms, peer, peer_ms, peer_ms / accelerated_ms, error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(STOCK_PROCESSORS), help="default: all")
    parser.add_argument("--backend", choices=BACKENDS, help="force a backend")
    parser.add_argument("--style", default="simple", help="a table format of tabulate, such as github")
    parser.add_argument("--sglang", action="store_true", help="for qwen2_vl and qwen3_vl; needs a GPU and sglang 1.0")
    arguments = parser.parse_args()
    if arguments.sglang and not (ON_GPU and set(arguments.families) <= {"qwen2_vl", "qwen3_vl"}):
        parser.error("--sglang needs a GPU, and the families qwen2_vl or qwen3_vl")
    if unknown := set(arguments.families) - set(STOCK_PROCESSORS):
        parser.error(f"families must be among {', '.join(STOCK_PROCESSORS)}; got {', '.join(unknown)}")
    with avkernels.use_backend(arguments.backend) if arguments.backend else contextlib.nullcontext():
        table = [
            row
            for family in arguments.families
            for batch_size in (VIDEO_SHAPES if family.endswith("video") else BATCH_SIZES)
            for row in (generate_sglang_rows if arguments.sglang else generate_rows)(family, batch_size)
        ]
    headers = (
        "family",
        "images",
        "input",
        "AnyResProcessor ms",
        "accelerate ms",
        "peer",
        "peer ms",
        "speed-up",
        "error",
    )
    print(tabulate(table, headers, arguments.style, floatfmt=".2f"))


if __name__ == "__main__":
    main()
