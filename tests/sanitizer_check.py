"""Launch each family of kernels on small ragged shapes, for compute-sanitizer, and check that repeats give equal bits.

python -m tests.sanitizer_check --repeats 1000
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
compute-sanitizer --tool memcheck --report-api-errors no python -m tests.sanitizer_check
"""

import argparse
import sys
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

import avkernels
from avkernels import GroupNorm, RMSNorm
from avkernels.cli.samples import SAMPLES, TensorFactory
from avkernels.dispatch.conv.im2col import should_use_im2col
from avkernels.ops import vae_blocks, vae_passes
from avkernels.ops.distance_scores import score_distances
from avkernels.ops.linear import apply_layer_norm, apply_linear
from avkernels.ops.masked_attention import attend_with_mask
from avkernels.ops.norm_conv3d_norm import norm_conv3d_norm
from avkernels.ops.operator import override_config
from avkernels.ops.scaled import scaled_conv3d, scaled_norm_silu
from avkernels.ops.strided_conv3d import strided_conv3d
from avkernels.ops.subsampling import subsample_frames
from avkernels.ops.vae_layers import temporal_attention
from tests.conv3d.variants import VARIANTS, is_specialized, make_variant_call, override_tile_config

FACTORY = TensorFactory(torch.bfloat16, torch.device("cuda"), channels_last=True)
make_normal, make_video = FACTORY.make_normal, FACTORY.make_video


def bind_sample(name, *shape, factory=FACTORY, **options):
    function, arguments = SAMPLES[name].build(factory, *shape)
    return partial(function, *arguments, **options)


def add_backward(call):
    inputs = [value.requires_grad_() for value in call.args if isinstance(value, torch.Tensor)]
    return lambda: torch.autograd.grad(call().square().sum(), inputs)


def make_filters(channels, depth=3):
    return make_normal(channels, channels, depth, 3, 3, scale=0.02)


def list_conv_calls():
    yield bind_sample("conv", 2, 40, 72, 3, 11, 19)
    yield bind_sample("conv", 1, 40, 72, 3, 11, 19, factory=FACTORY._replace(channels_last=False))
    yield bind_sample("conv", 1, 24, 40, 3, 11, 19, factory=FACTORY._replace(dtype=torch.float32))
    x, weight = make_video(2, 64, 3, 19, 21), make_filters(64)
    yield partial(strided_conv3d, x, weight, leading_padding=0)
    yield partial(strided_conv3d, x, weight, time_stride=2, time_pad="replicate", space_pad="replicate")
    norm = RMSNorm(make_normal(64).float())
    yield partial(avkernels.causal_conv3d_norm, x, weight, None, norm, keep_raw=True, residual=x)
    yield lambda: scaled_conv3d(scaled_norm_silu(x.float(), norm), weight.float(), None, norm, norm, keep_raw=True)


def list_im2col_calls():
    x, weight = make_video(2, 72, 3, 5, 7), make_filters(72)
    with override_config(should_use_im2col, lambda *times: True):
        yield partial(avkernels.causal_conv3d, x, weight, make_normal(72), cache=x[:, :, 1:], residual=x)
        yield partial(avkernels.causal_conv3d, x, weight, causal=False, time_pad="replicate", space_pad="reflect")


def list_tile_calls():
    """One call of each specialized tile, and of the first Winograd tile that stores unaligned rows."""
    variants = [variant.values for variant in VARIANTS]
    unaligned = next(
        (tile, options)
        for tile, options in variants
        if tile.is_winograd and tile.is_channels_first and "odd_width" in options
    )
    for tile, options in [*{tile: options for tile, options in variants if is_specialized(tile)}.items(), unaligned]:
        op, arguments = make_variant_call(tile, options, "cuda")
        with override_tile_config(tile):
            yield partial(op, **arguments)


def list_nested_calls():
    yield bind_sample("norm_conv", 1, 128, 128, 3, 11, 19, algorithm="nested")
    x, norm = make_video(1, 512, 2, 47, 79), RMSNorm(make_normal(512))  # large enough to transform both axes
    yield partial(norm_conv3d_norm, x, norm, make_filters(512), output_norm=norm, output_part="all", algorithm="nested")
    norm = GroupNorm(32, make_normal(128), make_normal(128))
    for frames, depth in ((1, 1), (3, 3)):
        x, weight = make_video(2, 128, frames, 11, 19), make_filters(128, depth)
        yield partial(norm_conv3d_norm, x, norm, weight, output_norm=norm, residual=x, algorithm="nested")


def list_vae_pass_calls():
    voxels = make_normal(2, 3, 5, 7, 64)
    yield partial(vae_passes.unpack_voxels, voxels, voxels, 2, 2, 1)
    yield partial(vae_passes.pack_voxels, make_normal(2, 4, 6, 10, 16), make_normal(2, 4, 6, 10, 32), 2, 2)
    yield partial(vae_passes.pack_voxels, make_normal(2, 4, 6, 10, 24), None, 3, 2, 2)
    for frames in (7, 70):
        yield partial(temporal_attention, make_normal(2, frames, 11, 288), 3, 1e-12)
    yield partial(vae_passes.make_patches, make_normal(2, 3, 3, 12, 28), 4, torch.bfloat16)
    yield partial(vae_passes.make_frames, make_video(2, 12, 3, 5, 7), 2, True, torch.uint8)


def list_vae_block_calls():
    x, bias = make_normal(2, 7, 35, 288), make_normal(288)
    yield partial(vae_blocks.depthwise_conv, x, make_normal(288, 1, 3, 3), bias, bias, True)
    yield partial(vae_blocks.depthwise_conv, x, make_normal(288, 1, 5, 5))
    yield partial(vae_blocks.linear_attention, make_normal(2, 301, 288), make_normal(288, 32), 32, 1e-15)
    yield partial(vae_blocks.time_conv, x, make_normal(288, 288, 3), bias, x, 2)
    yield partial(vae_blocks.time_conv, x.float(), make_normal(40, 288, 2).float(), None, None, 0, 2)
    yield partial(vae_blocks.add_pooled, x, make_normal(2, 14, 70, 144))


def list_speech_calls():
    lengths = torch.tensor([77, 5], device="cuda")
    yield bind_sample("conformer", 2, 77, 128, 7, lengths=lengths)
    yield bind_sample("attention", 2, 77, 2, 64, lengths=lengths)
    yield bind_sample("attention", 1, 201, 1, 128)
    factors, weights = make_normal(2, 1, 77, 160).unbind(), make_normal(2, 160).unbind()
    yield partial(attend_with_mask, make_normal(2, 77, 960), 160, make_normal(2, 1, 77, 77), factors, weights)
    query = make_normal(3, 77, 2, 40)
    yield partial(score_distances, (query, make_normal(2, 40), query[0, :, :1, 0].gt(0).expand(-1, 77).long(), None))
    yield bind_sample("linear", 37, 256, 384)
    yield bind_sample("linear", 1301, 128, 256, activation="silu")
    yield bind_sample("linear", 301, 128, 256, factory=FACTORY._replace(dtype=torch.float32))
    yield bind_sample("attention", 1, 77, 2, 192, factory=FACTORY._replace(dtype=torch.float32))
    yield bind_sample("attention", 2, 77, 2, 64, lengths=lengths, factory=FACTORY._replace(dtype=torch.float32))
    x, norm = make_normal(1, 301, 256), (make_normal(256), make_normal(256), 1e-5)
    yield partial(apply_layer_norm, x, *norm, torch.bfloat16)
    yield partial(apply_linear, x, [make_normal(512, 256)], [None], activation="silu", uses_float8=True, norm=norm)
    filters = make_normal(64, 1, 3, 3), make_normal(64)
    yield partial(subsample_frames, make_normal(2, 77, 21, 1), *filters, *filters, lengths)


def list_training_calls():
    yield add_backward(bind_sample("conv", 2, 40, 72, 3, 11, 19))
    yield add_backward(bind_sample("conv", 1, 64, 64, 3, 11, 24, factory=FACTORY._replace(channels_last=False)))
    yield add_backward(bind_sample("norm", 2, 96, 3, 5, 7))
    yield add_backward(partial(avkernels.norm_silu, make_video(2, 64, 3, 5, 7), GroupNorm(8, make_normal(64))))
    yield add_backward(bind_sample("conformer", 3, 37, 128, 5, lengths=torch.tensor([37, 9, 0], device="cuda")))
    yield add_backward(bind_sample("conformer", 3, 37, 128, 5, bn_momentum=0.1))


def list_resize_calls():
    images = [FACTORY.make_image(*size) for size in ((77, 131), (301, 45), (5, 7))]
    for family, size in (("internvl", 28), ("qwen2_vl", {"shortest_edge": 784, "longest_edge": 6000})):
        processor = avkernels.AnyResProcessor(family, size=size, image_mean=0.5, image_std=0.5)
        yield lambda processor=processor: processor(images)["pixel_values"]


GROUPS = {
    "conv": list_conv_calls,
    "im2col": list_im2col_calls,
    "tiles": list_tile_calls,
    "nested": list_nested_calls,
    "vae_passes": list_vae_pass_calls,
    "vae_blocks": list_vae_block_calls,
    "speech": list_speech_calls,
    "training": list_training_calls,
    "resize": list_resize_calls,
}


def count_changed_repeats(call, repeats):
    def get_bytes():
        tensors = [leaf for leaf in tree_leaves(call()) if leaf is not None]
        return torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])

    expected = get_bytes()
    return int(sum(((get_bytes() != expected).any() for _ in range(repeats)), expected.new_zeros((), dtype=torch.long)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--group", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    parser.add_argument("--repeats", type=int, default=0)
    options, changed_total = parser.parse_args(), 0
    for group in options.group:
        counts = [count_changed_repeats(call, options.repeats) for call in GROUPS[group]()]
        print(f"{group}: {len(counts)} calls, {options.repeats} repeats of each, changed: {counts}", flush=True)
        changed_total += sum(counts)
    return int(changed_total > 0)


if __name__ == "__main__":
    sys.exit(main())
