"""One call for each tile config. The options rotate, so that each occurs with each method and each layout."""

import itertools

import pytest
import torch

from avkernels import GroupNorm, RMSNorm, causal_conv3d, causal_conv3d_norm
from avkernels.dispatch.conv.heuristics import list_tile_configs, select_config
from avkernels.ops.operator import override_config
from avkernels.ops.strided_conv3d import strided_conv3d
from tests.conv3d.calls import STRIDED_OPTIONS, make_call

_EITHER_LAYOUT = [
    {"residual": True, "cached": 2},
    {"space_pad": "replicate", "time_pad": "replicate"},
    {"dtype": torch.float16, "cached": 1},
    {"upsample": "space_time", "space_pad": "replicate"},
    {"causal": False, "space_pad": "reflect", "residual": True, "dtype": torch.float16},
]
_CHANNELS_LAST_ONLY = [
    {"norm": "rms", "keep_raw": True, "residual": True},
    {"norm": "rms", "upsample": "space", "cached": 2},
    {"odd_width": True, "residual": True},
]
_GROUP_NORM = {"norm": "group", "space_pad": "replicate", "residual": True}


def is_specialized(tile):
    return tile.is_ping_pong or tile.stacks_columns


def _list_base_variants():
    for is_ncdhw in (False, True):
        options = itertools.cycle(_EITHER_LAYOUT + ([] if is_ncdhw else _CHANNELS_LAST_ONLY))
        for tile in list_tile_configs():
            if tile.is_channels_first == is_ncdhw and tile.stride == 1 and not is_specialized(tile):
                sums_groups = (tile.tile_n, tile.tile_k) == (128, 32) and tile.accumulator_count == 128
                yield pytest.param(
                    tile, _GROUP_NORM if sums_groups else next(options), id=f"{tile.method} {tile}".replace(" ", "-")
                )


def _list_unaligned_ncdhw_variants():
    """Each NCDHW tile again, on rows that TMA cannot store."""
    options = itertools.cycle([{}, *(each for each in _EITHER_LAYOUT if "upsample" not in each)])
    for tile in list_tile_configs():
        if tile.is_channels_first:
            chosen = next(options) | {"odd_width": True}
            chosen["residual"] = tile.accumulator_count <= 128 and (tile.is_winograd or "residual" in chosen)
            yield pytest.param(tile, chosen, id=f"{tile.method} {tile} unaligned".replace(" ", "-"))


def _list_unaligned_ndhwc_variants():
    """Each channels-last tile again, with channels that make no whole vectors."""
    options = itertools.cycle([{}, *_EITHER_LAYOUT])
    for tile in list_tile_configs():
        if not tile.is_channels_first and tile.tile_n % 16 == 0 and tile.stride == 1 and not is_specialized(tile):
            chosen = next(options) | {"odd_channels": True}
            yield pytest.param(tile, chosen, id=f"{tile.method} {tile} unaligned".replace(" ", "-"))


def _list_specialized_variants():
    """The tiles that serve few kinds of layer, with the options of those layers."""
    centered_upsampler = {"upsample": "space", "causal": False, "residual": True}  # the last frame skips a last pass
    option_sets = {
        ("stacked", 8): _EITHER_LAYOUT[:2],
        ("winograd", 96): [_CHANNELS_LAST_ONLY[0], _EITHER_LAYOUT[4]],
        ("direct", 96): [_CHANNELS_LAST_ONLY[1], centered_upsampler],
        ("direct", 192): [_EITHER_LAYOUT[0], centered_upsampler],
    }
    for tile in filter(is_specialized, list_tile_configs()):
        for index, options in enumerate(option_sets[tile.method, tile.tile_n]):
            yield pytest.param(tile, options, id=f"{tile.method} {tile} {index}".replace(" ", "-"))


def _list_strided_variants():
    tiles = (tile for tile in list_tile_configs() if tile.stride == 2)
    for tile, options in zip(tiles, itertools.cycle(STRIDED_OPTIONS.values())):
        yield pytest.param(tile, options, id=str(tile).replace(" ", "-"))


VARIANTS = [
    *_list_strided_variants(),
    *_list_base_variants(),
    *_list_unaligned_ncdhw_variants(),
    *_list_unaligned_ndhwc_variants(),
    *_list_specialized_variants(),
]


def override_tile_config(tile):
    return override_config(select_config, lambda problem: select_config.default(problem, [tile]))


def make_variant_call(tile, options, device):
    """The op and its arguments: ragged in every axis, with more work items than a GPU has multiprocessors."""
    options = dict(options)
    norm, odd_width = options.pop("norm", None), options.pop("odd_width", False)
    dtype = options.pop("dtype", torch.bfloat16)
    width = 75 if odd_width or not tile.is_channels_first else 72
    out_channels = tile.tile_n if norm else tile.tile_n + (11 if options.pop("odd_channels", False) else 8)
    out_channels = 3 if tile.stacks_columns else out_channels
    shape = (
        2,
        tile.tile_k + 8,
        out_channels,
        11 if tile.is_stacked else 5,
        69,
        tile.stride * width + 1 - tile.stride,
    )
    call = make_call(shape, dtype, device, channels_last=not (tile.is_channels_first or odd_width), **options)
    if not norm:
        return strided_conv3d if tile.stride == 2 else causal_conv3d, call
    scale = torch.linspace(0.5, 1.5, out_channels, dtype=dtype, device=device)
    norm = RMSNorm(scale) if norm == "rms" else GroupNorm(out_channels // 4, scale, scale - 1)
    return causal_conv3d_norm, call | {"norm": norm}
