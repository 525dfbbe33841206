"""The host time of the check that precedes each fused call, on full-size models with meta weights.

python -m perf.eligibility
"""

import functools
import timeit
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

import avkernels
from avkernels.integrations.eligibility import accepts_call, inspect_instance
from avkernels.integrations.patch import get_installation
from perf import asr, vae

_X = torch.empty(1, dtype=torch.bfloat16, device="meta")


def check_modules(modules: list[Any], method_name: str) -> int:
    """Run the checks of one call of each module, and return how many of them reached the inspection."""
    inspected_count = 0
    for module in modules:
        installation = get_installation(module)
        assert installation is not None
        if accepts_call(installation.patch.methods[method_name], module, (_X,), {}):
            reason, inspection = inspect_instance(module, installation.patch, method_name)
            assert not reason and not inspection.fallback_reasons, reason
            inspected_count += 1
    return inspected_count


def measure_check(label: str, model: nn.Module, method_name: str, path_prefix: str = "") -> dict[str, Any]:
    """Time one check of each outermost patched module under `path_prefix` that has a fused `method_name`."""
    avkernels.accelerate(vae.cast_model(model.eval(), torch.bfloat16))
    modules = [
        module
        for path, module in model.named_modules()
        if path.startswith(path_prefix) and get_installation(module) and method_name in vars(type(module))
    ]
    inner = {child for module in modules for child in module.modules() if child is not module}
    modules = [module for module in modules if module not in inner]
    check = functools.partial(check_modules, modules, method_name)
    inspected_count = check()
    assert inspected_count
    return {"call": label, "checks": inspected_count, "ms": min(timeit.repeat(check, number=1, repeat=200)) * 1e3}


def main() -> list[dict[str, Any]]:
    rows = []
    with torch.device("meta"):
        encoders = {job.encoder: asr.ENCODERS[job.encoder].build(None) for job in asr.JOBS.values()}
    for name, encoder in encoders.items():
        rows.append(measure_check(f"{name} encoder", encoder, "forward"))
    for name in ("Wan 2.1", "Wan 2.2", "HunyuanVideo"):
        model = vae.build_model(vae.MODELS[name], torch.device("meta"))
        arguments = ("_decode", "") if "Wan" in name else ("forward", "decoder")
        rows.append(measure_check(f"{name} decode", model, *arguments))
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))
    return rows


if __name__ == "__main__":
    main()
