"""TMA and bulk copies by explicit coordinates. Axes are listed innermost first, and one thread issues each copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import cuda as cuda_dialect
from cutlass._mlir.dialects import llvm
from cutlass.experimental import cuda, primitives

from avkernels.kernels.hopper.common.arithmetic import select_value
from avkernels.kernels.hopper.spec import STREAMING_BYTES

TensorMap = cutlass.GridConstant[cuda.TensorMap]

_EVICT_NORMAL, _EVICT_LAST = 0x1000000000000000, 0x14F0000000000000

_SWIZZLES = {
    0: cuda.TensorMapSwizzle.none,
    32: cuda.TensorMapSwizzle.s32b,
    64: cuda.TensorMapSwizzle.s64b,
    128: cuda.TensorMapSwizzle.s128b,
}


def make_tensor_map(
    base: cute.Pointer,
    sizes: Sequence[Any],
    strides: Sequence[Any],
    box: Sequence[int],
    swizzle: int,
    steps: Sequence[int] | None = None,
) -> Any:
    """In a launcher. `strides` are in elements, omit the innermost axis and are multiples of 16 bytes.

    Along each axis, every `steps`-th element of a box is copied.
    """
    tensor_map = cuda.create_tensor_map_tiled(
        base.toint(),
        base.dtype,
        [cutlass.Int64(size) for size in sizes],
        [cutlass.Int64(stride) * (base.dtype.width // 8) // 16 for stride in strides],
        list(box),
        traversal_strides=steps,
        swizzle=_SWIZZLES[swizzle],
        l2_promotion=cuda.TensorMapL2Promotion.l2_128b,
    )
    _return_on_encode_error()
    return tensor_map


def _return_on_encode_error() -> None:
    """Replace the assertion that the DSL has just emitted, which aborts the process, with an error return.

    The caller then gets an exception, as it does for a failed launch.
    """
    operations = ir.InsertionPoint.current.block.operations
    assertion = operations[len(operations) - 1]
    status = cuda_dialect.CastOp(src=assertion.operands[0], dst=cutlass.Int32.mlir_type)
    assertion.erase()
    cuda_dialect.return_if_error([status])


@dataclass(frozen=True)
class TensorMapChoice:
    """Stands for `tensor_maps[index]` in a copy, with a run-time `index`. One that is too large selects the first."""

    tensor_maps: Sequence[Any]
    index: Any

    def get_ptr(self) -> Any:
        pointer = self.tensor_maps[0].get_ptr()
        for index, other in list(enumerate(self.tensor_maps))[1:]:
            pointer = llvm.select(cutlass.Boolean(self.index == index).ir_value(), other.get_ptr(), pointer)
        return cutlass.Pointer._from_raw_ptr(pointer)


def swizzle_offset(offset: Any, swizzle: int) -> Any:
    """Return the swizzled position of the byte at `offset` in a 1024-byte aligned tile."""
    return offset ^ ((offset >> 3) & (swizzle - 16)) if swizzle else offset


def load_box(
    tile: cute.Pointer, source: Any, position: Sequence[Any], barrier: cute.Pointer, multicast: int = 0
) -> None:
    """Parts of the box outside the tensor arrive as zeros. `multicast` is a mask of the cluster's CTAs."""
    coordinates = [cutlass.Int32(value) for value in position]
    primitives.cp_async_bulk_tensor_shared_cluster_global(
        get_raw_pointer(tile),
        source.get_ptr(),
        coordinates,
        get_raw_pointer(barrier),
        [],
        multicast_mask=_make_multicast_mask(multicast),
    )


def prefetch_box(source: Any, position: Sequence[Any]) -> None:
    """Prefetch a box into L2."""
    primitives.cp_async_bulk_tensor_prefetch(source.get_ptr(), [cutlass.Int32(value) for value in position], [])


def store_box(target: Any, position: Sequence[Any], tile: cute.Pointer) -> None:
    """Parts of the box outside the tensor are dropped. Completes through the bulk async-group."""
    coordinates = [cutlass.Int32(value) for value in position]
    primitives.cp_async_bulk_tensor_global_shared_cta(target.get_ptr(), get_raw_pointer(tile), coordinates)


def load_bulk(
    tile: cute.Pointer, source: cute.Pointer, size_bytes: Any, barrier: cute.Pointer, multicast: int = 0
) -> None:
    primitives.cp_async_bulk_shared_cluster_global(
        get_raw_pointer(tile),
        get_raw_pointer(source),
        get_raw_pointer(barrier),
        size_bytes,
        multicast_mask=_make_multicast_mask(multicast),
    )


def store_bulk(target: cute.Pointer, tile: cute.Pointer, size_bytes: Any) -> None:
    primitives.cp_async_bulk_global_shared_cta(get_raw_pointer(target), get_raw_pointer(tile), size_bytes)


def get_raw_pointer(pointer: cute.Pointer) -> Any:
    return cutlass.Pointer._from_raw_ptr(pointer.llvm_ptr)


def _make_multicast_mask(multicast: int) -> Any:
    return cutlass.Int16(multicast) if multicast else None


def get_read_policy(source_bytes: cutlass.Int64) -> cutlass.Int64:
    """In a launcher: the L2 policy for reading a source once, while as much is being written.

    Evicting it last sustains about 1% more bandwidth. A source that fits in L2 would gain nothing and stay there,
    even through a benchmark's flush.
    """
    return select_value(source_bytes >= STREAMING_BYTES, _EVICT_LAST, _EVICT_NORMAL, cutlass.Int64)
