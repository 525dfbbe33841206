"""The conv kernel's launcher and its warp roles.

    warps        role           waits for                  does                             signals
    0-7          consumers      pixels.full, weights.full  wgmma, then the epilogue         pixels.empty, weights.empty
    8            weight loader  weights.empty (cluster)    bulk copy, multicast             weights.full
    9            pixel loader   pixels.empty or raw.empty  TMA of one or two halo tiles     raw.full or pixels.full
    10-11, -15   transform      raw.full, pixels.empty     transpose, Winograd, borders     pixels.full, raw.empty

A direct, channels-last, zero-padded conv needs no transform: TMA then signals the consumers itself. The grid is
persistent, and it starts while the weights are still being packed; roles that read them wait for that kernel,
as does the pixel loader if that kernel also writes the input. With tap balance flags to read, every role waits.

The two consumer warpgroups share each tile, or with ping-pong take alternate tiles from the same pipelines.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common import tma
from avkernels.kernels.hopper.common.arithmetic import get_warp_index, select_value
from avkernels.kernels.hopper.common.pipeline import sync_barrier_init
from avkernels.kernels.hopper.common.placeholders import make_fake_fields, make_fake_workspace
from avkernels.kernels.hopper.conv import filter_scales, loaders, tap_balance
from avkernels.kernels.hopper.conv.arguments import Addresses, Axes, Extents, Geometry, InputCopies
from avkernels.kernels.hopper.conv.config import CONSUMER_WARPS, LOADER_WARPS, ConvSpec
from avkernels.kernels.hopper.conv.epilogue import Epilogue
from avkernels.kernels.hopper.conv.mainloop import Consumer
from avkernels.kernels.hopper.conv.packing import Packer
from avkernels.kernels.hopper.conv.schedule import Schedule, ScheduleParams, make_schedule_params
from avkernels.kernels.hopper.conv.storage import SharedStorage
from avkernels.kernels.hopper.conv.stores import PendingRow, StagedOutput
from avkernels.kernels.hopper.conv.transform import Transform
from avkernels.kernels.hopper.layout import realign


@dataclass(frozen=True)
class Conv:
    spec: ConvSpec

    @cute.jit
    def launch_conv(
        self, workspace: cute.Tensor, inputs: InputCopies, geometry: Geometry, addresses: Addresses, stream: Any
    ) -> None:
        spec, tile, extents = self.spec, self.spec.tile, geometry.extents
        vectors = Int64(workspace.iterator.toint())
        jobs = tuple(
            [realign.make_realign_job(inputs.copies[i], addresses[i], vectors + inputs.offsets[i]) for i in range(2)]
        )
        product_count = spec.count_products(extents.depth, geometry.checks_tap_balance)
        flags = vectors + spec.get_flags_offset(Int64(extents.in_channels), Int64(extents.out_channels), product_count)
        if cutlass.const_expr(spec.is_scaled):
            filter_scales.launch_kernel(spec, addresses, vectors, geometry, stream)
        Packer(spec).launch_kernel(addresses, vectors, flags, geometry, jobs, stream)
        x, cache = [select_value(job.blocks > 0, job.target, job.source, Int64) for job in jobs]
        maps = loaders.make_tensor_maps(spec, geometry, Addresses(x, cache, *addresses[2:]))
        waits_for_input = jobs[0].blocks + jobs[1].blocks  # the previous kernel writes x
        work = make_schedule_params(spec, extents)
        self.conv_kernel(*maps, geometry, work, addresses, vectors, flags, waits_for_input).launch(
            grid=(work.scheduler_params.cluster_count * tile.cluster_size, 1, 1),
            block=(32 * CONSUMER_WARPS + 128 * tile.producer_groups, 1, 1),
            cluster=(tile.cluster_size, 1, 1),
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def conv_kernel(
        self,
        x_map: tma.TensorMap,
        cache_map: tma.TensorMap,
        y_map: tma.TensorMap,
        geometry: Geometry,
        work: ScheduleParams,
        addresses: Addresses,
        vectors: Int64,
        flags: Int64,
        waits_for_input: Int32,
    ) -> None:
        spec = self.spec
        warp, lane = get_warp_index(), cute.arch.lane_idx()
        storage, takes_direct_passes = SharedStorage.allocate_buffers(spec), Int32(0)
        if cute.arch.thread_idx()[0] == 0:
            storage.init_barriers()
        sync_barrier_init(spec.tile.cluster_size)
        if cutlass.const_expr(spec.tile.is_winograd):
            takes_direct_passes = tap_balance.read_flags(flags, tap_balance.count_flags(geometry))
        schedule = Schedule(spec, geometry.extents, work, takes_direct_passes)

        if warp < CONSUMER_WARPS:
            cute.arch.setmaxregister_increase(spec.consumer_registers)
            pending_row = PendingRow.make_finished()
            staged_output = StagedOutput(schedule, storage.staging, addresses.y, geometry.y, y_map, lane, pending_row)
            cute.arch.griddepcontrol_wait()
            epilogue_vectors = storage.copy_vectors(vectors) if cutlass.const_expr(spec.rms is not None) else vectors
            epilogue = Epilogue(schedule, staged_output, geometry, addresses, epilogue_vectors, warp, lane)
            Consumer(schedule, storage, epilogue, warp >> 2, lane).compute_tiles()
        else:
            cute.arch.setmaxregister_decrease(spec.producer_registers)
            if warp == CONSUMER_WARPS:
                packed = vectors + Int64(spec.count_vector_bytes(geometry.extents.out_channels))
                loaders.load_weights(schedule, storage, packed, geometry.checks_tap_balance)
            elif warp == CONSUMER_WARPS + 1:
                if waits_for_input > 0:
                    cute.arch.griddepcontrol_wait()
                loaders.load_pixels(schedule, storage, x_map, cache_map, y_map)
            elif cutlass.const_expr(spec.has_transform):
                Transform(schedule, storage, warp - CONSUMER_WARPS - LOADER_WARPS, lane).transform_tiles()


def make_entry(spec: ConvSpec) -> tuple[Any, tuple[Any, ...]]:
    extents, strides = make_fake_fields(Extents, Int32), make_fake_fields(Axes, Int64)
    geometry = Geometry._make((extents, *[strides] * 5, (Int64(0),) * 3, *[Float32(0)] * 3, Int32(0), Float32(0)))
    inputs = InputCopies((realign.make_fake_realignment(), realign.make_fake_realignment()), (Int64(0), Int64(0)))
    return Conv(spec).launch_conv, (make_fake_workspace(), inputs, geometry, make_fake_fields(Addresses, Int64))
