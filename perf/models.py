"""Every supported model through `accelerate`, against its stock code, with random weights and sizes from a seed.

    python -m perf.models --seed 1
    python -m perf.models --seed 1 --model "Wan 2.1" parakeet qwen2_vl --size usual --compile

Each model runs in float32, the default of diffusers and transformers, and in bfloat16. The usual size is drawn around
the model's documented one. The small size is a preview or a single input, and the tenfold one has ten times the frames
or batch. Times are median wall times. Memory is the peak allocated, weights included. Errors are relative to a
float32 VAE without TF32, a float64 speech encoder, or a processor on the CPU. They cover the first item of a batch, and
for Wan its first five frames.
"growth" is a tenfold row's time and memory over the usual row's. The exit status is 1 if a row is slow or ours raises.
"""

import argparse
import copy
import functools
import gc
import math
import random
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor

from avkernels.ops.processor.planning import plan_batch
from perf import asr, processor, vae
from perf.timing import DEVICE, ON_GPU
from perf.variants import Measurement, apply_variant, compute_reference, measure_call

SIZES = ("small", "usual", "tenfold")
_TIMING_NOISE = 0.02
_MAX_GROWTH = 12  # a longer call runs at a lower clock, at the power limit


class Workload(NamedTuple):
    """`bind_call(model, dtype)` returns the timed call, and `run_reference(model)` the start of its result."""

    label: str
    bind_call: Callable[[Any, torch.dtype], Callable[[], Tensor]]
    run_reference: Callable[[Any], Tensor]


class Subject(NamedTuple):
    """`draw_workloads(rng, size)` makes the same draws for every size."""

    build: Callable[[], Any]
    draw_workloads: Callable[[random.Random, str], Iterator[Workload]]


def draw_vae_jobs(name: str, rng: random.Random, size: str) -> Iterator[vae.Job]:
    model = vae.MODELS[name]
    (height, width, frames), step = model.usual_size, model.temporal_ratio or 1
    aspect_ratio, area = math.exp(rng.uniform(-0.6, 0.6)), height * width * rng.uniform(0.7, 1.3)
    latent_frames = (frames - 1) / step * rng.uniform(0.6, 1.2)
    if size == "small":
        area, latent_frames = area / (2.5 if frames > 1 else 4), latent_frames / 4
    multiple = max(16, model.spatial_ratio)
    height, width = (multiple * round(math.sqrt(area * aspect_ratio**power) / multiple) for power in (-1, 1))
    scale = 10 if size == "tenfold" else 1
    extent = (1 + step * scale * math.ceil(latent_frames), 1) if frames > 1 else (1, scale)
    return (vae.Job(name, action, height, width, *extent) for action in model.actions)


def _draw_vae_workloads(name: str, rng: random.Random, size: str) -> Iterator[Workload]:
    def make_workload(job: vae.Job) -> Workload:
        x = vae.make_input(job, DEVICE)
        return Workload(
            str(job).removeprefix(f"{name} "),
            lambda model, dtype: functools.partial(vae.run_model, model, job, x.to(dtype)),
            lambda model: vae.run_model(model, job, vae.select_error_sample(job, x).float()),
        )

    return map(make_workload, draw_vae_jobs(name, rng, size))


def _draw_speech_workloads(name: str, rng: random.Random, size: str) -> Iterator[Workload]:
    batch, longest, shortest_share = rng.randint(4, 12), rng.randint(10, 30), rng.uniform(0.3, 1)
    batch, longest = (1, longest // 2) if size == "small" else (batch * (10 if size == "tenfold" else 1), longest)
    job = asr.Job(name, batch, round(longest * shortest_share) if batch > 1 else longest, longest)
    features, *masks = asr.make_inputs(job)

    def bind_call(model: Any, dtype: torch.dtype) -> Callable[[], Tensor]:
        x = features.to(dtype)
        return lambda: model(x, *masks)[0]

    def run_reference(model: Any) -> Tensor:
        exact_model = copy.deepcopy(model).double()
        with asr.Float64Mode():
            return exact_model(features[:1].double(), *(mask[:1] for mask in masks))[0]

    yield Workload(f"{batch} x {job.shortest} to {longest} s", bind_call, run_reference)


def _draw_processor_workloads(name: str, rng: random.Random, size: str) -> Iterator[Workload]:
    count, is_video = rng.randint(6, 16) * (10 if size == "tenfold" else 1), name.endswith("video")
    count = (1 if size == "small" else count) * (4 if is_video else 1)
    if is_video:
        shapes: list[tuple[int, ...]] = [(count, 3, *rng.choice([(360, 640), (480, 854), (720, 1280), (1280, 720)]))]
    else:
        shapes = [(3, rng.randint(600, 2000), rng.randint(600, 2000)) for _ in range(count)]
    images = [torch.randint(256, shape, dtype=torch.uint8, device=DEVICE) for shape in shapes]

    def run_processor(model: Any, images: list[Tensor], dtype: torch.dtype) -> Tensor:
        plan_batch.cache_clear()  # as if every size were new
        return model(images, return_tensors="pt", device=images[0].device)[model.model_input_names[0]].to(dtype)

    yield Workload(
        "x".join(map(str, shapes[0])) if is_video or count == 1 else f"{count} images",
        lambda model, dtype: functools.partial(run_processor, model, images, dtype),
        lambda model: run_processor(model, [images[0].cpu()], torch.float32),
    )


def _make_subjects(names: Any, build: Callable[[str], Any], draw: Callable[..., Any]) -> dict[str, Subject]:
    return {name: Subject(functools.partial(build, name), functools.partial(draw, name)) for name in names}


SUBJECTS = (
    _make_subjects(vae.MODELS, lambda name: vae.build_model(vae.MODELS[name], DEVICE), _draw_vae_workloads)
    | _make_subjects(asr.ENCODERS, lambda name: asr.build_encoder(asr.ENCODERS[name].build), _draw_speech_workloads)
    | _make_subjects(processor.STOCK_PROCESSORS, processor.build_processor, _draw_processor_workloads)
)


class Comparison(NamedTuple):
    """By variant. `failures` names those that raised, as when they are out of memory."""

    dtype_name: str
    measurements: dict[str, Measurement]
    failures: list[str]


def measure_workload(model: Any, workload: Workload, options: argparse.Namespace) -> Iterator[Comparison]:
    is_module = isinstance(model, torch.nn.Module)
    cast_model = functools.partial(vae.cast_model, model) if is_module else lambda dtype: model
    reference = None
    if options.error:
        try:
            reference = compute_reference(lambda: workload.run_reference(cast_model(torch.float32)))
        except torch.OutOfMemoryError:
            print(f"{workload.label}: the reference is out of memory", file=sys.stderr)
    for dtype_name in options.dtype:
        dtype, measurements, failures = getattr(torch, dtype_name), {}, []
        call = workload.bind_call(cast_model(dtype), dtype)
        for name in ["stock"] * options.stock + ["compile"] * (options.compile and is_module) + ["avkernels"]:
            try:
                with apply_variant(name, model, None if is_module or dtype == torch.float32 else dtype):
                    repeats = 3 if name == "avkernels" else 1  # the median leaves out the call that a VAE records
                    measurements[name] = measure_call(call, reference, repeats, options.milliseconds / 1e3)
            except Exception as error:
                traceback.print_exc()
                failures.append(f"{name}: {type(error).__name__}")
        yield Comparison(dtype_name, measurements, failures)


def make_cells(
    measurements: dict[str, Measurement], failures: list[str], usual: Measurement | None = None
) -> dict[str, Any]:
    """`usual` is the accelerated model's measurement on a tenth of the job."""
    cells: dict[str, Any] = {f"{name} ms": 1e3 * each.seconds for name, each in measurements.items()}
    ours, results = measurements.get("avkernels"), list(failures)
    for name, baseline in measurements.items():
        if ours is not None and baseline is not ours:
            cells[f"x {name}"] = baseline.seconds / ours.seconds
            results += [f"slower than {name}"] * (ours.seconds > (1 + _TIMING_NOISE) * baseline.seconds)
    for column, field, style in (("GiB", "gibibytes", ".2f"), ("error", "error", ".1e")):
        values = [getattr(measurements.get(name), field, None) for name in ("stock", "avkernels")]
        cells[column] = " → ".join("-" if value is None else format(value, style) for value in values)
    if ours is not None and usual is not None:
        ratios = [ours.seconds / usual.seconds, *([ours.gibibytes / usual.gibibytes] if usual.gibibytes else [])]
        cells["growth"] = ", ".join(f"{ratio:.1f}" for ratio in ratios)
        results += ["slower than ten usual jobs"] * (ratios[0] > _MAX_GROWTH)
    return cells | {"result": ", ".join(results) or "ok"}


def measure_model(name: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    gc.collect()  # the previous model may be in a reference cycle, and would count in this one's memory
    try:
        model = SUBJECTS[name].build()
    except (ImportError, AttributeError) as error:
        yield {"model": name, "result": f"not installed: {error}"}
        return
    ours: dict[tuple[str, int, str], Measurement | None] = {}
    for size in options.size:
        torch.manual_seed(options.seed)
        for index, workload in enumerate(SUBJECTS[name].draw_workloads(random.Random(f"{name} {options.seed}"), size)):
            for dtype_name, measurements, failures in measure_workload(model, workload, options):
                ours[size, index, dtype_name] = measurements.get("avkernels")
                usual = ours.get(("usual", index, dtype_name)) if size == "tenfold" else None
                row = {"model": name, "size": size, "job": workload.label, "dtype": dtype_name}
                yield row | make_cells(measurements, failures, usual)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [name for name in SUBJECTS if name.startswith("tiny") != ON_GPU]
    parser.add_argument("--model", nargs="+", choices=list(SUBJECTS), default=names, metavar="NAME", help="%(choices)s")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a new one")
    parser.add_argument("--size", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--dtype", nargs="+", choices=vae.DTYPE_NAMES, default=["float32", "bfloat16"])
    parser.add_argument("--stock", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile of each stock nn.Module")
    parser.add_argument("--error", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--milliseconds", type=float, default=300, help="the minimum duration of each timing")
    return parser


@torch.no_grad()
def main(arguments: list[str] | None = None) -> list[dict[str, Any]]:
    options, rows = make_parser().parse_args(arguments), []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "avkernels")
        for name in options.model:
            for row in measure_model(name, options):
                rows.append(row)
                print(*row.values(), sep=" | ", file=sys.stderr, flush=True)
    print(torch.cuda.get_device_name() if ON_GPU else "CPU", f"seed {options.seed}", sep=", ")
    columns = dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row)
    print(tabulate([columns | row for row in rows], "keys", "github", floatfmt=".2f"))
    return rows


if __name__ == "__main__":
    sys.exit(any("slower" in row["result"] or "avkernels:" in row["result"] for row in main()))
