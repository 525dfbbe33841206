"""The packing of frames in one launch. A program has a block of one utterance's frames and of its gap."""

import torch
import triton
import triton.language as tl

from avkernels.kernels.problems.packing import Packing, PackingCall

_BLOCK = 1024


def compute_packing(call: PackingCall) -> Packing:
    batch, frame_count = call.mask.shape
    shapes = (batch + 1,), (batch,), (call.row_count,), (1, call.row_count), (1, call.row_count)
    dtypes = torch.int32, torch.int32, torch.int64, torch.bool, torch.float32
    outputs = Packing(*[call.mask.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)])
    _packing_kernel[(batch * triton.cdiv(frame_count + call.gap, _BLOCK),)](
        call.mask.contiguous(), call.ends.contiguous(), *outputs, batch, frame_count, call.halo, call.gap, _BLOCK
    )
    return outputs


@triton.jit
def _clamp_extent(end, halo, frame_count):  # type: ignore[no-untyped-def]
    return tl.maximum(tl.minimum(end.to(tl.int64) + halo + 1, frame_count), 1).to(tl.int32)


@triton.jit(do_not_specialize=["batch", "frame_count", "halo", "gap"])
def _packing_kernel(  # type: ignore[no-untyped-def]
    mask, ends, offsets, extents, sources, packed_mask, weights, batch, frame_count, halo, gap, BLOCK: tl.constexpr
):
    utterance, block = tl.program_id(0) % batch, tl.program_id(0) // batch
    offset, total = 0, 0
    for first in range(0, batch, BLOCK):
        others = first + tl.arange(0, BLOCK)
        sizes = _clamp_extent(tl.load(ends + others, others < batch, 0), halo, frame_count) + gap
        offset += tl.sum(tl.where(others < utterance, sizes, 0))
        total += tl.sum(tl.where(others < batch, sizes, 0))
    extent = _clamp_extent(tl.load(ends + utterance), halo, frame_count)
    if block == 0:
        tl.store(extents + utterance, extent)
        tl.store(offsets + utterance, offset)
        tl.store(offsets + batch, total, utterance == 0)
    frames = block * BLOCK + tl.arange(0, BLOCK)
    is_packed, is_stored = frames < extent + gap, frames < frame_count + gap
    unused_offset = total + utterance * (frame_count + gap) - offset  # the dropped frames fill the unused rows
    rows = tl.where(is_packed, offset + frames, unused_offset + frames - extent - gap)
    source = tl.where(is_packed, utterance * frame_count + tl.minimum(frames, extent - 1), 0)
    copy_counts = tl.where(frames == extent - 1, frame_count - frames, tl.where(frames < extent, 1, 0))
    tl.store(sources + rows, source, is_stored)
    tl.store(packed_mask + rows, tl.load(mask + source, frames < extent, 0), is_stored)
    tl.store(weights + rows, copy_counts.to(tl.float32) / frame_count, is_stored)
