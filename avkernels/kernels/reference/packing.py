"""The packing of frames in PyTorch, with no host sync."""

import torch

from avkernels.kernels.problems.packing import Packing, PackingCall


def compute_packing(call: PackingCall) -> Packing:
    frame_count, ends = call.mask.shape[1], call.ends.long()
    extents = (ends + (call.halo + 1)).clamp(1, frame_count)
    offsets = torch.constant_pad_nd((extents + call.gap).cumsum(0), (1, 0))
    rows = torch.arange(call.row_count, device=ends.device)
    utterances = torch.searchsorted(offsets[1:-1], rows, right=True)
    frames, last_frames = rows - offsets.gather(0, utterances), extents.gather(0, utterances) - 1
    copy_counts = torch.where(frames == last_frames, frame_count - frames, frames < last_frames)
    sources = (utterances * frame_count + frames.minimum(last_frames)) * (rows < offsets[-1])
    mask = call.mask.flatten().gather(0, sources) & (copy_counts > 0)
    return Packing(offsets.int(), extents.int(), sources, mask[None], copy_counts[None].float() / frame_count)
