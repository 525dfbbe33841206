"""Whole speech encoders with random weights: stock transformers, avkernels and, on request, torch.compile.

    python -m perf.asr [parakeet parakeet-16s ...] [--dtype float32] [--compile regional] [--backend triton]
    python -m perf.asr phi4-batch phi4-clip --layers 8    # every encoder has these two jobs

Times are wall times. "graph" replays the accelerated call from a CUDA graph, and "both" compiles the accelerated model.
Errors are relative to the float32 model without TF32, and for float32 to the float64 model.
"""

import argparse
import contextlib
import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from tabulate import tabulate
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import avkernels
from avkernels.cli.models import LAYER_ENCODERS
from perf.ops.base import compute_relative_error, make_normal_tensor
from perf.timing import DEVICE, ON_GPU, capture_graph, measure_peak_bytes, measure_time_and_memory

DTYPE = torch.bfloat16
_CHUNK_MILLISECONDS = 80


class Encoder(NamedTuple):
    """`make_inputs(features, valid)` gives the call's arguments. `frame_rate` is in feature frames per second.

    `feature_count` is None for one of LAYER_ENCODERS.
    """

    build: Callable[[int | None], nn.Module]
    frame_rate: int
    feature_count: int | None = None
    make_inputs: Callable[[Tensor, Tensor], tuple[Tensor, ...]] = lambda features, valid: (features, valid.long())


def _make_builder(
    package: str, class_name: str, config_name: str, depth_key: str = "num_hidden_layers", **settings: Any
) -> Callable[[int | None], nn.Module]:
    def build_model(layer_count: int | None) -> nn.Module:
        code = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
        config = getattr(transformers, config_name)(**settings | ({depth_key: layer_count} if layer_count else {}))
        return getattr(code, class_name)(config)

    return build_model


def _make_variant_builder(package: str, class_name: str) -> Callable[[int | None], nn.Module]:
    return _make_builder(package, class_name, f"{class_name}Config")


def _make_granite(package: str, prefix: str) -> Encoder:
    build = _make_builder(package, f"{prefix}CTCEncoder", f"{prefix}EncoderConfig", "num_layers")
    return Encoder(build, 50, None, lambda features, valid: (features,))


def _make_seamless(package: str, prefix: str) -> Encoder:
    return Encoder(
        _make_builder(package, f"{prefix}SpeechEncoder", f"{prefix}Config", "speech_encoder_layers"), 50, 160
    )


def _build_fastspeech2_decoder(layer_count: int | None) -> nn.Module:
    names = "FastSpeech2ConformerModel", "FastSpeech2ConformerConfig", "decoder_layers"
    return _make_builder("fastspeech2_conformer", *names)(layer_count).get_submodule("decoder")


def _build_torchaudio(layer_count: int | None) -> nn.Module:
    return importlib.import_module("torchaudio").models.Conformer(512, 8, 2048, layer_count or 17, 31)


def _build_nemo(layer_count: int | None) -> nn.Module:
    """FastConformer, with positional arguments."""
    code = importlib.import_module("nemo.collections.asr.modules")
    subsampling = {"subsampling": "dw_striding", "subsampling_factor": 8, "subsampling_conv_channels": 256}
    encoder = code.ConformerEncoder(80, layer_count or 24, 1024, n_heads=8, conv_kernel_size=9, **subsampling)
    encoder.register_forward_pre_hook(
        lambda _, args, kwargs: ((), {"audio_signal": args[0].mT, "length": args[1]}), with_kwargs=True
    )
    return encoder


def _pass_lengths(features: Tensor, valid: Tensor) -> tuple[Tensor, ...]:
    return features, valid.sum(1)


_WAV2VEC2_LARGE: dict[str, Any] = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
}
_WAV2VEC2_LARGE |= {"attn_implementation": "sdpa"}
ENCODERS = {
    "parakeet": Encoder(_make_variant_builder("parakeet", "ParakeetEncoder"), 100, 80),
    "nemotron": Encoder(_make_variant_builder("nemotron_asr_streaming", "NemotronAsrStreamingEncoder"), 100, 80),
    "lasr": Encoder(_make_variant_builder("lasr", "LasrEncoder"), 100),
    "cohere-v2": Encoder(_make_variant_builder("cohere_asr_v2", "CohereAsrV2Encoder"), 100),
    "wav2vec2-bert": Encoder(_make_builder("wav2vec2_bert", "Wav2Vec2BertModel", "Wav2Vec2BertConfig"), 50, 160),
    "wav2vec2-conformer": Encoder(
        _make_builder("wav2vec2_conformer", "Wav2Vec2ConformerEncoder", "Wav2Vec2ConformerConfig", **_WAV2VEC2_LARGE),
        *(50, 1024, lambda features, valid: (features, valid)),
    ),
    "seamless": _make_seamless("seamless_m4t", "SeamlessM4T"),
    "seamless-v2": _make_seamless("seamless_m4t_v2", "SeamlessM4Tv2"),
    "granite-speech": _make_granite("granite_speech", "GraniteSpeech"),
    "granite-speech-plus": _make_granite("granite_speech_plus", "GraniteSpeechPlus"),
    "granite-speech5": Encoder(_make_variant_builder("granite_speech5", "GraniteSpeech5Encoder"), 50),
    "gemma3n": Encoder(
        _make_builder("gemma3n", "Gemma3nAudioEncoder", "Gemma3nAudioConfig", "conf_num_hidden_layers"),
        *(100, None, lambda features, valid: (features, ~valid)),
    ),
    "gemma4-audio": Encoder(
        _make_builder("gemma4", "Gemma4AudioModel", "Gemma4AudioConfig"),
        *(100, None, lambda features, valid: (features, valid)),
    ),
    "phi4": Encoder(
        _make_builder("phi4_multimodal", "Phi4MultimodalAudioModel", "Phi4MultimodalAudioConfig", "num_blocks"),
        *(100, None, lambda features, valid: (features, valid)),
    ),
    "fastspeech2": Encoder(_build_fastspeech2_decoder, 86, None, lambda features, valid: (features, valid[:, None])),
    "torchaudio": Encoder(_build_torchaudio, 25, 512, _pass_lengths),
    "nemo": Encoder(_build_nemo, 100, 80, _pass_lengths),
}


class Job(NamedTuple):
    """The lengths are spread evenly from `shortest` to `longest` seconds, and the batch is masked."""

    encoder: str
    batch: int
    shortest: float
    longest: float
    dtype: torch.dtype | None = None  # of `accelerate`


JOBS = {
    "parakeet": Job("parakeet", 32, 30, 30),
    "parakeet-ragged": Job("parakeet", 32, 1, 40),
    "parakeet-16s": Job("parakeet", 32, 16, 16),
    "parakeet-16s-float8": Job("parakeet", 32, 16, 16, torch.float8_e4m3fn),
    "parakeet-clip": Job("parakeet", 1, 8, 8),
    "wav2vec2-bert": Job("wav2vec2-bert", 8, 30, 30),
    "wav2vec2-bert-ragged": Job("wav2vec2-bert", 12, 2, 20),
    "granite-speech": Job("granite-speech", 8, 30, 30),
    "gemma3n": Job("gemma3n", 16, 30, 30),
}
ENCODER_JOBS = {
    f"{name}-{size}": Job(name, *sizes)
    for name in ENCODERS
    for size, sizes in (("batch", (8, 10, 20)), ("clip", (1, 8, 8)))
}
STREAM_JOB, HOUR_JOB = "nemotron-stream", "parakeet-hour"


def randomize_norms(module: nn.Module) -> None:
    """Default scales, shifts and statistics would hide one that is dropped."""
    for name, tensor in module.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5) if name.endswith(("weight", "running_var")) else tensor.normal_(0, 0.1)


def build_encoder(
    build: Callable[[int | None], nn.Module], layer_count: int | None = None, dtype: torch.dtype = DTYPE
) -> nn.Module:
    with DEVICE:
        encoder = build(layer_count).to(DEVICE, dtype).eval()
    for module in encoder.modules():
        if isinstance(module, nn.LayerNorm | nn.BatchNorm1d):
            randomize_norms(module)
    for name, weight in encoder.named_parameters():
        if "pos_bias" in name:  # FastSpeech2 leaves these uninitialized
            weight.data.normal_(0, 0.1)
    return encoder


@functools.lru_cache(2)
def build_models(name: str, layer_count: int | None, dtype: torch.dtype) -> tuple[nn.Module, nn.Module]:
    """Return the stock model and an accelerated copy."""
    stock = build_encoder(ENCODERS[name].build, layer_count, dtype)
    avkernels.accelerate(accelerated := copy.deepcopy(stock))
    return stock, accelerated


def compile_model(model: nn.Module, scope: str) -> Callable[..., Any]:
    """Return a compiled copy. "regional" compiles each layer, which share one graph, and the modules beside them."""
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    if scope == "whole":
        return torch.compile(model, dynamic=False)
    stacks = [
        (parent, child) for parent in model.modules() for child in parent.children() if type(child) is nn.ModuleList
    ]
    parent, layers = max(stacks, key=lambda pair: sum(weight.numel() for weight in pair[1].parameters()))
    for module in (*layers.children(), *[child for child in parent.children() if child is not layers]):
        if any(module.children()):
            module.compile(dynamic=False)
    return model


@functools.cache
def count_features(encoder: Encoder) -> int:
    if encoder.feature_count is not None:
        return encoder.feature_count
    with torch.device("meta"):
        model = encoder.build(1)
    return LAYER_ENCODERS[type(model).__name__].count_features(model)


def make_inputs(job: Job, dtype: torch.dtype = DTYPE) -> tuple[Tensor, ...]:
    encoder = ENCODERS[job.encoder]
    lengths = torch.linspace(job.longest, job.shortest, job.batch, device=DEVICE) * encoder.frame_rate
    is_valid = torch.arange(int(job.longest * encoder.frame_rate), device=DEVICE) < lengths[:, None]
    return encoder.make_inputs(make_normal_tensor((*is_valid.shape, count_features(encoder)), DEVICE, dtype), is_valid)


def measure_milliseconds(call: Callable[[], Any], repeats: int = 7) -> float:
    call()
    return 1e3 * measure_time_and_memory(call, repeats, ON_GPU)[0]


class Float64Mode(TorchDispatchMode):
    """Computes in float64 what the code casts to float32, as Gemma's attention and the RMS norms do."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda value: torch.float64 if value is torch.float32 else value, (args, kwargs or {}))
        return function(*args, **kwargs)


def measure_errors(models: tuple[nn.Module, ...], inputs: tuple[Tensor, ...]) -> list[float]:
    x, *masks = inputs
    dtype = torch.float64 if x.dtype == torch.float32 else torch.float32
    exact_model = copy.deepcopy(models[0]).to(dtype)
    with Float64Mode() if dtype == torch.float64 else torch.backends.cudnn.flags(True, allow_tf32=False):
        expected = exact_model(x.to(dtype, copy=True), *masks)[0]
    outputs = [model(inputs[0].clone(), *inputs[1:])[0] for model in models]
    return [compute_relative_error(y, expected) for y in outputs]


def measure_job(name: str, options: argparse.Namespace) -> dict[str, Any]:
    job = (ENCODER_JOBS | JOBS)[name]
    job = job if ON_GPU else job._replace(batch=2, shortest=0.5, longest=1)
    models, inputs = build_models(job.encoder, options.layers, options.dtype), make_inputs(job, options.dtype)
    stock, accelerated = models
    avkernels.accelerate(accelerated, dtype=job.dtype)
    row: dict[str, Any] = {"job": f"{name}, {job.batch} x {job.shortest:g} to {job.longest:g} s"}
    for label, model in {"stock": stock, "avkernels": accelerated}.items():
        row[f"{label} ms"] = measure_milliseconds(functools.partial(model, *inputs), 3 if model is stock else 7)
    row["x stock"] = row["stock ms"] / row["avkernels ms"]
    if ON_GPU and name == "parakeet-clip":
        row["graph ms"] = measure_milliseconds(capture_graph(lambda: accelerated(*inputs)))
    for label, model in {"compile": stock, "both": accelerated}.items() if options.compile else ():
        torch.compiler.reset()
        row[f"{label} ms"] = measure_milliseconds(functools.partial(compile_model(model, options.compile), *inputs))
    return row | {"errors": " → ".join(f"{error:.2e}" for error in measure_errors(models, inputs))}


def measure_stream(batch: int, options: argparse.Namespace) -> dict[str, Any]:
    """One chunk of a single encoder frame, with full caches."""
    models, row = (
        build_models("nemotron", options.layers, options.dtype),
        {"job": f"nemotron, {batch} x one 80 ms chunk"},
    )
    config: Any = models[0].config
    chunk = make_normal_tensor((batch, config.subsampling_factor, config.num_mel_bins), DEVICE, options.dtype)
    history = chunk.repeat(1, config.sliding_window, 1)[:, config.subsampling_factor - 1 :]
    times = []
    for model in models:
        output = model(history, num_lookahead_tokens=0, use_cache=True)
        caches = {name: output[name] for name in ("cache" if "cache" in output else "past_key_values", "padding_cache")}
        times.append(
            measure_milliseconds(functools.partial(model, chunk, num_lookahead_tokens=0, use_cache=True, **caches))
        )
    streams = [int(batch * _CHUNK_MILLISECONDS / time) for time in times]
    return row | {"stock ms": times[0], "avkernels ms": times[1], "x stock": times[0] / times[1], "streams": streams}


def measure_recording(seconds: float, options: argparse.Namespace) -> dict[str, Any]:
    """One recording with full context, whose scores stock could not hold in memory."""
    model = build_models("parakeet", options.layers, options.dtype)[1]
    avkernels.accelerate(model)
    call = functools.partial(model, *make_inputs(Job("parakeet", 1, seconds, seconds), options.dtype))
    row = {"job": f"parakeet, 1 x {seconds:g} s", "avkernels ms": measure_milliseconds(call, 1)}
    return row | ({"peak GiB": measure_peak_bytes(call) / 2**30} if ON_GPU else {})


@torch.no_grad()
def main(arguments: list[str] | None = None) -> list[dict[str, Any]]:
    names = [*JOBS, STREAM_JOB, HOUR_JOB]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="job", help=f"of {', '.join(names)}; all by default")
    parser.add_argument("--layers", type=int, default=None if ON_GPU else 1, help="instead of the model's own depth")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--compile", nargs="?", choices=("whole", "regional"), const="whole", help="also torch.compile")
    parser.add_argument("--backend", choices=("triton", "torch"), default=None if ON_GPU else "torch")
    options = parser.parse_args(arguments)
    if unknown := set(options.jobs) - {*names, *ENCODER_JOBS}:
        parser.error(f"unknown job {unknown.pop()}; choose from {', '.join(names)}")
    torch.manual_seed(0)
    options.dtype = getattr(torch, options.dtype)
    rows = []
    with avkernels.use_backend(options.backend) if options.backend else contextlib.nullcontext():
        for name in options.jobs or names:
            if name == STREAM_JOB:
                rows += [measure_stream(batch, options) for batch in ((1, 1024) if ON_GPU else (2,))]
            elif name == HOUR_JOB:
                rows += [measure_recording(seconds, options) for seconds in ((900, 3600) if ON_GPU else (1,))]
            else:
                rows.append(measure_job(name, options))
    print(torch.cuda.get_device_name() if ON_GPU else "CPU", options.dtype, sep=", ")
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))
    return rows


if __name__ == "__main__":
    main()
