"""Write format1.tar.xz and public_api.json with the code of release 0.1.0 (commit 2a51240).

    git worktree add ../release 2a51240
    cd ../release && PYTHONPATH=. python /path/to/this/file

The model builders are those of the release's tests. The committed files were written with torch 2.11,
transformers 5.17 and diffusers 0.44. The archive has two members per case: NAME.object is the pickled object, and
NAME.call holds the call's arguments and result, and refers to no class of avkernels.
"""

import inspect
import io
import json
import tarfile
from pathlib import Path

import torch

import avkernels
import avkernels.nn

OUTPUT_DIRECTORY = Path(__file__).parent
DTYPES = {"default": None, "bfloat16": torch.bfloat16}
_WEIGHT_PERIOD = 61


def make_weights_compressible(model):
    """Make each filter and matrix periodic, so that the archive stays small."""
    for weight in model.parameters():
        values = weight.data.view(-1)
        values.copy_(values[torch.arange(len(values)) % _WEIGHT_PERIOD].bfloat16())
    return model


def generate_vae_cases():
    from tests.vae import models

    for family in models.CONFIGS:
        for label, dtype in DTYPES.items():
            vae = make_weights_compressible(models.build(family))
            avkernels.accelerate(vae, dtype=dtype)
            latents = (
                models.latents(1, 2, 2) if "ltx" in family else models.latents(2, 1, 1 if family == "wan22" else 2)
            )
            call = {"method": "decode", "args": (latents,), "kwargs": {"return_dict": False}}
            yield f"vae/{family}-{label}", vae, call | {"dtype": dtype}


def generate_speech_cases():
    from tests.asr import models

    for name, family in models.CONV_MODULES.items():
        for label, dtype in DTYPES.items():
            module = make_weights_compressible(family.build())
            avkernels.accelerate(module, dtype=dtype)
            yield f"speech/{name}-{label}", module, {"args": (models.features()[:1, :5].clone(),), "dtype": dtype}


def generate_processor_cases():
    from tests.processor import originals, test_accelerate

    image = torch.from_numpy(originals.noise(9, 20)).permute(2, 0, 1).contiguous()
    image_call = {"args": ([image],), "kwargs": {"return_tensors": "pt"}}
    for library in ("pil", "torchvision"):
        for family in originals.FAMILIES:
            for label, dtype in DTYPES.items():
                processor = originals.original(family, library, tile=8)
                avkernels.accelerate(processor, dtype=dtype)
                yield f"image_processor/{family}-{library}-{label}", processor, image_call | {"dtype": dtype}
            processor = avkernels.AnyResProcessor.from_processor(originals.original(family, library, tile=8))
            yield f"anyres/{family}-{library}", processor, image_call
    for family in originals.FAMILIES:
        grids = {"max_patches": 4} if family == "internvl" else {"image_grid_pinpoints": [[8, 16], [16, 16]]}
        processor = avkernels.AnyResProcessor(
            family, size=8, image_mean=0.4, image_std=(0.2, 0.3, 0.4), dtype=torch.float16, device="cpu", **grids
        )
        yield f"anyres/{family}-constructed", processor, image_call
    for model in ("llava_next", "llava_onevision", "got_ocr2", "internvl"):
        for label, dtype in DTYPES.items():
            processor, kwargs = test_accelerate.combined(model, "torchvision")
            kwargs["images"] = [torch.full((3, 20, 22), level, dtype=torch.uint8) for level in (30, 200)]
            if "videos" in kwargs:
                kwargs["videos"] = [torch.full((2, 3, 24, 24), 90, dtype=torch.uint8)]
            avkernels.accelerate(processor, dtype=dtype)
            yield f"combined_processor/{model}-{label}", processor, {"kwargs": kwargs, "dtype": dtype}


def generate_module_cases():
    from avkernels.nn import CausalConv3d, ConformerConvModule, GroupNormSiLU, RMSNormSiLU

    torch.manual_seed(0)
    clip, frames = torch.randn(1, 4, 3, 3, 3), torch.randn(2, 6, 8)
    options = avkernels.ConformerOptions("rms", "causal", "layer", 1e-3, "gelu", False)
    cases = {
        "conv": (CausalConv3d(4, 2, time_pad="replicate", space_pad="replicate"), clip),
        "conv-upsample": (CausalConv3d(4, 2, (1, 3, 3), bias=False, upsample="space"), clip),
        "rms_norm": (RMSNormSiLU(4, 1e-2, min_norm=1.5, bias=True), clip),
        "group_norm": (GroupNormSiLU(2, 4, 1e-2, silu=False), clip),
        "conformer": (ConformerConvModule(8, 5).eval(), frames),
        "conformer-training": (ConformerConvModule(8, 5), frames),
        "conformer-causal": (
            ConformerConvModule(8, 4, inner_channels=16, depthwise_bias=True, options=options),
            frames,
        ),
    }
    for name, (module, x) in cases.items():
        for weight in module.parameters():
            weight.data.normal_(0, 0.5)
        yield f"nn/{name}", module, {"args": (x,)}


def make_values():
    scale, shift = torch.arange(4.0), torch.ones(4)
    return {
        "rms_norm": avkernels.RMSNorm(scale, shift, 0.25, 0.5, False),
        "group_norm": avkernels.GroupNorm(2, scale, shift, 0.25, False),
        "conformer_options": avkernels.ConformerOptions("rms", (3, 1), "none", 0.25, "swoosh_r", False),
    }


def add_member(archive, name, value):
    torch.save(value, buffer := io.BytesIO())
    member = tarfile.TarInfo(name)
    member.size = buffer.tell()
    buffer.seek(0)
    archive.addfile(member, buffer)


@torch.no_grad()
def write_archive():
    with tarfile.open(OUTPUT_DIRECTORY / "format1.tar.xz", "w:xz", preset=9) as archive:
        add_member(archive, "values", make_values())
        for generate in (generate_vae_cases, generate_speech_cases, generate_processor_cases, generate_module_cases):
            for name, instance, call in generate():
                add_member(archive, f"{name}.object", instance)
                call = {"method": "__call__", "args": (), "kwargs": {}} | call
                result = getattr(instance, call["method"])(*call["args"], **call["kwargs"])
                call["expected"] = dict(result) if hasattr(result, "keys") else result
                if isinstance(instance, torch.nn.Module):
                    call["state_dict"] = instance.state_dict()
                add_member(archive, f"{name}.call", call)


def write_public_api():
    """Write the name, kind and default of each parameter of each public callable."""
    callables = {
        f"{module.__name__}:{name}": getattr(module, name)
        for module in (avkernels, avkernels.nn)
        for name in module.__all__
    }
    for path, cls in list(callables.items()):
        for name in vars(cls) if isinstance(cls, type) and not issubclass(cls, tuple) else ():
            if inspect.isroutine(getattr(cls, name)) and (name == "__call__" or not name.startswith("_")):
                callables[f"{path}.{name}"] = getattr(cls, name)
    del callables["avkernels:RMSNorm.least_mean_square"]  # not in the documentation
    signatures = {}
    for path, function in sorted(callables.items()):
        if not path.endswith("extra_repr"):
            signatures[path] = [
                [parameter.name, parameter.kind.name, repr(parameter.default)]
                for parameter in inspect.signature(function).parameters.values()
            ]
    lines = (f"{json.dumps(path)}: {json.dumps(parameters)}" for path, parameters in signatures.items())
    (OUTPUT_DIRECTORY / "public_api.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_archive()
    write_public_api()
