"""Run a host's Conformer convolution module on the fused op, given the path of each of its layers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.dispatch.backend import get_forced_backend, has_speech_kernels
from avkernels.dispatch.untraced import call_untraced
from avkernels.integrations.comparison import build_random_module, make_random_input
from avkernels.integrations.eligibility import accepts_tensors
from avkernels.integrations.patch import get_requested_dtype
from avkernels.integrations.registry import Context, Method, Patch, Sample
from avkernels.integrations.speech.stages import get_16_bit_dtype
from avkernels.nn import layer_specs as specs
from avkernels.nn.conformer import needs_original_layers, run_fused_layers
from avkernels.nn.layer_check import LayerSpec, get_child, get_tensor
from avkernels.ops.conformer import ConformerOptions
from avkernels.ops.conformer_stages import StageOptions
from avkernels.ops.validation import ArgumentError, get_autocast_dtype

SAMPLE_CHANNELS, SAMPLE_FRAMES = 16, 12
# Of x. Below these, the staged op takes the host longer than the original code takes the GPU.
_MIN_STAGED_ELEMENTS, _MIN_TRAINING_ELEMENTS = 10 * 2**20, 11 * 2**19
_MIN_FLOAT32_ELEMENTS = 2**21


@dataclass(frozen=True)
class ConvModuleLayout:
    """The dotted path of each stage's submodule, or None for a stage that is absent.

    `get_padding(module)` returns the frames that the forward adds before the depthwise layer adds its own.
    `count_dropped_frames(module)` returns those that it drops from the end of that layer's output.
    `get_activation(module)` returns the op's name for the activation, or None.
    `is_staged(module)` returns whether inference needs the staged op too. It may be called on any module.
    """

    expand: str
    depthwise: str
    mid_norm: str | None
    project: str
    pre_norm: str | None = None
    dropout: str | None = None
    residual: bool = False
    gate: str = "sigmoid"
    is_staged: Callable[[Any], bool] = lambda module: False
    count_dropped_frames: Callable[[Any], int] = lambda module: 0
    get_padding: Callable[[Any], Any] = lambda module: (0, 0)
    get_activation: Callable[[Any], Any] = lambda module: "silu"

    def check_module(self, module: Any) -> str | None:
        """The `check` of the module's LayerSpec."""
        depthwise = get_child(module, self.depthwise)
        padding = self.get_total_padding(module)
        if padding is None or padding[0] + padding[1] != get_tensor(depthwise, "weight").shape[2] - 1:
            return f"the padding of {self.depthwise} does not keep the length"
        return None

    def run_module(
        self,
        context: Context,
        module: Any,
        x: Tensor,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        *,
        pre_norm: Any = None,
        residual: bool = False,
        row_count: Tensor | None = None,
        limits: Sequence[Tensor] = (),
        glu_biases: Sequence[Tensor] = (),
    ) -> Any:
        """Return the module's output, or (output, next cache) if there is a `cache`.

        `mask` is (B, T), and False where a frame is zero after the GLU. A cache holds (B, K - 1, D) GLU frames.
        `pre_norm` and `residual` are stages that the module's caller would apply. `limits` are those of a StagedCall.
        """
        if x.dim() != 3 or not x.is_floating_point() or (mask is not None and mask.shape != x.shape[:2]):
            return NotImplemented
        paths = (self.pre_norm, self.expand, self.depthwise, self.mid_norm, self.project)
        layers: list[Any] = [get_child(module, path) if path else None for path in paths]
        layers[0], residual = layers[0] if pre_norm is None else pre_norm, residual or self.residual
        activation, dropout = self.get_activation(module), self.dropout and get_child(module, self.dropout)
        options = ConformerOptions(
            pre_norm=_get_norm_option(layers[0]),
            padding=self.get_total_padding(module),
            mid_norm=_get_norm_option(layers[3]),
            activation=activation or "silu",
            residual=residual,
        )
        dtype = get_16_bit_dtype(context.dtype, x)
        dropout_p, stages = dropout.p if dropout and dropout.training else 0, None
        if dropout_p or limits or activation is None or self.gate != "sigmoid":
            stages = StageOptions(
                None, dropout_p, torch.stack([*limits]) if limits else None, self.gate, bool(activation)
            )
        if needs_original_layers(x, layers, context.tensors, dtype or get_autocast_dtype(x), stages, cache):
            return NotImplemented
        keywords: dict[str, Any] = {"mask": mask, "row_count": row_count, "glu_biases": glu_biases}
        try:
            if dtype is None or dtype == x.dtype == get_tensor(layers[1], "weight").dtype:
                return run_fused_layers(x, layers, options, stages, cache=cache, **keywords)
            options, cache = options._replace(residual=False), None if cache is None else cache.to(dtype)
            result = run_fused_layers(x.to(dtype), layers, options, stages, casts_weights=True, cache=cache, **keywords)
        except ArgumentError:
            return NotImplemented
        y = (result if cache is None else result[0]).to(x.dtype)
        y = y + x if residual else y
        return y if cache is None else (y, result[1].to(x.dtype))

    def make_patch(
        self,
        spec: LayerSpec,
        forward: Callable[..., Any],
        build_modules: Callable[[Any], list[nn.Module]],
        make_mask: Callable[[Tensor], Tensor] | None = None,
        call_streaming: Callable[[Any, Callable[..., Any], Tensor], Any] = lambda module, method, x: None,
        prepare_samples: Callable[[nn.Module], None] = lambda modules: None,
    ) -> Patch:
        """`build_modules(host_class)` returns modules of SAMPLE_CHANNELS. `make_mask` converts a (B, T) mask.

        `call_streaming(module, method, x)` returns the outputs and caches of a sample's calls with a cache.
        `prepare_samples(modules)` changes the samples once they have random weights.
        """

        def call_forward(module: Any, method: Callable[..., Tensor]) -> list[Any]:
            x = make_random_input(2, SAMPLE_FRAMES, SAMPLE_CHANNELS)
            is_valid = torch.arange(SAMPLE_FRAMES) < torch.tensor([[SAMPLE_FRAMES], [5]])
            masked = method(x, make_mask(is_valid)) if make_mask else None
            return [method(x), method(x * 1e-3), masked, call_streaming(module, method, x)]

        def build_samples(host_class: Any) -> list[Sample]:
            modules = build_random_module(lambda: nn.ModuleList(build_modules(host_class)))
            prepare_samples(modules)
            return [Sample(module, functools.partial(call_forward, module)) for module in modules]

        return Patch(
            spec.class_path,
            {"forward": Method(forward, spec, build_samples, self._accepts_call)},
            self._get_warning,
            takes_float8=True,
        )

    def get_total_padding(self, module: Any) -> Any:
        """Return (left, right), or None unless the forward pads time alone."""
        depthwise = get_child(module, self.depthwise)
        added, own = self.get_padding(module), depthwise.padding
        if len(added) != 2 or added[0] < 0 or added[1] < 0:
            return None
        if own == "same":
            kernel_size = get_tensor(depthwise, "weight").shape[2]
            left, right = (kernel_size - 1) // 2, kernel_size // 2
        else:
            left = right = 0 if own == "valid" else own if isinstance(own, int) else own[0]
        left, right = added[0] + left, added[1] + right - self.count_dropped_frames(module)
        return None if right < 0 else (left, right)

    def _accepts_call(self, module: Any, /, *args: Any, **kwargs: Any) -> bool:
        """Decline calls that have no kernels, or are too small to hide their launches, before the check of layers."""
        values = *args, *kwargs.values()
        x = next((value for value in values if isinstance(value, Tensor) and value.is_floating_point()), None)
        if not accepts_tensors(x, *values) or x is None:
            return False
        min_elements = _MIN_STAGED_ELEMENTS if self.is_staged(module) else 0
        if module.training or (x.requires_grad and torch.is_grad_enabled()):
            min_elements = _MIN_TRAINING_ELEMENTS
        has_kernels = get_requested_dtype(module) is not None or get_autocast_dtype(x).itemsize == 2
        if not has_kernels and not min_elements:  # the staged op does not take float32
            has_kernels, min_elements = call_untraced(has_speech_kernels, x.device, x.dtype), _MIN_FLOAT32_ELEMENTS
        return (has_kernels and x.numel() >= min_elements) or call_untraced(get_forced_backend) is not None

    def _get_warning(self, module: Any, dtype: torch.dtype | None) -> str | None:
        weight = get_tensor(get_child(module, self.expand), "weight")
        dtype = dtype or weight.dtype
        if dtype == torch.float8_e4m3fn or has_speech_kernels(weight.device, dtype):
            return None
        return (
            f"{dtype} keeps its precision and its original code, except for float32 on a Hopper GPU; load the model in "
            "bfloat16 or float16, or opt in with accelerate(model, dtype=torch.bfloat16)"
        )


def make_depthwise_spec(class_path: str, *variables: str, delegated: tuple[str, ...] = ()) -> LayerSpec:
    """A host's subclass of Conv1d, whose forward also reads the attributes `variables`."""
    base = specs.DEPTHWISE_CONV1D
    return replace(base, class_path=class_path, variables=(*(base.variables or ()), *variables), delegated=delegated)


def get_conv_spec(patches: tuple[Patch, ...], class_path: str) -> LayerSpec | None:
    """Return a module's spec for use in a fused layer, where neither its BatchNorm nor its dropout may train."""
    return _require_inference(next(patch for patch in patches if patch.target == class_path).methods["forward"].spec)


def _require_inference(spec: Any) -> Any:
    if spec is None or not spec.children:
        return {specs.TRAINABLE_BATCH_NORM: specs.BATCH_NORM, specs.TRAINABLE_DROPOUT: specs.DROPOUT}.get(spec, spec)
    children = {name: tuple(map(_require_inference, choices)) for name, choices in spec.children.items()}
    return replace(spec, children=children)


def is_boolean_mask(mask: Any, dimension_count: int) -> bool:
    return isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.dim() == dimension_count


def _get_norm_option(norm: Any) -> Any:
    if norm is None:
        return "none"
    return "affine" if type(norm) is nn.BatchNorm1d else "layer" if type(norm) is nn.LayerNorm else "rms"
