"""Tiny VAEs of Wan's other hosts: the stand-ins, and the real classes where they can be imported."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from tests.integrations.subject import is_installed

STAND_IN_PATH = Path(__file__).with_name("wan_stand_in.py")


class Host(NamedTuple):
    module_name: str
    class_name: str
    patch_size: int = 1  # 2 in Wan 2.2


HOSTS = {
    "stand-in-2.1": Host("stand_ins.wan21", "WanVAE_"),
    "stand-in-2.2": Host("stand_ins.wan22", "WanVAE_", 2),
    "stand-in-diffsynth": Host("stand_ins.diffsynth", "VideoVAE_"),
    "original-2.1": Host("wan.modules.vae", "WanVAE_"),
    "original-2.1-in-2.2": Host("wan.modules.vae2_1", "WanVAE_"),
    "original-2.2": Host("wan.modules.vae2_2", "WanVAE_", 2),
    "diffsynth-2.1": Host("diffsynth.models.wan_video_vae", "VideoVAE_"),
    "diffsynth-2.2": Host("diffsynth.models.wan_video_vae", "VideoVAE38_", 2),
    "comfyui-2.1": Host("comfy.ldm.wan.vae", "WanVAE"),
    "comfyui-2.2": Host("comfy.ldm.wan.vae2_2", "WanVAE", 2),
}
INSTALLED = [name for name, host in HOSTS.items() if name.startswith("stand-in") or is_installed(host.module_name)]


def load_stand_in(module_name, path=STAND_IN_PATH, **flags):
    spec = importlib.util.spec_from_file_location(module_name, path)
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    vars(module).update(flags)
    spec.loader.exec_module(module)
    return module


@functools.cache
def import_host_class(name):
    module_name, class_name, patch_size = HOSTS[name]
    if name.startswith("stand-in"):
        sys.modules.setdefault("stand_ins", type(sys)("stand_ins"))  # pickle imports the parent package
        load_stand_in(module_name, IS_WAN_22=patch_size == 2, IS_DIFFSYNTH="diffsynth" in name)
    elif name.startswith("comfyui"):
        importlib.import_module("comfy.cli_args").args.cpu = True
    return getattr(importlib.import_module(module_name), class_name)


def build_from_class(cls, **changes):
    """Every weight is random, also the attention's last layer, which the hosts set to zero."""
    config = {"dim": 4, "z_dim": 4, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1}
    vae = cls(**config | {"temperal_downsample": [False, True, True]} | changes).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in vae.named_parameters():
        std = parameter[0].numel() ** -0.5 if name.endswith("weight") else 0.2
        parameter.data.normal_(float(name.endswith("gamma")), std, generator=generator)
    return vae


def build_vae(name, **changes):
    return build_from_class(
        import_host_class(name), **({"dec_dim": 4} if HOSTS[name].patch_size == 2 else {}) | changes
    )


def make_scale_arguments(vae, x):
    """ComfyUI's methods take no scale."""
    scale = [torch.linspace(start, 1.5, 4).to(x) for start in (-1, 0.5)]
    return [] if type(vae).__name__ == "WanVAE" else [scale]


def decode_latents(vae, z):
    return vae.decode(z, *make_scale_arguments(vae, z))


def encode_video(vae, x):
    return vae.encode(x, *make_scale_arguments(vae, x))
