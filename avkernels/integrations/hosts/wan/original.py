"""The classes of the Wan 2.1 and Wan 2.2 repositories, and DiffSynth's, which differ in names and return values."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from avkernels.integrations.comparison import build_random_module, make_random_input
from avkernels.integrations.eligibility import accepts_tensors
from avkernels.integrations.hosts.wan import classes, clips
from avkernels.integrations.hosts.wan.classes import LAYOUT
from avkernels.integrations.patch import is_accelerated_alike
from avkernels.integrations.registry import Context, Method, Patch, Sample
from avkernels.integrations.vae import wan_coders
from avkernels.integrations.vae.clips import patchify_frames
from avkernels.integrations.vae.precision import get_precision_warning
from avkernels.integrations.vae.wan_layer_specs import make_layer_specs
from avkernels.kernels.torch_compat import PLAIN_TENSOR_TYPES
from avkernels.nn.layer_check import LayerSpec, get_class_path


class _Variant(NamedTuple):
    """DiffSynth's coders return `(y, feat_cache, feat_idx)`, and it casts `scale` to the latents' dtype."""

    autoencoder: str
    is_wan_22: bool
    is_diffsynth: bool = False
    encoder: str = "Encoder3d"
    decoder: str = "Decoder3d"
    resampler: str = "Resample"

    def get_class_names(self) -> dict[str, str]:
        """Return this variant's name for each original name."""
        names = (*classes.COMMON_NAMES, "Upsample", *(classes.WAN_22_NAMES if self.is_wan_22 else ()))
        renamed = {"Encoder3d": self.encoder, "Decoder3d": self.decoder, "Resample": self.resampler}
        return {name: name for name in names} | renamed

    def get_patch_size(self) -> int:
        return 2 if self.is_wan_22 else 1


_DIFFSYNTH_VARIANTS = (
    _Variant("VideoVAE_", False, True),
    _Variant("VideoVAE38_", True, True, "Encoder3d_38", "Decoder3d_38", "Resample38"),
)


def _run_coder(variant: _Variant, run: Callable[..., Any], x: Tensor, cache: Any, cursor: Any, *flags: Any) -> Any:
    if type(cache) is not list:  # without a cache, the hosts' coders differ from each other
        return NotImplemented
    y = run(x, cache, cursor, *flags)
    return (y, cache, cursor) if variant.is_diffsynth and y is not NotImplemented else y


def _run_forward(
    variant: _Variant,
    run: Callable[..., Any],
    context: Context,
    coder: Any,
    x: Tensor,
    feat_cache: Any = None,
    feat_idx: Any = None,
) -> Any:
    return _run_coder(variant, partial(run, LAYOUT, context, coder), x, feat_cache, feat_idx)


def _run_wan_22_decoder(
    variant: _Variant,
    context: Context,
    decoder: Any,
    x: Tensor,
    feat_cache: Any = None,
    feat_idx: Any = None,
    first_chunk: bool = False,
) -> Any:
    run = partial(wan_coders.run_decoder, LAYOUT, context, decoder)
    return _run_coder(variant, run, x, feat_cache, feat_idx, first_chunk)


def _build_coder_samples(variant: _Variant, name: str, host_class: type) -> Iterator[Sample]:
    coder = build_random_module(lambda: host_class(**clips.SAMPLE_CONFIG))
    lengths, size = ([1, 4, 4, 4], 16) if name == "encoder" else ([1, 1, 1, 2], 2)
    chunks = make_random_input(1, coder.conv1.in_channels, sum(lengths), size, size).split(lengths, 2)

    def stream_chunks(method: Callable[..., Any]) -> list[Any]:
        """The original code takes the third chunk, which tests that the two read each other's caches."""
        cache, outputs = [None] * 64, []
        for index, chunk in enumerate(chunks):
            flags = {"first_chunk": True} if index == 0 and variant.is_wan_22 and name == "decoder" else {}
            y = (coder.forward if index == 2 else method)(chunk, cache, cursor := [0], **flags)
            if variant.is_diffsynth:
                y, cache, cursor = y
            outputs.append([clips.describe_output(y), cursor])
        return outputs

    yield Sample(coder, stream_chunks)


def _make_coder_patch(variant: _Variant, name: str, spec: LayerSpec) -> Patch:
    run: Callable[..., Any] = partial(_run_forward, variant, getattr(wan_coders, f"run_{name}"))
    if name == "decoder" and variant.is_wan_22:
        run = partial(_run_wan_22_decoder, variant)
    method = Method(run, classes.mark_vendored(spec), partial(_build_coder_samples, variant, name))
    return Patch(spec.class_path, {"forward": method}, get_precision_warning)


def _is_valid_scale(variant: _Variant, scale: Any, x: Tensor) -> bool:
    """`scale` holds the latents' mean and the reciprocal of their standard deviation."""
    if type(scale) not in (list, tuple) or len(scale) != 2:
        return False
    if all(type(value) in PLAIN_TENSOR_TYPES for value in scale):
        return variant.is_diffsynth or all(value.device == x.device for value in scale)
    return not variant.is_diffsynth and all(type(value) in (int, float) for value in scale)


def _broadcast_scale(variant: _Variant, vae: Any, scale: Any, latents: Tensor) -> list[Any]:
    if not isinstance(scale[0], Tensor):
        return scale
    return [(value.to(latents) if variant.is_diffsynth else value).view(1, vae.z_dim, 1, 1, 1) for value in scale]


def _run_decode(variant: _Variant, context: Context, vae: Any, z: Tensor, scale: Any) -> Any:
    if not _is_valid_scale(variant, scale, z):
        return NotImplemented
    mean, inverse_std = _broadcast_scale(variant, vae, scale, z)
    z = z / inverse_std + mean
    if not clips.can_decode(context, vae, z):
        return NotImplemented
    vae.clear_cache()
    return clips.decode_latents(LAYOUT, context, vae, z, variant.get_patch_size())


def _run_encode(variant: _Variant, context: Context, vae: Any, x: Tensor, scale: Any) -> Any:
    patch_size = variant.get_patch_size()
    if not _is_valid_scale(variant, scale, x) or not clips.can_encode(LAYOUT, context, vae, x, patch_size):
        return NotImplemented
    vae.clear_cache()
    latents = clips.encode_means(LAYOUT, context, vae, x, patch_size)
    mean, inverse_std = _broadcast_scale(variant, vae, scale, latents)
    return (latents - mean) * inverse_std


def _build_autoencoder_samples(variant: _Variant, name: str, host_class: type) -> Iterator[Sample]:
    vae = clips.build_sample_autoencoder(host_class, variant.is_wan_22)
    clip, frames = clips.make_sample_clips(name)
    scale = list(make_random_input(2, 4).exp())
    cache_name = "_feat_map" if name == "decode" else "_enc_feat_map"

    def call_method(method: Callable[..., Any]) -> list[Any]:
        """Some copies keep the cache from one call to the next, to stream. They must fail this comparison."""
        vae.clear_cache()
        flags = {"first_chunk": True} if variant.is_wan_22 and name == "decode" else {}
        x = clip[:, :, :1] if name == "decode" else patchify_frames(clip[:, :, :1], variant.get_patch_size())
        getattr(vae, f"{name}r")(x, getattr(vae, cache_name), [0], **flags)
        outputs = clips.describe_output(method(clip, scale))
        if variant.autoencoder != "VideoVAE_":  # whose next call discards the cache that it leaves
            outputs.append(all(entry is None for entry in getattr(vae, cache_name)))
        return [outputs, method(frames, scale if variant.is_diffsynth else [0.5, 2])]

    yield Sample(vae, call_method)
    # With float32 input, the float64 `scale` shows whether the copy casts it. If not, the decoder gets float64.
    is_promoted = name == "decode" and not variant.is_diffsynth
    model = vae if is_promoted else clips.build_sample_autoencoder(host_class, variant.is_wan_22).float()
    yield Sample(model, lambda method: clips.describe_output(method(frames.float(), scale)))


def _make_autoencoder_method(variant: _Variant, name: str, spec: LayerSpec) -> Method:
    def accepts_call(vae: Any, *args: Any, **kwargs: Any) -> bool:
        x = args[0] if args else kwargs["z" if name == "decode" else "x"]
        return is_accelerated_alike(vae, f"{name}r") and accepts_tensors(x)

    run = partial(_run_decode if name == "decode" else _run_encode, variant)
    return Method(run, classes.mark_vendored(spec), partial(_build_autoencoder_samples, variant, name), accepts_call)


@functools.cache
def _make_patches(variant: _Variant, module_name: str, path_items: tuple[tuple[str, str], ...]) -> dict[str, Patch]:
    class_paths, target = dict(path_items), f"{module_name}.{variant.autoencoder}"
    layers = make_layer_specs(class_paths)
    coders, methods = classes.make_coder_specs(class_paths, layers), {}
    for name in ("encode", "decode"):
        # clear_cache, which fused code also calls, counts the convolutions of both coders.
        variables = ("z_dim", "encoder", "decoder", *wan_coders.CACHE_ATTRIBUTES)
        spec = LayerSpec(target, variables=variables, children=clips.make_children(coders, layers.pointwise_conv, name))
        methods[name] = _make_autoencoder_method(variant, name, spec)
    patches = [_make_coder_patch(variant, name, spec) for name, spec in coders.items()]
    patches.append(
        Patch(
            target,
            methods,
            shared_methods=tuple(methods),
            streams=clips.make_streams(LAYOUT, lambda vae: variant.get_patch_size()),
        )
    )
    return {patch.target: patch for patch in patches}


def recognize_class(cls: type) -> Patch | None:
    namespace = classes.get_namespace(cls)
    is_diffsynth, is_wan_22 = "VideoVAE_" in namespace, "Up_ResidualBlock" in namespace
    for variant in _DIFFSYNTH_VARIANTS if is_diffsynth else [_Variant("WanVAE_", is_wan_22)]:
        if cls.__name__ in (variant.autoencoder, variant.encoder, variant.decoder):
            names = variant.get_class_names()
            if classes.has_classes(namespace, names.values()):
                path_items = tuple((key, get_class_path(namespace[name])) for key, name in names.items())
                return _make_patches(variant, cls.__module__, path_items)[get_class_path(cls)]
    return None
