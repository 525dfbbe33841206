"""The attention kernel and its launcher. A persistent CTA computes work tiles of 128 queries of one head.

| warps | role | waits for | signals |
|---|---|---|---|
| 0-3, 4-7 | two consumer warpgroups, of 64 queries each | keys, positions and values full | those stages empty |
| 8 | the producer: TMA copies of 64 keys, 64 rows of positions and 64 values a step | empty | full |

The warpgroups share every stage and are not otherwise synchronised, so one's softmax overlaps the other's products.
The queries pass through the stages of the positions, and arrive while the previous work tile ends.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.attention.config import (
    BOX_CHANNELS,
    ROW_BYTES,
    TILE_KEYS,
    TILE_QUERIES,
    WARPGROUP_QUERIES,
    Addresses,
    AttentionSpec,
    Geometry,
    Strides,
)
from avkernels.kernels.hopper.attention.consumer import Consumer
from avkernels.kernels.hopper.attention.padding import launch_padding_kernel
from avkernels.kernels.hopper.attention.position_scores import WARP_BUFFER_BYTES
from avkernels.kernels.hopper.attention.schedule import QUERY_TILES, WorkTile, count_work_tiles, get_work_tile
from avkernels.kernels.hopper.attention.stages import OperandStages
from avkernels.kernels.hopper.common import tma
from avkernels.kernels.hopper.common.arithmetic import get_warp_index, select_value
from avkernels.kernels.hopper.common.conversions import DTYPES
from avkernels.kernels.hopper.common.copies import make_pointer
from avkernels.kernels.hopper.common.pipeline import Pipeline, sync_barrier_init
from avkernels.kernels.hopper.common.placeholders import make_fake_fields, make_fake_strided_tensor
from avkernels.kernels.hopper.common.tile_scheduler import count_persistent_ctas, get_work_range
from avkernels.kernels.hopper.spec import VECTOR_BYTES

_CONSUMER_WARPS = 8
_THREADS = 384
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240
_POSITION_STAGES = 5
_FIRST_POSITION_TILES = 3  # the two warpgroups' first two blocks


def make_entry(spec: AttentionSpec) -> tuple[Callable[..., None], tuple[Any, ...]]:
    @cute.jit
    def launch_attention(
        output: cute.Tensor, addresses: Addresses, strides: Strides, geometry: Geometry, scale: Float32, stream: Any
    ) -> None:
        _launch_kernel(spec, addresses, strides, geometry, scale, stream)
        if addresses.padding_weights != 0:
            launch_padding_kernel(spec, addresses, strides, geometry, stream)

    fields = make_fake_fields(Addresses, Int64), make_fake_fields(Strides, Int64), make_fake_fields(Geometry, Int32)
    return launch_attention, (make_fake_strided_tensor(spec.dtype, 4), *fields, Float32(0))


def _launch_kernel(
    spec: AttentionSpec, addresses: Addresses, strides: Strides, geometry: Geometry, scale: Any, stream: Any
) -> None:
    def make_tensor_map(address: Int64, outer_sizes: tuple[Any, ...], outer_strides: tuple[Any, ...]) -> Any:
        base, sizes = make_pointer(address, DTYPES[spec.dtype], 16), (spec.head_size, geometry.head_count, *outer_sizes)
        box = (BOX_CHANNELS, 1, TILE_KEYS, 1)[: len(sizes)]
        return tma.make_tensor_map(base, sizes, outer_strides, box, ROW_BYTES)

    is_packed, sizes = addresses.offsets != 0, (geometry.frame_count, geometry.batch_extent)
    # A box of queries may end past its utterance, so packed ones are addressed by row, which TMA bounds.
    query_sizes = select_value(is_packed, sizes[1], sizes[0]), select_value(is_packed, 1, sizes[1])
    query = make_tensor_map(
        addresses.query, query_sizes, (strides.query_head, strides.query_frame, strides.query_batch)
    )
    key = make_tensor_map(addresses.key, sizes, (strides.key_head, strides.key_frame, strides.key_batch))
    value = make_tensor_map(addresses.value, sizes, (strides.value_head, strides.value_frame, strides.value_batch))
    positions = make_tensor_map(
        addresses.positions, (geometry.position_count,), (strides.position_head, strides.position_row)
    )
    cta_count = count_persistent_ctas(count_work_tiles(geometry), geometry.multiprocessors)
    attention_kernel(spec, query, key, value, positions, addresses, strides, geometry, scale).launch(
        grid=(cta_count, 1, 1), block=(_THREADS, 1, 1), min_blocks_per_mp=1, stream=stream, use_pdl=True
    )


@cute.kernel
def attention_kernel(
    spec: cutlass.Constexpr,
    query: tma.TensorMap,
    key: tma.TensorMap,
    value: tma.TensorMap,
    position: tma.TensorMap,
    addresses: Addresses,
    strides: Strides,
    geometry: Geometry,
    scale: Float32,
) -> None:
    smem, warp = cutlass.memory.SmemAllocator(), get_warp_index()
    operands = _allocate_operands(smem, spec, (key, value, position))
    score_buffers = smem.allocate(_CONSUMER_WARPS * WARP_BUFFER_BYTES, VECTOR_BYTES).toint()
    if cute.arch.thread_idx()[0] == 0:
        _init_barriers(*operands)
    sync_barrier_init()
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    first, stop, stride = get_work_range(count_work_tiles(geometry))
    key_tiles, position_tiles = Int32(0), Int32(0)
    if warp >= _CONSUMER_WARPS:
        cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
        if warp == _CONSUMER_WARPS:
            for index in cutlass.range(first, stop, stride, unroll=1):
                tile = get_work_tile(spec, addresses, geometry, index)
                if tile.step_count > 0:
                    _load_operands(tile, query, addresses, geometry, *_skip_tiles(operands, key_tiles, position_tiles))
                key_tiles, position_tiles = key_tiles + tile.step_count, position_tiles + tile.position_tile_count
    else:
        cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS)
        for index in cutlass.range(first, stop, stride, unroll=1):
            tile, buffer = get_work_tile(spec, addresses, geometry, index), score_buffers + warp * WARP_BUFFER_BYTES
            keys, values, positions = _skip_tiles(operands, key_tiles, position_tiles)
            Consumer(spec, addresses, strides, geometry, tile, keys, values, positions, buffer, warp).compute_tile(
                scale
            )
            key_tiles, position_tiles = key_tiles + tile.step_count, position_tiles + tile.position_tile_count


def _allocate_operands(smem: Any, spec: AttentionSpec, tensor_maps: tuple[Any, ...]) -> list[OperandStages]:
    counts = spec.key_stages, spec.key_stages, _POSITION_STAGES
    buffers = [smem.allocate(count * spec.stage_bytes, 1024) for count in counts]
    return [
        OperandStages(spec, tensor_map, Pipeline.allocate_barriers(smem, count), buffer, Int32(0))
        for tensor_map, count, buffer in zip(tensor_maps, counts, buffers, strict=True)
    ]


def _skip_tiles(operands: list[OperandStages], key_tiles: Int32, position_tiles: Int32) -> list[OperandStages]:
    """Skip the earlier work tiles' loads. This one's queries become tiles -2 and -1 of the positions."""
    counts = key_tiles, key_tiles, position_tiles + QUERY_TILES
    return [operand.skip_tiles(count) for operand, count in zip(operands, counts, strict=True)]


def _init_barriers(*operands: OperandStages) -> None:
    for operand in operands:
        operand.pipeline.init_barriers(producers=1, consumers=_CONSUMER_WARPS)


@cute.jit
def _load_operands(
    tile: WorkTile,
    query: Any,
    addresses: Addresses,
    geometry: Geometry,
    keys: OperandStages,
    values: OperandStages,
    positions: OperandStages,
) -> None:
    """Position tile 0 starts at the distance from the work tile's last query to its first key."""
    queries, packed_row = replace(positions, tensor_map=query), select_value(addresses.offsets != 0, tile.batch, 0)
    for index in cutlass.range_constexpr(QUERY_TILES):
        row = packed_row + tile.first_query + index * WARPGROUP_QUERIES
        queries.load_tile(Int32(index - QUERY_TILES), (tile.head, row, tile.batch - packed_row))
    first_row = geometry.center + tile.get_first_key(0, True) - (tile.first_query + TILE_QUERIES - 1)
    for index in cutlass.range_constexpr(_FIRST_POSITION_TILES):
        positions.load_tile(Int32(index), (tile.head, first_row + index * TILE_KEYS))
    for step in cutlass.range(tile.step_count, unroll=1):
        position = tile.head, tile.get_first_key(step, step < tile.band_step_count), tile.batch
        keys.load_tile(step, position)
        if step + 1 < tile.band_step_count:
            position_tile = step + _FIRST_POSITION_TILES
            positions.load_tile(position_tile, (tile.head, first_row + position_tile * TILE_KEYS))
        values.load_tile(step, position)
