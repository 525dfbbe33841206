"""The conv kernel's shared memory."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from avkernels.kernels.hopper.common.copies import load_if, store_if
from avkernels.kernels.hopper.common.named_barriers import sync_warps
from avkernels.kernels.hopper.common.pipeline import Pipeline
from avkernels.kernels.hopper.conv.config import CONSUMER_WARPS, ConvSpec, NamedBarrier
from avkernels.kernels.hopper.spec import VECTOR_BYTES


@dataclass(frozen=True)
class SharedStorage:
    """Channels-last tiles are transformed in place, so for them `raw` only signals that TMA has filled `pixels`."""

    spec: ConvSpec
    pixel_tiles: cute.Pointer
    raw_tiles: cute.Pointer
    staging: cute.Pointer
    weight_tiles: cute.Pointer
    vectors: cute.Pointer
    states: cute.Pointer  # the pipeline states at which each ping-pong warpgroup starts its next tile
    pixels: Pipeline
    raw: Pipeline
    weights: Pipeline

    @staticmethod
    def allocate_buffers(spec: ConvSpec) -> "SharedStorage":
        tile, smem = spec.tile, cutlass.memory.SmemAllocator()
        sizes = (
            tile.pixel_stages * tile.slots * tile.halo_bytes,
            tile.raw_stages * tile.slots * tile.raw_bytes,
            CONSUMER_WARPS * spec.staging_bytes,
            spec.weight_stages * spec.weight_stage_bytes,
            spec.shared_vector_bytes,
            VECTOR_BYTES * tile.is_ping_pong,
        )
        base = smem.allocate(sum(sizes), 1024)
        stages = tile.pixel_stages, tile.raw_stages if tile.is_channels_first else tile.pixel_stages, spec.weight_stages
        regions = [base + sum(sizes[:index]) for index in range(len(sizes))]
        return SharedStorage(spec, *regions, *(Pipeline.allocate_barriers(smem, count) for count in stages))

    def init_barriers(self) -> None:
        tile = self.spec.tile
        producers = tile.transform_warps if self.spec.has_transform else 1
        self.pixels.init_barriers(producers=producers, consumers=4 * tile.warpgroups)
        self.raw.init_barriers(producers=1, consumers=tile.transform_warps)
        self.weights.init_barriers(producers=1, consumers=4 * tile.warpgroups * tile.cluster_size)

    def copy_vectors(self, source: Int64) -> Int32:
        """From all consumers: copy the epilogue's vectors, and return their address."""
        target, first = Int32(self.vectors.toint()), VECTOR_BYTES * cute.arch.thread_idx()[0]
        for start in range(0, self.spec.shared_vector_bytes, VECTOR_BYTES * 32 * CONSUMER_WARPS):
            exists = first + start < self.spec.shared_vector_bytes
            store_if(exists, target + first + start, load_if(exists, source + Int64(first + start), Int32, 4))
        sync_warps(NamedBarrier.VECTORS.value, CONSUMER_WARPS)
        return target

    def get_halo_tile(self, state: Int32, slot: int) -> cute.Pointer:
        tile = self.spec.tile
        return self.pixel_tiles + (self.pixels.get_stage(state) * tile.slots + slot) * tile.halo_bytes

    def get_raw_tile(self, state: Int32, slot: int) -> cute.Pointer:
        """Return the destination of a frame's TMA copy."""
        tile = self.spec.tile
        if not tile.is_channels_first:
            return self.get_halo_tile(state, slot)
        return self.raw_tiles + (self.raw.get_stage(state) * tile.slots + slot) * tile.raw_bytes
