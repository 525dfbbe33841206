"""Run a host's feed-forward module on the fused linear op, given the names of its layers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from avkernels.dispatch.backend import get_forced_backend
from avkernels.integrations.comparison import build_random_module, make_random_input
from avkernels.integrations.patch import get_requested_dtype
from avkernels.integrations.registry import Context, Method, Patch, Sample
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, SAMPLE_FRAMES
from avkernels.integrations.speech.stages import Stages, accepts_inference_call, make_stages, may_need_gradients
from avkernels.nn.class_info import call_untraced
from avkernels.nn.layer_check import LayerSpec, get_child
from avkernels.ops.rowwise import transform_rows
from avkernels.ops.validation import ArgumentError, get_autocast_dtype

_MIN_ROWS = 2048  # below this, the activation's own pass takes less time than the checks
MIN_UNFUSED_ROWS = 10240  # the same, where the activation keeps a pass of its own


@dataclass(frozen=True)
class FeedForwardLayout:
    """`get_activation(module)` returns the op's name for the activation.

    If `is_gated`, the layers in `expand` give the values and then the gates, to which the activation applies.
    """

    expand: str | tuple[str, ...]
    project: str
    get_activation: Callable[[Any], str] = lambda module: "silu"
    pre_norm: str | None = None
    is_gated: bool = False

    def run_module(
        self, stages: Stages, module: Any, x: Tensor, residual: Tensor | None, scale: float, norm: Any = None
    ) -> Tensor:
        """`norm` is a LayerNorm that the caller would apply, in front of a module that has none."""
        norm = norm if self.pre_norm is None else get_child(module, self.pre_norm)
        layers = [get_child(module, name) for name in ((self.expand,) if isinstance(self.expand, str) else self.expand)]
        activation = self.get_activation(module)
        hidden = stages.run_expansion(layers, norm, x, "none" if self.is_gated else activation)
        if self.is_gated:
            hidden = transform_rows(hidden, gate=activation)
        return stages.run_linear([get_child(module, self.project)], hidden, "none", residual, scale)

    def make_patch(self, spec: LayerSpec, build_modules: Callable[[Any], list[nn.Module]]) -> Patch:
        def run_alone(stages: Stages, module: Any, x: Tensor) -> Tensor:
            return self.run_module(stages, module, x, None, 1.0).to(get_autocast_dtype(x))

        return make_feed_forward_patch(
            spec, run_alone, build_modules, min_rows=MIN_UNFUSED_ROWS if self.is_gated else _MIN_ROWS
        )


def make_feed_forward_patch(
    spec: LayerSpec,
    run_module: Callable[[Stages, Any, Tensor], Tensor],
    build_modules: Callable[[Any], list[nn.Module]],
    prepare_samples: Callable[[nn.Module], None] = lambda modules: None,
    min_rows: int = _MIN_ROWS,
) -> Patch:
    """For a module whose layer runs its original code. Calls with fewer than `min_rows` frames run it too.

    `build_modules` and `prepare_samples` are as in ConvModuleLayout.make_patch.
    """

    def run_forward(context: Context, module: Any, x: Tensor) -> Any:
        if x.dim() != 3 or context.fallback_blocks or may_need_gradients(context):
            return NotImplemented
        try:
            return run_module(make_stages(context, x), module, x)
        except ArgumentError:
            return NotImplemented

    def build_samples(host_class: Any) -> list[Sample]:
        modules = build_random_module(lambda: nn.ModuleList(build_modules(host_class)))
        prepare_samples(modules)
        return [Sample(module, _call_forward) for module in modules]

    method = Method(run_forward, spec, build_samples, functools.partial(accepts_large_call, min_rows))
    return Patch(spec.class_path, {"forward": method}, is_reported=False, takes_float8=True)


def accepts_large_call(min_rows: int, module: Any, /, *args: Any, **kwargs: Any) -> bool:
    if len(args) != 1 or not accepts_inference_call(module, *args, **kwargs):
        return False
    is_requested = get_requested_dtype(module) is not None or call_untraced(get_forced_backend) is not None
    return is_requested or args[0].shape[:-1].numel() >= min_rows


def _call_forward(method: Callable[..., Tensor]) -> Tensor:
    return method(make_random_input(2, SAMPLE_FRAMES, SAMPLE_CHANNELS))
