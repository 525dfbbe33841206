"""Whole VAEs with random weights: stock diffusers, avkernels and fastvae (Wan decoding only, if installed).

    python perf/vae.py                                  # the three headline decodes
    python perf/vae.py --job all --baselines stock
    python perf/vae.py --job wan21-short wan22 --dtype float32 --baselines stock
    python perf/vae.py --job wan21 --baselines none --no-error --profile

Memory is the peak allocated, weights included. Errors are relative to the fp32 model with TF32 off (for Wan, on
the first five frames), with every norm's scale and shift randomized.
"""

import argparse
import gc
import importlib.util
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from perf.variants import apply_variant, compute_reference, measure_call

WAN22 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
WAN22 |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}

SD = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "sample_size": 512}
SD |= {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
FLUX = SD | {"latent_channels": 16, "sample_size": 1024, "use_quant_conv": False, "use_post_quant_conv": False}

HUNYUAN_IMAGE = {"in_channels": 3, "out_channels": 3, "latent_channels": 64, "layers_per_block": 2, "sample_size": 384}
HUNYUAN_IMAGE |= {"block_out_channels": (128, 256, 512, 512, 1024, 1024), "spatial_compression_ratio": 32}
_SANA_BLOCKS = ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3
SANA = {"encoder_block_types": _SANA_BLOCKS, "decoder_block_types": _SANA_BLOCKS}
SANA |= {"downsample_block_type": "Conv", "upsample_block_type": "interpolate"}


class Model(NamedTuple):
    class_name: str
    config: dict[str, Any]
    latent_channels: int
    spatial_ratio: int
    temporal_ratio: int = 4  # 0 for an image model
    usual_size: tuple[int, int, int] = (1024, 1024, 1)  # height, width and frames
    actions: tuple[str, ...] = ("decode", "encode")
    pixel_channels: int = 3


_TILED = ("tiled decode", "tiled encode")
MODELS = {
    "Wan 2.1": Model("AutoencoderKLWan", {}, 16, 8, 4, (480, 832, 81)),
    "Wan 2.2": Model("AutoencoderKLWan", WAN22, 48, 16, 4, (704, 1280, 81)),
    "Qwen-Image": Model("AutoencoderKLQwenImage", {}, 16, 8, 4, (1328, 1328, 1)),
    "HunyuanVideo": Model("AutoencoderKLHunyuanVideo", {}, 16, 8, 4, (320, 512, 61), _TILED),
    "HunyuanVideo 1.5": Model("AutoencoderKLHunyuanVideo15", {}, 32, 16, 4, (480, 848, 33), _TILED),
    "CogVideoX": Model("AutoencoderKLCogVideoX", {}, 16, 8, 4, (480, 720, 49)),
    "LTX": Model("AutoencoderKLLTXVideo", {}, 128, 32, 8, (512, 768, 121)),
    "LTX-2": Model("AutoencoderKLLTX2Video", {}, 128, 32, 8, (512, 768, 121)),
    "LTX-2 (non-causal)": Model(
        "AutoencoderKLLTX2Video", {"decoder_causal": False}, 128, 32, 8, (512, 768, 121), ("decode",)
    ),
    "Mochi": Model("AutoencoderKLMochi", {}, 12, 8, 6, (480, 848, 19), _TILED),
    "Qwen-Image 2.1": Model("AutoencoderKLQwenImage21", {}, 64, 16, pixel_channels=4),
    "LTX upsampler": Model("LTXLatentUpsamplerModel", {}, 128, 32, 8, (512, 768, 121), ("upsample",)),
    "LTX-2 upsampler": Model("LTX2LatentUpsamplerModel", {}, 128, 32, 8, (512, 768, 121), ("upsample",)),
    "Magvit": Model("AutoencoderKLMagvit", {"latent_channels": 16}, 16, 8, 4, (384, 672, 25)),
    "HunyuanImage refiner": Model("AutoencoderKLHunyuanImageRefiner", {}, 32, 16),
    "MiniMax-H3": Model("AutoencoderKLMiniMaxH3", {}, 0, 16, 4, (480, 832, 33), ("encode",)),
    "TAESD": Model("AutoencoderTiny", {}, 4, 8, 0),
    "DC-AE": Model("AutoencoderDC", SANA, 32, 32, 0),
    "HunyuanImage": Model("AutoencoderKLHunyuanImage", HUNYUAN_IMAGE, 64, 32, 0, (2048, 2048, 1)),
    "Cosmos": Model("AutoencoderKLCosmos", {}, 16, 8, 8, (704, 1280, 57)),
    "KVAE": Model("AutoencoderKLKVAE", {}, 16, 8, 0),
    "KVAE video": Model("AutoencoderKLKVAEVideo", {}, 16, 8, 4, (480, 832, 17)),
    "Kandinsky 6 SR": Model("Kandinsky6SRVAE", {}, 64, 16, 4, (480, 832, 17)),
    "VidTok": Model("AutoencoderVidTok", {}, 4, 8, 4, (256, 256, 17)),
    "SD": Model("AutoencoderKL", SD, 4, 8, 0, (512, 512, 1)),
    "FLUX": Model("AutoencoderKL", FLUX, 16, 8, 0),
    "FLUX.2": Model("AutoencoderKLFlux2", {}, 32, 8, 0),
    "tiny Wan": Model("AutoencoderKLWan", {"base_dim": 8, "num_res_blocks": 1}, 16, 8, 4, (32, 32, 5)),
}


class Job(NamedTuple):
    """The sizes are the video's."""

    model: str
    action: str
    height: int
    width: int
    frames: int = 1
    batch: int = 1

    def __str__(self) -> str:
        batch = f", batch {self.batch}" if self.batch > 1 else ""
        return f"{self.model} {self.action}, {self.height}x{self.width}x{self.frames}{batch}"


JOBS = {
    "wan21": Job("Wan 2.1", "decode", 480, 832, 81),
    "wan22": Job("Wan 2.2", "decode", 704, 1280, 21),
    "hunyuan": Job("HunyuanVideo", "decode", 256, 256, 17),
    "wan21-short": Job("Wan 2.1", "decode", 480, 832, 21),
    "wan22-long": Job("Wan 2.2", "decode", 704, 1280, 121),
    "wan21-720p": Job("Wan 2.1", "decode", 720, 1280, 17),
    "wan21-odd": Job("Wan 2.1", "decode", 488, 824, 21),
    "wan21-tiled": Job("Wan 2.1", "tiled decode", 480, 832, 17),
    "wan21-encode": Job("Wan 2.1", "encode", 480, 832, 33),
    "wan22-encode": Job("Wan 2.2", "encode", 704, 1280, 21),
    "hunyuan-encode": Job("HunyuanVideo", "encode", 256, 256, 13),
    "hunyuan15": Job("HunyuanVideo 1.5", "decode", 256, 256, 17),
    "hunyuan15-encode": Job("HunyuanVideo 1.5", "encode", 256, 256, 17),
    "qwen": Job("Qwen-Image", "decode", 1328, 1328, 1),
    "cogvideox": Job("CogVideoX", "decode", 480, 720, 9),
    "ltx": Job("LTX", "decode", 512, 768, 49),
    "cogvideox-encode": Job("CogVideoX", "encode", 480, 720, 9),
    "cogvideox-odd": Job("CogVideoX", "decode", 360, 488, 17, 2),
    "ltx-encode": Job("LTX", "encode", 512, 768, 49),
    "ltx2": Job("LTX-2", "decode", 512, 768, 121),
    "ltx2-noncausal": Job("LTX-2 (non-causal)", "decode", 512, 768, 121),
    "ltx2-odd": Job("LTX-2", "decode", 480, 736, 57, 2),
    "ltx2-encode": Job("LTX-2", "encode", 512, 768, 121),
    "flux": Job("FLUX", "decode", 1024, 1024),
    "flux-odd": Job("FLUX", "decode", 744, 1000, batch=3),
    "flux-tiled": Job("FLUX", "tiled decode", 2048, 2048),
    "flux-encode": Job("FLUX", "encode", 1024, 1024),
    "flux2": Job("FLUX.2", "decode", 1024, 1024),
    "qwen21": Job("Qwen-Image 2.1", "decode", 1024, 1024),
    "mochi": Job("Mochi", "decode", 480, 848, 19),
    "mochi-encode": Job("Mochi", "encode", 480, 848, 19),
    "ltx2-upsampler": Job("LTX-2 upsampler", "upsample", 512, 768, 121),
    "magvit": Job("Magvit", "decode", 384, 384, 9),
    "refiner": Job("HunyuanImage refiner", "decode", 1024, 1024),
    "minimax-encode": Job("MiniMax-H3", "encode", 256, 256, 17),
    "taesd": Job("TAESD", "decode", 1024, 1024),
    "dc-ae": Job("DC-AE", "decode", 1024, 1024),
    "sd": Job("SD", "decode", 512, 512),
}
TINY_JOBS = {"tiny": Job("tiny Wan", "decode", 16, 24, 9), "tiny-encode": Job("tiny Wan", "encode", 16, 24, 9)}
ERROR_FRAMES = 5
DTYPE_NAMES = ("bfloat16", "float16", "float32")


def randomize_norms(model: torch.nn.Module) -> None:
    """Their defaults, a scale of one and a shift of zero, would hide a dropped affine."""
    for name, parameter in model.named_parameters():
        if "norm" in name and parameter.squeeze().dim() == 1:
            parameter.data.normal_(0.0 if name.endswith("bias") else 1.0, 0.2)


def build_model(model: Model, device: torch.device) -> Any:
    """Return the fp32 model, with weights that bfloat16 holds exactly."""
    import diffusers
    from diffusers.pipelines.ltx import modeling_latent_upsampler

    torch.manual_seed(0)
    # That constructor multiplies integer matrices, which CUDA cannot.
    with torch.device("cpu") if "LatentUpsampler" in model.class_name and device.type == "cuda" else device:
        library = diffusers if hasattr(diffusers, model.class_name) else modeling_latent_upsampler
        vae = getattr(library, model.class_name)(**model.config).eval().requires_grad_(False)
    randomize_norms(vae.to(device))
    return cast_model(cast_model(vae, torch.bfloat16), torch.float32)


def cast_model(vae: Any, dtype: torch.dtype) -> Any:
    return torch.nn.Module.to(vae, dtype)  # diffusers' own `to` logs a warning


def make_input(job: Job, device: torch.device) -> Tensor:
    model = MODELS[job.model]
    frames = [job.frames] if model.temporal_ratio else []
    if job.action.endswith("encode"):
        shape = job.batch, model.pixel_channels, *frames, job.height, job.width
        return torch.rand(shape, dtype=torch.bfloat16, device=device).mul_(2).sub_(1)
    size = [1 + (count - 1) // model.temporal_ratio for count in frames]
    size += [job.height // model.spatial_ratio, job.width // model.spatial_ratio]
    return torch.randn(job.batch, model.latent_channels, *size, device=device).bfloat16()


def run_model(vae: Any, job: Job, x: Tensor) -> Tensor:
    if job.action == "upsample":
        return vae(x)
    vae.use_tiling = job.action.startswith("tiled")
    y = (vae.encode if job.action.endswith("encode") else vae.decode)(x)[0]
    return getattr(y, "parameters", y)


def select_error_sample(job: Job, x: Tensor) -> Tensor:
    """Return the first clip. Wan is causal throughout, so its first frames suffice."""
    if "Wan" not in job.model:
        return x[:1]
    return x[:1, :, : ERROR_FRAMES if job.action.endswith("encode") else 1 + (ERROR_FRAMES - 1) // 4]


def print_profile(call: Callable[[], Any]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    rows = [(kernel.device_time_total / 1000, kernel.count, kernel.key[:150]) for kernel in kernels[:20]]
    rows.append((sum(kernel.device_time_total for kernel in kernels) / 1000, None, "all kernels"))
    print(tabulate(rows, ["ms", "calls", "kernel"], floatfmt=".2f"), flush=True)


def run_job(job: Job, options: argparse.Namespace, device: torch.device) -> list[dict[str, Any]]:
    gc.collect()  # the previous model may be in a reference cycle, and would count in this one's memory
    model = MODELS[job.model]
    dtype = getattr(torch, options.dtype)
    vae, x = build_model(model, device), make_input(job, device).to(dtype)
    sample = select_error_sample(job, x).float()
    reference = compute_reference(lambda: run_model(vae, job, sample)) if options.error else None
    cast_model(vae, dtype)
    names = [*(name for name in ["stock"] if name in options.baselines), "avkernels"]
    if "fastvae" in options.baselines and "Wan" in job.model and job.action == "decode" and device.type == "cuda":
        names.append("fastvae")  # last, since it rearranges the weights
    rows = []
    for name in names:
        with apply_variant(name, vae):
            repeats = options.repeats if name == "avkernels" else options.baseline_repeats
            seconds, peak, error = measure_call(lambda: run_model(vae, job, x), reference, repeats)
            if options.profile and name == "avkernels":
                print_profile(lambda: run_model(vae, job, x))
        speedup = rows[0]["seconds"] / seconds if rows and names[0] == "stock" else None
        rows.append(
            {"job": str(job), "code": name, "seconds": seconds, "x stock": speedup, "GiB": peak, "error": error}
        )
    return rows


def main(arguments: list[str] | None = None) -> list[dict[str, Any]]:
    on_gpu = torch.cuda.is_available()
    baselines = ["stock", "fastvae"] if importlib.util.find_spec("fastvae") else ["stock"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    headline = list(JOBS)[:3] if on_gpu else list(TINY_JOBS)
    parser.add_argument("--job", nargs="+", choices=[*JOBS, *TINY_JOBS, "all"], default=headline)
    parser.add_argument("--baselines", "--peers", nargs="+", choices=["stock", "fastvae", "none"], default=baselines)
    parser.add_argument("--dtype", choices=DTYPE_NAMES, default="bfloat16")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--baseline-repeats", "--peer-repeats", type=int, default=1)
    parser.add_argument("--error", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--profile", action="store_true", help="list avkernels' GPU kernels by time")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    options = parser.parse_args(arguments)
    rows = []
    for name in JOBS if "all" in options.job else options.job:
        with torch.no_grad():
            rows += run_job((JOBS | TINY_JOBS)[name], options, torch.device("cuda" if on_gpu else "cpu"))
        print(f"{name}: done", file=sys.stderr, flush=True)
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1))
    print(torch.cuda.get_device_name() if on_gpu else "CPU", options.dtype, sep=", ")
    print(tabulate(rows, "keys", "github", floatfmt=("", "", ".4f", ".2f", ".2f", ".2e")))
    return rows


if __name__ == "__main__":
    main()
