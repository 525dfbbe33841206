"""How a host describes its classes to `accelerate`, and the table of those classes."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.nn.class_info import Query
from avkernels.nn.layer_check import Inspection, LayerSpec, get_class_path

# Modules of `avkernels.integrations.hosts`, each with a `PATCHES` tuple. None imports its host.
HOST_MODULES = (
    "diffusers.cogvideox",
    "diffusers.cosmos",
    "diffusers.dc_ae",
    "diffusers.hunyuan_image",
    "diffusers.hunyuan_refiner",
    "diffusers.hunyuan_video",
    "diffusers.hunyuan_video15",
    "diffusers.image",
    "diffusers.kandinsky",
    "diffusers.kvae",
    "diffusers.ltx",
    "diffusers.ltx_upsampler",
    "diffusers.magvit",
    "diffusers.minimax",
    "diffusers.mochi",
    "diffusers.single_convs",
    "diffusers.single_layers",
    "diffusers.single_norms",
    "diffusers.taesd",
    "diffusers.vidtok",
    "diffusers.wan",
    "diffusers.wan_autoencoder",
    "nemo",
    "nemo_encoder",
    "nemo_subsampling",
    "torchaudio",
    "transformers.cohere_layers",
    "transformers.fastspeech2_layers",
    "transformers.gemma4_encoder",
    "transformers.gemma_layers",
    "transformers.gemma_subsampling",
    "transformers.granite_layers",
    "transformers.image_processors",
    "transformers.lasr_layers",
    "transformers.nemotron",
    "transformers.nemotron_encoder",
    "transformers.parakeet_encoder",
    "transformers.phi4_layers",
    "transformers.speech",
    "transformers.speech_feed_forward",
    "transformers.video_processors",
    "transformers.wav2vec2_encoders",
)
# Hosts whose classes have no fixed module path, or no recorded source. Each has `recognize_class(cls)`.
RECOGNIZING_MODULES = ("wan.comfyui", "wan.original")


class Context(NamedTuple):
    """What fused code knows about one call."""

    dtype: torch.dtype | None  # the `dtype` argument of `accelerate`
    tensors: list[Tensor]  # the weights and buffers of the bypassed layers, in the order of the spec
    fallback_blocks: list[Any]  # the submodules that fused code must call
    inspect_item: Callable[..., Any] = lambda item, is_single=False: None  # see `Inspection`
    rewrite_steps: Callable[[Any], Any] | None = None  # applied by a VAE's coder, for a stream
    inspection: Inspection | None = None  # the walk that accepted the call, without which it is not recorded

    def is_fallback_block(self, module: Any) -> bool:
        return any(module is block for block in self.fallback_blocks)


class Sample(NamedTuple):
    """A small instance on the CPU. `call(method)` exercises a bound method and returns tensors in any nesting."""

    instance: Any
    call: Callable[[Callable[..., Any]], Any]


@dataclass(frozen=True, eq=False)
class Method:
    """The fused form of one method.

    | field | meaning |
    |---|---|
    | `run(context, instance, ...)` | returns the result, or NotImplemented before any side effect |
    | `spec` | what `run` bypasses; None if it bypasses nothing |
    | `build_samples(host_class)` | the samples on which `run` is compared with host source that was never tested |
    | `accepts(instance, ...)` | a cheap test of the arguments; by default `eligibility.accepts_tensors` |
    | `tolerance` | of that comparison, relative to the largest expected value |
    | `check_defaults(instance)` | for the report: why `run` declines a call with default arguments, or None |
    | `is_active()` | tested before the arguments, for a method that usually runs its original code |
    | `shortcut(instance, ...)` | called before any test; it makes its own, and returns as `run` does |
    | `is_replayable` | `run` changes no argument and no attribute, so `call_replay` may record it |

    `build_samples` is None for a method that runs only inside another, whose samples cover it.
    """

    run: Callable[..., Any]
    spec: LayerSpec | None
    build_samples: Callable[[Any], Iterable[Sample]] | None = lambda host_class: ()
    accepts: Callable[..., bool] | None = None
    tolerance: float = 1e-4
    is_active: Callable[[], bool] | None = None
    check_defaults: Callable[[Any], str | None] = lambda instance: None
    shortcut: Callable[..., Any] | None = None
    is_replayable: bool = False
    parameter_names: tuple[str, ...] = field(init=False)
    required_count: int = field(init=False)
    takes_any_keyword: bool = field(init=False)
    takes_any_positional: bool = field(init=False)

    def __post_init__(self) -> None:
        parameters = list(inspect.signature(self.run).parameters.values())[2:]
        named = [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        object.__setattr__(self, "parameter_names", tuple(parameter.name for parameter in named))
        object.__setattr__(self, "required_count", sum(parameter.default is parameter.empty for parameter in named))
        kinds = {parameter.kind for parameter in parameters}
        object.__setattr__(self, "takes_any_keyword", inspect.Parameter.VAR_KEYWORD in kinds)
        object.__setattr__(self, "takes_any_positional", inspect.Parameter.VAR_POSITIONAL in kinds)


class StreamMethod(NamedTuple):
    """One direction of a VAE whose chunks match the whole clip. A clip starts with a single frame.

    | field | meaning |
    |---|---|
    | `whole_clip_method` | the method whose spec covers the fused stream |
    | `get_frames_per_latent(vae)` | the input frames that each later latent frame takes |
    | `can_fuse(context, vae, x)` | whether fused code takes this input |
    | `run_chunk(context, vae, x, state, is_first)` | the output; without a context, the host's, of one latent |
    | `get_patch_size(vae)` | the side of the squares of pixels in the channels of a decoder's `run_chunk` |
    | `prepare_model(vae)` | what the host does before each call, such as loading offloaded weights |
    | `get_coder(vae)` | the submodule that has `whole_clip_method`, if it is not the VAE |
    | `get_refusal(vae)` | why this instance's chunks would not match, or None |
    | `has_host_code`, `clamps` | whether `run_chunk` works without a context, and frames are clamped to [-1, 1] |
    """

    whole_clip_method: str
    get_frames_per_latent: Callable[[Any], int]
    count_input_channels: Callable[[Any], int]
    count_caches: Callable[[Any], int]
    can_fuse: Callable[[Context, Any, Tensor], bool]
    run_chunk: Callable[..., Tensor]
    get_patch_size: Callable[[Any], int] = lambda vae: 1
    prepare_model: Callable[[Any], None] = lambda vae: None
    get_coder: Callable[[Any], Any] | None = None
    get_refusal: Callable[[Any], str | None] = lambda vae: None
    has_host_code: bool = True
    clamps: bool = True


@dataclass(frozen=True, eq=False)
class Patch:
    """The fused methods of the class `target`, given as "module.path.Class".

    `get_warning(instance, dtype)` is called once, by `accelerate`, and names what limits the gain. `argument_specs`
    are the classes of arguments whose methods fused code bypasses. Their source must be that of a tested release.
    `shared_methods` are those that all ranks of a process group call with the same first argument. The fused ones
    among them split it. `streams` has the keys "decode" and "encode". A patch with `is_layer` is not reported
    inside a module that has a reported patch. One with a `parent_package` applies only to the layers that it `selects`,
    inside a module of that package and in none with a reported patch, unless that `keeps_single_layers` for the calls
    that it declines. `describe_hooked_weight` is as in `Inspection`.
    """

    target: str
    methods: Mapping[str, Method]
    get_warning: Callable[[Any, torch.dtype | None], str | None] | None = None
    is_reported: bool = True
    argument_specs: tuple[LayerSpec, ...] = ()
    shared_methods: tuple[str, ...] = ()
    streams: Mapping[str, StreamMethod] = field(default_factory=dict)
    takes_float8: bool = False
    is_layer: bool = False
    parent_package: str | None = None
    selects: Callable[[Any], bool] = lambda layer: True
    keeps_single_layers: bool = False
    describe_hooked_weight: Callable[[Any, LayerSpec], Tensor | None] | None = None
    queries: dict[str, Query] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        for name, method in self.methods.items():
            if (spec := method.spec) is not None:
                # Fused code reads the instance's own tensors without its `__getattr__`.
                methods = (*spec.methods, "__getattr__") if spec.tensor_names else spec.methods
                self.queries[name] = Query(spec.query.package, methods, spec.delegated, name)


def index_patches(patches: Iterable[Patch]) -> dict[str, Patch]:
    table: dict[str, Patch] = {}
    for patch in patches:
        if table.setdefault(patch.target, patch) is not patch:
            raise ValueError(f"two patches have the target {patch.target}")
    return table


@functools.cache
def load_patches() -> dict[str, Patch]:
    """Return every host's patches by target."""
    modules = (importlib.import_module(f"avkernels.integrations.hosts.{name}") for name in HOST_MODULES)
    return index_patches(patch for module in modules for patch in module.PATCHES)


@functools.cache
def _load_recognizers() -> list[Callable[[type], Patch | None]]:
    modules = (importlib.import_module(f"avkernels.integrations.hosts.{name}") for name in RECOGNIZING_MODULES)
    return [module.recognize_class for module in modules]


def find_patch(cls: type) -> Patch | None:
    """Return the patch of `cls` or of its nearest base that has one."""
    for base in cls.__mro__:
        recognized = (recognize_class(base) for recognize_class in _load_recognizers())
        if patch := load_patches().get(get_class_path(base)) or next(filter(None, recognized), None):
            return patch
    return None
