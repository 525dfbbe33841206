"""Streams of the causal coders that have no frame cache in diffusers, and therefore run only as fused code."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from avkernels.integrations.registry import Context, StreamMethod, find_patch
from avkernels.integrations.vae.frame_cache import StreamState
from avkernels.integrations.vae.precision import select_precision
from avkernels.integrations.vae.stream_steps import add_frame_caches
from avkernels.kernels.torch_compat import unwrap_compiled_module


def run_offload_hook(vae: Any) -> None:
    from diffusers.utils.accelerate_utils import apply_forward_hook

    apply_forward_hook(lambda vae: None)(vae)


def make_stream_method(
    direction: str,
    overlap_frames: int,
    get_frames_per_latent: Callable[[Any], int] = lambda vae: 1,
    trim_first_output: Callable[[Any, Any], Tensor] | None = None,
    get_refusal: Callable[[Any], str | None] = lambda coder: None,
) -> StreamMethod:
    """`overlap_frames` is as in `add_frame_caches`. `get_refusal(coder)` says why chunks would not match."""
    coder_name = f"{direction}r"

    def get_coder(vae: Any) -> Any:
        return unwrap_compiled_module(getattr(vae, coder_name))

    def can_fuse(context: Context, vae: Any, x: Tensor) -> bool:
        return not context.fallback_blocks and select_precision(context, vae, x) is not None

    def run_chunk(context: Context, vae: Any, x: Tensor, state: StreamState, is_first: bool) -> Tensor:
        context = context._replace(rewrite_steps=partial(add_frame_caches, state, overlap_frames))
        patch = find_patch(type(coder := get_coder(vae)))
        assert patch is not None
        y = patch.methods["forward"].run(context, coder, x.clone())  # a cache must not be a view of the caller's `x`
        if y is NotImplemented:
            raise ValueError(f"{type(coder).__name__} does not take frames of size {tuple(x.shape[3:])}")
        y = y[0] if isinstance(y, tuple) else y
        return trim_first_output(vae, y) if is_first and trim_first_output else y

    return StreamMethod(
        "forward",
        get_frames_per_latent,
        lambda vae: vae.config.latent_channels if direction == "decode" else vae.config.in_channels,
        lambda vae: len(list(get_coder(vae).modules())),  # at least one for each cache
        can_fuse,
        run_chunk,
        prepare_model=run_offload_hook,
        get_coder=get_coder,
        get_refusal=lambda vae: get_refusal(get_coder(vae)),
        has_host_code=False,
        clamps=False,
    )
