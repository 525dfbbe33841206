"""The encoders and decoders of Wan 2.1, Wan 2.2, Qwen-Image and Qwen-Image 2.1."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.hosts.diffusers.common import build_sample_autoencoder, make_coder_patch
from avkernels.integrations.hosts.diffusers.wan_specs import FAMILIES, Family
from avkernels.integrations.registry import Sample
from avkernels.integrations.vae.wan_coders import run_decoder, run_encoder


def build_sample_autoencoders(family: Family) -> list[Any]:
    return [build_sample_autoencoder(family.autoencoder_path, config) for config in family.sample_configs]


def _build_samples(family: Family, name: str, host_class: type) -> Iterator[Sample]:
    """Each sample streams three chunks, and decodes or encodes one frame without a cache."""

    def stream_chunks(channels: int, method: Callable[..., Tensor]) -> list[Tensor]:
        lengths, size = ([1, 4, 4], 16) if name == "encoder" else ([1, 1, 2], 2)
        first, *later = make_random_input(1, channels, sum(lengths), size, size).split(lengths, 2)
        cache, flags = [None] * 64, {"first_chunk": True} if family.is_wan and name == "decoder" else {}
        outputs = [method(first, **flags), method(first, cache, [0], **flags)]
        return outputs + [method(chunk, cache, [0]) for chunk in later if not family.layout.is_image]

    for vae in build_sample_autoencoders(family):
        coder = getattr(vae, name)
        yield Sample(coder, partial(stream_chunks, coder.conv_in.weight.shape[1]))


PATCHES = [
    make_coder_patch(  # these coders change their `feat_cache` argument
        spec, partial(run, family.layout), partial(_build_samples, family, name), is_shared=True, is_replayable=False
    )
    for family in FAMILIES
    for name, spec, run in (("encoder", family.encoder, run_encoder), ("decoder", family.decoder, run_decoder))
]
